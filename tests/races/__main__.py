"""`python -m tests.races`: explore the interleavings of scenarios, or replay one."""

import argparse
import faulthandler
import gc
import os
import random
import sys
import time
import traceback

from tests.races.explorer import Explorer, RaceError
from tests.races.faults import FAULTS
from tests.races.scenarios import SCENARIOS
from tests.races.stage import take_over_process

COMMAND = "python -m tests.races"
_CAN_PIN = hasattr(os, "sched_setaffinity")


def parse():
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help="by default, all")
    parser.add_argument("--list", action="store_true", help="name the scenarios")
    parser.add_argument(
        "--preemptions", type=int, help="try all schedules with so many (default: by scenario)"
    )
    parser.add_argument("--samples", type=int, default=1000, help="seeded schedules (default 1000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", metavar="SCHEDULE", help="run just this schedule")
    parser.add_argument("--plant", choices=FAULTS, help="break the runtime first")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCENARIOS):
        parser.error(f"no scenario is named {unknown.pop()!r}; see --list")
    if options.replay and len(options.names) != 1:
        parser.error("--replay needs exactly one scenario")
    return options


def explore(name, options):
    """In a process of its own, since the explorer takes over the runtime. Return the status."""
    faulthandler.enable()
    gc.disable()
    gc.freeze()
    take_over_process()
    if options.plant:
        FAULTS[options.plant]()
    scenario, began = SCENARIOS[name], time.process_time()
    bound = scenario.quick
    if options.preemptions is not None and bound is not None:  # Others have too many schedules.
        bound = options.preemptions
    explorer = Explorer(scenario)
    try:
        if options.replay:
            explorer.replay(options.replay)
            print(f"{name}: passed")
            return 0
        exhausted = ""
        if bound is not None:
            explorer.exhaust(bound)
            exhausted = f"{explorer.runs} schedules of up to {bound} preemptions and "
        explorer.sample(options.samples, options.seed)
    except RaceError as race:
        planted = f" --plant {options.plant}" if options.plant else ""
        print(
            f"{name}: FAILED in schedule {explorer.runs}: {race}\n"
            f"Replay: {COMMAND} {name}{planted} --replay {race.schedule}"
        )
        return 1
    seconds = time.process_time() - began
    print(f"{name}: passed {exhausted}{options.samples} seeded schedules, in {seconds:.1f} s")
    return 0


def launch(name, options, core):
    child = os.fork()
    if child:
        return child
    status = 2
    try:
        if _CAN_PIN:  # one thread runs at a time, and crossing cores only costs
            os.sched_setaffinity(0, {core})
        status = explore(name, options)
    except Exception:
        print(f"{name}: FAILED to run:\n{traceback.format_exc()}")
    finally:
        sys.stdout.flush()
        os._exit(status)  # a failed run leaves its threads blocked


def main():
    options = parse()
    if options.list:
        print("\n".join(SCENARIOS))
        return 0
    cores = list(os.sched_getaffinity(0) if _CAN_PIN else range(os.cpu_count() or 1))
    random.shuffle(cores)  # or explorers run side by side would all take the first
    waiting, running, failed = list(options.names or SCENARIOS), {}, False
    while waiting or running:
        if waiting and cores:
            name, core = waiting.pop(0), cores.pop()
            running[launch(name, options, core)] = name, core
        else:
            child, status = os.wait()
            name, core = running.pop(child)
            cores.append(core)
            if os.WIFSIGNALED(status):
                print(f"{name}: FAILED, killed by signal {os.WTERMSIG(status)}", flush=True)
            failed |= status != 0
    return int(failed)


sys.exit(main())
