/* What the fast paths share. The Python is complete, and is the specification.

   A fast path does the common case of one Python function, on the same objects. For anything else
   it returns `DECLINED`, with those objects in a state from which the Python function can begin.

   It runs with no hook set or running, with room to call Python, and inside an atomic section. It
   waits only on a `Carrier`, where no signal handler runs. So the only exceptions that it meets are
   a lack of memory and one that is thrown into its greenlet. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <structmember.h>

/* The `__slots__` that are read or written, by class. */
// clang-format off
#define FIELDS(X) \
    X(Task, args) X(Task, carrier) X(Task, daemon) X(Task, fn) X(Task, greenlet) X(Task, ident) \
    X(Task, interruption) X(Task, joiners) X(Task, registry) X(Task, scopes) X(Task, since) \
    X(Task, state) X(Task, target) X(Task, thread) X(Task, waiter) X(Task, dictionary) \
    X(Task, sentinel) X(Task, shadow) X(Task, kernel_settings) \
    X(Host, ready) X(Host, sleeping) X(Host, state) X(Host, task) \
    X(Carrier, hub) X(Carrier, hub_due) X(Carrier, idle_task) X(Carrier, idle_workers) \
    X(Carrier, mounted_at) X(Carrier, pool) X(Carrier, queues) X(Carrier, reactor) \
    X(Carrier, registry) X(Carrier, timers) X(Carrier, keeps_children) \
    X(Reactor, epoll) X(Reactor, sent_on) X(Reactor, table) \
    X(RunQueues, preempted) X(RunQueues, unstarted) X(RunQueues, yielded) \
    X(Waiter, deadline) X(Waiter, host) X(Waiter, on) X(Waiter, ticket) X(Waiter, value) \
    X(BaseLock, _state) X(BaseLock, _waiters) X(ReentrantLock, _depth) \
    X(Guard, entrant) X(Guard, lines) \
    X(Channel, _buffer) X(Channel, _capacity) X(Channel, _closed) X(Channel, _lock) \
    X(Channel, _receivers) X(Channel, _senders) X(Sender, item) X(Pace, owed) \
    X(ConnectionState, compensates) X(ConnectionState, has_callbacks) X(ConnectionState, in_place) \
    X(ConnectionState, is_calling_in_place) X(ConnectionState, owner) X(ConnectionState, timeout) \
    X(ConnectionState, turn)

/* The objects that Python hands to `connect`. */
#define OBJECTS(X) \
    X(Carrier) X(Channel) X(Condition) X(Guard) X(Lock) X(PlatformHost) X(Queue) X(RLock) \
    X(Sender) X(Task) X(Thread) X(Waiter) X(deque) X(append) X(popleft) X(declined) X(unfinished) \
    X(GONE) X(QUEUED) X(STARTED) X(SENT) X(SLEEP) X(ENOUGH_LINES) X(STARTED_EVENT) \
    X(hosts) X(collecting) X(calls_on_mount) X(make_calls_on_mount) X(wait) X(discard_waiter) \
    X(blank_task) X(ident_batches) X(ident_count) X(ident_in_new_batch) X(LAZY_IMPORTS) \
    X(threading) X(run_thread) X(run_with) X(take_early_interrupt) \
    X(queue_put) X(queue_get) X(queue_size) X(fileno) X(timeout_in_c) X(send_rest) \
    X(always_inherited) X(MARK) X(BRIEF) X(DONE) X(nothing) X(Dummy) X(sweep_dead_locals) \
    X(Empty) X(Full) X(Semaphore) X(BoundedSemaphore) X(SLOW) X(FileWaiter) \
    X(take_duplicate) X(socket_modes) X(receive_later) X(read) X(is_writable) X(file_number) \
    X(new_guard) X(wait_fds) \
    X(USUAL_ENVIRONMENT) X(USUAL_MODE)

/* The names of other attributes. */
#define NAMES(X) \
    X(_acquire_regardless) X(_context) X(_daemonic) X(_get) X(_ident) X(_initialized) X(_lock) \
    X(_profile_hook) X(_put) X(_qsize) X(_started) X(_target) X(_trace_hook) X(_vthreads_guard) \
    X(_vthreads_interrupted) X(_vthreads_task) X(_waiters) X(_wake_next) X(add) X(block) \
    X(is_shutdown) X(item) X(maxsize) X(not_empty) X(not_full) X(open) X(queue) \
    X(quota) X(release) X(gr_context) X(gr_frame) X(wake_joiners) X(mount) X(unmount) \
    X(start) X(unfinished_tasks) X(wake) X(wake_least_busy) \
    X(_cond) X(_value) X(_initial_value) X(ended_late) X(timeout) X(_timeout) \
    X(replacements) X(kernel_timeouts_used) X(_vthreads_size) X(_vthreads_tls)

