/* The life of a shadow: started on demand, borrowed for a call or bound to a thread, and ended.

   A shadow is an ordinary pthread, with glibc's own stack. One that is neither in a call nor bound
   is spare. A caller stays on the spare that it has used last, so that borrowing costs no journey,
   and the other spares wait in a list. A bound shadow is never spare again: it ends with its
   thread, so its thread-locals get their destructors and reach nobody else. */
#include "gates.h"

#include <sys/prctl.h>

enum { MOST_SPARES = 32 };

THREAD_LOCAL Shadow *this_shadow;
Shadow *shadows;
PyObject *shadows_by_ident;
Py_ssize_t shadow_count, in_use_count;
static Shadow *spares, *unused;
static int spare_count;

static void push(Shadow **list, Shadow *shadow) {
    shadow->next_spare = *list;
    *list = shadow;
}

static Shadow *pop(Shadow **list) {
    Shadow *shadow = *list;
    if (shadow)
        *list = shadow->next_spare;
    return shadow;
}

static void discard(Shadow *shadow) {
    shadow->context.tid = 0;
    shadow->state = UNUSED;
    push(&unused, shadow);
}

/* As the shadow. It ends as a thread of Python's does, and glibc then runs its destructors. */
static void end_self(Shadow *shadow) {
    PyThreadState *state = shadow->context.state;
    PyEval_RestoreThread(state);
    this_shadow = NULL;
    is_platform_thread = true;
    PyThreadState_Clear(state);
    await_watcher();
    if (shadow->context.ident && PyDict_DelItem(shadows_by_ident, shadow->context.ident))
        PyErr_Clear();
    Py_CLEAR(shadow->context.ident);
    discard(shadow);
    PyThreadState_DeleteCurrent();
}

static void *run_shadow(void *record) {
    Shadow *shadow = this_shadow = record;
    context_adopt(&shadow->context);
    bool has_state = (shadow->context.state = state_new());
    shadow->has_started = 1;
    futex_wake(&shadow->has_started);
    if (!has_state)
        return NULL;
    for (await_bell(&shadow->context); shadow->state != ENDING; await_bell(&shadow->context))
        host_guest(shadow);
    end_self(shadow);
    return NULL;
}

/* From Linux 6.17 a process has its own table of futexes, which is sized by its cores. Every idle
   shadow waits in that, and every wake-up in the process searches one of its lists. */
static void grow_futex_table(void) {
    enum { FUTEX_HASH = 78, SET_SLOTS = 1, GET_SLOTS = 2, GROWTH = 8 };
    static Py_ssize_t next_growth = 256;
    if (shadow_count < next_growth)
        return;
    next_growth *= GROWTH;
    int slots = prctl(FUTEX_HASH, GET_SLOTS, 0, 0, 0);
    if (0 < slots && slots < next_growth)
        prctl(FUTEX_HASH, SET_SLOTS, next_growth, 0, 0);
}

static Shadow *unused_record(void) {
    Shadow *shadow = pop(&unused);
    if (shadow || !(shadow = calloc(1, sizeof *shadow)))
        return shadow;
    shadow->next = shadows;
    return shadows = shadow;
}

/* On failure this sets `errno`. */
static Shadow *start_thread(void) {
    if (shadow_count >= policy.most_shadows)
        return errno = ENOMEM, NULL;
    Shadow *shadow = unused_record();
    if (!shadow)
        return NULL;
    shadow->state = BUSY;
    shadow->call.task = shadow->threads_greenlet = shadow->main_greenlet = NULL;
    int error = pthread_create(&shadow->thread, NULL, run_shadow, shadow);
    if (error) {
        discard(shadow);
        return errno = error, NULL;
    }
    shadow_count++;
    return shadow;
}

static bool await_start(Shadow *shadow) {
    PyMemAllocatorEx allocator; /* one with hooks, such as tracemalloc's, may need the GIL */
    PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &allocator);
    PyThreadState *released = allocator.ctx ? PyEval_SaveThread() : NULL;
    while (!atomic_exchange(&shadow->has_started, 0))
        futex_wait(&shadow->has_started, 0);
    if (released)
        PyEval_RestoreThread(released);
    if (!shadow->context.state) {
        shadow_count--;
        pthread_join(shadow->thread, NULL);
        discard(shadow);
        return errno = ENOMEM, false;
    }
    PyObject *ident = shadow->context.ident = PyLong_FromSize_t(shadow->thread);
    /* A finalizer that ran as an earlier thread ended may have left a host under this ident. */
    if (ident && PyDict_DelItem(policy.hosts, ident))
        PyErr_Clear();
    PyObject *address = ident ? PyLong_FromVoidPtr(shadow) : NULL;
    bool is_listed = address && !PyDict_SetItem(shadows_by_ident, ident, address);
    Py_XDECREF(address);
    if (is_listed)
        return true;
    PyErr_Clear();
    pthread_detach(shadow->thread);
    shadow_end(shadow);
    return errno = ENOMEM, false;
}

