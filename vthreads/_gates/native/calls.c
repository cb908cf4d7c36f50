/* A call through a gate: choosing its shadow, and the two sides of the switch to that. */
#include "gates.h"

enum { FEW_ARGUMENTS = 32 };

THREAD_LOCAL bool is_platform_thread;

/* The virtual thread that the calling OS thread runs now, if any. It sets `this_caller`. */
static PyObject *virtual_task(void) {
    if (this_caller && this_caller->carrier)
        return peek(this_caller->carrier, names.task);
    PyObject *ident = PyLong_FromSize_t(pthread_self());
    PyObject *host = ident ? PyDict_GetItem(policy.hosts, ident) : NULL;
    Py_XDECREF(ident);
    PyObject *task = peek(host, names.task), *carrier = peek(task, names.carrier);
    is_platform_thread |= ident && !this_caller && (!carrier || carrier == Py_None);
    if (is_platform_thread || (!this_caller && !caller_new()))
        return NULL;
    this_caller->carrier = host == carrier ? carrier : NULL;
    return task;
}

/* A callback cannot switch to a greenlet that was made outside its call. Ours are children of the
   main greenlet, so one with a grandparent is the program's own, whose callbacks may do that. */
static bool is_in_users_greenlet(void) {
    PyObject *current = PyObject_CallNoArgs(policy.current_greenlet);
    PyObject *parent = peek(current, names.parent);
    Py_XDECREF(current);
    return parent && parent != Py_None && peek(parent, names.parent) != Py_None;
}

/* Every case but the usual one, in which a thread on a carrier has the shadow that it needs. */
static Shadow *choose_shadow(PyThreadState *state, Shadow *kept, Loan loan) {
    Aside aside = step_aside(state);
    PyObject *task = virtual_task();
    Shadow *shadow = NULL;
    if (this_caller && (task || kept) && !(loan == LOAN_CALL && is_in_users_greenlet()))
        shadow = kept ? kept : shadow_borrow(loan, task);
    step_back(&aside);
    return shadow;
}

/* The first field of a Cython generator or coroutine is its body. That of an object which drives
   one for `await` or `async for` is the generator. */
static Loan loan_of_generator(PyObject *object) {
    PyObject *first = *(void **)(object + 1);
    Loan loan = loan_at(first);
    if (loan || !first)
        return loan;
    void *second;
    memcpy(&second, (char *)first + sizeof *first, sizeof second);
    return loan_at(second);
}

static bool can_fail(const Site *site) {
    return site->signature != DESTRUCTOR && site->signature != RELEASE_BUFFER;
}

/* What the function behind the gate would return with an exception. */
static void *failure_of(const Site *site) {
    Signature signature = site->signature;
    bool is_status = signature == STATUS || signature == ANCHORED_STATUS || signature == SEND;
    return is_status ? (void *)-1 : NULL;
}

/* Set the exception, if the thread has an interrupt due that this call must raise. */
static bool is_interrupted(const Call *call) {
    PyObject *scopes = PyErr_Occurred() ? NULL : peek(call->task, names.scopes);
    if (!scopes || (!Py_SIZE(scopes) && peek(call->task, names.interruption) == Py_None))
        return false;
    PyObject *first = call->arguments[0] ? call->arguments[0] : Py_None;
    PyObject *error = ask_policy(policy.interrupt_due, (PyObject *[]){call->task, first}, 2);
    bool is_due = error && error != Py_None;
    if (is_due)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return is_due;
}

void *call_through(PyThreadState *state, const Site *site, void **arguments) {
    Loan loan = site->loan == LOAN_BY_BODY ? loan_of_generator(arguments[0]) : site->loan;
    bool may_borrow = site->signature != DESTRUCTOR && state->tracing < IN_SECTION;
    Shadow *shadow = this_shadow;
    if (shadow) {
        if (loan == LOAN_THREAD && may_borrow && !shadow->kept && !PyErr_Occurred())
            shadow_keep(shadow);
        return invoke(site, arguments);
    }
    shadow = is_platform_thread && !this_caller ? NULL : shadow_kept_by(state);
    bool has_none = shadow ? shadow->state != IDLE : is_platform_thread || !may_borrow;
    if (has_none || loan == LOAN_NONE || Py_IsFinalizing())
        return invoke(site, arguments);
    bool is_usual = shadow && loan == LOAN_THREAD && this_caller && this_caller->carrier;
    if (!is_usual && !(shadow = choose_shadow(state, shadow, loan)))
        return invoke(site, arguments);

    Call *call = &shadow->call;
    call->site = site;
    for (int index = 0; index < ARGUMENTS; index++)
        call->arguments[index] = ((void *volatile *)arguments)[index]; /* wider loads would stall */
    call->caller = this_caller;
    /* glibc puts the thread pointer at the top of a thread's stack. */
    bool anchored = site->signature >= ANCHORED && site->signature <= RELEASE_BUFFER &&
                    arguments[1] > (void *)arguments &&
                    arguments[1] < this_caller->context.registers.thread_pointer;
    call->may_hand_off = this_caller->carrier && !anchored && !shadow->forked;
    call->instruction = calling_instruction(state);
    if (call->may_hand_off && is_expected_to_leave(call) && may_borrow && can_fail(site) &&
        is_interrupted(call)) {
        if (site->signature == SEND)
            *(PyObject **)arguments[2] = NULL;
        shadow_release(shadow, false);
        return failure_of(site);
    }
    this_caller->context.state = state;
    return call_as_shadow(shadow, site->signature == SEND ? arguments[2] : NULL);
}

/* The caller's side of the call that is described in `shadow`. */
void *call_as_shadow(Shadow *shadow, PyObject **sent) {
    Call *call = &shadow->call;
    Caller *caller = call->caller;
    bool in_section = caller->context.state->tracing >= IN_SECTION;
    shadow->state = BUSY;
    call->released_at = call->released_for = call->keeps = call->has_host = call->finished = 0;
    lend_thread(shadow);
    shadow->context.clock_offset = caller->context.clock_offset;

    pass_gil(&caller->context, &shadow->context);
    switch_context(&caller->context.registers, &shadow->context.registers);
    atomic_store_explicit(&caller->running, NULL, memory_order_release);

    bool handed_off = stage_of(shadow) != RETURNED;
    if (handed_off)
        await_handed_off(shadow, in_section);
    if (call->forked || call->has_host) {
        Aside aside = step_aside(caller->context.state);
        if (call->forked)
            adopt_child(shadow);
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

/* The shadow's side. Each switch to it is for one call, until it is switched to in order to end. */
void serve_calls(Shadow *shadow) {
    Call *call = &shadow->call;
    while (shadow->state == BUSY) {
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
        if (call->may_hand_off) {
            call->caller->running = shadow;
            rouse_watcher();
        }
        call->result = invoke(call->site, call->arguments);
        if (many)
            PyMem_Free(many);
        if (call->released_for)
            note_duration(call);

        Context *caller = &call->caller->context;
        if (atomic_compare_exchange_strong(&shadow->ticket, &ticket, base + RETURNED) ||
            call->forked) {
            pass_gil(&shadow->context, caller);
            switch_context(&shadow->context.registers, &caller->registers);
        } else {
            finish_handed_off(shadow);
        }
    }
}
