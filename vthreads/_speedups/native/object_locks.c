/* Unlocking objects in the child of a fork. See `_cpython/object_locks.py`. */
#include "fast.h"

#include <pthread.h>

static PyObject *objects;

static void unlock_all(void) {
#ifdef Py_GIL_DISABLED
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(objects); index++) {
        PyObject *each = PyTuple_GET_ITEM(objects, index);
        if (each->ob_mutex._bits) /* Writing to every one would copy its page. */
            each->ob_mutex = (PyMutex){0};
    }
#endif
}

/* unlock_at_fork(tuple). The tuple is never freed, since another thread may be forking. */
PyObject *unlock_at_fork(PyObject *Py_UNUSED(module), PyObject *tuple) {
    bool is_first = !__atomic_exchange_n(&objects, Py_NewRef(tuple), __ATOMIC_SEQ_CST);
    return is_first && pthread_atfork(NULL, NULL, unlock_all) ? PyErr_NoMemory()
                                                              : Py_NewRef(Py_None);
}
