"""Which host and task are current. An OS thread gets a host when it first needs one."""

import _thread
import threading
from collections.abc import Callable
from typing import ParamSpec

from vthreads._config import FREE_THREADED
from vthreads._core import lifecycle, thread_exits
from vthreads._core.platform_host import PlatformHost
from vthreads._core.task import Host, Task
from vthreads._cpython import interpreter, merge_queues, sections, threads
from vthreads._cpython.sections import atomic, atomic_step, get_ident
from vthreads._os.unpatched import get_native_id

P = ParamSpec("P")
_RECORD = "_vthreads_record"  # This attribute of an OS thread's `Thread` object holds its task.


class _HostRemover:
    """A thread-local value whose finalizer removes a platform thread's host as that ends."""

    def __init__(self, ident: int, host: Host) -> None:
        self._ident, self._host = ident, host

    @atomic_step
    def __del__(self) -> None:
        if FREE_THREADED and lifecycle.is_new_child():
            return  # The fork may have left `hosts` locked, and its hooks will empty it.
        if FREE_THREADED and self._ident == get_ident():
            _close_merge_queue()  # An audit hook may run here, and need the host.
        if hosts.get(self._ident) is self._host:
            del hosts[self._ident]


@atomic
def _close_merge_queue() -> None:
    merge_queues.close_own()


def task_of_platform_thread(thread: threading.Thread, ident: int) -> Task:
    """The task of a live OS thread, which may not have a host yet.

    Until it has, the task is kept on the object, since the ident may pass to a later thread.
    """
    host = hosts.get(ident)
    if host is not None and threads.platform_thread(ident) is thread:
        return host.task
    task: Task = vars(thread).setdefault(_RECORD, Task.of_platform(ident))
    return task


@atomic
def _adopt_thread() -> Host:
    ident = get_ident()
    if FREE_THREADED and merge_queues.is_ending(sections.thread_state()):
        return _host_while_ending(ident)
    _ending_hosts.pop(ident, None)
    thread = threads.platform_thread(ident)
    # The stand-in that `threading` makes for a thread started by C can outlive that thread.
    if thread is None or type(thread) is threads.stdlib._DummyThread:
        task = Task.of_platform(ident)
    else:
        task = task_of_platform_thread(thread, ident)
    host = PlatformHost(task)
    if hosts.setdefault(ident, host) is not host:  # An audit hook has adopted it meanwhile.
        return hosts[ident]
    _storage.remover = _HostRemover(ident, host)
    if merge_queues.open_own():
        lifecycle.watch_process()  # A fork or the exit must not leave it diverted.
    return host


def _host_while_ending(ident: int) -> Host:
    """CPython frees what other threads have dropped after a thread's locals, so nothing would
    remove a host that those finalizers left in `hosts`."""
    host = _ending_hosts.get(ident)
    if host is None or host.native_id != get_native_id():
        host = _ending_hosts[ident] = PlatformHost(Task.of_platform(ident))
    return host


class _Hosts(dict[int, Host]):
    """As a `defaultdict`, but `adopt` decides whether to store the host that it returns."""

    __slots__ = ("adopt",)

    def __init__(self) -> None:
        self.adopt: Callable[[], Host] = _adopt_thread

    @atomic_step
    def __missing__(self, ident: int) -> Host:
        return self.adopt()


_storage = _thread._local()
_ending_hosts: dict[int, PlatformHost] = {}  # An entry stays until its ident is used again.
hosts = _Hosts()  # This is by OS thread.
interpreter.share(hosts, get_ident)
host_of_shadow: Callable[[], Host | None] = type(None)  # The gates replace it.


@atomic_step
def current_host() -> Host:
    return hosts[get_ident()]


@atomic_step
def current_task() -> Task:
    return hosts[get_ident()].task


@atomic_step
def host_if_known() -> Host | None:
    """As `current_host`, but it makes none for a platform thread that has had no need of one."""
    return hosts.get(get_ident()) or host_of_shadow()


def known_hosts() -> dict[int, Host]:
    """Every host, by the ident of its OS thread."""
    return dict(hosts)


def whole_life(function: Callable[P, None]) -> Callable[P, None]:
    """For the function of an OS thread that hosts tasks. All of its life is one atomic section."""

    @atomic_step
    def live(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            sections.stay_inside()
            try:
                function(*args, **kwargs)
            finally:
                thread_exits.begin()
        finally:
            # The next OS thread may get this ident, and must not find this one's freed state.
            hosts.pop(get_ident(), None)
            sections.unregister_thread()

    return live


class Pinned:
    """A block in which the current thread keeps its OS thread, and waits as a platform thread.

    It is for places where a switch is unsafe, such as a callback from C code that holds a lock.
    """

    __slots__ = ("_carrier",)

    def __init__(self) -> None:
        self._carrier: Host | None = None

    @atomic
    def __enter__(self) -> None:
        host = current_host()
        if host.is_carrier:
            self._carrier, hosts[get_ident()] = host, PlatformHost(host.task)

    @atomic
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        carrier, self._carrier = self._carrier, None
        if carrier is not None and not carrier.gone:
            hosts[get_ident()] = carrier
