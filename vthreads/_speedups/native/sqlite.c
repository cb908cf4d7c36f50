/* `ConnectionState.call`, for a quick statement on a connection that has none of the user's
   functions. See `_adapters/sqlite_state.py`. */
#include "fast.h"

#define SQLITE_BUSY 5

static bool is_ready(PyObject *state) {
    return PEEK(state, ConnectionState_in_place) == Py_True &&
           PEEK(state, ConnectionState_compensates) == Py_False &&
           PEEK(state, ConnectionState_has_callbacks) == Py_False &&
           PEEK(state, ConnectionState_is_calling_in_place) == Py_False;
}

/* If the exception that is being raised says that the database is locked, clear it. */
static bool clear_if_busy(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Owned code = PyObject_GetAttrString(error, "sqlite_errorcode");
    bool is_busy = code && (size_from(code) & 0xFF) == SQLITE_BUSY;
    PyErr_Restore(type, error, traceback);
    if (is_busy)
        PyErr_Clear();
    return is_busy;
}

/* The arguments are the state, the connection, the pace, the function and its arguments. */
static PyObject *call_in_place(const Call *call) {
    PyObject *state = call->args[0], *args = call->args[4];
    if (!is_ready(state))
        return DECLINED;
    Call inner = {call->state,   call->args[3], NULL, &PyTuple_GET_ITEM(args, 0),
                  Py_SIZE(args), NULL};
    SET(state, ConnectionState_is_calling_in_place, Py_True);
    PyObject *result = call_if_quick(&inner, call->args[2]);
    SET(state, ConnectionState_is_calling_in_place, Py_False);
    bool may_wait = !result && size_from(PEEK(state, ConnectionState_timeout)) > 0;
    return may_wait && clear_if_busy() ? DECLINED : result;
}

PyObject *direct_sqlite(const Call *call) {
    Caller caller;
    if (call->args[2] == Py_None || !find_caller(&caller, CARRIER))
        return DECLINED;
    PyObject *owner = PEEK(call->args[0], ConnectionState_owner);
    PyObject *turn = PEEK(call->args[0], ConnectionState_turn);
    int may_call = owner == Py_None
                       ? take(turn, caller.task)
                       : PyObject_RichCompareBool(owner, PEEK(caller.task, Task_ident), Py_EQ);
    PyObject *result = may_call < 0 ? NULL : may_call ? call_in_place(call) : DECLINED;
    if (may_call > 0 && owner == Py_None && release_reentrant(&caller, turn) < 0)
        Py_CLEAR(result);
    forget_caller(&caller);
    return result;
}
