"""The parts of the JSON reports that the text dump and `vthreads top` read back."""

from typing import TypedDict


class FrameRow(TypedDict):
    file: str
    line: int
    function: str


class CarrierRow(TypedDict):
    name: str
    native_id: int
    state: str
    thread: int | None  # This and the next two are None for an idle carrier.
    thread_name: str | None
    seconds: float | None
    threads: int
    queued: int


class PinRow(TypedDict):
    count: int
    longest: float
    stack: list[FrameRow]


class CallRow(TypedDict):
    site: FrameRow
    count: int
    seconds: float
    longest: float
    stalled: bool  # These calls held up their carrier. The others were handed off.


class WaitRow(TypedDict):
    kind: str
    site: tuple[str, int, str] | None
    threads: float
    longest: float
    estimated: bool


class Overview(TypedDict):
    version: int
    pid: int
    time: float
    stats: dict[str, float]
    carriers: list[CarrierRow]
    pins: list[PinRow]
    c_calls: list[CallRow]


class Summary(Overview):
    waits: list[WaitRow]
    deadlocks: list[list[str]]
