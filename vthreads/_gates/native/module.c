/* The module, and its self-test. `vthreads/_core/blocking_calls/shadows.py` and the modules of
   `vthreads/_gates` are its only users. */
#include "gates.h"

#include <structmember.h>

Policy policy;
Names names;
PyInterpreterState *interpreter;

/* An attribute that its owner keeps alive, or NULL. No error may be pending. */
PyObject *peek(PyObject *owner, PyObject *name) {
    PyObject *value = owner ? PyObject_GetAttr(owner, name) : NULL;
    if (!value)
        PyErr_Clear();
    Py_XDECREF(value);
    return value;
}

/* Run as a shadow by the self-test: return it, if C and CPython both take us for it. */
static void *identify(void *record) {
    Shadow *shadow = record;
    PyThreadState *state = shadow->context.state;
    bool right = pthread_self() == shadow->thread && PyThreadState_Get() == state &&
                 PyGILState_GetThisThreadState() == state && !has_released_gil(shadow);
    Py_BEGIN_ALLOW_THREADS;
    right = right && has_released_gil(shadow);
    Py_END_ALLOW_THREADS;
    return right && this_shadow == shadow ? shadow : NULL;
}

/* Travel to a new shadow, make a call as that, and come home. No thread is left afterwards. */
static const char *try_a_call(void) {
    static char waiting_stack[64 << 10];
    Shadow *shadow = shadow_new();
    if (!shadow)
        return "their self-test could not start a thread";
    Caller caller = {.waiting_stack = waiting_stack + sizeof waiting_stack};
    context_adopt(&caller.context);
    caller.kernel_id = caller.context.tid;
    PyThreadState *state = caller.context.state = PyThreadState_Get();
    Site site = {.entry = (Entry)(void *)identify};
    shadow->call = (Call){.site = &site, .arguments = {shadow}, .caller = &caller};
    travel(&caller, shadow);
    bool is_right = call_as_shadow(shadow, NULL) == shadow;
    pthread_t thread = shadow->thread;
    shadow_end(shadow);
    is_right = is_right && PyThreadState_Get() == state && !this_shadow;
    Py_BEGIN_ALLOW_THREADS;
    pthread_join(thread, NULL);
    Py_END_ALLOW_THREADS;
    return is_right ? NULL : "their self-test failed to switch threads";
}

static const char *test_self(void) {
    const char *fault = layout_probe();
    if (fault || (fault = processor_probe()) || (fault = gil_probe()) || (fault = try_a_call()))
        return fault;
    if (!guard_signals() || !guard_forks())
        return "this glibc does not keep its threads as their self-test expects";
    if (!follow_greenlets())
        return "this greenlet does not have the functions that their self-test expects";
    probe_keys();
    find_changing_functions();
    keep_hashes();
    return NULL;
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args) {
    PyMemberDescrObject *task_slot;
    if (!PyArg_ParseTuple(args, "O!O!OOOOOOO", &PyDict_Type, &policy.hosts, &PyMemberDescr_Type,
                          &task_slot, &policy.interrupt_due, &policy.park, &policy.take_turn,
                          &policy.finish, &policy.inherit, &policy.await_end, &policy.adopt_child))
        return NULL;
    Py_INCREF(args);
    policy.task_offset = task_slot->d_member->offset;
    interpreter = PyInterpreterState_Get();
    if (PyType_Ready(&BindingType) || !(shadows_by_ident = PyDict_New()))
        return NULL;
    const char *words[] = {"task",           "carrier",      "ready",           "queues",
                           "unstarted",      "thread_state", "preemption_hook", "displaced",
                           "interruption",   "scopes",       "shadow",          "kernel_settings",
                           "vthreads.shadow"};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(words); index++) {
        if (!(((PyObject **)&names)[index] = PyUnicode_InternFromString(words[index])))
            return NULL;
    }
    return Py_BuildValue("z", test_self());
}

static PyObject *set_limits(PyObject *Py_UNUSED(module), PyObject *args) {
    double slice;
    if (!PyArg_ParseTuple(args, "nnnd", &policy.most_in_use, &policy.most_shadows, &policy.cores,
                          &slice))
        return NULL;
    policy.time_slice = (int64_t)(slice * 1e9);
    Py_RETURN_NONE;
}

static PyObject *counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return Py_BuildValue("innl", site_count, shadow_count, bound_count, (long)hand_offs);
}

