"""A thread is not saved inside a library's `with` block, unless that is known to be safe."""

import contextlib
import io

import pytest

from tests.serialization.support import hop, pause, refusal

LIBRARY = """
from tests.serialization.support import write
from vthreads import park_and_serialize

class Block:
    def __enter__(self): pass
    def __exit__(self, *exc_info): pass

class Portable(Block):
    def __reduce__(self): return Portable, ()

def own_job():
    with Block():
        return park_and_serialize(write)
"""


def inside(make):
    with make():
        return pause()


class Own(contextlib.AbstractContextManager):
    def __exit__(self, *exc_info):
        pass


class Derived(contextlib.chdir):
    def __exit__(self, *exc_info):
        super().__exit__(*exc_info)


def stack_of(manager):
    stack = contextlib.ExitStack()
    stack.enter_context(manager)
    return stack


@pytest.mark.parametrize(
    "make, name",
    [
        (lambda: contextlib.chdir("."), "contextlib.chdir"),
        (lambda: Derived("."), "Derived"),
        (lambda: stack_of(contextlib.chdir(".")), "contextlib.chdir"),
    ],
)
def test_a_librarys_manager_is_refused(make, name):
    message = refusal(inside, make)
    assert "a `with` block in" in message and "inside (" in message
    assert name in message


@pytest.mark.parametrize(
    "make", [Own, contextlib.nullcontext, contextlib.suppress, io.StringIO, lambda: stack_of(Own())]
)
def test_a_users_manager_and_a_harmless_one_are_saved(make):
    assert hop(inside, make, value=7) == 7


@pytest.mark.parametrize("folder", ["site-packages", "vendor"])
def test_an_installed_manager_is_saved_if_it_pickles_itself_or_its_package_asks(
    folder, tmp_path, monkeypatch
):
    name, root = f"library_in_{folder[:4]}", tmp_path / folder
    (root / f"{name}-1.dist-info").mkdir(parents=True)
    (root / f"{name}-1.dist-info" / "RECORD").write_text(f"{name}.py,,\n")
    (root / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(root)
    library = __import__(name)
    assert "comes from a library" in refusal(inside, library.Block)
    assert hop(inside, library.Portable, value=1) == 1
    assert hop(library.own_job, value=2) == 2
