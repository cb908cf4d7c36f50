/* All that the gates know about the processor, with `x86_64.S`. A port is another such pair. */
#pragma once

#define GATE_COUNT 65535
#define GATE_SIZE 16

#ifndef __ASSEMBLER__
#include <cpuid.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <ucontext.h>

/* The rest of a suspended context's registers are on its stack. */
typedef struct {
    void *stack_pointer, *thread_pointer;
} Registers;

/* Gate n calls `enter_gate` with its caller's five arguments, and n as a sixth. */
extern char gates[];
/* Both suspend into `from`. The second goes on by calling `function` on an empty stack. */
void switch_context(Registers *from, const Registers *to);
void leave_context(Registers *from, const Registers *to, void (*function)(void *), void *argument);
void *get_thread_pointer(void);
void set_thread_pointer(void *pointer);
/* A system call that leaves `errno`, and every other thread-local, alone. */
long bare_syscall(long number, long first, long second, long third, long fourth);

/* Offsets from the thread pointer, in glibc's `struct pthread`. The self-test checks them. */
enum { PTHREAD_LIST_OFFSET = 704, PTHREAD_TID_OFFSET = 720, RSEQ_SIGNATURE = 0x53053053 };

/* Where a function may begin on a suspended context's stack. */
static inline void *free_stack_of(const Registers *registers) {
    enum { RED_ZONE = 128, ALIGNMENT = 16 };
    return (void *)(((uintptr_t)registers->stack_pointer - RED_ZONE) / ALIGNMENT * ALIGNMENT);
}

static inline const char *processor_probe(void) {
    enum { HAS_FSGSBASE = 2, ARCH_SHSTK_STATUS = 0x5005 };
    long features = 0;
    if (!(getauxval(AT_HWCAP2) & HAS_FSGSBASE))
        return "programs may not set the thread pointer here (FSGSBASE, from Linux 5.9)";
    bare_syscall(SYS_arch_prctl, ARCH_SHSTK_STATUS, (long)&features, 0, 0);
    return features ? "the processor checks return addresses (CET) in this process" : NULL;
}

/* A kernel thread's rights to memory that has a protection key. Each key has two bits, of which the
   lower forbids all access, as it does until the key is allocated. */
typedef uint32_t KeyRights;
#define NO_KEY_RIGHTS UINT32_C(0x55555555)

static inline bool has_protection_keys(void) {
    unsigned ignored, features = 0;
    __get_cpuid_count(7, 0, &ignored, &ignored, &features, &ignored);
    return features & bit_OSPKE;
}

static inline KeyRights get_key_rights(void) {
    KeyRights rights;
    __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
    return rights;
}

static inline void set_key_rights(KeyRights rights) {
    __asm__ volatile("wrpkru" : : "a"(rights), "c"(0), "d"(0) : "memory");
}

/* `rights`, but with those of `others` to each key that only `others` may use. */
static inline KeyRights add_key_rights(KeyRights rights, KeyRights others) {
    KeyRights added = 3 * (rights & ~others & NO_KEY_RIGHTS);
    return (rights & ~added) | (others & added);
}

/* Whether a signal has interrupted the very `tgkill` that sent it. */
static inline bool interrupted_own_tgkill(const ucontext_t *at, pid_t pid, pid_t tid, int number) {
    const greg_t *saved = at->uc_mcontext.gregs;
    return (int)saved[REG_RDI] == pid && (int)saved[REG_RSI] == tid &&
           (int)saved[REG_RDX] == number && saved[REG_RCX] == saved[REG_RIP];
}
#endif
