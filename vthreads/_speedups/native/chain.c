/* The part of `Carrier._work` between one brief task's function and the next one's.

   Python calls the functions, since a C frame beneath them would cost every parked thread. */
#include "fast.h"

/* Whether the thread state holds nothing that an ending thread must clear. */
static bool is_blank(PyThreadState *state) {
#if PY_VERSION_HEX >= 0x030d0000
    if (state->threading_local_sentinel)
        return false;
#endif
    return !(state->dict || state->c_tracefunc || state->c_profilefunc ||
             state->async_gen_firstiter);
}

/* `ending.release_all`. Finalizers run here and may block, so this leaves the section. */
static bool release_all(const Caller *caller, PyObject *worker) {
    PyThreadState *state = caller->state;
    PyObject *task = caller->task;
    leave_section(state, 0);
    SET(task, Task_fn, Py_None);
    SET(task, Task_target, Py_None);
    SET(task, Task_args, the.nothing);
    if (is_blank(state) && state->context && !PyErr_Occurred())
        PyObject_SetAttr(worker, name.gr_context, Py_None);
    if (is_blank(state))
        SET(task, Task_thread, Py_None);
    if (PyErr_Occurred())
        PyErr_Clear();
    enter_section(state);
    return is_blank(state) && !state->context && is_in_usual_mode() &&
           !PyDict_GET_SIZE(the.calls_on_mount) && PEEK(caller->carrier, Host_state) != the.GONE;
}

/* End the current task, mount the next unstarted one, and return that. */
PyObject *fast_chain(const Caller *caller, PyObject *const *args) {
    PyObject *carrier = caller->carrier, *task = caller->task;
    PyObject *unstarted = PEEK(PEEK(carrier, Carrier_queues), RunQueues_unstarted);
    if (!Py_SIZE(unstarted) || !is_blank(caller->state) || is_cancellable(task) ||
        !release_all(caller, args[0]))
        return DECLINED;
    double now = monotonic(), took = now - PyFloat_AS_DOUBLE(PEEK(carrier, Carrier_mounted_at));
    bool has_parked = PEEK(task, Task_greenlet);
    if (has_parked || took > PyFloat_AS_DOUBLE(the.BRIEF) ||
        now >= PyFloat_AS_DOUBLE(PEEK(carrier, Carrier_hub_due)))
        return DECLINED;
    Owned stamp = PyFloat_FromDouble(now);
    Owned next = stamp ? pop_left(unstarted) : NULL;
    if (!next)
        return stamp ? DECLINED : NULL;
    SET(task, Task_greenlet, PEEK(carrier, Carrier_hub));
    SET(carrier, Host_task, next);
    SET(carrier, Carrier_mounted_at, stamp);
    SET(next, Task_carrier, carrier);
    SET(next, Task_state, the.STARTED);
    int failed = PyDict_DelItem(PEEK(task, Task_registry), PEEK(task, Task_ident));
    SET(task, Task_state, the.DONE);
    FENCE();
    if (failed || (Py_SIZE(PEEK(task, Task_joiners)) && clean_up(name.wake_joiners, task, NULL)))
        PyErr_WriteUnraisable(NULL); /* The next task has mounted, and must run. */
    return Py_NewRef(next);
}
