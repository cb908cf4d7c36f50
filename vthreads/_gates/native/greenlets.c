/* A program's own greenlets run on its thread's shadow, where callbacks can switch to them.

   greenlet switches only among the greenlets of one OS thread, and to it a shadow is another one.
   So the program's first switch goes through a gate, which binds the thread, and the new greenlet
   begins on the shadow. There the shadow's main greenlet stands for the one that made the call,
   which is the only one of the two that the program ever sees.

   The runtime's own switches are made inside atomic sections, and pass straight through. */
#include "gates.h"

#include "greenlet.h"

/* greenlet's own functions, which are replaced in its class, its module and its C API. */
typedef enum {
    SWITCH,
    API_SWITCH,
    THROW,
    API_THROW,
    DEALLOC,
    CURRENT,
    API_CURRENT,
    GET_PARENT,
    API_GET_PARENT,
    SET_PARENT,
    API_SET_PARENT,
    GET_CONTEXT,
    SET_CONTEXT,
    FUNCTION_COUNT
} Function;

static Entry originals[FUNCTION_COUNT];

static void *call_original(Function function, void *first, void *second, void *third) {
    return originals[function](first, second, third, NULL, NULL);
}

/* Greenlets are borrowed here, since a running one is kept alive, and a child keeps its parent. */
static PyObject *borrow(PyObject *greenlet) {
    Py_XDECREF(greenlet);
    return greenlet;
}

static PyObject *current(void) {
    return borrow(call_original(API_CURRENT, NULL, NULL, NULL));
}

static PyObject *parent_of(PyObject *greenlet) {
    return greenlet ? borrow(call_original(API_GET_PARENT, greenlet, NULL, NULL)) : NULL;
}

static PyObject *root_of(PyObject *greenlet) {
    for (PyObject *parent; (parent = parent_of(greenlet));)
        greenlet = parent;
    return greenlet;
}

static bool has_started(PyObject *greenlet) {
    return PyGreenlet_STARTED((PyGreenlet *)greenlet);
}

/* A thread's own greenlet is a child of its carrier's hub. One that is further from the hub is the
   program's, and began on the carrier before there were gates. */
static int depth_of(PyObject *greenlet) {
    PyObject *parent = parent_of(greenlet);
    return !parent ? 0 : parent_of(parent) ? 2 : 1;
}

/* The greenlet that the current thread began on, or NULL if it is running another. */
PyObject *threads_greenlet(bool *is_in_older_greenlet) {
    static PyObject *last_found; /* it is only compared */
    PyObject *running = this_caller->carrier ? current() : NULL;
    int depth = running == last_found ? 1 : depth_of(running);
    *is_in_older_greenlet = depth > 1;
    return depth == 1 && running ? (last_found = running) : NULL;
}

/* The current thread's shadow, if it has one and the program's code is running. */
static Shadow *own_shadow(void) {
    PyThreadState *state = PyThreadState_Get();
    if (state->tracing >= IN_SECTION || state->interp != interpreter || Py_IsFinalizing())
        return NULL;
    Shadow *shadow = this_shadow ? this_shadow : shadow_bound_to(state);
    if (shadow && shadow == this_shadow && !shadow->main_greenlet)
        shadow->main_greenlet = root_of(current());
    return shadow && shadow->threads_greenlet && shadow->main_greenlet ? shadow : NULL;
}

/* What the shadow must use for a greenlet that the program names. One that has not started belongs
   to the OS thread of its parents, so those may have to be changed. */
static PyObject *on_shadow(const Shadow *shadow, PyObject *greenlet) {
    if (!shadow || !PyGreenlet_Check(greenlet))
        return greenlet;
    for (PyObject *each = greenlet; !has_started(each) && parent_of(each); each = parent_of(each)) {
        if (parent_of(each) == shadow->threads_greenlet)
            call_original(SET_PARENT, each, shadow->main_greenlet, NULL);
    }
    return greenlet == shadow->threads_greenlet ? shadow->main_greenlet : greenlet;
}

/* What the program must see for a greenlet that is returned to it. */
static PyObject *for_program(PyObject *greenlet) {
    Shadow *shadow = greenlet ? own_shadow() : NULL;
    if (shadow && greenlet == shadow->main_greenlet)
        Py_SETREF(greenlet, Py_NewRef(shadow->threads_greenlet));
    return greenlet;
}

static PyObject *as_seen_here(PyObject *greenlet) {
    return this_shadow ? on_shadow(own_shadow(), greenlet) : greenlet;
}

/* Whether a switch to this greenlet, from outside any call, must be made on the shadow. */
static bool needs_shadow(PyObject *target) {
    PyObject *running = current(), *started = target;
    while (!has_started(started) && parent_of(started))
        started = parent_of(started);
    if (started == running)
        return started != target && depth_of(running) == 1;
    return root_of(started) != root_of(running);
}

static void *switch_here(void *target, void *second, void *third, void *fourth, void *function) {
    return originals[(Function)(uintptr_t)function](as_seen_here(target), second, third, fourth,
                                                    NULL);
}

