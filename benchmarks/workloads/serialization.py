"""Saving a thread as bytes and resuming it. No peer can do either."""

from time import perf_counter

import vthreads
from benchmarks.harness import Below, Figures, Run, benchmark

_SHALLOW, _MIDDLE, _DEEP = 5, 50, 500
_saved: list[bytes] = []
_seconds: list[float] = []


class _Block:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        pass


def _descend(depth: int, saves: int) -> int:
    """Each frame has a few variables, a loop, a `with` block and a half-evaluated expression."""
    record = {"depth": depth, "label": f"level {depth}"}
    with _Block():
        for step in [1]:
            if depth > 1:
                return record["depth"] + _descend(depth - step, saves)
            began = perf_counter()
            for _ in range(saves):
                if vthreads.park_and_serialize(_saved.append, keep_running=True):
                    return 1
            _seconds.append((perf_counter() - began) / saves)
    return 1


def _save(run: Run, depth: int, count: int) -> float:
    run.call(_descend, depth, count)
    return _seconds.pop()


def _resume(data: bytes, depth: int, count: int) -> float:
    began = perf_counter()
    for _ in range(count):
        total = vthreads.unpark_serialized(data, True).result()
        if total != depth * (depth + 1) // 2:
            raise RuntimeError(f"a thread of depth {depth} resumed with the result {total}")
    return (perf_counter() - began) / count


def _costs(run: Run, depth: int) -> Figures:
    count = run.size(5, 1)
    save = run.best(_save, run, depth, count)
    data = _saved[-1]
    _saved.clear()
    resume = run.best(run.call, _resume, data, depth, count)
    return {"save, µs": save * 1e6, "resume, µs": resume * 1e6, "bytes": len(data)}


@benchmark(
    "Save and resume a thread",
    ["vthreads"],
    *(Below(1.5, f"{figure} growth") for figure in ("save", "resume", "bytes")),
)
def depth(run: Run) -> Figures:
    """A growth is the cost of a frame from depth 50 to 500, over that from 5 to 50: 1 is linear.

    Resuming lasts until the thread has returned through all its frames.
    """
    _save(run, 1, 1)  # the first save imports the modules
    costs = {depth: _costs(run, depth) for depth in (_SHALLOW, _MIDDLE, _DEEP)}
    figures = {
        f"depth {depth}: {unit}": value
        for depth in (_SHALLOW, _MIDDLE)
        for unit, value in costs[depth].items()
    }
    for unit in costs[_DEEP]:
        early = (costs[_MIDDLE][unit] - costs[_SHALLOW][unit]) / (_MIDDLE - _SHALLOW)
        late = (costs[_DEEP][unit] - costs[_MIDDLE][unit]) / (_DEEP - _MIDDLE)
        figures[f"{unit.partition(',')[0]} growth"] = late / early
    return figures
