/* `put` and `get` of a plain `queue.Queue`, under its own mutex and with its own conditions.

   With the GIL it is enough that the mutex is free, because nothing here can let another thread run
   before the last step, which is to wake one. */
#include "fast.h"

/* The attributes of a queue. Each is owned, or NULL. */
typedef struct {
    PyObject *attributes, *not_empty, *mutex;
    bool holds_mutex;
} Queue;

static void close_queue(Queue *queue) {
    Py_XDECREF(queue->attributes);
    Py_XDECREF(queue->not_empty);
    Py_XDECREF(queue->mutex);
}

/* Whether neither the instance nor its class has replaced the stdlib's method. */
static bool has_method(const Queue *queue, PyObject *key, PyObject *stdlibs) {
    return _PyType_Lookup((PyTypeObject *)the.Queue, key) == stdlibs &&
           !PyDict_Contains(queue->attributes, key);
}

static PyObject *field_of(PyObject *condition, PyObject *key, PyObject *class) {
    PyObject *value =
        condition && IS(condition, Condition) ? PyObject_GetAttr(condition, key) : NULL;
    if (value && (PyObject *)Py_TYPE(value) == class)
        return value;
    Py_XDECREF(value);
    PyErr_Clear();
    return NULL;
}

static int take_mutex(const Caller *caller, Queue *queue) {
    queue->holds_mutex = !HAS_GIL;
    return HAS_GIL ? !PyDict_GET_SIZE(PEEK(queue->mutex, BaseLock__state))
                   : take(queue->mutex, caller->task);
}

static int release_mutex(const Queue *queue) {
    return queue->holds_mutex ? unlock(queue->mutex) : 0;
}

/* Return 1 if the queue is a plain one, and its mutex has been taken. */
static int open_queue(const Caller *caller, PyObject *object, Queue *queue) {
    if (!IS(object, Queue))
        return 0;
    if (!(queue->attributes = PyObject_GenericGetDict(object, NULL)))
        return -1;
    queue->not_empty = item_of(queue->attributes, name.not_empty);
    queue->mutex = field_of(queue->not_empty, name._lock, the.Lock);
    return queue->mutex ? take_mutex(caller, queue) : 0;
}

static bool is_shut_down(const Queue *queue) {
    Owned flag = PY_VERSION_HEX >= 0x030d0000 ? item_of(queue->attributes, name.is_shutdown) : NULL;
    return flag && flag != Py_False;
}

static bool has_room(const Queue *queue, PyObject *items, PyObject *timeout) {
    Owned limit = item_of(queue->attributes, name.maxsize);
    if (!limit || !PyLong_CheckExact(limit))
        return false;
    int overflow;
    long most = PyLong_AsLongAndOverflow(limit, &overflow);
    return !overflow && (most <= 0 || (timeout == Py_None && Py_SIZE(items) < most &&
                                       has_method(queue, name._qsize, the.queue_size)));
}

static PyObject *put_locked(const Queue *queue, PyObject *item, PyObject *timeout) {
    Owned items = item_of(queue->attributes, name.queue);
    Owned before = item_of(queue->attributes, name.unfinished_tasks);
    Owned consumers = field_of(queue->not_empty, name._waiters, the.deque);
    if (!items || !IS(items, deque) || !before || !PyLong_CheckExact(before) || !consumers ||
        !has_method(queue, name._put, the.queue_put) || is_shut_down(queue) ||
        !has_room(queue, items, timeout))
        return DECLINED;
    Owned after = PyNumber_Add(before, the.one);
    if (!after || append(items, item) < 0 ||
        PyDict_SetItem(queue->attributes, name.unfinished_tasks, after) < 0 ||
        wake_first(consumers, Py_True) < 0)
        return NULL;
    Py_RETURN_NONE;
}

PyObject *fast_queue_put(const Caller *caller, PyObject *const *args) {
    __attribute__((cleanup(close_queue))) Queue queue = {0};
    int taken = open_queue(caller, args[0], &queue);
    if (taken <= 0)
        return taken ? NULL : DECLINED;
    Owned result = put_locked(&queue, args[1], args[3]);
    return release_mutex(&queue) < 0 ? NULL : Py_XNewRef(result);
}

/* If the caller must wait, this queues a `waiter` for it and returns None. */
static PyObject *get_locked(const Caller *caller, const Queue *queue, bool may_wait,
                            PyObject **waiter) {
    Owned items = item_of(queue->attributes, name.queue);
    if (!items || !IS(items, deque) || !has_method(queue, name._qsize, the.queue_size))
        return DECLINED;
    if (Py_SIZE(items)) {
        Owned not_full = item_of(queue->attributes, name.not_full);
        Owned producers = field_of(not_full, name._waiters, the.deque);
        if (!producers || !has_method(queue, name._get, the.queue_get))
            return DECLINED;
        Owned item = PyObject_Vectorcall(the.popleft, &items, 1, NULL);
        return item && wake_first(producers, Py_True) >= 0 ? Py_NewRef(item) : NULL;
    }
    Owned consumers = field_of(queue->not_empty, name._waiters, the.deque);
    if (!may_wait || !consumers || is_shut_down(queue) || !is_calm(caller->task))
        return DECLINED;
    *waiter = new_waiter(caller, the.Waiter, queue->not_empty);
    return *waiter && append(consumers, *waiter) == 0 ? Py_NewRef(Py_None) : NULL;
}

PyObject *fast_queue_get(const Caller *caller, PyObject *const *args) {
    __attribute__((cleanup(close_queue))) Queue queue = {0};
    int taken = args[2] == Py_None ? open_queue(caller, args[0], &queue) : 0;
    while (taken > 0) {
        Owned waiter = NULL;
        Owned result = get_locked(caller, &queue, args[1] == Py_True, &waiter);
        if (release_mutex(&queue) < 0 || !result)
            return NULL;
        if (!waiter)
            return Py_NewRef(result);
        if (discard(wait_for(caller, waiter, Py_None)) < 0) {
            clean_up(the.withdraw, queue.not_empty, waiter);
            return NULL;
        }
        taken = take_mutex(caller, &queue);
        if (!taken) {
            taken = clean_up(name._acquire_regardless, queue.mutex, NULL) < 0 ? -1 : 1;
            queue.holds_mutex = true;
        }
    }
    return taken ? NULL : DECLINED;
}
