"""Calls that block an OS thread, made so that they do not block a carrier.

There are two ways. A call that is known to block is *compensated*: another OS thread makes it
(`compensation.py`). A call into a gated library begins on a shadow, and is *handed off* if it lasts
(`shadows.py`). Both keep one contract:

- An interrupt that is due is raised before the call, unless the call is a clean-up.
- The caller parks, and the call runs as the caller: with its task, locals, context and locks.
- The call is never abandoned, since it may be writing into the caller's buffers, and its result is
  never thrown away, since that may be a lock or a message. An interrupt that comes meanwhile ends
  only the waits inside the call, and is otherwise left for the caller's next wait.
"""
