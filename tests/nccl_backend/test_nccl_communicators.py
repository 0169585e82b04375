"""When NCCL communicators are made, how they are configured, and what is left when they end."""

import os

import numpy as np
import pytest
import standin
from support.devices import OLDEST_AND_NEWEST, full, live, on_standin, only_value, sum_of_ones
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import BackendError, OrthogonalStrategy, StrategyError, StrategyGroupBase, new_group


def made():
    return standin.counters()["communicators_made"]


@on_standin(2, versions=OLDEST_AND_NEWEST)
def test_equal_groups_share_one_communicator_and_lone_or_unused_ones_have_none(backend):
    degrees = {"dp": 1, "cp": 1, "tp": 2}
    strategy = OrthogonalStrategy([(axis, n, StrategyGroupBase) for axis, n in degrees.items()])
    new_group([0, 1], channel="unused")
    assert sum_of_ones(backend, strategy.group("cp")) == 1
    assert made() == 0
    for _ in range(50):
        for axes in [("tp",), ("tp", "cp"), ("tp", "dp")]:
            assert sum_of_ones(backend, strategy.group(*axes)) == 2
    assert made() == 1
    assert sum_of_ones(backend, strategy.group("tp", channel="overlap")) == 2
    assert made() == 2


@on_standin(3)
def test_only_members_connect_and_a_send_connects_only_its_pair(backend):
    rank, world = orthostrat.get_rank(), orthostrat.get_group()
    if rank != 1:
        assert sum_of_ones(backend, new_group([0, 2])) == 2
        assert made() == 1
        tensor = full(backend, rank + 5)
        world.send(tensor, 2) if rank == 0 else world.recv(tensor, 0)
        assert only_value(tensor) == 5
    sync_ranks()
    assert made() == (0 if rank == 1 else 2)


@on_standin(2)
def test_connect_makes_the_communicator_at_once_and_binds_the_device(backend):
    rank = orthostrat.get_rank()
    for count, device in enumerate([rank + 2, f"cuda:{rank + 2}", "cuda"], 1):
        group = new_group([0, 1], channel=str(count))
        with standin.context(rank + 2):
            group.connect(device)
            group.connect(device)
        assert made() == count
        backend.device = rank
        with pytest.raises(ValueError, match=f"device {rank}, but .* on device {rank + 2}; move"):
            group.all_reduce(full(backend, 1))
        backend.device = rank + 2
        assert sum_of_ones(backend, group) == 2
        assert made() == count
    with pytest.raises(ValueError, match="no CUDA device 8; this process sees 8"):
        new_group([0, 1]).connect(8)


@on_standin(2)
def test_tensors_of_one_call_or_batch_must_share_a_device(backend):
    world, rank = orthostrat.get_group(), orthostrat.get_rank()
    here, there = full(backend, 1), standin.empty(4, "int32", rank + 2)
    with pytest.raises(ValueError, match=f"CUDA device {rank + 2}"):
        world.all_reduce(here, out=there)

    def exchange():
        with orthostrat.batch():
            world.send(here)
            world.recv(there)

    with pytest.raises(ValueError, match=f"on CUDA devices {rank} and {rank + 2}"):
        exchange()
    assert sum_of_ones(backend, world) == 2


@on_standin(2, versions=OLDEST_AND_NEWEST)
def test_close_leaves_nothing_behind_and_other_handles_reconnect(backend):
    rank, other = orthostrat.get_rank(), new_group([0, 1])
    for cycle in range(1, 4):
        group = new_group([0, 1])
        assert sum_of_ones(backend, other) == 2
        parts, received = [full(backend, -1) for _ in range(2)][::-1], full(backend, -1)
        group.all_gather(parts, full(backend, rank), sync_op=False)
        with orthostrat.batch():
            group.send(full(backend, rank))
            group.recv(received)
        assert live()["communicators"] == 2
        group.close()
        assert [only_value(part) for part in [*parts, received]] == [0, 1, 1 - rank]
        assert (live(), made()) == ({}, 2 * cycle)
    counters = standin.counters()
    assert (counters["contexts"], counters["ncclCommAbort"]) == (1, 0)


@on_standin(2)
def test_two_ranks_on_one_gpu_are_told_the_remedy(backend):
    backend.device = 0
    with pytest.raises(orthostrat.Error, match=r"Duplicate GPU.*--share-gpu"):
        orthostrat.get_group().all_reduce(full(backend, 1))
    wait_until(lambda: not live())


