"""What a reused thread forgets between requests, and the name that it takes for each.

Thread-locals stay, as on any pool of threads. Context variables, deadlines and interrupts do not.
"""

from contextvars import Context, copy_context
from string import punctuation
from urllib.parse import quote

from vthreads._core import Task, current_task, use_context
from vthreads._threads.inheritance import first_context

# asgiref keeps Django's thread-locals, such as its cache clients, in variables of this name.
_THREAD_LOCAL = "asgiref.local"


class Isolation:
    def __init__(self) -> None:
        self._first_context = first_context() or Context()  # A new thread would begin with this.

    def reset(self, task: Task) -> None:
        """On the task's own thread, outside any block that limits it."""
        task.prepare_for_reuse()
        context = self._first_context.copy()
        if used := copy_context():
            for variable, value in used.items():
                if variable.name == _THREAD_LOCAL:
                    context.run(variable.set, value)
        use_context(context)


def name_thread(method: str, path: str) -> None:
    """For dumps and logs. The query is left out, because it may hold secrets."""
    name = f"{method} {path}"
    if not name.isprintable():
        name = quote(name, f"{punctuation} ", "latin-1", "replace")
    current_task().thread._name = name  # type: ignore[union-attr]
