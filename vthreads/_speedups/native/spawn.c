/* Starting a virtual thread from another: `spawn`, and `start_virtual` for a `threading.Thread`. */
#include "fast.h"

enum { IDENT_BITS = 20, IDENT_STEP = 8 }; /* These are as in `_core/idents.py`. */

static PyObject *next_ident(void) {
    Owned count = PyIter_Next(the.ident_count);
    long number = count ? PyLong_AsLong(count) : 0;
    Owned batch = count ? PyLong_FromLong(number >> IDENT_BITS) : NULL;
    Owned mapping = batch ? item_of(the.ident_batches, batch) : NULL;
    if (!mapping)
        return batch ? PyObject_CallOneArg(the.ident_in_new_batch, count) : NULL;
    Owned start = PyObject_GetAttr(mapping, name.start);
    long offset = number % (1 << IDENT_BITS) * IDENT_STEP;
    return start ? PyLong_FromLong(PyLong_AsLong(start) + offset) : NULL;
}

/* `Task(...)`. The fields that it is not given begin as those of a blank task. */
static PyObject *new_task(PyObject *thread, PyObject *fn, PyObject *args, PyObject *target,
                          PyObject *daemon) {
    PyTypeObject *class = (PyTypeObject *)the.Task;
    Owned ident = next_ident();
    Owned joiners = ident ? PyList_New(0) : NULL;
    PyObject *task = joiners ? PyType_GenericAlloc(class, 0) : NULL;
    if (!task)
        return NULL;
    *SLOT(task, Task_thread) = Py_NewRef(thread);
    *SLOT(task, Task_fn) = Py_NewRef(fn);
    *SLOT(task, Task_args) = Py_NewRef(args);
    *SLOT(task, Task_target) = Py_NewRef(target);
    *SLOT(task, Task_daemon) = Py_NewRef(daemon);
    *SLOT(task, Task_ident) = Py_NewRef(ident);
    *SLOT(task, Task_joiners) = Py_NewRef(joiners);
    PyObject **slots = (PyObject **)(task + 1), **blank = (PyObject **)(the.blank_task + 1);
    for (size_t n = 0; n < (class->tp_basicsize - sizeof *task) / sizeof *slots; n++) {
        if (!slots[n])
            slots[n] = Py_XNewRef(blank[n]);
    }
    return task;
}

/* Whether `Pool.submit` would just queue a task here. A closed pool has no quota. */
static bool stays_here(PyObject *carrier) {
    PyObject *pool = PEEK(carrier, Carrier_pool);
    Owned open = PyObject_GetAttr(pool, name.open);
    Owned quota = open ? PyObject_GetAttr(pool, name.quota) : NULL;
    if (!quota)
        PyErr_Clear();
    return quota && PySequence_Contains(open, carrier) > 0 &&
           PEEK(carrier, Carrier_keeps_children) == Py_True &&
           PEEK(carrier, Host_sleeping) == Py_False &&
           PyDict_GET_SIZE(PEEK(carrier, Carrier_registry)) < PyLong_AsSsize_t(quota);
}

static int queue_here(PyObject *carrier, PyObject *task) {
    PyObject *registry = PEEK(carrier, Carrier_registry);
    SET(task, Task_registry, registry);
    SET(task, Task_kernel_settings, PEEK(PEEK(carrier, Host_task), Task_kernel_settings));
    if (PyDict_SetItem(registry, PEEK(task, Task_ident), task) < 0)
        return -1;
    SET(task, Task_state, the.QUEUED);
    return append(PEEK(PEEK(carrier, Carrier_queues), RunQueues_unstarted), task);
}

static bool can_start(const Caller *caller) {
    return PEEK(caller->task, Task_carrier) == caller->carrier &&
           !PyList_GET_SIZE(the.always_inherited) && is_in_usual_mode() &&
           stays_here(caller->carrier);
}

static bool attribute_is(PyObject *object, PyObject *key, PyObject *expected) {
    Owned value = PyObject_GetAttr(object, key);
    if (!value)
        PyErr_Clear();
    return value == expected;
}

PyObject *fast_spawn(const Caller *caller, PyObject *const *args) {
    PyObject *fn = args[0];
    if (!PyCallable_Check(fn) || PyDict_GET_SIZE(args[2]) || !can_start(caller) ||
        !attribute_is(the.threading, name._trace_hook, Py_None) ||
        !attribute_is(the.threading, name._profile_hook, Py_None))
        return DECLINED;
    Owned call = NULL;
    if (the.run_with != Py_None) { /* Threads inherit their starter's context. */
        Owned context = PyContext_CopyCurrent();
        if (!context || !(call = PyTuple_Pack(4, context, fn, args[1], Py_None)))
            return NULL;
    }
    Owned thread = PyBaseObject_Type.tp_new((PyTypeObject *)the.Thread, the.nothing, NULL);
    PyObject *daemon = PEEK(caller->task, Task_daemon);
    Owned task = thread
                     ? new_task(thread, call ? the.run_with : fn, call ? call : args[1], fn, daemon)
                     : NULL;
    if (!task || PyObject_SetAttr(thread, name._vthreads_task, task) < 0 ||
        queue_here(caller->carrier, task) < 0)
        return NULL;
    return Py_NewRef(thread);
}

PyObject *fast_start_virtual(const Caller *caller, PyObject *const *args) {
    PyObject *thread = args[0], *pool = args[1], *inherit = args[2];
    if (pool != Py_None || !PyBool_Check(inherit) || !can_start(caller) ||
        !attribute_is(thread, name._initialized, Py_True) ||
        !attribute_is(thread, name._ident, Py_None) ||
        (PY_VERSION_HEX >= 0x030e0000 && !attribute_is(thread, name._context, Py_None)))
        return DECLINED;
    Owned target = PyObject_GetAttr(thread, name._target);
    Owned daemon = target ? PyObject_GetAttr(thread, name._daemonic) : NULL;
    if (!daemon || target == Py_None) {
        PyErr_Clear();
        return DECLINED;
    }
    Owned context = inherit == Py_True ? PyContext_CopyCurrent() : Py_NewRef(Py_None);
    Owned call = context ? PyTuple_Pack(2, thread, context) : NULL;
    Owned task = call ? new_task(thread, the.run_thread, call, target, daemon) : NULL;
    if (!task || PyObject_SetAttr(thread, name._vthreads_task, task) < 0 ||
        PyObject_SetAttr(thread, name._ident, PEEK(task, Task_ident)) < 0 ||
        PyObject_SetAttr(thread, name._started, the.STARTED_EVENT) < 0)
        return NULL;
    FENCE();
    if (!attribute_is(thread, name._vthreads_interrupted, Py_False) &&
        clean_up(the.take_early_interrupt, thread, task) < 0)
        return NULL;
    return queue_here(caller->carrier, task) < 0 ? NULL : Py_NewRef(Py_None);
}
