"""An audit hook that records every event can use patched calls, which raise none of their own."""

import pytest

from tests.support import program

SOURCE = """
import logging, os, queue, sys, threading, time, zlib
import vthreads

def hook(event, args):
    if event not in ("sys._getframe", "sys._getframemodulename", "object.__getattr__"):
        seen.add(event)
        {record}

seen, null = set(), open(os.devnull, "w")
{make}
vthreads.patch_all()
sys.addaudithook(hook)
vthreads.run(lambda: (time.sleep(0.001), open(os.devnull).close()))
assert "open" in seen
os._exit(0)
"""
RECORDERS = {
    "lock": ("lock = threading.Lock()", "with lock: pass"),
    "rlock": ("lock = threading.RLock()", "with lock: pass"),
    "queue": ("events = queue.Queue()", "events.put(event)"),
    "simple queue": ("events = queue.SimpleQueue()", "events.put(event)"),
    "log": ("logging.basicConfig(stream=null)", "logging.warning(event)"),
    "file": ("", "print(event, file=null, flush=True)"),
    "compressor": ("packer = zlib.compressobj()", "packer.compress(event.encode())"),
}


@pytest.mark.parametrize(("make", "record"), RECORDERS.values(), ids=RECORDERS)
def test_a_hook_records_through_an_object_from_before_patching(make, record):
    program(SOURCE.format(make=make, record=record))
