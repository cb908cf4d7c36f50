/* A call through a gate: choosing its shadow, and the two sides of the switch to that.

   No Python code runs on the usual way to a call, since that would be a place for the GIL to move.
 */
#include "gates.h"

enum { TURNS_EXPECTED = 3, FEW_ARGUMENTS = 32, MICROSECONDS_BETWEEN_LOOKS = 20 };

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

bool become_caller(void) {
    return virtual_task() != NULL;
}

/* Become the guest of a bound shadow. As a compensated call begins, its carrier may still be. */
void visit_bound(Shadow *shadow) {
    while (shadow->guest && shadow->guest != this_caller) {
        Py_BEGIN_ALLOW_THREADS;
        usleep(MICROSECONDS_BETWEEN_LOOKS);
        Py_END_ALLOW_THREADS;
    }
    travel(this_caller, shadow);
}

/* Return the shadow for a call, with the caller as its guest. NULL means that the call is made in
   place, unless this has raised. No error may be pending. */
static Shadow *find_shadow(Shadow *bound, Loan loan) {
    PyObject *task = virtual_task();
    if (!task)
        return NULL;
    bool is_in_older_greenlet;
    PyObject *greenlet = threads_greenlet(&is_in_older_greenlet);
    if (is_in_older_greenlet && loan == LOAN_CALL)
        return NULL; /* so that a callback can switch out of that */
    if (bound) {
        bound->threads_greenlet = greenlet ? greenlet : bound->threads_greenlet;
        visit_bound(bound);
        return bound;
    }
    if (loan == LOAN_SETTINGS && !(policy.most_in_use && has_own_settings(task))) {
        go_home();
        return NULL;
    }
    Shadow *shadow = shadow_borrow(task);
    if (!shadow)
        return NULL;
    shadow->threads_greenlet = greenlet;
    if (loan == LOAN_CALL || shadow_keep(shadow))
        return shadow;
    shadow_release(shadow);
    return NULL;
}

/* The spare shadow that this very greenlet has just used, if the carrier is still its guest.
   Borrowing it again so saves a sixth of a short call. Each switch of greenlets changes the version
   of the thread state's context. */
static Shadow *borrow_again(PyThreadState *state) {
    Caller *caller = this_caller;
    Shadow *shadow = caller && caller->carrier ? caller->visiting : NULL;
    if (!shadow || shadow->binding || shadow->state != IDLE || !shadow->threads_greenlet ||
        shadow->call.caller != caller || shadow->context_version != state->context_ver ||
        in_use_count >= policy.most_in_use)
        return NULL;
    in_use_count++;
    shadow->call.task = *(PyObject **)((char *)caller->carrier + policy.task_offset);
    state_renumber(shadow->context.state);
    return shadow;
}

/* As `find_shadow`, whatever the depth of the recursion. Only a thread that is not bound can be
 * refused. */
static Shadow *choose_shadow(PyThreadState *state, Shadow *bound, Loan loan) {
    Aside aside = step_aside(state);
    Shadow *shadow = find_shadow(bound, loan);
    step_back(&aside);
    return shadow;
}

/* visit(loan): go to the kernel thread that a call with this loan would run on, and make no call.
   Return the thread's `Binding`, if it has one. */
