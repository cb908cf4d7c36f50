"""What dumps, `top` and the log say about C libraries."""

import ctypes
import json
import os

import vthreads
from tests.support import PATIENCE, program, until
from vthreads._diagnostics import reports


def record_of(thread):
    report = json.loads(vthreads.dump("json"))
    (record,) = (each for each in report["threads"] if each["id"] == thread.ident)
    stack = [frame["function"].rpartition(".")[2] for frame in report["stacks"][record["stack"]]]
    return record["wait"] and record["wait"]["kind"], stack


def test_a_thread_in_a_c_call_is_shown_with_its_stack_and_then_totalled(gates, alone):
    near, far = os.pipe()

    def fetch_row():
        return ctypes.CDLL(None).read(near, ctypes.c_buffer(1), 1)

    def handle_request():
        return fetch_row()

    before, thread = vthreads.stats().hand_offs, alone(handle_request)
    until(lambda: record_of(thread) == ("C call", ["handle_request", "fetch_row"]))
    assert " in a C call\n" in vthreads.dump()
    waits = json.loads(reports.summary())["waits"]
    assert any(row["kind"] == "C call" and row["site"][2].endswith("fetch_row") for row in waits)
    os.write(far, b"x")
    assert thread.result(PATIENCE) == 1 and vthreads.stats().hand_offs > before
    os.close(near), os.close(far)


def test_time_in_c_calls_is_totalled_by_site(gates):
    def main():
        import ctypes

        import vthreads

        def query():
            for _ in range(3):
                ctypes.CDLL(None).usleep(30_000)

        vthreads.patch_all()
        vthreads.run(query)
        print(vthreads.dump().partition("Time in long C calls:")[2])

    assert " in 3 calls, handed off, the longest " in (text := program(main).stdout)
    assert ", in query" in text


def test_a_wait_in_a_callback_is_shown_above_its_caller(gates, alone):
    @ctypes.CFUNCTYPE(ctypes.c_int)
    def compare():
        vthreads.park()
        return 0

    def sort():
        ctypes.CDLL(None).qsort((ctypes.c_int * 2)(), 2, 4, compare)

    thread = alone(sort)
    until(lambda: record_of(thread) == ("park", ["sort", "compare"]))
    vthreads.unpark(thread)
    thread.result(PATIENCE)
