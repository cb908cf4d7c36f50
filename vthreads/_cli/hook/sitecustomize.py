"""Run by the interpreter that `vthreads run` starts: it hides its own traces, then patches."""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys

_HERE = os.path.dirname(__file__)


def _import_vthreads() -> None:
    """The copy that this file belongs to, which need not be on the program's path."""
    home = os.path.normpath(os.path.join(_HERE, "..", "..", ".."))
    spec = importlib.machinery.PathFinder.find_spec("vthreads", [home])
    if "vthreads" not in sys.modules and spec is not None and spec.loader is not None:
        sys.modules["vthreads"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    plan = json.loads(os.environ.pop("_VTHREADS_RUN"))
    for name, value in plan["environment"].items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    sys.path.remove(_HERE)
    sys.path_importer_cache.pop(_HERE, None)
    del sys.modules[__name__]
    try:
        importlib.import_module(__name__)  # the one that this hides; `site` expects there is none
    finally:
        try:
            _import_vthreads()
            importlib.import_module("vthreads._cli.startup").begin(
                plan["settings"], plan["patches"]
            )
            if plan["profile"]:
                importlib.import_module("vthreads._cli.recording").begin(*plan["profile"])
        except Exception:  # `site` would let the program run unpatched
            sys.excepthook(*sys.exc_info())
            os._exit(1)


if __name__ == "sitecustomize":
    _start()
