import importlib
import sys
import textwrap

import pytest

from tests.serialization.support import written


@pytest.fixture(autouse=True)
def nothing_written():
    written.clear()


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """`deploy(source)` makes that the module `deployed`, in place of any earlier one."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(source):
        (tmp_path / "deployed.py").write_text(textwrap.dedent(source))
        sys.modules.pop("deployed", None)
        importlib.invalidate_caches()
        return importlib.import_module("deployed")

    yield deploy
    sys.modules.pop("deployed", None)
