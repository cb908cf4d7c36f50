"""`vthreads doctor` says what is in effect, and how each extension is treated."""

from types import SimpleNamespace

from tests.cli.commands import command
from tests.services import package  # noqa: F401
from vthreads._cli import doctor
from vthreads._gates import gating


def words(done):
    assert (done.returncode, done.stderr) == (0, "")
    return " ".join(done.stdout.split())


def test_it_shows_the_settings_and_why_a_part_is_off():
    report = words(command("doctor", VTHREADS_NATIVE=0, VTHREADS_PARALLELISM=3))
    assert "gates: off, because the setting native is false" in report
    assert "Hand-off off, because" in report and "Threads share carriers, until" in report
    assert "Carriers 3, and at most 512" in report and "max_shadows as the system allows" in report
    assert all(label in report for label in ("CPython 3.", "Poller", "Cached reads"))


def test_it_shows_how_the_extensions_of_a_module_are_treated(package, tmp_path):  # noqa: F811
    package("lxml"), package("markupsafe")
    (tmp_path / "app.py").write_text("import lxml.etree, markupsafe")
    report = words(command("doctor", "-m", "app", cwd=tmp_path))
    is_off = gating.status().why_off
    treatment = "bound from birth" if is_off else "gated, with a shadow for each thread"
    assert f"{treatment}: lxml.etree " in report and "fault in vthreads" not in report
    assert "markupsafe._speedups keeps the GIL" in report.partition("left alone")[2]


def test_it_names_the_import_that_has_threads_bound_from_birth(tmp_path):
    (tmp_path / "app.py").write_text("import ctypes; ctypes.CDLL(None)")
    report = words(command("doctor", "-m", "app", cwd=tmp_path, VTHREADS_NATIVE=0))
    assert "Threads bound from birth, each to a carrier of its own, because ctypes keeps" in report


def test_only_the_mount_that_holds_the_working_directory_gets_the_overlay_note(monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="overlay")]
    mounts += [SimpleNamespace(mountpoint="/usr", fstype="ext4")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.chdir("/")
    assert "overlayfs" in "".join(doctor._overlay_note())
    monkeypatch.chdir("/usr/bin")
    assert not list(doctor._overlay_note())


def test_bad_input_gets_one_clear_line():
    done = command("doctor", "-m", "no_such_module")
    assert done.returncode == 1
    assert done.stderr.startswith("vthreads doctor: importing 'no_such_module' failed with Module")
    done = command("doctor", VTHREADS_MAX_SHADOWS="many")
    assert done.returncode == 1
    assert done.stderr.startswith("vthreads doctor: VTHREADS_MAX_SHADOWS is 'many'")
