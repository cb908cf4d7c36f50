"""Sending and receiving."""

import array
import io
import os
import socket
import sys

import pytest

import vthreads
from tests.io.net.support import BULK, clog, outcome, parked, read_exactly
from tests.support import PATIENCE, results, until


def into(method):
    def receive(sock, size, flags=0):
        buffer = bytearray(size)
        return bytes(buffer[: method(sock, buffer, flags)])

    return receive


RECEIVES = {
    "recv": lambda sock, size, flags=0: sock.recv(size, flags),
    "recvfrom": lambda sock, size, flags=0: sock.recvfrom(size, flags)[0],
    "recvmsg": lambda sock, size, flags=0: sock.recvmsg(size, 0, flags)[0],
    "recv_into": into(lambda sock, buffer, flags: sock.recv_into(buffer, flags=flags)),
    "recvfrom_into": into(lambda sock, buffer, flags: sock.recvfrom_into(buffer, 0, flags)[0]),
    "recvmsg_into": into(
        lambda sock, buffer, flags: sock.recvmsg_into(iter([buffer]), 0, flags)[0]
    ),
}
SENDS = {
    "send": lambda sock, data: sock.send(data),
    "send with flags": lambda sock, data: sock.send(data, socket.MSG_DONTROUTE),
    "sendall": lambda sock, data: sock.sendall(data) or len(data),
    "sendall of an array": lambda sock, data: sock.sendall(array.array("I", data)) or len(data),
    "sendmsg": lambda sock, data: sock.sendmsg(iter([data[:3], b"", data[3:-1], data[-1:]])),
}
receives = pytest.mark.parametrize("receive", RECEIVES.values(), ids=RECEIVES)
sends = pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)


@receives
def test_a_receive_parks_until_data_comes(run, pair, timeout, receive):
    near, far = pair
    near.settimeout(timeout)
    reader = parked(run(receive, near, 8))
    assert (near.gettimeout(), os.get_blocking(near.fileno())) == (timeout, timeout is None)
    run(far.send, b"data")
    assert reader.result(PATIENCE) == b"data"


@sends
def test_a_send_parks_until_there_is_room(run, pair, timeout, send):
    near, far = pair
    backlog = clog(near)
    near.settimeout(timeout)
    writer = parked(run(send, near, b"data"))
    assert run(read_exactly, far, backlog + 4).result(PATIENCE)[backlog:] == b"data"
    assert writer.result(PATIENCE) == 4


@sends
def test_without_a_timeout_a_send_sends_everything(run, pair, send):
    near, far = pair
    writer = parked(run(send, near, BULK))
    assert results([run(read_exactly, far, len(BULK)), writer]) == [BULK, len(BULK)]


def test_with_a_timeout_a_send_sends_what_fits(run, pair):
    near, far = pair
    near.settimeout(PATIENCE)
    sent = run(near.send, BULK).result(PATIENCE)
    assert 0 < sent < len(BULK)
    assert read_exactly(far, sent) == BULK[:sent]


def test_a_broken_send_returns_its_count_where_sendall_raises(run, keep):
    outcomes = []
    for method in (socket.socket.send, socket.socket.sendall):
        near, far = map(keep, socket.socketpair())
        writer = parked(run(method, near, BULK))
        far.close()
        outcomes.append(outcome(writer))
    assert 0 < outcomes[0] < len(BULK)
    assert isinstance(outcomes[1], ConnectionError)


def test_every_call_times_out_and_leaves_the_socket_usable(run, pair):
    near, far = pair
    clog(near)
    near.settimeout(0.002)
    threads = [run(receive, near, 1) for receive in RECEIVES.values()]
    threads += [run(send, near, b"data") for send in SENDS.values()]
    assert {repr(outcome(thread)) for thread in threads} == {"TimeoutError('timed out')"}
    far.send(b"late")
    assert run(near.recv, 8).result(PATIENCE) == b"late"


