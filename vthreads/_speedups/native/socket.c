/* `recv` and `recv_into` up to the attempt after their first wait, and the first attempt of `send`
   and `sendall`. The Python makes the rest of a longer call. */
#include "fast.h"
#include <poll.h>
#include <sys/socket.h>

/* What a call needs to know of its socket. Both fields are owned, or NULL. */
typedef struct {
    PyObject *fd, *timeout;
} Socket;

static void drop_socket(Socket *socket) {
    Py_CLEAR(socket->fd);
    Py_CLEAR(socket->timeout);
}

static bool blocks(const Socket *socket) {
    return socket->timeout == Py_None || PyFloat_AS_DOUBLE(socket->timeout) != 0;
}

/* Whether some socket may wait otherwise than its timeout says. See `socket_modes.py`. */
static bool has_kernel_modes(void) {
    Owned are_used = PyObject_GetAttr(the.socket_modes, name.kernel_timeouts_used);
    return are_used != Py_False;
}

/* Return false if the Python must make the call, as it must where TLS holds the timeout at 0. */
static bool inspect_socket(PyObject *sock, PyObject *flags, Socket *socket) {
    socket->timeout = flags == the.zero ? PyObject_CallOneArg(the.timeout_in_c, sock) : NULL;
    socket->fd = socket->timeout ? PyObject_CallOneArg(the.fileno, sock) : NULL;
    if (socket->fd && size_from(socket->fd) >= 0)
        return blocks(socket) ||
               !(has_kernel_modes() || PyObject_HasAttr(sock, name._vthreads_tls));
    PyErr_Clear();
    return false;
}

/* `before_receiving`. Return 1 if other threads have had a turn. */
static int yield_for_reply(const Caller *caller, PyObject *fd) {
    PyObject *carrier = caller->carrier, *reactor = PEEK(carrier, Carrier_reactor);
    PyObject *yielded = PEEK(PEEK(carrier, Carrier_queues), RunQueues_yielded);
    bool just_sent = size_from(fd) == size_from(PEEK(reactor, Reactor_sent_on));
    SET(reactor, Reactor_sent_on, the.minus_one);
    if (!just_sent || !(Py_SIZE(PEEK(carrier, Host_ready)) || Py_SIZE(yielded)))
        return 0;
    return yield_to(caller, yielded) < 0 ? -1 : 1;
}

static PyObject *after_failure(PyObject *if_not_ready) {
    if (errno == EAGAIN || errno == EINTR)
        return Py_NewRef(if_not_ready);
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Only these types give their bytes without running users' code. */
bool get_bytes(PyObject *object, Py_buffer *view, int flags) {
    if (!PyBytes_CheckExact(object) && !PyByteArray_CheckExact(object) &&
        !PyMemoryView_Check(object))
        return false;
    if (PyObject_GetBuffer(object, view, flags) == 0)
        return view->len > 0 && view->len <= MOST_BYTES;
    PyErr_Clear();
    return false;
}

/* An attempt gives `UNFINISHED` if there is nothing to receive. */
typedef PyObject *Attempt(int fd, PyObject *const *args);

static PyObject *try_recv(int fd, PyObject *const *args) {
    Py_ssize_t size = size_from(args[1]);
    if (size <= 0 || size > MOST_BYTES)
        return DECLINED;
    Owned data = PyBytes_FromStringAndSize(NULL, size);
    if (!data)
        return NULL;
    ssize_t count = recv(fd, PyBytes_AS_STRING(data), size, MSG_DONTWAIT);
    if (count < 0)
        return after_failure(the.unfinished);
    return _PyBytes_Resize(&data, count) < 0 ? NULL : Py_NewRef(data);
}

static PyObject *try_recv_into(int fd, PyObject *const *args) {
    __attribute__((cleanup(PyBuffer_Release))) Py_buffer view = {0};
    Py_ssize_t size = size_from(args[2]);
    if (!get_bytes(args[1], &view, PyBUF_WRITABLE) || size < 0 || size > view.len)
        return DECLINED;
    ssize_t count = recv(fd, view.buf, size ? size : view.len, MSG_DONTWAIT);
    return count < 0 ? after_failure(the.unfinished) : PyLong_FromSsize_t(count);
}

/* The first round of `repeat`. If it makes a wait, it sets `waiter`. */
static PyObject *wait_and_retry(const Caller *caller, const Socket *socket, Attempt *attempt,
                                PyObject *const *args, PyObject **waiter) {
    if (!is_timeout(socket->timeout) || (socket->timeout == Py_None && has_kernel_modes()))
        return UNFINISHED;
    Owned deadline = deadline_after(socket->timeout);
    if (!deadline || !(*waiter = watch(caller, socket->fd, POLLIN, args[0])))
        return deadline ? UNFINISHED : NULL;
    SET(*waiter, Waiter_deadline, deadline);
    /* Without the GIL, a `close` may have come since the attempt, and found no waiter. */
    Owned fd = HAS_GIL ? Py_NewRef(socket->fd) : PyObject_CallOneArg(the.fileno, args[0]);
    Owned value = size_from(fd) < 0 ? Py_NewRef(Py_None) : wait_for(caller, *waiter, deadline);
    bool may_retry = value && value != Py_None && !is_replaced(*waiter);
    Owned result = may_retry ? attempt(size_from(fd), args) : UNFINISHED;
    return stop_watching(caller, socket->fd, POLLIN, *waiter) < 0 ? NULL : Py_NewRef(result);
}

/* `args` are the socket, one or two arguments for `attempt`, and at `last` the flags. */
static PyObject *receive(const Caller *caller, Attempt *attempt, PyObject *const *args, int last) {
    __attribute__((cleanup(drop_socket))) Socket socket = {0};
    if (!inspect_socket(args[0], args[last], &socket))
        return DECLINED;
    int has_yielded = blocks(&socket) ? yield_for_reply(caller, socket.fd) : 0;
    if (has_yielded) /* The socket may have been closed meanwhile, so this looks again. */
        return has_yielded < 0 ? NULL : receive(caller, attempt, args, last);
    Owned result = attempt(size_from(socket.fd), args);
    if (result == the.unfinished && !blocks(&socket)) {
        errno = EAGAIN;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    Owned waiter = NULL;
    if (result == the.unfinished)
        Py_SETREF(result, wait_and_retry(caller, &socket, attempt, args, &waiter));
    if (result != the.unfinished)
        return Py_XNewRef(result);
    return PyObject_CallFunctionObjArgs(the.receive_later, waiter ?: Py_None, args[0], args[1],
                                        last > 2 ? args[2] : NULL, NULL);
}

PyObject *fast_recv(const Caller *caller, PyObject *const *args) {
    return receive(caller, try_recv, args, 2);
}

PyObject *fast_recv_into(const Caller *caller, PyObject *const *args) {
    return receive(caller, try_recv_into, args, 3);
}

/* Send all of the data and return its length, or else leave the rest to `send_rest`. */
static PyObject *transmit(const Caller *caller, PyObject *const *args, PyObject *is_sendall) {
    __attribute__((cleanup(drop_socket))) Socket socket = {0};
    __attribute__((cleanup(PyBuffer_Release))) Py_buffer view = {0};
    if (!inspect_socket(args[0], args[2], &socket) || !blocks(&socket) ||
        !get_bytes(args[1], &view, PyBUF_SIMPLE))
        return DECLINED;
    SET(PEEK(caller->carrier, Carrier_reactor), Reactor_sent_on, socket.fd);
    ssize_t count = send(size_from(socket.fd), view.buf, view.len, MSG_DONTWAIT);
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
