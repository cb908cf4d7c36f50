/* The watcher: a thread without the GIL that finds calls which hold up their carrier or the GIL.

   It looks twice a millisecond while calls are being made, and otherwise sleeps. A call publishes
   itself and then reads `awake`; the watcher clears `awake` and then looks once more. So one of the
   two sees the other. */
#include "gates.h"

enum { TICK = 500000, QUIET_TICKS = 20 };

THREAD_LOCAL Caller *this_caller;
static Caller *_Atomic callers;
static _Atomic int awake, called;
bool watcher_started;

void rouse_watcher(void) {
    atomic_store_explicit(&called, 1, memory_order_relaxed);
    if (!awake) {
        awake = 1;
        futex_wake(&awake);
    }
}

/* With `runners_lock` held, which keeps the shadow's thread state from being freed. */
static Runner *look_at(Caller *caller, int64_t now) {
    Shadow *shadow = caller->running;
    if (!shadow || Py_IsFinalizing())
        return NULL;
    uint64_t ticket = shadow->ticket;
    if (shadow != caller->seen || ticket != caller->seen_ticket) {
        caller->seen = shadow;
        caller->seen_ticket = ticket;
        caller->seen_at = now;
        return NULL;
    }
    /* While the call only waits for the GIL, the carrier could not run either. */
    bool released = has_released_gil(shadow) && !shadow->call.wants_gil;
    int64_t slice = policy.time_slice;
    bool overran = slice && now - caller->seen_at >= slice && is_in_callback(shadow);
    return released || overran ? take_carrier(shadow, ticket) : NULL;
}

/* Return whether any call has been in progress since the last look. */
static bool look(void) {
    static uint64_t seen_turn;
    revoke_gil(seen_turn, false);
    bool busy = atomic_exchange(&called, 0) | (seen_turn = gil_turn) % 2;
    for (Caller *caller = callers; caller; caller = caller->next) {
        if (!caller->running)
            continue;
        busy = true;
        pthread_mutex_lock(&runners_lock);
        Runner *successor = look_at(caller, read_clock(CLOCK_MONOTONIC));
        pthread_mutex_unlock(&runners_lock);
        if (successor)
            runner_ring(successor);
    }
    return busy;
}

static void *run_watcher(void *Py_UNUSED(nothing)) {
    for (int quiet = 0;; nanosleep(&(struct timespec){0, TICK}, NULL)) {
        quiet = look() ? 0 : quiet + 1;
        if (quiet > QUIET_TICKS) {
            awake = 0;
            if (!look())
                futex_wait(&awake, 0);
            awake = 1;
            quiet = 0;
        }
    }
    return NULL;
}

static bool start_watcher(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool done = !pthread_create(&thread, NULL, run_watcher, NULL) && !pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return done;
}

static pthread_key_t farewell;

static void on_thread_exit(void *caller) {
    this_caller = NULL;
    is_platform_thread = true;
    ((Caller *)caller)->context.home.tid = 0;
}

/* Set `this_caller`, for an OS thread's first call. No error may be pending. */
Caller *caller_new(void) {
    if (!callers && pthread_key_create(&farewell, on_thread_exit))
        return NULL;
    watcher_started = watcher_started || start_watcher();
    Caller *caller = callers;
    while (caller && caller->context.home.tid)
        caller = caller->next;
    if (!caller && (caller = context_new(sizeof *caller))) {
        caller->next = callers;
        callers = caller;
    }
    PyObject *ident = caller ? PyLong_FromSize_t(pthread_self()) : NULL;
    if (!ident || pthread_setspecific(farewell, caller)) {
        Py_XDECREF(ident);
        PyErr_Clear();
        return NULL;
    }
    Py_XSETREF(caller->context.ident, ident);
    caller->carrier = NULL;
    context_bind(&caller->context);
    gil_bind(&caller->context);
    return this_caller = caller;
}

/* In the child of a fork. */
void watcher_after_fork(void) {
    for (Caller *caller = callers; caller; caller = caller->next)
        caller->running = NULL;
    watcher_started = false;
    revoke_gil(gil_turn, true); /* a library may have forked by itself */
}
