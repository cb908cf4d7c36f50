"""`vthreads doctor`: what is in effect with this Python on this machine, and why."""

import argparse
import importlib
import logging
import os
import platform
import resource
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator

import psutil

from vthreads import _config, _native
from vthreads._cli.failure import Failure
from vthreads._core import bound_carrier
from vthreads._diagnostics.text import counted, printable
from vthreads._gates import audit, gating, unprotected
from vthreads._os import nowait, poller
from vthreads._os.binaries import c_stack, classification, loaded
from vthreads._os.binaries.classification import Kind
from vthreads._patch import patch_all

_COMPILED_PARTS = ("gates", "fast")
_WIDTH, _LABEL_WIDTH = 100, 16

_GATED = {
    Kind.PER_THREAD: "gated, with a shadow for each thread",
    Kind.PER_CALL: "gated, with a shadow for each call",
}
_UNGATED = {Kind.ADAPTED: "adapted, and not gated", Kind.STATELESS: "left alone, and preemptible"}
_WITHOUT_GATES = {
    Kind.PER_THREAD: "not gated, so new threads are bound from birth",
    Kind.PER_CALL: "not gated, so a slow call holds up a carrier that is shared",
}


def _python() -> str:
    gil = "with the GIL" if _config.gil_enabled() else "without the GIL"
    build = "free-threaded, " if _config.FREE_THREADED else ""
    system = f"{platform.system()} {platform.release()}, {platform.machine()}"
    return f"CPython {platform.python_version()}, {build}{gil}, on {system}"


def _compiled_parts() -> Iterator[str]:
    for part in _COMPILED_PARTS:
        try:
            _native.load(part)
            yield f"{part}: loaded"
        except _native.UnavailableError as error:
            yield f"{part}: off, because {error}"


def _hand_off() -> Iterator[str]:
    if (why_off := gating.status().why_off) is None:
        yield "on: C libraries see a real thread, and a slow call frees its carrier"
    else:
        yield f"off, because {why_off}"


def _threads() -> Iterator[str]:
    """Call it after the imports, since any of them may change this."""
    if _config.setting("max_shadows") == 0:
        yield "never bound, because max_shadows is 0, so they share C libraries' thread-locals"
    elif gating.status().why_off is None:
        yield "share carriers, and each is bound by its first call into a library that keeps state"
    elif bound_carrier.cause is None:
        yield "share carriers, until a C library that keeps state for each thread is loaded"
    else:
        yield (
            "bound from birth, each to a carrier of its own, because"
            f" {printable(bound_carrier.cause)} keeps state for each thread"
        )
        yield f"Load it before threads start. {unprotected.WHAT_REMAINS}"


def _preemption(time_slice: float) -> str:
    if not time_slice:
        return "off, because time_slice is 0"
    if c_stack.can_walk():
        return f"after {time_slice * 1000:g} ms, but not above a C library that may keep state"
    return (
        f"after {time_slice * 1000:g} ms, but not once a C library that may keep state is imported,"
        " because this system has no unwinder to show who called"
    )


def _poller() -> str:
    if poller.new_poller is poller.SelectorPoller:
        return "the portable one, on selectors, because this system has no epoll"
    return "epoll"


def _cached_reads() -> str:
    """Support goes by file system, so this tries the one that holds the standard library."""
    with open(os.__file__, "rb", buffering=0) as file:
        try:
            nowait.preadv(file.fileno(), [bytearray(1)], 0, nowait.NOWAIT)
        except BlockingIOError:
            pass
        except OSError as error:
            return (
                f"not told from disk reads under {os.path.dirname(os.__file__)} ({error.strerror}),"
                " so reads run in place until the device proves slow"
            )
    return "run in place, and a read that needs the disk compensates (RWF_NOWAIT)"


def _overlay_note() -> Iterator[str]:
    here = os.getcwd() + os.sep
    mounts = [
        (mount.mountpoint, order, mount.fstype)
        for order, mount in enumerate(psutil.disk_partitions(all=True))
        if here.startswith(mount.mountpoint.rstrip(os.sep) + os.sep)
    ]
    if mounts and max(mounts)[2] == "overlay":
        yield (
            "The working directory is on overlayfs, which cannot say what is cached, so a read from"
            " its disk holds the carrier. Keep data files on a volume, or read them with"
            " vthreads.offload."
        )


def _limits() -> Iterator[str]:
    most_shadows = _config.setting("max_shadows")
    shadows = "as the system allows" if most_shadows is None else f"{most_shadows:,}"
    yield f"max_threads {_config.setting('max_threads'):,}, max_shadows {shadows}"
    for words, which in (
        ("open files", resource.RLIMIT_NOFILE),
        ("processes and OS threads", resource.RLIMIT_NPROC),
    ):
        soft = resource.getrlimit(which)[0]
        yield f"{words}: {'unlimited' if soft == resource.RLIM_INFINITY else format(soft, ',')}"


def _say(label: str, *lines: str) -> None:
    for line in lines:
        first, rest = label.ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH
        print(textwrap.fill(line, _WIDTH, initial_indent=first, subsequent_indent=rest))
        label = ""


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        cause = printable(f"{type(error).__name__}: {error}")
        raise Failure(f"importing {name!r} failed with {cause}") from None


def _say_extensions() -> None:
    groups: dict[str, list[str]] = {}
    paths = {path: name for name, path in sorted(loaded.extension_modules().items(), reverse=True)}
    for path, name in reversed(paths.items()):
        kind, reason = classification.of_extension(path)
        if kind in _GATED or kind in _UNGATED:
            is_gated = loaded.named(path) in gating.gated
            treatment = _UNGATED.get(kind) or (_GATED if is_gated else _WITHOUT_GATES)[kind]
            if not _is_standard_or_ours(name):
                groups.setdefault(treatment, []).append(printable(f"{name} {reason}"))
    if not groups:
        print("\nNo third-party extension was loaded.")
    for treatment, lines in sorted(groups.items()):
        print(f"\n{counted(len(lines), 'extension')}, {treatment}:", *lines, sep="\n  ")
    _say_ungated()


def _is_standard_or_ours(name: str) -> bool:
    return name in sys.stdlib_module_names or name.startswith("psutil.")


def _say_ungated() -> None:
    ungated = audit.ungated()
    if ungated:
        print("\nPointers into gated libraries that have no gate:")
    for reason, count in Counter(each.reason for each in ungated).most_common():
        print(f"  {count:,}: {reason}")
    for each in ungated:
        if each.reason == audit.UNEXPLAINED:
            print(f"    {printable(f'{each.library.name}: {each.holder}, {each.field}')}")


def main(options: argparse.Namespace) -> None:
    logging.getLogger("vthreads").disabled = True  # The report says all that a warning would.
    try:
        settings = _config.pool_settings()
        limits = list(_limits())
        patch_all()
    except ValueError as error:
        raise Failure(str(error)) from None
    sys.path.insert(0, os.getcwd())
    for name in options.modules or ():
        _import(name)
    _say("Python", _python())
    _say("Compiled parts", *_compiled_parts())
    _say("Hand-off", *_hand_off())
    _say("Threads", *_threads())
    _say("Preemption", _preemption(settings.time_slice))
    _say("Poller", _poller())
    _say("Cached reads", _cached_reads(), *_overlay_note())
    _say(
        "Carriers",
        f"{settings.parallelism}, and at most {settings.max_carriers:,} with spare and compensating"
        f" ones, which end after {settings.keep_alive:g} s idle",
    )
    _say("Limits", *limits)
    if options.modules:
        _say_extensions()
