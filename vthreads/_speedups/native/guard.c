/* A buffered stream's method under its guard, while no other thread wants that guard.

   The method may run users' code, so unlike the other fast paths this one is not a section. */
#include "fast.h"

/* Count a line. Return 0, having done nothing, for the one after which the guard may be dropped. */
static int count_line(PyObject *guard) {
    Owned lines = PyNumber_Add(PEEK(guard, Guard_lines), the.one);
    if (!lines || lines == the.ENOUGH_LINES) /* Equal small ints are the same object. */
        return lines ? 0 : -1;
    SET(guard, Guard_lines, lines);
    return 1;
}

/* With the GIL, a guard that has never been contended is entered by one store, which halves the
   cost of a small write. `Guard._take` makes the entrant its holder if anyone else wants it. */
static int enter(const Caller *caller, PyObject *guard) {
    if (PEEK(guard, Guard_entrant) != Py_None)
        return 0;
    if (!HAS_GIL || PyDict_GET_SIZE(PEEK(guard, BaseLock__state)))
        return take(guard, caller->task);
    SET(guard, Guard_entrant, caller->task);
    return 1;
}

static int leave(const Caller *caller, PyObject *guard) {
    if (PEEK(guard, Guard_entrant) == caller->task) {
        SET(guard, Guard_entrant, Py_None);
        return 0;
    }
    return release_reentrant(caller, guard);
}

/* The setting says whether the method reads a line. */
PyObject *direct_guarded(const Call *call) {
    if (call->keywords || !call->count)
        return DECLINED;
    bool counts_lines = PyTuple_GET_ITEM(call->settings, 0) == Py_True;
    Owned guard = PyObject_GetAttr(call->args[0], name._vthreads_guard);
    if (guard == Py_None)
        Py_SETREF(guard, PyObject_CallOneArg(the.new_guard, call->args[0]));
    Caller caller;
    if (!guard)
        return NULL;
    if (!IS(guard, Guard) || !find_caller(&caller, ANY_HOST))
        return DECLINED;
    /* A stream's methods call each other: `close` calls `flush`. */
    bool is_inside = PEEK(guard, Guard_entrant) == caller.task;
    int entered = is_inside ? 0 : enter(&caller, guard);
    int may_call = entered > 0 && counts_lines ? count_line(guard) : entered + is_inside;
    PyObject *result = may_call < 0 ? NULL : may_call ? call_original(call) : DECLINED;
    if (entered > 0 && leave(&caller, guard) < 0)
        Py_CLEAR(result);
    forget_caller(&caller);
    return result;
}