def test_the_timeout_of_sendall_covers_the_whole_call(run, pair):
    near, far = pair
    near.settimeout(0.05)
    writer = run(near.sendall, bytes(1 << 28))
    far.settimeout(0.01)
    while writer.is_alive():
        outcome(run(lambda: (far.recv(1 << 16), vthreads.sleep(0.001))))
    assert isinstance(outcome(writer), TimeoutError)


def test_calls_that_must_not_wait_do_not(run, pair):
    near, _ = pair
    clog(near)
    threads = [run(receive, near, 1, socket.MSG_DONTWAIT) for receive in RECEIVES.values()]
    threads += [run(method, b"x", socket.MSG_DONTWAIT) for method in (near.send, near.sendall)]
    assert {type(outcome(thread)) for thread in threads} == {BlockingIOError}
    near.setblocking(False)
    threads = [run(receive, near, 1) for receive in RECEIVES.values()]
    threads += [run(send, near, b"data") for send in SENDS.values()]
    assert {type(outcome(thread)) for thread in threads} == {BlockingIOError}


@receives
def test_waitall_fills_the_buffer_or_reaches_the_end(alone, pair, receive):
    near, far = pair
    reader = alone(receive, near, len(BULK), socket.MSG_WAITALL)
    alone(far.sendall, BULK + b"tail").result(PATIENCE)
    assert reader.result(PATIENCE) == BULK
    far.close()
    assert alone(receive, near, 8, socket.MSG_WAITALL).result(PATIENCE) == b"tail"


def test_peeking_leaves_the_data(run, pair):
    near, far = pair
    reader = parked(run(near.recv, 4, socket.MSG_PEEK | socket.MSG_WAITALL))
    results([run(far.send, b"da")])
    results([run(far.send, b"ta")])
    assert b"data".startswith(reader.result(PATIENCE))
    assert near.recv(8) == b"data"


