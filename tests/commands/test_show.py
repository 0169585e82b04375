"""`orthostrat show` and a layout's pictures, against brute force."""

import errno
import io
import itertools
import os
import random
import re
import shlex
import subprocess
import sys
import unicodedata
from xml.etree import ElementTree

import pytest
from support.paths import DOCS
from support.processes import DEADLINE, clean_environ

from orthostrat import Layout, StrategyError
from orthostrat._cli import main

SVG = "{http://www.w3.org/2000/svg}"
LARGE = "pp=16 dp=128 mp=8"

CASES = {
    "whole hosts": (Layout({"dp": 4, "pp": 2, "mp": 8}), 8),
    "some groups cross": (Layout({"dp": 8, "pp": 2, "mp": 6}), 8),
    "last host partly filled": (Layout({"dp": 7, "mp": 3}), 8),
    "one per host": (Layout({"dp": 3, "mp": 2}), 1),
    "hosts of several rows": (Layout({"dp": 5, "mp": 12}), 37),
    "stride of the palette": (Layout({"dp": 3, "mp": 33}), 16),
    "descending": (Layout({"dp": 4, "mp": 3}, range(40, 16, -2)), 8),
    "selected": (Layout({"dp": 3, "pp": 5, "mp": 4}).select(pp=[4, 0, 1]), 8),
    "placed": (Layout({"dp": 4, "mp": 4}).place("abc" * 5 + "a"), 8),
    "listed": (Layout({"a": 4, "b": 5, "c": 3}, random.Random(0).sample(range(90), 60)), 6),
    "highest ranks": (Layout({"dp": 2, "mp": 2}, [2**31 - 2, 0, 2**31 - 3, 9]), 2**31 - 2),
}
each_case = pytest.mark.parametrize(("layout", "per_host"), CASES.values(), ids=CASES)


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("NO_COLOR", "FORCE_COLOR", "TERM"):
        monkeypatch.delenv(name, raising=False)

    def run(line, *more):
        assert main(["show", *shlex.split(line), *map(str, more)]) == 0
        return capsys.readouterr().out

    return run


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def panels(svg):
    """For each panel, what each rank's cell shows."""

    def read(cell):
        rank, group = (text.text for text in cell.iter(f"{SVG}text"))
        return int(rank), {
            "group": int(group[1:]),
            "place": tuple(map(float, re.findall(r"[\d.]+", cell.get("transform")))),
            "fill": cell.find(f"{SVG}rect").get("fill"),
            "is_outlined": "stroke" in cell.find(f"{SVG}rect").attrib,
            "is_marked": cell.find(f"{SVG}path") is not None,
        }

    return {
        panel.get("aria-label"): dict(map(read, panel.findall(f"{SVG}g")))
        for panel in ElementTree.fromstring(svg).findall(f"{SVG}g")
    }


