/* The part of `processor.h` that is particular to x86-64. */
#include <cpuid.h>

enum { PTHREAD_LIST_OFFSET = 704, PTHREAD_TID_OFFSET = 720, RED_ZONE = 128 };
#define RSEQ_SIGNATURE 0x53053053

static inline const char *processor_probe(void) {
    enum { HAS_FSGSBASE = 2, ARCH_SHSTK_STATUS = 0x5005 };
    long features = 0;
    if (!(getauxval(AT_HWCAP2) & HAS_FSGSBASE))
        return "programs may not set the thread pointer here (FSGSBASE, from Linux 5.9)";
    bare_syscall(SYS_arch_prctl, ARCH_SHSTK_STATUS, (long)&features, 0, 0);
    return features ? "the processor checks return addresses (CET) in this process" : NULL;
}

/* Each key has two bits. The lower forbids all access, as it does until the key is allocated. */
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

static inline KeyRights add_key_rights(KeyRights rights, KeyRights others) {
    KeyRights added = 3 * (rights & ~others & NO_KEY_RIGHTS);
    return (rights & ~added) | (others & added);
}

static inline bool interrupted_own_tgkill(const ucontext_t *at, pid_t pid, pid_t tid, int number) {
    const greg_t *saved = at->uc_mcontext.gregs;
    return (int)saved[REG_RDI] == pid && (int)saved[REG_RSI] == tid &&
           (int)saved[REG_RDX] == number && saved[REG_RCX] == saved[REG_RIP];
}
