/* Hand-off: a call and its carrier part ways, and the caller parks until the call has ended.

   The call stays where it is, and the carrier is sent home: by the call, if a callback waits or a
   release of the GIL is expected to last, and otherwise by the watcher. That happens only where the
   GIL is released or a callback runs, so it adds no place at which threads can interleave. */
#include "gates.h"

/* In microseconds. A hand-off costs about as much as a BRIEF call, so it pays only if other threads
   are waiting for a turn. During a LONG call some are likely to come. */
enum { BRIEF = 150, LONG = 1000, LONGEST = 4000 };
enum { FEW_READY = 4, PAUSE = 5000, PAUSE_PER_THREAD = 100 }; /* see `let_carrier_catch_up` */
enum { TABLE_BITS = 13, TABLE_SIZE = 1 << TABLE_BITS };

_Atomic long hand_offs;
int calls_away;
static _Atomic uint16_t estimates[TABLE_SIZE]; /* for how long calls release the GIL */
static bool only_waits[TABLE_SIZE];            /* the last handed-off call hardly computed */

/* One function may be quick for one line of Python and slow for another. Collisions cost time. */
static size_t index_for(const Call *call) {
    return scatter((uintptr_t)call->site * 31 + (uintptr_t)call->instruction, TABLE_BITS);
}

static _Atomic uint16_t *estimate_for(const Call *call) {
    return &estimates[index_for(call)];
}

void note_duration(Call *call) {
    int64_t took = Py_MIN(call->released_for / 1000, LONGEST), earlier = *estimate_for(call);
    atomic_store_explicit(estimate_for(call), Py_MAX(took, earlier / 2), memory_order_relaxed);
}

/* As the shadow, or the watcher. The carrier takes the GIL for itself when it is home. */
bool send_home(Shadow *shadow, uint64_t ticket) {
    if ((ticket & STAGE_MASK) != INLINE ||
        !atomic_compare_exchange_strong(&shadow->ticket, &ticket, ticket - INLINE + HANDED_OFF))
        return false;
    if (shadow != this_shadow)
        *estimate_for(&shadow->call) = LONGEST;
    hand_offs++;
    ring(&shadow->call.caller->context);
    return true;
}

static long count_ready(const Call *call) {
    PyObject *ready = PyErr_Occurred() ? NULL : peek(call->caller->carrier, names.ready);
    return ready ? Py_SIZE(ready) : 0;
}

/* No error may be pending. */
static bool has_waiting_threads(const Call *call) {
    PyObject *unstarted = peek(peek(call->caller->carrier, names.queues), names.unstarted);
    return count_ready(call) || (unstarted && Py_SIZE(unstarted));
}

bool is_expected_to_leave(const Call *call) {
    int estimate = atomic_load_explicit(estimate_for(call), memory_order_relaxed);
    return estimate >= LONG ||
           (estimate >= BRIEF && (PyErr_Occurred() || has_waiting_threads(call)));
}

/* Among n calls that compute, the kernel gives the carrier one share in n for all its threads. So
   once the cores are taken, a call stays asleep while the carrier works off a burst of others. */
static void let_carrier_catch_up(Caller *caller, long backlog) {
    for (long before = LONG_MAX; backlog < before; backlog = caller->backlog) {
        long pause = Py_MIN(PAUSE + PAUSE_PER_THREAD * (before = backlog), 20 * PAUSE);
        clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){0, 1000 * pause}, NULL);
    }
}

static void release_and_hand_off(Shadow *shadow) {
    Call *call = &shadow->call;
    long backlog = call->caller->backlog = count_ready(call);
    bool defers = backlog > FEW_READY && calls_away >= policy.cores && !only_waits[index_for(call)];
    PyEval_SaveThread();
    if (send_home(shadow, shadow->ticket) && defers)
        let_carrier_catch_up(call->caller, backlog);
    call->clock_at_hand_off = read_clock(CLOCK_THREAD_CPUTIME_ID);
}

static void take_turn(Shadow *shadow) {
    if (shadow && shadow->call.takes_turns && PyThreadState_Get() == shadow->context.state)
        call_policy(policy.take_turn, NULL, 0);
}

/* A gated library calls these three in place of `PyEval_SaveThread`, `PyEval_RestoreThread` and
   `PyGILState_Ensure`. */

PyThreadState *release_gil(void) {
    PyThreadState *state = PyThreadState_Get();
    Shadow *shadow = this_shadow;
    if (state->interp == interpreter)
        close_gates();
    if (!shadow || shadow->context.state != state)
        return PyEval_SaveThread();
    Call *call = &shadow->call;
    call->released_frame = innermost_frame(state);
    if (stage_of(shadow) == INLINE && is_expected_to_leave(call))
        release_and_hand_off(shadow);
    else
        PyEval_SaveThread();
    call->released_at = read_clock(CLOCK_MONOTONIC);
    return state;
}

void retake_gil(PyThreadState *state) {
    Shadow *shadow = this_shadow;
    if (!shadow || !shadow->call.released_at)
        return PyEval_RestoreThread(state);
    Call *call = &shadow->call;
    call->released_for += read_clock(CLOCK_MONOTONIC) - call->released_at + 1;
    call->released_at = 0;
    atomic_store_explicit(&call->wants_gil, true, memory_order_relaxed);
    PyEval_RestoreThread(state);
    atomic_store_explicit(&call->wants_gil, false, memory_order_relaxed);
    int error = errno;
    call->released_frame = call->frame;
    take_turn(shadow);
    errno = error;
}

PyGILState_STATE ensure_gil(void) {
    PyGILState_STATE before = PyGILState_Ensure();
    int error = errno;
    if (before == PyGILState_UNLOCKED)
        take_turn(this_shadow);
    errno = error;
    return before;
}

/* As the shadow, when its function has returned: wake the caller, and release the GIL. */
void finish_handed_off(Shadow *shadow) {
    Call *call = &shadow->call;
    fegetenv(&call->floating_point);
    if (call->clock_at_hand_off) {
        int64_t computed = read_clock(CLOCK_THREAD_CPUTIME_ID) - call->clock_at_hand_off;
        only_waits[index_for(call)] = computed < 1000 * LONG;
    }
    while (!call_policy(policy.finish, NULL, 0))
        sched_yield();
    call->finished = true;
    PyEval_SaveThread();
}

/* As the caller, which has been sent home. */
void await_handed_off(Shadow *shadow, bool in_section) {
    Call *call = &shadow->call;
    Caller *caller = call->caller;
    reopen_home(caller);
    PyEval_RestoreThread(caller->context.state);
    note_arrival(caller);
    shadow_vacated(shadow);
    close_gates();
    state_renumber(caller->context.state);
    call->has_host = true;
    PyObject *arguments[] = {shadow->context.ident, in_section ? Py_True : Py_False};
    /* The shadow wakes us a moment before it has finished. If it loses the GIL in between, parking
       again lets the carrier go on meanwhile. */
    void **links = save_links(shadow);
    calls_away++;
    do
        call_policy(policy.park, arguments, 2);
    while (!call->forked && !call->finished);
    restore_links(links);
    state_renumber(caller->context.state);
    if (call->forked)
        return;
    calls_away--;
    fesetenv(&call->floating_point);
    if (shadow->is_resident)
        travel(caller, shadow);
}
