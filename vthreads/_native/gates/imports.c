/* Standing in for some of the CPython functions that a library imports, by changing the library's
   pointers to them. That is how we learn that it releases the GIL, or has made a class or a
   callable, which it may do at any time. */
#include "gates.h"

#include <dlfcn.h>

PyObject *recorded; /* a list of what has been made while an import is in progress, or NULL */

static void made(PyObject *object) {
    if (object && PyThreadState_Get()->interp == interpreter) {
        gate_object(object);
        if (recorded && PyList_Append(recorded, object))
            PyErr_Clear();
    }
}

/* Each of these makes an object: its result, or the argument with that index. None takes more than
   four arguments, and each of those is a pointer or an integer. Some exist only in later Pythons.
 */
enum { RESULT = 4 };
#define MAKERS(EACH)                                                                               \
    EACH(PyCMethod_New, RESULT)                                                                    \
    EACH(PyCFunction_NewEx, RESULT)                                                                \
    EACH(PyCFunction_New, RESULT)                                                                  \
    EACH(PyDescr_NewMethod, RESULT)                                                                \
    EACH(PyDescr_NewClassMethod, RESULT)                                                           \
    EACH(PyDescr_NewGetSet, RESULT)                                                                \
    EACH(PyModule_Create2, RESULT)                                                                 \
    EACH(PyStructSequence_NewType, RESULT)                                                         \
    EACH(PyType_FromSpec, RESULT)                                                                  \
    EACH(PyType_FromSpecWithBases, RESULT)                                                         \
    EACH(PyType_FromModuleAndSpec, RESULT)                                                         \
    EACH(PyType_FromMetaclass, RESULT)                                                             \
    EACH(PyType_FromSlots, RESULT)                                                                 \
    EACH(PyType_Ready, 0)                                                                          \
    EACH(PyStructSequence_InitType, 0)                                                             \
    EACH(PyStructSequence_InitType2, 0)                                                            \
    EACH(PyModule_AddFunctions, 0)                                                                 \
    EACH(PyModule_AddType, 1)

#define STAND_IN(name, where)                                                                      \
    static Entry real_##name;                                                                      \
    static void *on_##name(void *first, void *second, void *third, void *fourth) {                 \
        void *values[] = {first, second, third, fourth,                                            \
                          real_##name(first, second, third, fourth, NULL)};                        \
        if (!PyErr_Occurred())                                                                     \
            made(values[where]);                                                                   \
        return values[RESULT];                                                                     \
    }
MAKERS(STAND_IN)

/* This is the last step in making a Cython function, and is also one in freeing some objects. */
static void on_track(PyObject *object) {
    PyObject_GC_Track(object);
    if (is_cython_function(object) && Py_REFCNT(object))
        made(object);
}

/* Search a library's data for pointers to those functions. */
void hook_imports(void **start, void **end) {
#define LOOK_UP(name, where)                                                                       \
    {real_##name ? real_##name : (real_##name = (Entry)dlsym(RTLD_DEFAULT, #name)), on_##name},
    const struct {
        void *function, *stand_in;
    } hooks[] = {MAKERS(LOOK_UP){PyObject_GC_Track, on_track},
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
