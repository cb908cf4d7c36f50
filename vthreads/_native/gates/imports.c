/* Standing in for some of the CPython functions that a library imports, by changing the library's
   pointers to them. That is how we learn that it releases the GIL, or has made a class or a
   callable, which it may do at any time. */
#include "gates.h"

#include <dlfcn.h>

PyObject *recorded; /* a list of what has been made while an import is in progress, or NULL */

static PyObject *made(PyObject *object) {
    if (object && PyThreadState_Get()->interp == interpreter) {
        gate_object(object);
        if (recorded && PyList_Append(recorded, object))
            PyErr_Clear();
    }
    return object;
}

/* None of these takes more than four arguments, and each is a pointer or an integer. */
#define MAKERS(EACH)                                                                               \
    EACH(PyCMethod_New)                                                                            \
    EACH(PyCFunction_NewEx)                                                                        \
    EACH(PyCFunction_New)                                                                          \
    EACH(PyDescr_NewMethod)                                                                        \
    EACH(PyDescr_NewClassMethod)                                                                   \
    EACH(PyDescr_NewGetSet)                                                                        \
    EACH(PyModule_Create2)                                                                         \
    EACH(PyType_FromSpec)                                                                          \
    EACH(PyType_FromSpecWithBases)                                                                 \
    EACH(PyType_FromModuleAndSpec)                                                                 \
    EACH(PyType_FromMetaclass)                                                                     \
    EACH(PyType_FromSlots)

#define STAND_IN(name)                                                                             \
    static Entry real_##name;                                                                      \
    static void *on_##name(void *first, void *second, void *third, void *fourth) {                 \
        return made(real_##name(first, second, third, fourth, NULL));                              \
    }
MAKERS(STAND_IN)

static int on_type_ready(PyTypeObject *type) {
    int error = PyType_Ready(type);
    made(error ? NULL : (PyObject *)type);
    return error;
}

static int on_add_type(PyObject *module, PyTypeObject *type) {
    int error = PyModule_AddType(module, type);
    made(error ? NULL : (PyObject *)type);
    return error;
}

static int on_add_functions(PyObject *module, PyMethodDef *functions) {
    int error = PyModule_AddFunctions(module, functions);
    made(error ? NULL : module);
    return error;
}

/* This is the last step in making a Cython function, and is also one in freeing some objects. */
static void on_track(PyObject *object) {
    PyObject_GC_Track(object);
    if (is_cython_function(object) && Py_REFCNT(object))
        made(object);
}

/* Search a library's data for pointers to those functions. Some exist only in later Pythons. */
void hook_imports(void **start, void **end) {
#define LOOK_UP(name)                                                                              \
    {real_##name ? real_##name : (real_##name = (Entry)dlsym(RTLD_DEFAULT, #name)), on_##name},
    const struct {
        void *function, *stand_in;
    } hooks[] = {MAKERS(LOOK_UP){PyType_Ready, on_type_ready},
                 {PyModule_AddType, on_add_type},
                 {PyModule_AddFunctions, on_add_functions},
                 {PyObject_GC_Track, on_track},
                 {PyEval_SaveThread, release_gil},
                 {PyEval_RestoreThread, retake_gil}};
    uintptr_t lowest = UINTPTR_MAX, highest = 0;
    for (size_t index = 0; index < Py_ARRAY_LENGTH(hooks); index++) {
        uintptr_t address = (uintptr_t)hooks[index].function;
        lowest = address ? Py_MIN(lowest, address) : lowest;
        highest = Py_MAX(highest, address);
    }
    for (void **word = start; word < end; word++) {
        uintptr_t value = (uintptr_t)*word;
        for (size_t index = 0;
             value >= lowest && value <= highest && index < Py_ARRAY_LENGTH(hooks); index++) {
            if (value == (uintptr_t)hooks[index].function)
                store_pointer(word, hooks[index].stand_in, false);
        }
    }
}
