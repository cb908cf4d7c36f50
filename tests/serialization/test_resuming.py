"""What a resumed thread keeps, and how the original ends."""

import collections
import functools
import itertools
import sys
import traceback
import weakref

import pytest

import vthreads
from tests.serialization import support
from tests.serialization.support import bytes_of, hop, pause, resume, save, written
from tests.support import PATIENCE, program, quiet, results

events = []
MISSING = object()


@pytest.fixture(autouse=True)
def no_events():
    events.clear()


class Block:
    def __enter__(self):
        events.append("enter")

    def __exit__(self, *exc_info):
        events.append("exit")


def guarded(call):
    try:
        with Block():
            try:
                raise KeyError("first")
            except KeyError:
                return call()
    except BaseException:
        events.append("except")
        raise
    finally:
        events.append("finally")


class Constructed:
    def __init__(self):
        self.value = guarded(pause)


def through_every_kind_of_call():
    starred = functools.partial(guarded, lambda: guarded(*[lambda: Constructed().value]))
    return guarded(starred)


def test_the_call_returns_the_value_and_the_bytes_serve_many_times():
    data = save(lambda x: [x, pause()], 1)
    assert [resume(data, "a"), resume(bytearray(data), "b"), resume(memoryview(data))] == [
        [1, "a"],
        [1, "b"],
        [1, None],
    ]


def test_clean_up_belongs_to_the_copy():
    data = save(through_every_kind_of_call)
    assert events == ["enter"] * 4
    assert resume(data, 5) == 5
    assert events == ["enter"] * 4 + ["exit", "finally"] * 4


def test_with_keep_running_both_go_on():
    assert vthreads.run(guarded, lambda: ("got", pause(keep_running=True))) == ("got", None)
    assert resume(written.pop(), 1) == ("got", 1)
    assert events == ["enter", "exit", "finally", "exit", "finally"]


def test_an_error_from_write_comes_from_the_call():
    def full(data):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        vthreads.run(guarded, lambda: vthreads.park_and_serialize(full))
    assert events == ["enter", "exit", "except", "finally"]


def test_the_end_of_a_saved_thread_is_not_reported_and_leaves_no_exception_behind(alone):
    reports = []
    builder = quiet().uncaught_exception_handler(lambda thread, error: reports.append(error))
    bytes_of(builder.start(guarded, pause))
    assert not reports
    saved, following = alone(guarded, pause), alone(sys.exception)
    bytes_of(saved)
    assert following.result(PATIENCE) is None


def test_ending_one_thread_leaves_the_handlers_of_others_in_the_same_function(start):
    def maybe(number):
        vthreads.yield_now()
        return pause() if number % 2 else 1 / 0

    threads = [start(guarded, functools.partial(maybe, number)) for number in range(40)]
    for thread in threads:
        thread.join(PATIENCE)
    assert (events.count("except"), len(written)) == (20, 20)
    copies = [vthreads.unpark_serialized(data, number) for number, data in enumerate(written)]
    assert results(copies) == list(range(20))


def test_frames_and_closures_share_objects_and_variables():
    def outer():
        items, count = [], 0

        def bump(same):
            nonlocal count
            pause()
            count += 1
            same.append(count)
            events.append("a true global")

        bump(items)
        count += 10
        bump(items)
        return items, count

    assert hop(outer) == ([1, 12], 12)
    assert events == ["a true global"] * 2


def test_unbound_variables_stay_unbound():
    def job(parameter, *rest, keyword=1, **others):
        del parameter, keyword
        pause()
        return sorted(locals()), rest, others

    assert hop(job, 1, 2) == (["others", "rest"], (2,), {})


def test_loops_see_changes_to_what_they_run_over():
    def job():
        seen, queue, table = [], [1], collections.defaultdict(int, a=1, b=2, c=3)
        for item in queue:
            pause()
            queue += [item + 1] * (item < 3)
        for key, value in table.items():
            pause()
            table["c"] += 10
            seen.append((key, value))
        for value in reversed(table.values()):
            pause()
            table["a"] += 1
            seen.append(value)
        for number in itertools.count(5, 2):
            pause()
            if number > 7:
                return queue, seen, number

    assert hop(job) == ([1, 2, 3], [("a", 1), ("b", 2), ("c", 23), 33, 2, 3], 9)


def test_a_view_of_a_dict_stays_live():
    def job():
        table = {}
        keys = table.keys()
        table[pause()] = 1
        return list(keys)

    assert hop(job, value="new") == ["new"]


