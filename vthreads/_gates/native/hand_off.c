/* Hand-off: a call and its carrier part ways, and the caller parks until the call has ended.

   It happens only where the GIL is released or a callback runs, so it adds no place at which
   threads can interleave. There are two ways:

   - The call *moves* to the shadow's runner and leaves the GIL to the carrier, which loses no time.
     That is for a callback that waits, and for a release of the GIL that is expected to last.
   - The watcher *takes* the carrier away from a call that has lasted unexpectedly. The call cannot
     be stopped, so it is the carrier that goes on, on the shadow's runner. */
#include "gates.h"

/* In microseconds. A move costs about as much as a BRIEF call, so it pays only if other threads are
   ready to run. During a LONG call they are likely to become so. */
enum { BRIEF = 150, LONG = 1000, LONGEST = 4000 };
enum { FEW_READY = 4, PAUSE = 5000, PAUSE_PER_THREAD = 100 }; /* see `let_carrier_catch_up` */

_Atomic long hand_offs;
int calls_away;
static _Atomic uint16_t estimates[TABLE_SIZE]; /* for how long calls release the GIL */
static bool only_waits[TABLE_SIZE];            /* the last handed-off call hardly computed */

static _Atomic uint16_t *estimate_for(const Call *call) {
    return &estimates[index_for(call->site, call)];
}

void note_duration(Call *call) {
    int64_t took = Py_MIN(call->released_for / 1000, LONGEST), earlier = *estimate_for(call);
    atomic_store_explicit(estimate_for(call), Py_MAX(took, earlier / 2), memory_order_relaxed);
}

static bool leave_inline(Shadow *shadow, uint64_t ticket, int stage) {
    if ((ticket & STAGE_MASK) != INLINE ||
        !atomic_compare_exchange_strong(&shadow->ticket, &ticket, ticket - INLINE + stage))
        return false;
    Context *carrier = &shadow->call.caller->context;
    shadow->call.clock_at_hand_off = runner_clock(carrier->runner) + carrier->clock_offset;
    shadow->context.at_rest = 0;
    hand_offs++;
    return true;
}

/* For the watcher, with `runners_lock` held. Return the runner that it must then ring, if any. */
Runner *take_carrier(Shadow *shadow, uint64_t ticket) {
    if (!leave_inline(shadow, ticket, TAKEN))
        return NULL;
    *estimate_for(&shadow->call) = LONGEST;
    runners_exchange(&shadow->call.caller->context, &shadow->context);
    return shadow->call.caller->context.runner;
}

/* As the shadow, with the GIL. If the call moves, it comes back from here without the GIL. */
bool move_call(Shadow *shadow) {
    if (!leave_inline(shadow, shadow->ticket, MOVED))
        return false;
    Context *self = &shadow->context, *carrier = &shadow->call.caller->context;
    self->clock_offset = shadow->call.clock_at_hand_off - runner_clock(self->runner);
    fenv_t floating_point;
    fegetenv(&floating_point);
    pass_gil(self, carrier);
    switch_context(&self->registers, &carrier->registers);
    context_arrive(self);
    fesetenv(&floating_point);
    return true;
}

static long count_ready(const Call *call) {
    PyObject *ready = PyErr_Occurred() ? NULL : peek(call->caller->carrier, names.ready);
    return ready ? Py_SIZE(ready) : 0;
}

bool is_expected_to_leave(const Call *call) {
    int estimate = atomic_load_explicit(estimate_for(call), memory_order_relaxed);
    return estimate >= LONG || (estimate >= BRIEF && (PyErr_Occurred() || count_ready(call)));
}

static bool is_worth_moving(const Shadow *shadow) {
    return stage_of(shadow) == INLINE && is_expected_to_leave(&shadow->call);
}

/* Among n calls that compute, the kernel gives the carrier one share in n for all its threads. So
   once the cores are taken, a call stays asleep while the carrier works off a burst of others. */
