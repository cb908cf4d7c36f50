/* Taking and releasing a lock that nobody waits for. The holder is the item 0 of its state. */
#include "fast.h"

int take(PyObject *lock, PyObject *task) {
    PyObject *state = PEEK(lock, BaseLock__state);
#if PY_VERSION_HEX >= 0x030d0000
    int was_taken = PyDict_SetDefaultRef(state, the.zero, task, NULL);
    return was_taken < 0 ? -1 : !was_taken;
#else
    Py_ssize_t before = PyDict_GET_SIZE(state);
    return PyDict_SetDefault(state, the.zero, task) ? PyDict_GET_SIZE(state) > before : -1;
#endif
}

static bool has_waiters(PyObject *lock) {
    if (PEEK(lock, BaseLock__waiters) == Py_None)
        return false;
    Owned waiters = GET(lock, BaseLock__waiters);
    return waiters != Py_None && Py_SIZE(waiters);
}

/* `BaseLock.release`. It keeps an exception that is being raised. */
int unlock(PyObject *lock) {
    if (PyErr_Occurred() || has_waiters(lock))
        return clean_up(name.release, lock, NULL);
    if (PyDict_DelItem(PEEK(lock, BaseLock__state), the.zero) < 0) {
        PyErr_SetString(PyExc_RuntimeError, "release unlocked lock");
        return -1;
    }
    FENCE();
    return has_waiters(lock) ? clean_up(name._wake_next, lock, NULL) : 0;
}

bool is_holder(PyObject *lock, PyObject *task) {
    Owned holder = item_of(PEEK(lock, BaseLock__state), the.zero);
    return holder == task;
}

/* Release a reentrant lock that `task` holds once. Return 0, having done nothing, if it does not,
   or if others wait. */
int unlock_reentrant(PyObject *lock, PyObject *task) {
    if (!is_holder(lock, task) || PEEK(lock, ReentrantLock__depth) != the.zero || has_waiters(lock))
        return 0;
    return unlock(lock) < 0 ? -1 : 1;
}

/* `ReentrantLock.release`, from outside a section. It keeps an exception that is being raised. */
int release_reentrant(const Caller *caller, PyObject *lock) {
    int outer = enter_section(caller->state);
    int released = PyErr_Occurred() ? 0 : unlock_reentrant(lock, caller->task);
    if (!released)
        released = clean_up(name.release, lock, NULL);
    leave_section(caller->state, outer);
    return released;
}

/* An `RLock` made without `__init__` has no state, which the Python reports. */
bool is_plain_lock(PyObject *lock) {
    return (IS(lock, Lock) || IS(lock, RLock)) && PEEK(lock, BaseLock__state);
}

/* Add `step` to the depth of an `RLock`, if `task` holds it. Return 0 if it does not. */
static int change_depth(PyObject *lock, PyObject *task, PyObject *step) {
    if (!IS(lock, RLock) || !is_holder(lock, task))
        return 0;
    Owned depth = PyNumber_Add(PEEK(lock, ReentrantLock__depth), step);
    if (depth)
        SET(lock, ReentrantLock__depth, depth);
    return depth ? 1 : -1;
}

PyObject *fast_enter(const Caller *caller, PyObject *const *args) {
    if (!is_plain_lock(args[0]))
        return DECLINED;
    int taken = take(args[0], caller->task) ?: change_depth(args[0], caller->task, the.one);
    return taken < 0 ? NULL : taken ? Py_NewRef(Py_True) : DECLINED;
}

PyObject *fast_acquire(const Caller *caller, PyObject *const *args) {
    PyObject *blocking = args[1], *timeout = args[2];
    bool is_valid = timeout == the.minus_one
                        ? PyBool_Check(blocking)
                        : blocking == Py_True && timeout != Py_None && is_timeout(timeout);
    return is_valid ? fast_enter(caller, args) : DECLINED;
}

PyObject *fast_release(const Caller *caller, PyObject *const *args) {
    PyObject *lock = args[0];
    if (!is_plain_lock(lock) || has_waiters(lock))
        return DECLINED;
    int released;
    if (IS(lock, Lock))
        released = unlock(lock) < 0 ? -1 : 1;
    else if (PEEK(lock, ReentrantLock__depth) == the.zero)
        released = unlock_reentrant(lock, caller->task);
    else
        released = change_depth(lock, caller->task, the.minus_one);
    return released < 0 ? NULL : released ? Py_NewRef(Py_None) : DECLINED;
}