def test_an_unfinished_expression_goes_on_with_the_global_that_it_read():
    def job():
        events.append([pause() for _ in "ab"])
        events.append(*[pause()])
        list.append(events, pause())
        support.written.insert(0, pause())

    hop(job, value=1)
    assert (events, written) == ([[1, 1], 1, 1], [1])


def test_a_variable_a_loop_or_a_block_has_a_copy_of_a_global(deploy):
    source = """
        class Block(list):
            __enter__ = list.copy
            def leave(self, *exc_info): self.append("left")
            __exit__ = leave
        DONE, TODO, BLOCK = [], [], Block()
        def job(done, pause):
            TODO.extend("abc")
            with BLOCK:
                for item in TODO:
                    done.append((item, item == "b" and pause()))
            return done, DONE, TODO, BLOCK
    """
    module = deploy(source)
    data = save(module.job, module.DONE, pause)
    deploy(source)
    assert resume(data, 1) == ([("a", False), ("b", 1), ("c", False)], [], [], [])


def test_a_modules_sentinel_is_still_itself():
    assert hop(lambda found=MISSING: (pause(), found is MISSING)) == (None, True)


class StatusError(OSError):
    __slots__ = ("status",)

    def __init__(self, status):
        super().__init__(5, f"status {status}")
        self.status = status


def test_the_exception_being_handled_keeps_its_history():
    def job(call):
        try:
            try:
                {}["key"]
            except KeyError as error:
                raise StatusError(503) from error
        except StatusError:
            call()
            raise

    def outcome(call):
        try:
            job(call)
        except StatusError as error:
            chain = [
                (repr(e), traceback.extract_tb(e.__traceback__)) for e in (error, error.__cause__)
            ]
            return error.status, error.errno, chain

    assert hop(outcome, pause) == outcome(int)


def test_a_traceback_has_the_frames_lines_and_columns_of_a_straight_run():
    def inner(call):
        call()
        return 1 / 0

    def outer(call):
        try:
            return 1 + guarded(lambda: inner(
                call
            ))  # fmt: skip
        except ZeroDivisionError:
            return traceback.format_exc().partition("During handling")[2]

    assert hop(outer, pause) == outer(int)
    assert "in inner" in outer(int)


def test_saving_again_does_not_grow_the_bytes_or_the_stack():
    def descend(depth):
        if depth:
            return descend(depth - 1)
        while True:
            events.append(len(traceback.extract_stack()))
            pause()

    data, sizes = save(guarded, functools.partial(descend, 5)), set()
    for _ in range(100):
        data = bytes_of(vthreads.unpark_serialized(data))
        sizes.add(len(data))
    assert len(sizes) == 1
    assert len(set(events[2:])) == 1


class Tracked:
    pass


def test_a_resumed_frame_keeps_nothing_alive_that_it_drops(alone, no_collection):
    def job():
        item = Tracked()
        pause()
        reference = weakref.ref(item)
        del item
        return reference()

    # Without the GIL, an object is freed at once only on the OS thread that made it.
    assert alone(resume, save(job)).result(PATIENCE) is None


def test_a_deep_stack_and_a_large_function(deploy):
    def descend(depth):
        return descend(depth - 1) + 1 if depth else pause()

    assert hop(descend, 800, value=1) == 801
    names = [f"v{n}" for n in range(400)]
    body = "".join(f"    {name} = {n + 1000}\n" for n, name in enumerate(names))
    total = f"sum([{', '.join(names)}, pause()])"
    module = deploy(f"def job(pause):\n{body}    try: return {total}\n    finally: pass")
    assert hop(module.job, pause, value=1) == sum(range(1000, 1400)) + 1


class Hot:
    def __init__(self, number):
        if number % 1000 == 999:
            pause()
        self.value = number


def test_code_that_the_interpreter_has_specialised():
    def job():
        total = 0
        for number in [*range(3000)]:
            total += Hot(number).value
        return total

    assert hop(job) == sum(range(3000))


def test_saving_and_resuming_under_a_tracer_and_a_profiler():
    def script():
        import sys
        import threading

        from tests.serialization import test_resuming
        from tests.serialization.support import hop

        lines = set()

        def trace(frame, event, argument):
            if frame.f_code.co_name == "guarded":
                assert callable(frame.f_locals["call"])
                lines.add(frame.f_lineno - frame.f_code.co_firstlineno)
            return trace

        threading.settrace(trace)
        threading.setprofile(lambda frame, event, argument: frame.f_lineno)
        for _ in range(20):
            assert hop(test_resuming.through_every_kind_of_call, value=3) == 3
        assert sorted(lines) == [0, 1, 2, 3, 4, 5, 6, 11], lines
        assert "except" not in test_resuming.events and sys.exception() is None

    program(script)
