"""`orthostrat explain`, on the records of real jobs and on damaged ones."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.paths import STORED
from support.processes import clean_environ, run_together, wait_until
from support.timing import once_blocked

import orthostrat
from orthostrat import _cli

JOBS = Path(__file__).parent / "explained_jobs.py"
# Never regenerate it: it stands for what users have stored. Rank 3 slept, and the others timed out.
VERSION_1 = STORED / "records-1"
# The same, from the first release with source lines. Rank 3 made a stray call, and later hung.
WITH_LINES = STORED / "records-1-lines"
RANK_3 = r"rank 3 \(pp=1, tp=1, pid \d+ on \S+\)"


@pytest.fixture
def explain(capsys):
    def explain(*arguments, code=0):
        assert _cli.main(["explain", *map(str, arguments)]) == code
        return capsys.readouterr()[code]

    return explain


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "records"))


def file_of(folder, rank):
    return next(folder.glob(f"rank{rank}-*"))


def undo_errors(folder):
    """As if the job had been ended just before its timeout."""
    for path in folder.iterdir():
        lines = [line for line in path.read_text("utf-8").splitlines() if '"failure"' not in line]
        path.write_text(re.sub(r', "ended": \d+, "failed": true', "", "\n".join(lines)), "utf-8")


def record(way, folder):
    command = [sys.executable, "-m", "orthostrat", "run", "-n", 4, "--record", folder, JOBS, way]
    run_together([command], clean_environ())


@pytest.mark.parametrize(
    ("way", "told"),
    [
        (
            "hang",
            rf"No error was raised.* for rank 3\.\n  {RANK_3} was terminated outside any call"
            r".* at explained_jobs.py:31\.\n    It was at explained_jobs.py:2[67] in <module>\.\n"
            r"Last calls: .*rank 3 past explained_jobs.py:31",
        ),
        # The launcher may end the others before any of them has raised.
        ("death", rf"(At fault: rank 3|No error was raised.*)\.\n  {RANK_3} died outside any"),
        (
            "size",
            r"First error[^\n]*\n  \w+.py:30: all_reduce.*on the size.*At fault: ranks 2, 3",
        ),
        pytest.param(
            "stray",
            r"lines parted at call 2 on 'tp' and never rejoined: rank 2 was at \w+.py:30, "
            r"and rank 3 was at explained_jobs.py:29",
            marks=pytest.mark.slow,
        ),
        ("straggler", rf"no error.*Straggler: {RANK_3} came last"),
        ("healthy", "The records show no error, and no unfinished call"),
    ],
)
def test_the_root_cause_is_reported_in_a_few_lines(explain, tmp_path, way, told):
    record(way, tmp_path)
    text = explain(tmp_path)
    assert re.search(told, text, re.S), text
    assert "4 ranks, 4 with a record" in text
    assert text.count("\n") <= 10


def test_the_first_format_is_read_whole(explain):
    text = explain(VERSION_1)
    assert re.search(rf"At fault: rank 3\.\n  {RANK_3} was terminated .* call 2 on 'pp'", text)
    assert not re.search("Left out|Truncated|No record", text)


def test_the_first_format_with_lines_is_read_whole(explain, tmp_path):
    text = explain(WITH_LINES, "--trace", trace := tmp_path / "trace.json")
    parted = "parted at call 3 on 'world' and never rejoined: rank 3 was at train.py:19, and ranks"
    assert parted in text
    assert "It was at train.py:10 in load, from train.py:17 in <module>." in text
    assert not re.search("Left out|Truncated|No record", text)
    events = json.loads(trace.read_text())["traceEvents"]
    assert all("train.py:" in event["args"]["line"] for event in events if event["ph"] == "X")
    assert sum(parted in event["args"].get("message", "") for event in events) == 4
    stacks = [each for each in events if each["name"] == "stack" and each["pid"] - 1 == 3]
    assert [each["args"]["frames"][0] for each in stacks] == ["/job/train.py:10 in load"]


@pytest.mark.parametrize("missing", [[3], [0, 2], [0, 1, 3]])
def test_missing_records_leave_the_culprit(explain, folder, missing):
    for rank in missing:
        file_of(folder, rank).unlink()
    text = explain(folder)
    assert re.search(rf"No record of ranks? {', '.join(map(str, missing))}\.", text)
    assert "At fault: rank 3." in text


def test_without_errors_the_wait_chain_ends_at_the_rank_with_no_record(explain, folder):
    file_of(folder, 3).unlink()
    undo_errors(folder)
    assert re.search(r"for rank 3\.\n  rank 3 left no record", explain(folder))


@pytest.mark.parametrize(("calls", "ending"), [(2, "for rank 3."), (3, "known to be missing.")])
def test_a_death_is_reported_once_wherever_the_wait_chain_ends(explain, folder, calls, ending):
    undo_errors(folder)
    text = (path := file_of(folder, 3)).read_text("utf-8").replace("SIGTERM", "death")
    path.write_text(text.replace('"calls": 2', f'"calls": {calls}'), "utf-8")
    assert re.search(rf"{ending}\n  {RANK_3} died[^\n]*\n$", explain(folder))


def test_a_record_cut_at_any_byte_is_used_as_far_as_it_goes(explain, folder):
    whole = (path := file_of(folder, 0)).read_bytes()
    for length in range(0, len(whole) - 1, 13):
        path.write_bytes(whole[:length])
        text = explain(folder)
        has_header = length >= whole.index(b"\n")
        assert ("Truncated or damaged" if has_header else f"Left out {path.name}") in text
        assert "At fault: rank 3." in text


def test_records_as_an_editor_saves_them_read_the_same(explain, folder):
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert explain(folder) == explain(VERSION_1)


def test_names_that_the_terminal_cannot_show_are_escaped(folder):
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8").replace("'pp'", "'étage'"), "utf-8")
    command = [sys.executable, "-m", "orthostrat", "explain", folder]
    (result,) = run_together([command], clean_environ() | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, "")
    assert r"'\xe9tage'" in result.stdout


def test_of_two_jobs_the_newest_is_explained_unless_another_is_chosen(explain, folder):
    old = re.match(r"Job (\w+)", explain(folder))[1]
    for path in folder.iterdir():  # So that it is the older on any clock.
        path.write_bytes(
            re.sub(rb'("(?:joined|written|time|began|ended)": )\d', rb"\1", path.read_bytes())
        )
    record("healthy", folder)
    text = explain(folder)
    assert (f"The folder has 2 jobs ({old}, " in text, "no error" in text) == (True, True)
    assert "At fault: rank 3." in explain(folder, "--job", old)
    assert f"there is no job 'other'; the newest are {old}" in explain(
        folder, "--job=other", code=1
    )


def test_folders_with_nothing_to_read_are_named(explain, tmp_path):
    assert f"no flight records in {str(tmp_path)!r}" in explain(tmp_path, code=1)
    assert "No such file or directory" in explain(tmp_path / "absent", code=1)
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / "newer.jsonl").write_text('{"format": "orthostrat-record", "version": 2}')
    with open(tmp_path / "huge.jsonl", "wb") as file:
        file.truncate(1 << 30)
    shutil.copy(file_of(VERSION_1, 0), tmp_path)
    text = explain(tmp_path)
    for reason in ("not a regular file", "a newer orthostrat wrote it", "larger than 4 MiB"):
        assert reason in text


def test_the_timeline_has_every_call_and_names_stay_text(explain, folder, tmp_path):
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes().replace(b"node1", rb"a\u001b[2J\n\ud800b"))
    text = explain(folder, "--trace", trace := tmp_path / "trace.json")
    assert r"on a\x1b[2J\n\ud800b)" in text
    events = json.loads(trace.read_text())["traceEvents"]
    assert "(channel '</b>\"\\ 通道')" in {e["args"]["name"] for e in events if e["ph"] == "M"}
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == sum(p.read_bytes().count(b'"line": "call"') for p in folder.iterdir())
    assert {event["pid"] - 1 for event in slices if event["cat"] == "failed"} == {0, 1, 2}
    assert all(event["ts"] >= 0 <= event["dur"] for event in slices)


@pytest.mark.ranks(2)
def test_a_receive_that_was_posted_ahead_makes_no_deadlock(explain, tmp_path):
    world = orthostrat.get_group()
    world.barrier()
    if world.rank == 0:
        once_blocked(lambda: orthostrat.write_record(tmp_path), 0.6)
        world.recv(np.ones(1), 1)
        world.send(np.ones(1), 1)
        return
    ahead = world.recv(np.ones(1), 0, sync_op=False)
    wait_until(lambda: any(tmp_path.glob("rank0*.jsonl")))
    time.sleep(0.5)
    orthostrat.write_record(tmp_path)
    world.send(np.ones(1), 0)
    ahead.wait()
    told = r"for rank 1\.\n  rank 1 .* was outside any call, .* after posting recv"
    assert re.search(told, text := explain(tmp_path)), text


@pytest.mark.ranks(2)
def test_a_mismatch_that_was_raised_and_handled_is_not_called_unnoticed(explain, tmp_path):
    world = orthostrat.get_group()
    with pytest.raises(orthostrat.MismatchError):
        world.all_reduce(np.ones(1 + world.rank))
    orthostrat.new_group([0, 1]).barrier()
    orthostrat.regroup()
    orthostrat.write_record(tmp_path)
    orthostrat.new_group([0, 1]).barrier()
    assert "Unnoticed" not in explain(tmp_path)


def test_the_wait_chain_finds_a_late_member_of_a_large_irregular_group(explain, tmp_path):
    header = json.loads(file_of(VERSION_1, 0).read_text("utf-8").splitlines()[0])
    ranks = [rank for rank in range(20) if rank != 3]
    link = {"line": "link", "id": "a/1", "link": 1, "group": "g", "size": 19, "ranks": ranks[:16]}
    call = {"line": "call", "call": "barrier()", "link": 1, "number": 1, "began": header["joined"]}
    for rank in ranks:
        made = int(rank != 19)
        own = {**link, "step": 0, "calls": made, "receives": 0}
        lines = [{**header, "rank": rank, "world_size": 20}, own, *[call] * made, {"line": "end"}]
        (tmp_path / f"{rank}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "on g for rank 19." in explain(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message", "is_noticed"),
    [
        ({"mismatch": True, "call": "barrier()", "number": 1}, "in any words", True),
        ({"mismatch": False, "call": "barrier()", "number": 1}, "they disagree", False),
        ({"mismatch": False, "call": "barrier()", "number": 7}, "timed out", True),
        ({}, "barrier(), call 1 on group g: the members disagree", True),
        ({}, "barrier(), call 1 on group g: timed out", False),
    ],
)
def test_a_failure_is_read_from_its_fields_or_else_from_its_message(
    explain, tmp_path, fields, message, is_noticed
):
    header = json.loads(file_of(VERSION_1, 0).read_text("utf-8").splitlines()[0])
    now = header["joined"]
    link = {"line": "link", "id": "a/1", "link": 1, "group": "g", "size": 2, "ranks": [0, 1]}
    link |= {"step": 1, "calls": 1, "receives": 0}
    call = {"line": "call", "link": 1, "number": 1, "began": now, "ended": now}
    failure = {"line": "failure", "time": now, "message": message, "culprits": [], **fields}
    own_lines = [
        [failure, call | {"call": "barrier()", "failed": True}],
        [call | {"call": "all_reduce(1 x int8, sum)"}],
    ]
    for rank, own in enumerate(own_lines):
        lines = [header | {"rank": rank, "world_size": 2}, link, *own, {"line": "end"}]
        (tmp_path / f"{rank}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert ("Unnoticed by the job" not in explain(tmp_path)) == is_noticed


INTERRUPTED = """
import os, signal, threading, time
import orthostrat
rank = orthostrat.get_rank()
first, second = (orthostrat.new_group([0, 1], channel=name) for name in "ab")
first.barrier(), second.barrier()
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
if rank == 0:
    threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
    first.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stuck", "told"),
    [
        ("second.barrier()", r"for rank 1, which waits in .* for rank 0: a deadlock"),
        ("time.sleep(60)", r"for rank 1\.\n  rank 1 .* outside any call"),
    ],
)
def test_after_ctrl_c_the_hang_is_explained(explain, tmp_path, stuck, told):
    (script := tmp_path / "train.py").write_text(INTERRUPTED + stuck)
    run = [sys.executable, "-m", "orthostrat", "run", "-n", 2, "--record", tmp_path / "r", script]
    run_together([run], clean_environ())
    text = explain(tmp_path / "r")
    assert re.search(f"At that moment, rank 0 .*{told}", text), text
    assert "At fault" not in text
