"""Without the GIL, a fork can leave an object's lock with a thread that the child does not have."""

import pytest

from tests.support import program
from vthreads._config import FREE_THREADED

pytestmark = pytest.mark.skipif(not FREE_THREADED, reason="with the GIL objects have no locks")


def test_a_forked_child_can_use_tables_whose_locks_went_to_its_parents_threads():
    @program
    def _():
        import os
        import signal
        import warnings

        import vthreads
        from vthreads._core import runtime
        from vthreads._core.current import hosts
        from vthreads._cpython import capi, merge_queues, object_locks

        def lock_in_child(unlock=object_locks.unlock_runtimes_tables):
            signal.alarm(20)
            carrier = runtime.default.regular[0]
            for table in hosts, merge_queues._all, carrier.registry, carrier.run.__code__:
                capi.memory(id(table) + object_locks._MUTEX, 1)[0] = 1
            unlock()
            statuses.append(0)

        warnings.simplefilter("ignore")
        vthreads.run(int)
        object_locks.unlock_runtimes_tables, statuses = lock_in_child, [1]
        if not (child := os.fork()):
            os._exit(vthreads.run(statuses.pop))
        assert os.waitpid(child, 0)[1] == 0


def test_a_forked_child_unlocks_the_runtimes_objects_of_every_type():
    @program
    def _():
        import builtins
        import functools
        import gc
        import os
        import signal
        import sys
        import types
        import warnings

        import vthreads
        from vthreads._cpython import capi, object_locks

        def runtimes_objects():
            modules = [each for name, each in sys.modules.items() if name.startswith("vthreads._")]
            values = [value for module in modules for value in vars(module).values()]
            values = [each for each in values if each is not vars(builtins)]  # The C unlocks that.
            caches = [each for each in values if type(each) is type(functools.cache(len))]
            tables = [each for each in gc.get_referents(*caches) if type(each) is dict]
            cells = [
                cell
                for each in values
                if type(each) is types.FunctionType and "vthreads" in each.__globals__["__name__"]
                for cell in each.__closure__ or ()
            ]
            assert tables and cells
            return [*filter(gc.is_tracked, values), *tables, *cells]

        def lock_in_child(unlock=object_locks.unlock_runtimes_tables):
            signal.alarm(20)
            mutexes = [
                (each, capi.memory(id(each) + object_locks._MUTEX, 1))
                for each in runtimes_objects()
            ]
            for _, mutex in mutexes:
                mutex[0] = 1
            unlock()
            left = [type(each).__name__ for each, mutex in mutexes if mutex[0]]
            os.write(2, f"still locked: {set(left)}\n".encode() if left else b"")
            os._exit(bool(left))

        warnings.simplefilter("ignore")
        vthreads.patch_all()
        vthreads.run(int)
        object_locks.unlock_runtimes_tables = lock_in_child
        if not (child := os.fork()):
            os._exit(2)  # The check did not run to its end.
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("locked", ["builtins", "cache", "modules", "imported module"])
def test_a_child_has_what_the_runtimes_code_locks_unlocked_before_any_python_code_runs(locked):
    def script():
        import builtins
        import ctypes
        import os
        import sys

        import vthreads
        from vthreads._core import is_clean_up
        from vthreads._cpython import capi, object_locks
        from vthreads._speedups import fast_paths

        vthreads.patch_all()
        if fast_paths.is_on():
            object_locks.before_fork()
            locked = {
                "builtins": vars(builtins),
                "cache": is_clean_up,
                "modules": sys.modules,
                "imported module": vars(sys),
            }[os.environ["LOCKED"]]
            mutex, fork = (
                capi.memory(id(locked) + object_locks._MUTEX, 1),
                capi.function("fork", ctypes.c_int),
            )
            leave, wait = os._exit, os.waitpid

            def fork_while_locked(mutex=mutex, fork=fork, leave=leave):
                mutex[0] = 1
                if not (pid := fork()):
                    leave(mutex[0])
                mutex[0] = 0
                return pid

            assert wait(fork_while_locked(), 0)[1] == 0

    program(script, LOCKED=locked)


def test_a_child_begins_though_an_ending_thread_had_the_queue_of_memory_to_be_freed():
    @program
    def _():
        import warnings

        import vthreads
        from tests.cpython.locked_fork import assert_child_begins
        from vthreads._cpython import object_locks
        from vthreads._speedups import fast_paths

        def leave_memory_to_free():
            """CPython frees the old table of a shared dict later, or as this OS thread ends."""
            shared.update(dict.fromkeys(range(100)))

        warnings.simplefilter("ignore")
        shared, [address] = {0: None}, object_locks._lock_of_free_queue()
        vthreads.run(leave_memory_to_free)
        if fast_paths.is_on():
            assert_child_begins(address)


@pytest.mark.parametrize("table", ["dict", "set"])
def test_a_child_begins_though_another_thread_had_a_table_of_the_runtimes_local(table):
    def script():
        import _thread
        import gc
        import os
        import warnings

        import vthreads
        from tests.cpython.locked_fork import assert_child_begins
        from vthreads._core import current
        from vthreads._cpython import object_locks
        from vthreads._speedups import fast_paths

        def stay():
            """The child removes this OS thread's entry from the local."""
            current.current_host()
            began.release()
            never.acquire()

        warnings.simplefilter("ignore")
        vthreads.run(int)
        began, never = _thread.allocate_lock(), _thread.allocate_lock()
        began.acquire(), never.acquire()
        _thread.start_new_thread(stay, ())
        began.acquire()
        current.current_host()
        tables = {type(each).__name__: each for each in gc.get_referents(current._storage)}
        table = tables[os.environ["TABLE"]]
        if fast_paths.is_on():
            assert_child_begins(id(table) + object_locks._MUTEX)

    program(script, TABLE=table)
