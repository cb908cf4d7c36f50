/* A brief spin without the GIL, for two OS threads that take turns. See `_core/spin_wait.py`. */
#include "fast.h"

static _Atomic unsigned turns;

/* The count changes only once the GIL is free, so whoever sees that does not sleep on it. */
PyObject *spin(PyObject *Py_UNUSED(module), PyObject *seconds) {
    double end = monotonic() + PyFloat_AS_DOUBLE(seconds);
    PyThreadState *state = PyEval_SaveThread();
    unsigned own = ++turns;
    while (turns == own && monotonic() < end) {
    }
    bool was_answered = turns != own;
    PyEval_RestoreThread(state);
    return PyBool_FromLong(was_answered);
}
