/* The way in: the `FastPath` type, which checks what every fast path assumes, and `connect`. */
#include "fast.h"

#define INSIDE 256 /* These two are as in `_cpython/sections.py`. */
#define HEADROOM 50

struct Fields field;
struct Objects the;
struct Names name;

static bool has_room(PyThreadState *state) {
#if PY_VERSION_HEX < 0x030c0000
    return state->recursion_remaining >= HEADROOM;
#elif PY_VERSION_HEX < 0x030e0000
    return state->py_recursion_remaining >= HEADROOM && state->c_recursion_remaining >= HEADROOM;
#else
    return state->py_recursion_remaining >= HEADROOM;
#endif
}

/* The last host found is remembered under the GIL, until `hosts` changes in any way, as it does for
   `Pinned`, a simulation or a fork. Python 3.11 numbers a dict's versions; later ones call us. */
static struct {
    unsigned long ident;
    uint64_t version;
    PyObject *host; /* It is borrowed from `hosts`. */
} last;

#if PY_VERSION_HEX < 0x030c0000
#define HOSTS_VERSION ((PyDictObject *)the.hosts)->ma_version_tag
#define WATCH_HOSTS() true
#else
static uint64_t changes;
static int on_change(PyDict_WatchEvent Py_UNUSED(event), PyObject *Py_UNUSED(dict),
                     PyObject *Py_UNUSED(key), PyObject *Py_UNUSED(value)) {
    changes++;
    return 0;
}
#define HOSTS_VERSION changes
#define WATCH_HOSTS() (!HAS_GIL || PyDict_Watch(PyDict_AddWatcher(on_change), the.hosts) == 0)
#endif

static PyObject *current_host(void) {
    unsigned long ident = PyThread_get_thread_ident();
    if (HAS_GIL && last.host && last.ident == ident && last.version == HOSTS_VERSION)
        return Py_NewRef(last.host);
    Owned key = PyLong_FromUnsignedLong(ident);
    PyObject *host = key ? item_of(the.hosts, key) : NULL;
    if (HAS_GIL)
        last = (typeof(last)){ident, HOSTS_VERSION, host};
    return host;
}

static bool is_unhindered(PyThreadState *state) {
    return !state->c_tracefunc && !state->c_profilefunc && state->tracing % INSIDE == 0 &&
           has_room(state);
}

/* Return false if no fast path may run. Otherwise `forget_caller` must follow. */
bool find_caller(Caller *caller, Hosts hosts) {
    PyThreadState *state = PyThreadState_Get();
    if (!is_unhindered(state))
        return false;
    PyObject *host = current_host();
    if (host && (IS(host, Carrier) ||
                 (hosts == ANY_HOST && PyObject_TypeCheck(host, (void *)the.PlatformHost)))) {
        *caller = (Caller){state, host, Py_NewRef(PEEK(host, Host_task))};
        return true;
    }
    if (discard(host) < 0)
        PyErr_Clear();
    return false;
}

void forget_caller(Caller *caller) {
    Py_DECREF(caller->task);
    Py_DECREF(caller->carrier);
}

/* Python 3.11 caches whether hooks are on, and only its own functions keep that up to date. */
static bool has_cached_hooks(PyThreadState *state) {
    return PY_VERSION_HEX < 0x030c0000 && (state->c_tracefunc || state->c_profilefunc);
}

int enter_section(PyThreadState *state) {
    int outer = state->tracing;
    if (has_cached_hooks(state))
        PyThreadState_EnterTracing(state);
    state->tracing = outer | INSIDE;
    return outer;
}

void leave_section(PyThreadState *state, int outer) {
    state->tracing = outer;
    if (has_cached_hooks(state)) {
        state->tracing++;
        PyThreadState_LeaveTracing(state);
    }
}

/* Make a call as a `finally` block would. `function` may be the name of a method of `first`. */
int clean_up(PyObject *function, PyObject *first, PyObject *second) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *result = PyUnicode_Check(function)
                           ? PyObject_CallMethodObjArgs(first, function, second, NULL)
                           : PyObject_CallFunctionObjArgs(function, first, second, NULL);
    if (discard(result) == 0) {
        PyErr_Restore(type, error, traceback);
        return 0;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return -1;
}