def test_datagrams_carry_their_addresses(run, keep, timeout):
    inbox, sender = (keep(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
    for sock in (inbox, sender):
        sock.bind(("127.0.0.1", 0))
        sock.settimeout(timeout)
    reader = parked(run(inbox.recvfrom, 8))
    run(sender.sendto, b"", ("localhost", inbox.getsockname()[1]))
    assert reader.result(PATIENCE) == (b"", sender.getsockname())


def test_sendto_parks_while_a_unix_receiver_is_full(run, keep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inbox, sender = (keep(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) for _ in range(2))
    inbox.bind("inbox")
    count = 0
    with pytest.raises(BlockingIOError):
        while sender.sendto(b"filler", socket.MSG_DONTWAIT, "inbox"):
            count += 1
    writer = parked(run(sender.sendto, b"last", "inbox"))
    assert [inbox.recv(8) for _ in range(count + 1)][-1] == b"last"
    assert writer.result(PATIENCE) == 4


def test_descriptors_are_passed_once_with_a_long_message(run, pair, keep):
    near, far = pair
    source, sink = map(keep, socket.socketpair())
    writer = parked(run(socket.send_fds, near, [BULK], [sink.fileno()]))
    data, received = b"", []
    while len(data) < len(BULK):
        piece, fds, *_ = run(socket.recv_fds, far, 1 << 18, 4).result(PATIENCE)
        data += piece
        received += [keep(socket.socket(fileno=fd)) for fd in fds]
    assert (data, writer.result(PATIENCE), len(received)) == (BULK, len(BULK), 1)
    received[0].send(b"x")
    assert source.recv(1) == b"x"


def test_each_of_many_receivers_gets_one_datagram(start, keep, timeout):
    near, far = map(keep, socket.socketpair(type=socket.SOCK_DGRAM))
    near.settimeout(timeout)
    readers = [parked(start(near.recv, 8)) for _ in range(20)]
    for number in range(20):
        far.send(bytes([number]))
    assert sorted(results(readers)) == [bytes([number]) for number in range(20)]


def test_both_ends_send_and_receive_at_once(start, pair, timeout):
    for sock in pair:
        sock.settimeout(timeout)
    writers = [start(sock.sendall, BULK) for sock in pair]
    readers = [start(read_exactly, sock, len(BULK)) for sock in pair]
    assert results(writers + readers) == [None, None, BULK, BULK]


@pytest.mark.parametrize("mode", ["rb", "rwb", "r", "rw"])
def test_threads_share_a_file_on_a_socket(run, pair, keep, mode):
    near, far = pair
    file = keep(near.makefile(mode))
    readers = [parked(run(file.readline)) for _ in range(3)]
    for left in (2, 1, 0):  # one by one, as a text stream keeps what it has read to itself
        run(far.sendall, b"line\n")
        until(lambda left=left: sum(reader.is_alive() for reader in readers) == left)
    assert set(results(readers)) == {b"line\n" if "b" in mode else "line\n"}


def test_writers_of_one_file_tear_no_record(start, pair, keep):
    near, far = pair
    file = keep(near.makefile("wb"))
    records = [bytes([number]) * 100_000 for number in range(8)]
    writers = [
        start(lambda record=record: (file.write(record), file.flush())) for record in records
    ]
    assert sorted(read_exactly(far, 100_000) for _ in records) == records
    results(writers)


@pytest.mark.parametrize(("offset", "count"), [(0, None), (5, 700_000)])
def test_sendfile_parks_and_moves_the_position(run, pair, keep, tmp_path, timeout, offset, count):
    near, far = pair
    near.settimeout(timeout)
    (tmp_path / "file").write_bytes(BULK)
    file = keep((tmp_path / "file").open("rb"))
    file.read(3)  # which the system call pays no heed to
    wanted = BULK[offset:][:count]
    writer = parked(run(near.sendfile, file, offset, count))
    assert results([run(read_exactly, far, len(wanted)), writer]) == [wanted, len(wanted)]
    assert file.tell() == offset + len(wanted)


def test_sendfile_sends_a_file_in_memory_from_where_it_is(run, pair):
    near, far = pair
    file = io.BytesIO(b"headtail")
    file.read(4)
    assert run(near.sendfile, file).result(PATIENCE) == 4
    assert far.recv(8) == b"tail"


def test_a_subclass_may_have_a_timeout_attribute_of_its_own(run, pair, keep):
    class Client(socket.socket):
        timeout = 0

    near, far = pair
    reader = parked(run(keep(Client(fileno=near.detach())).recv, 8))
    far.send(b"data")
    assert reader.result(PATIENCE) == b"data"


@receives
def test_an_interrupted_receive_loses_nothing(alone, pair, timeout, receive):
    near, far = pair
    near.settimeout(timeout)
    reader = parked(alone(receive, near, 8))
    reader.interrupt()
    assert isinstance(outcome(reader), vthreads.Interrupted)
    far.send(b"data")
    assert alone(receive, near, 8).result(PATIENCE) == b"data"


def test_an_interrupted_sendall_lets_go_of_its_buffer(alone, pair):
    buffer = bytearray(BULK)
    writer = parked(alone(pair[0].sendall, buffer))
    writer.interrupt()
    error = outcome(writer)
    buffer.clear()  # refused while the traceback holds a view
    assert isinstance(error, vthreads.Interrupted)


def test_a_timeout_block_bounds_a_call_on_any_thread(run, pair, timeout):
    pair[0].settimeout(timeout)

    def bounded():
        with pytest.raises(TimeoutError, match="after"), vthreads.timeout(0.002):
            pair[0].recv(1)

    bounded()
    run(bounded).result(PATIENCE)


@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_a_trace_hook_that_waits_sends_nothing_to_another_socket(alone, timeout):
    def hook(frame, event, argument):
        vthreads.yield_now()
        return hook

    def talk(letter):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(timeout)
            theirs.settimeout(timeout)
            sys.settrace(hook)
            for _ in range(20):
                ours.sendall(letter)
                assert theirs.recv(9) == letter
            sys.settrace(None)

    with vthreads.timeout(PATIENCE):
        results(alone(lambda: [alone(talk, b"a"), alone(talk, b"b")]).result())
