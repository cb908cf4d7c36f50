"""Calls into C libraries, with no wrapping, beside the same calls on OS threads."""

import contextlib
import ctypes
import getpass
import importlib
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from statistics import median

import psutil

from benchmarks.apps import c_calls
from benchmarks.harness import Ahead, Below, Figures, Run, benchmark, percentile
from benchmarks.workloads.scheduling import timed, together
from benchmarks.workloads.servers import SCRIPT, _free_port, _server

PEERS = ["vthreads", "threads"]
Call = Callable[[], object]
# It starts what the library needs, and gives a call of 50 ms that any thread may make.
Prepare = Callable[[contextlib.ExitStack], Call]

_GAP, _FIRST_GAP = "worst gap as judged, ms", "worst gap in the first calls, ms"


def _grpcio(stack: contextlib.ExitStack) -> Call:
    port = _free_port()
    command = [sys.executable, "-m", "benchmarks.apps.slow_grpc", str(port)]
    stack.enter_context(_server(command, "Serving"))
    options = [("grpc.enable_http_proxy", 0)]
    channel = importlib.import_module("grpc").insecure_channel(f"ipv4:127.0.0.1:{port}", options)
    echo = channel.unary_unary("/Slow/Echo")

    def call() -> None:
        assert echo(b"ping") == b"ping"

    return call


def _mysqlclient(stack: contextlib.ExitStack) -> Call:
    folder, port = stack.enter_context(tempfile.TemporaryDirectory()), _free_port()
    command = ["mariadbd", "--no-defaults", f"--datadir={folder}", f"--socket={folder}/socket"]
    command += ["--bind-address=127.0.0.1", f"--port={port}", f"--user={getpass.getuser()}"]
    command += ["--skip-grant-tables", "--skip-innodb", "--default-storage-engine=MEMORY"]
    command += ["--skip-name-resolve", "--max-connections=600", "--back-log=600"]
    stack.enter_context(_server(command, "ready for connections"))
    connect, own = importlib.import_module("MySQLdb").connect, threading.local()

    def call() -> None:
        if not hasattr(own, "cursor"):
            own.connection = connect(host="127.0.0.1", port=port)
            own.cursor = own.connection.cursor()
        own.cursor.execute("SELECT SLEEP(0.05)")
        assert own.cursor.fetchone() == (0,)

    return call


def _pyzmq(stack: contextlib.ExitStack) -> Call:
    zmq = importlib.import_module("zmq")
    context, own = zmq.Context(), threading.local()

    def call() -> None:
        if not hasattr(own, "socket"):
            own.socket = context.socket(zmq.PULL)
        assert own.socket.poll(50) == 0

    return call


def _ctypes(stack: contextlib.ExitStack) -> Call:
    usleep = ctypes.CDLL(None).usleep

    def call() -> None:
        assert usleep(50_000) == 0

    return call


def _beside_a_heartbeat(run: Run, call: Call, count: int, rounds: list[int]) -> Figures:
    """The workers are running before any calls, as a new thread could go to a spare carrier."""
    spawn, wait = run.spawner()
    meeting = threading.Barrier(count + 1)
    beats = [time.perf_counter()]
    stop = False

    def beat() -> None:
        while not stop:
            time.sleep(0.005)
            beats.append(time.perf_counter())

    def work() -> None:
        try:
            for calls in rounds:
                meeting.wait()
                for _ in range(calls):
                    call()
                meeting.wait()
            meeting.wait()  # so that no thread ends while the clock runs
        except Exception:
            meeting.abort()
            raise

    def phase() -> tuple[float, float]:
        """The seconds that it took, and the worst gap in milliseconds."""
        time.sleep(0.1)
        first, began = len(beats) - 1, time.perf_counter()
        meeting.wait()
        meeting.wait()
        seconds = time.perf_counter() - began
        seen = [*beats[first:], time.perf_counter()]
        return seconds, 1000 * max(b - a for a, b in zip(seen, seen[1:], strict=False))

    threads = [spawn(beat), *(spawn(work) for _ in range(count))]
    phases = [run.call(phase) for _ in rounds]
    (_, first_gap), (seconds, gap) = phases[0], phases[-1]
    meeting.wait()
    stop = True
    for thread in threads:
        wait(thread)
    # The target is 3 times OS threads' gap or 50 ms, so smaller gaps of theirs count as 50 / 3.
    allowed = max(gap, 50 / 3) if run.peer == "threads" else gap
    return {"s": seconds, "worst gap, ms": gap, _GAP: allowed, _FIRST_GAP: first_gap}


