"""Every test of torch's own backend suite that Gloo passes on 3 CPU ranks passes on our backend."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.frameworks import needs_torch
from support.processes import clean_environ, run_together

RUNNER = Path(__file__).with_name("suite_runner.py")
# Tests that demand Gloo's name or internals.
ONLY_FOR_GLOO = dict.fromkeys(
    ["test_monitored_barrier_gloo", "test_monitored_barrier_failure_order"],
    "A rank that arrived must report a failed send/recv with rank 0, which runs Gloo's barrier. "
    "Ours has no such rank, and names the missing rank to every member.",
)
# Far fewer would mean that the suite was skipped rather than run.
FEWEST_PASSED = 110


def run_suite(backend, names, folder):
    """The outcome of each test whose name matches, with the assertions on the profiler's events."""
    results = folder / f"{backend}.json"
    command = [sys.executable, RUNNER, backend, names, "--profiler", "--json", results]
    command += ["--plugin", "orthostrat.torch"]
    # The runner must find whatever this process finds, expecttest included.
    environ = clean_environ()
    paths = environ.get("PYTHONPATH"), os.environ.get("PYTHONPATH")
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    (ended,) = run_together([command], environ, folder, timeout=900)
    assert ended.stdout.rstrip().endswith(" skipped"), ended.stderr
    return json.loads(results.read_text())


@needs_torch
@pytest.mark.slow
def test_we_pass_whatever_gloo_passes(tmp_path):
    pytest.importorskip("expecttest", reason="torch's suite needs expecttest")
    ours = run_suite("orthostrat", "", tmp_path)
    assert sum(each["status"] == "passed" for each in ours.values()) >= FEWEST_PASSED
    others = [name for name, each in ours.items() if each["status"] != "passed"]
    gloos = run_suite("gloo", f"^({'|'.join(others)})$", tmp_path)
    missed = {name for name in others if gloos[name]["status"] == "passed"}
    unexcused = sorted(missed - set(ONLY_FOR_GLOO))
    assert not unexcused, "\n".join(f"{name}: {ours[name]['detail']}" for name in unexcused)
    assert set(ONLY_FOR_GLOO) <= set(others), "a test that is listed as only for Gloo passes"
