/* Waiting for one descriptor: `wait_fd`, `wait_fds`, and the steps that sockets and pipes build on.
 */
#include "fast.h"

#ifdef __linux__
#include <sys/epoll.h>

static bool arm(PyObject *reactor, int fd, int events) {
    int epoll = size_from(PEEK(reactor, Reactor_epoll));
    struct epoll_event event = {events | EPOLLONESHOT, {.fd = fd}};
    return epoll >= 0 && (epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &event) == 0 ||
                          (errno == ENOENT && epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0));
}
#else
#define arm(reactor, fd, events) false
#endif

/* `Reactor.add`, for a descriptor that has no other waiter. It gives the new waiter; or NULL, with
   no exception, if the Python must do the waiting. `stop_watching` must follow. */
PyObject *watch(const Caller *caller, PyObject *fd, int events, PyObject *on) {
    PyObject *reactor = PEEK(caller->carrier, Carrier_reactor),
             *table = PEEK(reactor, Reactor_table);
    if (!can_park(caller) || size_from(fd) < 0 || size_from(fd) > INT_MAX ||
        PyDict_Contains(table, fd))
        return NULL;
    Owned waiter = new_waiter(caller, the.FileWaiter, on);
    Owned entry = waiter ? Py_BuildValue("[(iO)]", events, waiter) : NULL;
    if (entry && arm(reactor, size_from(fd), events) && PyDict_SetItem(table, fd, entry) == 0)
        return Py_NewRef(waiter);
    PyErr_Clear();
    return NULL;
}

/* Whether the waiter's descriptor has been closed, so that the call must go on with a duplicate. */
bool is_replaced(PyObject *waiter) {
    Owned replacements = PyObject_GetAttr(waiter, name.replacements);
    return replacements != Py_None;
}

/* `Reactor.remove`. If an exception is being raised, it also lets any duplicate go. */
int stop_watching(const Caller *caller, PyObject *fd, int events, PyObject *waiter) {
    PyObject *reactor = PEEK(caller->carrier, Carrier_reactor),
             *table = PEEK(reactor, Reactor_table);
    Owned entry = PyErr_Occurred() ? NULL : item_of(table, fd);
    if (entry && PyList_CheckExact(entry))
        return PyDict_DelItem(table, fd);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    int removed = discard(PyObject_CallMethod(reactor, "remove", "OiO", fd, events, waiter));
    if (!type)
        return removed;
    PyErr_Restore(type, error, traceback);
    clean_up(the.take_duplicate, waiter, NULL);
    return -1;
}

PyObject *wait_fd(const Caller *caller, PyObject *fd, int events, PyObject *deadline,
                  PyObject *on) {
    Owned waiter = watch(caller, fd, events, on);
    if (!waiter)
        return DECLINED;
    Owned value = wait_for(caller, waiter, deadline);
    if (stop_watching(caller, fd, events, waiter) < 0)
        return NULL;
    Owned duplicate =
        is_replaced(waiter) ? PyObject_CallOneArg(the.take_duplicate, waiter) : Py_NewRef(Py_None);
    return duplicate == Py_None ? PyBool_FromLong(value != Py_None) : Py_XNewRef(duplicate);
}

PyObject *fast_wait_fd(const Caller *caller, PyObject *const *args) {
    Py_ssize_t events = size_from(args[1]);
    bool is_plain =
        0 <= events && events <= SHRT_MAX && (args[2] == Py_None || PyFloat_CheckExact(args[2]));
    return is_plain ? wait_fd(caller, args[0], events, args[2], args[3]) : DECLINED;
}

PyObject *fast_wait_fds(const Caller *caller, PyObject *const *args) {
    PyObject *fd, *events;
    if (PyDict_GET_SIZE(args[0]) != 1 || !PyDict_Next(args[0], &(Py_ssize_t){0}, &fd, &events))
        return DECLINED;
    Owned outcome = fast_wait_fd(caller, (PyObject *[]){fd, events, args[1], args[2]});
    if (!outcome || outcome == the.declined)
        return Py_XNewRef(outcome);
    if (PyBool_Check(outcome))
        Py_RETURN_NONE;
    /* Closing is no event, so the wait goes on with the duplicate. */
    return PyObject_CallFunction(the.wait_fds, "{NO}OO", PyObject_GetAttrString(outcome, "fd"),
                                 events, args[1], args[2]);
}
