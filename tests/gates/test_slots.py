"""A slot that is opened for its own function is closed before another thread can use it."""

import os
import threading

import pytest

from tests.support import PATIENCE
from vthreads._os import unpatched

# `x + None` gives the thread-local, and `x + f` calls `f`. So does freeing `x` after `x - f`.
NUMBER = """
static __thread long precision;
static long seen_when_freed;
typedef struct { PyObject_HEAD PyObject *farewell; } Object;
static PyObject *add(PyObject *a, PyObject *b) {
    return b == Py_None ? PyLong_FromLong(precision) : PyObject_CallNoArgs(b);
}
static PyObject *subtract(PyObject *a, PyObject *b) {
    return Py_NewRef(((Object *)a)->farewell = Py_NewRef(b));
}
static PyObject *multiply(PyObject *a, PyObject *b) {
    precision = PyLong_AsLong(b);
    return PyLong_FromLong(seen_when_freed);
}
static void destroy(PyObject *self) {
    seen_when_freed = precision;
    if (((Object *)self)->farewell)
        Py_XDECREF(PyObject_CallNoArgs(((Object *)self)->farewell));
    PyObject_Free(self);
}
/* `x / (out, in)` releases the GIL in a way that has no stand-in, writes, and waits to read. */
static PyObject *divide(PyObject *a, PyObject *b) {
    if (b == Py_None)
        return PyLong_FromLong(precision);
    int out = PyLong_AsLong(PyTuple_GET_ITEM(b, 0)), in = PyLong_AsLong(PyTuple_GET_ITEM(b, 1));
    char byte = 0;
    PyThreadState *state = PyThreadState_Get();
    PyEval_ReleaseThread(state);
    long count = write(out, &byte, 1) + read(in, &byte, 1);
    PyEval_AcquireThread(state);
    return PyLong_FromLong(count);
}
static PyNumberMethods operators = {
    .nb_add = add, .nb_subtract = subtract, .nb_multiply = multiply, .nb_true_divide = divide};
static PyTypeObject Number = {
    PyVarObject_HEAD_INIT(NULL, 0) "number.Number", sizeof(Object), .tp_dealloc = destroy,
    .tp_as_number = &operators, .tp_new = PyType_GenericNew};
"""


@pytest.fixture
def number(folder, extension):
    setup = "PyModule_AddType(module, &Number)"
    return extension("number", declarations=NUMBER, setup=setup).Number


def test_an_operator_is_gated_while_another_threads_waits_in_a_callback(number, alone):
    x, is_set, inside = number(), threading.Event(), threading.Event()

    def read():
        x * 53
        is_set.set()
        inside.wait()
        return x + None

    reader = alone(read)
    is_set.wait()
    assert x + (lambda: (inside.set(), reader.result(PATIENCE))[1]) == 53


def test_an_operator_is_gated_while_another_threads_has_released_the_gil(number, alone):
    x, is_set = number(), threading.Event()
    (inside, enter), (done, finish) = pipes = os.pipe(), os.pipe()

    def read():
        x * 53
        is_set.set()
        unpatched.os.read(inside, 1)  # No gate or Python frame comes before the division.
        found = x / None
        os.write(finish, b"x")
        return found

    reader = alone(read)
    is_set.wait()
    assert x / (enter, done) == 2
    assert reader.result(PATIENCE) == 53
    for fd in sum(pipes, ()):
        os.close(fd)


def test_a_destructor_is_gated_while_a_sibling_is_parked_in_one(number, alone):
    doomed, inside, done = [number()], threading.Event(), threading.Event()
    doomed[0] - (lambda: (inside.set(), done.wait()))

    def free():
        x, y = number(), number()
        x * 53
        sibling = alone(doomed.clear)  # It has no shadow, so it parks above the destructor.
        inside.wait()
        del y
        done.set()
        sibling.result(PATIENCE)
        return x * 0

    assert alone(free).result(PATIENCE) == 53
