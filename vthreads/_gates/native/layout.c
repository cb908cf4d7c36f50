/* CPython's private fields, in the release that is running.

   One build serves every patch release of a Python. The few fields that have moved within a series
   are looked for here. Others are compared with what CPython's own functions say, so that a release
   which moves one turns the gates off before they write anything. */
#include "cpython.h"

enum { FARTHEST_MOVE = 4096 }; /* in bytes */

_PyFrameEvalFunction *frame_evaluator;
ptrdiff_t state_growth;
Py_ssize_t lazy_imports_word;

static PyObject *marker(PyThreadState *state, _PyInterpreterFrame *frame, int throwing) {
    return _PyEval_EvalFrameDefault(state, frame, throwing);
}

/* Python 3.14.5 moved this field. */
static bool find_frame_evaluator(void) {
    _PyFrameEvalFunction earlier = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    _PyInterpreterState_SetEvalFrameFunc(interpreter, marker);
    _PyFrameEvalFunction *word = (void *)interpreter;
    _PyFrameEvalFunction *end = &interpreter->eval_frame + FARTHEST_MOVE / sizeof *word;
    while (word < end && *word != marker)
        word++;
    _PyInterpreterState_SetEvalFrameFunc(interpreter, earlier);
    frame_evaluator = word;
    return word < end;
}

/* Python 3.13.13 and 3.14.4 made the public part of a thread state longer. The list that is tested
   lies beyond asyncio's fields, and with the GIL it is always empty. */
static bool find_private_state(PyThreadState *state) {
#if PY_MINOR_VERSION >= 13
    state_growth = (ptrdiff_t)(_PyRuntime.debug_offsets.thread_state.size - sizeof *state);
    if (Py_ABS(state_growth) > FARTHEST_MOVE)
        return false;
    struct llist_node *list = &PRIVATE(state)->mem_free_queue;
    return list->next == list && list->prev == list;
#else
    (void)state;
    return true;
#endif
}

/* Where this field is depends on how Python was configured. */
static bool find_lazy_imports(void) {
#if PY_MINOR_VERSION >= 15
    PyObject *word = PyImport_ImportModuleAttrString("vthreads._cpython.lazy_imports", "WORD");
    lazy_imports_word = word ? PyLong_AsSsize_t(word) : -1;
    Py_XDECREF(word);
    PyErr_Clear();
#endif
    return lazy_imports_word >= 0;
}

static bool is_frame_as_built(PyThreadState *state) {
    PyFrameObject *object = PyEval_GetFrame();
    _PyInterpreterFrame *frame = FRAME(state);
    return object && object->f_frame == frame && frame->frame_obj == object &&
           _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT) == PyFrame_GetLasti(object);
}

static bool is_gil_as_built(PyThreadState *state) {
#if PY_MINOR_VERSION >= 13
    if (_PyRuntime.debug_offsets.interpreter_state.ceval_gil !=
        offsetof(PyInterpreterState, ceval.gil))
        return false;
#endif
    return !memcmp(&GIL->last_holder, &state, sizeof state);
}

/* A thread may add its state to the list without the GIL, so the head is read on both sides. */
static bool is_list_as_built(void) {
    for (;;) {
        PyThreadState *before = PyInterpreterState_ThreadHead(interpreter);
        if (interpreter->threads.head == before)
            return true;
        if (PyInterpreterState_ThreadHead(interpreter) == before)
            return false;
    }
}

static bool is_runtime_as_built(void) {
#if PY_MINOR_VERSION < 15
    if (PyThread_tss_get(&_PyRuntime.autoTSSkey) != PyGILState_GetThisThreadState())
        return false;
#endif
    return _PyRuntime.interpreters.main == PyInterpreterState_Main();
}

const char *layout_probe(void) {
    PyThreadState *state = PyThreadState_Get();
    if (is_runtime_as_built() && is_list_as_built() && is_gil_as_built(state) &&
        is_frame_as_built(state) && find_private_state(state) && find_frame_evaluator() &&
        find_lazy_imports())
        return NULL;
    return "this release of Python is not laid out like the one that they were built for, so "
           "vthreads must be reinstalled, with --no-cache-dir --no-binary vthreads";
}
