/* Fork. The child has one kernel thread, but the forking thread may be made of two contexts.

   Forked outside a call, it keeps its shadow, and goes on calling through it with no hand-off.
   Forked inside a callback, it must also be able to return to its caller. A carrier that is busy
   with other threads could not be resumed in the child, so it first *stands by*: it comes back to
   the caller, and rests there until the fork is over. */
#include "gates.h"

static __thread Shadow *kept_at_fork;

/* Before CPython forks. In a callback, wait until the carrier stands by. That it is at rest is not
   enough, since it rests for other calls too. */
PyObject *prepare_fork(PyObject *Py_UNUSED(module), PyObject *is_recalled) {
    if (is_recalled == Py_True) {
        Py_BEGIN_ALLOW_THREADS;
        while (!atomic_exchange(&this_shadow->call.caller_stands_by, 0))
            futex_wait(&this_shadow->call.caller_stands_by, 0);
        context_await_rest(&this_shadow->call.caller->context);
        Py_END_ALLOW_THREADS;
    }
    /* The child's handler could not look this up, since it may lack the GIL. */
    kept_at_fork = this_shadow ? NULL : shadow_kept_by(PyThreadState_Get());
    if (kept_at_fork && !this_caller)
        caller_new();
    Py_RETURN_NONE;
}

/* As the caller. Return True in the child, where the shadow switches here. */
PyObject *stand_by(PyObject *Py_UNUSED(module), PyObject *shadow_ident) {
    Call *call = &context_named(shadow_ident)->shadow->call;
    Context *carrier = &call->caller->context;
    call->caller_stands_by = 1;
    futex_wake(&call->caller_stands_by);
    PyEval_SaveThread();
    context_rest(carrier, carrier->runner, NULL);
    if (call->forked)
        Py_RETURN_TRUE;
    context_arrive(carrier);
    PyEval_RestoreThread(carrier->state);
    Py_RETURN_FALSE;
}

/* As the shadow, in the parent. */
PyObject *dismiss_caller(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    runner_ring(this_shadow->call.caller->context.runner);
    Py_RETURN_NONE;
}

typedef struct Link {
    struct Link *next, *previous;
} Link;

static Link *link_of(void *thread_pointer) {
    return (Link *)((char *)thread_pointer + PTHREAD_LIST_OFFSET);
}

static pid_t *tid_of(void *thread_pointer) {
    return (pid_t *)((char *)thread_pointer + PTHREAD_TID_OFFSET);
}

/* glibc has just put the caller's stack in its cache, for the next new thread to use. */
static void rescue_stack(Context *context, pid_t tid) {
    Link *link = link_of(context->registers.thread_pointer);
    link->previous->next = link->next;
    link->next->previous = link->previous;
    link->next = link->previous = link;
    *tid_of(context->registers.thread_pointer) = tid;
}

static void in_parent(void) {
    kept_at_fork = NULL;
}

static void in_child(void) {
    Shadow *forker = this_shadow, *survivor = forker ? forker : kept_at_fork;
    pid_t tid = (pid_t)bare_syscall(SYS_gettid, 0, 0, 0, 0);
    pthread_mutex_init(&runners_lock, NULL);
    for (Context *context = contexts; context; context = context->next)
        context->home.tid = NO_THREAD;
    watcher_after_fork();
    shadows_after_fork(survivor);
    Context *current = forker ? &forker->context : this_caller ? &this_caller->context : NULL;
    if (current) {
        current->clock_offset = 0;
        current->runner = &current->home;
        current->home.tid = tid;
    }
    is_platform_thread = true;
    kept_at_fork = NULL;
    if (forker) {
        forker->call.forked = true;
        rescue_stack(&forker->call.caller->context, tid);
        state_unlist(forker->call.caller->context.state);
    } else if (survivor) {
        state_unlist(survivor->context.state);
    }
}

/* As the caller, back from the call that forked: take over as the child's main thread. */
void adopt_child(Shadow *shadow) {
    Context *caller = &shadow->call.caller->context;
    shadow->call.forked = false;
    is_platform_thread = true;
    caller->runner = &shadow->context.home;
    caller->clock_offset = 0;
    state_become_main(caller->state);
    PyObject *host = PyDict_GetItem(policy.hosts, shadow->context.ident);
    if (host)
        PyDict_SetItem(policy.hosts, caller->ident, host);
}

bool guard_forks(void) {
    void *self = get_thread_pointer();
    return *tid_of(self) == bare_syscall(SYS_gettid, 0, 0, 0, 0) &&
           !pthread_atfork(NULL, in_parent, in_child);
}
