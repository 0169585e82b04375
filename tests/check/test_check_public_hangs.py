"""Hangs and mismatches from public reports are found at the right line, and mended ones pass."""

from pathlib import Path

import pytest
from support.checking import check_file, marks

pytest.importorskip("torch", reason="torch is not installed")

FOLDER = Path(__file__).with_name("public_hangs")
# The kind of fault, and the ranks that the marked line is reported for.
CASES = {
    "both_send_first": ("deadlock", {0, 1}),
    "buckets_from_a_set": ("mismatch", {2}),
    "buffers_in_two_orders": ("mismatch", {0}),
    "encoder_without_image": ("mismatch", {0, 2, 3}),
    "groups_in_two_orders": ("gpu-order", {3}),
    "metric_of_two_types": ("mismatch", {1}),
    "predictions_of_two_lengths": ("mismatch", {3}),
    "save_on_one_rank": ("ended-early", {0}),
    "sizes_differ": ("mismatch", {2}),
    "skipped_batch": ("mismatch", {0, 1, 3}),
    "uneven_batches": ("ended-early", {0, 1, 2}),
    "unused_expert": ("mismatch", {3}),
    "validation_on_one_rank": ("mismatch", {0}),
    "wrong_splits": ("mismatch", {0}),
}


def test_every_program_is_listed_and_credits_its_report():
    programs = {path.stem: path.read_text("utf-8") for path in FOLDER.glob("*.py")}
    assert programs.keys() - {"launch"} == CASES.keys()
    assert all("Reported in https://github.com/" in programs[name] for name in CASES)


def assert_found(checked, name):
    kind, ranks = CASES[name]
    assert checked.status == 1, checked.text + checked.stderr
    fault = checked.report["faults"][0]
    sides = [*marks(fault).items(), *marks(fault["origin"] or fault).items()]
    named = {rank for side, mark in sides if mark == "reported" for rank in side}
    assert (fault["kind"], ranks - named) == (kind, set()), checked.text


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_reported_at_its_line(tmp_path, name):
    assert_found(check_file(tmp_path, 4, FOLDER / f"{name}.py"), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder_without_image", "uneven_batches", "unused_expert"])
def test_the_fault_is_reported_with_fake_tensors_too(tmp_path, name):
    assert_found(check_file(tmp_path, 4, "--fake-tensors", FOLDER / f"{name}.py"), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_mended_program_passes(tmp_path, name):
    check_file(tmp_path, 4, FOLDER / f"{name}.py", "--mended").assert_clean()
