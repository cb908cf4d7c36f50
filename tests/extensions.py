"""Fixtures that build C libraries and extension modules."""

import importlib.util
import shutil
import subprocess
import sysconfig

import pytest

from vthreads._gates.gating import status

EXTENSION = """
#include <Python.h>
%(declarations)s
static PyObject *call(PyObject *module, PyObject *callback) {
    %(before)s;
    PyObject *result = PyObject_CallNoArgs(callback);
    __asm__ volatile("");  /* Not a tail call, so that this frame stays on the stack. */
    return result;
}
static PyMethodDef methods[] = {{"call", call, METH_O}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "%(name)s", 0, -1, methods};
PyMODINIT_FUNC PyInit_%(name)s(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    %(setup)s;
    return module;
}
"""


@pytest.fixture
def library(tmp_path, need):
    """`library(file name, C source, *flags)` builds a shared library, and gives its path."""
    compiler = need(shutil.which("cc"), "a C compiler")

    def build(name, source, *flags):
        command = [compiler, "-shared", "-fPIC", "-o", tmp_path / name, "-x", "c", "-", *flags]
        include = f"-I{sysconfig.get_path('include')}"
        here = [f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path}"]
        subprocess.run([*command, include, *here], input=source, text=True, check=True)
        return str(tmp_path / name)

    return build


@pytest.fixture
def extension(library):
    """Builds and imports a module whose `call(callback)` runs `before`, then the callback."""

    def build(name, *flags, declarations="", before="", setup=""):
        parts = {"name": name, "declarations": declarations, "before": before, "setup": setup}
        path = library(f"{name}.so", EXTENSION % parts, *flags)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return build


@pytest.fixture
def gates():
    if why_off := status().why_off:
        pytest.skip(f"gates are off because {why_off}")
