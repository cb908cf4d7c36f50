"""Stand-ins for what blocks, tells the time or comes from outside. All above them is real."""

import collections
import ctypes
import queue
import sys
import threading
import time

from tests.races.baton import Run
from vthreads._cpython import (
    capi,
    interpreter,
    merge_queues,
    preemption_requests,
    sections,
    signals,
)
from vthreads._os import poller, thread_usage, unpatched

_RealPoller, _real_poll, _real_select = poller.new_poller, unpatched.poll, unpatched.select.select
_DAY = 86400  # A wait with no deadline is made of waits this long.
_TICK = 1e-6  # each reading of the clock takes this long
_BLANKS = collections.defaultdict(lambda: ctypes.create_string_buffer(4096))


def _point():
    Run.current.point(sys._getframe(1))


def monotonic():
    Run.current.now += _TICK
    return Run.current.now


def sleep(seconds):
    Run.current.block(bool, seconds)


def start_thread(function, args):
    owner = getattr(function, "__self__", None)
    name = getattr(owner, "name", type(owner).__name__.lower())
    Run.current.start(lambda: function(*args), name, background=name == "monitor")


def world_stopped():
    return Run.current.undisturbed()


class Signal:
    def __init__(self):
        self.sent = False

    def wait(self, timeout=None):
        _point()
        Run.current.block(lambda: self.sent, timeout)
        sent, self.sent = self.sent, False
        return sent

    def bare_wait(self, timeout):
        """The main thread runs signal handlers while it waits, as CPython's does."""
        handlers = Run.current.handlers if signals.is_main_thread() else []
        _point()
        Run.current.block(lambda: self.sent or handlers, None if timeout >= _DAY else timeout)
        if handlers:
            signals._Guard(handlers.pop())(0, sys._getframe())
        elif self.wait(0):
            return
        raise queue.Empty

    def send(self):
        _point()
        self.sent = True


class Mutex:
    def __init__(self):
        self._owners = []

    def __enter__(self):
        me = unpatched.get_ident()
        _point()
        Run.current.block(lambda: not self._owners or self._owners[0] == me)
        self._owners.append(me)

    def __exit__(self, *exc_info):
        self._owners.pop()


class Bell(Signal):
    fd = 1 << 20
    ring = Signal.send

    def silence(self):
        _point()
        self.sent = False

    def close(self):
        pass


class Poller:
    """Its descriptors are real, and it asks the real poller without ever waiting in it."""

    def __init__(self):
        self.bell = Bell()
        self._real = None

    def arm(self, fd, events):
        _point()
        self._real = self._real or _RealPoller()
        self._real.arm(fd, events)

    def _has_news(self):
        return self.bell.sent or (self._real and _real_select([self._real._epoll], [], [], 0)[0])

    def poll(self, timeout):
        self.doze(timeout)
        reports = list(self._real.poll(0)) if self._real else []
        return [*reports, (self.bell.fd, poller.READ)] if self.bell.sent else reports

    def doze(self, timeout):
        _point()
        Run.current.block(self._has_news, timeout)

    def close(self):
        if self._real:
            self._real.close()


def poll(polled, milliseconds):
    """A platform thread's wait for its descriptors."""
    _point()
    endless = milliseconds is None or milliseconds >= 1000 * _DAY
    if milliseconds != 0:
        Run.current.block(lambda: _real_poll(polled, 0), None if endless else milliseconds / 1000)
    return _real_poll(polled, 0)


def current_thread_state():
    """A blank one, or else carriers would swap the explorer's trace hook out with their tasks."""
    return ctypes.addressof(_BLANKS[unpatched.get_ident()])


class PreemptionRequest:
    """It goes off only in `compute`. Anywhere else it finds its carrier in the same C call."""

    def __init__(self, state, on_request):
        self._on_request = on_request
        self._armed = self._computing = False

    def arm(self, tries):
        _point()
        self._armed = True

    def disarm(self):
        self._armed = False

    def compute(self, seconds):
        self._computing = True
        sleep(seconds)
        self._computing = False
        if self._armed and (error := self._on_request(sys._getframe())):
            raise error

    def call_in_progress(self):
        return None if self._computing else self

    def __getattr__(self, name):
        return lambda *args: ()


def install():
    """Replace each original wherever the package, `threading` or `queue` has named it."""
    stand_ins = {
        id(time.monotonic): monotonic,
        id(unpatched.monotonic): monotonic,
        id(unpatched.sleep): sleep,
        id(unpatched.start_thread): start_thread,
        id(unpatched.start_muted_thread): start_thread,
        id(interpreter.world_stopped): world_stopped,
        id(unpatched.Signal): Signal,
        id(unpatched.Mutex): Mutex,
        id(poller.new_poller): Poller,
        id(unpatched.poll): poll,
        id(capi.current_thread_state): current_thread_state,
        id(merge_queues.open_own): lambda: None,  # A queue writes far into a real thread state.
        id(merge_queues.set_ending): bool,  # A blank state is used again in the next run.
        id(preemption_requests.PreemptionRequest): PreemptionRequest,
        id(thread_usage.of): lambda native_id: None,
        id(thread_usage.queued): lambda native_id: 0.0,
        id(thread_usage.of_process): thread_usage.Usage,
        id(thread_usage.own_sleeps): int,
    }
    # Sections would turn the explorer's trace hook off, so each thread's go to blank memory.
    sections._cached.clear()
    signals._Deferred.__getitem__ = lambda *args: -1  # A pending call would go to the real one.
    sections._GLOBALS["_current_thread_state"] = current_thread_state
    modules = [module for name, module in sys.modules.items() if name.startswith("vthreads.")]
    for module in (*modules, threading, queue):
        for name, value in list(vars(module).items()):
            if id(value) in stand_ins:
                setattr(module, name, stand_ins[id(value)])
