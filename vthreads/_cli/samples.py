"""One look at a process for `vthreads top`, and the sum of those at a master's workers."""

from dataclasses import dataclass
from typing import cast

from vthreads._diagnostics.schema import CarrierRow, Summary, WaitRow


@dataclass(frozen=True)
class Sample:
    summary: Summary
    at: float
    cost: float  # how long the process took to answer
    command: str
    cpu: float  # seconds so far
    thread_cpu: dict[int, float]  # by native id
    memory: int
    workers: tuple[int, ...] = ()


def merged(pid: int, samples: list[Sample]) -> Sample:
    """Counts are added up, and delays are those of the worst process."""
    summaries = [sample.summary for sample in samples]
    workers = tuple(each["pid"] for each in summaries if each["pid"] != pid)
    if not workers:
        return samples[0]
    stats = {
        name: (max if name.endswith("delay") else sum)(s["stats"].get(name, 0) for s in summaries)
        for name in summaries[0]["stats"]
    }
    pins = [pin for each in summaries for pin in each["pins"]]
    calls = [call for each in summaries for call in each["c_calls"]]
    summary: Summary = {
        **summaries[0],
        "pid": pid,
        "stats": stats,
        "carriers": [
            cast(CarrierRow, {**carrier, "name": f"{each['pid']} {carrier['name']}"})
            for each in summaries
            for carrier in each["carriers"]
        ],
        "waits": _merged_waits(summaries),
        "pins": sorted(pins, key=lambda pin: -pin["longest"]),
        "c_calls": sorted(calls, key=lambda call: -call["seconds"]),
        "deadlocks": [cycle for each in summaries for cycle in each["deadlocks"]],
    }
    return Sample(
        summary=summary,
        at=min(sample.at for sample in samples),
        cost=max(sample.cost for sample in samples),
        command=samples[0].command,
        cpu=sum(sample.cpu for sample in samples),
        thread_cpu={k: v for sample in samples for k, v in sample.thread_cpu.items()},
        memory=sum(sample.memory for sample in samples),
        workers=workers,
    )


def _merged_waits(summaries: list[Summary]) -> list[WaitRow]:
    rows: dict[object, WaitRow] = {}
    for wait in (wait for each in summaries for wait in each["waits"]):
        row = rows.setdefault((wait["kind"], *(wait["site"] or ())), {**wait, "threads": 0})
        row["threads"] += wait["threads"]
        row["longest"] = max(row["longest"], wait["longest"])
        row["estimated"] |= wait["estimated"]
    return sorted(rows.values(), key=lambda row: -row["threads"])
