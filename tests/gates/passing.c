/* A library that keeps nothing between calls. It is built twice: as `passing`, which releases the
   GIL, and as `plain`, which does not. */
#include <Python.h>

static PyObject *call(PyObject *self, PyObject *callback) {
#ifdef RELEASES
    PyEval_RestoreThread(PyEval_SaveThread());
#endif
    return PyObject_CallNoArgs(callback);
}

PyMODINIT_FUNC INIT(void) {
    static PyMethodDef methods[] = {{"call", call, METH_O}, {NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "passing", NULL, 0, methods};
    return PyModuleDef_Init(&definition);
}
