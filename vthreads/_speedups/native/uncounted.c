/* `stacks.hold_parked`, for free-threaded 3.14. See `_cpython/deferred_references.py`. */
#include "fast.h"

#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX < 0x030f0000
#define Py_BUILD_CORE
#include "internal/pycore_frame.h"
#include "internal/pycore_interpframe_structs.h"

enum { TAG = 3, UNCOUNTED = 1, DEFERRED = 1 << 6, CACHE_SIZE = 1024 };
enum { CACHE_LINE = 64, PREFETCHED = 1024 };

typedef struct {
    PyObject *held;
    uintptr_t seen[CACHE_SIZE]; /* Most threads run the same functions, so most references recur. */
} Scan;

static int hold(Scan *scan, _PyStackRef reference) {
    PyObject *object = (PyObject *)(reference.bits & ~(uintptr_t)TAG);
    uintptr_t *seen = &scan->seen[reference.bits / 16 % CACHE_SIZE];
    if ((reference.bits & TAG) != UNCOUNTED || !object || *seen == reference.bits)
        return 0;
    *seen = reference.bits;
    if (!(object->ob_gc_bits & DEFERRED))
        return 0;
    Owned address = PyLong_FromVoidPtr(object);
    return address ? PyDict_SetItem(scan->held, address, object) : -1;
}

/* greenlet links a parked stack's frames past those that lie on the C stack. */
static int hold_stack(Scan *scan, _PyInterpreterFrame *frame) {
    for (; frame; frame = frame->previous) {
        if (hold(scan, frame->f_executable) < 0 || hold(scan, frame->f_funcobj) < 0)
            return -1;
        _PyStackRef *end = frame->stackpointer ? frame->stackpointer : frame->localsplus;
        for (_PyStackRef *slot = frame->localsplus; slot < end; slot++) {
            if (hold(scan, *slot) < 0)
                return -1;
        }
    }
    return 0;
}

/* A thread's outer frames lie just below its innermost one. */
static void prefetch_stack(const _PyInterpreterFrame *frame) {
    for (int offset = -PREFETCHED; frame && offset <= 2 * CACHE_LINE; offset += CACHE_LINE)
        __builtin_prefetch((const char *)frame + offset);
}

/* Each stack is fetched from memory while the one before it is scanned. */
PyObject *hold_parked(PyObject *Py_UNUSED(module), PyObject *args) {
    _PyInterpreterFrame *fetched = NULL;
    Scan scan = {0};
    PyObject *registry, *task;
    if (!PyArg_ParseTuple(args, "O!O!", &PyDict_Type, &registry, &PyDict_Type, &scan.held))
        return NULL;
    for (Py_ssize_t at = 0; PyDict_Next(registry, &at, NULL, &task);) {
        PyObject *greenlet = PEEK(task, Task_greenlet);
        Owned frame = greenlet ? PyObject_GetAttr(greenlet, name.gr_frame) : Py_NewRef(Py_None);
        if (!frame)
            return NULL;
        _PyInterpreterFrame *next = PyFrame_Check(frame) ? ((PyFrameObject *)frame)->f_frame : NULL;
        prefetch_stack(next);
        if (hold_stack(&scan, fetched) < 0)
            return NULL;
        fetched = next;
    }
    return hold_stack(&scan, fetched) < 0 ? NULL : Py_NewRef(Py_None);
}
#else
PyObject *hold_parked(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    Py_RETURN_NONE; /* The collector sees every reference here. */
}
#endif