/* It is made once for each function and never freed, so the collector need not know it. */
typedef struct {
    PyObject ob_base;
    vectorcallfunc vectorcall;
    PyObject *attributes;
    PyObject *python; /* This is called if the path declines. If it is None, the caller is told. */
    Path *path;
    Py_ssize_t count;
    Hosts hosts;
    Direct *direct; /* These three are for a direct call. */
    PyObject *original, *settings;
} FastPath;

static PyObject *finish(FastPath *self, PyObject *result, PyObject *const *args, size_t count,
                        PyObject *keywords) {
    if (result != the.declined || self->python == Py_None)
        return result;
    Py_DECREF(result);
    return PyObject_Vectorcall(self->python, args, count, keywords);
}

static PyObject *call_path(PyObject *callable, PyObject *const *args, size_t count,
                           PyObject *keywords) {
    FastPath *self = (FastPath *)callable;
    Caller caller;
    if (keywords || PyVectorcall_NARGS(count) != self->count || !find_caller(&caller, self->hosts))
        return finish(self, DECLINED, args, count, keywords);
    int outer = enter_section(caller.state);
    PyObject *result = self->path(&caller, args);
    leave_section(caller.state, outer);
    forget_caller(&caller);
    return finish(self, result, args, count, NULL);
}

static PyObject *call_directly(PyObject *callable, PyObject *const *args, size_t count,
                               PyObject *keywords) {
    FastPath *self = (FastPath *)callable;
    Call call = {PyThreadState_Get(),       self->original, self->settings, args,
                 PyVectorcall_NARGS(count), keywords};
    PyObject *result = is_unhindered(call.state) ? self->direct(&call) : DECLINED;
    return finish(self, result, args, count, keywords);
}

/* The entry point of a patched built-in function. See `_redirect` in `_cpython/patching.py`. */
static PyObject *forward(PyObject *module, PyObject *const *args, Py_ssize_t count,
                         PyObject *keywords) {
    PyObject *replacement = *(PyObject **)((char *)module + PyModule_Type.tp_basicsize);
    return PyObject_Vectorcall(replacement, args, count, keywords);
}

static PyObject *forwarder(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromVoidPtr(forward);
}

static PyObject *thread_state(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromVoidPtr(PyThreadState_Get());
}

PyObject *fast_ident(const Caller *caller, PyObject *const *Py_UNUSED(args)) {
    return GET(caller->task, Task_ident);
}

static PyObject *bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner)) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyTypeObject FastPathType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vthreads.FastPath",
    .tp_basicsize = sizeof(FastPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(FastPath, vectorcall),
    .tp_dictoffset = offsetof(FastPath, attributes),
    .tp_getset = (PyGetSetDef[]){{.name = "__dict__", .get = PyObject_GenericGetDict}, {0}},
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = bind,
};

static FastPath *new_fast_path(vectorcallfunc call, PyObject *python) {
    FastPath *self = (FastPath *)PyType_GenericAlloc(&FastPathType, 0);
    if (self) {
        self->vectorcall = call;
        self->python = Py_NewRef(python);
    }
    return self;
}

static PyObject *path(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *wanted;
    PyObject *python = Py_None;
    if (!PyArg_ParseTuple(args, "s|O", &wanted, &python))
        return NULL;
#define X(each, number, hosts) {#each, fast_##each, number, hosts},
    static const struct {
        const char *name;
        Path *path;
        int count;
        Hosts hosts;
    } paths[] = {PATHS(X)};
#undef X
    for (size_t index = 0; index < sizeof paths / sizeof *paths; index++) {
        if (strcmp(wanted, paths[index].name) == 0) {
            FastPath *self = new_fast_path(call_path, python);
            if (self) {
                self->path = paths[index].path;
                self->count = paths[index].count;
                self->hosts = paths[index].hosts;
            }
            return (PyObject *)self;
        }
    }
    return PyErr_Format(PyExc_LookupError, "there is no fast path called %s", wanted);
}

