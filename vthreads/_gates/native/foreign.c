/* What a call through ctypes needs, which only the address of its function can tell. */
#include "gates.h"

#include <dlfcn.h>

/* These change the kernel thread in ways that Python code can tell, as `os.setns` does. */
static const char *const changing_names[] = {"setns",
                                             "unshare",
                                             "setfsuid",
                                             "setfsgid",
                                             "capset",
                                             "prctl",
                                             "syscall",
                                             "nice",
                                             "setpriority",
                                             "sched_setaffinity",
                                             "pthread_setaffinity_np",
                                             "sigprocmask",
                                             "pthread_sigmask"};
static void *changing[sizeof changing_names / sizeof *changing_names];

void find_changing_functions(void) {
    for (size_t index = 0; index < Py_ARRAY_LENGTH(changing); index++)
        changing[index] = dlsym(RTLD_DEFAULT, changing_names[index]);
}

/* The first field of a ctypes object points to its data, which here is the function's address. */
Loan loan_of_foreign(PyObject *function) {
    void *address = **(void ***)(function + 1);
    if (!address || is_in_interpreter(address))
        return LOAN_NONE; /* CPython's own functions must see the caller's thread state */
    for (size_t index = 0; index < Py_ARRAY_LENGTH(changing); index++) {
        if (address == changing[index])
            return LOAN_RESIDENT;
    }
    return LOAN_THREAD;
}