static void *switch_to(Function function, void *target, void *second, void *third, void *fourth) {
    static const Site site = {switch_here, PLAIN, LOAN_THREAD, 0};
    PyThreadState *state = PyThreadState_Get();
    bool is_plain = state->tracing >= IN_SECTION || state->interp != interpreter ||
                    !policy.most_in_use || !PyGreenlet_Check(target) || Py_IsFinalizing();
    if (is_plain || !(this_shadow || needs_shadow(target)))
        return originals[function](target, second, third, fourth, NULL);
    void *arguments[] = {target, second, third, fourth, (void *)(uintptr_t)function};
    return call_through(state, &site, arguments);
}

static void *switch_method(void *self, void *args, void *kwargs) {
    return switch_to(SWITCH, self, args, kwargs, NULL);
}

static void *api_switch(void *self, void *args, void *kwargs) {
    return switch_to(API_SWITCH, self, args, kwargs, NULL);
}

static void *throw_method(void *self, void *args) {
    return switch_to(THROW, self, args, NULL, NULL);
}

static void *api_throw(void *self, void *type, void *value, void *traceback) {
    return switch_to(API_THROW, self, type, value, traceback);
}

/* A suspended greenlet that is dropped gets `GreenletExit` at once only on its own OS thread. */
static void dealloc(PyObject *self) {
    static Site site = {NULL, DESTRUCTOR, LOAN_THREAD, 0};
    site.entry = originals[DEALLOC];
    bool is_suspended = ((PyGreenlet *)self)->pimpl && PyGreenlet_ACTIVE((PyGreenlet *)self);
    Shadow *shadow = is_suspended && !this_shadow ? own_shadow() : NULL;
    if (shadow && root_of(self) == shadow->main_greenlet)
        call_through(PyThreadState_Get(), &site, (void *[ARGUMENTS]){self});
    else
        call_original(DEALLOC, self, NULL, NULL);
}

static PyObject *getcurrent(void *module, void *nothing) {
    PyObject *running = call_original(CURRENT, module, nothing, NULL);
    return this_shadow ? for_program(running) : running;
}

static PyObject *api_current(void) {
    PyObject *running = call_original(API_CURRENT, NULL, NULL, NULL);
    return this_shadow ? for_program(running) : running;
}

static PyObject *get_parent(void *self, void *closure) {
    return for_program(call_original(GET_PARENT, self, closure, NULL));
}

static PyObject *api_get_parent(void *self) {
    return for_program(call_original(API_GET_PARENT, self, NULL, NULL));
}

static void *set_parent(PyObject *self, PyObject *parent) {
    Shadow *shadow = PyGreenlet_Check(self) && has_started(self) ? own_shadow() : NULL;
    if (shadow && root_of(self) == shadow->main_greenlet)
        parent = on_shadow(shadow, parent);
    return call_original(SET_PARENT, self, parent, NULL);
}

static void *get_context(PyObject *self, void *closure) {
    return call_original(GET_CONTEXT, as_seen_here(self), closure, NULL);
}

static void *set_context(PyObject *self, void *context, void *closure) {
    return call_original(SET_CONTEXT, as_seen_here(self), context, closure);
}

static PyMethodDef *method_named(const char *name) {
    PyMethodDef *method = PyGreenlet_Type.tp_methods;
    while (method->ml_name && strcmp(method->ml_name, name))
        method++;
    return method;
}

static PyGetSetDef *field_named(const char *name) {
    PyGetSetDef *field = PyGreenlet_Type.tp_getset;
    while (field->name && strcmp(field->name, name))
        field++;
    return field;
}

/* Return false, having changed nothing, if greenlet lacks one of the functions. */
bool follow_greenlets(void) {
    PyGreenlet_Import();
    PyObject *in_module =
        _PyGreenlet_API ? PyDict_GetItemString(PyGreenlet_Type.tp_dict, "getcurrent") : NULL;
    if (!in_module || !PyCFunction_Check(in_module))
        return PyErr_Clear(), false;
    const struct {
        void *where, *replacement;
    } changes[FUNCTION_COUNT] = {
        [SWITCH] = {&method_named("switch")->ml_meth, switch_method},
        [API_SWITCH] = {&_PyGreenlet_API[PyGreenlet_Switch_NUM], api_switch},
        [THROW] = {&method_named("throw")->ml_meth, throw_method},
        [API_THROW] = {&_PyGreenlet_API[PyGreenlet_Throw_NUM], api_throw},
        [DEALLOC] = {&PyGreenlet_Type.tp_dealloc, dealloc},
        [CURRENT] = {&((PyCFunctionObject *)in_module)->m_ml->ml_meth, getcurrent},
        [API_CURRENT] = {&_PyGreenlet_API[PyGreenlet_GetCurrent_NUM], api_current},
        [GET_PARENT] = {&field_named("parent")->get, get_parent},
        [API_GET_PARENT] = {&_PyGreenlet_API[PyGreenlet_GET_PARENT_NUM], api_get_parent},
        [SET_PARENT] = {&field_named("parent")->set, set_parent},
        [API_SET_PARENT] = {&_PyGreenlet_API[PyGreenlet_SetParent_NUM], set_parent},
        [GET_CONTEXT] = {&field_named("gr_context")->get, get_context},
        [SET_CONTEXT] = {&field_named("gr_context")->set, set_context}};
    for (Function each = 0; each < FUNCTION_COUNT; each++) {
        if (!(originals[each] = *(Entry *)changes[each].where))
            return false;
    }
    for (Function each = 0; each < FUNCTION_COUNT; each++)
        *(void **)changes[each].where = changes[each].replacement;
    return true;
}
