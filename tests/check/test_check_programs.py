"""No alarm on correct programs and on the examples, and every planted fault is found."""

import importlib.util
import re
import sys

import pytest
from support.checking import check, check_file
from support.paths import BENCHMARKS, ROOT
from support.processes import clean_environ, run_together

slow = pytest.mark.slow
# The longer run has all faults.
SOME_FAULTS = ["kill", "wrong root", "reordered tasks"]


@pytest.mark.parametrize(
    "options",
    [
        ["--correct=6", "--trials=1", "--ranks=0", *(f"--only={each}" for each in SOME_FAULTS)],
        pytest.param(["--correct=50", "--trials=3", "--ranks=64"], marks=slow),
    ],
    ids=["short", "longer"],
)
def test_random_programs(options):
    command = [sys.executable, BENCHMARKS / "check.py", *options]
    (result,) = run_together([command], clean_environ(), timeout=240)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert f"{options[0].partition('=')[2]} passed" in result.stdout


@slow
def test_survivors_that_regroup_are_a_note(tmp_path):
    note = check_file(tmp_path, 4, ROOT / "examples/survive.py").only(0, "recovered")
    assert note["culprits"] == [3]


@slow
@pytest.mark.parametrize(
    ("name", "needs", "options"),
    [
        ("train_numpy", "numpy", ""),
        ("train_sharded", "numpy", "--save run --stop 5"),
        ("train_torch", "torch", ""),
        ("train_moe", "torch", ""),
    ],
)
def test_the_examples_raise_no_alarm(tmp_path, name, needs, options):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    script = ROOT / f"examples/{name}.py"
    check_file(tmp_path, 8, "--calls=400", script, *options.split()).assert_clean()


@slow
@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")
def test_a_script_on_paddles_own_groups_runs_but_does_not_pass_unseen(tmp_path):
    checked = check_file(tmp_path, 2, ROOT / "examples/train_paddle.py")
    checked.only(2, "no-calls")
    assert checked.report["finished"] == [0, 1]


def test_the_docs_show_what_is_printed(tmp_path):
    page = (ROOT / "docs/check.md").read_text("utf-8")
    script = re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1]
    faulty, clean = re.findall(r"^```text\n(.*?)^```", page, re.M | re.S)[:2]
    assert faulty.partition("\n\n")[0] in (ROOT / "README.md").read_text("utf-8")
    for source, shown in ((script, faulty), (script.replace("dp.rank == 0 and ", ""), clean)):
        printed = check(tmp_path, source, 8).text
        assert re.sub(r"made .* s\b", "", printed) == re.sub(r"made .* s\b", "", shown)
