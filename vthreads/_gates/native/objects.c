/* Finding the function pointers that CPython holds in an object, and gating them.

   Traversing, clearing, allocating and freeing are never gated: the collector does those on any
   thread, and libraries compare those slots. `vthreads/_gates/audit.py` checks the outcome. */
#include "gates.h"

#define SLOT(name) offsetof(PyHeapTypeObject, name)

static const size_t type_slots[] = {
    SLOT(ht_type.tp_getattr),     SLOT(ht_type.tp_setattr),  SLOT(ht_type.tp_repr),
    SLOT(ht_type.tp_hash),        SLOT(ht_type.tp_call),     SLOT(ht_type.tp_str),
    SLOT(ht_type.tp_getattro),    SLOT(ht_type.tp_setattro), SLOT(ht_type.tp_iter),
    SLOT(ht_type.tp_richcompare), SLOT(ht_type.tp_iternext), SLOT(ht_type.tp_descr_get),
    SLOT(ht_type.tp_descr_set),   SLOT(ht_type.tp_init),     SLOT(ht_type.tp_new),
    SLOT(ht_type.tp_del),         SLOT(ht_type.tp_finalize), SLOT(ht_type.tp_vectorcall)};

/* A slot goes by its offset in a heap type, as in CPython. NULL if the type lacks its table. */
void **slot_of(PyTypeObject *type, size_t slot) {
    char *table = (char *)type;
    size_t start = 0;
    if (slot >= SLOT(as_buffer))
        table = (char *)type->tp_as_buffer, start = SLOT(as_buffer);
    else if (slot >= SLOT(as_sequence))
        table = (char *)type->tp_as_sequence, start = SLOT(as_sequence);
    else if (slot >= SLOT(as_mapping))
        table = (char *)type->tp_as_mapping, start = SLOT(as_mapping);
    else if (slot >= SLOT(as_number))
        table = (char *)type->tp_as_number, start = SLOT(as_number);
    else if (slot >= SLOT(as_async))
        table = (char *)type->tp_as_async, start = SLOT(as_async);
    return table ? (void **)(table + slot - start) : NULL;
}

static Signature signature_of(size_t slot) {
    switch (slot) {
    case SLOT(ht_type.tp_dealloc):
    case SLOT(ht_type.tp_del):
    case SLOT(ht_type.tp_finalize):
        return DESTRUCTOR;
    case SLOT(ht_type.tp_getattr):
        return ANCHORED;
    case SLOT(ht_type.tp_setattr):
    case SLOT(as_buffer.bf_getbuffer):
        return ANCHORED_STATUS;
    case SLOT(as_buffer.bf_releasebuffer):
        return RELEASE_BUFFER;
    case SLOT(ht_type.tp_setattro):
    case SLOT(ht_type.tp_hash):
    case SLOT(ht_type.tp_descr_set):
    case SLOT(ht_type.tp_init):
    case SLOT(as_number.nb_bool):
    case SLOT(as_mapping.mp_length):
    case SLOT(as_mapping.mp_ass_subscript):
    case SLOT(as_sequence.sq_length):
    case SLOT(as_sequence.sq_ass_item):
    case SLOT(as_sequence.sq_contains):
        return STATUS;
    case SLOT(ht_type.tp_vectorcall):
        return VECTOR_KEYWORDS;
    case SLOT(as_async.am_send):
        return SEND;
    case SLOT(ht_type.tp_richcompare):
    case SLOT(as_number.nb_add)... SLOT(as_number.nb_power):
    case SLOT(as_number.nb_lshift)... SLOT(as_number.nb_or):
    case SLOT(as_number.nb_inplace_add)... SLOT(as_number.nb_inplace_true_divide):
    case SLOT(as_number.nb_matrix_multiply)... SLOT(as_number.nb_inplace_matrix_multiply):
        return OPERATOR;
    default:
        return PLAIN;
    }
}

static void gate_slot(void **where, size_t slot, Loan loan) {
    Signature signature = signature_of(slot);
    gate_pointer(where, signature, signature >= OPERATOR ? slot : 0, loan);
}

void gate_method(PyMethodDef *method, Loan loan) {
    int flags = method->ml_flags;
    Signature signature = !(flags & METH_FASTCALL) ? PLAIN
                          : flags & METH_METHOD    ? VECTOR_METHOD
                          : flags & METH_KEYWORDS  ? VECTOR_KEYWORDS
                                                   : VECTOR;
    gate_pointer(&method->ml_meth, signature, 0, loan);
}

/* Cython's modules share their classes of functions and generators, and the code of those classes
   lies in whichever module came first. So only an instance tells which library it leads into. */
static bool is_shared_by_cython(const PyTypeObject *type) {
    return !strncmp(type->tp_name, "_cython_", 8) || strstr(type->tp_name, "cython_function");
}

bool is_cython_function(PyObject *object) {
    return Py_TYPE(object)->tp_descr_get && strstr(Py_TYPE(object)->tp_name, "cython_function");
}

