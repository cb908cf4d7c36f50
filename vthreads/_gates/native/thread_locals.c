/* Noticing that a library which keeps state has been entered by way of one that does not.

   NumPy borrows a shadow for each call, but a ufunc's loop may be another library's, such as one
   that numba has compiled. No gate lies between the two. So we stand in for the functions through
   which such a library reaches its thread-locals, and a thread that uses them on a borrowed shadow
   is bound to it as the call returns. */
#include "slots.h"

THREAD_LOCAL bool used_thread_locals;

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
