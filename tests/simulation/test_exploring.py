"""Finding races, shrinking them, and replaying them."""

import importlib
import queue
import sys
import threading
import urllib.parse

import pytest

import vthreads
from benchmarks.apps.races import BUGGY, CORRECTED, LostUpdate, LostUpdateFixed
from tests.support import program
from vthreads._simulation import outside, seeds
from vthreads._simulation.strategies import Position
from vthreads.testing import Counterexample, explore, simulate


def find(fn, runs=500, seed=0):
    with pytest.raises(Counterexample) as caught:
        explore(fn, runs, seed)
    return caught.value


def replays(example, found, times):
    for _ in range(times):
        with pytest.raises(type(found.__cause__)):
            simulate(example.main, found.seed)


def each_of(examples):
    return pytest.mark.parametrize("example", examples, ids=lambda example: example.__name__)


@each_of(BUGGY)
def test_a_known_bug_is_found_shrunk_and_replayed(example):
    simulate(example.main)  # The fair order does not show it.
    found = find(example.main)
    assert str(found).count("switched out") <= 4
    replays(example, found, 1)


@each_of(CORRECTED)
def test_a_corrected_program_passes(example):
    explore(example.main, 12)


@pytest.mark.slow
@each_of(BUGGY)
def test_a_seed_replays_every_time(example, monkeypatch):
    monkeypatch.setattr(outside, "GRACE", 0)
    replays(example, find(example.main, seed=1), 100)


@pytest.mark.slow
@each_of(CORRECTED)
def test_a_corrected_program_passes_a_long_search(example):
    explore(example.main, 500)


def test_the_report_shows_lines_by_thread_and_how_to_replay():
    found = find(LostUpdate.main)
    words = " ".join(str(found).split())
    assert isinstance(found.__cause__, AssertionError)
    assert "1 departure" in words and words.count("switched out") == 1
    assert "thread 1 (add) races.py" in words and "thread 2 (add) races.py" in words
    assert words.count("self.count = count + 1") == 2
    assert words.endswith(f"simulate(main, seed={found.seed})")


def test_there_are_switch_points_between_the_synchronisations_of_one_line():
    def main():
        box = queue.LifoQueue()
        box.put(0)

        def add():
            box.put(box.queue[-1] + 1)

        for thread in [vthreads.spawn(add), vthreads.spawn(add)]:
            thread.join()
        assert box.get() == 2

    assert "switched out in" in str(find(main))


def test_a_thread_is_not_switched_out_inside_no_preemption():
    class Guarded(LostUpdate):
        add = vthreads.no_preemption()(LostUpdate.add)

    explore(Guarded.main, 60)


def test_a_failure_that_does_not_repeat_says_so():
    outcomes = iter([1, 1, 0])
    assert "did not come again" in str(find(lambda: 1 / next(outcomes, 1)))


def order_of_a_run(seed):
    def main():
        log, channels = [], [vthreads.Channel(9), vthreads.Channel(9)]

        def work(name):
            for channel in channels:
                log.append(name)
                channel.send(name)

        for thread in [vthreads.spawn(work, name) for name in "abc"]:
            thread.join()
        return "".join(
            log + [vthreads.select(*(c.receiving() for c in channels))[1] for _ in range(6)]
        )

    return simulate(main, seed)


def test_a_seed_gives_the_same_run_in_another_process_and_seeds_differ():
    source = """
        import vthreads
        vthreads.patch_all()
        from tests.simulation.test_exploring import order_of_a_run
        print(*map(order_of_a_run, range(12)))
    """
    orders = [order_of_a_run(seed) for seed in range(12)]
    assert program(source).stdout.split() == orders
    assert len(set(orders)) > 4


def test_an_import_in_the_first_run_does_not_shift_the_schedule(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("for _ in range(9):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Importing(LostUpdate):
        def add(self):
            importlib.import_module("imported_late")
            super().add()

    found = find(Importing.main)
    del sys.modules["imported_late"]
    replays(Importing, found, 1)
    del sys.modules["imported_late"]


def test_a_librarys_cache_does_not_shift_the_schedule():
    class Parsing(LostUpdate):
        def add(self):
            urllib.parse.urlsplit("scheme://host/path")  # Only a miss makes a named tuple.
            super().add()

    found = find(Parsing.main)
    urllib.parse.urlsplit.cache_clear()
    replays(Parsing, found, 1)


def test_the_programs_own_trace_function_still_sees_every_line():
    lines = set()

    def trace(frame, event, argument):
        if event == "line" and frame.f_code is LostUpdate.add.__code__:
            lines.add(frame.f_lineno - frame.f_code.co_firstlineno)
        return trace

    previous = threading.gettrace()
    threading.settrace(trace)
    try:
        find(LostUpdate.main)
        explore(LostUpdateFixed.main, 12)
    finally:
        threading.settrace(previous)
    assert lines == {1, 2}


def test_a_listed_schedule_survives_being_a_number():
    departures = {Position(0, 0, 0): 1, Position(700, 123456, 8): 64}
    assert seeds.strategy_of(seeds.listing(departures))._departures == departures