static void gate_cython_generators(PyTypeObject *type) {
    const size_t slots[] = {SLOT(ht_type.tp_iternext), SLOT(as_async.am_send),
                            SLOT(ht_type.tp_finalize)};
    if (!type->tp_finalize && !type->tp_iternext)
        return;
    for (size_t index = 0; index < Py_ARRAY_LENGTH(slots); index++)
        gate_slot(slot_of(type, slots[index]), slots[index], LOAN_BY_BODY);
    for (PyMethodDef *method = type->tp_methods; method && method->ml_name; method++)
        gate_method(method, LOAN_BY_BODY);
}

static void gate_members(PyObject *members) {
    PyObject *member;
    for (Py_ssize_t at = 0; members && PyDict_Next(members, &at, NULL, &member);) {
        if (!PyType_Check(member) && !PyModule_Check(member))
            gate_object(member);
    }
}

static void gate_type(PyTypeObject *type) {
    if (is_shared_by_cython(type))
        return gate_cython_generators(type);
    /* Each instance would hold a pointer of its own, and instances are made at any time. Without
       the flag they are all called through `tp_call`. */
    void *call = behind_gate(type->tp_call);
    bool holds_pointers =
        call && type->tp_vectorcall_offset && !PyType_IsSubtype(type, &PyType_Type);
    for (PyTypeObject *base = type; holds_pointers && base && behind_gate(base->tp_call) == call;
         base = base->tp_base) {
        Loan loan =
            Py_MAX(loan_at(behind_gate(base->tp_dealloc)), loan_at(behind_gate(base->tp_new)));
        if (loan || (loan = loan_at(call)))
            gate_calls(type, loan);
    }
    /* Destroying an array or a scalar only frees memory, and would double the cost of a sum. */
    bool holds_data = type->tp_as_buffer && type->tp_as_buffer->bf_getbuffer &&
                      type->tp_as_number && type->tp_as_number->nb_multiply;
    if (!holds_data)
        gate_slot((void **)&type->tp_dealloc, SLOT(ht_type.tp_dealloc), LOAN_NONE);
    for (size_t index = 0; index < Py_ARRAY_LENGTH(type_slots); index++)
        gate_slot(slot_of(type, type_slots[index]), type_slots[index], LOAN_NONE);
    for (size_t slot = SLOT(as_async); slot < SLOT(ht_name); slot += sizeof(void *))
        gate_slot(slot_of(type, slot), slot, LOAN_NONE);
    for (PyMethodDef *method = type->tp_methods; method && method->ml_name; method++)
        gate_method(method, LOAN_NONE);
    gate_members(type->tp_dict);
}

void gate_calls(PyTypeObject *type, Loan loan) {
    gate_pointer(&type->tp_call, PLAIN, 0, loan);
    type->tp_flags &= ~Py_TPFLAGS_HAVE_VECTORCALL;
}

/* It runs no Python code, and leaves alone what is gated or leads into no gated library. */
void gate_object(PyObject *object) {
    if (PyType_Check(object)) {
        gate_type((PyTypeObject *)object);
    } else if (Py_IS_TYPE(object, &PyMethodDescr_Type) ||
               Py_IS_TYPE(object, &PyClassMethodDescr_Type)) {
        gate_method(((PyMethodDescrObject *)object)->d_method, LOAN_NONE);
    } else if (Py_IS_TYPE(object, &PyGetSetDescr_Type)) {
        gate_pointer(&((PyGetSetDescrObject *)object)->d_getset->get, PLAIN, 0, LOAN_NONE);
        gate_pointer(&((PyGetSetDescrObject *)object)->d_getset->set, STATUS, 0, LOAN_NONE);
    } else if (Py_IS_TYPE(object, &PyWrapperDescr_Type)) {
        PyWrapperDescrObject *wrapper = (PyWrapperDescrObject *)object;
        size_t slot = wrapper->d_base->offset;
        void **in_type = slot_of(PyDescr_TYPE(wrapper), slot);
        if (in_type && behind_gate(*in_type) == wrapper->d_wrapped)
            wrapper->d_wrapped = *in_type;
        if (!is_shared_by_cython(PyDescr_TYPE(wrapper)))
            gate_slot(&wrapper->d_wrapped, slot, LOAN_NONE);
    } else if (PyCFunction_Check(object) || is_cython_function(object)) {
        /* Under the limited API Cython's field is a built-in function instead. Where the entry
           point would be, that has its type, which is in no gated library. */
        gate_method(((PyCFunctionObject *)object)->m_ml, LOAN_NONE);
    } else if (PyModule_Check(object)) {
        gate_members(PyModule_GetDict(object));
    }
}

/* A built-in function's hash comes from its entry point, and it may be a key in a dict already. */
static hashfunc hash_in_cpython;

static Py_hash_t hash_as_before(PyObject *function) {
    PyCFunctionObject copy = *(PyCFunctionObject *)function;
    PyMethodDef method = {.ml_meth = (PyCFunction)behind_gate(copy.m_ml->ml_meth)};
    copy.m_ml = &method;
    return hash_in_cpython((PyObject *)&copy);
}

void keep_hashes(void) {
    hash_in_cpython = PyCFunction_Type.tp_hash;
    PyCFunction_Type.tp_hash = PyCMethod_Type.tp_hash = hash_as_before;
}
