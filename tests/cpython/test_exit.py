"""Exit, where the patch releases of one Python differ."""

import os
import sys

import pytest

from tests.support import PATIENCE, program

MEETING = """
import atexit, sys, threading, vthreads
vthreads.patch_all()
go = threading.Event()

def read():
    go.wait()
    with open(sys.argv[1]) as fifo:
        print(fifo.read())

def write():
    go.wait()
    with open(sys.argv[1], "w") as fifo:
        fifo.write("hello")
"""
WHEN = {
    "after the main thread": """
for job in (read, write, lambda: (threading.main_thread().join(), go.set())):
    threading.Thread(target=job).start()
""",
    "in an exit hook": """
threads = [threading.Thread(target=job, daemon=True) for job in (read, write)]
for thread in threads:
    thread.start()
    atexit.register(thread.join)
atexit.register(go.set)
""",
}


@pytest.mark.parametrize("when", WHEN)
def test_threads_can_meet_at_a_fifo_during_exit(when, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    done = program(MEETING + WHEN[when], tmp_path / "fifo", timeout=PATIENCE)
    assert (done.stdout, done.stderr) == ("hello\n", "")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.11 accepts such a thread")
def test_a_finalizer_still_cannot_start_an_os_thread(tmp_path):
    late = """
class Late:
    def __del__(self, write=os.write):
        try:
            start(int, ())
        except RuntimeError:
            write(1, b"refused")
sys.late = Late()
"""
    os.mkfifo(tmp_path / "fifo")
    source = "import _thread, os\nstart = _thread.start_new_thread" + MEETING
    done = program(source + WHEN["in an exit hook"] + late, tmp_path / "fifo")
    assert done.stdout == "hello\nrefused"


def test_an_object_that_a_module_holds_is_finalized():
    def script():
        import os
        import sys

        import vthreads

        class Connection:
            def __del__(self, write=os.write):
                write(1, b"closed")

        vthreads.patch_all()
        sys.connection = Connection()
        vthreads.run(int)

    assert program(script).stdout == "closed"
