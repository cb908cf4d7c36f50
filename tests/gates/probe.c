/* A library that keeps state for each thread, and has an entry point of every kind. */
#include <Python.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <structmember.h>
#include <sys/syscall.h>

static __thread long value;
static unsigned long last_thread;
static _Atomic long destructions;
static long self_sightings;
static pthread_key_t key;

#define NOTE (last_thread = pthread_self())

static void await_byte(int fd) {
    char byte;
    Py_BEGIN_ALLOW_THREADS;
    ssize_t ignored = read(fd, &byte, 1);
    (void)ignored;
    Py_END_ALLOW_THREADS;
}

static PyObject *note(PyObject *self, PyObject *argument) {
    return PyLong_FromUnsignedLong(NOTE);
}

static PyObject *last(PyObject *self, PyObject *nothing) {
    unsigned long thread = last_thread;
    last_thread = 0;
    return PyLong_FromUnsignedLong(thread);
}

static PyObject *swap(PyObject *self, PyObject *new) {
    long old = value;
    value = PyLong_AsLong(new);
    pthread_setspecific(key, &value);
    return PyLong_FromLong(old);
}

/* A thread whose value is below -1 first waits for a byte on the descriptor of that number. */
static void count_destruction(void *unused) {
    char byte;
    if (value >= -1 || read(-value, &byte, 1) == 1)
        destructions++;
}

static unsigned long constructing_thread;

__attribute__((constructor)) static void construct(void) {
    constructing_thread = pthread_self();
}

static PyObject *was_constructed_here(PyObject *self, PyObject *nothing) {
    return PyBool_FromLong(constructing_thread == pthread_self());
}

static PyObject *kernel_id(PyObject *self, PyObject *nothing) {
    return PyLong_FromLong(syscall(SYS_gettid));
}

static _Atomic long value_in_handler;
static char *stack_top;

/* It notes the thread's value, or -1 if it is not on the thread's stack. */
static void on_signal(int number) {
    char here;
    value_in_handler = (size_t)(stack_top - &here) < 1 << 20 ? value : -1;
}

static PyObject *handle(PyObject *self, PyObject *number) {
    stack_top = __builtin_frame_address(0) + 4096;
    sigaction(PyLong_AsLong(number), &(struct sigaction){.sa_handler = on_signal}, NULL);
    return PyLong_FromVoidPtr(&value_in_handler);
}

static PyObject *counts(PyObject *self, PyObject *nothing) {
    return Py_BuildValue("ll", (long)destructions, self_sightings);
}

/* wait(fd, *args, **kwargs): read a byte, and only then look at the arguments. */
static PyObject *wait_(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    await_byte(PyLong_AsLong(args[0]));
    PyObject *seen = PyList_New(0);
    for (Py_ssize_t index = 1; index < count + (names ? PyTuple_GET_SIZE(names) : 0); index++)
        PyList_Append(seen, args[index]);
    return seen;
}

static PyObject *spin(PyObject *self, PyObject *seconds) {
    usleep(PyFloat_AsDouble(seconds) * 1e6);
    Py_RETURN_NONE;
}

static void sleep_without_gil(PyObject *seconds) {
    useconds_t length = PyFloat_AsDouble(seconds) * 1e6;
    Py_BEGIN_ALLOW_THREADS;
    usleep(length);
    Py_END_ALLOW_THREADS;
}

/* pause(seconds, *ignored) */
static PyObject *pause_(PyObject *self, PyObject *args) {
    sleep_without_gil(PyTuple_GET_ITEM(args, 0));
    Py_RETURN_NONE;
}

static PyObject *call(PyObject *self, PyObject *callback) {
    long on_stack = 1234, *volatile pointer = &on_stack;
    PyObject *result = PyObject_CallNoArgs(callback);
    return *pointer == 1234 ? result : NULL;
}

static PyObject *call_without_gil(PyObject *self, PyObject *callback) {
    PyObject *result;
    Py_BEGIN_ALLOW_THREADS;
    PyGILState_STATE state = PyGILState_Ensure();
    result = PyObject_CallNoArgs(callback);
    PyGILState_Release(state);
    Py_END_ALLOW_THREADS;
    return result;
}

/* wait_and_call(fd, callback): it takes the GIL for the callback as ctypes does. */
static PyObject *wait_and_call(PyObject *self, PyObject *args) {
    int fd = PyLong_AsLong(PyTuple_GET_ITEM(args, 0));
    PyObject *result = NULL;
    char byte;
    Py_BEGIN_ALLOW_THREADS;
    if (read(fd, &byte, 1) == 1) {
        PyGILState_STATE state = PyGILState_Ensure();
        result = PyObject_CallNoArgs(PyTuple_GET_ITEM(args, 1));
        PyGILState_Release(state);
    }
    Py_END_ALLOW_THREADS;
    return result;
}

static PyObject *use_stack(PyObject *self, PyObject *nothing) {
    volatile char room[7 << 20];
    for (size_t index = sizeof room; index; index -= 4096)
        room[index - 1] = 1;
    Py_RETURN_TRUE;
}

/* round_up(fd): change the rounding mode, wait, and tell whether it has lasted. */
static PyObject *round_up(PyObject *self, PyObject *fd) {
    fesetround(FE_UPWARD);
    await_byte(PyLong_AsLong(fd));
    return PyBool_FromLong(fegetround() == FE_UPWARD);
}

typedef struct {
    PyObject_HEAD vectorcallfunc vectorcall;
} Every;

static PyObject *describe(PyObject *self);

/* It knows its own objects by one of their slots. */
static PyObject *is_mine(PyObject *self, PyObject *object) {
    return PyBool_FromLong(Py_TYPE(object)->tp_str == describe);
}

