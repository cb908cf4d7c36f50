/* Runners: kernel threads that nap until they are rung, and then resume the context they belong to.

   A napping runner's own thread-locals may be in use on another runner. So it has a stack of its
   own, calls nothing in libc, and blocks every signal that a program can handle. */
#include "gates.h"

#include <linux/futex.h>

enum { NAP_STACK_SIZE = 64 * 1024 }; /* room for a signal's frame with the widest registers */

Context *_Atomic contexts;
pthread_mutex_t runners_lock = PTHREAD_MUTEX_INITIALIZER; /* its holder never waits for the GIL */

extern const ptrdiff_t __rseq_offset __attribute__((weak));
extern const unsigned __rseq_size __attribute__((weak));

int64_t read_clock(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* The processor time of a kernel thread. The clock's number is how Linux names that. */
int64_t runner_clock(const Runner *runner) {
    return read_clock((clockid_t)(~(unsigned)runner->tid << 3 | 6));
}

void futex_wait(_Atomic int *word, int value) {
    bare_syscall(SYS_futex, (long)word, FUTEX_WAIT_PRIVATE, value, 0);
}

void futex_wake(_Atomic int *word) {
    bare_syscall(SYS_futex, (long)word, FUTEX_WAKE_PRIVATE, INT_MAX, 0);
}

/* A record that begins with a context. It is reused but never freed, so any thread may read it. */
void *context_new(size_t size) {
    Context *context = calloc(1, size);
    if (!context || !(context->home.nap_stack = malloc(NAP_STACK_SIZE))) {
        free(context);
        return NULL;
    }
    context->next = contexts;
    contexts = context;
    return context;
}

/* glibc's `pthread_t` is the thread pointer, so this finds a context by either. */
Context *context_of(const void *thread_pointer) {
    Context *context = contexts;
    while (context &&
           (context->home.tid <= 0 || context->registers.thread_pointer != thread_pointer))
        context = context->next;
    return context;
}

/* Make the record stand for the calling pthread. */
void context_bind(Context *context) {
    context->registers.thread_pointer = get_thread_pointer();
    context->runner = &context->home;
    context->home.owner = context;
    context->clock_offset = 0;
    context->home.tid = (pid_t)bare_syscall(SYS_gettid, 0, 0, 0, 0);
    /* The kernel would update this thread's restartable sequences for the wrong context. */
    if (&__rseq_size && __rseq_size) {
        enum { SMALLEST_AREA = 32, UNREGISTER = 1 };
        bare_syscall(SYS_rseq, (long)get_thread_pointer() + __rseq_offset,
                     Py_MAX(__rseq_size, SMALLEST_AREA), UNREGISTER, RSEQ_SIGNATURE);
    }
}

void runner_ring(Runner *runner) {
    runner->bell = 1;
    futex_wake(&runner->bell);
}

static void nap(void *argument) {
    Runner *runner = argument;
    runner->left->at_rest = 1;
    futex_wake(&runner->left->at_rest);
    if (runner->ring_next)
        runner_ring(runner->ring_next);
    while (!atomic_exchange(&runner->bell, 0))
        futex_wait(&runner->bell, 0);
    Registers discarded;
    switch_context(&discarded, &runner->owner->registers);
}

/* Suspend the calling context, and let the runner that it is on nap. */
void context_rest(Context *context, Runner *on, Runner *ring_next) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &on->mask);
    on->left = context;
    on->ring_next = ring_next;
    Registers empty = {on->nap_stack + NAP_STACK_SIZE, born_with(on)->registers.thread_pointer};
    leave_context(&context->registers, &empty, nap, on);
}

/* The first step of a context that a runner has resumed from its nap. */
void context_arrive(Context *context) {
    context->at_rest = 0;
    pthread_sigmask(SIG_SETMASK, &context->runner->mask, NULL);
}

void context_await_rest(Context *context) {
    while (!context->at_rest)
        futex_wait(&context->at_rest, 0);
}

/* Call it with `runners_lock` held. The processor time of `first` goes on from where it was. */
void runners_exchange(Context *first, Context *second) {
    Runner *was_first = first->runner, *was_second = second->runner;
    first->clock_offset += runner_clock(was_first) - runner_clock(was_second);
    (first->runner = was_second)->owner = first;
    (second->runner = was_first)->owner = second;
}

/* Only a carrier or one of its own calls can have its home runner. So a carrier that takes it back
   from each call that ends is at home whenever it has no call in progress, as when it retires. */
void carrier_go_home(Context *carrier, Context *shadow) {
    if (shadow->runner != &carrier->home)
        return;
    Runner *away = carrier->runner;
    PyThreadState *state = PyEval_SaveThread();
    pthread_mutex_lock(&runners_lock);
    runners_exchange(carrier, shadow);
    pthread_mutex_unlock(&runners_lock);
    context_rest(carrier, away, &carrier->home);
    context_arrive(carrier);
    PyEval_RestoreThread(state);
}
