"""Awaiting threads, their futures, and deadlines in coroutines, on asyncio's loop and uvloop's."""

import asyncio
import concurrent.futures
import contextvars
import threading
import time

import pytest

import vthreads
from tests.services import package
from tests.support import PATIENCE, program, quiet

__all__ = ["package"]
SOON = 0.005


@pytest.fixture(params=["asyncio", "uvloop", "asyncio on a virtual thread"])
def run(request, package):
    runner = package(request.param.split()[0]).run
    if request.param.endswith("thread"):
        return lambda coroutine: vthreads.run(runner, coroutine)
    return runner


def spin():
    while True:
        pass


def test_nothing_imports_asyncio():
    def main():
        import sys

        import vthreads

        with vthreads.timeout(10), vthreads.uninterruptible():
            assert vthreads.spawn(int, "3").future().result() == 3
        assert "asyncio" not in sys.modules

    program(main)


def test_awaiting_gives_the_outcome_while_the_loop_goes_on(run):
    async def main():
        event = threading.Event()
        thread = vthreads.spawn(event.wait, PATIENCE)
        asyncio.get_running_loop().call_soon(event.set)
        assert await asyncio.gather(thread, quiet(vthreads.Thread.of_platform()).start(int)) == [
            True,
            0,
        ]
        assert await thread
        with pytest.raises(ZeroDivisionError):
            await quiet().start(divmod, 1, 0)
        with pytest.raises(RuntimeError, match="before it is started"):
            await quiet().unstarted(int)

    run(main())


def test_to_thread_copies_the_context_and_raises_to_its_caller_alone(run):
    variable = contextvars.ContextVar("variable")

    def work(*, fn):
        seen = variable.get()
        variable.set("inner")
        return seen, fn, vthreads.is_virtual()

    async def main():
        variable.set("outer")
        assert await vthreads.to_thread(work, fn=1) == ("outer", 1, True)
        assert variable.get() == "outer"
        with pytest.raises(ZeroDivisionError):
            await vthreads.to_thread(divmod, 1, 0)
        with pytest.raises(TypeError, match="needs a function"):
            await vthreads.to_thread(3)

    run(main())


def test_cancelling_an_await_interrupts_the_thread_and_waits_for_it(run):
    interrupted, may_end = threading.Event(), threading.Event()

    def work():
        try:
            time.sleep(PATIENCE)
        except vthreads.Interrupted:
            interrupted.set()
            may_end.wait(PATIENCE)

    async def main():
        thread = vthreads.spawn(work)
        waiting = asyncio.ensure_future(thread)
        await asyncio.sleep(0)
        for _ in range(2):
            waiting.cancel()
            assert await vthreads.to_thread(interrupted.wait, PATIENCE)
            assert not waiting.done()
        may_end.set()
        await asyncio.wait([waiting])
        assert waiting.cancelled()
        assert not thread.is_alive()

    run(main())


def test_a_timeout_round_an_await_reaches_that_coroutine_alone(run):
    async def late():
        with vthreads.timeout(SOON):
            await asyncio.sleep(PATIENCE)

    async def bystander():
        assert vthreads.remaining() is None
        time.sleep(2 * SOON)  # The other's deadline passes during this wait of the shared thread.
        await asyncio.sleep(SOON)
        return "unharmed"

    async def main():
        first, second = await asyncio.gather(late(), bystander(), return_exceptions=True)
        assert (type(first), second) == (TimeoutError, "unharmed")

    run(main())


def test_a_coroutines_deadline_also_ends_its_blocking_calls_and_its_threads(run):
    async def main():
        with pytest.raises(TimeoutError), vthreads.timeout(SOON):
            time.sleep(PATIENCE)
        with vthreads.move_on_after(SOON, force=True) as deadline:
            await vthreads.to_thread(spin)
        assert deadline.expired
        with vthreads.timeout(SOON):
            pass
        await asyncio.sleep(2 * SOON)
        assert not asyncio.current_task().cancelling()

    run(main())


def test_nested_deadlines_shields_and_outside_cancellation_keep_their_meaning(run):
    async def main():
        with pytest.raises(TimeoutError), vthreads.timeout(0), vthreads.move_on_after(0):
            await asyncio.sleep(PATIENCE)
        steps = []
        with vthreads.move_on_after(0):
            with vthreads.uninterruptible():
                steps.append(await asyncio.sleep(2 * SOON, "shielded"))
            steps.append(await asyncio.sleep(PATIENCE))
        assert steps == ["shielded"]
        with pytest.raises(asyncio.CancelledError), vthreads.move_on_after(0):
            asyncio.current_task().cancel()
            await asyncio.sleep(PATIENCE)

    run(main())


def test_a_threads_future_works_with_wait_and_callbacks():
    event, called = threading.Event(), vthreads.Channel(1)
    slow, failing = vthreads.spawn(event.wait, PATIENCE), quiet().start(divmod, 1, 0)
    future = slow.future()
    future.add_done_callback(called.send)
    done, _ = concurrent.futures.wait([future, failing.future()], PATIENCE, "FIRST_COMPLETED")
    assert done == {failing.future()}
    assert isinstance(failing.future().exception(), ZeroDivisionError)
    assert not future.cancel()
    event.set()
    assert called.receive(PATIENCE).result() is True
    ended = vthreads.spawn(int)
    ended.join()
    assert ended.future().done()
