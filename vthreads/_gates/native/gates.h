/* Gates, shadows and hand-off: what the files of this folder share.

   A *context* is what a thread looks like from inside: a stack, C thread-locals and a Python thread
   state. A *runner* is a kernel thread. Each pthread has one of each, and here they come apart:
   every context owns exactly one runner, though not always its *home*, the one it was born with.

   A *shadow* is the context of an idle pthread, lent to a virtual thread. A *gate* stands in a
   function pointer that leads into a library, and makes the call as a shadow, but on the caller's
   runner. A call that returns soon has cost two switches of stack. For one that does not, there is
   a *hand-off*: call and carrier go on side by side, on two runners, and the caller parks.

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

#if !defined(__GLIBC__) || !defined(__linux__) || !defined(__x86_64__) || defined(Py_GIL_DISABLED)
#error "The gates need Linux, glibc, x86-64 and the GIL."
#endif
#include "x86_64.h"

#if PY_MINOR_VERSION < 13
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#define Py_IsFinalizing _Py_IsFinalizing
#endif

#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

/* What a library needs of a shadow. */
typedef enum {
    LOAN_NONE,
    LOAN_CALL,   /* any shadow, for the call alone */
    LOAN_THREAD, /* the same shadow for as long as the thread lives */
    LOAN_BY_BODY /* whatever the library of this Cython generator's code needs */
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

enum { ARGUMENTS = 5, TLS_WORDS = 2, TABLE_BITS = 13, TABLE_SIZE = 1 << TABLE_BITS };
enum { IN_SECTION = 256 }; /* what an atomic section adds to `PyThreadState.tracing` */
enum { NO_THREAD = -1 };   /* the `tid` of a record that a fork has left behind */
typedef void *(*Entry)(void *, void *, void *, void *, void *);

typedef struct {
    Entry entry;
    uint8_t signature, loan;
    uint16_t slot; /* for an operator or destructor: its offset in `PyHeapTypeObject` */
} Site;

typedef struct Context Context;
typedef struct Shadow Shadow;

typedef struct Runner {
    _Atomic pid_t tid;           /* 0 while no thread is behind this record */
    Context *owner;              /* guarded by `runners_lock`; read by the runner after its bell */
    _Atomic int bell;            /* a futex: resume the owner */
    Context *left;               /* this field and the next three are the runner's own */
    struct Runner *ring_next;    /* to be rung once `left` is at rest */
    sigset_t mask;               /* its signal mask, while it naps with every signal blocked */
    char *nap_stack;             /* never freed, like the record */
    Context *_Atomic stands_for; /* see credentials.c */
} Runner;

struct Context {
    Registers registers;
    Runner home, *runner; /* `runner` is changed under `runners_lock` */
    _Atomic int at_rest;  /* a futex: `registers` are saved, and no runner is on this stack */
    PyThreadState *state;
    void **tls[TLS_WORDS]; /* the thread-locals in which CPython keeps the current state */
    PyObject *ident;       /* its `pthread_t` */
    int64_t clock_offset;  /* from its runner's processor time to its own */
    Shadow *shadow;        /* the shadow that this is, if any */
    Context *next;         /* in `contexts`, to which records are only ever added */
};

/* An OS thread that calls through gates for virtual threads: a carrier, or a compensating one. */
typedef struct Caller {
    Context context;
    PyObject *carrier;       /* the `Carrier`, if it is one */
    Shadow *recent;          /* the kept shadow that it used last */
    Shadow *_Atomic running; /* its call, while that is on its runner and may be handed off */
    _Atomic long backlog;    /* how many threads were ready when a call last moved */
    Shadow *seen;            /* this field and the next two are the watcher's own */
    uint64_t seen_ticket;
    int64_t seen_at;
    struct Caller *next; /* in `callers`, to which records are only ever added */
} Caller;

/* A call begins INLINE, or PINNED if it cannot be handed off. One compare-and-swap of its ticket
   leaves INLINE: to RETURNED or MOVED by the shadow, or to TAKEN by the watcher. The bits above
   these count calls, so that the watcher cannot take a later call for the one it looked at. */
enum { RETURNED, PINNED, INLINE, MOVED, TAKEN, STAGE_MASK = 7, NEXT_CALL = 8 };

typedef struct {
    const Site *site;
    void *arguments[ARGUMENTS], *result;
    PyObject *sent; /* the second result of a SEND */
    Caller *caller;
    PyObject *task;          /* borrowed; it stays the same while the shadow is kept */
    void *frame, *own_frame; /* the innermost Python frames of the caller and of the idle shadow */
    bool may_hand_off, finished;
    bool has_host;           /* the shadow is in `policy.hosts` */
    bool forked;             /* this is the child of a fork that the call made */
    const void *instruction; /* the one that makes the call */
    int64_t released_at, released_for, clock_at_hand_off, clock_at_end;
    _Atomic int8_t *credit; /* this field and the next two are for keeping.c */
    uint64_t gil_turn;
    int keeps;
    _Atomic bool wants_gil;
    _Atomic int caller_stands_by; /* a futex; see fork.c */
    fenv_t floating_point;
} Call;

/* IDLE and BUSY alternate. ENDING waits for the home runner, and EXITING for the pthread to end. */
typedef enum { UNUSED, IDLE, BUSY, ENDING, EXITING, LEFT_BEHIND } ShadowState;

struct Shadow {
    Context context;
    ShadowState state;
    bool kept;        /* by a thread, until that ends */
    bool soiled;      /* it may hold thread-locals of a thread that could not keep it */
    bool orphaned;    /* its thread has ended in the middle of a call */
    bool forked;      /* it has survived a fork, and has no runner */
    PyObject *claims; /* borrowed: the dict that holds its claim, while it is kept */
    _Atomic uint64_t ticket;
    Call call;
    pthread_t thread;
    void *stack;
    Registers *ender; /* where `shadow_end` waits */
    Shadow *next;     /* in one of shadows.c's lists */
};

static inline int stage_of(const Shadow *shadow) {
    return shadow->ticket & STAGE_MASK;
}

static inline Context *born_with(Runner *runner) {
    return (Context *)((char *)runner - offsetof(Context, home));
}

/* Fibonacci hashing: an index of so many bits. */
static inline size_t scatter(uint64_t key, int bits) {
    return key * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
}

/* One place in C may be quick for one line of Python and slow for another. Collisions cost time. */
static inline size_t index_for(const void *place, const Call *call) {
    return scatter((uintptr_t)place * 31 + (uintptr_t)call->instruction, TABLE_BITS);
}

/* What Python has provided. See `vthreads/_core/shadows.py`. */
typedef struct {
    PyObject *hosts, *current_greenlet, *park, *finish, *warn, *interrupt_due;
    Py_ssize_t most_kept, most_shadows, cores;
    _Atomic int64_t time_slice;
} Policy;

/* The attributes of the runtime's objects that are read here, and the key of a thread's claim. */
typedef struct {
    PyObject *task, *carrier, *ready, *parent, *thread_state, *tripwire, *displaced, *shadow;
    PyObject *interruption, *scopes;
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
void close_gates(void);
void *invoke(const Site *site, void **arguments);
void *enter_gate(void *first, void *second, void *third, void *fourth, void *fifth, int index);

/* objects.c */
void **slot_of(PyTypeObject *type, size_t slot);
bool is_cython_function(PyObject *object);
void gate_calls(PyTypeObject *type, Loan loan);
void gate_object(PyObject *object);
void keep_hashes(void);

/* imports.c */
Method record_into, stand_in;
void *call_maker(const Site *site, void **arguments);

/* calls.c */
extern THREAD_LOCAL bool is_platform_thread;
void *call_through(PyThreadState *state, const Site *site, void **arguments);
void *call_as_shadow(Shadow *shadow, PyObject **sent);
void serve_calls(Shadow *shadow);

/* shadows.c */
extern THREAD_LOCAL Shadow *this_shadow;
extern Py_ssize_t shadow_count, kept_count;
void shadow_end(Shadow *shadow);
Shadow *shadow_new(void);
Shadow *shadow_kept_by(PyThreadState *state);
void shadow_keep(Shadow *shadow);
Shadow *shadow_borrow(Loan loan, PyObject *task);
void shadow_release(Shadow *shadow, bool was_handed_off);
void shadows_after_fork(Shadow *survivor);

/* hand_off.c */
extern _Atomic long hand_offs;
extern int calls_away; /* those whose callers are parked */
void note_duration(Call *call);
bool is_expected_to_leave(const Call *call);
Runner *take_carrier(Shadow *shadow, uint64_t ticket);
bool move_call(Shadow *shadow);
PyThreadState *release_gil(void);
void retake_gil(PyThreadState *state);
void finish_handed_off(Shadow *shadow);
void await_handed_off(Shadow *shadow, bool in_section);

/* keeping.c */
extern _Atomic uint64_t gil_turn;
bool keep_gil(Shadow *shadow, const void *place);
bool has_kept_gil(Shadow *shadow, bool was_brief);
void revoke_gil(uint64_t turn, bool has_forked);

/* watcher.c */
extern THREAD_LOCAL Caller *this_caller;
extern bool watcher_started;
void rouse_watcher(void);
Caller *caller_new(void);
void watcher_after_fork(void);

/* runners.c */
extern Context *_Atomic contexts;
extern pthread_mutex_t runners_lock;
int64_t read_clock(clockid_t clock);
int64_t runner_clock(const Runner *runner);
void futex_wait(_Atomic int *word, int value);
void futex_wake(_Atomic int *word);
void *context_new(size_t size);
Context *context_of(const void *thread_pointer);
void context_bind(Context *context);
void runner_ring(Runner *runner);
void context_rest(Context *context, Runner *on, Runner *ring_next);
void context_arrive(Context *context);
void context_await_rest(Context *context);
void runners_exchange(Context *first, Context *second);
void carrier_go_home(Context *carrier, Context *shadow);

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
PyObject *ask_policy(PyObject *function, PyObject *const *arguments, size_t count);
bool call_policy(PyObject *function, PyObject *const *arguments, size_t count);
void state_unlist(PyThreadState *state);
void state_rebind(PyThreadState *state);
void state_become_main(PyThreadState *state);

/* credentials.c */
bool guard_credentials(void);

/* fork.c */
Method prepare_fork, stand_by, dismiss_caller;
void adopt_child(Shadow *shadow);
bool guard_forks(void);

/* module.c */
extern Policy policy;
extern Names names;
extern PyInterpreterState *interpreter;
Context *context_named(PyObject *ident);
PyObject *peek(PyObject *owner, PyObject *name);

#pragma GCC visibility pop
