/* The watcher: a thread without the GIL that finds calls which hold up their carrier.

   It looks twice a millisecond while calls are being made, and otherwise sleeps. A call publishes
   itself and then reads `awake`; the watcher clears `awake` and then looks once more. So one of the
   two sees the other. */
#include "gates.h"

enum { TICK = 500000, QUIET_TICKS = 20, TICKS_BETWEEN_RELAYS = 8 };

static _Atomic int awake, called;
static bool is_started;
static pthread_mutex_t looking = PTHREAD_MUTEX_INITIALIZER; /* held while it reads a thread state */

void rouse_watcher(void) {
    atomic_store_explicit(&called, 1, memory_order_relaxed);
    if (!awake) {
        awake = 1;
        futex_wake(&awake);
    }
}

static void look_at(Caller *caller, int64_t now) {
    Shadow *shadow = caller->running;
    if (!shadow || Py_IsFinalizing())
        return;
    uint64_t ticket = shadow->ticket;
    if (shadow != caller->seen || ticket != caller->seen_ticket) {
        caller->seen = shadow;
        caller->seen_ticket = ticket;
        caller->seen_at = now;
        return;
    }
    /* While the call only waits for the GIL, the carrier could not run either. */
    bool released = has_released_gil(shadow) && !shadow->call.wants_gil;
    if (released || (now - caller->seen_at >= policy.time_slice && is_in_callback(shadow)))
        send_home(shadow, ticket);
}

/* Return whether any call has been in progress since the last look. */
static bool look(void) {
    bool busy = atomic_exchange(&called, 0);
    for (Caller *caller = callers; caller; caller = caller->next) {
        if (!caller->running)
            continue;
        busy = true;
        pthread_mutex_lock(&looking);
        look_at(caller, read_clock(CLOCK_MONOTONIC));
        pthread_mutex_unlock(&looking);
    }
    return busy;
}

/* Before the thread state of a shadow that has no call is freed. */
void await_watcher(void) {
    pthread_mutex_lock(&looking);
    pthread_mutex_unlock(&looking);
}

static void *run_watcher(void *Py_UNUSED(nothing)) {
    for (unsigned quiet = 0, ticks = 0;; nanosleep(&(struct timespec){0, TICK}, NULL)) {
        quiet = look() ? 0 : quiet + 1;
        if (++ticks % TICKS_BETWEEN_RELAYS == 0)
            relay_handlers();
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

/* Return 0, or an error's number. */
int start_watcher(void) {
    if (is_started)
        return 0;
    go_home();
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_watcher, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    is_started = !error;
    return error ? error : pthread_detach(thread);
}

/* In the child of a fork. */
void watcher_after_fork(void) {
    pthread_mutex_init(&looking, NULL);
    for (Caller *caller = callers; caller; caller = caller->next)
        caller->running = NULL;
    is_started = false;
}
