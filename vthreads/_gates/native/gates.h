/* What the files of this folder share. `vthreads/_gates/__init__.py` follows a call through them.

   A pthread has two halves. Its *context* is what it looks like from inside: a stack, C
   thread-locals and a Python thread state. Its *kernel thread* has the id, the signal mask and the
   priority. A *shadow* is a pthread that is lent to a virtual thread, and its halves never part.
   Those of a *caller*, which is a carrier or a compensating one, do: its context travels to a
   shadow's kernel thread, and is that shadow's *guest* until it goes *home*.

   A field is guarded by the GIL unless its comment says otherwise. Atomics are sequentially
   consistent, except where a weaker order is written out. */
#pragma once

#define Py_BUILD_CORE_MODULE
#include <Python.h>

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#if !defined(__GLIBC__) || !defined(__linux__) || defined(Py_GIL_DISABLED)
#error "The gates need Linux, glibc and the GIL."
#endif
#include "processor.h"

#if PY_MINOR_VERSION < 13
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#define Py_IsFinalizing _Py_IsFinalizing
#endif

#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

/* What a library needs of a shadow. */
typedef enum {
    LOAN_NONE,
    LOAN_CALL,       /* any shadow, for the call alone */
    LOAN_THREAD,     /* the same shadow for as long as the thread lives */
    LOAN_BY_BODY,    /* whatever the library of this Cython generator's code needs */
    LOAN_SETTINGS,   /* any kernel thread that has the thread's mask, affinity and priority */
    LOAN_BY_ADDRESS, /* whatever this function of ctypes needs */
    LOAN_RESIDENT    /* as LOAN_THREAD, and the thread resides on the shadow from then on */
} Loan;

/* What a gate must know about the function behind it. */
typedef enum {
    PLAIN,
    VECTOR,          /* (self, array, count) */
    VECTOR_KEYWORDS, /* (self, array, count, names) */
    VECTOR_METHOD,   /* (self, class, array, count, names) */
    SEND,            /* (self, value, where to put the result) */
    STATUS,          /* returns an integer, which is -1 for an exception */
    ANCHORED,        /* never handed off if its second argument is on the caller's stack */
    ANCHORED_STATUS, /* both of those */
    RELEASE_BUFFER,  /* anchored, and cannot fail */
    OPERATOR,        /* may look for itself in its operands' types */
    DESTRUCTOR,      /* may look for itself in its object's type, and never takes a new shadow */
    MAKES_FIRST,     /* these three are functions of CPython that a library calls; see imports.c */
    MAKES_SECOND,
    MAKES_RESULT
} Signature;

enum { ARGUMENTS = 5, TLS_WORDS = 2 };
enum { IN_SECTION = 256 }; /* what an atomic section adds to `PyThreadState.tracing` */
enum { NO_THREAD = -1 };   /* the `tid` of a record that a fork has left behind */
typedef void *(*Entry)(void *, void *, void *, void *, void *);

typedef struct {
    Entry entry;
    uint8_t signature, loan;
    uint16_t slot; /* for an operator or destructor: its offset in `PyHeapTypeObject` */
} Site;

typedef struct Shadow Shadow;

typedef struct {
    Registers registers; /* valid while the context is suspended */
    PyThreadState *state;
    void **tls[TLS_WORDS]; /* the thread-locals in which CPython keeps the current state */
    pthread_t pthread;
    PyObject *ident;   /* the same, for Python */
    _Atomic pid_t tid; /* of its own kernel thread; 0 while the record is unused */
    _Atomic int bell;  /* a futex, on which that kernel thread waits while it has no work */
} Context;

/* Its record is reused but never freed, so any thread may read it. */
typedef struct Caller {
    Context context;
    PyObject *carrier;        /* the `Carrier`, if it is one */
    Shadow *_Atomic visiting; /* NULL at home; set by the kernel thread that resumes the context */
    long journeys;
    pid_t kernel_id; /* of the kernel thread that it last arrived on */
    bool is_timed;
    int64_t clock_offset; /* from that kernel thread's processor time to the caller's own */
    /* While the context is away, its home waits on this stack with every signal blocked. */
    char *waiting_stack;
    _Atomic bool is_away;
    sigset_t mask;              /* the home's signal mask, kept here meanwhile */
    Context *next_stop;         /* whose bell the home rings once the context has left it */
    Shadow *_Atomic stands_for; /* see `on_setxid` */
    Shadow *_Atomic running;    /* its call, while that may be handed off */
    _Atomic long backlog;       /* how many threads were ready when a call last sent it home */
    Shadow *seen;               /* this field and the next two are the watcher's own */
    uint64_t seen_ticket;
    int64_t seen_at;
    struct Caller *next; /* in `callers` */
} Caller;

