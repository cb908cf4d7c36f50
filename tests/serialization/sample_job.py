"""The job whose saved threads are in samples/. Editing its functions spoils them.

For a new version of Python, run `python -m tests.serialization.sample_job` with it. Never replace a
sample: it stands for bytes that users have stored.
"""

import functools
import sys
import threading
import types
from pathlib import Path

import vthreads

MISSING = object()
SAMPLE = Path(__file__).with_name("samples") / (
    "{}.{}{}.bin".format(*sys.version_info[:2], "t" if "t" in sys.abiflags else "")
)


class Ledger:
    def __init__(self):
        self.entries = []

    def __enter__(self):
        return self.entries

    def __exit__(self, *exc_info):
        self.entries.append("closed")


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
def price(item, *, record, default=MISSING):
    try:
        raise KeyError(item)
    except KeyError as error:
        value = vthreads.park_and_serialize(SAMPLE.write_bytes) if item == "b" else 1
        record((error.args, error.__traceback__.tb_frame.f_code.co_name, default is MISSING))
    return value


class Job(threading.Thread):
    def run(self):
        def record(entry):
            entries.append(entry)

        self.total = 0
        with Ledger() as entries:
            for factor in [1, 10]:
                for item, count in {"a": 1, "b": 2, "c": 3}.items():
                    if factor == 1 or item != "b":
                        self.total += factor * count * price(item, record=record)
        return entries


if __name__ == "__main__":
    # The sample is to hold the module's name, and no path of the machine that made it.
    module = sys.modules[__spec__.name] = types.ModuleType(__spec__.name)
    module.__file__ = __file__
    exec(compile(Path(__file__).read_text(), Path(__file__).name, "exec"), vars(module))
    thread = module.Job(name="sample", daemon=True)
    thread.start()
    thread.join()
