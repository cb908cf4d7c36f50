/* The functions of `processor.h`, for aarch64.

   Signed return addresses survive a switch, because all of a process's threads have the same keys.
   This file has no GNU property note, so the linker does not mark the gates as fit for the guarded
   control stack (GCS), which could not follow a switch. */
#ifdef __aarch64__
#include "processor.h"

#define LANDING_PAD hint 34 /* This is `bti c`, which older processors pass over. */
#define SAVED_SIZE 160

.macro function name
    .balign 16
    .globl \name
    .hidden \name
    .type \name, %function
\name:
.endm

/* Store or load every register that a function must preserve, and the return address. */
.macro saved_registers instruction
    \instruction x29, x30, [sp]
    \instruction x27, x28, [sp, 16]
    \instruction x25, x26, [sp, 32]
    \instruction x23, x24, [sp, 48]
    \instruction x21, x22, [sp, 64]
    \instruction x19, x20, [sp, 80]
    \instruction d14, d15, [sp, 96]
    \instruction d12, d13, [sp, 112]
    \instruction d10, d11, [sp, 128]
    \instruction d8, d9, [sp, 144]
.endm

.macro suspend_and_load
    sub sp, sp, SAVED_SIZE
    saved_registers stp
    mov x9, sp
    str x9, [x0]
    ldp x9, x10, [x1]
    mov sp, x9
    msr tpidr_el0, x10
.endm

.text

function switch_context
    LANDING_PAD
    suspend_and_load
    saved_registers ldp
    add sp, sp, SAVED_SIZE
    ret

function leave_context
    LANDING_PAD
    suspend_and_load
    mov x29, xzr /* The chain of frames ends here. */
    mov x0, x3
    blr x2
    brk 0

function get_thread_pointer
    LANDING_PAD
    mrs x0, tpidr_el0
    ret

function set_thread_pointer
    LANDING_PAD
    msr tpidr_el0, x0
    ret

function bare_syscall
    LANDING_PAD
    mov x8, x0
    mov x0, x1
    mov x1, x2
    mov x2, x3
    mov x3, x4
    mov x4, xzr /* `prctl` refuses a call whose unused arguments are not zero. */
    svc 0
    ret

/* A thread without the GIL may see a resolver in its descriptor before it sees the one that was
   displaced, so it loads that until it is there. */
.hidden used_thread_locals, displaced_resolvers
.balign RESOLVER_SIZE
function resolvers
    .set index, 0
    .rept RESOLVER_COUNT
    LANDING_PAD
    stp x1, x30, [sp, -16]!
    adrp x1, :gottprel:used_thread_locals
    ldr x1, [x1, :gottprel_lo12:used_thread_locals]
    mrs x30, tpidr_el0
    add x1, x1, x30
    mov w30, 1
    strb w30, [x1]
    adrp x1, displaced_resolvers
    add x1, x1, :lo12:displaced_resolvers
1:  ldr x30, [x1, 8 * index]
    cbz x30, 1b
    blr x30
    ldp x1, x30, [sp], 16
    ret
    .balign RESOLVER_SIZE
    .set index, index + 1
    .endr

.hidden enter_gate
function gates
    .set index, 0
    .rept GATE_COUNT
    LANDING_PAD
    mov w5, index
    b enter_gate
    brk 0 /* This fills the gate to GATE_SIZE. */
    .set index, index + 1
    .endr
#endif

.section .note.GNU-stack, "", %progbits
