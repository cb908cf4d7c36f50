/* Keeping the GIL through a release that is expected to be brief, while other calls are away.

   Those calls would take it, and run into any lock that the library holds meanwhile. So the thread
   state is detached as usual, but the GIL stays locked. `gil_turn` is odd for that long. Whoever
   makes it even has the GIL: the call as it goes on, or the watcher, which then unlocks it. */
#include "cpython.h"

/* A place in the code earns a credit for each brief release, and pays for the others. */
enum { SLOW_COST = 2, REVOKED_COST = 32, MOST_KEEPS = 4 };

_Atomic uint64_t gil_turn;
static _Atomic int8_t credits[TABLE_SIZE]; /* a race costs only time */

static void earn(const Call *call, int amount) {
    int credit = Py_MAX(-REVOKED_COST, Py_MIN(*call->credit + amount, INT8_MAX));
    atomic_store_explicit(call->credit, credit, memory_order_relaxed);
}

bool keep_gil(Shadow *shadow, const void *place) {
    Call *call = &shadow->call;
    call->credit = &credits[index_for(place, call)];
    if (*call->credit <= 0 || !calls_away || call->keeps >= MOST_KEEPS || !watcher_started ||
        IS_ASKED_FOR_GIL(shadow->context.state))
        return false;
    earn(call, -REVOKED_COST); /* in advance, since a callback may ask for the GIL first */
    call->keeps++;
    set_attached(&shadow->context, false);
    call->gil_turn = ++gil_turn;
    rouse_watcher();
    return true;
}

/* Call it after every release. If the call has kept the GIL, this attaches its state again. */
bool has_kept_gil(Shadow *shadow, bool was_brief) {
    uint64_t own = shadow->call.gil_turn;
    bool kept = own % 2 && atomic_compare_exchange_strong(&gil_turn, &own, own + 1);
    if (kept)
        set_attached(&shadow->context, true);
    earn(&shadow->call, kept * REVOKED_COST + (was_brief ? 1 : -SLOW_COST));
    return kept;
}

/* Unlock the GIL if it is still kept as at `turn`. A fork may have locked its mutex for good. */
void revoke_gil(uint64_t turn, bool has_forked) {
    if (turn % 2 == 0 || !atomic_compare_exchange_strong(&gil_turn, &turn, turn + 1))
        return;
    __atomic_store_n((int *)&GIL->locked, 0, __ATOMIC_SEQ_CST);
    if (!has_forked && !pthread_mutex_lock(&GIL->mutex)) {
        pthread_cond_signal(&GIL->cond);
        pthread_mutex_unlock(&GIL->mutex);
    }
}
