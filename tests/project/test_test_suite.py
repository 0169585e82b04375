"""The layout of the tests: they share code only through tests/support and the stand-in."""

import ast
import importlib.machinery
import re
import sys

import pytest
from support.paths import BENCHMARKS, TESTS

FILES = sorted([*TESTS.rglob("*.py"), *BENCHMARKS.rglob("*.py")])
TEST_FILES = [path for path in FILES if path.name.startswith("test_")]
TEST_MODULES = {path.stem for path in TEST_FILES} | {"conftest"}
LOADERS = {
    "__import__",
    "import_module",
    "importorskip",
    "run_module",
    "run_path",
    "spec_from_file_location",
}


def imported_names(source):
    """Each word of what the source imports: by a statement, by a call, or in a script's text."""
    for node in ast.walk(ast.parse(source)):
        if (
            isinstance(node, ast.Import | ast.ImportFrom)
            or (isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in LOADERS)
            or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytest_plugins")
        ):
            text = ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            text = " ".join(re.findall(r"(?:^|;) *((?:from|import) .*)", node.value, re.M))
        else:
            continue
        yield from re.findall(r"\w+", text)


@pytest.mark.parametrize(
    "template",
    [
        "import {}",
        "from folder import {} as other",
        "def late():\n    from folder.{} import helper",
        "importlib.import_module('folder.{}')",
        "runpy.run_path(TESTS / 'folder/{}.py')",
        "pytest_plugins = ['{}']",
        "SCRIPT = 'x = 1; import {}'",
    ],
)
def test_each_way_of_importing_is_recognised(template):
    assert "other_module" in set(imported_names(template.format("other_module")))


def test_nothing_imports_a_test():
    found = {path: TEST_MODULES & set(imported_names(path.read_text("utf-8"))) for path in FILES}
    assert {path: names for path, names in found.items() if names} == {}


def test_node_ids_that_the_mpi_tests_select_exist():
    """Most of those tests are slow, so a stale id would otherwise fail only under ALL=1."""
    text = "".join(path.read_text("utf-8") for path in TESTS.glob("mpi_backend/*.py"))
    ids = re.findall(r'"(\w+/test_\w+\.py)::(\w+)"', text)
    assert ids
    for file, name in ids:
        assert f"\ndef {name}(" in (TESTS / file).read_text("utf-8"), f"{file}::{name}"


def test_no_folder_has_the_name_of_an_installed_package():
    """tests/ is on Python's path, so a folder would pass for that package where it is absent."""
    folders = {path.parent.name for path in TEST_FILES}
    installed = [entry for entry in sys.path if entry.endswith("-packages")]
    taken = {name for name in folders if importlib.machinery.PathFinder.find_spec(name, installed)}
    assert taken | (folders & {"torch", "paddle", "nccl", *sys.stdlib_module_names}) == set()
