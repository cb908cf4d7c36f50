/* Small reads and writes of pipes, and writes to regular files. See `_io/files/descriptors.py`. */
#include "fast.h"
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/uio.h>

#ifdef RWF_NOWAIT
#define TRANSFER(call, fd, data, size) call(fd, &(struct iovec){data, size}, 1, -1, RWF_NOWAIT)
#define CAPACITY(fd) fcntl(fd, F_GETPIPE_SZ)
#else
#define CAPACITY(fd) 0
#define TRANSFER(call, fd, data, size) ((void)(fd), errno = ENOTSUP, -1)
#endif

/* Only a pipe has a capacity, and asking for that takes a third of the time of `fstat`. */
static bool is_pipe(Py_ssize_t fd) {
    return 0 <= fd && fd <= INT_MAX && CAPACITY(fd) > 0;
}

static bool is_regular(Py_ssize_t fd) {
    struct stat status;
    return 0 <= fd && fd <= INT_MAX && fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

/* `os.read`. */
PyObject *fast_read(const Caller *caller, PyObject *const *args) {
    Py_ssize_t fd = size_from(args[0]), size = size_from(args[1]);
    if (size <= 0 || size > MOST_BYTES || !is_pipe(fd))
        return DECLINED;
    for (;;) {
        Owned data = PyBytes_FromStringAndSize(NULL, size);
        if (!data)
            return NULL;
        ssize_t count = TRANSFER(preadv2, fd, PyBytes_AS_STRING(data), size);
        if (count >= 0)
            return _PyBytes_Resize(&data, count) < 0 ? NULL : Py_NewRef(data);
        if (errno != EAGAIN || fcntl(fd, F_GETFL) & O_NONBLOCK)
            return DECLINED;
        Py_CLEAR(data);
        Owned outcome = wait_fd(caller, args[0], POLLIN, Py_None, args[0]);
        if (!outcome || outcome == the.declined)
            return Py_XNewRef(outcome);
        if (outcome != Py_True) { /* The pipe has been closed, and this is its duplicate. */
            Owned duplicate = PyObject_GetAttrString(outcome, "fd");
            return duplicate ? PyObject_CallFunctionObjArgs(the.read, duplicate, args[1], NULL)
                             : NULL;
        }
    }
}

/* The kernel writes up to `PIPE_BUF` bytes whole or not at all, so none are ever left over. */
static PyObject *write_to_pipe(int fd, PyObject *data) {
    __attribute__((cleanup(PyBuffer_Release))) Py_buffer view = {0};
    if (!get_bytes(data, &view, PyBUF_SIMPLE) || view.len > PIPE_BUF)
        return DECLINED;
    ssize_t count = TRANSFER(pwritev2, fd, view.buf, view.len);
    if (count >= 0)
        return PyLong_FromSsize_t(count);
    return errno == EPIPE ? PyErr_SetFromErrno(PyExc_OSError) : DECLINED;
}

/* `os.write`, or else `FileIO.write`. The setting is the pace of writes to storage. */
PyObject *direct_write(const Call *call) {
    if (call->count != 2 || call->keywords)
        return DECLINED;
    PyObject *file = call->args[0];
    Py_ssize_t fd = size_from(file);
    if (Py_IS_TYPE(call->original, &PyMethodDescr_Type)) {
        Owned size = PyObject_GetAttr(file, name._vthreads_size);
        if (size && size_from(size) >= 0)
            return direct_if_quick(call);
        PyErr_Clear();
        Owned is_writable = PyObject_CallOneArg(the.is_writable, file);
        Owned number = is_writable == Py_True ? PyObject_CallOneArg(the.file_number, file) : NULL;
        fd = number ? size_from(number) : -1;
        PyErr_Clear();
    }
    if (is_pipe(fd))
        return write_to_pipe(fd, call->args[1]);
    return is_regular(fd) ? direct_if_quick(call) : DECLINED;
}
