/* The module, and its self-test. `vthreads/_core/shadows.py` and
   `vthreads/_gates/gating.py` are its only users. */
#include "gates.h"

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

static const char *test_self(void) {
    if (Py_Version != PY_VERSION_HEX)
        return "they were built for another release of Python, so vthreads must be "
               "reinstalled, with --no-cache-dir";
    const char *fault = processor_probe();
    if (fault || (fault = gil_probe()))
        return fault;
    Shadow *shadow = shadow_new();
    if (!shadow)
        return "their self-test could not start a thread";
    shadow->orphaned = true; /* so that it ends after the call */
    Caller caller = {.context.registers.thread_pointer = get_thread_pointer()};
    gil_bind(&caller.context);
    PyThreadState *state = caller.context.state = PyThreadState_Get();
    Site site = {.entry = (Entry)(void *)identify};
    shadow->call = (Call){.site = &site, .arguments = {shadow}, .caller = &caller};
    if (call_as_shadow(shadow, NULL) != shadow || PyThreadState_Get() != state || this_shadow)
        return "their self-test failed to switch threads";
    if (!guard_credentials() || !guard_forks())
        return "this glibc does not keep its threads as their self-test expects";
    keep_hashes();
    return NULL;
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "O!OOOOO", &PyDict_Type, &policy.hosts, &policy.current_greenlet,
                          &policy.park, &policy.finish, &policy.warn, &policy.interrupt_due))
        return NULL;
    Py_INCREF(args);
    interpreter = PyInterpreterState_Get();
    const char *words[] = {"task",         "carrier",  "ready",     "parent",
                           "thread_state", "tripwire", "displaced", "vthreads.shadow",
                           "interruption", "scopes"};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(words); index++) {
        if (!(((PyObject **)&names)[index] = PyUnicode_InternFromString(words[index])))
            return NULL;
    }
    return Py_BuildValue("z", test_self());
}

static PyObject *set_limits(PyObject *Py_UNUSED(module), PyObject *args) {
    double slice;
    if (!PyArg_ParseTuple(args, "nnnd", &policy.most_kept, &policy.most_shadows, &policy.cores,
                          &slice))
        return NULL;
    policy.time_slice = (int64_t)(slice * 1e9);
    Py_RETURN_NONE;
}

static PyObject *counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return Py_BuildValue("innll", site_count, shadow_count, kept_count, (long)hand_offs,
                         (long)gil_turn / 2);
}

static PyObject *gate(PyObject *Py_UNUSED(module), PyObject *objects) {
    for (Py_ssize_t index = 0; index < PyList_Size(objects); index++)
        gate_object(PyList_GET_ITEM(objects, index));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_gate_calls(PyObject *Py_UNUSED(module), PyObject *type) {
    gate_calls((PyTypeObject *)type, LOAN_THREAD);
    Py_RETURN_NONE;
}

static PyObject *call(PyObject *Py_UNUSED(module), PyObject *args) {
    static const Site site = {(Entry)(void *)PyObject_Call, PLAIN, LOAN_THREAD, 0};
    void *arguments[ARGUMENTS] = {NULL};
    if (!PyArg_ParseTuple(args, "OO!", &arguments[0], &PyTuple_Type, &arguments[1]))
        return NULL;
    return call_through(PyThreadState_Get(), &site, arguments);
}

Context *context_named(PyObject *ident) {
    void *pointer = PyLong_AsVoidPtr(ident);
    return this_shadow && pointer == get_thread_pointer() ? &this_shadow->context
                                                          : context_of(pointer);
}

/* The task that is calling this shadow, False if it is idle, and None for any other OS thread. A
   shadow that asks about itself is about to make its host. */
static PyObject *task_of(PyObject *Py_UNUSED(module), PyObject *ident) {
    Context *context = context_named(ident);
    Shadow *shadow = context ? context->shadow : NULL;
    if (!shadow || shadow->state != BUSY || !shadow->call.task)
        return PyErr_Occurred() ? NULL : Py_NewRef(shadow ? Py_False : Py_None);
    shadow->call.has_host |= shadow == this_shadow;
    return Py_NewRef(shadow->call.task);
}

static PyObject *hand_off(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    Shadow *shadow = this_shadow;
    if (!shadow || shadow->forked)
        Py_RETURN_FALSE;
    if (move_call(shadow))
        PyEval_RestoreThread(shadow->context.state);
    return PyBool_FromLong(stage_of(shadow) >= MOVED);
}

/* The runner that a context is on. A call that has not been handed off is on its caller's. */
static Runner *runner_under(Context *context) {
    Shadow *shadow = context->shadow;
    bool is_inline = shadow && shadow->state == BUSY && !shadow->forked && stage_of(shadow) < MOVED;
    return is_inline ? shadow->call.caller->context.runner : context->runner;
}

static PyObject *whereabouts(PyObject *Py_UNUSED(module), PyObject *ident) {
    Context *context = context_named(ident);
    if (!context)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    pthread_mutex_lock(&runners_lock);
    Runner *runner = runner_under(context);
    long long clock = runner_clock(runner) + context->clock_offset;
    pthread_mutex_unlock(&runners_lock);
    Shadow *shadow = context->shadow;
    bool in_call = shadow && shadow->state == BUSY && !shadow->forked;
    pid_t native_id = (in_call ? &shadow->call.caller->context : context)->home.tid;
    return Py_BuildValue("kiLi", born_with(runner)->registers.thread_pointer,
                         native_id > 0 ? native_id : runner->tid, clock, (int)runner->tid);
}

/* Choosing the runner and sending are one step, since a runner that naps takes no signal. One that
   its context leaves just afterwards reads its clock first, and takes the signal then. */
static PyObject *send_signal(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *task, *ident;
    int number;
    if (!PyArg_ParseTuple(args, "OOi", &task, &ident, &number))
        return NULL;
    Context *target = context_named(ident);
    for (Context *each = contexts; each; each = each->next) {
        Shadow *shadow = each->shadow;
        if (shadow && shadow->state == BUSY && shadow->call.task == task && !shadow->call.finished)
            target = each;
    }
    pthread_mutex_lock(&runners_lock);
    bool sent = target && !bare_syscall(SYS_tgkill, getpid(), runner_under(target)->tid, number, 0);
    pthread_mutex_unlock(&runners_lock);
    return PyBool_FromLong(sent);
}

static PyMethodDef methods[] = {{"start", start, METH_VARARGS, NULL},
                                {"set_limits", set_limits, METH_VARARGS, NULL},
                                {"counts", counts, METH_NOARGS, NULL},
                                {"add_code", add_code, METH_VARARGS, NULL},
                                {"stand_in", stand_in, METH_VARARGS, NULL},
                                {"record_into", record_into, METH_O, NULL},
                                {"gate", gate, METH_O, NULL},
                                {"gate_calls", py_gate_calls, METH_O, NULL},
                                {"call", call, METH_VARARGS, NULL},
                                {"task_of", task_of, METH_O, NULL},
                                {"hand_off", hand_off, METH_NOARGS, NULL},
                                {"whereabouts", whereabouts, METH_O, NULL},
                                {"send_signal", send_signal, METH_VARARGS, NULL},
                                {"stand_by", stand_by, METH_O, NULL},
                                {"prepare_fork", prepare_fork, METH_O, NULL},
                                {"dismiss_caller", dismiss_caller, METH_NOARGS, NULL},
                                {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__gates(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "vthreads._native._gates",
                                     .m_methods = methods};
    return PyModuleDef_Init(&definition);
}
