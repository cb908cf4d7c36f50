"""Judging results against OS threads and against the list of expected failures."""

from dataclasses import dataclass, field


@dataclass
class Classification:
    passed: int = 0
    counted: int = 0  # those that passed, and those that pass only on an OS thread
    expected: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # details by headline


def judge(virtual, platform, expected):
    """`platform` has a result for each test that did not pass in `virtual`."""
    verdict = Classification()
    for name, (outcome, details) in sorted(virtual.items()):
        if outcome == "passed":
            verdict.passed += 1
            verdict.counted += 1
            if name in expected:
                verdict.problems[f"{name} passed, but is listed as a failure"] = expected[name]
            continue
        on_platform = platform[name].outcome
        verdict.counted += on_platform == "passed"
        if outcome == "crashed" != on_platform or (
            on_platform == "passed" and name not in expected
        ):
            verdict.problems[f"{name} {outcome}"] = details
        elif on_platform == "passed":
            verdict.expected.append(name)
    return verdict
