"""Ranks on several simulated hosts, with a store and no MPI."""

import contextlib
import os
import sys
import time
import warnings

import numpy as np
import pytest
import standin
from support.devices import full, live, on_standin, only_value, sum_of_ones
from support.jobs import die, fails, sync_ranks
from support.processes import DEADLINE, clean_environ, started, wait_until

import orthostrat
from orthostrat import (
    BackendError,
    CollectiveTimeoutError,
    DPGroup,
    MismatchError,
    MPGroup,
    OrthogonalStrategy,
    PeerLostError,
    get_group,
    new_group,
)


def exchange_objects():
    world = get_group()
    large = np.random.default_rng(0).bytes((9 << 20) + 1)
    world.barrier(sync_op=False).wait()
    assert world.all_gather_object("x" * world.rank) == ["x" * n for n in range(world.nranks)]
    assert world.broadcast_object(large if world.rank == 1 else None, 1) == large


@pytest.mark.ranks(4)
def test_without_torch_objects_cross_hosts_but_cpu_tensors_stay_node_local(
    simulate_hosts, tmp_path
):
    sys.modules["torch"] = None
    rank = simulate_hosts("abab")
    for _ in range(2):
        exchange_objects()
        assert orthostrat.get_hosts() == list("abab")
        near, world = new_group([rank % 2, rank % 2 + 2]), get_group()
        near.all_reduce(tensor := np.array([rank]))
        assert (near.backend_for(tensor), tensor[0]) == ("shm", sum(near.ranks))
        (world.recv if rank < 2 else world.send)(tensor, rank ^ 2)
        for refused in (world.all_reduce, world.backend_for):
            with pytest.raises(BackendError, match=r"CPU tensors need MPI or .* install torch"):
                refused(tensor)
        world.barrier()
        orthostrat.shutdown()
    wait_until(lambda: not os.listdir(tmp_path / "store"))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("torch file", marks=pytest.mark.slow),
        "torch TCP",
        pytest.param("paddle", marks=pytest.mark.slow),
    ],
)
def test_a_frameworks_store_carries_barriers_and_objects(simulate_hosts, tmp_path, kind):
    rank = simulate_hosts("aab")
    if kind == "paddle":
        core = pytest.importorskip("paddle").base.core
    else:
        distributed = pytest.importorskip("torch.distributed")
    port = int(os.environ["MASTER_PORT"])
    store = {
        "torch file": lambda: distributed.FileStore(str(tmp_path / "file")),
        "torch TCP": lambda: distributed.TCPStore("127.0.0.1", port, 3, rank == 0),
        "paddle": lambda: core.TCPStore("127.0.0.1", port, rank == 0, 3, DEADLINE),
    }[kind]()
    for name in ("RANK", "WORLD_SIZE", "MASTER_PORT", "ORTHOSTRAT_JOB_ID"):
        os.environ.pop(name)
    orthostrat.init(rank=rank, world_size=3, store=store)
    exchange_objects()
    if rank < 2:
        assert new_group([0, 1]).backend_for(b"") == "shm"
    orthostrat.shutdown()


@pytest.mark.ranks(4)
def test_failures_name_their_culprit_and_new_handles_work(simulate_hosts):
    rank = simulate_hosts("aabb")
    for absent, connected in [(0, False), (3, False), (0, True), (2, True)]:
        channel = f"{absent} {connected}"
        group = new_group(range(4), channel=channel, timeout=0.3)
        if connected:
            new_group(range(4), channel=channel).barrier()
        sync_ranks()
        if rank != absent:
            fails(CollectiveTimeoutError, f"s for rank {absent}", [absent], group.barrier)
        sync_ranks()
        fails(CollectiveTimeoutError, f"s for rank {absent}", [absent], group.barrier)
        assert new_group(range(4), channel=channel).all_gather_object(rank) == [0, 1, 2, 3]
    for odd in (0, 3, 0, 1):
        group = new_group(range(4))
        call = (lambda g: g.all_gather_object(1)) if rank == odd else lambda g: g.barrier()
        fails(MismatchError, "disagree on the operation", [odd], call, group)


@pytest.mark.ranks(3)
def test_a_rank_that_never_joins_is_named(simulate_hosts, tmp_path):
    if simulate_hosts("abc") == 1:
        wait_until(lambda: len(list(tmp_path.glob("done*"))) == 2)
        return
    new_group([0, 2]).barrier()  # Or one that starts late would be blamed too.
    group = new_group(range(3), timeout=0.2)
    fails(CollectiveTimeoutError, "rank 1 does not answer", [1], group.barrier)
    pair = new_group([group.rank, 1], timeout=0.2)
    fails(CollectiveTimeoutError, "rank 1 has not joined", [1], pair.backend_for, b"")
    (tmp_path / f"done{group.rank}").touch()


