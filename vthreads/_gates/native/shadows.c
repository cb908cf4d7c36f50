/* The life of a shadow: made on demand, borrowed for a call or kept by a thread, and then ended.

   A thread's claim is a capsule in the dict of its thread state. That dict goes wherever the thread
   goes and is cleared when it ends. A kept shadow ends then too, so its thread-locals get their
   destructors and never reach another thread. No Python code runs on the way to a call, since that
   would be a place for the GIL to move. */
#include "gates.h"

#include <sys/mman.h>

enum { STACK_SIZE = 8 << 20, GUARD_SIZE = 64 << 10, MOST_IDLE = 32, MOST_SPARES = 16 };

THREAD_LOCAL Shadow *this_shadow;
Py_ssize_t shadow_count, kept_count;
static Shadow *idle[2], *exiting, *unused; /* `idle` is indexed by `soiled` */
static int idle_count;

static void push(Shadow **list, Shadow *shadow) {
    shadow->next = *list;
    *list = shadow;
}

static Shadow *pop(Shadow **list) {
    Shadow *shadow = *list;
    if (shadow)
        *list = shadow->next;
    return shadow;
}

static void *run_shadow(void *record) {
    Shadow *shadow = record;
    Context *context = &shadow->context;
    context_bind(context);
    gil_bind(context);
    context->state = state_new();
    this_shadow = shadow;
    context_rest(context, &context->home, NULL);
    serve_calls(shadow);
    /* `shadow_end` has switched here. Only its own thread can unbind a thread state. */
    this_shadow = NULL;
    is_platform_thread = true;
    if (context->state)
        PyThreadState_Delete(context->state);
    switch_context(&context->registers, shadow->ender);
    context->home.tid = 0;
    return NULL;
}

static void discard(Shadow *shadow) {
    if (shadow->stack != MAP_FAILED)
        munmap(shadow->stack, GUARD_SIZE + STACK_SIZE);
    Py_CLEAR(shadow->context.ident);
    shadow->state = UNUSED;
    push(&unused, shadow);
}

static void reap(void) {
    for (Shadow **link = &exiting; *link;) {
        if (pthread_tryjoin_np((*link)->thread, NULL) == 0)
            discard(pop(link));
        else
            link = &(*link)->next;
    }
}

/* The stack is ours and not glibc's, which would give it to another thread after a fork. */
static bool start_thread(Shadow *shadow) {
    shadow->stack = mmap(NULL, GUARD_SIZE + STACK_SIZE, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE, -1, 0);
    pthread_attr_t attributes;
    if (shadow->stack == MAP_FAILED || mprotect(shadow->stack, GUARD_SIZE, PROT_NONE) ||
        pthread_attr_init(&attributes))
        return false;
    pthread_attr_setstack(&attributes, (char *)shadow->stack + GUARD_SIZE, STACK_SIZE);
    int error = pthread_create(&shadow->thread, &attributes, run_shadow, shadow);
    pthread_attr_destroy(&attributes);
    return !error;
}

static Shadow *shadow_start(void) {
    Shadow *shadow = unused ? pop(&unused) : context_new(sizeof *shadow);
    if (!shadow)
        return NULL;
    shadow->context.shadow = shadow;
    shadow->call.task = NULL;
    shadow->context.at_rest = shadow->kept = shadow->soiled = false;
    if (!start_thread(shadow)) {
        discard(shadow);
        return NULL;
    }
    shadow_count++;
    shadow->state = BUSY;
    return shadow;
}

static Shadow *await_start(Shadow *shadow) {
    PyMemAllocatorEx allocator; /* one with hooks, such as tracemalloc's, may need the GIL */
    PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &allocator);
    PyThreadState *released = allocator.ctx ? PyEval_SaveThread() : NULL;
    context_await_rest(&shadow->context);
    if (released)
        PyEval_RestoreThread(released);
    if (shadow->context.state && (shadow->context.ident = PyLong_FromSize_t(shadow->thread)))
        return shadow;
    PyErr_Clear();
    shadow_end(shadow);
    return NULL;
}

/* While other calls keep the cores busy, a new thread may wait long for its first turn. So spares
   are then started with it, and the carrier waits once for them all. */
Shadow *shadow_new(void) {
    reap();
    Shadow *first = shadow_start(), *spares = NULL, *spare;
    for (int count = Py_MIN(4 * calls_away, MOST_SPARES); first && count; count--) {
        if (shadow_count < policy.most_shadows && (spare = shadow_start()))
            push(&spares, spare);
    }
    while ((spare = pop(&spares))) {
        if (await_start(spare))
            shadow_release(spare, false);
    }
    return first ? await_start(first) : NULL;
}

