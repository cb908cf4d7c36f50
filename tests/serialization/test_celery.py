"""A half-done job moves between two real workers, through a real Redis."""

import vthreads
from tests.servers.test_celery import cluster  # noqa: F401
from tests.services import *  # noqa: F403


def test_a_half_done_task_moves_to_another_worker(cluster):  # noqa: F811
    jobs = "--include", "tests.serialization.celery_jobs"
    first, second = (cluster.launch(*jobs, "-Q", queue) for queue in ("first", "second"))
    task = cluster.send("add_squares", 10, queue="first")
    state, error = cluster.outcome(task)
    assert (state, type(error)) == ("FAILURE", vthreads.Serialized)
    result = {"total": 285, "workers": [first.pid, second.pid], "task": "add_squares"}
    assert cluster.outcome("moved") == ("SUCCESS", result)
    second.until_logged("cleaning up after 10 squares")
    assert "cleaning up" not in first.log
