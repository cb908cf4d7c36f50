"""The pytest plugin, in sessions of its own."""

import importlib.util
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support import environment

RACE = """
    import threading, time, pytest

    @pytest.fixture
    def counter():
        return [0]

    @pytest.mark.simulated(runs=200)
    def test_race(counter):
        def add():
            value = counter[0]
            counter[0] = value + 1

        threads = [threading.Thread(target=add) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert counter == [2]
"""


@pytest.fixture
def session(tmp_path):
    def run(source, *options, through=()):
        (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
        command = [sys.executable, *through, "-m", "pytest", "-p", "pytest_vthreads", "-q"]
        done = subprocess.run(
            [*command, "--strict-markers", *options],
            cwd=tmp_path,
            env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTHONDONTWRITEBYTECODE=1),
            capture_output=True,
            text=True,
        )
        return done.stdout + done.stderr

    return run


def test_without_the_flag_or_the_mark_vthreads_is_not_imported(session):
    source = """
        import sys

        def test_it():
            assert "vthreads" not in sys.modules
    """
    assert "1 passed" in session(source)


@pytest.mark.parametrize("use", [(), ("--vthreads",)])
def test_an_old_pytest_is_refused_by_name(session, use, tmp_path):
    (tmp_path / "pretend.py").write_text(
        "import pytest; pytest.__version__, pytest.version_tuple = '8.0.2', (8, 0, 2)"
    )
    output = session(RACE, "-p", "pretend", *use)
    assert "need pytest 8.1 or later, and this is pytest 8.0.2" in output
    assert "failed" not in output


def test_marked_tests_get_virtual_time_fresh_fixtures_and_a_seed(session):
    source = """
    log = []

    @pytest.fixture(scope="module")
    def shared():
        log.append("module")

    @pytest.fixture
    def ticker(shared, tmp_path):
        ticks, stop = [], threading.Event()
        def tick():
            while not stop.wait(60):
                ticks.append(1)
        threading.Thread(target=tick).start()
        yield ticks
        stop.set()
        log.append("torn down")

    @pytest.mark.simulated
    def test_once(ticker, capsys):
        time.sleep(3601)
        print(len(ticker))
        assert capsys.readouterr().out == "60\\n"

    class TestInClass:
        def setup_method(self):
            self.seen = []

        @pytest.mark.simulated(runs=3)
        @pytest.mark.parametrize("minutes", [2])
        def test_thrice(self, ticker, minutes, monkeypatch):
            assert not self.seen and not hasattr(time, "mark")
            self.seen.append(monkeypatch.setattr(time, "mark", 1, raising=False))
            time.sleep(60 * minutes + 1)
            assert len(ticker) == minutes

    def test_afterwards():
        assert log == ["module"] + ["torn down"] * 4

    @pytest.mark.simulated(runs=3)
    def test_skipped():
        pytest.skip()

    @pytest.mark.simulated(run=3)
    def test_misspelt():
        pass
    """
    output = session(RACE + source)
    assert "1 failed, 3 passed, 1 skipped, 1 error" in output, output
    assert "takes only runs= and seed=" in output
    mark = re.search(r"Replay it with: (@.*)", output)[1]
    replay = session(RACE.replace("@pytest.mark.simulated(runs=200)", mark))
    assert "assert [1] == [2]" in replay and "switched out" in replay, replay


def test_the_flag_patches_first_and_keeps_tests_and_fixtures_on_one_virtual_thread(session):
    source = """
        import threading, time, pytest, vthreads

        assert vthreads.is_patched()

        @pytest.fixture(scope="session")
        def owner():
            yield threading.get_ident()
            assert vthreads.is_virtual()

        @pytest.mark.parametrize("again", [1, 2])
        def test_it(owner, again):
            assert vthreads.is_virtual() and threading.get_ident() == owner
            assert vthreads.on_main(threading.current_thread) is threading.main_thread()
            assert [each.name for each in threading.enumerate()] == ["MainThread", "pytest"]

        @pytest.mark.simulated
        def test_simulated():
            time.sleep(3600)

        def test_failing():
            assert 1 == 2
    """
    output = session(source, "--vthreads")
    assert "1 failed, 3 passed" in output and "assert 1 == 2" in output, output


@pytest.mark.slow
@pytest.mark.parametrize("flag", [(), ("--vthreads",)])
def test_a_timeout_stops_a_test_and_the_session_goes_on(session, flag):
    source = """
        import time, pytest

        @pytest.mark.timeout(0.5, func_only=True)
        @pytest.mark.simulated
        def test_spinning():
            while True:
                pass

        @pytest.mark.timeout(0.5, func_only=True)
        def test_sleeping():
            time.sleep(600)

        @pytest.mark.simulated
        def test_next():
            time.sleep(3600)
    """
    output = session(source, "-p", "pytest_timeout", *flag)
    assert "2 failed, 1 passed" in output and "Timeout" in output, output


@pytest.mark.slow
@pytest.mark.parametrize("flag", [(), ("--vthreads",)])
def test_under_xdist(session, flag):
    output = session(RACE, "-p", "xdist.plugin", "-n", "2", *flag)
    assert "1 failed" in output and "simulated(seed=" in output, output


@pytest.mark.slow
def test_coverage_sees_every_line_and_changes_no_seed(session, need, tmp_path):
    coverage = need(importlib.util.find_spec("coverage"), "coverage") and ("-m", "coverage")
    outputs = session(RACE), session(RACE, through=(*coverage, "run", "--include=test_it.py"))
    plain, covered = (re.search(r"simulated\(seed=\d+", output)[0] for output in outputs)
    assert plain == covered
    report = subprocess.check_output([sys.executable, *coverage, "report"], cwd=tmp_path, text=True)
    assert report.split()[-1] == "100%", report


def test_a_wider_fixture_that_is_asked_for_by_name_is_set_up_outside_the_run(session):
    source = """
        import threading, pytest

        set_up = []

        @pytest.fixture(scope="session")
        def server():
            set_up.append(threading.current_thread())

        @pytest.fixture
        def client(server):
            pass

        @pytest.fixture(autouse=True)
        def by_name(request):
            request.getfixturevalue("client")

        @pytest.mark.simulated(runs=3)
        def test_it():
            assert set_up == [threading.main_thread()]
    """
    assert "1 passed" in session(source)


def test_after_ctrl_c_fixtures_are_torn_down_on_the_thread_that_set_them_up(session):
    source = """
        import os, signal, threading, time, pytest

        @pytest.fixture(scope="session")
        def server():
            owner = threading.current_thread()
            yield
            print("same thread:", threading.current_thread() is owner)

        def test_it(server):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(30)
    """
    assert "same thread: True" in session(source, "--vthreads", "-s")
