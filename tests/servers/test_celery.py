"""The real `celery worker` command, on a real Redis."""

import contextlib
import signal
import sys
from pathlib import Path

import pytest

from tests.services import Process, dump
from tests.support import PATIENCE, environment, until

APPS = Path(__file__).with_name("apps")


class Cluster(contextlib.ExitStack):
    """Workers, and a client that knows their tasks by name."""

    def __init__(self, celery, redis, port, folder):
        super().__init__()
        self.url, self.folder = f"redis://127.0.0.1:{port}", folder
        self.app = self.enter_context(celery.Celery(broker=self.url, backend=self.url))
        self.board = self.enter_context(redis.Redis("127.0.0.1", port, decode_responses=True))
        self.app.backend.on_task_call = lambda *args: None  # or it subscribes to each result
        self.workers = []

    def launch(self, *options, **variables):
        name = f"worker{len(self.workers)}"
        command = [sys.executable, "-m", "celery", "-A", "celery_app", "worker", "--pool", "custom"]
        command += ["-n", f"{name}@test", "-l", "info", "--without-mingle", *options]
        variables = environment(
            CELERY_CUSTOM_WORKER_POOL="vthreads.celery:TaskPool", REDIS_URL=self.url, **variables
        )
        variables["PYTHONPATH"] += f":{APPS}"
        worker = Process(command, self.folder / name, cwd=self.folder, env=variables)
        self.workers.append(self.enter_context(worker))
        return worker

    def send(self, task, *args, **options):
        return self.app.send_task(task, args, **options).id

    def outcome(self, task_id):
        until(lambda: self.state(task_id) not in ("PENDING", "RETRY"))
        meta = self.app.backend.get_task_meta(task_id, cache=False)
        return meta["status"], meta["result"]

    def state(self, task_id):
        return self.app.backend.get_task_meta(task_id, cache=False)["status"]

    def noted(self, event):
        return self.board.lrange(event, 0, -1)

    def until_noted(self, event, *names):
        until(lambda: set(names) <= set(self.noted(event)))

    def release(self, *names):
        for name in names:
            self.board.rpush(f"release-{name}", 1)

    def ask(self, command, **arguments):
        [reply] = self.app.control.broadcast(
            command, arguments, reply=True, limit=1, timeout=PATIENCE
        )
        return reply["worker0@test"]


@pytest.fixture
def cluster(package, redis_port, tmp_path):
    with Cluster(package("celery"), package("redis"), redis_port, tmp_path) as started:
        yield started


@pytest.mark.slow
def test_the_pool_grows_until_hundreds_of_tasks_block_at_once(cluster):
    worker = cluster.launch("--autoscale", "300,1", "-l", "warning", CROWD=300)
    tasks = [cluster.send("meet", n) for n in range(300)]
    assert [cluster.outcome(task) for task in tasks] == [
        ("SUCCESS", [n, [n], True]) for n in range(300)
    ]
    assert "Traceback" not in worker.log


def test_results_failures_and_retries_share_one_connection(cluster):
    worker = cluster.launch("-c", 1)
    state, error = cluster.outcome(cluster.send("fail", "value"))
    assert (state, repr(error)) == ("FAILURE", "ValueError(2)")
    state, error = cluster.outcome(cluster.send("fail", "exit"))
    assert (state, type(error).__name__) == ("FAILURE", "WorkerLostError")
    before = cluster.board.info()["total_connections_received"]
    tasks = [cluster.send("echo", n) for n in range(50)]
    assert [cluster.outcome(task) for task in tasks] == [("SUCCESS", n) for n in range(50)]
    assert cluster.board.info()["total_connections_received"] - before < 10
    assert worker.poll() is None


def test_time_limits(cluster, package, tmp_path):
    errors = package("celery.exceptions")
    worker = cluster.launch("-c", 10)
    caught = cluster.send("tidy_up", "caught", soft_time_limit=0.3, time_limit=60)
    uncaught = cluster.send("wait", "uncaught", soft_time_limit=0.3)
    killed = cluster.send("tidy_up", "killed", time_limit=0.3)
    stubborn = cluster.send("stubborn", "stubborn", time_limit=0.3)
    computing = cluster.send("compute", str(tmp_path / "done"), time_limit=0.3)
    warned = cluster.send("compute", str(tmp_path / "done"), soft_time_limit=0.3)

    assert cluster.outcome(caught) == ("SUCCESS", "tidied")
    state, error = cluster.outcome(uncaught)
    assert (state, type(error)) == ("FAILURE", errors.SoftTimeLimitExceeded)
    assert cluster.outcome(computing)[0] == "FAILURE"
    state, error = cluster.outcome(warned)
    assert (state, type(error)) == ("FAILURE", errors.SoftTimeLimitExceeded)
    worker.until_logged(f"Soft time limit (0.3s) exceeded for compute[{warned}]")
    cluster.until_noted("ended", computing)
    worker.until_logged(f"task-{stubborn} was interrupted but has not ended")
    (tmp_path / "done").touch()
    cluster.until_noted("ended", killed, stubborn, computing)
    cluster.until_noted("unwound", "stubborn again")
    for task in (killed, stubborn, computing):
        state, error = cluster.outcome(task)
        assert (state, type(error)) == ("FAILURE", errors.TimeLimitExceeded)