@pytest.mark.ranks(4, may_die=[3])
@pytest.mark.parametrize("how", ["dies", "shuts down"])
def test_a_lost_member_is_reported_to_other_hosts(simulate_hosts, how):
    rank = simulate_hosts("aabb")
    get_group().barrier()
    if rank == 3:
        die() if how == "dies" else orthostrat.shutdown()
        return
    fails(PeerLostError, "rank 3 died|rank 3 closed", [3], get_group().barrier)
    assert new_group(range(3)).all_gather_object(rank) == [0, 1, 2]


@pytest.mark.ranks(2)
def test_a_group_that_one_closed_and_the_other_failed_connects_again(simulate_hosts):
    rank = simulate_hosts("ab")
    for closer in (0, 1, 1, 0):
        group = new_group([0, 1])
        assert group.all_gather_object(rank) == [0, 1]
        if rank == closer:
            group.close()
        else:
            fails(PeerLostError, f"rank {closer} closed", [closer], group.barrier)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hosts", ["abb", "abc"])
def test_a_rank_that_leaves_before_its_first_call_is_reported(simulate_hosts, tmp_path, hosts):
    rank = simulate_hosts(hosts)
    orthostrat.init()
    if hosts == "abb" and rank > 0:
        new_group([1, 2]).barrier()  # Only the node-local rank sees it leave.
    if rank == 2:
        if hosts == "abc":
            # It sends the first member a disconnect, once it has that member's hello.
            (inbox,) = tmp_path.glob("store/*/2/*")
            since = inbox.stat().st_mtime_ns
            (tmp_path / "go").touch()
            wait_until(lambda: inbox.stat().st_mtime_ns > since and not os.listdir(inbox))
        orthostrat.shutdown()
        (tmp_path / "go").touch()
        return
    wait_until((tmp_path / "go").exists)
    fails(PeerLostError, "rank 2 exited", [2], get_group().barrier)


@on_standin(3)
def test_nccl_connects_checks_times_out_and_regroups(backend, simulate_hosts):
    rank = simulate_hosts("abb")
    orthostrat.init(check=True)
    world = get_group()
    assert sum_of_ones(backend, world) == 3
    with orthostrat.batch():
        world.send(full(backend, rank), (rank + 1) % 3)
        world.recv(received := full(backend, -1), (rank - 1) % 3)
    assert only_value(received) == (rank - 1) % 3
    parts = [full(backend, -1, member) for member in range(3)]
    world.all_gather(parts, full(backend, rank, rank))
    assert only_value(parts[2]) == 2
    standin.synchronize(backend.device)
    sync_ranks()
    fails(MismatchError, "size", [1], world.all_reduce, full(backend, 1, 4 + (rank == 1)))
    orthostrat.shutdown()

    assert sum_of_ones(backend, get_group()) == 3
    sync_ranks()
    if rank != 1:
        hasty = new_group(range(3), timeout=0.3)
        fails(CollectiveTimeoutError, "for rank 1", [1], sum_of_ones, backend, hasty)
        wait_until(lambda: not live())
        assert sum_of_ones(backend, new_group([0, 2])) == 2
    sync_ranks()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("hosts", "degree", "warned"), [("abab", 2, [0, 2]), ("aabb", 2, []), ("aabb", 4, [])]
)
def test_a_tensor_axis_that_needlessly_crosses_hosts_warns_once(
    simulate_hosts, hosts, degree, warned
):
    rank = simulate_hosts(hosts)
    orthostrat.get_hosts()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            strategy = OrthogonalStrategy([("dp", -1, DPGroup), ("mp", degree, MPGroup)])
            for axis in ("dp", "mp", "mp"):
                strategy.group(axis).barrier()
    assert [(w.filename, "place(" in str(w.message)) for w in caught] == [(__file__, True)] * (
        rank in warned
    )


@pytest.mark.ranks(2)
def test_hosts_with_no_store_are_told_to_set_one(simulate_hosts, monkeypatch):
    simulate_hosts("ab")
    monkeypatch.delenv("ORTHOSTRAT_STORE")
    with pytest.raises(BackendError, match=r"different hosts.* set ORTHOSTRAT_STORE"):
        get_group().barrier()


# As on another host, whose sockets are out of reach.
OWN_SOCKETS = "import orthostrat._job.discovery as d\n"
OWN_SOCKETS += "d.socket_prefix = lambda _: f'test/{{os.getppid()}}/{}'"


@pytest.fixture
def by_hand(tmp_path):
    """Starts a rank on a host of its own, and returns the function that waits for it."""
    with contextlib.ExitStack() as stack:

        def by_hand(code, rank, size=2, host=None):
            place = {"RANK": str(rank), "WORLD_SIZE": str(size)}
            place |= {"ORTHOSTRAT_STORE": str(tmp_path / "store"), "ORTHOSTRAT_TIMEOUT": "30"}
            place["ORTHOSTRAT_HOST_ID"] = str(rank)
            preface = f"import os, orthostrat\n{OWN_SOCKETS.format(host or rank)}\n"
            command = [sys.executable, "-c", preface + code]
            return stack.enter_context(started(command, clean_environ() | place))

        yield by_hand


