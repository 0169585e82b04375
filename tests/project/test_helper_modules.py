"""Every Python module and function that the C code names in a string exists.

Some of them are called only on rare paths, where no other test would notice a rename.
"""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
# The two functions through which C reaches Python are declared and defined here.
GATEWAY = {CSRC / "python/module.h", CSRC / "python/module.c"}
USE = re.compile(r"\b(?:ost_py_import|ost_py_call_helper|PyImport_\w+)\b")
LITERAL_USE = re.compile(
    r'\b(?:ost_py_import|ost_py_call_helper)\(\s*"([\w.]+)",\s*"(\w+)"(?:,\s*"\((.*?)\)")?'
)
SOURCES = {
    path: re.sub(r"/\*.*?\*/", "", path.read_text("utf-8"), flags=re.DOTALL)
    for path in sorted(set(CSRC.glob("python/**/*.[ch]")) - GATEWAY)
}
# (module, name, Py_BuildValue's format for the arguments, or None if C only imports the name)
HELPERS = sorted(
    {use.groups() for code in SOURCES.values() for use in LITERAL_USE.finditer(code)}, key=str
)


def test_c_names_every_helper_in_string_literals():
    assert any(name == "ensure_started" for _, name, _ in HELPERS)
    for path, code in SOURCES.items():
        assert len(USE.findall(code)) == len(LITERAL_USE.findall(code)), path


@pytest.mark.parametrize(("module", "name", "arguments"), HELPERS)
def test_a_helper_exists_and_takes_the_arguments_that_c_passes(module, name, arguments):
    helper = getattr(importlib.import_module(module), name)
    assert arguments is None or callable(helper)
    if arguments is not None and module.startswith("orthostrat"):
        inspect.signature(helper).bind(*re.findall(r"\(.*?\)|[A-Za-z]", arguments))


def test_the_helper_modules_import_without_a_framework():
    modules = ", ".join(sorted({module for module, _, _ in HELPERS}))
    program = f"import sys; sys.modules.update(torch=None, paddle=None); import {modules}"
    subprocess.run([sys.executable, "-c", program], check=True)