def test_a_soft_limit_is_logged_once_however_soon_it_ends_its_task(cluster):
    worker = cluster.launch("-c", 1)
    tasks = [cluster.send("wait", "brief", soft_time_limit=0.001) for _ in range(5)]
    assert cluster.outcome(last := cluster.send("echo", 1)) == ("SUCCESS", 1)
    worker.until_logged(f"echo[{last}] succeeded")
    assert [worker.log.count(f"exceeded for wait[{task}]") for task in tasks] == [1] * 5


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [0, 1])
def test_tasks_wait_for_the_results_of_others(cluster, is_shared):
    worker = cluster.launch("-c", 30, "-l", "warning", SHARED_BACKEND=is_shared)
    tasks = [cluster.send("delegate", n) for n in range(20)]
    assert [cluster.outcome(task) for task in tasks] == [("SUCCESS", [n, n]) for n in range(20)]
    assert "Traceback" not in worker.log and "RuntimeWarning" not in worker.log


@pytest.mark.slow
def test_revoking_running_and_waiting_tasks(cluster):
    worker = cluster.launch("-c", 2)
    killed, warned = cluster.send("tidy_up", "killed"), cluster.send("tidy_up_slowly", "warned")
    waiting, following = cluster.send("tidy_up", "waiting"), cluster.send("tidy_up", "next")
    cluster.until_noted("began", "killed", "warned")
    until(lambda: cluster.ask("stats")["pool"]["waiting"] == 2)
    assert {task["id"] for task in cluster.ask("active")} == {killed, warned}
    assert f"task-{killed}" in dump(worker.pid).stdout
    cluster.ask("revoke", task_id=waiting)
    cluster.ask("revoke", task_id=killed, terminate=True)
    cluster.until_noted("unwound", "killed")
    cluster.ask("revoke", task_id=warned, terminate=True, signal="SIGUSR1")
    cluster.until_noted("unwound", "warned")
    # Celery stores the revocation after it has signalled, and would store it over a quick result.
    cluster.release("warned", "next")
    assert cluster.outcome(following) == ("SUCCESS", "next")
    cluster.until_noted("ended", killed, warned)
    assert [cluster.state(task) for task in (killed, waiting, warned)] == [
        "REVOKED",
        "REVOKED",
        "SUCCESS",
    ]
    assert sorted(cluster.noted("began")) == ["killed", "next", "warned"]

    computing = cluster.send("compute", "never")
    until(lambda: [task["id"] for task in cluster.ask("active")] == [computing])
    cluster.ask("revoke", task_id=computing, terminate=True)
    cluster.until_noted("ended", computing)
    assert cluster.state(computing) == "REVOKED"

    cluster.ask("pool_shrink", n=1)
    for name in "abc":
        cluster.send("wait", name)
    until(lambda: cluster.ask("stats")["pool"]["waiting"] == 2)
    cluster.ask("pool_grow", n=2)
    cluster.until_noted("began", *"abc")


@pytest.mark.slow
def test_a_warm_shutdown_finishes_running_tasks_and_gives_back_the_rest(cluster):
    names = [str(n) for n in range(100)]
    tasks = [cluster.send("wait_acking_late" if int(name) % 2 else "wait", name) for name in names]
    stopped, _ = (cluster.launch("-c", 20, "--prefetch-multiplier", 2) for _ in range(2))
    until(lambda: len(cluster.noted("began")) == 40)
    stopped.send_signal(signal.SIGTERM)
    stopped.until_logged("Warm shutdown")
    cluster.release(*names)
    assert stopped.wait(PATIENCE) == 0
    assert [cluster.outcome(task) for task in tasks] == [("SUCCESS", name) for name in names]
    until(lambda: not cluster.board.exists("celery", "unacked"))
    assert sorted(cluster.noted("began")) == sorted(names)
    assert "Traceback" not in stopped.log


@pytest.mark.slow
def test_a_cold_shutdown_keeps_what_finished_in_time_and_requeues_the_rest(cluster, tmp_path):
    worker = cluster.launch("-c", 3, SOFT_SHUTDOWN=2)
    endless = cluster.send("compute", str(tmp_path / "never"))
    in_time, too_late = cluster.send("wait", "a"), cluster.send("wait_acking_late", "b")
    cluster.until_noted("began", "a", "b")
    worker.send_signal(signal.SIGQUIT)
    worker.until_logged("Initiating Soft Shutdown")
    cluster.release("a")
    worker.wait(PATIENCE)
    assert cluster.noted("unwound") == ["a", "b"]
    assert cluster.state(in_time) == "SUCCESS"
    assert cluster.state(too_late) in ("PENDING", "RETRY")  # Celery 5.5 says the second
    assert in_time not in cluster.noted("retried")  # as Celery announces what it cancels
    assert endless in cluster.noted("retried")
    [requeued] = cluster.noted("celery")
    assert too_late in requeued


@pytest.mark.slow
def test_a_broker_without_an_event_loop(cluster, tmp_path):
    cluster.app.conf.broker_url = "filesystem://"
    folders = ["data_folder_in", "data_folder_out", "control_folder"]
    cluster.app.conf.broker_transport_options = dict.fromkeys(folders, str(tmp_path))
    tasks = [cluster.send("meet", n) for n in range(10)]
    cluster.launch("-c", 5, "--without-gossip", BROKER_URL="filesystem://", CROWD=5)
    assert [cluster.outcome(task) for task in tasks] == [
        ("SUCCESS", [n, [n], True]) for n in range(10)
    ]
