"""Tcl ties an interpreter to its OS thread, and waits in C, so tkinter has gates."""

import pytest


@pytest.mark.parametrize("loaded", ["before the patch", "after the patch", "built in"])
def test_an_event_loop_serves_a_sibling_on_its_own_thread(run, loaded):
    pytest.importorskip("_tkinter")

    def main():
        import sys
        import threading

        import vthreads

        if sys.argv[1] != "after the patch":
            import _tkinter
        if sys.argv[1] == "built in":
            del _tkinter.__file__  # So it is not found as a library.
        vthreads.patch_all()
        import tkinter

        def serve():
            tcl, callers = tkinter.Tcl(), []
            tcl.createcommand("note", lambda: callers.append(threading.get_ident()))
            sibling = []

            def ask():
                tcl.call("note")  # tkinter sends this to the interpreter's thread, and waits.
                tcl.call("after", "idle", "stop")

            tcl.createcommand("begin", lambda: sibling.append(start(ask)))
            tcl.createcommand("stop", tcl.quit)
            tcl.call("after", 0, "begin")
            tcl.mainloop(-1)
            sibling[0].result()
            assert callers == [threading.get_ident()]

        with vthreads.Scheduler(1) as scheduler:
            scheduler._pool._add_spare = lambda: None
            start = vthreads.Thread.of_virtual().scheduler(scheduler).start
            start(serve).result(10)

    run(main, loaded, timeout=20)
