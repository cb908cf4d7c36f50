/* Leaving the carrier to the next task: `Carrier.block`, `yield_now` and `time.sleep`. */
#include "fast.h"
#include "greenlet.h"

#include <fenv.h>

#define LONGEST_SLEEP 1e9

int import_greenlet(void) {
    PyGreenlet_Import();
    return _PyGreenlet_API ? 0 : -1;
}

double monotonic(void) {
#if PY_VERSION_HEX < 0x030d0000
    return _PyTime_AsSecondsDouble(_PyTime_GetMonotonicClock());
#else
    PyTime_t now;
    PyTime_MonotonicRaw(&now);
    return PyTime_AsSecondsDouble(now);
#endif
}

/* The thread-local data that goes with a task, as in `MovableState._swap_data`. */
typedef struct {
    PyObject *dictionary, *key, *sentinel;
} Locals;

static Locals swap_locals(PyThreadState *state, Locals new) {
    Locals old = {state->dict, NULL, NULL};
    state->dict = new.dictionary;
#if PY_VERSION_HEX >= 0x030d0000
    old.key = state->threading_local_key;
    old.sentinel = state->threading_local_sentinel;
    state->threading_local_key = new.key;
    state->threading_local_sentinel = new.sentinel;
#endif
    return old;
}

/* Whether a `threading.local` may have died and left its entry. See `_cpython/dead_locals.py`. */
static bool may_have_dead_local(PyObject *dictionary) {
    PyObject *value;
    if (the.Dummy == Py_None || !dictionary)
        return false;
    for (Py_ssize_t at = 0; PyDict_Next(dictionary, &at, NULL, &value);) {
        if (IS(value, Dummy) && !*(PyObject **)((char *)value + Py_TYPE(value)->tp_weaklistoffset))
            return true;
    }
    return false;
}

/* Choose who goes next, and make it the current task. Return its greenlet. */
static PyObject *successor(PyObject *carrier, double now) {
    bool hub_can_wait = now < PyFloat_AS_DOUBLE(PEEK(carrier, Carrier_hub_due));
    Owned task = hub_can_wait ? pop_left(PEEK(carrier, Host_ready)) : NULL;
    SET(carrier, Host_task, task ? task : PEEK(carrier, Carrier_idle_task));
    if (task)
        return Py_NewRef(PEEK(task, Task_greenlet));
    PyObject *workers = PEEK(carrier, Carrier_idle_workers);
    Py_ssize_t last = PyList_GET_SIZE(workers) - 1;
    PyObject *unstarted = PEEK(PEEK(carrier, Carrier_queues), RunQueues_unstarted);
    if (!hub_can_wait || last < 0 || !Py_SIZE(unstarted))
        return Py_NewRef(PEEK(carrier, Carrier_hub));
    Owned worker = Py_NewRef(PyList_GET_ITEM(workers, last));
    return PyList_SetSlice(workers, last, last + 1, NULL) < 0 ? NULL : Py_NewRef(worker);
}

/* Call a method of `Task.shadow`. Those cannot fail. */
static void tell_shadow(PyObject *task, PyObject *method, PyObject *argument) {
    PyObject *args[] = {PEEK(task, Task_shadow), argument};
    discard(PyObject_VectorcallMethod(method, args, argument ? 2 : 1, NULL));
}

static bool is_collecting(void) {
    return __atomic_load_n((int *)PyMemoryView_GET_BUFFER(the.collecting)->buf, __ATOMIC_SEQ_CST);
}

/* See `_cpython/lazy_imports.py`. */
static bool has_lazy_imports(PyThreadState *state) {
    return PY_VERSION_HEX >= 0x030f0000 && ((void **)state)[PyLong_AsSsize_t(the.LAZY_IMPORTS)];
}

static bool must_decline(PyThreadState *state) {
    return state->c_tracefunc || state->c_profilefunc || is_collecting() || has_lazy_imports(state);
}

/* Where greenlet does not keep the floating-point mode, do as `floating_point.set_aside` does. */
static int switch_to(PyObject *greenlet) {
#ifndef __x86_64__
    fenv_t own;
    fegetenv(&own);
    fesetenv((const fenv_t *)PyBytes_AS_STRING(the.USUAL_ENVIRONMENT));
#endif
    PyObject *result = PyGreenlet_Switch((PyGreenlet *)greenlet, NULL, NULL);
#ifndef __x86_64__
    fesetenv(&own);
#endif
    return discard(result);
}

