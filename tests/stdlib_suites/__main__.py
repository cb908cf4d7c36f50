"""Run CPython's own suites, unedited, with each test on a virtual thread.

A test that does not pass is run again on an OS thread, without patching, and counts only if it
passes there. The run fails on a crash, on a failure that `expected.py` does not list, on a listed
test that passes, and if under 99% of all the suites' tests pass.
"""

import argparse
import importlib.util
import platform
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.stdlib_suites.expected import expected_failures
from tests.stdlib_suites.isolation import leave_the_network
from tests.stdlib_suites.runner import Runner
from tests.stdlib_suites.verdict import judge

SUITES = (  # the slowest first
    *("test_subprocess", "test_socket", "test_io", "test_threading", "test_ssl", "test_selectors"),
    *("test_poll", "test_queue", "test_select", "test_epoll", "test_thread", "test_time"),
    *("test_threading_local", "test_context", "test_fileio", "test_file"),
)
TARGET = 0.99


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.stdlib_suites", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="such as test_ssl; default: all")
    parser.add_argument("-k", default="", metavar="TEXT", help="only tests with this in their id")
    parser.add_argument("-j", "--jobs", type=int, default=6, help="processes side by side")
    parser.add_argument("--patience", type=float, default=60, help="seconds until a test has hung")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(sorted(SUITES))}")
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_threading")):
        parser.error(f"{sys.executable} was installed without its test suites; use another Python")
    return arguments


def main():
    arguments = parse_arguments()
    suites = arguments.suites or SUITES
    if not leave_the_network():
        print("No network namespace can be made here, so name look-ups may leave this machine.")
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    runner = Runner(arguments.jobs, arguments.patience)
    modules = [f"test.{suite}" for suite in suites]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = dict(zip(modules, pool.map(runner.list_tests, modules), strict=True))
    chosen = {module: [name for name in found[module] if arguments.k in name] for module in modules}
    virtual = runner.run(chosen, "virtual")
    doubtful = {
        module: [name for name, result in results.items() if result.outcome != "passed"]
        for module, results in virtual.items()
    }
    baseline = runner.run(doubtful, "platform")
    expected = expected_failures()
    verdicts = {module: judge(virtual[module], baseline[module], expected) for module in modules}

    problems = {k: v for verdict in verdicts.values() for k, v in verdict.problems.items()}
    known = {name for names in found.values() for name in names}
    for name in expected.keys() - known:
        if name.partition(".")[0] in suites:
            problems[f"{name} is listed as a failure, but there is no such test"] = expected[name]
    for headline, details in problems.items():
        print(f"===== {headline}\n{details}\n")
    for module, verdict in sorted(verdicts.items()):
        print(f"{module.removeprefix('test.'):<22}{verdict.passed:>5} of {verdict.counted}")
        for name in verdict.expected:
            print(f"    {name}: {expected[name]}")
    passed = sum(verdict.passed for verdict in verdicts.values())
    counted = sum(verdict.counted for verdict in verdicts.values())
    share = passed / max(counted, 1)
    print(f"Python {platform.python_version()}: {passed} of {counted} pass ({share:.2%})")
    if not counted:
        problems["no test ran"] = ""
    elif share < TARGET and not (arguments.suites or arguments.k):
        problems[f"under {TARGET:.0%} pass"] = ""
    for headline in problems:
        print(f"FAILED: {headline}")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