/* A call begins INLINE, or PINNED if it cannot be handed off. One compare-and-swap of its ticket
   leaves INLINE: to RETURNED by the shadow, or to HANDED_OFF by the shadow or the watcher. The bits
   above these count calls, so that the watcher cannot take a later call for the one it saw. */
enum { RETURNED, PINNED, INLINE, HANDED_OFF, STAGE_MASK = 3, NEXT_CALL = 4 };

typedef struct {
    const Site *site;
    void *arguments[ARGUMENTS], *result;
    PyObject *sent; /* the second result of a SEND */
    Caller *caller;
    PyObject *task;          /* borrowed; it stays the same while the shadow is bound */
    const void *instruction; /* the one that makes the call */
    /* The innermost Python frames of the caller, of the idle shadow, and as the GIL was released */
    void *frame, *own_frame, *released_frame;
    bool may_hand_off, finished;
    bool has_host;    /* the shadow is in `policy.hosts` */
    bool takes_turns; /* its callbacks may run only while they have the carrier */
    bool forked;      /* this is the child of a fork that the call made */
    int64_t released_at, released_for, clock_at_hand_off;
    _Atomic bool wants_gil;
    fenv_t floating_point;
} Call;

/* UNUSED ──start──► BUSY ◄──► IDLE; either ──► ENDING ──► UNUSED; any ──fork──► LEFT_BEHIND */
typedef enum { UNUSED, IDLE, BUSY, ENDING, LEFT_BEHIND } ShadowState;

/* The value of `Task.shadow`. It outlives the shadow, to tell an ended thread's id. */
typedef struct {
    PyObject ob_base;
    Shadow *shadow;
    pid_t native_id;
} Binding;

/* Its record is reused but never freed, so any thread may read it. */
struct Shadow {
    Context context;
    ShadowState state;
    pthread_t thread;
    _Atomic int has_started; /* a futex, on which its starter waits */
    Caller *guest;           /* the caller that is on its kernel thread, or on the way there */
    Context *next_stop;      /* whose bell it rings once the guest has left */
    Binding *binding;        /* NULL unless it is bound to a thread */
    PyObject *claims;        /* borrowed: the dict that holds that thread's claim */
    bool is_resident;   /* the thread runs all its code on this kernel thread, and not just calls */
    int turns_expected; /* for so many more turns, the thread is expected to make a call */
    bool orphaned;      /* the thread has ended in the middle of a call */
    bool forked;        /* it has survived a fork, so its guest has no home */
    PyObject *threads_greenlet, *main_greenlet; /* borrowed; see greenlets.c */
    uint64_t context_version; /* that of its caller's state, as its last call ended */
    _Atomic uint64_t ticket;
    Call call;
    Shadow *next_spare; /* in one of shadows.c's lists */
    Shadow *next;       /* in `shadows` */
};

/* `PyErr_Occurred`, without its search for the current thread state. */
static inline bool has_error(const PyThreadState *state) {
#if PY_MINOR_VERSION == 11
    return state->curexc_type;
#else
    return state->current_exception;
#endif
}

static inline int stage_of(const Shadow *shadow) {
    return shadow->ticket & STAGE_MASK;
}

/* Fibonacci hashing: an index of so many bits. */
static inline size_t scatter(uint64_t key, int bits) {
    return key * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
}

/* What Python has provided. See `vthreads/_core/blocking_calls/shadows.py`. */
typedef struct {
    PyObject *hosts, *interrupt_due, *park, *take_turn, *finish, *inherit, *await_end, *adopt_child;
    Py_ssize_t most_in_use;  /* `max_shadows`; if it is 0, no thread is bound */
    Py_ssize_t most_shadows; /* what the operating system has room for */
    Py_ssize_t cores;
    Py_ssize_t task_offset; /* of the slot `Host.task` */
    _Atomic int64_t time_slice;
    bool mask_has_changed; /* the runtime's threads no longer have the mask that they began with */
} Policy;

/* The attributes of the runtime's objects that are used here, and the key of a thread's claim. */
typedef struct {
    PyObject *task, *carrier, *ready, *queues, *unstarted, *thread_state, *preemption_hook;
    PyObject *displaced, *interruption, *scopes, *shadow, *kernel_settings, *claim;
} Names;

typedef struct {
    PyThreadState *state;
    PyObject *error[3];
} Aside;

typedef PyObject *Method(PyObject *module, PyObject *arguments); /* what Python calls */

#pragma GCC visibility push(hidden)

/* sites.c */
extern int site_count;
Method add_code;
Loan loan_at(const void *function);
void *behind_gate(void *pointer);
void store_pointer(void **where, void *value, bool stays_writable);
void gate_pointer(void *pointer, Signature signature, size_t slot, Loan loan);
void *enter_gate(void *first, void *second, void *third, void *fourth, void *fifth, int index);

/* slots.c */
void close_gates(void);
void *invoke(const Site *site, void **arguments);