static PyObject *gate(PyObject *Py_UNUSED(module), PyObject *objects) {
    for (Py_ssize_t index = 0; index < PyList_Size(objects); index++)
        gate_object(PyList_GET_ITEM(objects, index));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_gate_calls(PyObject *Py_UNUSED(module), PyObject *type) {
    gate_calls((PyTypeObject *)type, LOAN_BY_ADDRESS);
    Py_RETURN_NONE;
}

/* gate_function(built_in, loan) */
static PyObject *gate_function(PyObject *Py_UNUSED(module), PyObject *args) {
    PyCFunctionObject *function;
    Loan loan;
    if (!PyArg_ParseTuple(args, "O!I", &PyCFunction_Type, &function, &loan))
        return NULL;
    gate_method(function->m_ml, loan);
    Py_RETURN_NONE;
}

/* call(function, args, loan=LOAN_THREAD): call any function as though it were behind a gate. */
static PyObject *call(PyObject *Py_UNUSED(module), PyObject *args) {
    static const Site sites[] = {{(Entry)(void *)PyObject_Call, PLAIN, LOAN_THREAD, 0},
                                 {(Entry)(void *)PyObject_Call, PLAIN, LOAN_CALL, 0}};
    void *arguments[ARGUMENTS] = {NULL};
    Loan loan = LOAN_THREAD;
    if (!PyArg_ParseTuple(args, "OO!|I", &arguments[0], &PyTuple_Type, &arguments[1], &loan))
        return NULL;
    return call_through(PyThreadState_Get(), &sites[loan == LOAN_CALL], arguments);
}

static PyObject *py_go_home(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    go_home();
    Py_RETURN_NONE;
}

/* The task that is calling this shadow, False if it is idle, and None for any other OS thread. A
   shadow that asks about itself is about to make its host. */
static PyObject *task_of(PyObject *Py_UNUSED(module), PyObject *ident) {
    Shadow *shadow = shadow_named(ident);
    if (!shadow || shadow->state != BUSY || !shadow->call.task)
        return Py_NewRef(shadow ? Py_False : Py_None);
    shadow->call.has_host |= shadow == this_shadow;
    return Py_NewRef(shadow->call.task);
}

static bool is_handed_off(const Shadow *shadow) {
    return shadow && !shadow->forked && stage_of(shadow) == HANDED_OFF;
}

static PyObject *py_is_handed_off(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(is_handed_off(this_shadow));
}

static PyObject *hand_off(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    if (this_shadow && !this_shadow->forked)
        send_home(this_shadow, this_shadow->ticket);
    return PyBool_FromLong(is_handed_off(this_shadow));
}

/* As the caller: have the shadow's callbacks ask for the carrier. Return whether one is running. */
static PyObject *demand_turns(PyObject *Py_UNUSED(module), PyObject *ident) {
    Shadow *shadow = shadow_named(ident);
    shadow->call.takes_turns = true;
    void *frame = innermost_frame(shadow->context.state);
    return PyBool_FromLong(frame != shadow->call.frame && frame != shadow->call.released_frame);
}

static Caller *caller_named(PyObject *ident) {
    Caller *caller = callers;
    pthread_t pthread = (pthread_t)PyLong_AsVoidPtr(ident);
    while (caller && (caller->context.tid <= 0 || caller->context.pthread != pthread))
        caller = caller->next;
    return caller;
}

/* The id of the kernel thread that a shadow or caller is on, and how many journeys it has made. */
static PyObject *whereabouts(PyObject *Py_UNUSED(module), PyObject *ident) {
    Shadow *shadow = shadow_named(ident);
    if (shadow)
        return Py_BuildValue("ii", (int)shadow->context.tid, 0);
    Caller *caller = caller_named(ident);
    return caller ? Py_BuildValue("il", caller->kernel_id, caller->journeys) : Py_NewRef(Py_None);
}

/* The nanoseconds that a shadow or caller has run for, since some time in the past. */
static PyObject *processor_time(PyObject *Py_UNUSED(module), PyObject *ident) {
    Shadow *shadow = shadow_named(ident);
    if (shadow)
        return PyLong_FromLongLong(processor_time_of(shadow->context.tid));
    Caller *caller = caller_named(ident);
    if (!caller)
        Py_RETURN_NONE;
    caller->is_timed = true;
    return PyLong_FromLongLong(processor_time_of(caller->kernel_id) + caller->clock_offset);
}

static PyMethodDef methods[] = {{"start", start, METH_VARARGS, NULL},
                                {"set_limits", set_limits, METH_VARARGS, NULL},
                                {"counts", counts, METH_NOARGS, NULL},
                                {"add_code", add_code, METH_VARARGS, NULL},
                                {"hook_import", hook_import, METH_VARARGS, NULL},
                                {"watch_descriptor", watch_descriptor, METH_O, NULL},
                                {"record_into", record_into, METH_O, NULL},
                                {"gate", gate, METH_O, NULL},
                                {"gate_calls", py_gate_calls, METH_O, NULL},
                                {"gate_function", gate_function, METH_VARARGS, NULL},
                                {"call", call, METH_VARARGS, NULL},
                                {"visit", visit, METH_O, NULL},
                                {"go_home", py_go_home, METH_NOARGS, NULL},
                                {"join_shadow", join_shadow, METH_VARARGS, NULL},
                                {"task_of", task_of, METH_O, NULL},
                                {"hand_off", hand_off, METH_NOARGS, NULL},
                                {"is_handed_off", py_is_handed_off, METH_NOARGS, NULL},
                                {"demand_turns", demand_turns, METH_O, NULL},
                                {"whereabouts", whereabouts, METH_O, NULL},
                                {"processor_time", processor_time, METH_O, NULL},
                                {"share_mask", share_mask, METH_VARARGS, NULL},
                                {"send_signal", send_signal, METH_VARARGS, NULL},
                                {"await_caller", await_caller, METH_NOARGS, NULL},
                                {"stand_by", stand_by, METH_O, NULL},
                                {"dismiss_caller", dismiss_caller, METH_NOARGS, NULL},
                                {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__gates(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "vthreads._native._gates",
                                     .m_methods = methods};
    return PyModuleDef_Init(&definition);
}