/* Each fast path, with its number of arguments and the hosts on which it runs. */
#define PATHS(X) \
    X(block, 3, CARRIER) X(yield_now, 0, CARRIER) X(sleep, 1, CARRIER) X(wait, 2, CARRIER) \
    X(join, 3, CARRIER) X(chain, 1, CARRIER) X(spawn, 3, CARRIER) X(start_virtual, 3, CARRIER) \
    X(acquire, 3, ANY_HOST) X(enter, 1, ANY_HOST) X(release, 4, ANY_HOST) \
    X(condition_enter, 1, ANY_HOST) X(condition_exit, 4, ANY_HOST) \
    X(condition_wait, 2, CARRIER) X(condition_notify, 2, WAKER) \
    X(semaphore_acquire, 3, WAKER) X(semaphore_release, 2, WAKER) X(ident, 0, ANY_HOST) \
    X(queue_put, 4, WAKER) X(queue_get, 3, WAKER) \
    X(channel_send, 3, WAKER) X(channel_receive, 2, WAKER) \
    X(recv, 3, CARRIER) X(recv_into, 4, CARRIER) X(send, 3, CARRIER) X(sendall, 3, CARRIER) \
    X(wait_fd, 4, CARRIER) X(wait_fds, 3, CARRIER) X(read, 2, CARRIER)

/* Each kind of direct call. See `direct.c`. */
#define DIRECT_CALLS(X) \
    X(if_small) X(if_quick) X(simple_put) X(guarded) X(write) X(sqlite)

#define X(class, name) PyMemberDef class##_##name;
extern struct Fields { FIELDS(X) } field;
#undef X
#define X(name) PyObject *name;
extern struct Objects { OBJECTS(X) PyObject *zero, *one, *minus_one; } the;
extern struct Names { NAMES(X) } name;
#undef X
// clang-format on

/* The calling thread. Whoever fills it in holds a reference to both objects. */
typedef struct {
    PyThreadState *state;
    PyObject *carrier, *task;
} Caller;

/* Waking calls Python, in which a platform thread without the GIL may have to run a finalizer. So a
   path that wakes with its state half changed runs only on a carrier there. */
typedef enum { ANY_HOST, CARRIER } Hosts;
#define WAKER (HAS_GIL ? ANY_HOST : CARRIER)

typedef PyObject *Path(const Caller *caller, PyObject *const *args);
#define X(path, count, hosts) Path fast_##path;
PATHS(X)
#undef X

/* One call of a patched function or method. */
typedef struct {
    PyThreadState *state;
    PyObject *original, *settings;
    PyObject *const *args;
    Py_ssize_t count;
    PyObject *keywords;
} Call;

typedef PyObject *Direct(const Call *call);
#define X(kind) Direct direct_##kind;
DIRECT_CALLS(X)
#undef X

#define DECLINED Py_NewRef(the.declined)
#define UNFINISHED Py_NewRef(the.unfinished)
#define IS(object, class) ((PyObject *)Py_TYPE(object) == the.class)

/* A variable of this type owns its reference, and drops it at the end of its block. */
#define Owned __attribute__((cleanup(drop_owned))) PyObject *
static inline void drop_owned(PyObject **variable) {
    Py_XDECREF(*variable);
}

/* `PEEK` borrows. It is for comparing by identity, and for a field that no other thread assigns. */
#define SLOT(object, member) ((PyObject **)((char *)(object) + field.member.offset))
#define PEEK(object, member) __atomic_load_n(SLOT(object, member), __ATOMIC_ACQUIRE)
#ifdef Py_GIL_DISABLED
#define GET(object, member) PyMember_GetOne((const char *)(object), &field.member)
#define SET(object, member, value) ((void)PyMember_SetOne((char *)(object), &field.member, value))
/* It stands between publishing one thing and looking at another, so that of two threads that race,
   one sees the other. */
#define FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define HAS_GIL false
#else
#define GET(object, member) Py_NewRef(*SLOT(object, member))
#define SET(object, member, value) Py_XSETREF(*SLOT(object, member), Py_NewRef(value))
#define FENCE()
#define HAS_GIL true
#endif

/* Functions that return an int return -1 for an exception. */

