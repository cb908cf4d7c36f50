/* `Channel.send` and `receive`.

   If the channel closes during a wait they decline, and the Python finds that it is closed. */
#include "fast.h"

/* Queue a new waiter of `class`, unless the wait needs the Python. */
static PyObject *enqueue(const Caller *caller, PyObject *channel, PyObject *queue, PyObject *class,
                         PyObject *item, PyObject **waiter) {
    if (!can_park(caller))
        return DECLINED;
    if (!(*waiter = new_waiter(caller, class, channel)))
        return NULL;
    if (item)
        SET(*waiter, Sender_item, item);
    return append(queue, *waiter) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *offer(const Caller *caller, PyObject *channel, PyObject *item, PyObject **waiter) {
    PyObject *buffer = PEEK(channel, Channel__buffer), *capacity = PEEK(channel, Channel__capacity);
    PyObject *receivers = PEEK(channel, Channel__receivers);
    if (PEEK(channel, Channel__closed) == Py_True)
        return DECLINED;
    if (Py_SIZE(receivers) && !Py_SIZE(buffer)) {
        Owned parcel = PyTuple_Pack(1, item);
        int woken = parcel ? wake_first(receivers, parcel) : -1;
        if (woken)
            return woken < 0 ? NULL : Py_NewRef(Py_None);
    }
    if (capacity == Py_None || Py_SIZE(buffer) < PyNumber_AsSsize_t(capacity, NULL))
        return append(buffer, item) < 0 ? NULL : Py_NewRef(Py_None);
    return enqueue(caller, channel, PEEK(channel, Channel__senders), the.Sender, item, waiter);
}

static PyObject *poll(const Caller *caller, PyObject *channel, PyObject **waiter) {
    PyObject *buffer = PEEK(channel, Channel__buffer), *senders = PEEK(channel, Channel__senders);
    for (int woken = 0; !woken && PEEK(channel, Channel__closed) != Py_True;) {
        Owned sender = pop_left(senders);
        if (!sender)
            break;
        Owned item = PyObject_GetAttr(sender, name.item); /* The sender drops it on waking. */
        woken = item ? wake(sender, the.SENT) : -1;
        if (woken < 0 || (woken && append(buffer, item) < 0))
            return NULL;
    }
    if (Py_SIZE(buffer))
        return pop_left(buffer);
    return enqueue(caller, channel, PEEK(channel, Channel__receivers), the.Waiter, NULL, waiter);
}

/* Offer `item`, or poll if it is NULL. If that sets `waiter`, the result is that of the wait. */
static PyObject *exchange(const Caller *caller, PyObject *channel, PyObject *item,
                          PyObject *timeout, PyObject **waiter) {
    bool is_plain = IS(channel, Channel) && PEEK(channel, Channel__senders) && is_timeout(timeout);
    int taken = is_plain ? take(PEEK(channel, Channel__lock), caller->task) : 0;
    if (taken <= 0)
        return taken ? NULL : DECLINED;
    Owned queued = NULL;
    Owned result = item ? offer(caller, channel, item, &queued) : poll(caller, channel, &queued);
    if (unlock(PEEK(channel, Channel__lock)) < 0 || !result)
        return NULL;
    if (!(*waiter = Py_XNewRef(queued)))
        return Py_NewRef(result);
    FENCE(); /* `close` takes no lock, so whoever has queued looks for it afterwards. */
    if (PEEK(channel, Channel__closed) == Py_True && wake(queued, Py_False) < 0)
        return NULL;
    Owned deadline = deadline_after(timeout);
    Owned value = deadline ? wait_for(caller, queued, deadline) : NULL;
    if (value && value != Py_None)
        return Py_NewRef(value);
    PyObject *queue = item ? PEEK(channel, Channel__senders) : PEEK(channel, Channel__receivers);
    if (clean_up(the.discard_waiter, queue, queued) < 0 || !value)
        return NULL;
    Owned error = PyObject_CallMethodObjArgs(channel, name._timeout, item ? Py_True : Py_False,
                                             timeout, NULL);
    if (error)
        PyErr_SetObject(PyExc_TimeoutError, error);
    return NULL;
}

PyObject *fast_channel_send(const Caller *caller, PyObject *const *args) {
    Owned waiter = NULL;
    Owned result = exchange(caller, args[0], args[1], args[2], &waiter);
    if (!waiter)
        return Py_XNewRef(result);
    SET(waiter, Sender_item, Py_None);
    return !result ? NULL : result == the.SENT ? Py_NewRef(Py_None) : DECLINED;
}

PyObject *fast_channel_receive(const Caller *caller, PyObject *const *args) {
    Owned waiter = NULL;
    Owned result = exchange(caller, args[0], NULL, args[1], &waiter);
    if (!waiter || !result)
        return Py_XNewRef(result);
    return PyTuple_CheckExact(result) ? Py_NewRef(PyTuple_GET_ITEM(result, 0)) : DECLINED;
}
