"""Imports point down only, and only the core knows greenlet."""

import ast

import pytest

from tests.support import ROOT

LAYERS = {
    **dict.fromkeys(["_os", "_errors", "_config", "_native"], 0),
    "_core": 1,
    **dict.fromkeys(["_sync", "_io"], 2),
    "_threads": 3,
    "_concurrent": 4,
    **dict.fromkeys(["_patch", "_diagnostics"], 5),
    **dict.fromkeys(["__init__", "__main__", "_cli", "_servers", "gunicorn", "celery"], 6),
}
FILES = sorted((ROOT / "vthreads").rglob("*.py"))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_down(path):
    package = path.relative_to(ROOT / "vthreads").parts[0].removesuffix(".py")
    for name in imports_of(path):
        top, second, *_ = [*name.split("."), ""]
        assert top != "greenlet" or package == "_core"
        if top == "vthreads":
            assert LAYERS.get(second, LAYERS["__init__"]) <= LAYERS[package], name
