"""With gates, real libraries give running virtual threads what they give OS threads.

The threads of a test share one carrier and have all started before any calls the library, so a
call that held up the carrier would keep its partner from ever running.
"""

import ctypes
import errno
import io
import os
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, program, results
from vthreads._gates.gating import status

pytestmark = pytest.mark.usefixtures("gates")

WAITING_FOR_LOCKS = "SELECT 1 FROM pg_locks WHERE NOT granted"


@pytest.fixture
def together(alone):
    def run(*functions):
        meeting = threading.Barrier(len(functions))
        return results([alone(lambda f: (meeting.wait(), f())[1], each) for each in functions])

    return run


def numpy_call(package):
    numpy = package("numpy")
    ones = numpy.ones(7000, dtype=numpy.int64)
    return lambda: numpy.convolve(ones, ones)


def pillow_call(package):
    images = package("PIL.Image")
    photo = images.new("RGB", (2000, 2000))
    return lambda: photo.resize((50, 50), images.LANCZOS)


def bcrypt_call(package):
    bcrypt = package("bcrypt")
    salt = bcrypt.gensalt(9)
    return lambda: bcrypt.hashpw(b"password", salt)


@pytest.mark.parametrize("prepare", [numpy_call, pillow_call, bcrypt_call])
def test_a_sibling_runs_during_a_long_computation(package, together, prepare):
    call, overlaps, beats = prepare(package), [], []

    def compute():
        while not overlaps:
            before = len(beats)
            call()
            if len(beats) > before + 5:  # more than a preemption on each side would allow
                overlaps.append(before)

    def beat():
        deadline = time.monotonic() + PATIENCE / 2
        while not overlaps and time.monotonic() < deadline:
            beats.append(time.sleep(0.0005))
        overlaps.append(None)

    together(compute, beat)
    assert overlaps[0] is not None


def test_threads_that_use_numpy_keep_no_shadow_and_their_own_settings(package, together):
    numpy, meeting = package("numpy"), threading.Barrier(2)
    random, before = package("numpy.random"), status().kept_shadows

    def divide(on_zero):
        with numpy.errstate(divide=on_zero):
            numpy.linalg.inv(random.default_rng(0).random((2, 2)))
            meeting.wait()
            assert status().kept_shadows <= before
            meeting.wait()
            try:
                return (numpy.ones(1) / 0)[0]
            except FloatingPointError:
                return None

    assert together(lambda: divide("raise"), lambda: divide("ignore")) == [None, numpy.inf]


def test_pyzmq_receives_from_a_sibling(package, together):
    zmq = package("zmq")
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://pair")
        b.connect("inproc://pair")
        a.rcvtimeo = b.rcvtimeo = 1000 * PATIENCE
        asked, _ = together(lambda: (a.send(b"ping"), a.recv())[1], lambda: b.send(b.recv() * 2))
    assert asked == b"pingping"


def test_ffi_errno_is_each_threads_own(package, together):
    ffi = package("cffi").FFI()
    ffi.cdef("int close(int); int chdir(const char *);")
    libc, both_failed = ffi.dlopen(None), threading.Barrier(2)

    def errno_after(call, argument):
        return lambda: (call(argument), both_failed.wait(), ffi.errno)[2]

    found = together(errno_after(libc.close, -1), errno_after(libc.chdir, b"/nonexistent"))
    assert found == [errno.EBADF, errno.ENOENT]


def test_a_ctypes_read_waits_for_a_sibling(together):
    (near, far), buffer = os.pipe(), ctypes.create_string_buffer(4)
    read, reading = ctypes.CDLL(None).read, threading.Event()
    try:
        together(
            lambda: (reading.set(), read(near, buffer, 4)),
            lambda: (reading.wait(), os.write(far, b"ping")),
        )
    finally:
        os.close(far)
        os.close(near)
    assert buffer.raw == b"ping"


def test_threads_share_an_lxml_parser_whose_streams_wait(package, together):
    etree = package("lxml.etree")
    parser = etree.XMLParser()

    class Stream:
        def __init__(self, text):
            self._content = io.BytesIO(text)

        def read(self, size):
            time.sleep(0.001)
            return self._content.read(5)

    def parse(tag):
        return lambda: etree.parse(Stream(f"<{tag}></{tag}>".encode()), parser).getroot().tag

    assert together(*map(parse, ["first", "second", "third"])) == ["first", "second", "third"]


def test_pydantic_validators_meet(package, together):
    pydantic, meeting = package("pydantic"), threading.Barrier(3)

    class Order(pydantic.BaseModel):
        number: int

        @pydantic.field_validator("number")
        @classmethod
        def meet(cls, number):
            meeting.wait()
            return number

    assert together(*[lambda n=n: Order(number=str(n)).number for n in range(3)]) == [0, 1, 2]


def test_a_grpc_server_answers_its_own_process(package):
    package("grpc")

    def main():
        from concurrent.futures import ThreadPoolExecutor

        import grpc

        import vthreads

        vthreads.configure(parallelism=1)
        vthreads.patch_all()  # after the import, unlike the other tests here
        methods = {"Double": grpc.unary_unary_rpc_method_handler(lambda text, context: text * 2)}
        handler = grpc.method_handlers_generic_handler("Text", methods)
        server = grpc.server(ThreadPoolExecutor(2), [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        with grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as to:
            answers = ThreadPoolExecutor(2).map(to.unary_unary("/Text/Double"), [b"a", b"b", b"c"])
            assert list(answers) == [b"aa", b"bb", b"cc"]
        server.stop(None).wait()

    program(main)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_driver_that_parks_takes_no_os_threads(package, postgres_port, together, driver):
    connect = package(driver).connect
    address = {"host": "127.0.0.1", "port": postgres_port, "user": "postgres"}
    holder, waiter = connections = [connect(**address) for _ in range(2)]
    holder.cursor().execute("SELECT pg_advisory_lock(1)")

    def release():
        cursor = holder.cursor()
        while not (cursor.execute(WAITING_FOR_LOCKS), cursor.fetchall())[1]:
            pass
        during = status().kept_shadows, vthreads.stats().compensations
        cursor.execute("SELECT pg_advisory_unlock(1)")
        return during

    before, hand_offs = status().kept_shadows, status().hand_offs
    compensations = vthreads.stats().compensations
    _, during = together(lambda: waiter.cursor().execute("SELECT pg_advisory_lock(1)"), release)
    for connection in connections:
        connection.close()
    assert during[0] <= before and during[1] == compensations
    assert status().hand_offs == hand_offs