static PyObject *unary(PyObject *self) {
    return note(self, NULL);
}

static Py_ssize_t size(PyObject *self) {
    return NOTE, 1;
}

static PyObject *text(PyObject *self) {
    return NOTE, PyUnicode_FromString("");
}

/* Given a float, it takes so many seconds. */
static int assign(PyObject *self, PyObject *first, PyObject *second) {
    if (first && PyFloat_Check(first))
        sleep_without_gil(first);
    return NOTE, 0;
}

static PyObject *compare(PyObject *self, PyObject *other, int operation) {
    return note(self, other);
}

/* As NumPy's operators do, it knows its own operands by their slot. */
static PyObject *add(PyObject *left, PyObject *right) {
    NOTE;
    PyNumberMethods *first = Py_TYPE(left)->tp_as_number, *second = Py_TYPE(right)->tp_as_number;
    return Py_BuildValue("ii", first && first->nb_add == add, second && second->nb_add == add);
}

/* As Cython's destructors do, it checks that the object is of its own class. */
static void dealloc(PyObject *self) {
    NOTE;
    self_sightings += Py_TYPE(self)->tp_dealloc == dealloc;
    Py_TYPE(self)->tp_free(self);
}

static PySendResult send_(PyObject *self, PyObject *fd, PyObject **result) {
    if (fd != Py_None)
        await_byte(PyLong_AsLong(fd));
    *result = note(self, NULL);
    return fd == Py_None ? PYGEN_NEXT : PYGEN_RETURN;
}

/* An instance of a subclass may have a method `before_export`. */
static int get_buffer(PyObject *self, Py_buffer *view, int flags) {
    if (PyObject_HasAttrString(self, "before_export"))
        Py_XDECREF(PyObject_CallMethod(self, "before_export", NULL));
    return NOTE, PyBuffer_FillInfo(view, self, "abc", 3, 1, flags);
}

static PyObject *vectorcall(PyObject *self, PyObject *const *args, size_t count, PyObject *names) {
    return note(self, NULL);
}

static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Every *self = (Every *)type->tp_alloc(type, 0);
    self->vectorcall = vectorcall;
    return (PyObject *)self;
}

static PyObject *iterate(PyObject *self) {
    return NOTE, Py_NewRef(self);
}

static PyObject *describe(PyObject *self) {
    return PyUnicode_FromString("");
}

/* Being constant, these tables lie in memory that cannot be written. */
static const PyMethodDef every_methods[] = {{"method", note, METH_NOARGS},
                                            {"class_method", note, METH_NOARGS | METH_CLASS},
                                            {"static_method", note, METH_NOARGS | METH_STATIC},
                                            {NULL}};
static const PyGetSetDef every_fields[] = {{"field", (getter)note, (setter)assign}, {NULL}};
static const PyNumberMethods number = {.nb_add = add, .nb_negative = unary};
static PyMappingMethods mapping = {size, note, assign};
static PyAsyncMethods coroutine = {.am_send = send_};
static PyBufferProcs buffer = {get_buffer};

static PyTypeObject EveryType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "probe.Every",
    .tp_basicsize = sizeof(Every),
    .tp_flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Every, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = new,
    .tp_init = assign,
    .tp_dealloc = dealloc,
    .tp_repr = text,
    .tp_str = describe,
    .tp_hash = size,
    .tp_richcompare = compare,
    .tp_iter = iterate,
    .tp_iternext = unary,
    .tp_methods = (PyMethodDef *)every_methods,
    .tp_getset = (PyGetSetDef *)every_fields,
    .tp_as_number = (PyNumberMethods *)&number,
    .tp_as_mapping = &mapping,
    .tp_as_async = &coroutine,
    .tp_as_buffer = &buffer,
};

static PyObject *late_note(PyObject *self, PyObject *argument) {
    return PyLong_FromUnsignedLong(NOTE);
}

static PyObject *make_function(PyObject *self, PyObject *nothing) {
    static PyMethodDef late = {"late", late_note, METH_NOARGS};
    return PyCFunction_New(&late, NULL);
}

static PyObject *make_class(PyObject *self, PyObject *nothing) {
    PyType_Slot slots[] = {{Py_mp_subscript, late_note}, {0}};
    return PyType_FromSpec(&(PyType_Spec){"probe.Late", sizeof(PyObject), 0, 0, slots});
}

static PyMethodDef methods[] = {{"thread", note, METH_NOARGS},
                                {"was_constructed_here", was_constructed_here, METH_NOARGS},
                                {"kernel_id", kernel_id, METH_NOARGS},
                                {"handle", handle, METH_O},
                                {"last", last, METH_NOARGS},
                                {"is_mine", is_mine, METH_O},
                                {"swap", swap, METH_O},
                                {"counts", counts, METH_NOARGS},
                                {"wait", (PyCFunction)wait_, METH_FASTCALL | METH_KEYWORDS},
                                {"spin", spin, METH_O},
                                {"pause", pause_, METH_VARARGS},
                                {"call", call, METH_O},
                                {"wait_and_call", wait_and_call, METH_VARARGS},
                                {"call_without_gil", call_without_gil, METH_O},
                                {"use_stack", use_stack, METH_NOARGS},
                                {"round_up", round_up, METH_O},
                                {"make_function", make_function, METH_NOARGS},
                                {"make_class", make_class, METH_NOARGS},
                                {NULL}};

PyMODINIT_FUNC PyInit_probe(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "probe", NULL, -1, methods};
    value = -1; /* This shows which thread has imported it. */
    pthread_key_create(&key, count_destruction);
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return PyModule_AddType(module, &EveryType) ? NULL : module;
}
