"""gevent and eventlet are refused, whichever patches first."""

import importlib.util

import pytest

from tests.support import program

PATCHES = [
    ("gevent.monkey", "patch_all"),
    ("gevent.monkey", "patch_socket"),
    ("eventlet", "monkey_patch"),
]
ORDERS = {
    "imported later": "vthreads.patch_all()\nfrom {0} import {1}\nrefused({1})",
    "imported earlier": "from {0} import {1}\nvthreads.patch_all()\nrefused({1})",
    "patched earlier": "from {0} import {1}\n{1}()\nrefused(vthreads.patch_all)\nos._exit(0)",
}
SCRIPT = """
import os, socket, threading, time, vthreads

def refused(patch):
    before = socket.socket, time.sleep, os.fork, threading.Lock
    try:
        patch()
    except RuntimeError as error:
        assert "vthreads" in str(error) and "gevent or eventlet" in str(error), error
    else:
        raise AssertionError("both have patched")
    assert before == (socket.socket, time.sleep, os.fork, threading.Lock)

{}
assert vthreads.run(vthreads.is_virtual)
"""


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("module, name", PATCHES)
def test_the_second_to_patch_is_refused_and_changes_nothing(module, name, order, need):
    package = module.partition(".")[0]
    need(importlib.util.find_spec(package), package)
    program(SCRIPT.format(ORDERS[order].format(module, name)))
