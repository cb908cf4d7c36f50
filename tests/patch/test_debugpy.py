"""debugpy, driven over the Debug Adapter Protocol as an editor drives it."""

import importlib.util
import itertools
import json
import socket
import subprocess
import sys
from subprocess import PIPE

import pytest

from tests.support import PATIENCE, environment

PROGRAM = """\
import sys
import threading

import debugpy

def load():
    global vthreads
    import vthreads

def attach():
    print(debugpy.listen(("127.0.0.1", 0))[1], flush=True)
    debugpy.wait_for_client()

def work():
    number = 41  # The breakpoint is here.
    number += 1
    print(number, vthreads.is_virtual())

def in_thread():
    thread = threading.Thread(target=work, name="worker")
    thread.start()
    thread.join()

def spawned():
    vthreads.Thread.of_virtual().name("worker").start(work).join()

def begin_idling():
    threading.Thread(target=done.wait, name="idler").start()

done = threading.Event()
for step in sys.argv[1:]:
    eval(step)()
done.set()
"""
LINE = 1 + next(n for n, text in enumerate(PROGRAM.splitlines()) if "breakpoint" in text)


class Editor:
    def __init__(self, stream):
        self._stream, self._numbers, self._unread = stream, itertools.count(1), []

    def send(self, command, **arguments):
        number = next(self._numbers)
        request = {"seq": number, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(request).encode()
        self._stream.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self._stream.flush()
        return number

    def receive(self, **fields):
        """The body of the first message that has these fields."""
        while True:
            for message in self._unread:
                if fields.items() <= message.items():
                    self._unread.remove(message)
                    assert message.get("success", True), message
                    return message.get("body")
            size = int(self._stream.readline().split(b":")[1])
            self._stream.readline()
            self._unread.append(json.loads(self._stream.read(size)))

    def ask(self, command, **arguments):
        return self.receive(request_seq=self.send(command, **arguments))

    def next_stop(self):
        """The thread that stops next, and its innermost frame."""
        thread = self.receive(event="stopped")["threadId"]
        return thread, self.ask("stackTrace", threadId=thread)["stackFrames"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        "attach load vthreads.patch_all begin_idling in_thread",
        "load vthreads.patch_all begin_idling attach spawned",
    ],
)
def test_a_breakpoint_a_step_and_the_thread_list(need, tmp_path, steps):
    need(importlib.util.find_spec("debugpy"), "debugpy")
    path = tmp_path / "program.py"
    path.write_text(PROGRAM)
    command = [sys.executable, "-X", "frozen_modules=off", path, *steps.split()]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=environment()) as child:
        try:
            address = ("127.0.0.1", int(child.stdout.readline()))
            with socket.create_connection(address, PATIENCE) as sock, sock.makefile("rwb") as link:
                debug(Editor(link), path)
                assert child.stdout.readline() == b"42 True\n"
                assert child.wait(PATIENCE) == 0
            assert b"WARNING" not in child.stderr.read()
        finally:
            child.kill()


def debug(editor, path):
    editor.ask("initialize", adapterID="test", linesStartAt1=True, pathFormat="path")
    editor.send("attach", justMyCode=True)
    editor.receive(event="initialized")
    editor.ask("setBreakpoints", source={"path": str(path)}, breakpoints=[{"line": LINE}])
    editor.ask("configurationDone")

    thread, frame = editor.next_stop()
    assert (frame["name"], frame["line"]) == ("work", LINE)
    names = {each["id"]: each["name"] for each in editor.ask("threads")["threads"]}
    assert names[thread] == "worker"
    assert sorted(names.values()) == ["MainThread", "idler", "worker"]

    editor.ask("next", threadId=thread)
    stepped, frame = editor.next_stop()
    assert (stepped, frame["line"]) == (thread, LINE + 1)
    assert editor.ask("evaluate", expression="number", frameId=frame["id"])["result"] == "41"
    editor.ask("continue", threadId=thread)
