"""On a virtual thread, files give byte for byte what an unpatched interpreter gives."""

import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vthreads
from tests.io.files import scripts


@pytest.fixture(scope="module")
def compare():
    command = [sys.executable, scripts.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as plain:

        def check(fn, *args):
            pickle.dump((fn.__name__, args), plain.stdin)
            plain.stdin.flush()
            expected = pickle.load(plain.stdout)
            assert vthreads.run(fn, *args) == expected

        yield check


texts = st.builds(
    lambda piece, times: piece * times,
    st.text("ab\n\n\ré€😀", max_size=12),
    st.sampled_from([1, 1, 40, 1024, 9000]),
)
sizes = st.sampled_from([0, 1, 3, 100, 4096, 8193, 200_000])
reads = st.one_of(
    st.tuples(st.sampled_from(["read", "readline", "readlines", "__next__"])),
    st.tuples(st.sampled_from(["read", "read1", "readline", "readinto", "peek", "os.read"]), sizes),
    st.tuples(st.just("lines"), st.sampled_from([3, 20, 3000])),
    st.tuples(st.just("os.pread"), sizes, sizes),
)
writes = st.one_of(
    st.tuples(st.just("write"), texts),
    st.tuples(st.just("os.write"), texts.map(str.encode)),
    st.tuples(st.sampled_from(["flush", "tell"])),
)
moves = st.one_of(
    st.tuples(st.just("seek"), sizes | st.just(-2), st.sampled_from([0, 0, 1, 2])),
    st.tuples(st.just("truncate"), sizes),
)


def options(*modes):
    common = {"buffering": st.sampled_from([-1, -1, 0, 1, 7, 4096])}
    binary = {"mode": st.sampled_from([mode + "b" for mode in modes])}
    text = {
        "mode": st.sampled_from(modes),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin-1", "shift_jis"]),
        "errors": st.sampled_from(["strict", "replace"]),
        "newline": st.sampled_from([None, "", "\n", "\r", "\r\n"]),
    }
    return st.fixed_dictionaries(common | binary) | st.fixed_dictionaries(common | text)


@settings(max_examples=250)
@given(
    st.one_of(texts.map(str.encode), st.none()),
    options("r", "r+", "w", "w+", "a", "a+", "x", "x+"),
    st.lists(st.one_of(reads, writes, moves), min_size=3, max_size=12),
)
def test_any_calls_in_any_mode(compare, content, how, calls):
    compare(scripts.play, "file", content, how, calls)


@given(texts.map(str.encode), options("r"), st.lists(reads | moves, min_size=3, max_size=12))
def test_any_reads_after_many_lines(compare, content, how, calls):
    compare(scripts.play, "file", b"line\n" * 30 + content, how, [("lines", 20), *calls])


@pytest.mark.parametrize("target", ["full disk", "closed pipe"])
@settings(max_examples=40)
@given(options("w", "a"), st.lists(writes, min_size=1, max_size=6))
def test_writes_that_fail(compare, target, how, calls):
    if target == "full disk" and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    compare(scripts.play, target, None, how, calls)


@pytest.mark.parametrize("before", [[], [("grow",)], [("os.read", 3)], [("close",)]])
def test_a_small_file_that_is_read_whole_and_then_grows(compare, before):
    calls = [*before, ("read",), ("grow",), ("read", 2), ("seek", 13), ("read", 4), ("tell",)]
    compare(scripts.play, "file", b"abcdefghijk", {"mode": "rb"}, calls)


def test_wrong_arguments(compare):
    compare(scripts.misuse)
