/* `acquire` and `release` of a plain `threading.Semaphore` or `BoundedSemaphore`. */
#include "fast.h"

static Py_ssize_t count_of(PyObject *semaphore, PyObject *key) {
    Owned count = PyObject_GetAttr(semaphore, key);
    if (!count)
        PyErr_Clear();
    return count ? size_from(count) : -1;
}

static int set_value(PyObject *semaphore, Py_ssize_t value) {
    Owned number = PyLong_FromSsize_t(value);
    return number ? PyObject_SetAttr(semaphore, name._value, number) : -1;
}

/* Add `step`, which is 1 or -1, to the value. Waiting for a permit is left to the Python. */
static PyObject *change_locked(PyObject *semaphore, PyObject *waiters, int step, bool may_wait) {
    Py_ssize_t value = count_of(semaphore, name._value);
    if (value < 0)
        return DECLINED;
    if (step < 0 && !value)
        return may_wait ? DECLINED : Py_NewRef(Py_False);
    if (step < 0)
        return set_value(semaphore, value - 1) < 0 ? NULL : Py_NewRef(Py_True);
    if (IS(semaphore, BoundedSemaphore) && value >= count_of(semaphore, name._initial_value))
        return DECLINED;
    if (set_value(semaphore, value + 1) < 0 || wake_first(waiters, Py_True) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *change(const Caller *caller, PyObject *semaphore, int step, bool may_wait) {
    bool is_plain = IS(semaphore, Semaphore) || IS(semaphore, BoundedSemaphore);
    Owned condition = is_plain ? PyObject_GetAttr(semaphore, name._cond) : NULL;
    Owned lock = condition_field(condition, name._lock, the.Lock);
    Owned waiters = condition_field(condition, name._waiters, the.deque);
    Mutex mutex = {lock, HAS_GIL};
    int taken = lock && waiters ? take_mutex(caller, &mutex) : 0;
    if (taken <= 0)
        return taken ? NULL : DECLINED;
    Owned result = change_locked(semaphore, waiters, step, may_wait);
    return release_mutex(&mutex) < 0 ? NULL : Py_XNewRef(result);
}

PyObject *fast_semaphore_acquire(const Caller *caller, PyObject *const *args) {
    PyObject *blocking = args[1], *timeout = args[2];
    if (blocking == Py_False && timeout == Py_None)
        return change(caller, args[0], -1, false);
    /* Even a wait of no length raises an interrupt that is due. */
    bool may_wait = timeout != the.zero || is_cancellable(caller->task);
    return blocking == Py_True ? change(caller, args[0], -1, may_wait) : DECLINED;
}

PyObject *fast_semaphore_release(const Caller *caller, PyObject *const *args) {
    return args[1] == the.one ? change(caller, args[0], 1, false) : DECLINED;
}
