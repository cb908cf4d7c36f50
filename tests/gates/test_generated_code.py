"""What code generators and real libraries do that a library written by hand does not."""

import importlib.util
import subprocess
import sys
import sysconfig

import pytest

from tests.gates.conftest import HERE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["full API", "limited API"])
def generated(request, folder):
    pytest.importorskip("Cython")
    source = folder / "generated.c"
    subprocess.run(
        [sys.executable, "-m", "cython", HERE / "generated.pyx", "-o", source], check=True
    )
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    if request.param == "limited API":
        flags += ["-DPy_LIMITED_API=0x030B0000", "-DCYTHON_USE_TP_FINALIZE=1"]
    subprocess.run(["cc", *flags, "-o", folder / "generated.so", source], check=True)


@pytest.mark.parametrize("when", ["before", "after"])
def test_all_of_a_cython_module_runs_on_one_shadow(generated, run, when):
    def body():
        import asyncio
        import sys

        import vthreads
        from vthreads._os.unpatched import get_ident

        if sys.argv[1] == "after":
            vthreads.patch_all()
        import generated as module

        vthreads.patch_all()

        async def awaited():
            return [await module.coroutine(), *[each async for each in module.async_generator()]]

        def work():
            derived = type("Derived", (module.Base,), {})
            seen = [module.closure()(), next(module.generator()), *asyncio.run(awaited())]
            seen += [module.Base().call_method(), derived().call_method(), *module.finalised]
            assert seen == [module.thread()] * 8 != [get_ident()] * 8

        vthreads.spawn(work).result()

    run(body, when)


def test_sqlalchemys_greenlets_switch_under_uvloop_and_inside_validators(run):
    if not all(map(importlib.util.find_spec, ["pydantic", "sqlalchemy", "uvloop"])):
        pytest.skip("pydantic, SQLAlchemy or uvloop is not installed")

    def body():
        import asyncio
        import time

        import pydantic
        import uvloop
        from sqlalchemy.util import await_only, greenlet_spawn

        import vthreads

        vthreads.patch_all()

        class Row(pydantic.BaseModel):
            number: int

            @pydantic.field_validator("number")
            @classmethod
            def load(cls, number):
                time.sleep(0.001)
                return await_only(asyncio.sleep(0.001, number + 1))

        async def main():
            rows = await asyncio.gather(*[greenlet_spawn(Row, number=n) for n in range(20)])
            return sum(row.number for row in rows)

        threads = [vthreads.spawn(each, main()) for each in (uvloop.run, asyncio.run, uvloop.run)]
        assert [thread.result() for thread in threads] == [210] * 3

    run(body)


def test_numpys_operators_still_know_which_operand_defers(run):
    pytest.importorskip("numpy")

    def body():
        import itertools
        import operator

        import numpy

        import vthreads

        scalar = type("Scalar", (numpy.float64,), {"__array_priority__": 100})
        aloof = type("Aloof", (numpy.ndarray,), {"__array_ufunc__": None})
        operands = [2, [1, 2], numpy.ones(2), numpy.int8(3), scalar(1), numpy.ones(2).view(aloof)]
        operators = [operator.add, operator.mul, operator.pow, operator.lt, operator.matmul]

        def outcome(function, *arguments):
            try:
                return repr(function(*arguments))
            except (TypeError, ValueError) as error:
                return repr(error)

        def table():
            return list(
                itertools.starmap(outcome, itertools.product(operators, operands, operands))
            )

        unpatched = table()
        vthreads.patch_all()
        assert table() == vthreads.spawn(table).result() == unpatched

    run(body)
