/* A shadow has a Python thread state of its own, because its carrier needs the other one after a
   hand-off. For the length of a call the two swap all that belongs to the virtual thread, so that a
   callback finds its caller's locals, context, hooks, event loop, frames and recursion depth. */
#include "cpython.h"

#define SWAP(first, second, field)                                                                 \
    do {                                                                                           \
        __auto_type held = (first)->field;                                                         \
        (first)->field = (second)->field;                                                          \
        (second)->field = held;                                                                    \
    } while (0)

enum { HEADROOM = 100 };

/* On a new shadow's own thread, without the GIL. */
PyThreadState *state_new(void) {
    PyThreadState *state = PyThreadState_New(interpreter);
#if PY_MINOR_VERSION >= 14
    if (state)
        _Py_InitializeRecursionLimits(state);
#endif
    return state;
}

/* asyncio caches the running loop by this number, so it must change with the state's tenant. */
void state_renumber(PyThreadState *state) {
#if PY_MINOR_VERSION < 13
    static uint64_t next = UINT64_C(1) << 62;
    state->id = next++;
#endif
    (void)state;
}

#if PY_MINOR_VERSION == 11
/* An armed preemption request takes the place of the trace function. It must stay
   with the carrier, and the function that it has displaced must go with the thread. */
static void swap_trace_function(PyObject *task, PyThreadState *caller, PyThreadState *shadow) {
    if (caller->c_tracefunc) {
        PyObject *error[3];
        PyErr_Fetch(&error[0], &error[1], &error[2]);
        PyObject *record = peek(peek(task, names.carrier), names.thread_state);
        PyObject *preemption_hook = peek(record, names.preemption_hook);
        bool armed = preemption_hook && PyLong_AsVoidPtr(preemption_hook) == caller->c_tracefunc;
        PyObject *incoming = armed ? PyLong_FromVoidPtr(shadow->c_tracefunc) : NULL;
        if (incoming) {
            shadow->c_tracefunc = PyLong_AsVoidPtr(peek(record, names.displaced));
            PyObject_SetAttr(record, names.displaced, incoming);
            Py_DECREF(incoming);
        }
        PyErr_Restore(error[0], error[1], error[2]);
        if (incoming)
            return;
    }
    SWAP(caller, shadow, c_tracefunc);
}

static void refresh_tracing(PyThreadState *state) {
    bool hooked = !state->tracing && (state->c_tracefunc || state->c_profilefunc);
    state->cframe->use_tracing = hooked ? 255 : 0;
}
#endif

static void swap_thread(Shadow *lent) {
    PyThreadState *caller = lent->call.caller->context.state, *shadow = lent->context.state;
    SWAP(caller, shadow, context);
    caller->context_ver++;
    shadow->context_ver++;
    SWAP(caller, shadow, dict);
    SWAP(caller, shadow, tracing);
    SWAP(caller, shadow, c_profilefunc);
    SWAP(caller, shadow, c_profileobj);
    SWAP(caller, shadow, c_traceobj);
    SWAP(caller, shadow, async_gen_firstiter);
    SWAP(caller, shadow, async_gen_finalizer);
    SWAP(caller, shadow, coroutine_origin_tracking_depth);
#if PY_MINOR_VERSION == 11
    swap_trace_function(lent->call.task, caller, shadow);
    refresh_tracing(caller);
    refresh_tracing(shadow);
    SWAP(caller, shadow, curexc_type);
    SWAP(caller, shadow, curexc_value);
    SWAP(caller, shadow, curexc_traceback);
#else
    SWAP(caller, shadow, c_tracefunc);
    SWAP(caller, shadow, current_exception);
#endif
#if PY_MINOR_VERSION >= 13
    SWAP(caller, shadow, threading_local_key);
    SWAP(caller, shadow, threading_local_sentinel);
    SWAP(PRIVATE(caller), PRIVATE(shadow), asyncio_running_loop);
#endif
#if PY_MINOR_VERSION >= 14
    SWAP(PRIVATE(caller), PRIVATE(shadow), asyncio_running_task);
#endif
#if PY_MINOR_VERSION >= 15
    void **callers = (void **)caller + lazy_imports_word;
    void **shadows = (void **)shadow + lazy_imports_word;
    void *resolving = *callers;
    *callers = *shadows;
    *shadows = resolving;
#endif
}

/* An incomplete frame may lie on the caller's C stack, which greenlet reuses once it parks. */
static _PyInterpreterFrame *calling_frame(PyThreadState *state) {
    _PyInterpreterFrame *frame = FRAME(state);
    while (frame && _PyFrame_IsIncomplete(frame))
        frame = frame->previous;
    return frame;
}

const void *calling_instruction(PyThreadState *state) {
    _PyInterpreterFrame *frame = calling_frame(state);
    return frame ? frame->instr_ptr : NULL;
}

