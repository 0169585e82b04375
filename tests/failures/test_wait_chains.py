"""Errors that follow a wait chain across groups to its root cause."""

import os
import re
import signal

import numpy as np
import pytest
from support.backends import on_backends
from support.jobs import die, fails, sync_ranks, wait_for_ranks
from support.mpis import OPENMPI, on_mpis
from support.on_mpi import assert_passes
from support.processes import DEADLINE, state, wait_until
from support.timing import let_run

import orthostrat
from orthostrat import CollectiveTimeoutError, Group, Layout, PeerLostError, new_group

AT = r"at \S+\.py:\d+(?: \(from [^)]+\))?"
ASLEEP = r"rank 3 \(pp=1, tp=1, pid \d+ on \S+\), which has been outside any call for \d+\.\d s"

splits_the_tensor_axis = pytest.mark.filterwarnings("ignore:the tensor-parallel group")


def grid(timeouts, call=Group.barrier):
    """This rank's groups in pp=2 tp=2, connected. `timeouts` are rank 0's and rank 2's."""
    orthostrat.init(timeout=timeouts.get(int(os.environ.get("RANK", -1)), DEADLINE))
    strategy = orthostrat.OrthogonalStrategy.from_layout(Layout({"pp": 2, "tp": 2}))
    groups = strategy.group("pp"), strategy.group("tp")
    for group in groups:
        call(new_group(group.ranks, timeout=DEADLINE))
    new_group(range(4), timeout=DEADLINE).barrier()
    return groups


def run_the_chain(folder, timeouts, call=Group.barrier):
    """Rank 0 waits on pp for rank 2, which waits on tp for rank 3, which sleeps."""
    (pp, tp), rank = grid(timeouts, call), orthostrat.get_rank()
    if rank == 0:
        waits = f"waits on 'tp' {AT} for {ASLEEP}"
        has_failed = r"timed out on 'tp' because of rank 3 \(pp=1, tp=1"
        through = waits if 2 not in timeouts else f"({waits}|{has_failed})"
        text = f"rank 0 waits on 'pp' for rank 2.*, which {through}"
        fails(CollectiveTimeoutError, text, [3], call, pp)
    elif rank == 2 and 2 in timeouts:
        fails(CollectiveTimeoutError, f"rank 2 waits on 'tp' for {ASLEEP}", [3], call, tp)
    elif rank == 3:
        wait_for_ranks(folder, {0, *timeouts})
    if rank >= 2 and 2 not in timeouts:
        call(tp)
    (folder / f"done{rank}").touch()
    wait_for_ranks(folder, range(4))


@on_backends(4)
@pytest.mark.parametrize(
    "timeouts",
    [pytest.param({0: 2, 2: 2}, marks=pytest.mark.slow), {0: 1}, {0: 1.5, 2: 0.3}],
    ids=str,
)
def test_a_timeout_names_the_sleeping_rank_as_the_root_cause(backend, tmp_path, timeouts):
    def call(group):
        group.all_reduce(backend.tensor(np.ones(2)), sync_op=False).synchronize()

    run_the_chain(tmp_path, timeouts, call)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "hosts",
    [
        "aabb",
        pytest.param("abab", marks=splits_the_tensor_axis),
        pytest.param("abcd", marks=pytest.mark.slow),
    ],
)
def test_the_wait_chain_crosses_hosts(simulate_hosts, tmp_path, hosts):
    simulate_hosts(hosts)
    run_the_chain(tmp_path, {0: 1})


def a_wait_chain_on_mpi(tmp_path):
    strategy = orthostrat.OrthogonalStrategy.from_layout(Layout({"pp": 2, "tp": 2}))
    rank, tp = orthostrat.get_rank(), strategy.group("tp")
    tp.barrier()
    sync_ranks()
    if rank == 0:
        text = f"for rank 2, which waits on 'tp' {AT} for {ASLEEP}"
        fails(CollectiveTimeoutError, text, [3], new_group([0, 2], timeout=1).barrier)
        (tmp_path / "done0").touch()
    elif rank == 3:
        wait_for_ranks(tmp_path, [0])
    tp.all_reduce(np.ones(2))
    sync_ranks()


@on_mpis(slow=[OPENMPI])
def test_the_wait_chain_is_followed_on_mpi(mpi, tmp_path):
    assert_passes(mpi, 4, [a_wait_chain_on_mpi], tmp_path)


@pytest.mark.ranks(4, may_die=[3])
@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_a_death_is_passed_along_the_chain_without_a_timeout(simulate_hosts, hosts):
    rank, (pp, tp) = simulate_hosts(hosts), grid({})
    if rank == 3:
        die()
    elif rank == 2:
        fails(PeerLostError, r"rank 3 died .* rank 3 \(pp=1, tp=1", [3], tp.barrier)
    elif rank == 0:
        # On one host it reads rank 3's state itself, and may learn of the death after rank 2.
        wait_until(lambda: hosts != "aaaa" or 3 not in orthostrat.live_ranks())
        text = r"rank 2.*, which failed on 'tp' because of rank 3 \(pp=1, tp=1.*\), which died"
        fails(PeerLostError, text, [3], pp.barrier)


@pytest.mark.ranks(2)
def test_a_rank_that_is_stopped_inside_a_call_is_told_from_one_outside():
    world = orthostrat.get_group()
    pid = world.broadcast_object(os.getpid(), 1)
    if world.rank == 1:
        world.recv(np.ones(1), 0)
        return
    let_run(pid, 0.3)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: state(pid) == "T")
    text = r"which seems to be stopped or starved, \d+\.\d s into recv\(1 x float64, peer=0\)"
    try:
        fails(CollectiveTimeoutError, text, [1], new_group([0, 1], channel="a", timeout=1).barrier)
    finally:
        os.kill(pid, signal.SIGCONT)
    world.send(np.ones(1), 1)


@pytest.mark.ranks(2)
def test_a_channels_name_is_escaped_in_messages(tmp_path):
    if orthostrat.get_rank() == 1:
        return wait_for_ranks(tmp_path, [0])
    group = new_group([0, 1], channel="%n%s{0}\n\x1b[2J" + "通道" * 20, timeout=0.1)
    error = fails(CollectiveTimeoutError, re.escape("'%n%s{0}??[2J通道"), [1], group.barrier)
    assert str(error).isprintable()
    (tmp_path / "done0").touch()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_deadlock_between_hosts_is_described_once(simulate_hosts):
    rank = simulate_hosts("ab")
    groups = [orthostrat.new_group([0, 1], channel=name) for name in "xy"]
    for group in groups:
        group.barrier()
    if rank == 1:
        with pytest.raises(PeerLostError):
            groups[1].barrier()
        return
    with pytest.raises(CollectiveTimeoutError, match="in a deadlock between hosts") as caught:
        groups[0]._with_timeout(2).barrier()
    assert str(caught.value).count("waits on") <= 3
