/* A buffered stream's method under its guard, while no other thread wants that guard.

   The method may run users' code, so unlike the other fast paths this one is not a section. */
#include "fast.h"

/* Count a line. Return 0, having done nothing, for the one after which the guard may be dropped. */
static int count_line(PyObject *guard) {
    PyObject *before = PEEK(guard, Guard_lines);
    Owned lines = PyNumber_Add(before ? before : the.zero, the.one);
    if (!lines || lines == the.ENOUGH_LINES) /* Equal small ints are the same object. */
        return lines ? 0 : -1;
    SET(guard, Guard_lines, lines);
    return 1;
}

static int release(const Caller *caller, PyObject *guard) {
    int outer = enter_section(caller->state);
    int released = PyErr_Occurred() ? 0 : unlock_reentrant(guard, caller->task);
    if (!released)
        released = clean_up(name.release, guard, NULL);
    leave_section(caller->state, outer);
    return released;
}

/* The setting says whether the method reads a line. */
PyObject *direct_guarded(const Call *call) {
    if (call->keywords || !call->count)
        return DECLINED;
    bool counts_lines = PyTuple_GET_ITEM(call->settings, 0) == Py_True;
    Owned guard = PyObject_GetAttr(call->args[0], name._vthreads_guard);
    Caller caller;
    if (!guard)
        return NULL;
    if (!IS(guard, Guard) || !find_caller(&caller, ANY_HOST))
        return DECLINED;
    int taken = take(guard, caller.task);
    int may_call = taken > 0 && counts_lines ? count_line(guard) : taken;
    PyObject *result = may_call < 0 ? NULL : may_call ? call_original(call) : DECLINED;
    if (taken > 0 && release(&caller, guard) < 0)
        Py_CLEAR(result);
    forget_caller(&caller);
    return result;
}