void lend_thread(Shadow *lent) {
    PyThreadState *caller = lent->call.caller->context.state, *shadow = lent->context.state;
    swap_thread(lent);
    shadow->py_recursion_remaining = caller->py_recursion_remaining;
    _PyErr_StackItem *handled = caller->exc_info;
    while ((!handled->exc_value || handled->exc_value == Py_None) && handled->previous_item)
        handled = handled->previous_item;
    shadow->exc_state.exc_value = Py_XNewRef(handled->exc_value);
    lent->call.own_frame = FRAME(shadow);
    lent->call.frame = lent->call.released_frame = FRAME(shadow) = calling_frame(caller);
}

void return_thread(Shadow *lent) {
    PyThreadState *shadow = lent->context.state;
    swap_thread(lent);
    FRAME(shadow) = lent->call.own_frame;
    Py_CLEAR(shadow->exc_state.exc_value);
}

/* From 3.12 a greenlet that is switched out has the links between its frames rewritten to skip the
   C stack, and the true links put in their frame objects. The caller's frames lie beneath both the
   caller and the callbacks, so if a callback runs greenlets they are rewritten twice and the true
   links are lost. This returns pairs of a frame and its true link, up to a NULL. */
void **save_links(const Shadow *lent) {
    size_t count = 0;
    _PyInterpreterFrame *top = PY_MINOR_VERSION >= 12 ? lent->call.frame : NULL, *frame;
    for (frame = top; frame; frame = frame->previous)
        count++;
    for (frame = FRAME(lent->context.state); frame && frame != top;)
        frame = frame->previous;
    bool rewritten = frame != top; /* the callback is on a greenlet that does not lead here */
    void **links = PyMem_Calloc(2 * count + 1, sizeof *links), **next = links;
    for (frame = top; frame && links; frame = frame->previous) {
        *next++ = frame;
        *next++ = rewritten ? *(void **)frame->frame_obj->_f_frame_data : frame->previous;
    }
    return links;
}

void restore_links(void **links) {
    for (void **pair = links; pair && *pair; pair += 2)
        ((_PyInterpreterFrame *)pair[0])->previous = pair[1];
    PyMem_Free(links);
}

/* For the watcher: whether Python code is running above the call. */
bool is_in_callback(const Shadow *shadow) {
    volatile PyThreadState *state = shadow->context.state;
#if PY_MINOR_VERSION >= 13
    return state->current_frame != shadow->call.frame;
#else
    return state->cframe != &state->root_cframe;
#endif
}

void *innermost_frame(PyThreadState *state) {
    return FRAME(state);
}

static void add_room(PyThreadState *state, int calls) {
    state->py_recursion_remaining += calls;
#if PY_MINOR_VERSION == 12 || PY_MINOR_VERSION == 13
    state->c_recursion_remaining += calls;
#endif
}

/* Between these two CPython can be called, whatever the depth and whatever error is pending. A new
   error is kept only if none was. */
Aside step_aside(PyThreadState *state) {
    Aside aside = {state, {NULL}};
    if (PyErr_Occurred())
        PyErr_Fetch(&aside.error[0], &aside.error[1], &aside.error[2]);
    add_room(state, HEADROOM);
    return aside;
}

void step_back(const Aside *aside) {
    add_room(aside->state, -HEADROOM);
    if (aside->error[0])
        PyErr_Restore(aside->error[0], aside->error[1], aside->error[2]);
}

/* Call one of the policy's functions, inside an atomic section. It sets no exception. */
PyObject *ask_policy(PyObject *function, PyObject *const *arguments, size_t count) {
    PyThreadState *state = PyThreadState_Get();
    Aside aside = step_aside(state);
    int tracing = state->tracing;
    state->tracing = IN_SECTION - 1;
    PyThreadState_EnterTracing(state);
    PyObject *result = PyObject_Vectorcall(function, arguments, count, NULL);
    if (!result)
        PyErr_WriteUnraisable(function);
    state->tracing = tracing + 1;
    PyThreadState_LeaveTracing(state);
    step_back(&aside);
    return result;
}

bool call_policy(PyObject *function, PyObject *const *arguments, size_t count) {
    PyObject *result = ask_policy(function, arguments, count);
    Py_XDECREF(result);
    return result != NULL;
}

/* The rest is for the child of a fork, where CPython frees every listed state but the current. */

void state_unlist(PyThreadState *state) {
    if (state->prev)
        state->prev->next = state->next;
    else if (interpreter->threads.head == state)
        interpreter->threads.head = state->next;
    if (state->next)
        state->next->prev = state->prev;
    state->prev = state->next = NULL;
}

/* Call it as the context. The child's main thread is a caller and its shadow by turns, and the fork
   has made `PyGILState_Ensure` forget which state one of them has. */
void state_resume_as_main(PyThreadState *state) {
#if PY_MINOR_VERSION < 15
    PyThread_tss_set(&_PyRuntime.autoTSSkey, state);
#endif
    _PyRuntime.main_thread = state->thread_id;
#if PY_MINOR_VERSION >= 13
    _PyRuntime.main_tstate = state; /* CPython tells only this state of a signal or pending call */
    _Py_set_eval_breaker_bit(state, _PY_SIGNALS_PENDING_BIT | _PY_CALLS_TO_DO_BIT);
#endif
}

void state_become_main(PyThreadState *state) {
    state->next = interpreter->threads.head;
    state->next->prev = interpreter->threads.head = state;
}