static void add_spare(Shadow *shadow) {
    if (spare_count >= MOST_SPARES) {
        pthread_detach(shadow->thread);
        return shadow_end(shadow);
    }
    shadow->state = IDLE;
    push(&spares, shadow);
    spare_count++;
}

/* Return a busy shadow, or set `errno`. */
Shadow *shadow_new(void) {
    go_home(); /* a new thread inherits the settings of the kernel thread that starts it */
    Shadow *shadow = start_thread();
    if (shadow)
        grow_futex_table();
    return shadow && await_start(shadow) ? shadow : NULL;
}

static Shadow *take_spare(void) {
    Shadow *shadow = this_caller->visiting;
    if (shadow && !shadow->binding && shadow->state == IDLE)
        return shadow;
    if ((shadow = pop(&spares))) {
        spare_count--;
        return shadow;
    }
    int error = start_watcher();
    return error ? (errno = error, NULL) : shadow_new();
}

/* Return a busy shadow whose guest the caller is, or raise. No error may be pending. */
Shadow *shadow_borrow(PyObject *task) {
    if (policy.most_in_use && in_use_count >= policy.most_in_use) {
        PyErr_Format(PyExc_RuntimeError,
                     "can't start new thread for a call into C: %zd shadows are in use and "
                     "max_shadows is %zd; raise it with configure() or VTHREADS_MAX_SHADOWS.",
                     in_use_count, policy.most_in_use);
        return NULL;
    }
    Shadow *shadow = take_spare();
    if (!shadow) {
        PyErr_Format(PyExc_RuntimeError,
                     "can't start new thread for a call into C: %zd shadows are in use, and the "
                     "system refuses another (%s); use fewer threads, or raise its limits.",
                     in_use_count, strerror(errno));
        return NULL;
    }
    in_use_count++;
    shadow->state = BUSY;
    shadow->call.task = task;
    state_renumber(shadow->context.state);
    if (shadow->guest != this_caller)
        travel(this_caller, shadow);
    return shadow;
}

/* After a call. */
void shadow_release(Shadow *shadow) {
    shadow->state = IDLE;
    if (shadow->binding || shadow->forked)
        return;
    in_use_count--;
    if (shadow->orphaned) {
        pthread_detach(shadow->thread);
        shadow_end(shadow);
    } else if (!shadow->guest) {
        add_spare(shadow);
    }
}

/* After its guest has left. */
void shadow_vacated(Shadow *shadow) {
    shadow->guest = NULL;
    if (shadow->state == IDLE && !shadow->binding)
        add_spare(shadow);
}

/* The caller of this must join or detach the pthread. */
void shadow_end(Shadow *shadow) {
    shadow->state = ENDING;
    shadow->orphaned = false;
    shadow_count--;
    if (shadow->guest)
        travel(shadow->guest, NULL);
    ring(&shadow->context);
}

/* join_shadow(ident, seconds): whether an ending shadow's pthread has gone within that time. If
   `seconds` is None, it is left to end alone. */
PyObject *join_shadow(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SECOND = 1000000000 };
    pthread_t thread;
    PyObject *seconds;
    if (!PyArg_ParseTuple(args, "kO", &thread, &seconds))
        return NULL;
    if (seconds == Py_None)
        return PyBool_FromLong(!pthread_detach(thread));
    int64_t end = read_clock(CLOCK_REALTIME) + (int64_t)(PyFloat_AsDouble(seconds) * SECOND);
    PyThreadState *state = PyEval_SaveThread();
    int error = pthread_timedjoin_np(thread, NULL, &(struct timespec){end / SECOND, end % SECOND});
    PyEval_RestoreThread(state);
    return PyBool_FromLong(error != ETIMEDOUT);
}

/* NULL for any other OS thread. */
Shadow *shadow_named(PyObject *ident) {
    PyObject *address = PyDict_GetItem(shadows_by_ident, ident);
    Shadow *shadow = address ? PyLong_AsVoidPtr(address) : NULL;
    return shadow && shadow->state != LEFT_BEHIND ? shadow : NULL;
}

/* In the child of a fork: forget every shadow but this one, which may be NULL. */
void shadows_after_fork(Shadow *survivor) {
    for (Shadow *shadow = shadows; shadow; shadow = shadow->next) {
        if (shadow != survivor)
            shadow->state = LEFT_BEHIND;
    }
    spares = unused = NULL;
    spare_count = calls_away = 0;
    shadow_count = in_use_count = survivor != NULL;
    bound_count = survivor && survivor->binding;
}
