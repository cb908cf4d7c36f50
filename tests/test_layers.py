"""Who may import whom: down only, with no circles, and into the core through its facade alone."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT
from vthreads import _core

LAYERS = [
    ["_config", "_errors"],
    ["_cpython", "_native"],
    ["_os"],
    ["_core"],
    ["_sync"],
    ["_io"],
    ["_gates"],
    ["_adapters"],
    ["_threads"],
    ["_concurrent", "_serialization"],
    ["_speedups"],
    ["_patch", "_diagnostics"],
    ["_simulation", "_servers", "_cli"],
    ["__init__", "__main__", "celery", "django", "gunicorn", "opentelemetry", "testing"],
]
INSIDE_THE_CORE = ["_core", "_speedups"]  # The fast paths work on the core's own objects.
SCHEDULER_FIELDS = {
    *("compensators", "greenlet", "hub", "hub_due", "idle_task", "idle_workers", "mounted_at"),
    *("past_counts", "pools", "queues", "reactor", "registry", "regular", "sleeping", "ticket"),
    *("timers", "thread_state"),
}
READ_ONLY_FIELDS = {"cooperative", "interruption", "permit", "pinned", "scopes", "shadow", "task"}
LAYER_OF = {package: number for number, packages in enumerate(LAYERS) for package in packages}

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "vthreads").rglob("*.py"))
}
TREES = {module: ast.parse(path.read_text()) for module, path in SOURCES.items()}


def package_of(module):
    return [*module.split("."), "__init__"][1]


def imports_of(module):
    """The modules that it imports, also where it does so only for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                is_exported = node.module == "vthreads._core" and package_of(module) != "_core"
                yield inner if inner in SOURCES and not is_exported else node.module


IMPORTS = {module: set(imports_of(module)) for module in SOURCES}
OWN_IMPORTS = {module: names & SOURCES.keys() for module, names in IMPORTS.items()}


def offences(is_allowed):
    return [
        f"{module} imports {name}"
        for module, names in OWN_IMPORTS.items()
        for name in sorted(names)
        if package_of(name) != package_of(module) and not is_allowed(module, name)
    ]


def test_imports_point_down():
    assert not offences(lambda a, b: LAYER_OF[package_of(b)] <= LAYER_OF[package_of(a)])


def test_there_are_no_import_circles():
    graphlib.TopologicalSorter(OWN_IMPORTS).prepare()


def test_the_core_is_entered_only_through_its_facade():
    assert not offences(
        lambda module, name: (
            package_of(module) in INSIDE_THE_CORE or not name.startswith("vthreads._core.")
        )
    )


OUTSIDE_THE_CORE = [name for name in SOURCES if package_of(name) not in INSIDE_THE_CORE]


def uses_of_scheduler_fields(tree):
    """An object may have fields of its own with those names, so `self` is left out."""
    return [
        f"line {node.lineno}: {ast.unparse(node)}"
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and getattr(node.value, "id", None) != "self"
        and (
            node.attr in SCHEDULER_FIELDS
            or (node.attr in READ_ONLY_FIELDS and not isinstance(node.ctx, ast.Load))
        )
    ]


def test_no_module_outside_the_core_touches_the_schedulers_fields():
    assert len(uses_of_scheduler_fields(ast.parse("host.task.scopes += waiter.ticket"))) == 2
    uses = {module: uses_of_scheduler_fields(TREES[module]) for module in OUTSIDE_THE_CORE}
    assert {module: lines for module, lines in uses.items() if lines} == {}


@pytest.mark.parametrize("module", OUTSIDE_THE_CORE)
def test_a_module_outside_the_core_uses_only_exported_names_and_no_greenlet(module):
    assert "greenlet" not in IMPORTS[module]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.module == "vthreads._core":
            assert {alias.name for alias in node.names} <= set(_core.__all__)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "_core":
            assert node.attr in _core.__all__


def test_only_one_package_reaches_into_cpython():
    assert not offences(lambda module, name: name != "vthreads._cpython.capi")
    for module, tree in TREES.items():
        if package_of(module) != "_cpython":
            names = {getattr(node, "attr", getattr(node, "name", None)) for node in ast.walk(tree)}
            assert "pythonapi" not in names, module
            assert not re.search(
                r"(from_address|cast|memmove)\(id\(", SOURCES[module].read_text()
            ), module
