"""A new thread is in the namespaces of the thread that starts it."""

import subprocess
import sys

import pytest

from tests.support import program

SOURCE = """
import ctypes, os, socket, sys, threading
import vthreads

vthreads.patch_all()
NEW_HOST_NAME = 0x04000000

def in_thread(function):
    found = []
    thread = threading.Thread(target=lambda: found.append(function()))
    thread.start()
    thread.join()
    return found[0]

def namespace():
    return os.readlink("/proc/thread-self/ns/uts")

def confine():
    unshare = os.unshare if sys.argv[2] == "os" else ctypes.CDLL(None).unshare
    assert not unshare(NEW_HOST_NAME) and namespace() != outer
    assert in_thread(namespace) == in_thread(lambda: in_thread(namespace)) == namespace()
    return True

outer = in_thread(namespace)
assert in_thread(confine) if sys.argv[1] == "a thread" else confine()
if sys.argv[1] == "a thread":
    assert in_thread(lambda: (vthreads.is_virtual(), namespace())) == (True, outer)
"""


@pytest.mark.parametrize("who", ["a thread", "the main thread"])
@pytest.mark.parametrize("through", ["os", "ctypes"])
def test_threads_inherit_a_namespace(gates, who, through):
    if through == "os" and sys.version_info < (3, 12):
        pytest.skip("os.unshare is new in 3.12")
    if subprocess.run(["unshare", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a namespace")
    program(SOURCE, who, through)
