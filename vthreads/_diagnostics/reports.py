"""The reports: a dump as text or JSON, and the summary that `vthreads top` shows."""

import dataclasses
import json
from collections import defaultdict
from typing import Literal

from vthreads._core import (
    Shield,
    Task,
    blocking_unbounded,
    current_task,
    runtime,
    shadows,
    stalls,
    status,
)
from vthreads._diagnostics import stacks, text, waits
from vthreads._diagnostics.counters import stats
from vthreads._diagnostics.pause import collection_paused
from vthreads._diagnostics.schema import CallRow, CarrierRow, FrameRow, Overview, WaitRow
from vthreads._diagnostics.snapshot import Record, Snapshot, name_of
from vthreads._diagnostics.spread import spread
from vthreads._diagnostics.stacks import Frame, Stack
from vthreads._os.unpatched import os, time

VERSION = 1  # raised when a field is removed or changes its meaning, not when one is added
_SAMPLE = 1000
_ROWS = 50


def dump(format: Literal["text", "json"] = "text") -> str:
    """Describe every thread: its state, its stack, and what it waits on. Deadlocks come first."""
    if format not in ("text", "json"):
        raise ValueError(f"format is {format!r}; set it to 'text' or 'json'.")
    # Off the carrier, which a large dump would hold up, and where preemption could split a batch.
    with Shield():  # A thread that is out of time may want to know why.
        return blocking_unbounded(_dump, format, current_task())


def _dump(format: str, caller: Task) -> str:
    with collection_paused():
        return as_text(caller) if format == "text" else as_json(caller)


def as_text(caller: Task | None = None) -> str:
    snapshot = Snapshot(list(runtime.tasks()), caller)
    return text.render(snapshot, _overview())


def as_json(caller: Task | None = None) -> str:
    snapshot = Snapshot(list(runtime.tasks()), caller)
    head = {
        **_overview(),
        "deadlocks": snapshot.deadlocks(),
        "stacks": [_frames(stack) for stack in snapshot.table.stacks],
    }
    # In pieces, since the encoder keeps the GIL for the whole of a call.
    records, now = list(snapshot.records.values()), snapshot.taken_at
    pieces = (
        json.dumps([_thread(record, now) for record in records[start : start + 1000]])[1:-1]
        for start in range(0, len(records), 1000)
    )
    return f'{json.dumps(head)[:-1]}, "threads": [{", ".join(pieces)}]}}'


def summary() -> str:
    """It is asked for every second, so it reads only a sample of a large program's stacks."""
    tasks = list(runtime.tasks())
    weights = _sample(tasks)
    weights.update(dict.fromkeys(shadows.calls_in_progress(), 1))
    snapshot = Snapshot([*weights, *waits.awaited(tasks)])
    stands_for = {task.ident: weight for task, weight in weights.items()}
    sites = [stacks.site_of(stack) for stack in snapshot.table.stacks]
    rows: dict[tuple[str, Frame | None], WaitRow] = {}
    for record in snapshot.records.values():
        weight = stands_for.get(record.ident, 0) if record.virtual else 1
        if weight and record.wait is not None:
            kind, site = record.wait.kind, sites[record.stack]
            blank = WaitRow(kind=kind, site=site, threads=0, longest=0, estimated=False)
            row = rows.setdefault((kind, site), blank)
            row["threads"] += weight
            row["longest"] = max(row["longest"], _seconds(record, snapshot.taken_at) or 0)
            row["estimated"] |= weight > 1
    busiest = sorted(rows.values(), key=lambda row: -row["threads"])[:_ROWS]
    deadlocks = [[snapshot.records[i].name for i in cycle] for cycle in snapshot.deadlocks()]
    return json.dumps({**_overview(), "waits": busiest, "deadlocks": deadlocks})


def _sample(tasks: list[Task]) -> dict[Task, float]:
    """Some threads for each type of thing waited on, with how many threads each stands for."""
    kinds: defaultdict[type, list[Task]] = defaultdict(list)
    for task in tasks:
        if (waiter := task.waiter) is not None:
            kinds[type(waiter.on)].append(task)
    weights: defaultdict[Task, float] = defaultdict(float)
    for group in kinds.values():
        for task, weight in spread(group, _SAMPLE):
            weights[task] += weight
    return weights


def _overview() -> Overview:
    pinning = [place for place in stalls.stalled.copy().values() if place.pins]
    pinning.sort(key=lambda place: -place.longest)
    return {
        "version": VERSION,
        "pid": os.getpid(),
        "time": time.time(),
        "stats": dataclasses.asdict(stats()),
        "carriers": [_carrier(carrier) for carrier in status.carriers()],
        "pins": [
            {
                "count": place.pins,
                "longest": round(place.longest, 3),
                "stack": _frames(place.stack),
            }
            for place in pinning[:_ROWS]
        ],
        "c_calls": sorted(_c_calls(), key=lambda row: -row["seconds"])[:_ROWS],
    }


def _c_calls() -> list[CallRow]:
    """The time in long C calls by call site. Those handed off count when they have returned."""
    return [
        {
            "site": _frames([site])[0],
            "count": place.count,
            "seconds": round(place.seconds, 3),
            "longest": round(place.longest, 3),
            "stalled": places is stalls.stalled,
        }
        for places in (stalls.stalled, stalls.handed_off)
        for site, place in places.copy().items()
    ]


def _carrier(carrier: status.CarrierStatus) -> CarrierRow:
    task = carrier.task
    return {
        "name": carrier.name,
        "native_id": carrier.native_id,
        "state": "idle" if task is None else "pinned" if carrier.is_pinned else "running",
        "thread": None if task is None else task.ident,
        "thread_name": None if task is None else name_of(task.thread, task.ident),
        "seconds": None if task is None else round(carrier.turn, 3),
        "threads": carrier.started,
        "queued": carrier.queued,
    }


def _frames(stack: Stack | list[tuple[str, int, str]]) -> list[FrameRow]:
    return [{"file": file, "line": line, "function": function} for file, line, function in stack]


def _seconds(record: Record, now: float) -> float | None:
    since = None if record.wait is None else record.wait.since
    return None if since is None else round(now - since, 3)


def _thread(record: Record, now: float) -> dict[str, object]:
    wait, scope = record.wait, record.scope
    return {
        "id": record.ident,
        "name": record.name,
        "virtual": record.virtual,
        "daemon": record.daemon,
        "state": record.state,
        "carrier": record.carrier,
        "scope": scope and {"name": scope.name, "owner": scope.owner},
        "stack": record.stack,
        "wait": wait
        and {
            "kind": wait.kind,
            "on": wait.on,
            "holder": wait.holder,
            "seconds": _seconds(record, now),
            "timed": wait.timed,
        },
    }
