"""The search: every schedule with few preemptions, depth first, and seeded ones with more."""

import random

from tests.races.baton import Run
from tests.races.points import Points
from tests.races.stage import Stage
from vthreads._os import unpatched

_collect = unpatched.gc.collect
_SEEDED_PREEMPTIONS = (2, 3, 4, 6, 10)  # about how many a seeded schedule has


class RaceError(Exception):
    """A schedule has failed."""

    def __init__(self, run):
        self.schedule = ",".join(f"{c.step}:{c.thread}" for c in run.schedule) or "none"
        super().__init__(f"{run.failure}\nThe baton's last moves:\n{run.told()}")


class Explorer:
    def __init__(self, scenario):
        self._scenario = scenario
        self._points = Points(scenario.modules(), lambda frame: Run.current.point(frame))
        self.runs = 0

    def _run(self, choose):
        if self.runs % 100 == 99:
            _collect(1)  # only between runs, so that no finalizer makes two of them differ
        self.runs += 1
        run = Run(choose, self._points.trace_this_thread)
        run.execute(lambda: Stage(run).play(self._scenario))
        if run.failure is not None:
            raise RaceError(run)
        return run

    def _follow(self, departures):
        """Run a schedule, given as threads by step. Return the choices that came after its last."""
        last, later = max(departures, default=0), []

        def choose(step, options):
            if step > last:
                later.extend(options)
            elif step in departures:
                return next((c for c in options if c.thread == departures[step]), None)
            return None

        if len(self._run(choose).schedule) != len(departures):
            raise ValueError("the schedule does not fit; the code or the Python has changed")
        return later

    def replay(self, schedule):
        pairs = [] if schedule == "none" else [pair.split(":") for pair in schedule.split(",")]
        self._follow({int(step): int(thread) for step, thread in pairs})

    def exhaust(self, preemptions):
        """Try each bound in turn, so that a failure comes with as few preemptions as it needs."""
        choices = self._follow({})
        if not choices or choices != self._follow({}):
            raise ValueError("a scenario needs a race, and must run the same way each time")
        for bound in range(min(preemptions, 1), preemptions + 1):
            self._descend({}, bound)

    def _descend(self, departures, allowance):
        for choice in self._follow(departures):
            if choice.preempts <= allowance:
                extended = {**departures, choice.step: choice.thread}
                self._descend(extended, allowance - choice.preempts)

    def sample(self, count, seed):
        length = self._run(lambda step, options: None).steps
        rng = random.Random(seed)
        for _ in range(count):
            chance = rng.choice(_SEEDED_PREEMPTIONS) / length

            def choose(step, options, chance=chance):
                choice = rng.choice(list(options))
                return choice if rng.random() < (chance if choice.preempts else 0.5) else None

            self._run(choose)
