"""python -m tests.exceptions [OPERATION ...]: inject an exception at every place in each operation.

It is a program of its own because signals need the main thread, and the recursion limit is shared.
"""

import json
import sys
import traceback
from functools import partial

import vthreads

vthreads.patch_all()

from tests.exceptions import injection  # noqa: E402
from tests.exceptions.operations import OPERATIONS  # noqa: E402
from tests.exceptions.trial import enumerate_places  # noqa: E402


def report(name, way, run):
    try:
        outcome = run()
    except BaseException:
        outcome = traceback.format_exc()
    print(json.dumps([name, way, outcome]), flush=True)
    return isinstance(outcome, int)


def main(names):
    passed = []
    for name in names or OPERATIONS:
        operation = OPERATIONS[name]
        for way, inject in (injection.ON_MAIN | injection.ON_VIRTUAL).items():
            run = partial(enumerate_places, operation, inject)
            passed.append(
                report(name, way, run if way in injection.ON_MAIN else partial(vthreads.run, run))
            )
    return int(not all(passed))


sys.exit(main(sys.argv[1:]))