/* Give shadows that have no call their home runners back, as far as other such shadows have them.
   What a call in progress stands in the way of is done when that call ends. */
static void settle(Shadow *shadow) {
    pthread_mutex_lock(&runners_lock);
    while (shadow) {
        Context *context = &shadow->context;
        Shadow *holder = context->home.owner->shadow;
        if (!holder || holder->state == BUSY)
            break;
        if (holder != shadow)
            runners_exchange(context, &holder->context);
        if (shadow->state == ENDING) {
            shadow->state = EXITING;
            push(&exiting, shadow);
            runner_ring(&context->home);
        }
        shadow = holder == shadow ? NULL : holder;
    }
    pthread_mutex_unlock(&runners_lock);
}

void shadow_end(Shadow *shadow) {
    shadow_count--;
    if (shadow->context.state)
        PyThreadState_Clear(shadow->context.state);
    shadow->state = ENDING;
    pthread_mutex_lock(&runners_lock); /* the watcher may still be reading the state */
    pthread_mutex_unlock(&runners_lock);
    Registers ender = {NULL, get_thread_pointer()};
    shadow->ender = &ender;
    switch_context(&ender, &shadow->context.registers);
    settle(shadow);
    reap();
}

static void on_thread_end(PyObject *claim) {
    Shadow *shadow = PyCapsule_GetPointer(claim, NULL);
    shadow->claims = NULL;
    if (shadow->state == LEFT_BEHIND || shadow->forked || Py_IsFinalizing())
        return;
    kept_count--;
    shadow->kept = false;
    shadow->orphaned = shadow->state == BUSY;
    if (!shadow->orphaned)
        shadow_end(shadow);
}

Shadow *shadow_kept_by(PyThreadState *state) {
    Shadow *shadow = this_caller ? this_caller->recent : NULL;
    if (shadow && shadow->claims && shadow->claims == state->dict)
        return shadow;
    PyObject *claim = state->dict ? PyDict_GetItemWithError(state->dict, names.shadow) : NULL;
    shadow = claim ? PyCapsule_GetPointer(claim, NULL) : NULL;
    if (shadow && this_caller)
        this_caller->recent = shadow;
    return shadow;
}

static void warn_once(void) {
    static bool warned;
    if (!warned) {
        warned = true;
        call_policy(policy.warn, NULL, 0);
    }
}

/* Make a borrowed shadow the current thread's own, if the limit allows. */
void shadow_keep(Shadow *shadow) {
    if (kept_count >= policy.most_kept) {
        shadow->soiled = true;
        return warn_once();
    }
    PyObject *claims = PyThreadState_GetDict();
    PyObject *claim = claims ? PyCapsule_New(shadow, NULL, NULL) : NULL;
    if (claim && PyDict_SetDefault(claims, names.shadow, claim) == claim) {
        PyCapsule_SetDestructor(claim, on_thread_end);
        shadow->kept = true;
        shadow->claims = claims;
        kept_count++;
    } else {
        shadow->soiled = true;
        PyErr_Clear();
    }
    Py_XDECREF(claim);
}

/* Return a busy shadow, or NULL if none can be had. No error may be pending. */
Shadow *shadow_borrow(Loan loan, PyObject *task) {
    bool soils = loan == LOAN_THREAD && kept_count >= policy.most_kept;
    Shadow *shadow = pop(&idle[soils]);
    if (!shadow && soils)
        shadow = pop(&idle[false]);
    if (shadow)
        idle_count--;
    else if (shadow_count < policy.most_shadows)
        shadow = shadow_new();
    if (!shadow) {
        warn_once();
        return NULL;
    }
    shadow->state = BUSY;
    shadow->call.task = task;
    state_renumber(shadow->context.state);
    if (loan == LOAN_THREAD)
        shadow_keep(shadow);
    return shadow;
}

void shadow_release(Shadow *shadow, bool was_handed_off) {
    if (!shadow->kept && (shadow->orphaned || idle_count >= MOST_IDLE)) {
        shadow->orphaned = false;
        return shadow_end(shadow);
    }
    shadow->state = IDLE;
    if (!shadow->kept) {
        push(&idle[shadow->soiled], shadow);
        idle_count++;
    }
    if (was_handed_off && !shadow->forked)
        settle(shadow);
}

/* In the child of a fork: forget every shadow but this one, which may be NULL. */
void shadows_after_fork(Shadow *survivor) {
    for (Context *context = contexts; context; context = context->next) {
        if (context->shadow && context->shadow != survivor)
            context->shadow->state = LEFT_BEHIND;
    }
    idle[false] = idle[true] = exiting = unused = NULL;
    idle_count = calls_away = 0;
    shadow_count = kept_count = survivor != NULL;
    if (survivor)
        survivor->forked = survivor->kept = true;
}