static inline int discard(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline int append(PyObject *deque, PyObject *item) {
    return discard(PyObject_Vectorcall(the.append, (PyObject *[]){deque, item}, 2, NULL));
}

/* It gives NULL, with no exception, if the key is missing. */
static inline PyObject *item_of(PyObject *dict, PyObject *key) {
#ifdef Py_GIL_DISABLED
    PyObject *value;
    PyDict_GetItemRef(dict, key, &value);
    return value;
#else
    return Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
}

/* It gives NULL, with no exception, if the deque is empty. */
static inline PyObject *pop_left(PyObject *deque) {
    if (!Py_SIZE(deque))
        return NULL;
    PyObject *item = PyObject_Vectorcall(the.popleft, &deque, 1, NULL);
    if (!item)
        PyErr_Clear();
    return item;
}

static inline bool is_cancellable(PyObject *task) {
    Owned scopes = GET(task, Task_scopes);
    return PEEK(task, Task_interruption) != Py_None || Py_SIZE(scopes);
}

/* Whether only a waker or a deadline can end the task's next wait, and it is inside no other. */
static inline bool is_calm(PyObject *task) {
    return PEEK(task, Task_waiter) == Py_None && !is_cancellable(task);
}

static inline bool can_park(const Caller *caller) {
    return IS(caller->carrier, Carrier) && is_calm(caller->task);
}

/* The value of a plain int. It is negative for anything else, and for one that is too large. */
static inline Py_ssize_t size_from(PyObject *number) {
    int overflow;
    return PyLong_CheckExact(number) ? PyLong_AsLongAndOverflow(number, &overflow) : -1;
}

/* module.c */
bool find_caller(Caller *caller, Hosts hosts);
void forget_caller(Caller *caller);
int enter_section(PyThreadState *state);
void leave_section(PyThreadState *state, int outer);
int clean_up(PyObject *function, PyObject *first, PyObject *second);

/* switch.c */
int import_greenlet(void);
double monotonic(void);
int unmount(const Caller *caller, PyObject *waiter, PyObject *deadline);
int yield_to(const Caller *caller, PyObject *queue);

/* waiter.c */
bool is_timeout(PyObject *timeout);
PyObject *deadline_after(PyObject *timeout);
PyObject *new_waiter(const Caller *caller, PyObject *class, PyObject *on);
PyObject *wait_for(const Caller *caller, PyObject *waiter, PyObject *deadline);
int wake(PyObject *waiter, PyObject *value);
int wake_first(PyObject *waiters, PyObject *value);

/* lock.c */
int take(PyObject *lock, PyObject *task);
int unlock(PyObject *lock);
int unlock_reentrant(PyObject *lock, PyObject *task);
int release_reentrant(const Caller *caller, PyObject *lock);
bool is_plain_lock(PyObject *lock);
bool is_holder(PyObject *lock, PyObject *task);

/* condition.c */

/* A condition's lock. With the GIL, code whose only call into Python is its last step may elide the
   lock: it checks that the lock is free, and does not take it. */
typedef struct {
    PyObject *lock;
    bool may_elide;
} Mutex;

PyObject *condition_field(PyObject *condition, PyObject *key, PyObject *class);
int take_mutex(const Caller *caller, Mutex *mutex);
int release_mutex(const Mutex *mutex);
int wait_notified(const Caller *caller, PyObject *condition, Mutex *mutex, PyObject *waiters,
                  PyObject *deadline);

/* floating_point.c */
bool is_in_usual_mode(void);
PyObject *floating_point_mode(PyObject *module, PyObject *nothing);

/* object_locks.c */
PyObject *unlock_at_fork(PyObject *module, PyObject *addresses);

/* spin.c */
PyObject *spin(PyObject *module, PyObject *seconds);

/* uncounted.c */
PyObject *hold_parked(PyObject *module, PyObject *args);

/* descriptor.c */
PyObject *watch(const Caller *caller, PyObject *fd, int events, PyObject *on);
bool is_replaced(PyObject *waiter);
int stop_watching(const Caller *caller, PyObject *fd, int events, PyObject *waiter);
PyObject *wait_fd(const Caller *caller, PyObject *fd, int events, PyObject *deadline, PyObject *on);

/* socket.c */
#define MOST_BYTES (256 * 1024) /* An attempt that moves no more than this keeps the GIL. */
bool get_bytes(PyObject *object, Py_buffer *view, int flags);

/* direct.c */
PyObject *call_original(const Call *call);
PyObject *call_if_quick(const Call *call, PyObject *pace);