GATHER = "print(orthostrat.get_group().all_gather_object({!r}))".format
ASK_AND_DIE = """
import glob, time
orthostrat.get_group().barrier(sync_op=False)
while WAIT and not glob.glob(os.environ["ORTHOSTRAT_STORE"] + "/*/0/*/*[0-9]"):
    time.sleep(0.01)
os._exit(0)
"""


@pytest.mark.parametrize("first", [0, 1])
def test_the_leftovers_of_a_killed_job_are_ignored_and_removed(by_hand, tmp_path, first):
    store = tmp_path / "store"
    for rank in (0, 1):
        assert by_hand(f"WAIT = {rank}{ASK_AND_DIE}", rank)().returncode == 0
    stale = set(store.glob("*/*/*"))
    ancient, recent, foreign = (store / f"orthostrat-{end}" for end in ("0" * 24, "1" * 24, "x"))
    for folder in (ancient, recent, foreign):
        folder.mkdir()
    for folder in (ancient, foreign):
        os.utime(folder, (0, time.time() - 2 * 24 * 3600))
    assert len(stale) == 2

    early = by_hand(GATHER("early"), first)
    # It has written to the dead rank's inbox before the living one starts.
    (dead,) = store.glob(f"*/{1 - first}/*")
    messages = len(os.listdir(dead))
    wait_until(lambda: len(os.listdir(dead)) > messages)
    late = by_hand(GATHER("late"), 1 - first)
    expected = f"{['early', 'late'][:: 1 - 2 * first]}\n"
    assert [(r.stdout, r.stderr) for r in (early(), late())] == [(expected, "")] * 2
    assert set(store.iterdir()) == {recent, foreign}


LINGER = """
import time
orthostrat.get_group().barrier()
while not os.path.exists(os.environ["ORTHOSTRAT_STORE"] + ".go"):
    time.sleep(0.01)
orthostrat.new_group([1, 2]).barrier()
"""


def test_a_job_ends_undisturbed_by_a_rank_that_has_begun_the_next(by_hand, tmp_path):
    slow = [by_hand(LINGER, rank, size=3) for rank in (1, 2)]
    assert by_hand("orthostrat.get_group().barrier()", 0, size=3)().returncode == 0
    (inbox,) = tmp_path.glob("store/*/1/*")
    wait_until(lambda: not os.listdir(inbox))
    quiet_since = inbox.stat().st_mtime_ns
    hasty = by_hand(GATHER(0), 0, size=3)
    wait_until(lambda: inbox.stat().st_mtime_ns > quiet_since and not os.listdir(inbox))
    (tmp_path / "store.go").touch()
    assert [finish().stderr for finish in slow] == ["", ""]
    others = [by_hand(GATHER(rank), rank, size=3) for rank in (1, 2)]
    assert [finish().stdout for finish in (hasty, *others)] == ["[0, 1, 2]\n"] * 3


def test_one_rank_jobs_share_a_store_and_report_a_bad_one(tmp_path):
    code = "import orthostrat; orthostrat.init()"
    nested = (
        f"{code}; import subprocess, sys; subprocess.check_call([sys.executable, '-c', {code!r}])"
    )
    with started(
        [sys.executable, "-c", nested], clean_environ() | {"ORTHOSTRAT_STORE": str(tmp_path)}
    ) as finish:
        result = finish()
    assert (result.returncode, result.stderr, os.listdir(tmp_path)) == (0, "", [])
    with started(
        [sys.executable, "-c", code], clean_environ() | {"ORTHOSTRAT_STORE": "/proc/x"}
    ) as finish:
        assert "must be a directory that all ranks can write to" in finish().stderr


def test_two_hosts_that_claim_one_rank_are_an_error(by_hand, tmp_path):
    earlier = by_hand(GATHER(0), 0)
    wait_until(lambda: list(tmp_path.glob("store/*/0/*")))
    by_hand(GATHER(0), 0, host="other")
    assert "two processes claim" in earlier().stderr


def test_ranks_that_disagree_on_the_size_are_named(by_hand):
    one, zero = by_hand(GATHER(0), 1, size=3), by_hand(GATHER(0), 0)
    assert "rank 1 was told that the job has 3 ranks, and rank 0 that it has 2" in zero().stderr
    assert "rank 0 was told that the job has 2 ranks, and rank 1 that it has 3" in one().stderr


def test_a_store_that_is_a_file_is_refused_and_kept(by_hand, tmp_path):
    (tmp_path / "store").write_text("kept")
    assert "must be a directory that all ranks can write to" in by_hand(GATHER(0), 0)().stderr
    assert (tmp_path / "store").read_text() == "kept"
