/* The first attempt of `recv`, `recv_into`, `send` and `sendall`. Parking is left to the Python.

   An attempt never waits and moves a bounded number of bytes, so it keeps the GIL. */
#include "fast.h"
#include <errno.h>
#include <sys/socket.h>

#define MOST_BYTES (256 * 1024)

/* The descriptor of a blocking socket. For anything else it gives NULL, with no exception. */
static PyObject *descriptor_of(PyObject *sock, PyObject *flags) {
    Owned timeout = flags == the.zero ? PyObject_CallOneArg(the.timeout_in_c, sock) : NULL;
    bool blocks = timeout && (timeout == Py_None || PyFloat_AS_DOUBLE(timeout) != 0);
    PyObject *fd = blocks ? PyObject_CallOneArg(the.fileno, sock) : NULL;
    if (!fd)
        PyErr_Clear();
    return fd;
}

/* `before_receiving`. Return the descriptor, which is -1 if the Python must make the call. */
static int prepare_to_receive(const Caller *caller, PyObject *sock, PyObject *flags) {
    Owned fd = descriptor_of(sock, flags);
    if (!fd)
        return -1;
    PyObject *carrier = caller->carrier, *reactor = PEEK(carrier, Carrier_reactor);
    PyObject *yielded = PEEK(PEEK(carrier, Carrier_queues), RunQueues_yielded);
    int number = PyLong_AsLong(fd);
    bool just_sent = number == PyLong_AsLong(PEEK(reactor, Reactor_sent_on));
    SET(reactor, Reactor_sent_on, the.minus_one);
    if (!just_sent || !(Py_SIZE(PEEK(carrier, Host_ready)) || Py_SIZE(yielded)))
        return number;
    /* The socket may be closed during the others' turn, so this looks again. */
    return yield_to(caller, yielded) < 0 ? -1 : prepare_to_receive(caller, sock, flags);
}

static PyObject *after_failure(PyObject *if_not_ready) {
    if (errno == EAGAIN || errno == EINTR)
        return Py_NewRef(if_not_ready);
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Only these types give their bytes without running users' code. */
static bool get_bytes(PyObject *object, Py_buffer *view, int flags) {
    if (!PyBytes_CheckExact(object) && !PyByteArray_CheckExact(object) &&
        !PyMemoryView_Check(object))
        return false;
    if (PyObject_GetBuffer(object, view, flags) == 0)
        return view->len > 0 && view->len <= MOST_BYTES;
    PyErr_Clear();
    return false;
}

PyObject *fast_recv(const Caller *caller, PyObject *const *args) {
    Py_ssize_t size = size_from(args[1]);
    int fd = 0 < size && size <= MOST_BYTES ? prepare_to_receive(caller, args[0], args[2]) : -1;
    if (fd < 0)
        return PyErr_Occurred() ? NULL : DECLINED;
    Owned data = PyBytes_FromStringAndSize(NULL, size);
    if (!data)
        return NULL;
    ssize_t count = recv(fd, PyBytes_AS_STRING(data), size, MSG_DONTWAIT);
    if (count < 0)
        return after_failure(the.unfinished);
    return _PyBytes_Resize(&data, count) < 0 ? NULL : Py_NewRef(data);
}

PyObject *fast_recv_into(const Caller *caller, PyObject *const *args) {
    int fd = prepare_to_receive(caller, args[0], args[3]);
    if (fd < 0)
        return PyErr_Occurred() ? NULL : DECLINED;
    __attribute__((cleanup(PyBuffer_Release))) Py_buffer view = {0};
    Py_ssize_t size = size_from(args[2]);
    if (!get_bytes(args[1], &view, PyBUF_WRITABLE) || size < 0 || size > view.len)
        return DECLINED;
    ssize_t count = recv(fd, view.buf, size ? size : view.len, MSG_DONTWAIT);
    return count < 0 ? after_failure(the.unfinished) : PyLong_FromSsize_t(count);
}

/* Send all of the data and return its length, or else leave the rest to `send_rest`. */
static PyObject *transmit(const Caller *caller, PyObject *const *args, PyObject *is_sendall) {
    Owned fd = descriptor_of(args[0], args[2]);
    __attribute__((cleanup(PyBuffer_Release))) Py_buffer view = {0};
    if (!fd || !get_bytes(args[1], &view, PyBUF_SIMPLE))
        return DECLINED;
    SET(PEEK(caller->carrier, Carrier_reactor), Reactor_sent_on, fd);
    ssize_t count = send(PyLong_AsLong(fd), view.buf, view.len, MSG_DONTWAIT);
    if (count < 0)
        return after_failure(the.declined);
    if (count < view.len)
        return PyObject_CallFunction(the.send_rest, "OOnO", args[0], args[1], count, is_sendall);
    return is_sendall == Py_True ? Py_NewRef(Py_None) : PyLong_FromSsize_t(count);
}

PyObject *fast_send(const Caller *caller, PyObject *const *args) {
    return transmit(caller, args, Py_False);
}

PyObject *fast_sendall(const Caller *caller, PyObject *const *args) {
    return transmit(caller, args, Py_True);
}
