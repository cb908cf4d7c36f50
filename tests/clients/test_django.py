"""`vthreads.django`, on a real PostgreSQL."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, environment


@pytest.fixture
def python(package, postgres_port):
    package("django")

    def run(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=environment(PGPORT=postgres_port),
            **{"cwd": ROOT, "timeout": 170, **options},
        )
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
        return done

    return run


@pytest.mark.timeout(180)
def test_the_checks_that_need_django_set_up(python):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/clients/django_app/checks.py")


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize(("mode", "seed"), [("virtual", 1), ("virtual", 2), ("shared", 3)])
def test_a_random_program_sees_what_it_does_in_plain_django(python, mode, seed):
    ours, plain = (
        python("-m", "tests.clients.django_app.mix", each, seed, 10) for each in (mode, "plain")
    )
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert not ours.stderr
