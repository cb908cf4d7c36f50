/* Direct calls: a patched call goes straight to its original when a quick test shows that it will
   not wait. Each function here has the same test as the Python wrapper that it stands before. */
#include "fast.h"

#define SETTING(index) PyTuple_GET_ITEM(call->settings, index)

PyObject *call_original(const Call *call) {
    return PyObject_Vectorcall(call->original, call->args, call->count, call->keywords);
}

static Py_ssize_t size_of_input(PyObject *input) {
    if (PyBytes_CheckExact(input) || PyByteArray_CheckExact(input))
        return Py_SIZE(input);
    if (PyMemoryView_Check(input))
        return PyMemoryView_GET_BUFFER(input)->len;
    return input == Py_None ? 0 : size_from(input);
}

/* The settings are the input's position, the least size that is compensated, and the objects that
   are in a compensated call. */
PyObject *direct_if_small(const Call *call) {
    Py_ssize_t position = size_from(SETTING(0));
    Py_ssize_t size = position < call->count ? size_of_input(call->args[position])
                      : call->keywords       ? -1
                                             : 0;
    bool is_small = 0 <= size && size < size_from(SETTING(1)) && !Py_SIZE(SETTING(2));
    return is_small ? call_original(call) : DECLINED;
}

/* `Pace.wrap`. */
PyObject *call_if_quick(const Call *call, PyObject *pace) {
    if (PEEK(pace, Pace_owed) != the.zero)
        return DECLINED;
    double began = monotonic();
    Owned result = call_original(call);
    if (monotonic() - began > PyFloat_AS_DOUBLE(the.SLOW)) {
        int outer = enter_section(call->state);
        PyObject *stamp = PyFloat_FromDouble(began);
        if (!stamp || clean_up(name.ended_late, pace, stamp) < 0)
            Py_CLEAR(result);
        Py_XDECREF(stamp);
        leave_section(call->state, outer);
    }
    return Py_XNewRef(result);
}

/* The setting is the pace. */
PyObject *direct_if_quick(const Call *call) {
    return call_if_quick(call, SETTING(0));
}

/* The setting is the table of each `SimpleQueue`'s waiting consumers. A queue that is in that
   table has a weak reference, which is quicker to look for. */
PyObject *direct_simple_put(const Call *call) {
    Owned result = call_original(call);
    if (!result)
        return NULL;
    FENCE();
    PyObject *queue = call->args[0];
    Py_ssize_t offset = Py_TYPE(queue)->tp_weaklistoffset;
    if (!__atomic_load_n((PyObject **)((char *)queue + offset), __ATOMIC_ACQUIRE))
        return Py_NewRef(result);
    Owned key = PyLong_FromVoidPtr(queue);
    Owned consumers = key ? item_of(SETTING(0), key) : NULL;
    int outer = enter_section(call->state);
#ifdef Py_GIL_DISABLED
    bool has_choice = consumers && Py_SIZE(consumers) > 1;
#else
    bool has_choice = false;
#endif
    int woken = has_choice  ? discard(PyObject_CallMethodNoArgs(consumers, name.wake_least_busy))
                : consumers ? wake_first(consumers, Py_True)
                            : 0;
    leave_section(call->state, outer);
    return key && woken >= 0 ? Py_NewRef(result) : NULL;
}
