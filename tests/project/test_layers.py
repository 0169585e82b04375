"""Each layer sees only those below it, and no files use each other in a cycle."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

import orthostrat

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
CORE = ["base", "layout", "op", "record", "bootstrap", "diagnose", "comm"]
# Lowest first. Folders of one level do not see each other.
LEVELS = {
    folder: level
    for level, folders in enumerate(
        [*CORE, "device messaging pipeline", "backends", "checkpoint planner training", "python"]
    )
    for folder in folders.split()
}
PYTHON_LAYERS = (
    "layout tensor backends job settings group collectives strategy context training tools init"
)
MOST_FILES_IN_A_FOLDER = 25


def c_files(*folders):
    """Each file's text without comments, by its path under csrc/."""
    found = sorted(path for folder in folders or [""] for path in (CSRC / folder).rglob("*.[ch]"))
    assert found
    comment = re.compile(r"/\*.*?\*/", re.DOTALL)
    return {path.relative_to(CSRC): comment.sub("", path.read_text("utf-8")) for path in found}


def includes(code):
    return [Path(name) for name in re.findall(r'#\s*include\s*"(.+)"', code)]


def component(path):
    return path.parts[: 2 if path.parts[0] == "backends" else 1]


def find_cycle(graph):
    """The nodes of some cycle, each of which uses the next; or an empty list."""
    try:
        graphlib.TopologicalSorter({node: uses - {node} for node, uses in graph.items()}).prepare()
    except graphlib.CycleError as error:
        return [str(node) for node in reversed(error.args[1])]
    return []


def test_a_cycle_is_found():
    assert set(find_cycle({"a": {"b"}, "b": {"c"}, "c": {"a"}, "d": {"a"}})) == set("abc")
    assert find_cycle({"a": {"a", "b"}, "b": set()}) == []


def test_includes_point_down_and_no_backend_sees_another():
    for path, code in c_files().items():
        for included in includes(code):
            is_below = LEVELS[included.parts[0]] < LEVELS[path.parts[0]]
            assert is_below or component(included) == component(path), f"{path} includes {included}"


def test_the_folders_of_the_cpython_layer_are_in_order():
    def level(path):
        return ["", *PYTHON_LAYERS.split()].index("/".join(path.parts[1:-1]))

    for path, code in c_files("python").items():
        for included in includes(code):
            is_below = included.parts[0] != "python" or level(included) <= level(path)
            assert is_below, f"{path} includes {included}"
            if included.parts[0] == "backends":
                assert path.parts[1] == "backends", f"{path} includes {included}"


def test_the_paths_in_the_architecture_page_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`([\w/]+/(?:\w+\.(?:c|h|pyi?))?)`", page)
    assert paths
    roots = (ROOT, CSRC, ROOT / "orthostrat")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_headers_include_each_other_in_no_cycle():
    assert find_cycle({path: set(includes(code)) for path, code in c_files().items()}) == []


def c_uses():
    """For each .c file, the files whose functions or variables it names, also through the inline
    functions and macros of headers."""
    files = c_files()
    function = r"^(?!static|typedef|extern)\w[^;{}()=]*\b(ost_\w+)\([^;{}]*\)\n\{"
    variable = r"^(?!static|typedef|extern|struct \w+;)\w[^;{}()=]*\b(ost_\w+)(?:\[\w*\])?(?:;| =)"
    inline = r"^static inline [^;{}()]*\b(\w+)\([^;{}]*\)\n\{(.*?)^\}"
    sources = {path: code for path, code in files.items() if path.suffix == ".c"}
    owner = {
        name: path
        for path, code in sources.items()
        for pattern in (function, variable)
        for name in re.findall(pattern, code, re.M)
    }
    headers = "".join(code for path, code in files.items() if path.suffix == ".h")
    macro = r"^#define ((?:ost|OST)_\w+)((?:.*\\\n)*.*)"
    inlined = dict(re.findall(inline, headers, re.M | re.S) + re.findall(macro, headers, re.M))

    def names_in(code):
        names, unread = set(), [code]
        while unread:
            new = set(re.findall(r"\b(?:ost|OST)_\w+", unread.pop())) - names
            names |= new
            unread += [inlined[name] for name in new if name in inlined]
        return names

    return {
        path: {owner[name] for name in names_in(code) if name in owner}
        for path, code in sources.items()
    }


@pytest.mark.parametrize("folder", LEVELS)
def test_c_files_call_each_other_in_no_cycle(folder):
    uses = {path: used for path, used in c_uses().items() if path.parts[0] == folder}
    assert any(used - {path} for path, used in uses.items()), "no call was recognised"
    for path, used in uses.items():
        assert all(LEVELS[other.parts[0]] <= LEVELS[folder] for other in used), path
    assert find_cycle(uses) == []


def python_imports():
    """For each module, those of ours that it imports when it runs, in functions too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("orthostrat/**/*.py")
    }

    def imported(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            lazy = orthostrat._LAZY if node.module == "orthostrat" else {}
            for name in (f"{node.module}.{lazy.get(each.name, each.name)}" for each in node.names):
                yield name if name in paths or name == "orthostrat._core" else node.module
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
            yield from imported(child)

    return {
        module: {name for name in imported(ast.parse(path.read_text("utf-8"))) if name in paths}
        for module, path in paths.items()
    }


def test_python_modules_import_each_other_in_no_cycle():
    imports = python_imports()
    assert "orthostrat._job" in imports["orthostrat"]
    assert find_cycle(imports) == []


def test_only_the_python_layer_knows_python():
    for path, code in c_files().items():
        assert path.parts[0] == "python" or not re.search(r"Python\.h|\bPy[A-Z_]", code), path


def test_the_core_names_no_backend():
    backends = "|".join(folder.name for folder in (CSRC / "backends").iterdir())
    for path, code in c_files(*CORE).items():
        assert not re.search(rf"(?i)nccl|(?<![a-z])mpi|ost_({backends})_backend", code), path


def test_the_device_layer_does_not_know_nccl():
    for path, code in c_files("device").items():
        assert "nccl" not in code.lower(), path


def test_no_folder_is_crowded():
    counts = Counter(
        str(path.parent.relative_to(ROOT))
        for top in ("benchmarks", "csrc", "examples", "orthostrat", "tests")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".c", ".py")
    )
    assert {folder: n for folder, n in counts.items() if n > MOST_FILES_IN_A_FOLDER} == {}
