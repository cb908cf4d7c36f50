/* The functions of `processor.h`, for x86-64. */
#ifdef __x86_64__
#include "processor.h"

.macro function name
    .balign 16
    .globl \name
    .hidden \name
    .type \name, @function
\name:
.endm

.macro suspend_and_load
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    mov 8(%rsi), %rax
    wrfsbase %rax
.endm

.text

function switch_context
    suspend_and_load
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret

function leave_context
    suspend_and_load
    mov %rcx, %rdi
    call *%rdx
    ud2

function get_thread_pointer
    rdfsbase %rax
    ret

function set_thread_pointer
    wrfsbase %rdi
    ret

function bare_syscall
    mov %rdi, %rax
    mov %rsi, %rdi
    mov %rdx, %rsi
    mov %rcx, %rdx
    mov %r8, %r10
    syscall
    ret

.hidden used_thread_locals, displaced_resolvers
.balign RESOLVER_SIZE
function resolvers
    .set index, 0
    .rept RESOLVER_COUNT
    push %rcx
    movq used_thread_locals@gottpoff(%rip), %rcx
    movb $1, %fs:(%rcx)
    pop %rcx
    jmp *displaced_resolvers + 8 * index(%rip)
    .balign RESOLVER_SIZE
    .set index, index + 1
    .endr

.hidden enter_gate
function gates
    .set index, 0
    .rept GATE_COUNT
    mov $index, %r9d
    jmp enter_gate
    .balign GATE_SIZE
    .set index, index + 1
    .endr
#endif

.section .note.GNU-stack, "", %progbits
