/* What the gates need from the processor. A port is one header and one file of assembly.

   The assembly defines what is declared here. Every such file is built on every processor, so each
   is empty on all but its own. The header defines the rest:

   - `PTHREAD_LIST_OFFSET` and `PTHREAD_TID_OFFSET`, in glibc's `struct pthread`.
   - `RSEQ_SIGNATURE`, which glibc registers restartable sequences with.
   - `RED_ZONE`, the bytes beyond the stack pointer that a function may still be using.
   - `processor_probe`, which says why the gates cannot work here, or returns NULL.
   - `interrupted_own_tgkill`: whether a signal has interrupted the very `tgkill` that sent it.
   - `KeyRights`, a kernel thread's rights to memory that has a protection key, and its functions.
     `add_key_rights` gives `rights`, with those of `others` to each key that only they may use. */
#pragma once

#define GATE_COUNT 65535
#define GATE_SIZE 16
#define RESOLVER_COUNT 8
#define RESOLVER_SIZE 64

#ifndef __ASSEMBLER__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <ucontext.h>

/* The rest of a suspended context's registers are on its stack. The thread pointer is the value of
   the processor's register, which need not be the thread's `pthread_t`. */
typedef struct {
    void *stack_pointer, *thread_pointer;
} Registers;

/* Gate n calls `enter_gate` with its caller's five arguments, and n as a sixth. */
extern char gates[];
/* Resolver n sets `used_thread_locals`, and goes on to `displaced_resolvers[n]`. As a resolver of
   TLS descriptors must, it changes no register but that of its result. */
extern char resolvers[];
/* Both suspend into `from`. The second goes on by calling `function` on an empty stack. The
   floating-point settings belong to the virtual thread, so they stay as they are. */
void switch_context(Registers *from, const Registers *to);
void leave_context(Registers *from, const Registers *to, void (*function)(void *), void *argument);
void *get_thread_pointer(void);
void set_thread_pointer(void *pointer);
/* A system call that leaves `errno`, and every other thread-local, alone. */
long bare_syscall(long number, long first, long second, long third, long fourth);

#if defined(__x86_64__)
#include "x86_64.h"
#elif defined(__aarch64__)
#include "aarch64.h"
#else
#error "The gates need x86-64 or aarch64."
#endif

/* Where a function may begin on a suspended context's stack. */
static inline void *free_stack_of(const Registers *registers) {
    enum { ALIGNMENT = 16 };
    return (void *)(((uintptr_t)registers->stack_pointer - RED_ZONE) / ALIGNMENT * ALIGNMENT);
}
#endif