/* `Carrier.block`. It returns 1, having changed nothing, if the Python must do it. */
static int switch_away(const Caller *caller, PyObject *waiter, PyObject *deadline) {
    PyThreadState *state = caller->state;
    PyObject *carrier = caller->carrier, *task = caller->task;
    Owned current = (PyObject *)PyGreenlet_GetCurrent();
    if (!current)
        return -1;
    if (current == PEEK(carrier, Carrier_hub) || state->async_gen_firstiter ||
        state->async_gen_finalizer || (state->dict && PyDict_Contains(state->dict, the.MARK)))
        return 1;
    if (must_decline(state))
        return 1;
    if (deadline != Py_None && waiter != Py_None) {
        PyObject *args[] = {PEEK(carrier, Carrier_timers), deadline, waiter};
        if (discard(PyObject_VectorcallMethod(name.add, args, 3, NULL)) < 0)
            return -1;
        /* While that Python ran, the monitor may have armed the preemption request or a collection
           may have begun. The Python switches then, and is given no deadline, as the timer is set.
         */
        args[0] = carrier, args[1] = waiter, args[2] = Py_None;
        if (must_decline(state))
            return discard(PyObject_VectorcallMethod(name.block, args, 3, NULL));
    }
    double now = monotonic();
    Owned stamp = PyFloat_FromDouble(now);
    if (!stamp)
        return -1;
    if (PEEK(task, Task_greenlet) != current)
        SET(task, Task_greenlet, current);
    SET(task, Task_since, stamp);
    SET(carrier, Carrier_mounted_at, stamp);

    int section = state->tracing;
    Locals own = swap_locals(state, (Locals){0});
    if (own.dictionary && PEEK(task, Task_dictionary) != own.dictionary)
        SET(task, Task_dictionary, own.dictionary);
    if (own.sentinel && PEEK(task, Task_sentinel) != own.sentinel)
        SET(task, Task_sentinel, own.sentinel);
    Owned next = successor(carrier, now);
    if (next && PEEK(task, Task_shadow) != Py_None)
        tell_shadow(task, name.unmount, PEEK(carrier, Host_task));
    int outcome = next ? switch_to(next) : -1;
    if (PEEK(carrier, Host_task) != task)
        SET(carrier, Host_task, task);
    state->tracing = section;
    if (outcome == 0 && PEEK(task, Task_shadow) != Py_None)
        tell_shadow(task, name.mount, NULL);
    Locals strays = swap_locals(state, own);
    Py_XDECREF(strays.sentinel);
    Py_XDECREF(strays.key);
    Py_XDECREF(strays.dictionary);
    if (may_have_dead_local(state->dict) && clean_up(the.sweep_dead_locals, state->dict, NULL) < 0)
        return -1;
    if (PyDict_GET_SIZE(the.calls_on_mount) && clean_up(the.make_calls_on_mount, task, NULL) < 0)
        return -1;
    return outcome;
}

int unmount(const Caller *caller, PyObject *waiter, PyObject *deadline) {
    int outcome = switch_away(caller, waiter, deadline);
    if (outcome <= 0)
        return outcome;
    PyObject *args[] = {caller->carrier, waiter, deadline};
    return discard(PyObject_VectorcallMethod(name.block, args, 3, NULL));
}

int yield_to(const Caller *caller, PyObject *queue) {
    return append(queue, caller->task) < 0 ? -1 : unmount(caller, Py_None, Py_None);
}

PyObject *fast_block(const Caller *caller, PyObject *const *args) {
    int outcome = args[0] == caller->carrier ? switch_away(caller, args[1], args[2]) : 1;
    return outcome < 0 ? NULL : outcome ? DECLINED : Py_NewRef(Py_None);
}

PyObject *fast_yield_now(const Caller *caller, PyObject *const *Py_UNUSED(args)) {
    if (!is_calm(caller->task))
        return DECLINED;
    PyObject *queues = PEEK(caller->carrier, Carrier_queues);
    bool others_wait = Py_SIZE(PEEK(queues, RunQueues_unstarted)) ||
                       PyObject_Size(PEEK(queues, RunQueues_preempted));
    PyObject *queue =
        others_wait ? PEEK(queues, RunQueues_yielded) : PEEK(caller->carrier, Host_ready);
    return yield_to(caller, queue) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *fast_sleep(const Caller *caller, PyObject *const *args) {
    int overflow;
    double length = PyFloat_CheckExact(args[0])  ? PyFloat_AS_DOUBLE(args[0])
                    : PyLong_CheckExact(args[0]) ? PyLong_AsLongAndOverflow(args[0], &overflow)
                                                 : -1;
    if (length == 0)
        return fast_yield_now(caller, NULL);
    if (!(0 < length && length < LONGEST_SLEEP) || !is_calm(caller->task))
        return DECLINED;
    Owned deadline = PyFloat_FromDouble(monotonic() + length);
    Owned waiter = deadline ? new_waiter(caller, the.Waiter, the.SLEEP) : NULL;
    return waiter ? wait_for(caller, waiter, deadline) : NULL;
}
