/* Clearing locks in the child of a fork. See `_cpython/object_locks.py`. */
#include "fast.h"

#include <pthread.h>

static PyObject *table;

static void unlock_all(void) {
    uint8_t **locks = (uint8_t **)PyBytes_AS_STRING(table);
    for (size_t index = 0; index < PyBytes_GET_SIZE(table) / sizeof *locks; index++) {
        if (*locks[index]) /* Writing to every one would copy its page. */
            *locks[index] = 0;
    }
}

/* The addresses are never freed, since another thread may be forking. */
PyObject *unlock_at_fork(PyObject *Py_UNUSED(module), PyObject *addresses) {
    bool is_first = !__atomic_exchange_n(&table, Py_NewRef(addresses), __ATOMIC_SEQ_CST);
    return is_first && pthread_atfork(NULL, NULL, unlock_all) ? PyErr_NoMemory()
                                                              : Py_NewRef(Py_None);
}
