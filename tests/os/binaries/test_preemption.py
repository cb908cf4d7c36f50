"""A computing callback is preempted, unless the library beneath it keeps state for the thread."""

import functools
import sys
import time

import pytest

from tests.support import PATIENCE, results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs ELF and an unwinder")


def test_a_callback_of_a_stateless_extension_is_preempted(alone, extension):
    plain, steps = extension("plain"), []

    def spin():
        steps.append("spinning")
        while len(steps) < 2:
            pass

    def answer():
        while not steps:
            time.sleep(0.001)
        steps.append("answered")

    results(
        [alone(plain.call, functools.partial(sorted, [1], key=lambda _: spin())), alone(answer)]
    )
    assert steps == ["spinning", "answered"]


def test_no_thread_sees_the_thread_locals_of_another_that_is_in_a_callback(alone, extension):
    stateful = extension(
        "stateful",
        declarations="""
        static __thread PyObject *current;
        static PyObject *checked(PyObject *callback) {
            current = callback;
            Py_XDECREF(PyObject_CallNoArgs(callback));
            return PyBool_FromLong(current == callback);
        }""",
        before="return checked(callback)",
    )

    def compute():
        end = time.monotonic() + 0.04
        while time.monotonic() < end:
            pass

    threads = [alone(stateful.call, functools.partial(compute)) for _ in range(3)]
    assert [thread.result(PATIENCE) for thread in threads] == [True] * 3
