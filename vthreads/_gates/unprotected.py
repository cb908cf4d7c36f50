"""Without gates: binding new threads once a library needs real ones, and what that leaves out."""

from vthreads._core import bind_new_threads, notices

WHAT_REMAINS = (
    "A thread that has started cannot be moved. If several of them call the library, they share"
    " its thread-locals, a slow call holds up the others, and a wait inside one of its callbacks"
    " can deadlock or crash it."
)


def protect(library: str, why_off: str) -> None:
    """`library` keeps state for each thread, and has been loaded while gates are off."""
    if sharing := bind_new_threads(library):
        notices.once(
            "unprotected",
            f"{library} keeps state for each thread, and vthreads' gates are off because {why_off}."
            f" Each new thread now gets an OS thread of its own, but {sharing} threads share one"
            f" already. {WHAT_REMAINS} Load the library before threads start.",
        )
