/* Noticing that a library which keeps state has been entered by way of one that does not.

   NumPy borrows a shadow for each call, but a ufunc's loop may be another library's, such as one
   that numba has compiled. No gate lies between the two. So we hook the functions through
   which such a library reaches its thread-locals, and a thread that uses them on a borrowed shadow
   is bound to it as the call returns.

   A variable is reached either through `__tls_get_addr`, or through the *resolver* that the dynamic
   linker has put in its TLS descriptor. The second is the default on aarch64. */
#include "slots.h"

THREAD_LOCAL bool used_thread_locals;
void *_Atomic displaced_resolvers[RESOLVER_COUNT]; /* glibc has fewer; each is set only once */

extern void *__tls_get_addr(void *index);

/* These three may be called without the GIL. */

void *find_thread_local(void *index) {
    used_thread_locals = true;
    return __tls_get_addr(index);
}

int set_specific(pthread_key_t key, const void *value) {
    used_thread_locals = true;
    return pthread_setspecific(key, value);
}

int set_tss(Py_tss_t *key, void *value) {
    used_thread_locals = true;
    return PyThread_tss_set(key, value);
}

/* watch_descriptor(address): hook its resolver, which is its first word. */
PyObject *watch_descriptor(PyObject *Py_UNUSED(module), PyObject *address) {
    void **where = PyLong_AsVoidPtr(address);
    if (!where)
        return NULL;
    for (int index = 0; index < RESOLVER_COUNT; index++) {
        void *ours = resolvers + index * RESOLVER_SIZE;
        if (!displaced_resolvers[index])
            displaced_resolvers[index] = *where;
        if (*where == displaced_resolvers[index])
            store_pointer(where, ours, false);
        if (*where == ours)
            break;
    }
    Py_RETURN_NONE;
}

static void *do_nothing(void) {
    return NULL;
}

/* Passing through a gate of a library that keeps state is what binds a thread. */
void bind_for_thread_locals(void) {
    static const Site site = {.entry = (Entry)(void *)do_nothing, .loan = LOAN_THREAD};
    if (this_shadow) {
        Aside aside = step_aside(PyThreadState_Get());
        call_through(aside.state, &site, (void *[ARGUMENTS]){NULL});
        step_back(&aside);
    }
}
