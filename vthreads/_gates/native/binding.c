/* Binding a shadow to a thread, for the rest of that thread's life.

   The thread's *claim* is a capsule in the dict of its thread state. That dict goes wherever the
   thread goes, and is cleared when it ends, which ends the shadow too.

   A bound shadow's kernel thread runs no other thread's code. So whoever runs a bound thread calls
   `mount` and `unmount` of its `Task.shadow`, before and after each turn. */
#include "gates.h"

#include <structmember.h>

Py_ssize_t bound_count;

static void on_thread_end(PyObject *claim) {
    Shadow *shadow = PyCapsule_GetPointer(claim, NULL);
    shadow->claims = NULL;
    if (shadow->state == LEFT_BEHIND || shadow->forked || Py_IsFinalizing())
        return;
    bound_count--;
    shadow->binding->shadow = NULL;
    Py_CLEAR(shadow->binding);
    shadow->is_resident = false;
    shadow->threads_greenlet = NULL;
    shadow->orphaned = shadow->state == BUSY;
    if (shadow->orphaned)
        return;
    in_use_count--;
    PyObject *ident = Py_NewRef(shadow->context.ident);
    shadow_end(shadow);
    call_policy(policy.await_end, &ident, 1);
    Py_DECREF(ident);
}

/* The shadow of the thread that has this state, if it is bound. */
Shadow *shadow_bound_to(PyThreadState *state) {
    if (!state->dict)
        return NULL;
    Shadow *shadow = this_caller ? this_caller->visiting : NULL;
    if (shadow && shadow->claims == state->dict)
        return shadow;
    PyObject *claim = PyDict_GetItemWithError(state->dict, names.claim);
    return claim ? PyCapsule_GetPointer(claim, NULL) : NULL;
}

/* Whether a thread may have inherited other settings than those of the runtime's threads. */
bool has_own_settings(PyObject *task) {
    return policy.mask_has_changed || peek(task, names.kernel_settings) != Py_None;
}

/* On 3.11 making the dict could start a collection. If a finalizer then waited, the carrier would
   run other threads here, and might be elsewhere when it came back. */
static PyObject *dict_without_collecting(void) {
    bool was_enabled = PyGC_Disable();
    PyObject *dict = PyThreadState_GetDict();
    if (was_enabled)
        PyGC_Enable();
    return dict;
}

/* On the kernel thread of a borrowed shadow: bind it to the current thread, or raise. */
bool shadow_keep(Shadow *shadow) {
    if (shadow->binding || !policy.most_in_use)
        return true;
    PyObject *task = shadow->call.task, *claims = dict_without_collecting();
    Binding *binding = PyObject_New(Binding, &BindingType);
    if (binding) {
        binding->shadow = NULL;
        binding->native_id = shadow->context.tid;
    }
    PyObject *claim = claims && binding ? PyCapsule_New(shadow, NULL, NULL) : NULL;
    if (!claim || PyDict_SetItem(claims, names.claim, claim)) {
        Py_XDECREF(claim);
        Py_XDECREF(binding);
        return PyErr_NoMemory();
    }
    PyCapsule_SetDestructor(claim, on_thread_end);
    Py_DECREF(claim);
    binding->shadow = shadow;
    shadow->binding = binding;
    shadow->claims = claims;
    bound_count++;
    grant_keys();
    if (has_own_settings(task))
        call_policy(policy.inherit, (PyObject *[]){task, (PyObject *)binding}, 2);
    PyObject_SetAttr(task, names.shadow, (PyObject *)binding); /* a slot, so this cannot fail */
    return true;
}

static bool is_free(const Shadow *shadow) {
    return shadow && shadow->state == IDLE && !shadow->guest;
}

static PyObject *mount(Binding *self, PyObject *Py_UNUSED(nothing)) {
    Shadow *shadow = self->shadow;
    if (!shadow || !shadow->is_resident || shadow->state != IDLE)
        Py_RETURN_NONE;
    /* A carrier may mount a thread for a moment while a compensating one is making its call. */
    if (this_caller && this_caller->carrier ? is_free(shadow) : become_caller())
        visit_bound(shadow);
    Py_RETURN_NONE;
}

/* unmount(successor): that is the task which runs next, or None. If the carrier has to leave, and
   that task has made calls of late, then going straight to its shadow saves a journey. */
static PyObject *unmount(Binding *self, PyObject *successor) {
    if (!self->shadow || !this_caller || this_caller->visiting != self->shadow)
        Py_RETURN_NONE;
    PyObject *binding = successor == Py_None ? NULL : peek(successor, names.shadow);
    if (binding == (PyObject *)self)
        Py_RETURN_NONE;
    Shadow *next = binding && binding != Py_None ? ((Binding *)binding)->shadow : NULL;
    bool is_expected = is_free(next) && (next->is_resident || next->turns_expected);
    if (is_expected && next->turns_expected)
        next->turns_expected--;
    travel(this_caller, is_expected ? next : NULL);
    Py_RETURN_NONE;
}

static PyObject *reside(Binding *self, PyObject *Py_UNUSED(nothing)) {
    if (self->shadow)
        self->shadow->is_resident = true;
    return mount(self, NULL);
}

static PyMethodDef methods[] = {{"mount", (PyCFunction)mount, METH_NOARGS, NULL},
                                {"unmount", (PyCFunction)unmount, METH_O, NULL},
                                {"reside", (PyCFunction)reside, METH_NOARGS, NULL},
                                {NULL, NULL, 0, NULL}};
static PyMemberDef members[] = {{"native_id", T_INT, offsetof(Binding, native_id), READONLY, NULL},
                                {NULL, 0, 0, 0, NULL}};

PyTypeObject BindingType = {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vthreads.Binding",
                            .tp_basicsize = sizeof(Binding), .tp_methods = methods,
                            .tp_members = members};
