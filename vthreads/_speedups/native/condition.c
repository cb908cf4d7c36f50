/* `threading.Condition` on one of our locks: `with`, `wait` and `notify`. */
#include "fast.h"

/* An attribute of a plain condition, if it is of `class`, or is one of our locks if that is NULL.
   Otherwise it gives NULL, with no exception. */
PyObject *condition_field(PyObject *condition, PyObject *key, PyObject *class) {
    PyObject *value =
        condition && IS(condition, Condition) ? PyObject_GetAttr(condition, key) : NULL;
    if (value && (class ? (PyObject *)Py_TYPE(value) == class : is_plain_lock(value)))
        return value;
    Py_XDECREF(value);
    PyErr_Clear();
    return NULL;
}

/* Return 0 if another thread holds it. */
int take_mutex(const Caller *caller, Mutex *mutex) {
    if (mutex->may_elide && !PyDict_GET_SIZE(PEEK(mutex->lock, BaseLock__state)))
        return 1;
    mutex->may_elide = false;
    return take(mutex->lock, caller->task);
}

int release_mutex(const Mutex *mutex) {
    return mutex->may_elide ? 0 : unlock(mutex->lock);
}

/* `Condition.wait`. Return 0 at the deadline. The mutex is held again however the wait ends. */
int wait_notified(const Caller *caller, PyObject *condition, Mutex *mutex, PyObject *waiters,
                  PyObject *deadline) {
    Owned waiter = new_waiter(caller, the.Waiter, condition);
    if (!waiter || append(waiters, waiter) < 0 || release_mutex(mutex) < 0)
        return -1;
    Owned value = wait_for(caller, waiter, deadline);
    bool is_woken = value && value != Py_None;
    if (!is_woken || take_mutex(caller, mutex) <= 0) {
        bool failed = clean_up(name._acquire_regardless, mutex->lock, NULL) < 0;
        mutex->may_elide = failed; /* The caller must release only what has been taken. */
        if (failed)
            return -1;
    }
    if (!is_woken && clean_up(the.discard_waiter, waiters, waiter) < 0)
        return -1;
    return value ? is_woken : -1;
}

PyObject *fast_condition_enter(const Caller *caller, PyObject *const *args) {
    Owned lock = condition_field(args[0], name._lock, NULL);
    return lock ? fast_enter(caller, &lock) : DECLINED;
}

PyObject *fast_condition_exit(const Caller *caller, PyObject *const *args) {
    Owned lock = condition_field(args[0], name._lock, NULL);
    return lock ? fast_release(caller, &lock) : DECLINED;
}

PyObject *fast_condition_wait(const Caller *caller, PyObject *const *args) {
    Owned lock = condition_field(args[0], name._lock, NULL);
    Owned waiters = condition_field(args[0], name._waiters, the.deque);
    if (!lock || !waiters || !can_park(caller) || !is_holder(lock, caller->task) ||
        (IS(lock, RLock) && PEEK(lock, ReentrantLock__depth) != the.zero) || !is_timeout(args[1]))
        return DECLINED;
    Owned deadline = deadline_after(args[1]);
    int woken =
        deadline ? wait_notified(caller, args[0], &(Mutex){lock, false}, waiters, deadline) : -1;
    return woken < 0 ? NULL : PyBool_FromLong(woken);
}

PyObject *fast_condition_notify(const Caller *caller, PyObject *const *args) {
    Owned lock = condition_field(args[0], name._lock, NULL);
    Owned waiters = condition_field(args[0], name._waiters, the.deque);
    Py_ssize_t count = size_from(args[1]);
    if (!lock || !waiters || count < 0 || !is_holder(lock, caller->task))
        return DECLINED;
    int woken = 1;
    while (count-- && woken > 0)
        woken = wake_first(waiters, Py_True);
    return woken < 0 ? NULL : Py_NewRef(Py_None);
}
