/* `put` and `get` of a plain `queue.Queue`, under its own mutex and with its own conditions. */
#include "fast.h"

/* The attributes of a queue. Each is owned, or NULL. */
typedef struct {
    PyObject *attributes, *not_empty;
    Mutex mutex;
} Queue;

static void close_queue(Queue *queue) {
    Py_XDECREF(queue->attributes);
    Py_XDECREF(queue->not_empty);
    Py_XDECREF(queue->mutex.lock);
}

/* Return 1 if the queue is a plain one, and its mutex has been taken. */
static int open_queue(const Caller *caller, PyObject *object, Queue *queue) {
    if (!IS(object, Queue))
        return 0;
    if (!(queue->attributes = PyObject_GenericGetDict(object, NULL)))
        return -1;
    queue->not_empty = item_of(queue->attributes, name.not_empty);
    queue->mutex = (Mutex){condition_field(queue->not_empty, name._lock, the.Lock), HAS_GIL};
    return queue->mutex.lock ? take_mutex(caller, &queue->mutex) : 0;
}

/* Whether neither the instance nor its class has replaced the stdlib's method. */
static bool has_method(const Queue *queue, PyObject *key, PyObject *stdlibs) {
    return _PyType_Lookup((PyTypeObject *)the.Queue, key) == stdlibs &&
           !PyDict_Contains(queue->attributes, key);
}

static bool is_shut_down(const Queue *queue) {
    Owned flag = PY_VERSION_HEX >= 0x030d0000 ? item_of(queue->attributes, name.is_shutdown) : NULL;
    return flag && flag != Py_False;
}

/* The next two functions make one attempt, and give `UNFINISHED` if the caller must wait. */

static PyObject *try_put(const Queue *queue, PyObject *item) {
    Owned items = item_of(queue->attributes, name.queue);
    Owned limit = item_of(queue->attributes, name.maxsize);
    Owned before = item_of(queue->attributes, name.unfinished_tasks);
    Owned consumers = condition_field(queue->not_empty, name._waiters, the.deque);
    Py_ssize_t most = limit ? size_from(limit) : -1;
    if (!items || !IS(items, deque) || !before || !PyLong_CheckExact(before) || !consumers ||
        most < 0 || !has_method(queue, name._put, the.queue_put) || is_shut_down(queue) ||
        (most && !has_method(queue, name._qsize, the.queue_size)))
        return DECLINED;
    if (most && Py_SIZE(items) >= most)
        return UNFINISHED;
    Owned after = PyNumber_Add(before, the.one);
    if (!after || append(items, item) < 0 ||
        PyDict_SetItem(queue->attributes, name.unfinished_tasks, after) < 0 ||
        wake_first(consumers, Py_True) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *try_get(const Queue *queue) {
    Owned items = item_of(queue->attributes, name.queue);
    if (!items || !IS(items, deque) || !has_method(queue, name._qsize, the.queue_size))
        return DECLINED;
    if (!Py_SIZE(items))
        return is_shut_down(queue) ? DECLINED : UNFINISHED;
    Owned not_full = item_of(queue->attributes, name.not_full);
    Owned producers = condition_field(not_full, name._waiters, the.deque);
    if (!producers || !has_method(queue, name._get, the.queue_get))
        return DECLINED;
    Owned item = PyObject_Vectorcall(the.popleft, &items, 1, NULL);
    return item && wake_first(producers, Py_True) >= 0 ? Py_NewRef(item) : NULL;
}

/* Put `item`, or get one if it is NULL. The mutex is held. */
static PyObject *transfer(const Caller *caller, Queue *queue, PyObject *item, bool may_wait,
                          PyObject *timeout) {
    Owned deadline = NULL;
    for (;;) {
        Owned result = item ? try_put(queue, item) : try_get(queue);
        if (result != the.unfinished)
            return Py_XNewRef(result);
        if (!may_wait) {
            PyErr_SetNone(item ? the.Full : the.Empty);
            return NULL;
        }
        Owned condition =
            item ? item_of(queue->attributes, name.not_full) : Py_NewRef(queue->not_empty);
        Owned waiters = condition_field(condition, name._waiters, the.deque);
        if (!waiters || !can_park(caller))
            return DECLINED;
        if (!deadline && !(deadline = deadline_after(timeout)))
            return NULL;
        int woken = wait_notified(caller, condition, &queue->mutex, waiters, deadline);
        if (woken < 0)
            return NULL;
        may_wait = woken;
    }
}

static PyObject *under_mutex(const Caller *caller, PyObject *object, PyObject *item,
                             PyObject *block, PyObject *timeout) {
    __attribute__((cleanup(close_queue))) Queue queue = {0};
    int taken = PyBool_Check(block) && is_timeout(timeout) ? open_queue(caller, object, &queue) : 0;
    if (taken <= 0)
        return taken ? NULL : DECLINED;
    Owned result = transfer(caller, &queue, item, block == Py_True, timeout);
    return release_mutex(&queue.mutex) < 0 ? NULL : Py_XNewRef(result);
}

PyObject *fast_queue_put(const Caller *caller, PyObject *const *args) {
    return under_mutex(caller, args[0], args[1], args[2], args[3]);
}

PyObject *fast_queue_get(const Caller *caller, PyObject *const *args) {
    return under_mutex(caller, args[0], NULL, args[1], args[2]);
}
