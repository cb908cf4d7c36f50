"""Saved bytes outlast their process and edits to other code, and are refused when they cannot."""

import hashlib
import json
import random
import struct
import subprocess
import sys

import pytest

import vthreads
from tests.serialization import sample_job
from tests.serialization.support import pause, resume, save
from tests.support import PATIENCE, environment, program

JOB = """
import sys
from tests.serialization.support import pause

def helper():
    return "old"

def logged(function):
    def wrapper():
        return function()
    return wrapper

class Worker:
    @staticmethod
    def __step():
        class Local:
            def method(self): pass
        return pause() in {"x", "y", "z"}, helper(), sys._getframe().f_lineno

    def work(self):
        return self.__step()

@logged
def job():
    later = lambda: "held"
    return Worker().work()
"""
loaded = []


class Witness:
    def __reduce__(self):
        return note_loading, ()


def note_loading():
    loaded.append(True)


def refused(data):
    with pytest.raises(vthreads.SerializationError) as caught:
        vthreads.unpark_serialized(data)
    return str(caught.value)


def test_the_stored_sample_of_this_python_resumes():
    thread = vthreads.unpark_serialized(sample_job.SAMPLE.read_bytes(), 100)
    assert thread.result(PATIENCE) == [*(((item,), "price", True) for item in "abcac"), "closed"]
    assert (thread.name, thread.daemon, thread.total) == ("sample", True, 488)


def test_the_samples_of_other_pythons_are_refused():
    ours = "{}.{}".format(*sys.version_info)
    others = {path.stem.rstrip("t"): path for path in sample_job.SAMPLE.parent.glob("*.bin")}
    del others[ours]
    assert len(others) >= 4
    for version, path in others.items():
        assert f"by Python {version}, and this is Python {ours}" in refused(path.read_bytes())


def test_the_layout_is_as_documented(deploy):
    data = save(deploy(JOB).job)
    magic, version, major, minor, text, pickled = struct.unpack_from(">8sHBBIQ", data)
    assert (magic, version, (major, minor)) == (b"VTHREAD\0", 1, sys.version_info[:2])
    assert len(data) == 24 + text + pickled + 32
    assert data[-32:] == hashlib.sha256(data[:-32]).digest()
    manifest = json.loads(data[24 : 24 + text])
    assert sorted(manifest) == ["daemon", "functions", "name", "python"]
    assert ["deployed", "Worker.work"] in [entry[:2] for entry in manifest["functions"]]
    assert "format version 2" in refused(data[:8] + b"\0\2" + data[10:])


def test_cut_and_altered_bytes_are_always_refused_before_anything_is_loaded():
    data, chance = save(lambda witness: pause(), Witness()), random.Random(0)
    loaded.clear()
    for size in range(len(data)):
        assert "cut short" in refused(data[:size])
    for place in range(len(data)):
        for change in (1, 0x80, chance.randrange(1, 256)):
            altered = bytearray(data)
            altered[place] ^= change
            assert "damaged" in refused(altered)
        assert "damaged" in refused(data[:place] + b"\0" + data[place:])
        refused(data[:place] + data[place + 1 :])
    assert "damaged" in refused(data + data)
    assert not loaded
    assert resume(data, 1) == 1 and loaded


def test_moving_a_function_and_editing_others_spoils_nothing(deploy):
    module = deploy(JOB)
    data = save(module.job)
    _, _, line = resume(data)
    deploy("\n" * 300 + JOB.replace('"old"', '"new"'))
    assert resume(data, "x") == (True, "new", line + 300)


@pytest.mark.parametrize(
    "before, after, message",
    [
        ('"z"}', '"w"}', "deployed.Worker.__step has changed"),
        ("return Worker()", "print(); return Worker()", "deployed.job has changed"),
        ('"held"', '"other"', "deployed.job has changed"),
        (
            "return function()",
            "return [function()]",
            "deployed.logged.<locals>.wrapper has changed",
        ),
        ("def work(", "def toil(", "deployed.Worker.work is missing"),
        ("import sys", "import sys, no_such_module", "deployed.logged.<locals>.wrapper is missing"),
    ],
)
def test_a_changed_or_missing_function_is_named_before_anything_is_loaded(
    deploy, tmp_path, before, after, message
):
    data = save(lambda job, witness: job(), deploy(JOB).job, Witness())
    loaded.clear()
    (tmp_path / "deployed.py").write_text(JOB.replace(before, after))
    del sys.modules["deployed"]
    assert message in refused(data)
    assert not loaded


def test_a_missing_class_is_named(deploy):
    data = save(lambda held: pause(), deploy("class Gone: pass").Gone())
    deploy("")
    assert "Gone" in refused(data)


SCRIPT = """
import sys, pathlib, threading, vthreads
class Item: pass
LOCK, log, path = threading.Lock(), [], pathlib.Path(sys.argv[2])
def job():
    item = Item()
    for word in {"one", "two", "three"}:
        with LOCK:
            log.append(isinstance(item, Item) and word in {"one", "two", "three"})
        if len(log) == 1 and sys.argv[1] == "save":
            vthreads.park_and_serialize(path.write_bytes)
if sys.argv[1] == "save":
    vthreads.spawn(job).join()
else:
    vthreads.unpark_serialized(path.read_bytes()).result()
print(log)
"""


def test_a_script_is_resumed_with_the_globals_of_its_next_run(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(mode, **variables):
        command = [sys.executable, "script.py", mode, "saved"]
        return subprocess.check_output(
            command, cwd=tmp_path, env=environment(**variables), text=True
        )

    assert run("save", PYTHONHASHSEED=1, VTHREADS_NATIVE=0) == "[True]\n"
    assert run("resume", PYTHONHASHSEED=2) == "[True, True]\n"


def test_functions_that_have_no_file_are_saved_whole(tmp_path):
    def script():
        import pathlib
        import sys

        import vthreads

        rate, path = 3, pathlib.Path(sys.argv[1])

        def job(count):
            def bump():
                nonlocal count
                count += rate * vthreads.park_and_serialize(path.write_bytes)

            bump()
            return count

        vthreads.spawn(job, 1).join()

    program(script, tmp_path / "saved")
    assert resume((tmp_path / "saved").read_bytes(), 10) == 31


def with_manifest(data, change):
    """The same bytes, with another manifest and a checksum that is right."""
    (size,) = struct.unpack_from(">I", data, 12)
    text = change(json.loads(data[24 : 24 + size]))
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    body = data[:12] + struct.pack(">I", len(text)) + data[16:24] + text + data[24 + size : -32]
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize(
    "fields",
    [
        *({name: value} for name in ("name", "daemon", "python") for value in (None, [], {})),
        *({"functions": value} for value in (None, {}, "abc", [], ["abc"], [[1, 2, 3]], [["a"]])),
        {"functions": [["os", None, "fingerprint"]]},
        b"[]",
        b"{}",
        b"\xff",
        pytest.param(b"[" * 100_000, id="deep"),
    ],
    ids=repr,
)
def test_a_malformed_manifest_is_refused(fields):
    data = save(pause)
    assert resume(with_manifest(data, dict), 1) == 1
    change = (lambda old: fields) if isinstance(fields, bytes) else (lambda old: old | fields)
    assert "damaged" in refused(with_manifest(data, change))
