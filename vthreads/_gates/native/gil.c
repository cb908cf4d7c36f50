/* Passing the GIL from one thread state to another without releasing it.

   A release would let other threads in between two steps of a dict or list operation, and would
   cost a whole switch interval beside a thread that computes. */
#include "cpython.h"

#include <link.h>

#if PY_MINOR_VERSION == 11

const char *gil_probe(void) {
    return NULL;
}

void gil_bind(Context *Py_UNUSED(context)) {
}

void set_attached(Context *context, bool attached) {
    PyThreadState *state = attached ? context->state : NULL;
    _Py_atomic_store_relaxed(&_PyRuntime.gilstate.tstate_current, (uintptr_t)state);
}

void pass_gil(Context *Py_UNUSED(from), Context *to) {
    set_attached(to, true);
}

bool has_released_gil(const Shadow *shadow) {
    return PyThreadState_GetUnchecked() != shadow->context.state;
}

#else

/* CPython keeps the current state, and from 3.15 the current interpreter, in thread-locals that it
   does not export. They are the words of its block that releasing the GIL clears. */
typedef struct {
    unsigned long module, offset;
} TlsIndex;
extern void *__tls_get_addr(TlsIndex *index);
static TlsIndex tls_indexes[TLS_WORDS];

static PyThreadState *_Atomic *last_holder(void) {
    return (void *)&GIL->last_holder;
}

static int find_block(struct dl_phdr_info *library, size_t Py_UNUSED(size), void *found) {
    bool is_interpreter = false;
    TlsIndex end = {library->dlpi_tls_modid, 0};
    for (int index = 0; index < library->dlpi_phnum; index++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[index];
        uintptr_t code = (uintptr_t)PyType_Type.tp_call - library->dlpi_addr - segment->p_vaddr;
        is_interpreter |= segment->p_type == PT_LOAD && code < segment->p_memsz;
        if (segment->p_type == PT_TLS)
            end.offset = segment->p_memsz;
    }
    if (is_interpreter)
        *(TlsIndex *)found = end;
    return is_interpreter;
}

const char *gil_probe(void) {
    TlsIndex end = {0, 0};
    dl_iterate_phdr(find_block, &end);
    PyThreadState *state = PyThreadState_Get();
    for (TlsIndex at = {end.module, 0}; at.offset + sizeof state <= end.offset;
         at.offset += sizeof state) {
        void *volatile *word = __tls_get_addr(&at);
        void *value = *word;
        if (value == state || value == interpreter) {
            PyEval_SaveThread();
            if (!*word)
                tls_indexes[value != state] = at;
            PyEval_RestoreThread(state);
        }
    }
    if (!tls_indexes[0].module || *last_holder() != state)
        return "this interpreter does not keep its thread state where its headers say";
    return NULL;
}

/* Call it as the context. */
void gil_bind(Context *context) {
    for (int index = 0; index < TLS_WORDS; index++)
        context->tls[index] =
            tls_indexes[index].module ? __tls_get_addr(&tls_indexes[index]) : NULL;
}

void set_attached(Context *context, bool attached) {
    PyThreadState *state = context->state;
    *context->tls[0] = attached ? state : NULL;
    if (context->tls[1])
        *context->tls[1] = attached ? interpreter : NULL;
    state->_status.active = attached;
#if PY_MINOR_VERSION == 13
    state->_status.holds_gil = attached;
#elif PY_MINOR_VERSION > 13
    state->holds_gil = attached;
#endif
#if PY_MINOR_VERSION >= 13
    state->state = attached ? _Py_THREAD_ATTACHED : _Py_THREAD_DETACHED;
#endif
}

void pass_gil(Context *from, Context *to) {
    set_attached(from, false);
    set_attached(to, true);
    atomic_store_explicit(last_holder(), to->state, memory_order_relaxed);
#if PY_MINOR_VERSION >= 13
    /* Requests to the GIL's holder follow it, and so does the version of the instrumentation. A
       stale request to drop the GIL must not stay: its taker would wait for a rival that is gone.
       One that arrives just now is lost, and its sender repeats it. */
    const uintptr_t own = _PY_SIGNALS_PENDING_BIT | _PY_ASYNC_EXCEPTION_BIT;
    uintptr_t passed = _Py_atomic_load_uintptr_relaxed(&from->state->eval_breaker) & ~own;
    uintptr_t old = _Py_atomic_load_uintptr_relaxed(&to->state->eval_breaker);
    while ((old & ~own) != passed && !_Py_atomic_compare_exchange_uintptr(
                                         &to->state->eval_breaker, &old, (old & own) | passed)) {
    }
#endif
}

/* For the watcher. A stale answer is harmless, since it was true at some time during the call. */
bool has_released_gil(const Shadow *shadow) {
    return !((volatile PyThreadState *)shadow->context.state)->_status.active;
}

#endif
