"""A failure that no call has raised: verify(), saves, and the exit status."""

import sys
import textwrap

import numpy as np
import pytest
from support.processes import clean_environ, run_together, wait_until

import orthostrat
from orthostrat import CheckpointError, Layout, MismatchError, new_group, verify

PRELUDE = """
import multiprocessing, sys, time
import numpy as np, orthostrat
from orthostrat import get_group, get_rank, new_group

def sync_ranks():
    new_group([0, 1], channel="sync").barrier()

def fail_unraised(group):
    task = group.all_reduce(np.ones(4 + get_rank()), sync_op=False)
    sync_ranks()
    time.sleep(0.1)
    return task

def ignore(call, *args):
    try:
        call(*args)
    except orthostrat.Error:
        pass
"""

PROGRAMS = {
    "dropped": ("fail_unraised(get_group())", [1, 1]),
    "kept but never waited for": ("task = fail_unraised(get_group())", [1, 1]),
    "before another job": (
        "fail_unraised(get_group()); orthostrat.shutdown(); sync_ranks()",
        [1, 1],
    ),
    "an own status stays": ("fail_unraised(get_group()); sys.exit(3)", [3, 3]),
    "another group's error is raised": (
        "fail_unraised(get_group()); ignore(fail_unraised(new_group([0, 1], channel='b')).wait)",
        [1, 1],
    ),
    "a send that nobody receives": (
        "sync_ranks(); get_rank() or get_group().send(np.ones(1), sync_op=False)",
        [1, 0],
    ),
    "raised by its task": ("ignore(fail_unraised(get_group()).wait)", [0, 0]),
    "raised by its group": ("g = get_group(); fail_unraised(g); ignore(g.barrier)", [0, 0]),
    "raised by verify": ("fail_unraised(get_group()); ignore(orthostrat.verify)", [0, 0]),
    "regrouped": ("fail_unraised(get_group()); orthostrat.regroup()", [0, 0]),
    "a receive is left": (
        "sync_ranks(); get_rank() or get_group().recv(np.ones(1), sync_op=False)",
        [0, 0],
    ),
    "two are left": ("sync_ranks(); task = get_group().recv(np.ones(1), sync_op=False)", [0, 0]),
    "a dropped task succeeds": ("get_group().all_reduce(np.ones(1), sync_op=False)", [0, 0]),
}


def test_an_unraised_failure_makes_the_exit_status_1(tmp_path):
    commands = [
        ["env", f"RANK={rank}", f"ORTHOSTRAT_JOB_ID={tmp_path}{name}", sys.executable, "-c", code]
        for name, (program, _) in PROGRAMS.items()
        for code in [PRELUDE + program]
        for rank in range(2)
    ]
    results = run_together(commands, clean_environ() | {"WORLD_SIZE": "2"})
    pairs = dict(zip(PROGRAMS, zip(results[::2], results[1::2], strict=True), strict=True))
    found = {name: [each.returncode for each in pair] for name, pair in pairs.items()}
    assert found == {name: statuses for name, (_, statuses) in PROGRAMS.items()}
    for name in ("dropped", "kept but never waited for"):
        assert pairs[name][0].stderr.count("the members disagree on the size") == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_unraised_failure_makes_the_exit_status_1_under_multiprocessing(method, tmp_path):
    program = f"""
    def run(rank):
        orthostrat.init(rank=rank, world_size=2)
        task = fail_unraised(get_group())
        rank and ignore(task.wait)

    if __name__ == "__main__":
        context = multiprocessing.get_context({method!r})
        children = [context.Process(target=run, args=[rank]) for rank in range(2)]
        [child.start() for child in children]
        print([child.join() or child.exitcode for child in children])
    """
    (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(program))
    (result,) = run_together([[sys.executable, script]], clean_environ())
    assert result.stdout == "[1, 0]\n", result.stderr


@pytest.mark.ranks(2)
def test_torch_does_not_swallow_the_error_of_a_work_that_nobody_waits_for():
    torch = pytest.importorskip("torch")
    from orthostrat.torch import process_group

    for strided in (False, True):
        group = process_group(new_group([0, 1], channel=str(strided)))
        tensor = torch.ones(8 + 2 * orthostrat.get_rank())[:: 1 + strided]
        wait_until(torch.distributed.all_reduce(tensor, group=group, async_op=True).is_completed)
        assert orthostrat._core._must_exit_with_failure()
        orthostrat.regroup()
        assert not orthostrat._core._must_exit_with_failure()


@pytest.mark.ranks(3)
def test_verify_waits_and_raises_on_every_rank_until_the_error_is_dealt_with(tmp_path):
    rank, world = orthostrat.get_rank(), orthostrat.get_group()
    world.all_reduce(total := np.ones(1 << 20), sync_op=False)
    verify()
    assert (total == 3).all()
    pair = new_group([0, 1])
    if rank < 2:
        pair.all_reduce(np.ones(4 + rank), sync_op=False)
    for _ in range(2):
        with pytest.raises(
            MismatchError, match=r"rank 1 passed 5 elements.* regroup\(\)"
        ) as caught:
            verify()
        assert caught.value.culprits == [0, 1]
        with pytest.raises(CheckpointError, match="failed in the background"):
            orthostrat.save_sharded(tmp_path, {"w": (total, ("dp",))}, Layout({"dp": 3}))
    if rank < 2:
        with pytest.raises(MismatchError):
            pair.barrier()
    verify()
    orthostrat.save_sharded(tmp_path, {"w": (total, ("dp",))}, Layout({"dp": 3}))


@pytest.mark.ranks(2)
def test_a_receive_that_is_left_fails_verify_but_no_save(tmp_path):
    pair = new_group([0, 1], channel="closed early")
    pair.recv(np.ones(1)) if pair.rank else pair.send(np.ones(1))
    task = pair.recv(np.ones(1), sync_op=False) if pair.rank else pair.close()
    with pytest.raises(orthostrat.PeerLostError, match="rank 0 closed"):
        verify()
    orthostrat.save_sharded(tmp_path, {"w": (np.ones(1), ("dp",))}, Layout({"dp": 2}))
    del task


@pytest.mark.ranks(3, may_die=[2])
def test_after_regrouping_the_survivors_verify():
    orthostrat.get_group().barrier()
    if orthostrat.get_rank() == 2:
        orthostrat.shutdown()
        return
    with pytest.raises(orthostrat.PeerLostError):
        verify()
    assert orthostrat.regroup([2]) == [0, 1]
    verify()
