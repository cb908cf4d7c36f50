"""Stand-ins for what blocks or tells the time in `vthreads._os`. All above that layer is real."""

import collections
import ctypes
import queue
import sys
import threading
import time

from tests.races.baton import Run
from vthreads._cpython import capi, interpreter, sections, tripwire
from vthreads._os import poller, unpatched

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
        if not self.wait(timeout):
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
    """It has no descriptor but its bell."""

    def __init__(self):
        self.bell = Bell()

    def poll(self, timeout):
        _point()
        Run.current.block(lambda: self.bell.sent, timeout)
        return [(self.bell.fd, poller.READ)] if self.bell.sent else []

    def doze(self, timeout):
        self.poll(timeout or None)

    def close(self):
        pass


def current_thread_state():
    """A blank one, or else carriers would swap the explorer's trace hook out with their tasks."""
    return ctypes.addressof(_BLANKS[unpatched.get_ident()])


class Tripwire:
    """It never goes off, and always finds its carrier in the same C call."""

    def __init__(self, *args):
        pass

    def call_in_progress(self):
        return self

    def __getattr__(self, name):
        return lambda *args: ()


def install():
    """Replace each original wherever the package, `threading` or `queue` has named it."""
    stand_ins = {
        id(time.monotonic): monotonic,
        id(unpatched.monotonic): monotonic,
        id(unpatched.sleep): sleep,
        id(unpatched.start_thread): start_thread,
        id(interpreter.world_stopped): world_stopped,
        id(unpatched.Signal): Signal,
        id(unpatched.Mutex): Mutex,
        id(poller.new_poller): Poller,
        id(capi.current_thread_state): current_thread_state,
        id(tripwire.Tripwire): Tripwire,
    }
    # Sections would turn the explorer's trace hook off, so each thread's go to blank memory.
    sections._cached.clear()
    sections._GLOBALS["_current_thread_state"] = current_thread_state
    modules = [module for name, module in sys.modules.items() if name.startswith("vthreads.")]
    for module in (*modules, threading, queue):
        for name, value in list(vars(module).items()):
            if id(value) in stand_ins:
                setattr(module, name, stand_ins[id(value)])