static void let_carrier_catch_up(Caller *caller, long backlog) {
    for (long before = LONG_MAX; backlog < before; backlog = caller->backlog) {
        long pause = Py_MIN(PAUSE + PAUSE_PER_THREAD * (before = backlog), 20 * PAUSE);
        clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){0, 1000 * pause}, NULL);
    }
}

static bool move_and_release(Shadow *shadow) {
    Call *call = &shadow->call;
    long backlog = call->caller->backlog = count_ready(call);
    bool defers = backlog > FEW_READY && calls_away >= policy.cores &&
                  !only_waits[index_for(call->site, call)];
    bool moved = move_call(shadow);
    if (moved && defers)
        let_carrier_catch_up(call->caller, backlog);
    return moved;
}

/* A gated library calls these two in place of `PyEval_SaveThread` and `PyEval_RestoreThread`. */

PyThreadState *release_gil(void) {
    PyThreadState *state = PyThreadState_Get();
    Shadow *shadow = this_shadow;
    if (state->interp == interpreter)
        close_gates();
    if (!shadow || shadow->context.state != state)
        return PyEval_SaveThread();
    if (!keep_gil(shadow, __builtin_return_address(0)) &&
        !(is_worth_moving(shadow) && move_and_release(shadow)))
        PyEval_SaveThread();
    shadow->call.released_at = read_clock(CLOCK_MONOTONIC);
    return state;
}

void retake_gil(PyThreadState *state) {
    Shadow *shadow = this_shadow;
    if (!shadow || !shadow->call.released_at)
        return PyEval_RestoreThread(state);
    Call *call = &shadow->call;
    int64_t took = read_clock(CLOCK_MONOTONIC) - call->released_at + 1;
    call->released_for += took;
    call->released_at = 0;
    if (has_kept_gil(shadow, took < 1000 * BRIEF))
        return;
    atomic_store_explicit(&call->wants_gil, true, memory_order_relaxed);
    PyEval_RestoreThread(state);
    atomic_store_explicit(&call->wants_gil, false, memory_order_relaxed);
}

/* As the shadow, when its function has returned: wake the caller, and nap. */
void finish_handed_off(Shadow *shadow) {
    Context *self = &shadow->context;
    pthread_mutex_lock(&runners_lock); /* the watcher may still be exchanging the runners */
    pthread_mutex_unlock(&runners_lock);
    shadow->call.finished = true;
    fegetenv(&shadow->call.floating_point);
    shadow->call.clock_at_end = runner_clock(self->runner) + self->clock_offset;
    while (!call_policy(policy.finish, NULL, 0))
        sched_yield();
    PyEval_SaveThread();
    context_rest(self, self->runner, NULL);
}

/* As the caller, on whichever runner has resumed it. */
void await_handed_off(Shadow *shadow, bool in_section) {
    Call *call = &shadow->call;
    Context *carrier = &call->caller->context;
    if (stage_of(shadow) == MOVED) {
        runner_ring(shadow->context.runner);
    } else {
        context_arrive(carrier);
        PyEval_RestoreThread(carrier->state);
    }
    close_gates();
    state_renumber(carrier->state);
    call->has_host = true;
    PyObject *arguments[] = {shadow->context.ident, in_section ? Py_True : Py_False};
    /* The shadow wakes us a moment before it is at rest. If it has been descheduled in between,
       parking again lets the carrier go on meanwhile. */
    void **links = save_links(shadow);
    calls_away++;
    do
        call_policy(policy.park, arguments, 2);
    while (!call->forked && !shadow->context.at_rest);
    restore_links(links);
    state_renumber(carrier->state);
    if (!call->forked) {
        calls_away--;
        int64_t computed = call->clock_at_end - call->clock_at_hand_off;
        carrier->clock_offset += computed;
        only_waits[index_for(call->site, call)] = computed < 1000 * LONG;
        carrier_go_home(carrier, &shadow->context);
        fesetenv(&call->floating_point);
    }
}