/* objects.c */
void gate_method(PyMethodDef *method, Loan loan);
void **slot_of(PyTypeObject *type, size_t slot);
bool is_cython_function(PyObject *object);
void gate_calls(PyTypeObject *type, Loan loan);
void gate_object(PyObject *object);
void keep_hashes(void);

/* imports.c */
Method record_into, hook_import;
void *call_maker(const Site *site, void **arguments);

/* thread_locals.c */
Method watch_descriptor;

/* calls.c */
extern THREAD_LOCAL bool is_platform_thread;
Method visit;
bool become_caller(void);
void visit_bound(Shadow *shadow);
void *call_through(PyThreadState *state, const Site *site, void **arguments);
void *call_as_shadow(Shadow *shadow, PyObject **sent);
bool serve_call(Shadow *shadow);

/* travel.c */
extern THREAD_LOCAL Caller *this_caller;
extern Caller *_Atomic callers;
int64_t read_clock(clockid_t clock);
int64_t processor_time_of(pid_t tid);
void futex_wait(_Atomic int *word, int value);
void futex_wake(_Atomic int *word);
void ring(Context *context);
void await_bell(Context *context);
void context_adopt(Context *context);
Caller *caller_new(void);
void leave_home(Caller *caller, Context *next_stop);
void reopen_home(Caller *caller);
void note_arrival(Caller *caller);
void travel(Caller *caller, Shadow *to);
void go_home(void);
void host_guest(Shadow *shadow);

/* shadows.c */
extern THREAD_LOCAL Shadow *this_shadow;
extern Shadow *shadows;
extern PyObject *shadows_by_ident;
extern Py_ssize_t shadow_count, in_use_count;
Method join_shadow;
Shadow *shadow_new(void);
Shadow *shadow_borrow(PyObject *task);
void shadow_release(Shadow *shadow);
void shadow_vacated(Shadow *shadow);
void shadow_end(Shadow *shadow);
Shadow *shadow_named(PyObject *ident);
void shadows_after_fork(Shadow *survivor);

/* binding.c */
extern PyTypeObject BindingType;
extern Py_ssize_t bound_count;
Shadow *shadow_bound_to(PyThreadState *state);
bool shadow_keep(Shadow *shadow);
bool has_own_settings(PyObject *task);

/* hand_off.c */
extern _Atomic long hand_offs;
extern int calls_away; /* those whose callers are parked */
void note_duration(Call *call);
bool is_expected_to_leave(const Call *call);
bool send_home(Shadow *shadow, uint64_t ticket);
PyThreadState *release_gil(void);
void retake_gil(PyThreadState *state);
PyGILState_STATE ensure_gil(void);
void finish_handed_off(Shadow *shadow);
void await_handed_off(Shadow *shadow, bool in_section);

/* watcher.c */
void rouse_watcher(void);
int start_watcher(void);
void await_watcher(void);
void watcher_after_fork(void);

/* keys.c */
void probe_keys(void);
void note_keys(void);
void grant_keys(void);

/* greenlets.c */
bool follow_greenlets(void);
PyObject *threads_greenlet(bool *is_in_older_greenlet);

/* layout.c */
const char *layout_probe(void);

/* gil.c */
const char *gil_probe(void);
void gil_bind(Context *context);
void set_attached(Context *context, bool attached);
void pass_gil(Context *from, Context *to);
bool has_released_gil(const Shadow *shadow);

/* thread_state.c */
PyThreadState *state_new(void);
void state_renumber(PyThreadState *state);
const void *calling_instruction(PyThreadState *state);
void lend_thread(Shadow *lent);
void return_thread(Shadow *lent);
void **save_links(const Shadow *lent);
void restore_links(void **links);
Aside step_aside(PyThreadState *state);
void step_back(const Aside *aside);
bool is_in_callback(const Shadow *shadow);
void *innermost_frame(PyThreadState *state);
PyObject *ask_policy(PyObject *function, PyObject *const *arguments, size_t count);
bool call_policy(PyObject *function, PyObject *const *arguments, size_t count);
void state_unlist(PyThreadState *state);
void state_resume_as_main(PyThreadState *state);
void state_become_main(PyThreadState *state);

/* signals.c */
Method share_mask, send_signal;
bool guard_signals(void);

/* handlers.c */
typedef void (*Handler)(int, siginfo_t *, void *);
void find_interpreter(void);
bool is_in_interpreter(const void *code);
void relay_handlers(void);

/* foreign.c */
void find_changing_functions(void);
Loan loan_of_foreign(PyObject *function);

/* fork.c */
Method await_caller, stand_by, dismiss_caller;
void adopt_child(Shadow *shadow);
bool guard_forks(void);

/* module.c */
extern Policy policy;
extern Names names;
extern PyInterpreterState *interpreter;
PyObject *peek(PyObject *owner, PyObject *name);

#pragma GCC visibility pop
