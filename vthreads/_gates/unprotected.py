"""The one warning that a C library is in use while gates are off."""

from vthreads._core import notices

NOT_PROTECTED = (
    "A slow call into it holds up the other threads of its carrier, those threads share its C"
    " thread-locals, and a wait inside one of its callbacks can deadlock or crash it."
)
CURE = (
    "Wrap such calls with vthreads.offload(), or keep their threads on OS threads with"
    " patch_all(platform_threads=[...])."
)


def warn(library: str, why_off: str) -> None:
    notices.once(
        "unprotected",
        f"{library} is a C library that expects real threads, but vthreads' gates are off because"
        f" {why_off}. {NOT_PROTECTED} {CURE} `vthreads doctor -m MODULE` lists all such libraries.",
    )
