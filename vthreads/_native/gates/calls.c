/* A call through a gate: choosing its shadow, and the two sides of the switch to that. */
#include "gates.h"

enum { FEW_ARGUMENTS = 32 };

__thread bool is_platform_thread;

/* The host of the calling OS thread, if that runs a virtual thread now. */
static PyObject *virtual_host(void) {
    PyObject *ident =
        this_caller ? Py_NewRef(this_caller->context.ident) : PyLong_FromSize_t(pthread_self());
    PyObject *host = ident ? PyDict_GetItem(policy.hosts, ident) : NULL;
    Py_XDECREF(ident);
    if (host && Py_IS_TYPE(host, (PyTypeObject *)policy.carrier_type))
        return host;
    PyObject *carrier = peek(peek(host, names.task), names.carrier);
    return carrier && carrier != Py_None ? host : NULL;
}

/* A callback cannot switch to a greenlet that was made outside its call. Ours are children of the
   main greenlet, so one with a grandparent is the program's own, whose callbacks may do that. */
static bool is_in_users_greenlet(void) {
    PyObject *current = PyObject_CallNoArgs(policy.current_greenlet);
    PyObject *parent = peek(current, names.parent);
    Py_XDECREF(current);
    return parent && parent != Py_None && peek(parent, names.parent) != Py_None;
}

void *call_through(const Site *site, void **arguments) {
    PyThreadState *state = PyThreadState_GetUnchecked();
    Loan loan = site->loan;
    if (loan == LOAN_BY_BODY) /* the body is the first field of Cython's generators */
        loan = loan_at(*(void **)((PyObject *)arguments[0] + 1));
    bool may_borrow = site->signature != DESTRUCTOR && state->tracing < IN_SECTION;
    Shadow *shadow = this_shadow;
    if (shadow) {
        if (loan == LOAN_THREAD && may_borrow && !shadow->kept && !PyErr_Occurred())
            shadow_keep(shadow);
        return invoke(site, arguments);
    }
    shadow = shadow_kept_by(state);
    if (loan == LOAN_NONE || (shadow ? shadow->state != IDLE : is_platform_thread || !may_borrow))
        return invoke(site, arguments);

    Aside aside = step_aside(state);
    PyObject *host = virtual_host();
    is_platform_thread |= !host && !this_caller;
    if ((!host && !shadow) || Py_IsFinalizing() || (loan == LOAN_CALL && is_in_users_greenlet()) ||
        (!this_caller && !caller_new()))
        shadow = NULL;
    else if (!shadow)
        shadow = shadow_borrow(loan);
    if (shadow) {
        Call *call = &shadow->call;
        call->site = site;
        memcpy(call->arguments, arguments, sizeof call->arguments);
        call->caller = this_caller;
        call->host = host;
        call->task = peek(host, names.task);
        call->may_hand_off = host && Py_IS_TYPE(host, (PyTypeObject *)policy.carrier_type) &&
                             site->signature != ANCHORED && !shadow->forked;
    }
    step_back(&aside);
    if (!shadow)
        return invoke(site, arguments);
    return call_as_shadow(shadow, site->signature == SEND ? arguments[2] : NULL);
}

/* The caller's side of the call that is described in `shadow`. */
void *call_as_shadow(Shadow *shadow, PyObject **sent) {
    Call *call = &shadow->call;
    Caller *caller = call->caller;
    caller->context.state = PyThreadState_GetUnchecked();
    bool in_section = caller->context.state->tracing >= IN_SECTION;
    shadow->state = BUSY;
    call->released_at = call->released_for = call->has_host = 0;
    call->estimate = estimate_for(call->site, lend_thread(shadow));
    shadow->context.clock_offset = caller->context.clock_offset;

    pass_gil(&caller->context, &shadow->context);
    switch_context(&caller->context.registers, &shadow->context.registers);
    atomic_store_explicit(&caller->running, NULL, memory_order_release);

    bool handed_off = stage_of(shadow) != RETURNED;
    if (handed_off)
        await_handed_off(shadow, in_section);
    if (call->forked)
        adopt_child(shadow);
    if (call->has_host) {
        Aside aside = step_aside(caller->context.state);
        PyDict_DelItem(policy.hosts, shadow->context.ident);
        step_back(&aside);
    }
    if (sent)
        *sent = call->sent;
    void *result = call->result;
    return_thread(shadow);
    shadow_release(shadow, handed_off);
    return result;
}

/* Once the caller parks, greenlet reuses its C stack. So an array of arguments is copied from it
   first. Return what the copy was allocated in, if it did not fit in `few`. */
static PyObject **copy_arguments(Call *call, PyObject **few) {
    Signature signature = call->site->signature;
    void **array = &call->arguments[signature == VECTOR_METHOD ? 2 : 1];
    size_t count = PyVectorcall_NARGS((size_t)array[1]);
    if (signature != VECTOR && array[2])
        count += PyTuple_GET_SIZE(array[2]);
    PyObject **many = count < FEW_ARGUMENTS ? NULL : PyMem_New(PyObject *, count + 1);
    if (count >= FEW_ARGUMENTS && !many)
        call->may_hand_off = false;
    else if (array[0]) /* the callee may use the place before the first */
        array[0] = memcpy((many ? many : few) + 1, array[0], count * sizeof *few);
    return many;
}

/* The shadow's side. It returns when the shadow is next switched to. */
void call_serve(Shadow *shadow) {
    Call *call = &shadow->call;
    Signature signature = call->site->signature;
    PyObject *few[FEW_ARGUMENTS], **many = NULL;
    if (shadow->forked)
        state_rebind(shadow->context.state);
    if (signature >= VECTOR && signature <= VECTOR_METHOD)
        many = copy_arguments(call, few);
    if (signature == SEND)
        call->arguments[2] = &call->sent;

    uint64_t base = (shadow->ticket & ~(uint64_t)STAGE_MASK) + NEXT_CALL;
    uint64_t ticket = base + (call->may_hand_off ? INLINE : PINNED);
    atomic_store_explicit(&shadow->ticket, ticket, memory_order_release);
    if (call->may_hand_off)
        watch(call->caller, shadow);
    call->result = invoke(call->site, call->arguments);
    if (many)
        PyMem_Free(many);
    if (call->released_for)
        note_duration(call);

    Context *caller = &call->caller->context;
    if (!atomic_compare_exchange_strong(&shadow->ticket, &ticket, base + RETURNED) && !call->forked)
        return finish_handed_off(shadow);
    pass_gil(&shadow->context, caller);
    switch_context(&shadow->context.registers, &caller->registers);
}