def hosts_of(group, per_host):
    return {rank // per_host for rank in group}


@each_case
def test_the_arithmetic_matches_brute_force(layout, per_host):
    for names in itertools.chain(*(itertools.permutations(layout.names, n) for n in range(3))):
        groups = layout.groups(*names).tolist()
        spans = [len(hosts_of(group, per_host)) for group in groups]
        crossing = [group[0] for group, span in zip(groups, spans, strict=True) if span > 1]
        steps = {b - a for group in groups for a, b in itertools.pairwise(group)}
        stride = steps.pop() if len(steps) == 1 else 0
        expected = (min(spans), max(spans), len(crossing), [*crossing, -1][0], stride)
        assert layout._locality(names, per_host) == expected
        for group in groups:
            hosts = layout._host_parts(names, group[-1], per_host, per_host)
            assert hosts == sorted(hosts_of(group, per_host))


@each_case
def test_cells_show_each_rank_on_its_host_in_its_group(layout, per_host):
    labels = [*layout.names, "+".join(layout.names[:-3:-1])]
    svg = layout.to_svg(per_host=per_host, axes=labels)
    host_labels = [
        (float(text.get("y")), int(text.text.split()[1]))
        for text in ElementTree.fromstring(svg).iter(f"{SVG}text")
        if text.text.startswith("host ")
    ]
    assert list(panels(svg)) == labels
    for label, cells in panels(svg).items():
        groups = layout.groups(*label.split("+")).tolist()
        crosses = [len(hosts_of(group, per_host)) > 1 for group in groups]
        assert sorted(cells) == sorted(layout.ranks)
        assert len({cell["place"] for cell in cells.values()}) == layout.size
        for rank, cell in cells.items():
            assert rank in groups[cell["group"]]
            assert cell["fill"] == cells[groups[cell["group"]][0]]["fill"]
            assert cell["is_marked"] == (
                label == "mp" and crosses[cell["group"]] and not all(crosses)
            )
            above = max(each for each in host_labels if each[0] < cell["place"][1] + 28)
            assert above[1] == rank // per_host


@each_case
def test_neighbouring_groups_differ_in_colour(layout, per_host):
    for cells in panels(layout.to_svg(per_host=per_host)).values():
        for one, other in itertools.combinations(cells.values(), 2):
            across, down = (abs(a - b) for a, b in zip(one["place"], other["place"], strict=True))
            if min(across, down) == 0 and max(across, down) < 45:
                assert (one["fill"] == other["fill"]) == (one["group"] == other["group"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("dp=4 pp=2 mp=8", "dp 4 16 16 crosses hosts: each group spans 4 hosts"),
        ("dp=4,pp=2, mp=8", "mp 8 8 1 inside a host"),
        ("dp=4 pp=2 mp=8 --per-host 16", "pp 2 32 8 inside a host"),
        ("dp=-1 mp=6 -n 96", "mp 6 16 1 crosses hosts: 8 of 16 groups span 2 hosts (slow)"),
        ("dp=3 mp=3", "mp 3 3 1 crosses hosts: 1 of 3 groups spans 2 hosts (slow)"),
        ("dp=3 mp=3", "dp=3 mp=3: 9 ranks on 2 hosts, 8 per host; the last has 1"),
        ("dp=4 mp=10", "mp 10 4 1 crosses hosts: each group spans 2 hosts (slow)"),
        ("dp=8 mp=11", "mp 11 8 1 crosses hosts: each group spans 2 to 3 hosts (slow)"),
        ("dp=1 mp=4", "dp 1 4 - inside a host"),
        (
            "dp=4 pp=2 mp=8 --axis dp+mp",
            "dp+mp 32 2 varies crosses hosts: each group spans 4 hosts",
        ),
        (LARGE + " --rank 5000", "rank 5000 is local rank 0 on host 625, at pp=4 dp=113 mp=0"),
        (LARGE + " --rank 5000", "dp 32 128 4096, 4104, 4112, ..., 5112 on hosts 512-639"),
        ("dp=16 mp=6 --rank 31", "mp 5 2 30-35 on hosts 3, 4"),
        ("dp=1024 mp=1024", "dp=1024 mp=1024: 1,048,576 ranks on 131,072 hosts, 8 per host"),
    ],
)
def test_the_summary(show, line, expected):
    assert expected.split() in [each.split() for each in show(line).splitlines()]


@pytest.mark.parametrize("axis", ["pp", "dp", "mp"])
@pytest.mark.parametrize("degrees", [(2, 4, 6), (16, 128, 8), (5, 300, 6)])
def test_the_terminal_draws_or_counts_every_host(show, degrees, axis):
    layout = Layout(zip(("pp", "dp", "mp"), degrees, strict=True))
    asked, groups = layout.size // 3, layout.groups(axis)
    out = show("pp={} dp={} mp={} --axis".format(*degrees), axis, "--rank", asked)
    is_mixed = len({len(hosts_of(group, 8)) > 1 for group in groups}) == 2
    next_host = 0
    for line in out.split("\n\n")[2].splitlines()[2:]:
        if gap := re.fullmatch(r" *\.\.\. +([\d,]+) hosts not shown", line):
            next_host += int(gap[1].replace(",", ""))
            continue
        host, ranks, *cells = re.findall(r"[(\[]?[\d-]+[)\]*]?", line)
        assert (host, ranks) == (str(next_host), f"{next_host * 8}-{next_host * 8 + 7}")
        for rank, cell in zip(range(next_host * 8, next_host * 8 + 8), cells, strict=True):
            group = groups[int(cell.strip("[]()*"))]
            star = "*" * (is_mixed and len(hosts_of(group, 8)) > 1)
            assert rank in group
            marks = "[]" if rank == asked else "()" if asked in group else star
            assert re.sub(r"\d", "", cell) == marks
        next_host += 1
    assert next_host * 8 == layout.size
    assert len(re.findall(r"\[\d+\]", out)) == 1


def test_16384_ranks_stay_small_and_the_overview_finds_the_group(show):
    assert len(show(LARGE).splitlines()) <= 50
    layout = Layout({"pp": 16, "dp": 128, "mp": 8})
    assert len(layout.to_svg()) < 64_000
    for axis in layout.names:
        svg, group = layout.to_svg(axes=axis, rank=5000), layout.group_of(5000, axis)
        cells = panels(svg)[axis]
        outlined = {rank for rank, cell in cells.items() if cell["is_outlined"]}
        assert outlined == set(group) & set(cells) >= {group[0], 5000, group[-1]}
        assert [cell["fill"] for cell in cells.values()].count(cells[5000]["fill"]) == 1
        every, filled = map(squares, ElementTree.fromstring(svg).findall(f"{SVG}path"))
        assert len(every) == 2048
        assert {every.index(square) for square in filled} == hosts_of(group, 8)


def squares(path):
    pitch = sum(map(float, path.get("stroke-dasharray").split()))
    runs = [list(map(float, run)) for run in re.findall(r"M(\S+) (\S+)h([\d.]+)", path.get("d"))]
    return [
        (round((x - 0.1) / pitch) + i, y) for x, y, run in runs for i in range(round(run / pitch))
    ]


@pytest.mark.parametrize("columns", [40, 61, 80, 200])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_lines_fit_the_terminal(show, monkeypatch, columns, encoding):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding))
    show(f"{LARGE} --rank 16383")
    show(f"数据并行数据并行=30 {'x' * 500}=2 mp=12 --per-host 72 --rank 100")
    lines = out.buffer.getvalue().decode(encoding).splitlines()
    widths = [sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in lines]
    assert columns // 2 < max(widths) <= columns


