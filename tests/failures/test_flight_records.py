"""What a rank records, when it writes it, and a group's totals."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest
from support.backends import on_backends
from support.jobs import die, fails, sync_ranks
from support.processes import all_ended, wait_until

import orthostrat
from orthostrat import CollectiveTimeoutError, MismatchError, PeerLostError, new_group


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ORTHOSTRAT_RECORD_DIR", str(made := tmp_path / "new" / "records"))
    return made


def read(folder, rank):
    """The header and the other lines, or two empty values."""
    for path in folder.glob(f"rank{rank}-*.jsonl"):
        header, *lines = map(json.loads, path.read_text().splitlines())
        return header, lines
    return {}, []


def written(folder, rank, occasion):
    wait_until(lambda: read(folder, rank)[0].get("occasion") == occasion)
    return read(folder, rank)[1]


def of_kind(lines, kind):
    return [line for line in lines if line["line"] == kind]


@on_backends(2)
def test_the_flight_recorder_keeps_the_last_calls_by_default(backend, tmp_path):
    world = orthostrat.get_group()
    before = time.time_ns()
    for count in range(1, 1101):
        world.all_reduce(backend.tensor(np.ones(count, "int32")), sync_op=False).synchronize()
    assert os.path.dirname(orthostrat.write_record(tmp_path)) == str(tmp_path)
    header, lines = read(tmp_path, world.rank)
    assert (header["occasion"], header["pid"], lines[-1]) == (
        "request",
        os.getpid(),
        {"line": "end"},
    )
    calls = of_kind(lines, "call")
    assert [(call["number"], call["call"]) for call in calls] == [
        (count, f"all_reduce({count} x int32, sum)") for count in range(1100, 1100 - 1024, -1)
    ]
    assert all(before < call["began"] <= call["ended"] < time.time_ns() for call in calls)


@pytest.mark.ranks(2)
def test_an_error_is_on_file_before_it_is_raised(folder):
    world = orthostrat.get_group()
    error = fails(MismatchError, "size", [0, 1], world.all_reduce, np.ones(1 + world.rank))
    (failure,) = of_kind(read(folder, world.rank)[1], "failure")
    assert (failure["message"], failure["culprits"]) == (str(error), [0, 1])
    call = f"all_reduce({1 + world.rank} x float64, sum)"
    assert (failure["mismatch"], failure["call"], failure["number"]) == (True, call, 1)


@pytest.mark.ranks(2)
def test_calls_that_agree_have_one_signature(folder):
    world = orthostrat.get_group()
    for count in (2, 3):
        world.all_reduce(np.ones(count))
        world.recv(np.ones(count)) if world.rank else world.send(np.ones(count))
    counts = [2, 1] if world.rank else [1, 2]
    world.all_to_all(np.ones(3), np.ones(3), counts=counts, out_counts=counts)
    orthostrat.write_record()
    calls = of_kind(read(folder, world.rank)[1], "call")
    assert ["uneven" in call for call in calls] == [True, False, False, False, False]
    own, *others = world.all_gather_object([call["signature"] for call in calls])
    assert others == [own]
    assert len(set(own)) == 5


@pytest.mark.ranks(3, may_die=[2])
def test_survivors_write_the_record_of_a_dead_rank(folder):
    world = orthostrat.get_group()
    world.broadcast(np.ones(7), 0)
    if world.rank == 2:
        die()
    fails(PeerLostError, "died", [2], world.barrier)
    (call,) = of_kind(written(folder, 2, "death"), "call")
    assert call["call"] == "broadcast(7 x float64, root=0)"


@pytest.mark.ranks(2)
def test_a_culprits_record_is_written_by_the_rank_that_blames_it(folder):
    sync_ranks()
    if orthostrat.get_rank() == 0:
        fails(CollectiveTimeoutError, "rank 1", [1], new_group([0, 1], timeout=0.1).barrier)
        assert len(of_kind(written(folder, 1, "blame"), "call")) >= 1
        (folder / "done").touch()
    wait_until((folder / "done").exists)


@pytest.mark.ranks(2, may_die=[1])
def test_signals_write_the_record_of_a_rank_that_waits(folder):
    world = orthostrat.get_group()
    pid = world.broadcast_object(os.getpid(), 1)
    if world.rank == 1:
        world.recv(np.ones(3), 0)
        pytest.fail("the receive ended")

    def shows_the_receive():
        os.kill(pid, signal.SIGUSR2)
        last = of_kind(written(folder, 1, "SIGUSR2"), "call")[0]
        return last["call"].startswith("recv") and "ended" not in last

    wait_until(shows_the_receive)
    os.kill(pid, signal.SIGTERM)
    assert "ended" not in of_kind(written(folder, 1, "SIGTERM"), "call")[0]
    wait_until(lambda: all_ended([pid]))


@pytest.mark.ranks(1)
def test_the_programs_handlers_and_children_are_left_alone(folder):
    caught = threading.Event()
    signal.signal(signal.SIGUSR2, lambda *_: caught.set())
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    orthostrat.get_group().barrier()
    signal.raise_signal(signal.SIGUSR2)
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert (caught.is_set(), os.listdir(folder)) == (True, [])
    orthostrat.shutdown()
    assert read(folder, 0)[0]["occasion"] == "shutdown"


@pytest.mark.ranks(1)
def test_a_folder_that_cannot_be_used_is_named(monkeypatch, tmp_path, capfd):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("ORTHOSTRAT_RECORD_DIR", str(file))
    with pytest.raises(OSError, match="ORTHOSTRAT_RECORD_DIR cannot be made"):
        orthostrat.init()
    monkeypatch.setenv("ORTHOSTRAT_RECORD_DIR", str(gone := tmp_path / "gone"))
    orthostrat.init()
    gone.rmdir()
    orthostrat.shutdown()
    assert f"cannot write the flight record {gone}/rank0" in capfd.readouterr().err
    monkeypatch.delenv("ORTHOSTRAT_RECORD_DIR")
    with pytest.raises(ValueError, match="give a folder"):
        orthostrat.write_record()


@on_backends(3)
def test_totals_show_who_is_waited_for(backend):
    world = orthostrat.get_group()
    assert world.stats()[:3] == (0, 0, 0)
    tensor, out = backend.tensor(np.ones(6, "float32")), backend.tensor(np.ones(2, "float32"))
    world.all_reduce(tensor, sync_op=False).synchronize()
    sync_ranks()
    before = world.stats()
    for _ in range(4):
        time.sleep(0.15 * (world.rank == 1))
        world.reduce_scatter(out, tensor, sync_op=False).synchronize()
    after = new_group(range(3)).stats()
    assert (after.calls, after.bytes) == (5, 5 * 24)
    waits = {rank: time - before.waited_for.get(rank, 0) for rank, time in after.waited_for.items()}
    assert waits.keys() == {0, 1, 2} - {world.rank}
    if world.rank != 1:
        assert max(waits, key=waits.get) == 1
        assert 0.3 < waits[1] < after.seconds


@pytest.mark.ranks(2, may_die=[1])
def test_a_survivor_does_not_turn_a_termination_into_a_death(folder):
    world = orthostrat.get_group()
    world.barrier()
    if world.rank == 1:
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60)
    fails(PeerLostError, "died", [1], world.barrier)
    assert read(folder, 1)[0]["occasion"] == "SIGTERM"
