/* Signals that change every thread: new credentials, and a new mask for the runtime's threads.

   Both use the signal that glibc reserves for the first, which no program can block or handle. */
#include "gates.h"

enum { SETXID_SIGNAL = 33, KERNEL_MASK_SIZE = 8, LONGEST_SHARING = 1000000000 };

static struct {
    Handler handler;
    unsigned long flags, restorer, mask;
} in_glibc; /* the kernel's `struct sigaction`, since glibc's function refuses this signal */

static sigset_t shared_mask; /* it is written with the GIL, before the signals that read it */
static _Atomic long masks_taken;

static pid_t own_tid(void) {
    return (pid_t)bare_syscall(SYS_gettid, 0, 0, 0, 0);
}

/* The kernel sets the mask that it finds in `interrupted` as the handler returns. */
static void take_shared_mask(ucontext_t *interrupted) {
    Caller *caller = this_caller;
    bool is_home = caller && caller->context.tid == own_tid();
    if (is_home)
        caller->mask = shared_mask;
    if (!is_home || !caller->is_away)
        memcpy(&interrupted->uc_sigmask, &shared_mask, KERNEL_MASK_SIZE);
    masks_taken++;
}

/* Linux keeps credentials for each kernel thread. So `setuid` and its kin signal every other
   pthread to repeat the call, wait for each to tick itself off, and then make the call themselves.
   They find a pthread by its kernel thread, but tick off whichever context the signal interrupts.
   Left alone they would wait for ever, or leave a kernel thread with the old credentials. */
static void on_setxid(int number, siginfo_t *details, void *interrupted) {
    if (details->si_code == SI_QUEUE)
        return take_shared_mask(interrupted);
    Caller *caller = this_caller;
    if (!caller)
        return in_glibc.handler(number, details, interrupted);
    pid_t pid = (pid_t)bare_syscall(SYS_getpid, 0, 0, 0, 0), tid = own_tid();
    pid_t home = caller->context.tid;
    if (home > 0 && home != tid && interrupted_own_tgkill(interrupted, pid, tid, number)) {
        /* The sender is a guest. It will make the call on this kernel thread, and skip its home. */
        caller->stands_for = caller->visiting;
        bare_syscall(SYS_tgkill, pid, home, number, 0);
        return;
    }
    Shadow *shadow = home == tid ? atomic_exchange(&caller->stands_for, NULL) : caller->visiting;
    if (shadow)
        set_thread_pointer(shadow->context.registers.thread_pointer);
    in_glibc.handler(number, details, interrupted);
    set_thread_pointer(caller->context.registers.thread_pointer);
}

/* glibc installs its handler with the first pthread, so call this after that. */
bool guard_signals(void) {
    find_interpreter();
    bare_syscall(SYS_rt_sigaction, SETXID_SIGNAL, 0, (long)&in_glibc, KERNEL_MASK_SIZE);
    __auto_type ours = in_glibc;
    ours.handler = on_setxid;
    return in_glibc.flags & SA_SIGINFO &&
           !bare_syscall(SYS_rt_sigaction, SETXID_SIGNAL, (long)&ours, 0, KERNEL_MASK_SIZE);
}

static bool offer_mask(pid_t tid) {
    siginfo_t details = {.si_signo = SETXID_SIGNAL, .si_code = SI_QUEUE};
    return !bare_syscall(SYS_rt_tgsigqueueinfo, getpid(), tid, SETXID_SIGNAL, (long)&details);
}

/* share_mask(native_ids, has_changed): give the calling thread's signal mask to those threads, and
   to every shadow that is not bound. It keeps the GIL until they all have it. */
PyObject *share_mask(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *native_ids;
    int has_changed;
    if (!PyArg_ParseTuple(args, "Op", &native_ids, &has_changed) ||
        !(native_ids = PySequence_List(native_ids)))
        return NULL;
    policy.mask_has_changed = has_changed;
    pthread_sigmask(SIG_BLOCK, NULL, &shared_mask);
    long awaited = masks_taken;
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(native_ids); index++)
        awaited += offer_mask((pid_t)PyLong_AsLong(PyList_GET_ITEM(native_ids, index)));
    Py_DECREF(native_ids);
    for (Shadow *shadow = shadows; shadow; shadow = shadow->next) {
        bool is_live = shadow->state == IDLE || shadow->state == BUSY;
        if (is_live && !shadow->binding && !shadow->forked)
            awaited += offer_mask(shadow->context.tid);
    }
    int64_t end =
        read_clock(CLOCK_MONOTONIC) + LONGEST_SHARING; /* a debugger may have stopped one */
    while (masks_taken < awaited && read_clock(CLOCK_MONOTONIC) < end)
        usleep(10);
    Py_RETURN_NONE;
}

/* send_signal(native_id, number). With no id the calling thread takes it, whatever its mask. */
PyObject *send_signal(PyObject *Py_UNUSED(module), PyObject *args) {
    int tid, number;
    if (!PyArg_ParseTuple(args, "ii", &tid, &number))
        return NULL;
    sigset_t only, before;
    sigemptyset(&only);
    if (!tid)
        sigaddset(&only, number);
    pthread_sigmask(SIG_UNBLOCK, &only, &before);
    long outcome = bare_syscall(SYS_tgkill, getpid(), tid ? tid : own_tid(), number, 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (outcome)
        return errno = (int)-outcome, PyErr_SetFromErrno(PyExc_OSError);
    return PyErr_CheckSignals() ? NULL : Py_NewRef(Py_None);
}