static PyObject *direct(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *wanted;
    PyObject *original, *python, *settings;
    if (!PyArg_ParseTuple(args, "sOOO!", &wanted, &original, &python, &PyTuple_Type, &settings))
        return NULL;
    Direct *found = NULL;
#define X(kind) found = strcmp(wanted, #kind) ? found : direct_##kind;
    DIRECT_CALLS(X)
#undef X
    if (!found)
        return PyErr_Format(PyExc_LookupError, "there is no direct call called %s", wanted);
    FastPath *self = new_fast_path(call_directly, python);
    if (self) {
        self->direct = found;
        self->original = Py_NewRef(original);
        self->settings = Py_NewRef(settings);
    }
    return (PyObject *)self;
}

static bool find_field(PyObject *objects, const char *class, const char *slot, PyMemberDef *found) {
    Owned owner = PyMapping_GetItemString(objects, class);
    Owned member = owner ? PyObject_GetAttrString(owner, slot) : NULL;
    if (!member)
        return false;
    if (!Py_IS_TYPE(member, &PyMemberDescr_Type))
        return PyErr_Format(PyExc_AttributeError, "%s.%s is not a slot", class, slot);
    *found = *((PyMemberDescrObject *)member)->d_member;
    return true;
}

static PyObject *connect(PyObject *Py_UNUSED(module), PyObject *objects) {
    bool found = (the.zero = PyLong_FromLong(0)) && (the.one = PyLong_FromLong(1)) &&
                 (the.minus_one = PyLong_FromLong(-1));
#define X(class, slot) found = found && find_field(objects, #class, #slot, &field.class##_##slot);
    FIELDS(X)
#undef X
#define X(each) found = found && (the.each = PyMapping_GetItemString(objects, #each));
    OBJECTS(X)
#undef X
#define X(each) found = found && (name.each = PyUnicode_InternFromString(#each));
    NAMES(X)
#undef X
    return found && WATCH_HOSTS() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *untrack(PyObject *Py_UNUSED(module), PyObject *containers) {
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(containers); index++)
        PyObject_GC_UnTrack(PyTuple_GET_ITEM(containers, index));
    Py_RETURN_NONE;
}

static void add_room(PyThreadState *state, int calls) {
#if PY_VERSION_HEX < 0x030c0000
    state->recursion_remaining += calls;
#else
    state->py_recursion_remaining += calls;
#endif
}

static PyObject *call_unseen(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    PyThreadState *state = PyThreadState_Get();
    PyThreadState_EnterTracing(state);
    add_room(state, HEADROOM);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, count - 1, NULL);
    add_room(state, -HEADROOM);
    PyThreadState_LeaveTracing(state);
    return result;
}

static PyMethodDef functions[] = {
    {"connect", connect, METH_O, "connect(objects): learn the runtime's classes. Call it first."},
    {"path", path, METH_VARARGS, "path(name, python=None): one fast path, as a callable."},
    {"direct", direct, METH_VARARGS, "direct(kind, original, python, settings): a patched call."},
    {"forwarder", forwarder, METH_NOARGS, "The address of an entry point for patched built-ins."},
    {"thread_state", thread_state, METH_NOARGS, "The address of the current thread state."},
    {"untrack", untrack, METH_VARARGS, "As in `_cpython/tracking.py`."},
    {"hold_parked", hold_parked, METH_VARARGS, "As in `_core/stacks.py`."},
    {"call_unseen", (PyCFunction)(void *)call_unseen, METH_FASTCALL, "Call with hooks off."},
    {"floating_point_mode", floating_point_mode, METH_NOARGS, "As in `_os/floating_point.py`."},
    {"unlock_at_fork", unlock_at_fork, METH_O, "As in `_cpython/object_locks.py`."},
    {"spin", spin, METH_O, "spin(seconds): spin until another thread calls this too."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "vthreads._native._fast",
                                 .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__fast(void) {
    if (import_greenlet() < 0 || PyType_Ready(&FastPathType) < 0)
        return NULL;
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