@pytest.mark.parametrize(
    ("is_terminal", "environ", "has_colour"),
    [
        (True, {}, True),
        (True, {"NO_COLOR": "1"}, False),
        (True, {"TERM": "dumb"}, False),
        (False, {"FORCE_COLOR": "1"}, True),
    ],
)
def test_colour_adds_no_information(show, monkeypatch, is_terminal, environ, has_colour):
    plain = show("dp=4 mp=6")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    out = show("dp=4 mp=6")
    assert ("\x1b" in plain, "\x1b" in out) == (False, has_colour)
    assert re.sub(r" +$", "", re.sub(r"\x1b\[[\d;]*m", "", out), flags=re.M) == plain


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dp=-1 pp=2 mp=3 -n 64", "64 / 2 (pp) = 32, then 32 / 3 (mp) is not a whole number"),
        ("dp=4 mp=32 -n 64", "need 128 ranks, not 64: 64 / 4 (dp) = 16, then 16 / 32 (mp) is not"),
        ("dp=4 mp=8 -n 64", "16 / 8 (mp) = 2, then no axis takes the remaining 2"),
        ("dp=-1 mp=8", "dp=-1 needs the number of ranks"),
        ("dp=-1 mp=-1 -n 8", "only one -1"),
        ("dp=0 -n 8", "axis 'dp' has degree 0"),
        ("dp=2 dp=2", "axis 'dp' is repeated"),
        ("dp", "'dp' is not a name and a degree"),
        ("<b>=2", "'<b>' cannot name an axis"),
        ("dp=2 --axis mp", "there is no axis 'mp'"),
        ("dp=2 --axis dp+dp", "axis 'dp' is repeated"),
        ("dp=2 --rank 2", "rank 2 is not in the layout"),
        ("dp=2 --per-host 0", "--per-host: must be from 1"),
        ("dp=2147483647", "at most 1,048,576 can be drawn"),
        ("dp=65536 mp=65536", "more than the limit"),
        ("dp=2 --svg .", "--svg: '.' is not a file's name"),
        ("dp=2 --svg missing/a.svg", "is not a folder that can be written to"),
    ],
)
def test_bad_input_names_its_cause(capsys, line, message):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["show", *line.split()])
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"per_host": 0}, ValueError, "per_host must be from 1"),
        ({"per_host": 8.0}, TypeError, "per_host must be an integer"),
        ({"axes": []}, ValueError, "axes is empty"),
        ({"axes": 3}, TypeError, "axes must be a name or names"),
        ({"axes": [("dp",)]}, TypeError, "axes must be a name or names"),
        ({"axes": "mp"}, StrategyError, "there is no axis 'mp'"),
        ({"rank": -1}, StrategyError, "rank -1 is not in the layout"),
        ({"rank": "0"}, TypeError, "a rank must be an integer"),
    ],
)
def test_to_svg_refuses_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Layout({"dp": 2}).to_svg(**options)