@on_standin(2)
def test_ranks_that_pose_as_hosts_can_share_a_gpu(backend, monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", os.environ["RANK"])
    backend.device = 0
    assert sum_of_ones(backend, orthostrat.get_group()) == 2


@on_standin(3, versions=OLDEST_AND_NEWEST)
@pytest.mark.parametrize("way", ["variable", "config"])
def test_non_blocking_communicators(backend, monkeypatch, way):
    if way == "variable":
        monkeypatch.setenv("NCCL_COMM_BLOCKING", "0")
    group = new_group(range(3), nccl_config={"blocking": 0} if way == "config" else None)
    rank, stream = group.rank, standin.Stream(backend.device)
    for step in range(4):
        with stream:
            total, received = full(backend, step), full(backend, -1)
            parts = [full(backend, -1) for _ in range(3)][::-1]
            group.all_reduce(total)
            task = group.all_gather(parts, total, sync_op=False)
            with orthostrat.batch():
                group.send(full(backend, rank), (rank + 1) % 3)
                group.recv(received, (rank - 1) % 3)
            task.wait()
            assert [only_value(part) for part in parts] == [3 * step] * 3
            assert only_value(received) == (rank - 1) % 3
    assert standin.counters()["ncclCommCount"] > 0
    group.close()
    assert live() == {}


@on_standin(2)
def test_every_field_of_nccl_config_reaches_nccl(backend):
    config = {"blocking": 1, "cgaClusterSize": 2, "minCTAs": 3, "maxCTAs": 4, "netName": "Socket"}
    config |= {"splitShare": 0, "trafficClass": 5, "commName": "tp", "collnetEnable": 6}
    config |= {"CTAPolicy": 7, "shrinkShare": 8, "nvlsCTAs": 9, "nChannelsPerNetPeer": 10}
    config |= {"nvlinkCentricSched": 11}
    if orthostrat._core._nccl_version() >= 23000:
        config |= {"graphUsageMode": 12, "numRmaCtx": 13, "maxP2pPeers": 14}
        config |= {"graphStreamOrdering": 15}
    if orthostrat._core._nccl_version() >= 23200:
        config |= {"launchOrderImplicit": 16, "numRmaSig": 17, "rmaEagerInit": 18}
        config |= {"hostCftMode": 19, "nvlsHostMode": 20}
    group = new_group([0, 1], nccl_config=config)
    assert sum_of_ones(backend, group) == 2
    (group.recv if group.rank else group.send)(full(backend, 1))
    assert standin.configs() == [config, config]


@on_standin(2)
def test_nccl_config_belongs_to_the_communicator(backend):
    group = new_group([0, 1], channel="a", nccl_config={"max_ctas": 4})
    same = new_group([0, 1], channel="a", nccl_config={"maxCTAs": 4})
    with pytest.raises(StrategyError, match=r"conflicts.*another channel"):
        new_group([0, 1], channel="a", nccl_config={"maxCTAs": 8})
    assert sum_of_ones(backend, new_group([0, 1], channel="a")) == 2
    group.close()
    assert sum_of_ones(backend, same) == 2
    assert standin.configs() == [{"blocking": 1, "maxCTAs": 4, "commName": "(channel a)"}] * 2
    assert sum_of_ones(backend, new_group([0, 1])) == 2
    with pytest.raises(StrategyError, match="conflicts"):
        new_group([0, 1], nccl_config={"maxCTAs": 8})


@on_standin(2, versions=OLDEST_AND_NEWEST)
def test_nccl_is_told_the_groups_name_if_it_takes_one(backend):
    strategy = OrthogonalStrategy([("tp", 2, StrategyGroupBase)])
    assert sum_of_ones(backend, strategy.group("tp", channel="overlap")) == 2
    (config,) = standin.configs()
    takes_one = orthostrat.nccl.version() >= 22700
    assert config.get("commName") == ("tp (channel overlap)" if takes_one else None)


@on_standin(2, versions=["2.14.3"])
def test_a_field_that_nccl_would_ignore_is_refused_before_anything_is_sent(backend):
    group = new_group([0, 1], nccl_config={"maxCTAs": 4})
    if group.rank == 0:
        for call in (group.all_reduce, group.send, lambda _: group.connect(0)):
            with pytest.raises(BackendError, match=r"maxCTAs needs NCCL 2\.17, and 2\.14\.3 would"):
                call(full(backend, 1))
    assert standin.counters()["ncclGetUniqueId"] == 0
    on_host = np.ones(1)
    group.all_reduce(on_host)
    assert on_host[0] == 2


@on_standin(2)
def test_a_value_that_nccl_rejects_comes_with_its_message(backend):
    with pytest.raises(orthostrat.Error, match="Invalid config splitShare attribute value 7"):
        new_group([0, 1], nccl_config={"splitShare": 7}).connect(backend.device)


@pytest.mark.ranks(1)
def test_a_malformed_nccl_config_is_refused():
    for config, error, message in [
        ([("maxCTAs", 1)], TypeError, "must be a dict, not list"),
        ({1: 1}, TypeError, "must map field names"),
        ({"maxCTA": 1}, ValueError, "no field 'maxCTA'; it has blocking, "),
        ({"maxCTAsX": 1}, ValueError, "no field 'maxCTAsX'"),
        ({"maxCTAs": "4"}, ValueError, "maxCTAs must be a 32-bit integer"),
        ({"maxCTAs": 2**31}, ValueError, "maxCTAs must be a 32-bit integer"),
        ({"maxCTAs": 1.5}, TypeError, "maxCTAs"),
        ({"maxCTAs": 1, "max_ctas": 2}, ValueError, "gives maxCTAs twice"),
        ({"minCTAs": 2}, ValueError, "minCTAs is 2, so NCCL needs a maxCTAs"),
        ({"netName": 3}, ValueError, "netName must be a str"),
        ({"netName": "a\0b"}, ValueError, "null character"),
        ({"commName": "x" * 64}, ValueError, "under 64 bytes"),
    ]:
        with pytest.raises(error, match=message):
            new_group([0], nccl_config=config)