PyObject *visit(PyObject *Py_UNUSED(module), PyObject *loan) {
    PyThreadState *state = PyThreadState_Get();
    bool may_bind = state->tracing < IN_SECTION;
    if (state->interp != interpreter || Py_IsFinalizing())
        Py_RETURN_NONE;
    Shadow *shadow = this_shadow ? this_shadow : shadow_bound_to(state);
    if (this_shadow) {
        if (may_bind)
            shadow_keep(shadow);
    } else if (shadow ? shadow->state == IDLE : may_bind) {
        if ((shadow = choose_shadow(state, shadow, PyLong_AsLong(loan))))
            shadow_release(shadow);
    }
    if (PyErr_Occurred())
        return NULL;
    if (shadow && shadow->binding)
        return Py_NewRef(shadow->binding);
    go_home();
    Py_RETURN_NONE;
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

/* Return as the function behind the gate would with an exception. */
static void *fail(const Site *site, void **arguments) {
    Signature signature = site->signature;
    if (signature == SEND)
        *(PyObject **)arguments[2] = NULL;
    bool is_status = signature == STATUS || signature == ANCHORED_STATUS || signature == SEND;
    return is_status ? (void *)-1 : NULL;
}

/* Set the exception, if the thread has an interrupt due that this call must raise. */
static bool is_interrupted(const Call *call) {
    PyObject *scopes = peek(call->task, names.scopes);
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

/* The call would use memory on the caller's stack, which greenlet reuses once the caller parks. */
static bool is_anchored(const Site *site, void **arguments) {
    /* glibc puts the thread pointer at the top of a thread's stack. */
    return site->signature >= ANCHORED && site->signature <= RELEASE_BUFFER &&
           arguments[1] > (void *)arguments &&
           arguments[1] < this_caller->context.registers.thread_pointer;
}

/* Call the function behind the gate, as whichever thread this is. */
static void *run(const Site *site, void **arguments) {
    if (site->loan == LOAN_CALL)
        return invoke(site, arguments);
    void *result = invoke(site, arguments);
    note_keys();
    return result;
}

void *call_through(PyThreadState *state, const Site *site, void **arguments) {
    Loan loan = site->loan == LOAN_BY_BODY      ? loan_of_generator(arguments[0])
                : site->loan == LOAN_BY_ADDRESS ? loan_of_foreign(arguments[0])
                                                : site->loan;
    /* A call that must not raise never takes a new shadow, since there may be none to be had. */
    bool may_raise = can_fail(site) && state->tracing < IN_SECTION && !has_error(state);
    Shadow *shadow = this_shadow;
    if (shadow) {
        bool is_refused = loan > LOAN_CALL && may_raise && !shadow_keep(shadow);
        shadow->is_resident |= loan == LOAN_RESIDENT && shadow->binding;
        return is_refused ? fail(site, arguments) : run(site, arguments);
    }
    shadow = is_platform_thread && !this_caller ? NULL : shadow_bound_to(state);
    bool has_none = shadow ? shadow->state != IDLE : is_platform_thread || !may_raise;
    if (has_none || loan == LOAN_NONE || Py_IsFinalizing())
        return run(site, arguments);
    bool is_there = shadow && this_caller && this_caller->visiting == shadow;
    if (!shadow && loan == LOAN_CALL)
        is_there = (shadow = borrow_again(state));
    if (!is_there && !(shadow = choose_shadow(state, shadow, loan)))
        return may_raise && PyErr_Occurred() ? fail(site, arguments) : run(site, arguments);

    shadow->is_resident |= loan == LOAN_RESIDENT && shadow->binding;
    Call *call = &shadow->call;
    call->site = site;
    for (int index = 0; index < ARGUMENTS; index++)
        call->arguments[index] = ((void *volatile *)arguments)[index]; /* wider loads would stall */
    call->caller = this_caller;
    call->may_hand_off = this_caller->carrier && !is_anchored(site, arguments);
    call->instruction = calling_instruction(state);
    shadow->state = BUSY;
    if (may_raise && call->may_hand_off && is_expected_to_leave(call) && is_interrupted(call)) {
        shadow_release(shadow);
        return fail(site, arguments);
    }
    this_caller->context.state = state;
    void *result = call_as_shadow(shadow, site->signature == SEND ? arguments[2] : NULL);
    shadow->context_version = state->context_ver;
    shadow_release(shadow);
    return result;
}

/* The caller's side of the call that is described in `shadow`, whose guest it is. */
void *call_as_shadow(Shadow *shadow, PyObject **sent) {
    Call *call = &shadow->call;
    Caller *caller = call->caller;
    bool in_section = caller->context.state->tracing >= IN_SECTION;
    shadow->turns_expected = TURNS_EXPECTED;
    call->released_at = call->released_for = call->clock_at_hand_off = 0;
    call->has_host = call->takes_turns = call->finished = false;
    lend_thread(shadow);

    pass_gil(&caller->context, &shadow->context);
    switch_context(&caller->context.registers, &shadow->context.registers);
    atomic_store_explicit(&caller->running, NULL, memory_order_release);

    if (stage_of(shadow) == HANDED_OFF)
        await_handed_off(shadow, in_section);
    if (shadow->forked)
        state_resume_as_main(caller->context.state);
    return_thread(shadow);
    if (call->forked || call->has_host) {
        Aside aside = step_aside(caller->context.state);
        if (call->forked)
            adopt_child(shadow);
        if (PyDict_DelItem(policy.hosts, shadow->context.ident))
            PyErr_Clear();
        step_back(&aside);
    }
    if (sent)
        *sent = call->sent;
    return call->result;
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

/* The shadow's side. Return whether the caller is still its guest, and has the GIL back. */
bool serve_call(Shadow *shadow) {
    Call *call = &shadow->call;
    Signature signature = call->site->signature;
    PyObject *few[FEW_ARGUMENTS], **many = NULL;
    if (shadow->forked)
        state_resume_as_main(shadow->context.state);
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
    call->result = run(call->site, call->arguments);
    if (many)
        PyMem_Free(many);
    if (call->released_for)
        note_duration(call);

    if (atomic_compare_exchange_strong(&shadow->ticket, &ticket, base + RETURNED) || call->forked) {
        pass_gil(&shadow->context, &call->caller->context);
        return true;
    }
    finish_handed_off(shadow);
    return false;
}
