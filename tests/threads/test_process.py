"""Exit, signals, fork and multiprocessing."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from tests.support import PATIENCE, environment, program

patched_or_not = pytest.mark.parametrize("setup", ["vthreads.patch_all()", ""])


@patched_or_not
def test_exit_waits_for_threads_and_their_children_but_not_for_daemons(setup):
    done = program(
        f"""
        import atexit, threading, vthreads
        {setup}
        atexit.register(print, "hook")
        def chain(left):
            vthreads.sleep(0.01)
            vthreads.spawn(chain, left - 1) if left else print("last")
        def spin():
            while True:
                pass
        vthreads.Thread.of_virtual().daemon(True).start(vthreads.park)
        vthreads.Thread.of_virtual().daemon(True).start(spin)
        vthreads.spawn(chain, 3)
        raise SystemExit(3)
    """,
        check=False,
    )
    assert (done.stdout.split(), done.stderr, done.returncode) == (["last", "hook"], "", 3)


def test_exit_waits_for_a_first_virtual_thread_that_starts_after_main_has_ended():
    def script():
        import threading

        import vthreads

        def late():
            threading.main_thread().join()
            vthreads.spawn(lambda: (vthreads.sleep(0.1), print("finished")))

        threading.Thread(target=late).start()

    assert program(script).stdout == "finished\n"


@pytest.mark.parametrize("time_slice", [0, 0.01])
def test_no_carrier_is_running_when_the_interpreter_ends(time_slice):
    """Python would end its OS thread by unwinding, which crashes on a greenlet's stack."""

    def script():
        import sys

        import vthreads

        def spin():
            while True:
                pass

        class Late:
            def __del__(self):
                print(thread._vthreads_task.carrier.state.name == "HALTED")

        thread = vthreads.Thread.of_virtual().daemon(True).start(spin)
        while thread._vthreads_task.carrier is None:
            vthreads.sleep(0.001)
        sys.modules["holder"] = type(sys)("holder")  # the spinner keeps `__main__` alive
        sys.modules["holder"].late = Late()

    assert program(script, VTHREADS_TIME_SLICE=time_slice).stdout == "True\n"


def test_exit_hooks_and_late_finalizers_can_use_threads_and_locks():
    def script():
        import atexit
        import concurrent.futures
        import threading
        import time

        import vthreads

        vthreads.patch_all()

        class Late:
            lock = threading.Lock()

            def __del__(self, sleep=time.sleep):
                with self.lock:
                    sleep(0.001)
                    print("finalizer")

        stop = threading.Event()
        worker = threading.Thread(target=lambda: (stop.wait(), print("daemon")), daemon=True)
        worker.start()
        atexit.register(lambda: (stop.set(), worker.join()))
        concurrent.futures.ThreadPoolExecutor().submit(lambda: (time.sleep(0.05), print("pool")))
        late = Late()  # noqa: F841

    done = program(script)
    assert (done.stdout.split(), done.stderr) == (["pool", "daemon", "finalizer"], "")


def waiting_for_ctrl_c(wait, work):
    """A program whose main thread does `wait`, beside the function that `work` defines."""
    return f"""
import queue, threading, time, vthreads
vthreads.patch_all()
{work}
try:
    if "run" not in {wait!r}:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
    {wait}
except KeyboardInterrupt:
    print("caught")
"""


WAITS = [
    "thread.join()",
    "threading.Event().wait()",
    "queue.Queue().get()",
    "queue.SimpleQueue().get()",
    "time.sleep(100)",
    "vthreads.run(work)",
]


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_reaches_the_main_thread(wait):
    work = """
def work():
    try:
        print("ready", flush=True)
        time.sleep(100)
    finally:
        print("unwound")
"""
    command = [sys.executable, "-c", waiting_for_ctrl_c(wait, work)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            child.send_signal(signal.SIGINT)
            said = child.communicate(timeout=PATIENCE)[0].split()
        finally:
            child.kill()
    assert said == ["unwound"] * ("run" in wait) + ["caught"]


@pytest.mark.parametrize("wait", WAITS)
def test_a_signal_that_comes_just_before_a_wait_is_not_lost(wait):
    work = """
import _thread, psutil
def work():
    while psutil.Process().status() != psutil.STATUS_SLEEPING:
        time.sleep(0.001)
    _thread.interrupt_main()  # leaves it pending and wakes nothing, as that signal does
    time.sleep(100)
"""
    assert program(waiting_for_ctrl_c(wait, work)).stdout == "caught\n"


def test_a_signal_handlers_exception_never_leaves_a_lock_held():
    @program
    def _():
        import os
        import signal
        import sys
        import threading

        import vthreads

        def leave(*args):
            sys.exit()

        vthreads.patch_all()
        signal.signal(signal.SIGTERM, leave)
        assert signal.getsignal(signal.SIGTERM) is signal.signal(signal.SIGTERM, leave) is leave
        for number in (signal.SIGINT, signal.SIGTERM):
            for kind in [threading.Lock, threading.RLock] * 8:
                lock = kind()
                try:
                    threading.Timer(0.001, os.kill, (os.getpid(), number)).start()
                    while True:
                        with lock:
                            pass
                except (KeyboardInterrupt, SystemExit):
                    assert vthreads.run(lock.acquire, False)


def test_a_signal_handler_can_wake_and_wait():
    @program
    def _():
        import queue
        import signal
        import threading

        import vthreads

        vthreads.patch_all()
        stop, replies = threading.Event(), queue.SimpleQueue()
        worker = vthreads.spawn(lambda: (stop.wait(), replies.put("bye")))
        heard = []
        signal.signal(signal.SIGALRM, lambda *_: (stop.set(), heard.append(replies.get())))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        worker.join()
        assert heard == ["bye"]


@pytest.mark.parametrize("forker", ["fork()", "vthreads.run(fork)", "vthreads.run(offloaded)"])
def test_a_child_has_only_the_forking_thread_and_can_start_more(forker):
    done = program(f"""
        import os, threading, time, vthreads, warnings
        warnings.simplefilter("ignore")
        vthreads.patch_all()
        parent, stop = os.getpid(), threading.Event()
        def tick():
            while not stop.wait(0.001):
                if os.getpid() != parent:
                    print("ticked in the child")
        ticker = vthreads.spawn(tick)
        local = threading.local()
        def fork():
            local.value, me = 7, threading.current_thread()
            pid = os.fork()
            if pid:
                return print(os.waitpid(pid, 0)[1]), stop.set()
            time.sleep(0.02)
            assert threading.enumerate() == [me] == [threading.main_thread()] and local.value == 7
            assert not ticker.is_alive()
            ticker.join()
            threading.Thread(target=lambda: (time.sleep(0.02), print("new", flush=True))).start()
        offloaded = vthreads.offload(fork)
        {forker}
    """)
    assert (done.stdout.split(), done.stderr) == (["new", "0"], "")


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_process_pools_work_from_a_virtual_thread(method, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import concurrent.futures, multiprocessing, time, vthreads
vthreads.patch_all()
def square(number):
    return vthreads.run(pow, number, 2)
def main():
    context = multiprocessing.get_context({method!r})
    with context.Pool(2) as pool:
        assert pool.map(square, range(20)) == [n * n for n in range(20)]
        assert pool.map(time.sleep, [0]) == [None]
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        assert executor.submit(square, 3).result() == 9
if __name__ == "__main__":
    vthreads.run(main)
""")
    subprocess.run([sys.executable, os.fspath(script)], env=environment(), check=True, timeout=50)
