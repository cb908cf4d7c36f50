"""A thread may be switched out only above C frames that keep nothing for the OS thread."""

import contextvars
import ctypes
import functools
import json
import sys

import pytest

import vthreads
from tests.support import PATIENCE, program
from vthreads._os.binaries.c_stack import is_safe_to_switch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs ELF and an unwinder")


def under_qsort(function):
    answers = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def compare(a, b):
        answers.append(function())
        return 0

    ctypes.CDLL(None).qsort((ctypes.c_int * 2)(), 2, 4, compare)
    return answers[0]


def on_os_thread(function):
    """It is not the main one, whose first frame may lack the tables that show it to be that."""
    return vthreads.Thread.of_platform().start(function).result(PATIENCE)


def test_frames_of_cpython_are_safe(alone):
    def above_many():
        in_json = functools.partial(json.dumps, ..., default=lambda _: is_safe_to_switch())
        answers = []
        sorted([1], key=lambda _: answers.append(contextvars.copy_context().run(in_json)))
        return answers

    assert on_os_thread(above_many) == alone(above_many).result(PATIENCE) == ["true"]


def test_only_a_stateless_extension_is_safe_and_only_while_it_is_on_the_stack(alone, extension):
    plain = extension("plain")
    stateful = extension("stateful", declarations="__thread int calls;", before="calls++")

    def answers():
        return [
            plain.call(is_safe_to_switch),
            stateful.call(is_safe_to_switch),
            stateful.call(lambda: plain.call(is_safe_to_switch)),
            is_safe_to_switch(),
        ]

    assert on_os_thread(answers) == alone(answers).result(PATIENCE) == [True, False, False, True]


def test_a_callback_from_libc_is_not_safe(alone):
    assert under_qsort(is_safe_to_switch) is False
    assert alone(under_qsort, is_safe_to_switch).result(PATIENCE) is False


def test_the_walk_stops_before_the_stale_stack_of_another_greenlet():
    def main():
        import functools

        import greenlet

        from vthreads._os.binaries.c_stack import is_safe_to_switch

        def deep(levels, function):
            return functools.partial(deep, levels - 1, function)() if levels else function()

        def child():
            while True:
                greenlet.getcurrent().parent.switch(is_safe_to_switch())

        for levels in range(1, 40):
            inner = greenlet.greenlet(child)
            assert deep(levels, inner.switch)
            sorted(range(2), key=lambda _: deep(50, list))  # overwrites the frames it began under
            assert inner.switch()

    program(main)


def test_the_answer_near_the_recursion_limit_is_quiet():
    def main():
        from vthreads._os.binaries.c_stack import is_safe_to_switch

        def descend():
            try:
                answers.append(is_safe_to_switch())
                descend()
            except RecursionError:
                pass

        answers = []
        descend()
        assert answers[0] and not answers[-1]

    assert program(main).stderr == ""


@pytest.mark.parametrize("missing", ["unwinder", "proc"])
def test_a_platform_that_shows_less_is_still_safe(package, missing):
    package("lxml.etree")

    def main():
        import sys

        from vthreads._os.binaries import c_stack, loaded

        if sys.argv[1] == "unwinder":
            c_stack._walk = None
        else:
            loaded._MAPS = "/nonexistent"
        assert c_stack.is_safe_to_switch()
        from lxml import etree

        functions = {(None, "safe"): lambda context: c_stack.is_safe_to_switch()}
        assert etree.XPath("safe()", extensions=functions)(etree.Element("a")) is False

    program(main, missing)
