/* C libraries' signal handlers run as the shadow whose kernel thread has taken the signal.

   A library may signal one of its threads, to stop or sample it, while that thread is between two
   calls. The kernel thread is then running its guest, so the handler would find the carrier's stack
   and thread-locals. So a *relay* is put in its place, which switches to the shadow's first.

   Nothing tells when a handler is installed, so the watcher looks while calls are being made. Each
   handler has a relay of its own, because a library may call the one that it has displaced. */
#include "gates.h"

#include <link.h>

enum { RELAY_COUNT = 32, LARGEST_SIGNAL_FRAME = 64 << 10 };

/* Libraries aim these, and the real-time signals, at their own threads. */
static const int aimed_signals[] = {SIGUSR1, SIGUSR2,   SIGALRM, SIGURG, SIGXCPU,
                                    SIGPROF, SIGVTALRM, SIGIO,   SIGPWR};

static _Atomic Handler relayed[RELAY_COUNT];
static uintptr_t interpreter_start, interpreter_end; /* its handlers need the guest's state */

typedef struct {
    Handler handler;
    int number;
    siginfo_t *details;
    void *interrupted;
    Registers guest;
} Delivery;

static void deliver(void *argument) {
    Delivery *delivery = argument;
    delivery->handler(delivery->number, delivery->details, delivery->interrupted);
    Registers discarded;
    switch_context(&discarded, &delivery->guest);
}

/* A handler's third argument would tell too, but on aarch64 it is passed only with SA_SIGINFO. */
static bool is_on_alternate_stack(void) {
    stack_t alternate = {0};
    bare_syscall(SYS_sigaltstack, 0, (long)&alternate, 0, 0);
    return alternate.ss_flags & SS_ONSTACK;
}

static void relay(Handler handler, int number, siginfo_t *details, void *interrupted) {
    Shadow *shadow = this_caller ? this_caller->visiting : NULL;
    if (!shadow || shadow->context.tid != bare_syscall(SYS_gettid, 0, 0, 0, 0))
        return handler(number, details, interrupted);
    Delivery delivery = {handler, number, details, interrupted, {NULL, get_thread_pointer()}};
    Registers own = shadow->context.registers;
    /* This may be the alternate stack, or in the middle of a switch the shadow's own already. */
    uintptr_t here = (uintptr_t)&delivery;
    if (is_on_alternate_stack() || (uintptr_t)own.stack_pointer - here < LARGEST_SIGNAL_FRAME) {
        set_thread_pointer(own.thread_pointer);
        handler(number, details, interrupted);
        return set_thread_pointer(delivery.guest.thread_pointer);
    }
    own.stack_pointer = free_stack_of(&own);
    leave_context(&delivery.guest, &own, deliver, &delivery);
}

// clang-format off
#define EIGHT(X, n) X(n, 0) X(n, 1) X(n, 2) X(n, 3) X(n, 4) X(n, 5) X(n, 6) X(n, 7)
#define EACH_RELAY(X) EIGHT(X, 0) EIGHT(X, 1) EIGHT(X, 2) EIGHT(X, 3)
#define DEFINE(high, low) \
    static void relay_##high##low(int number, siginfo_t *details, void *interrupted) { \
        relay(relayed[8 * high + low], number, details, interrupted); \
    }
#define NAME(high, low) relay_##high##low,
EACH_RELAY(DEFINE)
static const Handler relays[RELAY_COUNT] = {EACH_RELAY(NAME)};
// clang-format on

bool is_in_interpreter(const void *code) {
    return interpreter_start <= (uintptr_t)code && (uintptr_t)code < interpreter_end;
}

/* NULL if it needs none, or none is left. */
static Handler relay_for(Handler handler) {
    uintptr_t address = (uintptr_t)handler;
    if (address == (uintptr_t)SIG_DFL || address == (uintptr_t)SIG_IGN ||
        is_in_interpreter((void *)address))
        return NULL;
    for (int index = 0; index < RELAY_COUNT && handler != relays[index]; index++) {
        if (!relayed[index])
            relayed[index] = handler;
        if (relayed[index] == handler)
            return relays[index];
    }
    return NULL;
}

static void relay_handler_of(int number) {
    struct sigaction expected, wanted, found;
    if (sigaction(number, NULL, &expected))
        return;
    wanted = expected;
    if (!(wanted.sa_sigaction = relay_for(expected.sa_sigaction)))
        return;
    /* If the library has installed another handler meanwhile, that one is put back. */
    while (!sigaction(number, &wanted, &found) && found.sa_sigaction != expected.sa_sigaction) {
        expected = wanted;
        wanted = found;
    }
}

/* Only the watcher calls this. */
void relay_handlers(void) {
    for (size_t index = 0; index < Py_ARRAY_LENGTH(aimed_signals); index++)
        relay_handler_of(aimed_signals[index]);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
        relay_handler_of(number);
}

static int note_if_interpreter(struct dl_phdr_info *library, size_t Py_UNUSED(size), void *code) {
    for (int index = 0; index < library->dlpi_phnum; index++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[index];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && (uintptr_t)code - start < segment->p_memsz) {
            interpreter_start = start;
            interpreter_end = start + segment->p_memsz;
        }
    }
    return 0;
}

void find_interpreter(void) {
    dl_iterate_phdr(note_if_interpreter, (void *)PyType_Type.tp_call);
}
