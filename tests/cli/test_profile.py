"""`vthreads profile` and `vthreads run --profile`, on programs whose time goes to known places."""

import json
import signal
import subprocess
import sys
import textwrap
from collections import Counter

import pytest

from tests.cli.commands import command
from tests.services import package  # noqa: F401 (a fixture)
from tests.support import PATIENCE, ROOT, environment, until

SCHEMA = ROOT / "build/ci/node_modules/speedscope/dist/release/file-format-schema.json"

SHOP = """
    import queue, socket, sys, threading, time, vthreads

    def take_orders():
        orders.get()

    def pay():
        with till:
            pass

    def listen():
        ours.recv(1)

    def add_up():
        total = 0
        while True:
            total += 1

    orders, till, (ours, theirs) = queue.Queue(), threading.Lock(), socket.socketpair()
    till.acquire()
    for work in [take_orders] * 500 + [pay] * 250 + [listen] * 250:
        threading.Thread(target=work, daemon=True).start()
    while vthreads.stats().runnable:
        time.sleep(0.01)
    print("ready")
    for line in sys.stdin:
        if line == "compute\\n":
            threading.Thread(target=add_up, daemon=True).start()
        print(sys.getswitchinterval())
"""


@pytest.fixture(scope="module")
def shop(launch):
    return launch(SHOP)


def tell(child, words):
    print(words, file=child.stdin, flush=True)
    return child.stdout.readline().strip()


def seconds_by_place(path):
    """From collapsed stacks: by the innermost function of app.py, and the state."""
    found = Counter()
    for line in path.read_text().splitlines():
        stack, milliseconds = line.rsplit(" ", 1)
        *frames, state = stack.split(";")
        own = [frame.partition(" (")[0] for frame in frames if "app.py:" in frame]
        found[own[-1] if own else None, state.strip("[]")] += int(milliseconds) / 1000
    return found


def run_profiled(folder, source, *options, name="out.txt"):
    (folder / "app.py").write_text(textwrap.dedent(source))
    return command("run", "--profile", name, *options, "app.py", cwd=folder)