def _declare_stall(name: str, prepare: Prepare, count: int, rounds: list[int]) -> None:
    """`rounds` holds each worker's calls in each round. The last round is the one judged."""

    def measure(run: Run) -> Figures:
        with contextlib.ExitStack() as stack:
            return _beside_a_heartbeat(
                run, prepare(stack), run.size(count, 2), run.size(rounds, [1])
            )

    measure.__name__ = f"{name.lower()}_{count}"
    targets: list[Ahead | Below] = [Ahead("threads", 1 / 1.5), Ahead("threads", 1 / 3, _GAP)]
    targets += [Below(250, _FIRST_GAP)] if count == 20 else []
    title = f"{count} running threads in 50 ms calls of {name}"
    benchmark(title, PEERS, *targets)(measure)


for _name, _prepare, _rounds_of_500 in [
    ("grpcio", _grpcio, [1, 5]),
    ("mysqlclient", _mysqlclient, [1, 5]),
    ("pyzmq", _pyzmq, [1, 5]),
    ("ctypes", _ctypes, [1, 5]),
    ("NumPy", lambda stack: c_calls.numpy(), [1]),  # One call each is 25 s of computing.
    ("Pillow", lambda stack: c_calls.pillow(), [1]),
    ("bcrypt", lambda stack: c_calls.bcrypt(), [1]),
]:
    _declare_stall(_name, _prepare, 20, [1, 3])
    _declare_stall(_name, _prepare, 500, _rounds_of_500)


def _light_beside_heavy(run: Run, library: str) -> Figures:
    """Ten connections make light requests, and two make heavy ones, all without a pause."""
    port, seconds = _free_port(), run.size(4, 1)
    worker = "vthreads.gunicorn.Worker" if run.peer == "vthreads" else run.peer
    command = [sys.executable, "-m", "gunicorn", "-k", worker, "-b", f"127.0.0.1:{port}"]
    command += ["--keep-alive", "30", *(["--threads", "16"] if run.peer == "gthread" else [])]

    def wrk(connections: int, heavy_every: int) -> subprocess.Popen[str]:
        load = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s"]
        load += ["-s", str(SCRIPT), f"http://127.0.0.1:{port}/", str(heavy_every)]
        return subprocess.Popen(load, stdout=subprocess.PIPE, text=True)

    with _server([*command, "benchmarks.apps.c_views:app"], "Booting", HEAVY_LIBRARY=library):
        with socket.create_connection(("127.0.0.1", port), 60) as probe:  # until it has booted
            probe.sendall(b"GET /heavy/0 HTTP/1.0\r\n\r\n")
            assert b"200 OK" in probe.recv(4096)
        output = "".join([load.communicate()[0] for load in [wrk(10, 0), wrk(2, 1)]])
    light = [float(ms) for ms in re.findall(r"^light ([\d.]+)$", output, re.MULTILINE)]
    assert light and "wrong" not in output and "Socket errors" not in output, output[:1000]
    return {
        "p99 ms, light requests": percentile(light, 0.99),
        "median ms, light requests": median(light),
        "heavy requests/s": output.count("\nheavy ") / seconds,
    }


def _declare_view(library: str) -> None:
    def measure(run: Run) -> Figures:
        return _light_beside_heavy(run, library.lower())

    measure.__name__ = f"gunicorn_{library.lower()}"
    title = f"gunicorn, light requests beside a {library} view"
    benchmark(title, ["vthreads", "gthread"], Ahead("gthread", 1 / 2), patch=False, rounds=3)(
        measure
    )


for _name in ("bcrypt", "Pillow", "pandas"):
    _declare_view(_name)

_SHORT_CALL = Ahead("threads", 0.6 if sys.version_info < (3, 12) else 0.5)


def _additions_a_second(run: Run, count: int, passes: int) -> Figures:
    """The passes last a few seconds in all, so that each peer meets the machine at its quietest."""
    small = importlib.import_module("numpy").ones(4)

    def add() -> None:
        for _ in range(count):
            total = small + small
        assert total[0] == 2

    return {"calls/s": count / run.best(run.call, timed, add, passes=passes)}


@benchmark("50 new threads, each in 20 calls of 0.3 ms", PEERS, Ahead("threads", 1 / 1.5))
def brief_waits(run: Run) -> Figures:
    usleep = ctypes.CDLL(None).usleep

    def wait() -> None:
        for _ in range(run.size(20, 2)):
            assert usleep(300) == 0

    return {"ms": 1000 * median(timed(together, run, 50, wait) for _ in range(run.size(7, 1)))}


@benchmark("Adding two small NumPy arrays", PEERS, _SHORT_CALL)
def short_call(run: Run) -> Figures:
    return _additions_a_second(run, run.size(50_000, 100), passes=100)


