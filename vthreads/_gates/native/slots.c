/* Calling the function behind a gate, and opening its slot if it looks for itself there.

   Some functions begin by looking for their own address in a type: NumPy's operators, to decide
   which operand defers, and Cython's destructors, to decide whether to run `__del__`. So that slot
   is *opened* for them: it holds the function itself, and not its gate.

   Another thread that used an open slot would enter the library without its shadow. So a slot is
   closed before any other thread can run. These are the ways in which one can:

   - Python code begins, and may park. While a slot is open, the interpreter evaluates frames with
     `close_and_evaluate` (PEP 523).
   - The GIL is released, by whatever code. CPython signals that through `signal_condition`.
   - The GIL passes to the carrier in a hand-off, which calls `close_gates`.

   The function's return, and the next call through a gate, close it too. */
#include "slots.h"

#include "cpython.h"

/* The types are kept alive, because a destructor may drop the last reference to its own. */
static struct {
    PyTypeObject *type;
    void **slot, *gate;
} opened[2];
static int opened_count;
static _Atomic bool is_open; /* It is read without the GIL by threads that signal a condition. */
static _PyFrameEvalFunction displaced_evaluator; /* NULL stands for CPython's own. */

static PyObject *close_and_evaluate(PyThreadState *state, _PyInterpreterFrame *frame, int throwing);

/* This needs no thread state, and so leaves the references to the types to `close_gates`. */
static void close_slots(void) {
    if (!atomic_load_explicit(&is_open, memory_order_relaxed))
        return;
    atomic_store_explicit(&is_open, false, memory_order_relaxed);
    if (*frame_evaluator == close_and_evaluate)
        *frame_evaluator = displaced_evaluator;
    for (int index = 0; index < opened_count; index++) {
        if (*opened[index].slot == behind_gate(opened[index].gate))
            *opened[index].slot = opened[index].gate;
    }
}

void close_gates(void) {
    close_slots();
    while (opened_count)
        Py_DECREF(opened[--opened_count].type);
}

static PyObject *close_and_evaluate(PyThreadState *state, _PyInterpreterFrame *frame,
                                    int throwing) {
    close_slots();
    return displaced_evaluator ? displaced_evaluator(state, frame, throwing)
                               : _PyEval_EvalFrameDefault(state, frame, throwing);
}

/* CPython calls this in place of `pthread_cond_signal`. It signals the GIL's condition at each
   release, and holds the GIL's mutex meanwhile, so no other thread has the GIL yet. */
int signal_condition(pthread_cond_t *condition) {
    if (atomic_load_explicit(&is_open, memory_order_relaxed) && condition == &GIL->cond)
        close_slots();
    return pthread_cond_signal(condition);
}

static void open_slot(const Site *site, PyObject *operand) {
    void **slot = slot_of(Py_TYPE(operand), site->slot);
    if (slot && *slot != (void *)site->entry && behind_gate(*slot) == (void *)site->entry) {
        opened[opened_count].type = (PyTypeObject *)Py_NewRef(Py_TYPE(operand));
        opened[opened_count].slot = slot;
        opened[opened_count++].gate = *slot;
        *slot = (void *)site->entry;
    }
}

static void open_slots(const Site *site, void **arguments) {
    open_slot(site, arguments[0]);
    if (site->signature == OPERATOR && Py_TYPE(arguments[1]) != Py_TYPE(arguments[0]))
        open_slot(site, arguments[1]);
    if (!opened_count)
        return;
    atomic_store_explicit(&is_open, true, memory_order_relaxed);
    /* CPython's own setter would discard compiled code, and no Python code runs under this one. */
    if (*frame_evaluator != close_and_evaluate) {
        displaced_evaluator = *frame_evaluator;
        *frame_evaluator = close_and_evaluate;
    }
}

void *invoke(const Site *site, void **arguments) {
    if (opened_count)
        close_gates();
    if (site->slot)
        open_slots(site, arguments);
    void *result =
        site->entry(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
    if (opened_count)
        close_gates();
    if (used_thread_locals && site->loan != LOAN_THREAD)
        bind_for_thread_locals();
    return result;
}
