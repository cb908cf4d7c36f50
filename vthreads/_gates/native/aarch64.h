/* The part of `processor.h` that is particular to aarch64. */

enum { PTHREAD_LIST_OFFSET = 192, PTHREAD_TID_OFFSET = 208, RED_ZONE = 0 };
#define RSEQ_SIGNATURE 0xd428bc00

static inline const char *processor_probe(void) {
    enum { GET_SHADOW_STACK_STATUS = 74, IS_ENABLED = 1 };
    long status = 0;
    bare_syscall(SYS_prctl, GET_SHADOW_STACK_STATUS, (long)&status, 0, 0);
    return status & IS_ENABLED ? "the processor checks return addresses (GCS) in this process"
                               : NULL;
}

/* This is POR_EL0, which older assemblers know only by its number. Each key has four bits, of which
   the lowest allows reading. All are clear until the key is allocated. */
typedef uint64_t KeyRights;
#define NO_KEY_RIGHTS 0

static inline bool has_protection_keys(void) {
    enum { PERMISSION_OVERLAY_BIT = 63 };
    return getauxval(AT_HWCAP2) >> PERMISSION_OVERLAY_BIT;
}

static inline KeyRights get_key_rights(void) {
    KeyRights rights;
    __asm__ volatile("mrs %0, s3_3_c10_c2_4" : "=r"(rights));
    return rights;
}

static inline void set_key_rights(KeyRights rights) {
    __asm__ volatile("msr s3_3_c10_c2_4, %0\n\tisb" : : "r"(rights) : "memory");
}

static inline KeyRights add_key_rights(KeyRights rights, KeyRights others) {
    KeyRights added = 15 * (~rights & others & UINT64_C(0x1111111111111111));
    return (rights & ~added) | (others & added);
}

/* The call's result has taken the place of its first argument, so `pid` cannot be checked. */
static inline bool interrupted_own_tgkill(const ucontext_t *at, pid_t pid, pid_t tid, int number) {
    const uint32_t system_call = 0xd4000001; /* svc 0 */
    const mcontext_t *saved = &at->uc_mcontext;
    (void)pid;
    return saved->regs[8] == SYS_tgkill && saved->regs[0] == 0 && (int)saved->regs[1] == tid &&
           (int)saved->regs[2] == number && ((const uint32_t *)saved->pc)[-1] == system_call;
}
