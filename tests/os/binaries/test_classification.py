"""What a library may keep for its OS thread is read from its symbols, links and capsules."""

import _queue
import ctypes
import os
import sys
import types
from pathlib import Path

import pytest

from vthreads._os.binaries import classification, elf, loaded
from vthreads._os.binaries.classification import Kind
from vthreads._os.binaries.pointer_search import places_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs ELF and /proc")

THREAD_LOCAL = "__thread int calls; int count(void) { return ++calls; }"


def verdict(module):
    return classification.of_extension(module.__file__)


def test_the_symbols_of_an_extension_decide(extension):
    lock = "static pthread_mutex_t m; pthread_mutex_lock(&m)"
    assert verdict(extension("plain")).kind is Kind.STATELESS
    assert verdict(extension("locking", "-Wl,--hash-style=sysv", "-s", before=lock)) == (
        Kind.PER_THREAD,
        "takes locks (pthread_mutex_lock)",
    )
    assert verdict(extension("releasing", before="PyEval_RestoreThread(PyEval_SaveThread())")) == (
        Kind.PER_CALL,
        "releases the GIL (PyEval_SaveThread)",
    )


@pytest.mark.skipif(sys.version_info < (3, 13), reason="needs PyMutex")
def test_a_pymutex_is_a_lock(extension):
    locking = extension("mutex", before="static PyMutex m; PyMutex_Lock(&m); PyMutex_Unlock(&m)")
    assert verdict(locking) == (Kind.PER_CALL, "takes locks (PyMutex_Lock)")


def test_an_extension_that_can_call_an_address_from_python_may_keep_state(extension):
    jumping = extension("jumping", before="((void (*)(void))PyLong_AsVoidPtr(callback))()")
    assert verdict(jumping) == (Kind.PER_THREAD, "takes addresses from Python (PyLong_AsVoidPtr)")


def test_an_extension_that_has_yet_to_import_its_capsule_may_keep_state(extension):
    lazy = extension("lazy", declarations="void *api;", before='api = PyCapsule_Import("a.api", 0)')
    assert verdict(lazy).kind is Kind.PER_THREAD


def test_thread_locals_count_through_a_chain_of_links(library, extension):
    library("libinner.so", THREAD_LOCAL, "-ftls-model=initial-exec")
    library("libouter.so", "int count(void); int outer(void) { return count(); }", "-linner")
    module = extension("linking", "-louter", declarations="int outer(void);", before="outer()")
    assert verdict(module) == (
        Kind.PER_THREAD,
        "links libouter.so, which links libinner.so, which has thread-local variables",
    )


def test_an_imported_capsule_counts_only_if_its_library_keeps_state(extension, monkeypatch):
    table = THREAD_LOCAL + "void *table[8] = {count};"
    export = 'PyModule_AddObject(module, "api", PyCapsule_New(table, "provider.api", 0))'
    provider = extension("provider", declarations=table, setup=export)
    monkeypatch.setitem(sys.modules, "provider", provider)

    def importer(name, capsule):
        setup = f'api = PyCapsule_Import("{capsule}", 0)'
        return verdict(extension(name, declarations="static void *api;", setup=setup))

    for name in ("user", "second_user"):  # The second is searched for the first one's pointer.
        assert importer(name, "provider.api").reason.startswith("imports a capsule of provider.so")
    assert importer("dates", "datetime.datetime_CAPI").kind is Kind.STATELESS


@pytest.mark.parametrize(
    ("version", "kind"), [("2.1.3", Kind.PER_THREAD), ("2.10.0", Kind.PER_CALL)]
)
def test_the_one_numpy_that_keeps_state_is_not_listed(
    library, tmp_path, monkeypatch, version, kind
):
    (tmp_path / "numpy/_core").mkdir(parents=True)
    path = library("numpy/_core/_multiarray_umath.so", THREAD_LOCAL)
    monkeypatch.setitem(sys.modules, "numpy.version", types.SimpleNamespace(version=version))
    assert classification.of(loaded.Library(path)).kind is kind


def test_a_pointer_is_found_only_whole_and_within_the_span():
    pointer, lower, upper = 0x7F12_89AB_CDEF, 0x89AB_CDEF, 0x7F12
    words = (ctypes.c_uint64 * 8)(pointer, pointer, lower, lower << 32, upper, pointer, pointer)
    start = ctypes.addressof(words)
    assert places_of(pointer, range(start, start + 64)) == [start + 8 * n for n in (0, 1, 5, 6)]
    assert places_of(pointer, range(start + 1, start + 55)) == [start + 8, start + 40]
    assert places_of(pointer, range(start, start)) == []


def test_an_extension_whose_module_has_its_own_class_is_found_without_asking_it(
    extension, monkeypatch
):
    class Guarded(types.ModuleType):
        def __getattribute__(self, name):
            raise AssertionError(name)

    module = extension("guarded")
    path, module.__class__ = module.__file__, Guarded
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "guarded", module)
        found = loaded.extension_modules()
    module.__class__ = types.ModuleType  # CPython has listed it too, and other tests look there.
    assert found["guarded"] == path


def test_a_library_replaced_on_disk_is_assumed_to_keep_state(library):
    path = library("libold.so", THREAD_LOCAL)
    address = ctypes.cast(ctypes.CDLL(path).count, ctypes.c_void_p).value
    os.replace(library("libnew.so", "int nothing;"), path)
    loaded.refresh()
    found = classification.of(loaded.at(address))
    assert found.kind is Kind.PER_THREAD and "cannot open" in found.reason


def test_a_damaged_file_gives_a_clear_error(library, tmp_path):
    whole = Path(library("libwhole.so", THREAD_LOCAL)).read_bytes()
    for content in (
        b"",
        b"#!/bin/sh\n" * 20,
        whole[:100],
        whole[:1000],
        whole[:64] + b"\xff" * 999,
    ):
        (tmp_path / "damaged.so").write_bytes(content)
        with pytest.raises(elf.ElfError, match="damaged.so is not a 64-bit ELF"):
            elf.read(str(tmp_path / "damaged.so"))


def test_the_interpreter_and_its_modules_are_recognised():
    address = ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value
    assert classification.of(loaded.at(address)).kind is Kind.INTERPRETER
    assert not hasattr(_queue, "__file__") or verdict(_queue).kind is Kind.INTERPRETER


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lxml.etree", Kind.PER_THREAD),
        ("cryptography.hazmat.bindings._rust", Kind.PER_THREAD),
        ("numpy._core._multiarray_umath", Kind.PER_CALL),
        ("numpy.linalg._umath_linalg", Kind.PER_CALL),
        ("markupsafe._speedups", Kind.STATELESS),
        ("psycopg_binary.pq", Kind.ADAPTED),
    ],
)
def test_real_libraries(package, name, kind):
    if name.startswith("psycopg"):
        package("psycopg")
    assert verdict(package(name)).kind is kind
