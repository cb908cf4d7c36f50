"""What differs from one processor to the next: registers, thread-locals and machine code."""

import ctypes
import functools
import platform
import threading

import pytest

from tests.gates.test_hand_off import until_handed_off
from tests.support import PATIENCE, results
from vthreads._gates import comparisons
from vthreads._os.binaries import loaded

WITH_CALLS, WITH_DESCRIPTORS = (
    ("gnu", "gnu2") if platform.machine() == "x86_64" else ("trad", "desc")
)


def test_a_callers_registers_survive_a_hand_off(probe, extension, alone, pipe):
    # There are more values than registers, and the compiler keeps as many as it can in those.
    names = [(kind, f"{kind}_{index}") for kind in ("long", "double") for index in range(12)]
    before = [f"{kind} {name} = ++source;" for kind, name in names]
    after = [f"{name} == source - {count}" for count, (_, name) in enumerate(reversed(names))]
    holder = extension(
        "holder",
        "-O2",
        declarations="static volatile int source;",
        before=f"{''.join(before)} Py_XDECREF(PyObject_CallNoArgs(callback));"
        f" return PyBool_FromLong({' && '.join(after)})",
    )
    thread = alone(holder.call, functools.partial(probe.wait, pipe.fd))
    until_handed_off()
    pipe.send()
    assert thread.result(PATIENCE) is True


@pytest.mark.parametrize(
    ("dialect", "length"),
    [(WITH_CALLS, 1), (WITH_DESCRIPTORS, 1), (WITH_DESCRIPTORS, 1000)],
    ids=["calls", "descriptors", "descriptors of a block that is allocated on first use"],
)
def test_a_variable_that_is_reached_through_another_library_binds_the_thread(
    folder,
    extension,
    alone,
    dialect,
    length,
):
    keeper = extension(
        "keeper",
        "-O2",
        f"-mtls-dialect={dialect}",
        declarations=f"__thread long counts[{length}];"
        " static long add(long first, long second) { return *counts += first * second; }",
        setup='PyModule_AddIntConstant(module, "add", (long)add)',
    )
    passer = extension(
        "passer",
        before="PyEval_RestoreThread(PyEval_SaveThread());"
        " return PyLong_FromLong(((long (*)(long, long))PyLong_AsLong(callback))(2, 5))",
    )
    meeting = threading.Barrier(3)

    def count():
        return [(passer.call(keeper.add), meeting.wait())[0] for _ in range(3)]

    assert results([alone(count) for _ in range(3)]) == [[10, 20, 30]] * 3


COMPARING = """
typedef int (*Function)(void *);
void use(Function);
static int compared(void *slots) { return 1; }
static int chained(void *slots) { return 2; }
static int passed(void *slots) { return 3; }
static int seeks_itself(void *slots) { return *(Function *)slots == seeks_itself; }
int compare(Function *slots) { return *slots == compared; }
int chain(Function *slots, long count) { return (count > 5) & (*slots == chained); }
int pass(Function *slots) { use(passed); return slots[0] == slots[1]; }
void use(Function function) {}
Function functions[] = {compared, chained, passed, seeks_itself};
"""


@pytest.mark.parametrize("level", ["-O0", "-O2", "-Os"])
def test_only_the_addresses_that_code_compares_are_found(folder, library, level):
    path = library("libcomparing.so", COMPARING, level)
    functions = (ctypes.c_size_t * 4).in_dll(ctypes.PyDLL(path), "functions")
    found = comparisons.compared_in(loaded.named(path))
    assert [address in found for address in functions] == [True, True, False, True]
    assert found[functions[3]]
