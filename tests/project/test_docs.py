"""The docs' examples run, their links lead somewhere, and the reference leaves nothing out.

A `pycon` block is a doctest, and a page's blocks share their names. A `python` block is a script,
or a test file if it defines a test; a first line of `# orthostrat run -n N ...` gives its ranks.
A `console` block is commands and what they print, where `...` stands for any text.
"""

import ast
import doctest
import importlib.util
import inspect
import re
import subprocess
import sys

import pytest
from support.paths import ROOT
from support.processes import DEADLINE, clean_environ

import orthostrat
from orthostrat import _cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)


def run_module(*arguments, cwd):
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=cwd,
        env=clean_environ(),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "pycon")], ids=lambda p: p.name)
def test_sessions_print_what_they_show(page, tmp_path):
    (tmp_path / "page.txt").write_text("\n".join(blocks(page, "pycon")), "utf-8")
    run_module("doctest", "-o", "ELLIPSIS", "-o", "NORMALIZE_WHITESPACE", "page.txt", cwd=tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(script, id=f"{page.name}-{index}")
        for page in PAGES
        if page.name != "tools.md"  # tests/torch_adapter/test_tool_recipes.py runs these.
        for index, script in enumerate(blocks(page, "python"))
        if not script.startswith("# orthostrat check")  # tests/check runs these.
    ],
)
def test_scripts_run(script, tmp_path):
    for framework in ("torch", "paddle"):
        imports_it = re.search(rf"^(import|from) (orthostrat\.)?{framework}\b", script, re.M)
        if imports_it and not importlib.util.find_spec(framework):
            pytest.skip(f"{framework} is not installed")
    (tmp_path / "example.py").write_text(script, "utf-8")
    if "def test_" in script:
        run_module("pytest", "-p", "orthostrat._pytest_plugin", "example.py", cwd=tmp_path)
    else:
        ranks = re.match(r"# orthostrat run -n (\d+)", script)
        run_module(
            "orthostrat", "run", "-n", ranks[1] if ranks else "1", "example.py", cwd=tmp_path
        )


# The pages of `plan` and `show` are checked with those commands.
@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_commands_print_what_they_show(page, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    text = "".join(blocks(ROOT / page, "console")).replace("\\\n", "")
    examples = re.findall(r"^\$ orthostrat (.*)\n((?:(?!\$ ).*\n)*)", text, re.M)
    assert examples
    for line, shown in examples:
        assert _cli.main(line.split()) == 0
        printed = capsys.readouterr().out
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.M | re.S)


def links(page):
    """Each as a file and an anchor, which may be empty."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_readme_lists_every_page():
    linked = {target for target, _ in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def listed_under(heading):
    """The names with which the reference's code begins in that section: `name` or `.name(...)`."""
    section = REFERENCE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    spans = re.findall(r"`(.*?)`", section)
    return {name for span in spans for name in re.match(r"[\w.]*", span)[0].split(".")}


@pytest.mark.parametrize("path", ["__init__", "nccl", "torch/__init__", "paddle/__init__"])
def test_the_reference_has_every_name(path):
    # From the source, as importing the frameworks takes seconds.
    source = (ROOT / f"orthostrat/{path}.py").read_text("utf-8")
    names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.M | re.S)[1])
    module = f"orthostrat/{path}".removesuffix("/__init__").replace("/", ".")
    listed = listed_under(f"`{module}`")
    assert [n for n in names if n not in listed and f"## `{module}.{n}`" not in REFERENCE] == []


def test_the_reference_has_every_member():
    # It leaves the settings, and the fields of the planner's inputs, to their own pages.
    settings = re.findall(r"`(\w+)`", prose(ROOT / "docs/context.md"))
    listed = listed_under("`orthostrat`")
    for kind in filter(inspect.isclass, (getattr(orthostrat, n) for n in orthostrat.__all__)):
        fields = getattr(kind, "__dataclass_fields__", ())
        elsewhere = settings if kind is orthostrat.ParallelContext else fields
        members = {name for name in vars(kind) if name[0] != "_"}
        assert members.difference(listed, elsewhere) == set(), kind


def test_the_reference_has_every_command():
    assert set(re.findall(r"^\| `orthostrat (\w+)", REFERENCE, re.M)) == set(_cli._COMMANDS)


def test_the_reference_has_every_variable():
    files = [*ROOT.glob("orthostrat/**/*.py"), *ROOT.glob("csrc/**/*.[ch]")]
    used = {
        name for file in files for name in re.findall(r"ORTHOSTRAT_\w+", file.read_text("utf-8"))
    }
    private = {"ORTHOSTRAT_DOCTOR_MPIEXEC"}  # From the doctor to its own children.
    assert listed_under("Environment variables") >= used - private
