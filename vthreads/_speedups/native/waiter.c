/* `Waiter`, and `join`. A wait that can be cancelled goes on in Python. */
#include "fast.h"

#define LONGEST_TIMEOUT 1e9

static double seconds_in(PyObject *timeout) {
    return PyFloat_CheckExact(timeout) ? PyFloat_AS_DOUBLE(timeout) : size_from(timeout);
}

/* Whether this is None, or a plain number of seconds that every call accepts. */
bool is_timeout(PyObject *timeout) {
    return timeout == Py_None ||
           (0 <= seconds_in(timeout) && seconds_in(timeout) < LONGEST_TIMEOUT);
}

PyObject *deadline_after(PyObject *timeout) {
    return timeout == Py_None ? Py_NewRef(Py_None)
                              : PyFloat_FromDouble(monotonic() + seconds_in(timeout));
}

PyObject *new_waiter(const Caller *caller, PyObject *class, PyObject *on) {
    Owned ticket = PyList_New(1);
    if (!ticket)
        return NULL;
    PyList_SET_ITEM(ticket, 0, Py_NewRef(caller->task));
    PyObject *waiter = PyType_GenericAlloc((PyTypeObject *)class, 0);
    if (waiter) {
        *SLOT(waiter, Waiter_host) = Py_NewRef(caller->carrier);
        *SLOT(waiter, Waiter_ticket) = Py_NewRef(ticket);
        *SLOT(waiter, Waiter_on) = Py_NewRef(on);
        *SLOT(waiter, Waiter_value) = Py_NewRef(Py_None);
    }
    return waiter;
}

/* `ticket.pop()`. It gives NULL, with no exception, if the wait has ended already. */
static PyObject *claim(PyObject *waiter) {
    PyObject *ticket = PEEK(waiter, Waiter_ticket), *task = NULL;
#ifdef Py_GIL_DISABLED
    Py_BEGIN_CRITICAL_SECTION(ticket);
#endif
    if (PyList_GET_SIZE(ticket)) {
        task = PyList_GET_ITEM(ticket, 0);
        Py_SET_SIZE(ticket, 0);
        PyList_SET_ITEM(ticket, 0, NULL);
    }
#ifdef Py_GIL_DISABLED
    Py_END_CRITICAL_SECTION();
#endif
    return task;
}

int wake(PyObject *waiter, PyObject *value) {
    if (!IS(waiter, Waiter) && !IS(waiter, Sender)) {
        Owned woken = PyObject_CallMethodOneArg(waiter, name.wake, value);
        return woken ? woken == Py_True : -1;
    }
    PyObject *host = PEEK(waiter, Waiter_host);
    Owned task = claim(waiter);
    if (!task || PEEK(host, Host_state) == the.GONE)
        return 0;
    SET(waiter, Waiter_value, value);
    if (append(PEEK(host, Host_ready), task) < 0)
        return -1;
    FENCE();
    if (PEEK(host, Host_sleeping) == Py_True)
        return discard(PyObject_CallMethodNoArgs(host, name.wake)) < 0 ? -1 : 1;
    return 1;
}

/* Wake the first in a deque whose wait has not ended. Return 0 if there is none. */
int wake_first(PyObject *waiters, PyObject *value) {
    for (;;) {
        Owned waiter = pop_left(waiters);
        int woken = waiter ? wake(waiter, value) : 0;
        if (woken || !waiter)
            return woken;
    }
}

/* `raise_later`, for the exception that is being raised. */
static void keep_error(PyObject *task) {
    Owned type = NULL;
    Owned error = NULL;
    Owned traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    SET(task, Task_interruption, error);
}

/* `Waiter.wait`, for a task that was calm just now. `deadline` is a float or None. */
PyObject *wait_for(const Caller *caller, PyObject *waiter, PyObject *deadline) {
    PyObject *task = caller->task;
    bool failed = false, timed_out = false;
    SET(waiter, Waiter_deadline, deadline);
    SET(task, Task_waiter, waiter);
    FENCE();
    while (!failed && PEEK(waiter, Waiter_value) == Py_None) {
        if (is_cancellable(task))
            break;
        if (deadline != Py_None && monotonic() >= PyFloat_AS_DOUBLE(deadline)) {
            timed_out = discard(claim(waiter)) == 0;
            break;
        }
        if (unmount(caller, waiter, deadline) < 0) {
            failed = discard(claim(waiter)) == 0;
            if (!failed) /* What the winner has handed over must not be lost. */
                keep_error(task);
        }
    }
    SET(task, Task_waiter, Py_None);
    if (!failed && !timed_out && PEEK(waiter, Waiter_value) == Py_None)
        return PyObject_Vectorcall(the.wait, (PyObject *[]){waiter, deadline}, 2, NULL);
    PyObject *value = failed ? NULL : GET(waiter, Waiter_value);
    SET(waiter, Waiter_value, Py_None);
    SET(waiter, Waiter_on, Py_None);
    return value;
}

PyObject *fast_wait(const Caller *caller, PyObject *const *args) {
    PyObject *waiter = args[0], *deadline = args[1];
    if (!PyObject_TypeCheck(waiter, (PyTypeObject *)the.Waiter) ||
        PEEK(waiter, Waiter_host) != caller->carrier || !is_calm(caller->task) ||
        (deadline != Py_None && !PyFloat_CheckExact(deadline)))
        return DECLINED;
    return wait_for(caller, waiter, deadline);
}

PyObject *fast_join(const Caller *caller, PyObject *const *args) {
    PyObject *task = args[0], *deadline = args[1], *on = args[2];
    if (!IS(task, Task) || task == caller->task || deadline != Py_None || !is_calm(caller->task))
        return DECLINED;
    PyObject *joiners = PEEK(task, Task_joiners);
    Owned waiter = new_waiter(caller, the.Waiter, on == Py_None ? task : on);
    if (!waiter || PyList_Append(joiners, waiter) < 0)
        return NULL;
    FENCE();
    PyObject *state = PEEK(task, Task_state);
    bool is_alive = state == the.QUEUED || state == the.STARTED;
    if (is_alive && discard(wait_for(caller, waiter, Py_None)) == 0)
        Py_RETURN_NONE;
    discard(claim(waiter));
    return clean_up(the.discard_waiter, joiners, waiter) < 0 || is_alive ? NULL : DECLINED;
}
