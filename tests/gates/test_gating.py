"""Every way into a library leads to the same shadow, and the library cannot tell."""

import ctypes
import operator
import threading

import pytest

from tests.support import PATIENCE, results
from vthreads import _config
from vthreads._gates import audit, gating
from vthreads._os.unpatched import get_ident

WAYS_IN = {
    "method": lambda every: every.method(),
    "class method": lambda every: every.class_method(),
    "static method": lambda every: every.static_method(),
    "getter": lambda every: every.field,
    "setter": lambda every: setattr(every, "field", 1),
    "operator": lambda every: every + 1,
    "operator by name": lambda every: every.__add__(1),
    "unary operator": operator.neg,
    "comparison": lambda every: every < 1,
    "length": len,
    "item": lambda every: every[0],
    "item assignment": lambda every: operator.setitem(every, 0, 1),
    "repr": repr,
    "hash": hash,
    "iter": iter,
    "next": next,
    "init": lambda every: every.__init__(),
    "call": lambda every: every(),
    "call by name": lambda every: every.__call__(),
    "buffer": memoryview,
}


@pytest.mark.parametrize("derived", [False, True], ids=["own class", "subclass"])
def test_every_kind_of_entry_point_runs_on_the_threads_shadow(probe, alone, derived):
    kind = type("Derived", (probe.Every,), {}) if derived else probe.Every

    def work():
        shadow, every = probe.thread(), kind()
        assert shadow != get_ident()
        for name, enter in WAYS_IN.items():
            probe.last()
            enter(every)
            assert probe.last() == shadow, name
        del every
        assert probe.last() == shadow

    alone(work).result(PATIENCE)


def test_functions_and_classes_that_are_made_later_are_gated(probe, alone):
    function, kind = probe.make_function(), probe.make_class()
    threads = alone(lambda: {probe.thread(), function(), kind()[0]}).result(PATIENCE)
    assert len(threads) == 1


def test_a_platform_thread_calls_as_itself(probe):
    assert probe.thread() == get_ident()


@pytest.mark.parametrize("virtual", [False, True])
def test_a_library_still_finds_its_own_functions_in_its_slots(probe, alone, virtual):
    derived = type("Derived", (probe.Every,), {})

    def work():
        every = probe.Every()
        sums = [every + every, every + 1, 1 + every, every + derived()]
        before = probe.counts()[1]
        del every
        return sums, probe.counts()[1] - before

    outcome = alone(work).result(PATIENCE) if virtual else work()
    assert outcome == ([(1, 1), (1, 0), (0, 1), (1, 1)], 1)


def test_a_slot_that_other_functions_compare_is_left_ungated(probe, alone):
    assert alone(lambda: probe.is_mine(probe.Every())).result(PATIENCE)
    assert not probe.is_mine("")


def test_a_library_that_keeps_the_gil_and_no_state_is_not_gated(plain, alone):
    inside, outside = alone(lambda: (plain.call(get_ident), get_ident())).result(PATIENCE)
    assert inside == outside


def test_ctypes_is_gated_except_for_the_interpreters_own_functions(probe, alone):
    libc = ctypes.CDLL(None)
    libc.pthread_self.restype = ctypes.c_size_t
    address = ctypes.cast(libc.pthread_self, ctypes.c_void_p).value
    by_prototype = ctypes.CFUNCTYPE(ctypes.c_size_t)(address)
    in_python = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_get_thread_ident", ctypes.pythonapi))

    def work():
        assert probe.thread() == libc.pthread_self() == by_prototype() != get_ident()
        assert in_python() == get_ident()

    results([alone(work)])


def test_the_audit_lists_a_pointer_that_has_lost_its_gate(run):
    def body():
        import ctypes

        import probe

        import vthreads
        from vthreads._gates import audit

        definition = ctypes.c_size_t.from_address(id(probe.swap) + object.__basicsize__).value
        entry = ctypes.c_size_t.from_address(definition + 8)
        ungated = entry.value
        vthreads.patch_all()
        before = audit.ungated()
        assert {each.field for each in before} == {"tp_str", "d_wrapped"}
        assert all("compares" in each.reason for each in before)
        entry.value = ungated
        (found,) = set(audit.ungated()) - set(before)
        assert found.holder.endswith(".swap") and found[2:] == ("ml_meth", audit.UNEXPLAINED)

    run(body)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_library_imported_before_the_patch_is_gated(run, frozen):
    def body():
        import ctypes
        import gc
        import sys

        import probe

        late, derived = probe.make_function(), type("Derived", (probe.Every,), {})
        by_function = {probe.swap: "found", late: "found"}
        libc = ctypes.CDLL(None)
        libc.pthread_self.restype = ctypes.c_size_t
        if sys.argv[1] == "True":
            gc.freeze()
        import vthreads
        from vthreads._gates import audit
        from vthreads._os.unpatched import get_ident

        vthreads.patch_all()

        def work():
            seen = {probe.thread(), late(), -derived(), derived()(), libc.pthread_self()}
            assert len(seen) == 1 and get_ident() not in seen

        vthreads.spawn(work).result()
        gc.unfreeze()
        assert by_function[probe.swap] == by_function[late] == "found"
        assert audit.UNEXPLAINED not in {each.reason for each in audit.ungated()}

    run(body, frozen)


