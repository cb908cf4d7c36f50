/* A caller's travels between its home and the kernel threads of shadows.

   A shadow with no guest waits for its bell as itself, and takes signals as any thread does. A
   caller's home cannot, since its context is in use elsewhere. So it waits on a stack of its own,
   calls nothing in libc, and blocks every signal.

   The caller keeps the GIL on the way, so a journey is no place for threads to interleave. */
#include "gates.h"

#include <linux/futex.h>

enum { WAITING_STACK_SIZE = 64 * 1024 }; /* room for a signal's frame with the widest registers */

THREAD_LOCAL Caller *this_caller;
Caller *_Atomic callers;

extern const ptrdiff_t __rseq_offset __attribute__((weak));
extern const unsigned __rseq_size __attribute__((weak));

int64_t read_clock(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* The clock's number is how Linux names the processor time of a kernel thread. */
int64_t processor_time_of(pid_t tid) {
    return read_clock((clockid_t)(~(unsigned)tid << 3 | 6));
}

void futex_wait(_Atomic int *word, int value) {
    bare_syscall(SYS_futex, (long)word, FUTEX_WAIT_PRIVATE, value, 0);
}

void futex_wake(_Atomic int *word) {
    bare_syscall(SYS_futex, (long)word, FUTEX_WAKE_PRIVATE, INT_MAX, 0);
}

void ring(Context *context) {
    context->bell = 1;
    futex_wake(&context->bell);
}

void await_bell(Context *context) {
    while (!atomic_exchange(&context->bell, 0))
        futex_wait(&context->bell, 0);
}

/* Make the record stand for the calling pthread. */
void context_adopt(Context *context) {
    context->registers.thread_pointer = get_thread_pointer();
    context->pthread = pthread_self();
    context->tid = (pid_t)bare_syscall(SYS_gettid, 0, 0, 0, 0);
    gil_bind(context);
}

/* The kernel would otherwise tell a guest which core its home was last on. */
static void unregister_restartable_sequences(void) {
    enum { SMALLEST_AREA = 32, UNREGISTER = 1 };
    if (&__rseq_size && __rseq_size)
        bare_syscall(SYS_rseq, (long)get_thread_pointer() + __rseq_offset,
                     Py_MAX(__rseq_size, SMALLEST_AREA), UNREGISTER, RSEQ_SIGNATURE);
}

static pthread_key_t farewell;

/* The runtime has taken the thread home by now. */
static void on_caller_exit(void *caller) {
    this_caller = NULL;
    is_platform_thread = true;
    ((Caller *)caller)->context.tid = 0;
}

static Caller *unused_caller(void) {
    Caller *caller = callers;
    while (caller && caller->context.tid)
        caller = caller->next;
    if (caller || !(caller = calloc(1, sizeof *caller + WAITING_STACK_SIZE)))
        return caller;
    caller->waiting_stack = (char *)(caller + 1) + WAITING_STACK_SIZE;
    caller->next = callers;
    return callers = caller;
}

/* Set `this_caller`, for an OS thread's first call. No error may be pending. */
Caller *caller_new(void) {
    if (!callers && pthread_key_create(&farewell, on_caller_exit))
        return NULL;
    Caller *caller = unused_caller();
    PyObject *ident = caller ? PyLong_FromSize_t(pthread_self()) : NULL;
    if (!ident || pthread_setspecific(farewell, caller)) {
        Py_XDECREF(ident);
        PyErr_Clear();
        return NULL;
    }
    Py_XSETREF(caller->context.ident, ident);
    context_adopt(&caller->context);
    caller->carrier = NULL;
    caller->kernel_id = caller->context.tid;
    caller->clock_offset = 0;
    unregister_restartable_sequences();
    return this_caller = caller;
}

static void await_return(void *record) {
    Caller *caller = record;
    ring(caller->next_stop);
    await_bell(&caller->context);
    caller->visiting = NULL;
    Registers discarded;
    switch_context(&discarded, &caller->context.registers);
}

/* Suspend the caller, and then ring a bell. This returns on whichever kernel thread resumes it. */
void leave_home(Caller *caller, Context *next_stop) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &caller->mask);
    caller->is_away = true;
    caller->next_stop = next_stop;
    Registers stack = {caller->waiting_stack, caller->context.registers.thread_pointer};
    stack.stack_pointer = free_stack_of(&stack);
    leave_context(&caller->context.registers, &stack, await_return, caller);
}

/* The first step of a caller that its home has resumed. */
void reopen_home(Caller *caller) {
    caller->is_away = false;
    pthread_sigmask(SIG_SETMASK, &caller->mask, NULL);
}

/* With the GIL. Reading the clocks adds a tenth to a journey, so it waits for a profiler to ask. */
void note_arrival(Caller *caller) {
    Shadow *shadow = caller->visiting;
    pid_t here = shadow ? shadow->context.tid : caller->context.tid;
    if (caller->is_timed)
        caller->clock_offset += processor_time_of(caller->kernel_id) - processor_time_of(here);
    caller->kernel_id = here;
    caller->journeys++;
    if (!shadow)
        grant_keys();
}

/* Go to the kernel thread of a shadow that has no other guest, or home if `to` is NULL. */
void travel(Caller *caller, Shadow *to) {
    Shadow *from = caller->visiting;
    if (from == to || caller->context.tid == NO_THREAD)
        return;
    fenv_t floating_point;
    fegetenv(&floating_point);
    Context *next_stop = to ? &to->context : &caller->context;
    if (to)
        to->guest = caller;
    if (from) {
        from->next_stop = next_stop;
        switch_context(&caller->context.registers, &from->context.registers);
    } else {
        leave_home(caller, next_stop);
    }
    if (!to)
        reopen_home(caller);
    note_arrival(caller);
    fesetenv(&floating_point);
    if (from)
        shadow_vacated(from);
}

void go_home(void) {
    if (this_caller)
        travel(this_caller, NULL);
}

/* As a shadow whose bell has been rung: run the guest, and its calls, until it has gone. The guest
   switches back here to make a call, or to leave. */
void host_guest(Shadow *shadow) {
    Caller *guest = shadow->guest;
    shadow->next_stop = NULL;
    guest->visiting = shadow;
    do {
        switch_context(&shadow->context.registers, &guest->context.registers);
        if (shadow->next_stop)
            return ring(shadow->next_stop);
    } while (serve_call(shadow));
}
