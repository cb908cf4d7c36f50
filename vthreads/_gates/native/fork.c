/* Fork. The child has one kernel thread, but the forking thread may be made of two contexts.

   A thread that is not bound forks at home. A bound one forks as its shadow, through a gate, so in
   the child that is the one pthread that glibc knows. It must also be able to return to its caller,
   which is its guest from then on. A carrier that is busy with other threads could not be resumed
   in the child, so it first *stands by*: it mounts the caller, and is suspended there. */
#include "gates.h"

/* As the shadow, which has recalled its caller: wait until that stands by. */
PyObject *await_caller(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    Py_BEGIN_ALLOW_THREADS;
    await_bell(&this_shadow->context);
    Py_END_ALLOW_THREADS;
    Py_RETURN_NONE;
}

/* As the caller. Return True in the child, where the shadow switches here. */
PyObject *stand_by(PyObject *Py_UNUSED(module), PyObject *shadow_ident) {
    Shadow *shadow = shadow_named(shadow_ident);
    Caller *caller = shadow->call.caller;
    go_home();
    PyEval_SaveThread();
    leave_home(caller, &shadow->context);
    if (shadow->call.forked)
        Py_RETURN_TRUE;
    reopen_home(caller);
    PyEval_RestoreThread(caller->context.state);
    Py_RETURN_FALSE;
}

/* As the shadow, in the parent. */
PyObject *dismiss_caller(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    ring(&this_shadow->call.caller->context);
    Py_RETURN_NONE;
}

typedef struct Link {
    struct Link *next, *previous;
} Link;

static Link *link_of(pthread_t pthread) {
    return (Link *)(pthread + PTHREAD_LIST_OFFSET);
}

static pid_t *tid_of(pthread_t pthread) {
    return (pid_t *)(pthread + PTHREAD_TID_OFFSET);
}

/* glibc has just put the caller's stack in its cache, for the next new thread to use. */
static void rescue_stack(Context *context, pid_t tid) {
    Link *link = link_of(context->pthread);
    link->previous->next = link->next;
    link->next->previous = link->previous;
    link->next = link->previous = link;
    *tid_of(context->pthread) = tid;
}

static void in_child(void) {
    Shadow *forker = this_shadow;
    pid_t tid = (pid_t)bare_syscall(SYS_gettid, 0, 0, 0, 0);
    for (Caller *caller = callers; caller; caller = caller->next)
        caller->context.tid = NO_THREAD;
    watcher_after_fork();
    shadows_after_fork(forker);
    is_platform_thread = true;
    Caller *survivor = forker ? forker->call.caller : this_caller;
    if (survivor) {
        survivor->carrier = NULL;
        survivor->visiting = forker;
        survivor->kernel_id = tid;
        survivor->clock_offset = 0;
    }
    if (forker) {
        forker->context.tid = tid;
        forker->guest = survivor;
        if (forker->binding)
            forker->binding->native_id = tid;
        forker->forked = forker->call.forked = true;
        rescue_stack(&survivor->context, tid);
        state_unlist(survivor->context.state);
    }
}

/* As the caller, back from the call that forked: take over as the child's main thread. */
void adopt_child(Shadow *shadow) {
    shadow->call.forked = false;
    is_platform_thread = true;
    state_become_main(shadow->call.caller->context.state);
    PyObject *host = PyDict_GetItem(policy.hosts, shadow->context.ident);
    if (host)
        PyDict_SetItem(policy.hosts, shadow->call.caller->context.ident, host);
    call_policy(policy.adopt_child, NULL, 0);
}

bool guard_forks(void) {
    return *tid_of(pthread_self()) == bare_syscall(SYS_gettid, 0, 0, 0, 0) &&
           !pthread_atfork(NULL, NULL, in_child);
}