def test_the_file_is_whole_or_untouched(show, tmp_path, monkeypatch, capsys):
    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = Layout({"données": 2, "mp": 4}).to_svg(per_host=4, axes="mp", rank=3)
    line, path = "données=2 mp=4 --per-host 4 --axis mp --rank 3 --svg", tmp_path / "a.svg"
    assert show(line, "-") == expected
    assert "inside a host" in show(line, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(SystemExit, match=r"^1$"):
        show("dp=8 --svg", path)
    assert "No space left" in capsys.readouterr().err
    assert [each.read_text("utf-8") for each in tmp_path.iterdir()] == [expected]


def test_a_reader_that_has_left_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "orthostrat", "show", "dp=4"]
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            command, stdout=pipe, stderr=subprocess.PIPE, env=clean_environ(), timeout=DEADLINE
        )
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (Layout({}), "no axes"),
        (Layout({"dp": 1}, [77]), "host 9"),
        (Layout({"数据": 2, "script": 2}), "数据"),
        (Layout({"a" + "x" * 100_000 + "z": 2}), "axxxxxxxxxx...xxxxxxxxxz"),
        (Layout({f"a{i}": 2 for i in range(16)}), "a15"),
        (Layout({"dp": 2**15}, range(0, 2**31 - 1, 2**16)), "group 0 is on 32,768 of 32,768 hosts"),
    ],
)
def test_a_notebook_draws_any_layout(layout, text):
    svg = layout._repr_svg_()
    assert text in texts(svg)
    assert " ".join(f"{name}=" for name in layout.names[:1]) in svg
    assert int(ElementTree.fromstring(svg).get("width")) < 1300


def test_a_notebook_falls_back_to_text_past_the_limit():
    layout = Layout({"dp": 2**20 + 1})
    assert layout._repr_svg_() is None
    with pytest.raises(StrategyError, match="at most 1,048,576"):
        layout.to_svg()


@pytest.mark.parametrize(
    ("line", "slow"),
    [
        ("pp=4 dp=8 cp=2 tp=8", []),
        ("pp=2 edp=2 ep=32 etp=1", []),
        ("dp=3 pp=3", []),
        ("dp=2 mp=8 --axis dp+mp", []),
        ("dp=2 tp=16", ["tp"]),
        ("mp=2 dp=8", ["mp"]),
        ("dp=4 ep=6", ["ep"]),
    ],
)
def test_only_unhealthy_axes_are_marked(show, monkeypatch, line, slow):
    text = show(line)
    assert [row.split()[0] for row in text.splitlines() if row.endswith("(slow)")] == slow
    assert ("!" in text, "#c0301c" in show(line, "--svg", "-")) == (bool(slow), bool(slow))
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert ("\x1b[1;31m" in show(line, "--rank", "7")) == bool(slow)


def test_the_manual_is_current(show):
    page = (DOCS / "layouts.md").read_text("utf-8")
    examples = re.findall(r"^```console\n\$ orthostrat show (.*?)\n(.*?)^```$", page, re.M | re.S)
    assert examples
    for line, output in examples:
        assert show(line) == output
    (line,) = re.findall(r"`orthostrat show (.*) --svg docs/show.svg`", page)
    assert show(line, "--svg", "-") == (DOCS / "show.svg").read_text("utf-8")
