"""Gates, through which a C library sees each virtual thread as a real thread.

A *gate* is a stub in a function pointer that CPython holds into a library. A *shadow* is a real OS
thread that is lent to a virtual one. The library's code runs only on shadows, so its stack, its
thread-locals and all that the kernel keeps for a thread are genuine, and are one thread's.

One call, from end to end. A virtual thread calls `library.fetch(callback)`:

1. At the import, `gating.py` read the library's symbols and found that it keeps state for each
   thread. `native/objects.c` then put a gate in each of its pointers, and `audit.py` can prove that
   none was missed. `foreign_functions.py` does the same for ctypes.
2. CPython calls the gate, which leads to `call_through` in `native/calls.c`. A platform thread, or
   a shadow, just goes on into the library. Our thread has no shadow yet, so it borrows one
   (`native/shadows.c`), and is *bound* to it until it ends (`native/binding.c`). For a library that
   keeps nothing between calls, it would give the shadow back afterwards.
3. The carrier *travels* (`native/travel.c`): its own kernel thread, its *home*, goes to sleep, and
   the shadow's takes up the carrier's stack and thread-locals. That costs one wake-up. The carrier
   stays there until the thread unmounts, so further calls cost none.
4. The carrier switches to the shadow's stack and thread-locals. It passes the GIL without releasing
   it (`native/gil.c`), and lends all of its thread state that belongs to the virtual thread
   (`native/thread_state.c`). The library's function runs. If it soon returns, these steps are
   undone, and no other thread has run in between.
5. But say that it releases the GIL and blocks. The carrier is then sent home, which is a *hand-off*
   (`native/hand_off.c`). The call does that itself if it was slow before at this line of Python.
   Otherwise `native/watcher.c` does, within a millisecond. At home the carrier parks the calling
   thread (`_core/blocking_calls/shadows.py`), and runs others.

One callback, from end to end. The library now calls `callback`:

6. That runs on the shadow, above the library's frames, which greenlet therefore never moves. It has
   its caller's ident, locals, context and frames, from step 4.
7. It waits for a queue. Its host is a `ShadowHost` (`_core/blocking_calls/shadow_host.py`), which
   hands the call off if that has not happened yet, and then blocks the shadow as a platform thread.
   If it switches greenlets instead, `native/greenlets.c` has seen to it that they all live on this
   shadow.
8. It returns, and so does the library's function. The shadow wakes the parked caller, which takes
   its thread state back and returns the result. Its next call travels again.

When the thread ends, its shadow ends too, and the thread waits for the C destructors
(`_core/blocking_calls/binding.py`). `kernel_state.py` sends the stdlib's own calls about the kernel
thread to the right one. `native/fork.c`, `signals.c`, `handlers.c` and `keys.c` hide a carrier's
travels from a fork, `setuid`, signal handlers and protected memory.

Three other designs fail. If the shadow's stack went to the carrier's kernel thread, a call would be
cheaper, but signal stacks, masks, ids and forks would be another thread's. If the carrier stayed
away after the thread had unmounted, one thread's settings would reach its siblings. And sending
only slow calls to other threads would split a thread's thread-locals and mutexes between them.
"""
