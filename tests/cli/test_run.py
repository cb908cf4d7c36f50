"""`vthreads run`, against what `python` does with the same words."""

import signal
import zipfile

import pytest

from tests.cli.commands import command, python
from tests.support import ROOT

PROBE = """
import os, pickle, signal, sys, traceback, warnings

class Point:
    pass

print(sys.argv, sys.orig_argv[1:], sys.path, sys.flags, sys.warnoptions, sorted(os.environ.items()))
print(sorted(globals()), __name__, globals().get("__file__"), __spec__ and __spec__.name)
print(type(__loader__).__name__, type(pickle.loads(pickle.dumps(Point()))) is Point)
print(signal.getsignal(signal.SIGINT), signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(getattr(sys.modules.get("sitecustomize"), "__file__", None))
traceback.print_stack()
warnings.warn("from above", stacklevel=2)
raise KeyError("the end")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name in ("app.py", "package/__main__.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(PROBE)
    with zipfile.ZipFile(folder / "app.zip", "w") as archive:
        archive.writestr("__main__.py", PROBE)
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").touch()
    return folder


def as_python(words, flags=(), **options):
    expected = python(*flags, *words, **options)
    actual = python(*flags, "-m", "vthreads", "run", *words, **options)
    assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)
    assert actual.returncode == expected.returncode
    return actual


@pytest.mark.parametrize(
    "words",
    [
        ["app.py", "--", "--help", "--parallelism", "x", "-m", ""],
        ["-m", "package", "-h"],
        ["package"],
        ["app.zip"],
        ["-", "a"],
    ],
    ids=lambda words: words[0],
)
def test_a_program_sees_and_fails_as_under_python(folder, words):
    done = as_python(words, cwd=folder, stdin=PROBE)
    assert done.returncode == 1 and done.stderr.endswith("KeyError: 'the end'\n")


def test_interpreter_options_and_sitecustomize_are_kept(folder):
    path = f"{folder / 'site'}:{ROOT}"
    done = as_python(["app.py"], ["-O", "-W", "default"], cwd=folder, PYTHONPATH=path)
    assert "optimize=1" in done.stdout and "site/sitecustomize.py" in done.stdout


def test_a_missing_script_is_reported_as_by_python(folder):
    assert as_python(["missing.py"], cwd=folder).returncode == 2


def test_ctrl_c_ends_the_process_by_the_signal():
    code = "import os, time; os.kill(os.getpid(), 2); time.sleep(30)"
    done = command("run", "-c", code)
    assert done.returncode == -signal.SIGINT and done.stderr.endswith("KeyboardInterrupt\n")


def test_one_thread_can_fork_unwarned_and_wait_for_signals():
    code = """if True:
        import os, signal, sys
        if not os.fork():
            os._exit(0)
        os.wait()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        sys.exit(signal.sigwait([signal.SIGTERM]))
    """
    assert as_python(["-c", code]).returncode == signal.SIGTERM


def test_options_reach_the_program_and_its_spawned_children(tmp_path):
    (tmp_path / "app.py").write_text(
        """if True:
    import multiprocessing, threading, vthreads

    class Seen(list):
        pass

    def look():
        seen = Seen()
        for name in ("plain", "gui-1"):
            thread = threading.Thread(target=lambda: seen.append(vthreads.is_virtual()), name=name)
            thread.start()
            thread.join()
        return Seen([*seen, vthreads.stats().carriers >= 3])

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(look(), pool.apply(look))
    """
    )
    done = command("run", "--parallelism", 3, "--platform-threads=gui-*", tmp_path / "app.py")
    assert done.stdout == "[True, False, True] [True, False, True]\n", done.stderr


def test_an_isolated_interpreter_is_patched_without_loading_what_other_commands_need():
    start = f"import sys; sys.path.append({str(ROOT)!r}); from vthreads._cli import main; main()"
    code = "import sys, vthreads; print(vthreads.is_patched(), {'rich', 'psutil'} & {*sys.modules})"
    done = python("-I", "-c", start, "run", "-c", code, PYTHONINSPECT=1)
    assert (done.stdout, done.stderr) == ("True set()\n", "")


@pytest.mark.parametrize(
    "words, variables, message",
    [
        ([], {}, "name a script"),
        (["--parallelism", "two", "app.py"], {}, "'two'; set it to a whole number from 1 to 256"),
        (["app.py"], {"VTHREADS_TIME_SLICE": "-1"}, "VTHREADS_TIME_SLICE is '-1'"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(folder, words, variables, message):
    done = command("run", *words, cwd=folder, **variables)
    assert done.returncode and not done.stdout
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_console_script_is_found_and_any_other_command_refused(tmp_path):
    scripts = tmp_path / "bin"
    scripts.mkdir()
    (tmp_path / "serve").mkdir()  # A folder of that name is no program.
    code = "import sys, vthreads; print(vthreads.is_patched(), sys.argv[1:])"
    for name, text in {"serve": f"#!/usr/bin/env python3\n{code}", "other": "#!/bin/sh"}.items():
        (scripts / name).write_text(text)
        (scripts / name).chmod(0o755)
    assert command("run", "serve", "-x", cwd=tmp_path, PATH=scripts).stdout == "True ['-x']\n"
    done = command("run", "other", cwd=tmp_path, PATH=scripts)
    assert done.returncode == 1 and "is not a Python script" in done.stderr


@pytest.mark.parametrize(
    "program", [["app.py"], pytest.param(["-m", "app"], marks=pytest.mark.slow)]
)
def test_a_restart_of_the_program_is_patched_and_no_other_child(tmp_path, program):
    (tmp_path / "app.py").write_text(
        """if True:
    import os, subprocess, sys, vthreads

    print(vthreads.is_patched(), "_VTHREADS_RUN" in os.environ, os.environ["PYTHONPATH"])
    sys.stdout.flush()
    if "AGAIN" not in os.environ:
        os.environ["AGAIN"] = "1"
        subprocess.run([sys.executable, "-Wignore", *sys.orig_argv[1:]])
        subprocess.run([sys.executable, *sys.orig_argv[1:], "more"])
    """
    )
    done = command("run", *program, "serve", cwd=tmp_path)
    assert done.stdout.splitlines() == [f"{each} False {ROOT}" for each in (True, True, False)]
