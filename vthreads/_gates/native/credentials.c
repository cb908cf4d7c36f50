/* `setuid` and its kin, while contexts are away from their home runners.

   Linux keeps credentials for each kernel thread. So glibc signals every other pthread to repeat
   the call, waits for each to tick itself off, and then makes the call itself. It finds a pthread
   by its home runner, but ticks off whichever context the signal interrupts. Left alone it would
   wait for ever, or leave a kernel thread with the old credentials. */
#include "gates.h"

enum { SETXID_SIGNAL = 33, KERNEL_MASK_SIZE = 8 };

static struct {
    void (*handler)(int, siginfo_t *, void *);
    unsigned long flags, restorer, mask;
} in_glibc; /* the kernel's `struct sigaction`, since glibc's function refuses this signal */

static Context *born_on(pid_t tid) {
    Context *context = contexts;
    while (context && context->home.tid != tid)
        context = context->next;
    return context;
}

static void on_setxid(int number, siginfo_t *details, void *interrupted) {
    pid_t pid = bare_syscall(SYS_getpid, 0, 0, 0, 0), tid = bare_syscall(SYS_gettid, 0, 0, 0, 0);
    Context *native = born_on(tid);
    if (!native)
        return in_glibc.handler(number, details, interrupted);
    void *pointer = get_thread_pointer();
    Context *sender = context_of(pointer);
    if (sender && sender != native && interrupted_own_tgkill(interrupted, pid, tid, number)) {
        /* The sender is away. It will make the call on this runner, and skip its own. */
        sender->home.stands_for = native;
        bare_syscall(SYS_tgkill, pid, sender->home.tid, number, 0);
        return;
    }
    Context *other = atomic_exchange(&native->home.stands_for, NULL);
    set_thread_pointer((other ? other : native)->registers.thread_pointer);
    in_glibc.handler(number, details, interrupted);
    set_thread_pointer(pointer);
}

/* glibc installs its handler with the first pthread, so call this after that. */
bool guard_credentials(void) {
    bare_syscall(SYS_rt_sigaction, SETXID_SIGNAL, 0, (long)&in_glibc, KERNEL_MASK_SIZE);
    __auto_type ours = in_glibc;
    ours.handler = on_setxid;
    return in_glibc.flags & SA_SIGINFO &&
           !bare_syscall(SYS_rt_sigaction, SETXID_SIGNAL, (long)&ours, 0, KERNEL_MASK_SIZE);
}