@benchmark("The same beside a computing OS thread", PEERS, _SHORT_CALL)
def short_call_beside_computation(run: Run) -> Figures:
    def spin() -> None:
        while True:
            pass

    if run.peer == "vthreads":
        run.library.Thread.of_platform().daemon(True).start(spin)
    else:
        threading.Thread(target=spin, daemon=True).start()
    return _additions_a_second(run, run.size(200_000, 100), passes=20)


_IMPORT = """
import importlib, sys
from benchmarks.harness import Run
Run(sys.argv[1], False).patch()
from benchmarks.workloads.libraries import timed
print(timed(importlib.import_module, "pandas"))
"""


@benchmark("Importing NumPy and pandas", ["vthreads"], Below(1.25), patch=False, rounds=3)
def import_time(run: Run) -> Figures:
    """Each import needs a fresh process. Those are paired, so that the machine's drift cancels."""

    def seconds(peer: str) -> float:
        return float(subprocess.check_output([sys.executable, "-c", _IMPORT, peer]))

    pairs = range(run.size(21, 1))
    return {"times unpatched": median(seconds("vthreads") / seconds("threads") for _ in pairs)}


def _os_threads_for_many(run: Run, use: Callable[[int], object]) -> Figures:
    """Each thread gives its own number back, by way of a library, and then stays alive."""
    count = run.size(20_000, 100)
    meeting = threading.Barrier(count + 1)

    def work(number: int) -> object:
        result = use(number)
        meeting.wait()
        meeting.wait()
        return result

    threads = [run.library.spawn(work, number) for number in range(count)]
    meeting.wait()
    os_threads = psutil.Process().num_threads()
    meeting.wait()
    assert [thread.result() for thread in threads] == list(range(count))
    return {"OS threads": os_threads}


@benchmark("20,000 live threads that have each used pydantic", ["vthreads"], Below(49), rounds=1)
def many_users(run: Run) -> Figures:
    model = importlib.import_module("pydantic").create_model("Order", number=(int, ...))
    return _os_threads_for_many(run, lambda number: model(number=str(number)).number)


@benchmark("20,000 live threads that have each used NumPy", ["vthreads"], Below(49), rounds=1)
def many_users_of_numpy(run: Run) -> Figures:
    numpy = importlib.import_module("numpy")
    return _os_threads_for_many(run, lambda number: int((numpy.ones(1000) * number).max()))


class _ThreadLocal:
    """A number in a C thread-local, which only a bound thread can keep."""

    def __init__(self) -> None:
        self._libc, self._key = ctypes.CDLL(None), ctypes.c_uint()
        self._libc.pthread_key_create(ctypes.byref(self._key), None)

    def set(self, number: int) -> None:
        self._libc.pthread_setspecific(self._key, ctypes.c_size_t(number))

    def check(self, number: int) -> None:
        assert self._libc.pthread_getspecific(self._key) == number


def _time_threads(run: Run, count: int, work: Callable[[int], None]) -> float:
    spawn, wait = run.spawner()
    finished = []

    def start_and_wait() -> None:
        for thread in [spawn(lambda n=n: finished.append(work(n))) for n in range(count)]:
            wait(thread)

    seconds: float = run.call(timed, start_and_wait)
    assert len(finished) == count
    return seconds


@benchmark("10,000 threads that each keep a C thread-local", ["vthreads"], rounds=1)
def many_bound(run: Run) -> Figures:
    count, own = run.size(10_000, 100), _ThreadLocal()
    meeting = threading.Barrier(count)

    def work(number: int) -> None:
        own.set(number)
        meeting.wait()
        own.check(number)

    return {"s": _time_threads(run, count, work)}


def _declare_alternating(name: str, make_link: Callable[[], tuple[Call, Call]]) -> None:
    """Each thread takes from its own link and gives to the next thread's, in a ring of 200."""

    def measure(run: Run) -> Figures:
        count, steps, own = run.size(200, 4), run.size(200, 5), _ThreadLocal()
        links = [make_link() for _ in range(count)]

        def work(number: int) -> None:
            take, give = links[number][0], links[(number + 1) % count][1]
            own.set(number)
            for _ in range(steps):
                give()
                take()
                own.check(number)

        return {"µs a step": _time_threads(run, count, work) / (count * steps) * 1e6}

    measure.__name__ = f"call_and_{name}"
    title = f"200 threads that alternate a per-thread call with a wait for a {name}"
    benchmark(title, PEERS, Ahead("threads", 1))(measure)


def _queue_link() -> tuple[Call, Call]:
    link: queue.Queue[None] = queue.Queue()
    return link.get, lambda: link.put(None)


def _socket_link() -> tuple[Call, Call]:
    near, far = socket.socketpair()
    return lambda: near.recv(1), lambda: far.send(b"x")


_declare_alternating("queue", _queue_link)
_declare_alternating("socket", _socket_link)
