"""NCCL's first handshake between two ranks, in which both must connect the same directions."""

import pytest
import standin
from support.devices import (
    OLDEST_AND_NEWEST,
    SYSTEM_ERROR,
    full,
    live,
    on_standin,
    on_standin_and_gpus,
    only_value,
)
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import BackendError, OrthogonalStrategy, PeerLostError, PPGroup


def batch_against_single_calls(backend, group):
    sent, received = full(backend, 5 + group.rank), full(backend, -1)
    if group.rank == 0:
        with orthostrat.batch():
            group.send(sent)
            group.recv(received)
    else:
        group.recv(received)
        assert only_value(received) == 5
        group.send(sent)
    assert only_value(received) == 6 - group.rank


@on_standin_and_gpus(2, versions=OLDEST_AND_NEWEST)
@pytest.mark.usefixtures("either_blocking_mode")
def test_a_first_batch_matches_single_calls(backend):
    batch_against_single_calls(backend, orthostrat.get_group())


@on_standin_and_gpus(2)
def test_a_first_batch_matches_single_calls_in_a_joined_pair(backend, join):
    batch_against_single_calls(backend, join())


@on_standin(2)
def test_a_pipelines_link_connects_only_the_direction_that_it_carries(backend):
    pp = OrthogonalStrategy([("pp", 2, PPGroup)]).strategy_group("pp")
    tensor = full(backend, pp.stage + 3)
    (pp.recv_forward if pp.stage else pp.send_forward)(tensor)
    assert only_value(tensor) == 3
    counters = standin.counters()
    assert (counters["ncclSend"], counters["ncclRecv"]) == [(2, 0), (0, 2)][pp.stage]


@on_standin(2, versions=OLDEST_AND_NEWEST)
@pytest.mark.usefixtures("either_blocking_mode")
def test_a_handshake_that_the_peer_abandons_leaves_nothing_behind(backend):
    world = orthostrat.get_group()
    if world.rank == 0:
        standin.plant_error("ncclSend", SYSTEM_ERROR)
    with pytest.raises((PeerLostError, BackendError), match="ncclSend: planted error"):
        (world.recv if world.rank else world.send)(full(backend, 1))
    wait_until(lambda: not live())
    sync_ranks()


@on_standin(2)
def test_a_joined_pair_that_compares_nothing_adds_no_call_that_plain_nccl_would_not_answer(
    backend, join
):
    join(check=False).all_reduce(full(backend, 1), sync_op=False).synchronize()
    counters = standin.counters()
    assert [counters[name] for name in ("ncclAllReduce", "ncclSend", "ncclRecv")] == [1, 0, 0]
