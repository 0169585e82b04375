"""A process group's timeout, name, splitting and monitored barrier."""

import os
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
from support.jobs import fails
from support.torch_jobs import device_fixture, dist, torch, wait_for_rank_0  # noqa: F401

import orthostrat
from orthostrat import CollectiveTimeoutError

BRIEF = timedelta(seconds=0.1)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def summed(group):
    group.allreduce([tensor := torch.tensor(10 ** dist.get_rank())]).wait()
    return tensor.item()


@pytest.mark.ranks(2)
def test_a_given_timeout_beats_the_variable_which_beats_torchs_default(monkeypatch, tmp_path):
    monkeypatch.setenv("ORTHOSTRAT_TIMEOUT", "77")
    dist.init_process_group("orthostrat")
    dist.barrier()
    assert dist.group.WORLD._group.timeout == 77
    assert dist.new_group(timeout=timedelta(minutes=30))._group.timeout == 1800
    monkeypatch.setenv("ORTHOSTRAT_TIMEOUT", "0.1")
    brief = dist.new_group()
    if dist.get_rank() == 0:
        fails(CollectiveTimeoutError, "'pg 2'", [1], dist.barrier, brief)
    wait_for_rank_0(tmp_path)
    monkeypatch.delenv("ORTHOSTRAT_TIMEOUT")
    assert dist.new_group()._group.timeout == 1800
    dist.barrier()
    with pytest.raises(orthostrat.MismatchError, match="'default_pg'"):
        dist.all_reduce(torch.ones(1 + dist.get_rank()))


@pytest.mark.ranks(2)
def test_set_timeout_reaches_every_tag_and_a_calls_own_timeout_wins(device, tmp_path):
    rank, one = dist.get_rank(), torch.ones(1)
    # Members need not agree on a description.
    group, tagged, patient = (dist.new_group(group_desc=f"{each}{rank}") for each in "abc")
    (dist.send if rank else dist.recv)(one, 1 - rank, tagged, tag=3)
    dist.distributed_c10d._set_pg_timeout(BRIEF, group)
    tagged.set_timeout(BRIEF)
    patient.set_timeout(BRIEF)
    if rank == 0:
        fails(CollectiveTimeoutError, "'a0'", [1], dist.barrier, group)
        fails(CollectiveTimeoutError, "'b0'", [1], dist.recv, one, 1, tagged, tag=3)
    wait_for_rank_0(tmp_path)
    time.sleep(0.3 * rank)
    # Other threads share the group, so its timeout must not change at any point in the call.
    seen = set()
    sys.setprofile(lambda *_: seen.add(patient._group.timeout))
    try:
        dist.monitored_barrier(patient, timedelta(seconds=60))
    finally:
        sys.setprofile(None)
    assert seen == {patient._group.timeout} == {0.1}


@pytest.mark.ranks(3)
def test_monitored_barrier_names_the_missing_ranks(device, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.monitored_barrier()
    dist.monitored_barrier(dist.new_group(backend="gloo"), wait_all_ranks=True)
    whole, pair = dist.new_group(), dist.new_group([0, 2])
    if dist.get_rank() == 0:
        text = "Ranks 1, 2 failed to pass monitoredBarrier in 100 ms"
        fails(CollectiveTimeoutError, text, [1, 2], dist.monitored_barrier, whole, BRIEF)
        fails(CollectiveTimeoutError, "Rank 2 failed", [2], pair.monitored_barrier, BRIEF)
    wait_for_rank_0(tmp_path)


@pytest.mark.ranks(3)
def test_split_group(device):
    rank, world = dist.get_rank(), dist.group.WORLD
    outer = world.split_group([2, 0], group_desc="outer")
    assert (outer is None) == (rank == 1)
    if outer:
        assert (outer.rank(), outer.size(), outer.group_desc) == (1 - rank // 2, 2, "outer")
        assert summed(outer) == 101
        inner = outer.split_group([0], timeout=BRIEF)
        assert (inner and (summed(inner), inner._group.timeout)) == ((100, 0.1) if rank else None)
        outer.get_group_store().set(f"from {rank}", "here")
        assert outer.get_group_store().get(f"from {2 - rank}") == b"here"
    half = world.split_group([0, 1] if rank < 2 else [2])
    assert summed(half) == (11 if rank < 2 else 100)
    dist.barrier()  # Rank 0 takes the store with it.


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "split_group"), reason="this torch splits only its own NCCL"
)
@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["orthostrat", "cpu:orthostrat,cuda:gloo"])
def test_torchs_own_split_group_of_a_group_with_a_device_id(backend, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rank, gpu, cpu = int(os.environ["RANK"]), torch.device("cuda:0"), torch.device("cpu")
    with mock.patch.multiple(
        "torch.accelerator", current_accelerator=lambda **_: gpu, device_count=lambda: 1
    ):
        dist.init_process_group(backend, timeout=timedelta(seconds=77), device_id=gpu)
    assert dist.group.WORLD.bound_device_id == gpu
    with mock.patch.multiple(
        "torch.accelerator", current_accelerator=lambda **_: cpu, is_available=lambda: True
    ):
        half = dist.split_group(split_ranks=[[0], [1, 2]])
    assert dist.get_process_group_ranks(half) == ([1, 2] if rank else [0])
    assert summed(half) == (110 if rank else 1)
    assert getattr(ours := half._get_backend(cpu), "_ours", ours)._group.timeout == 77
    assert summed(dist.new_group()) == 111
    if "gloo" not in backend:  # torch would ask Gloo for a method of NCCL's on rank 1.
        pair = dist.new_group([0, 2])
        assert rank == 1 or summed(pair) == 101
