/* CPython's private headers, for the files that need them, under the names of the newest. */
#pragma once
#include "gates.h"

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wsign-compare"
#include <internal/pycore_ceval.h>
#include <internal/pycore_frame.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#endif
#pragma GCC diagnostic pop

#if PY_MINOR_VERSION >= 13
#define FRAME(state) ((state)->current_frame)
#define IS_ASKED_FOR_GIL(state) _Py_eval_breaker_bit_is_set(state, _PY_GIL_DROP_REQUEST_BIT)
#else
#define IS_ASKED_FOR_GIL(state) _Py_atomic_load_relaxed(&(state)->interp->ceval.gil_drop_request)
#define FRAME(state) ((state)->cframe->current_frame)
#define instr_ptr prev_instr
#endif
#if PY_MINOR_VERSION == 11
#define py_recursion_remaining recursion_remaining
#define py_recursion_limit recursion_limit
#define autoTSSkey gilstate.autoTSSkey
#define GIL (&_PyRuntime.ceval.gil)
#else
#define GIL (interpreter->ceval.gil)
#endif

/* layout.c finds these, since they differ between the releases or builds of one Python. */
extern _PyFrameEvalFunction *frame_evaluator; /* the interpreter's field `eval_frame` */
extern ptrdiff_t state_growth;                /* how much longer `PyThreadState` is than as built */
extern Py_ssize_t lazy_imports_word;
#define PRIVATE(state) ((_PyThreadStateImpl *)((char *)(state) + state_growth))
