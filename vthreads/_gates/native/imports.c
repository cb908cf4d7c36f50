/* Hooking some of the CPython functions that a library imports, by changing the library's
   pointers to them. That is how we learn that it releases the GIL, or has made a class or a
   callable, which it may do at any time. `_gates/import_hooks.py` says which functions. */
#include "slots.h"

static PyObject *recorded; /* a list of what has been made during an import, or else NULL */

PyObject *record_into(PyObject *Py_UNUSED(module), PyObject *list) {
    Py_XSETREF(recorded, PyList_Check(list) ? Py_NewRef(list) : NULL);
    Py_RETURN_NONE;
}

static void note_made(PyObject *object) {
    if (object && !PyErr_Occurred() && PyThreadState_Get()->interp == interpreter) {
        gate_object(object);
        /* A decorator may take a method out of its class before the import has ended. */
        PyObject *members =
            recorded && PyType_Check(object) ? ((PyTypeObject *)object)->tp_dict : NULL;
        PyObject *member;
        for (Py_ssize_t at = 0; members && PyDict_Next(members, &at, NULL, &member);)
            PyList_Append(recorded, member);
        if (recorded)
            PyList_Append(recorded, object);
        PyErr_Clear();
    }
}

void *call_maker(const Site *site, void **arguments) {
    void *result = site->entry(arguments[0], arguments[1], arguments[2], arguments[3], NULL);
    note_made(site->signature == MAKES_RESULT ? result : arguments[site->signature - MAKES_FIRST]);
    return result;
}

/* This is the last step in making a Cython function, and is also one in freeing some objects. */
static void track(PyObject *object) {
    PyObject_GC_Track(object);
    if (is_cython_function(object) && Py_REFCNT(object))
        note_made(object);
}

/* hook_import(address, role). Roles number the three kinds of maker, and then `functions`. */
PyObject *hook_import(PyObject *Py_UNUSED(module), PyObject *args) {
    void *functions[] = {track,        release_gil,      retake_gil,
                         ensure_gil,   signal_condition, find_thread_local,
                         set_specific, set_tss};
    unsigned long where, role;
    if (!PyArg_ParseTuple(args, "kk", &where, &role))
        return NULL;
    if (MAKES_FIRST + role <= MAKES_RESULT)
        gate_pointer((void *)where, MAKES_FIRST + role, 0, LOAN_CALL);
    else
        store_pointer((void *)where, functions[MAKES_FIRST + role - MAKES_RESULT - 1], false);
    Py_RETURN_NONE;
}
