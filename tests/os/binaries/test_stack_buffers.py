"""An extension may lend a buffer on its C stack, which greenlet moves when its thread parks."""

import os
import queue
import socket

import pytest

from tests.support import PATIENCE, results
from vthreads._io.files import pace
from vthreads._os.binaries import classification

# `call(f)` lends `f` 64 bytes of "s", and returns them as `f` has left them.
LENDS = """
    char buffer[64];
    memset(buffer, 's', sizeof buffer);
    PyObject *answer = PyObject_CallFunction(callback, "N", lend(buffer));
    Py_XDECREF(answer);
    return answer ? PyBytes_FromStringAndSize(buffer, sizeof buffer) : NULL
"""
BY_VIEW = "#define lend(buffer) PyMemoryView_FromMemory(buffer, 64, PyBUF_WRITE)"
# No symbol shows that this one lends its stack, so it has no gates.
BY_OWN_CLASS = """
typedef struct { PyObject_HEAD char *start; } Window;
static int export(PyObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, self, ((Window *)self)->start, 64, 0, flags);
}
static PyBufferProcs exporter = {export};
static PyTypeObject WindowType = {
    PyVarObject_HEAD_INIT(NULL, 0) "Window", sizeof(Window), .tp_as_buffer = &exporter};
static PyObject *lend(char *start) {
    Window *window = PyType_Ready(&WindowType) ? NULL : PyObject_New(Window, &WindowType);
    window->start = start;
    return (PyObject *)window;
}
"""


@pytest.fixture(params=[BY_VIEW, BY_OWN_CLASS], ids=["memoryview", "own class"])
def lend(request, extension):
    return extension("lender", declarations=request.param, before=LENDS).call


def test_a_call_to_a_slow_device_uses_the_lent_buffer(lend, alone, tmp_path, monkeypatch):
    monkeypatch.setattr(pace.transfers, "owed", 1000)

    def work(number):
        with open(tmp_path / str(number), "w+b", buffering=0) as file:
            lend(file.write)
            lend(lambda buffer: os.writev(file.fileno(), [buffer]))
            file.write(bytes([number]) * 64)
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.seek(128)
            return lend(file.readinto), os.pread(file.fileno(), 128, 0)

    found = results([alone(work, number) for number in range(4)])
    assert found == [(bytes([number]) * 64, b"s" * 128) for number in range(4)]


def test_a_receive_that_waits_in_the_kernel_fills_the_lent_buffer(lend, alone):
    near, far = socket.socketpair()
    with near, far:

        def receive(buffer):
            alone(far.sendall, b"r" * 64)
            near.recv_into(buffer, 64, socket.MSG_WAITALL | socket.MSG_PEEK)

        assert alone(lend, receive).result(PATIENCE) == b"r" * 64


def test_another_thread_reads_a_lent_view_while_its_lender_waits(gates, extension, alone):
    lender = extension("lender", declarations=BY_VIEW, before=LENDS)
    assert classification.of_extension(lender.__file__).needs_gate
    copies = queue.Queue()

    def hand_over(view):
        copies.put(alone(bytes, view).result(PATIENCE))

    alone(lender.call, hand_over).result(PATIENCE)
    assert copies.get() == b"s" * 64
