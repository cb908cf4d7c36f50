"""A channel's lock-free paths: one call is stopped at each of its lines while another runs."""

import itertools
import sys

import pytest

import vthreads
from tests.support import quiet, results
from vthreads import Channel, ChannelClosed, select
from vthreads._concurrent import selection

SENDS = {
    "send": lambda channel: channel.send("item"),
    "select-send": lambda channel: select(channel.sending("item"))[1],
}
RECEIVES = {
    "receive": lambda channel: channel.receive(),
    "select-receive": lambda channel: select(channel.receiving())[1],
}
CALLS = {**SENDS, **RECEIVES, "close": lambda channel: channel.close()}


@pytest.fixture(autouse=True)
def traceable(monkeypatch):
    """No hook runs inside an atomic section, but another core may still cut in there."""
    methods = [(Channel, name) for name in ("send", "receive", "close")]
    for owner, name in [*methods, (selection, "_select_once")]:
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)


def attempt(name, channel):
    try:
        return CALLS[name](channel)
    except ChannelClosed:
        return "closed"


def settle(thread):
    while thread.state is vthreads.ThreadState.RUNNABLE:
        vthreads.yield_now()
    return thread


def cut_in(line, capacity, first, second, waiting):
    """Run `second` when `first` is at its nth line. Return None if it waits or ends before that."""
    start = quiet().start
    channel, lines, late = Channel(capacity), itertools.count(), []
    early = [settle(start(attempt, name, channel)) for name in waiting]

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(("channel.py", "selection.py")):
            return None
        if event == "line" and next(lines) == line:
            late.append(start(attempt, second, channel))
            settle(late[0])
        return trace

    def traced():
        sys.settrace(trace)
        return attempt(first, channel)

    thread = settle(quiet(vthreads.Thread.of_platform()).start(traced))
    if late:
        return results([thread, *late, *early])
    channel.close()
    results([thread, *early])
    return None


def interleavings(capacity, first, second, waiting=()):
    """The calls' outcomes, for each line of `first` at which `second` can cut in."""
    runs = (cut_in(line, capacity, first, second, waiting) for line in itertools.count())
    outcomes = list(itertools.takewhile(bool, runs))
    assert len(outcomes) > 3
    return outcomes


@pytest.mark.parametrize("capacity", [0, 1])
@pytest.mark.parametrize(
    ("first", "second"), [*itertools.product(SENDS, RECEIVES), *itertools.product(RECEIVES, SENDS)]
)
def test_a_send_and_a_receive_always_meet(capacity, first, second):
    for outcomes in interleavings(capacity, first, second):
        assert set(outcomes) == {None, "item"}


@pytest.mark.parametrize("capacity", [0, 1])
@pytest.mark.parametrize("send", SENDS)
def test_an_item_sent_during_a_close_is_delivered_or_refused(capacity, send):
    for first, second in ((send, "close"), ("close", send)):
        for outcomes in interleavings(capacity, first, second, ["receive"]):
            *calls, received = outcomes
            assert received == ("closed" if "closed" in calls else "item")


@pytest.mark.parametrize("first", [*SENDS, *RECEIVES])
def test_a_close_never_leaves_a_thread_waiting(first):
    for outcomes in interleavings(0, first, "close"):
        assert outcomes == ["closed", None]
