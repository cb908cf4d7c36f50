/* CPython keeps frames in chunks of memory. Before 3.13 it maps and unmaps one for every call that
   crosses the end of another, which also interrupts the other cores. So we keep one spare, which
   changes hands by an atomic exchange, since a subinterpreter may have a GIL of its own. */
#include "fast.h"

#if PY_VERSION_HEX < 0x030d0000
enum { CHUNK_SIZE = 16 << 10 };

static PyObjectArenaAllocator original;
static void *spare;

static void *allocate(void *context, size_t size) {
    void *chunk = size == CHUNK_SIZE ? __atomic_exchange_n(&spare, NULL, __ATOMIC_ACQ_REL) : NULL;
    return chunk ? chunk : original.alloc(context, size);
}

static void release(void *context, void *chunk, size_t size) {
    if (size != CHUNK_SIZE || (chunk = __atomic_exchange_n(&spare, chunk, __ATOMIC_ACQ_REL)))
        original.free(context, chunk, size);
}

__attribute__((constructor)) static void keep_a_spare_chunk(void) {
    PyObject_GetArenaAllocator(&original);
    PyObject_SetArenaAllocator(&(PyObjectArenaAllocator){original.ctx, allocate, release});
}
#endif