def profiling(pid, path):
    """A long `vthreads profile`, once it has some samples."""
    words = ["-m", "vthreads", "profile", str(pid), "--seconds", "40", "-o", path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    profiler = subprocess.Popen([sys.executable, *words], text=True, env=environment(), **pipes)
    assert profiler.stderr.readline().startswith(f"Profiling process {pid}: ")
    return profiler


def test_wall_time_is_shared_out_by_place_and_wait(shop, tmp_path):
    done = command("profile", shop.pid, "--seconds", 0.5, "-o", tmp_path / "out.txt")
    assert done.returncode == 0, done.stderr
    found = seconds_by_place(tmp_path / "out.txt")
    main_thread = sum(seconds for (place, _), seconds in found.items() if place == "<module>")
    assert found.total() / main_thread == pytest.approx(1001, rel=0.01)
    shares = {("take_orders", "condition"): 0.5, ("pay", "lock"): 0.25, ("listen", "socket"): 0.25}
    for place, share in shares.items():
        assert found[place] / found.total() == pytest.approx(share, abs=0.05)
    busiest = done.stdout.partition("WHERE\n")[2].splitlines()[0]
    assert busiest.split()[2:] == ["condition", "take_orders", "(app.py:5)"]


def test_the_default_file_meets_speedscopes_schema(shop, tmp_path, need, package):  # noqa: F811
    need(SCHEMA.exists(), "speedscope (npm install --prefix build/ci speedscope)")
    jsonschema = package("jsonschema")
    assert command("profile", shop.pid, "--seconds", 0.1, cwd=tmp_path).returncode == 0
    document = json.loads((tmp_path / f"vthreads-{shop.pid}.speedscope.json").read_text())
    jsonschema.validate(document, json.loads(SCHEMA.read_text()))
    frames, (whole, *parts) = document["shared"]["frames"], document["profiles"]
    assert {"condition", "lock", "socket"} <= {part["name"] for part in parts}
    assert sum(part["endValue"] for part in parts) == pytest.approx(whole["endValue"])
    for part in parts:
        assert len(part["samples"]) == len(part["weights"])
        assert {frames[stack[-1]]["name"] for stack in part["samples"]} == {f"[{part['name']}]"}


def test_ctrl_c_keeps_the_profile_and_leaves_the_process_as_it_was(shop, tmp_path):
    with profiling(shop.pid, tmp_path / "out.txt") as profiler:
        second = command("profile", shop.pid, "-o", tmp_path / "second.txt")
        profiler.send_signal(signal.SIGINT)
        assert profiler.wait(PATIENCE) == 0
    assert second.stderr == f"vthreads profile: process {shop.pid} is already being profiled.\n"
    assert seconds_by_place(tmp_path / "out.txt")["take_orders", "condition"]
    until(lambda: all(tell(shop, "interval") == "0.005" for _ in range(50)))


@pytest.mark.slow
def test_running_time_leaves_out_waiting_threads_and_survives_the_process(launch, tmp_path):
    busy = launch(SHOP)
    tell(busy, "compute")
    done = command("profile", busy.pid, "--cpu", "--seconds", 0.5, "-o", tmp_path / "cpu.txt")
    assert done.returncode == 0, done.stderr
    found = seconds_by_place(tmp_path / "cpu.txt")
    assert found["add_up", "running"] > 0.9 * found.total()
    with profiling(busy.pid, tmp_path / "wall.txt") as profiler:
        busy.kill()
        assert profiler.wait(PATIENCE) == 0 and "Stopped early" in profiler.stderr.read()
    assert seconds_by_place(tmp_path / "wall.txt")["take_orders", "condition"]


@pytest.mark.slow
def test_short_bursts_between_waits_are_sampled_in_their_midst(tmp_path):
    """A sampler that waited for the GIL to be released would see only the sleep."""
    source = """
        import time, vthreads

        def first():
            for _ in range(90_000): pass

        def second():
            for _ in range(30_000): pass

        def work():
            while time.thread_time() < 1.5:
                first()
                second()
                time.sleep(0.001)

        vthreads.run(work)
    """
    assert run_profiled(tmp_path, source, "--cpu").returncode == 0
    found = seconds_by_place(tmp_path / "out.txt")
    assert found["first", "running"] > 0.1 * found.total() and found.total() > 1


@pytest.mark.slow
def test_computing_on_a_compensating_carrier_is_running_time_and_waiting_there_is_not(tmp_path):
    source = """
        import hashlib, time, vthreads

        def derive():
            hashlib.pbkdf2_hmac("sha256", b"word", b"salt", 2_000_000)

        def idle():
            vthreads.blocking(time.sleep, 0.5)

        for thread in [vthreads.spawn(derive), vthreads.spawn(idle)]:
            thread.join()
    """
    assert run_profiled(tmp_path, source, "--cpu").returncode == 0
    found = seconds_by_place(tmp_path / "out.txt")
    assert found["derive", "running"] > 10 * found["idle", "running"]


def test_a_whole_run_is_profiled_despite_a_fork_a_new_folder_and_odd_names(tmp_path):
    source = r"""
        import os, sys, time, vthreads

        def nap():
            time.sleep(600)

        nap.__code__ = nap.__code__.replace(co_qualname="nap;\n\x1b[2J")
        os.chdir("/")
        if not os.fork():
            sys.exit(sys.getswitchinterval() != 0.005)
        assert os.wait()[1] == 0
        napper = vthreads.Thread.of_virtual().daemon().start(nap)
        while napper.state is vthreads.ThreadState.RUNNABLE:
            time.sleep(0.01)
        sys.exit(3)
    """
    done = run_profiled(tmp_path, source)
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.count("Wrote ") == 1 and r"nap;\n\x1b[2J (app.py:5)" in done.stderr
    assert seconds_by_place(tmp_path / "out.txt")[r"nap\x3b\n\x1b[2J", "sleep"]


@pytest.mark.slow
def test_a_killed_run_leaves_its_profile_so_far(launch, tmp_path):
    path = tmp_path / "out.txt"
    child = launch(SHOP, "--profile", path)
    until(lambda: path.exists() and "[lock]" in path.read_text())
    child.kill()
    child.wait()
    assert seconds_by_place(path)["pay", "lock"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("profile 2147483647 -o kept", "profile: there is no process 2147483647."),
        ("profile {pid} -o no/file", "profile: cannot write no/file: No such file or directory."),
        ("run --profile . -c print(1)", "run: cannot write .: Is a directory."),
    ],
)
def test_a_mistake_gets_one_line_and_harms_no_file(shop, tmp_path, words, message):
    (tmp_path / "kept").write_text("an earlier profile")
    done = command(*words.format(pid=shop.pid).split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", f"vthreads {message}\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier profile"]
