"""What cannot be saved is named, and the thread goes on unharmed."""

import contextlib
import contextvars
import functools
import os
import queue
import socket
import threading
import weakref

import pytest

import vthreads
from tests.serialization.support import pause, refusal, resume, written
from tests.support import program

UNSAVABLE = {
    "socket": socket.socket,
    "file": lambda: open(os.devnull, "r+"),  # noqa: SIM115
    "lock": threading.Lock,
    "RLock": threading.RLock,
    "generator": lambda: (n for n in range(3)),
    "Queue": queue.Queue,
    "SimpleQueue": queue.SimpleQueue,
    "Event": threading.Event,
    "Channel": vthreads.Channel,
    "Thread": threading.Thread,
}


@pytest.mark.parametrize("make", UNSAVABLE.values(), ids=UNSAVABLE)
def test_the_function_and_the_variable_are_named(make):
    def middle(harmless):
        return pause()

    def holder():
        resources = {"deep": [make()]}
        try:
            return middle(1)
        except vthreads.SerializationError as error:
            message = str(error)
        getattr(resources.pop("deep")[0], "close", int)()
        return message, pause(keep_running=True)

    message, _ = vthreads.run(holder)
    assert "the variable 'resources' of" in message and ".holder (" in message
    assert "harmless" not in message
    assert resume(written.pop(), "later") == (message, "later")


@pytest.mark.parametrize(
    "make, word",
    [
        (lambda: vthreads.timeout(60), "timeout"),
        (vthreads.TaskScope, "TaskScope"),
        (vthreads.uninterruptible, "with"),
        (vthreads.no_preemption, "with"),
        (threading.Lock, "lock"),
        (contextlib.contextmanager(lambda: (yield)), "generator"),
    ],
)
def test_the_frame_with_a_block_is_named(make, word):
    def in_a_block():
        with make():
            pause()

    message = refusal(in_a_block)
    assert "a `with` block in" in message and ".in_a_block (" in message
    assert word.lower() in message.lower()


def test_a_loop_over_a_generator_is_named():
    def looping():
        for _ in (n for n in range(3)):
            pause()

    assert "the iterator of a loop in" in refusal(looping)


def callback(*args):
    return pause()


class Special:
    value = property(callback)
    __getitem__ = __add__ = __len__ = callback


class New:
    __new__ = callback


THROUGH_C = {
    "sorted": lambda: sorted([1], key=callback),
    "map": lambda: list(map(callback, [1])),
    "map in a loop": lambda: [each for each in map(callback, [1])],  # noqa: C416
    "the call itself": lambda: list(map(vthreads.park_and_serialize, [written.append])),
    "lru_cache": lambda: functools.lru_cache(callback)(1),
    "partial of reduce": lambda: functools.partial(functools.reduce, callback)([1, 2]),
    "and of a partial": lambda: functools.partial(functools.reduce, functools.partial(callback))(
        "ab"
    ),
    "partial of max": lambda: functools.partial(max, 1)(2, key=callback),
    "context": lambda: contextvars.Context().run(callback),
    "property": lambda: Special().value,
    "subscript": lambda: Special()[0],
    "operator": lambda: Special() + 1,
    "len": lambda: len(Special()),
    "__new__": lambda: New(),
}


@pytest.mark.parametrize("call", THROUGH_C.values(), ids=THROUGH_C)
def test_a_call_through_c_is_named_however_hot_the_code_is(call):
    def often():
        messages = set()
        for _ in range(20):
            with pytest.raises(vthreads.SerializationError) as caught:
                call()
            messages.add(str(caught.value))
        return messages

    (message,) = vthreads.run(often)
    assert f"line {call.__code__.co_firstlineno}) calls" in message and "through C code" in message


def test_a_target_that_is_c_code_is_refused():
    assert "callback" in refusal(functools.reduce, callback, [1, 2])


def test_a_running_generator_is_named():
    def producer():
        yield pause()

    assert ".producer (" in refusal(lambda: next(producer()))


def test_code_outside_any_function_is_named():
    assert "the body of a module or a class" in refusal(lambda: exec("pause()"))


class Seconds(float):
    def __radd__(self, now):
        return pause()


def test_a_frame_of_the_runtime_is_named():
    message = refusal(lambda: vthreads.blocking(pause))
    assert "it is inside vthreads.blocking" in message
    message = refusal(lambda: vthreads.sleep(Seconds(1)))
    assert "it is inside" in message and "a part of vthreads" in message


def test_a_finalizer_that_runs_as_a_calls_operands_are_dropped_is_refused():
    messages, references = [], []

    def finalize(reference):
        try:
            pause()
        except vthreads.SerializationError as error:
            messages.append(str(error))

    def doomed():
        item = Special()
        references.append(weakref.ref(item, finalize))
        return item

    def job():
        for _ in range(10):
            functools.partial(id)(doomed())
            functools.partial(id, doomed())()

    vthreads.run(job)
    assert len(messages) == 20 and all("through C code" in message for message in messages)


def test_the_main_thread_is_refused():
    with pytest.raises(vthreads.SerializationError, match="main thread"):
        pause()


def test_arguments_of_the_wrong_type_are_refused():
    with pytest.raises(TypeError, match="needs a function"):
        vthreads.park_and_serialize("saved.bin")
    with pytest.raises(TypeError, match="needs bytes, not str"):
        vthreads.unpark_serialized("saved.bin")


def test_cloudpickle_is_needed_only_by_the_first_call():
    def script():
        import sys

        sys.modules["cloudpickle"] = None
        import vthreads

        assert "vthreads._cpython.frames.continuation" not in sys.modules
        try:
            vthreads.run(vthreads.park_and_serialize, print)
        except vthreads.SerializationError as error:
            print(error)

    assert "install vthreads[serialize]" in program(script).stdout
