/* `Channel.send` and `receive` without a timeout. These always go by the channel's lock.

   If the channel closes during a wait they decline, and the Python finds that it is closed. */
#include "fast.h"

/* Queue a new waiter of `class`, unless the Python has to sweep the queue or cancel the wait. */
static PyObject *enqueue(const Caller *caller, PyObject *channel, PyObject *queue, PyObject *class,
                         PyObject *item, PyObject **waiter) {
    if (!is_calm(caller->task) ||
        Py_SIZE(queue) >= PyLong_AsSsize_t(PEEK(channel, Channel__sweep_at)))
        return DECLINED;
    if (!(*waiter = new_waiter(caller, class, channel)))
        return NULL;
    if (item)
        SET(*waiter, Sender_item, item);
    return append(queue, *waiter) < 0 ? NULL : Py_NewRef(Py_None);
}

/* `close` takes no lock, so whoever has queued looks for it afterwards. */
static PyObject *await_parcel(const Caller *caller, PyObject *channel, PyObject *waiter) {
    FENCE();
    if (PEEK(channel, Channel__closed) == Py_True && wake(waiter, Py_False) < 0)
        return NULL;
    return wait_for(caller, waiter, Py_None);
}

static int lock_channel(const Caller *caller, PyObject *channel, PyObject *timeout) {
    if (!IS(channel, Channel) || timeout != Py_None || !PEEK(channel, Channel__sweep_at))
        return 0;
    return take(PEEK(channel, Channel__lock), caller->task);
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

PyObject *fast_channel_send(const Caller *caller, PyObject *const *args) {
    PyObject *channel = args[0];
    int taken = lock_channel(caller, channel, args[2]);
    if (taken <= 0)
        return taken ? NULL : DECLINED;
    Owned waiter = NULL;
    Owned result = offer(caller, channel, args[1], &waiter);
    if (unlock(PEEK(channel, Channel__lock)) < 0 || !result)
        return NULL;
    if (!waiter)
        return Py_NewRef(result);
    Owned parcel = await_parcel(caller, channel, waiter);
    SET(waiter, Sender_item, Py_None);
    return !parcel ? NULL : parcel == the.SENT ? Py_NewRef(Py_None) : DECLINED;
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

PyObject *fast_channel_receive(const Caller *caller, PyObject *const *args) {
    PyObject *channel = args[0];
    int taken = lock_channel(caller, channel, args[1]);
    if (taken <= 0)
        return taken ? NULL : DECLINED;
    Owned waiter = NULL;
    Owned result = poll(caller, channel, &waiter);
    if (unlock(PEEK(channel, Channel__lock)) < 0 || !result)
        return NULL;
    if (!waiter)
        return Py_NewRef(result);
    Owned parcel = await_parcel(caller, channel, waiter);
    if (!parcel)
        return NULL;
    return PyTuple_CheckExact(parcel) ? Py_NewRef(PyTuple_GET_ITEM(parcel, 0)) : DECLINED;
}
