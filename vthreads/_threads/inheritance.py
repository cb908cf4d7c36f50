"""Which of its starter's context variables a new thread begins with."""

from contextvars import Context, ContextVar, copy_context

from vthreads._cpython.threads import INHERITS_CONTEXT

# These pass even to a thread that inherits nothing else. Tracing puts its current span here.
always_inherited: list[ContextVar[object]] = []


def first_context(inherit: bool = INHERITS_CONTEXT) -> Context | None:
    """The context for a thread that the caller is starting, or None if an empty one will do."""
    if inherit:
        return copy_context()
    if not always_inherited:
        return None
    context = Context()
    hand_down(context)
    return context or None


def hand_down(context: Context) -> None:
    """Give `context` the caller's value of each variable that always passes, unless it has one."""
    own = copy_context()
    for variable in always_inherited:
        if variable in own and variable not in context:
            context.run(variable.set, own[variable])