def test_a_library_is_initialised_on_its_importers_shadow(run):
    def body():
        import importlib

        import vthreads

        vthreads.patch_all()
        assert vthreads.spawn(lambda: importlib.import_module("probe").swap(0)).result() == -1

    run(body)


def test_a_program_without_such_a_library_loads_nothing(run):
    def body():
        import sys

        import vthreads

        vthreads.patch_all()
        import ssl  # noqa: F401

        import plain

        vthreads.spawn(plain.call, int).result()
        assert "vthreads._native._gates" not in sys.modules

    run(body)


def test_with_native_off_a_library_has_threads_bound_from_birth(run):
    def body():
        import vthreads
        from vthreads._core import bound_carrier
        from vthreads._os.unpatched import get_ident

        vthreads.patch_all()
        import probe

        assert vthreads.spawn(lambda: probe.thread() == get_ident()).result()
        assert bound_carrier.cause == "probe"

    run(body, VTHREADS_NATIVE=0)


def test_after_a_failed_self_test_a_library_has_threads_bound_from_birth(run):
    def body():
        import vthreads
        from vthreads import _native
        from vthreads._os.unpatched import get_ident

        _native.load("gates").start = lambda *policy: "their self-test failed"
        vthreads.patch_all()
        import probe

        assert vthreads.spawn(lambda: probe.thread() == get_ident()).result()
        assert vthreads._core.bound_carrier.cause == "probe"
        assert vthreads._gates.gating.status().why_off == "their self-test failed"

    run(body)


@pytest.mark.skipif(not _config.FREE_THREADED, reason="this build has the GIL")
def test_without_the_gil_gates_are_off_and_say_why():
    assert "without the GIL" in gating.status().why_off


def test_every_pointer_into_this_processs_libraries_is_gated_or_explained(probe):
    assert gating.gated
    assert [each for each in audit.ungated() if each.reason == audit.UNEXPLAINED] == []


# Its instances are called through a function of CPython's, as those of many libraries are.
CALLABLE = """
#include <stddef.h>
typedef struct { PyObject_HEAD vectorcallfunc entry; } Object;
static PyObject *enter(PyObject *self, PyObject *const *args, size_t count, PyObject *names) {
    %s;
    return PyObject_CallNoArgs(args[0]);
}
static PyObject *make(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Object *self = PyObject_New(Object, type);
    self->entry = enter;
    return (PyObject *)self;
}
static PyTypeObject Callable = {
    PyVarObject_HEAD_INIT(NULL, 0) "any.Callable", sizeof(Object), .tp_new = make,
    .tp_vectorcall_offset = offsetof(Object, entry), .tp_call = PyVectorcall_Call,
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL};
"""


def test_libraries_that_share_an_entry_point_each_get_what_they_need(folder, extension, alone):
    def keeps_a_shadow(name, body):
        setup = "PyModule_AddType(module, &Callable)"
        function = extension(name, declarations=CALLABLE % body, setup=setup).Callable()

        def work():
            before = gating.status().kept_shadows
            return function(gating.status).kept_shadows > before

        return alone(work).result(PATIENCE)

    assert not keeps_a_shadow("per_call", "PyEval_RestoreThread(PyEval_SaveThread())")
    assert keeps_a_shadow("per_thread", "static volatile __thread int calls; calls++")


@pytest.mark.parametrize(
    "counter",
    [
        "static __thread long count; return ++count",
        "long count = (long)pthread_getspecific(key) + 1;"
        " pthread_setspecific(key, (void *)count); return count",
    ],
    ids=["variable", "key"],
)
def test_state_that_is_reached_through_a_library_without_any_is_the_threads_own(
    folder,
    extension,
    alone,
    counter,
):
    keeper = extension(
        "keeper",
        declarations=f"static pthread_key_t key; static long next(void) {{ {counter}; }}",
        setup='pthread_key_create(&key, 0); PyModule_AddIntConstant(module, "next", (long)next)',
    )
    passer = extension(
        "passer",
        before="PyEval_RestoreThread(PyEval_SaveThread());"
        " return PyLong_FromLong(((long (*)(void))PyLong_AsLong(callback))())",
    )
    meeting = threading.Barrier(3)

    def count():
        return [(passer.call(keeper.next), meeting.wait())[0] for _ in range(3)]

    assert results([alone(count) for _ in range(3)]) == [[1, 2, 3]] * 3
