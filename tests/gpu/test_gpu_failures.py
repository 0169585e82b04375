"""Missing and dead peers on the real NCCL, whose kernels spin until they are aborted."""

import time

import pytest
from support.devices import full, on_gpus, only_value, sum_of_ones
from support.gpu_tools import Torch
from support.jobs import die, sync_ranks
from support.timing import interrupted

import orthostrat
from orthostrat import CollectiveTimeoutError, PeerLostError, new_group


@on_gpus(2)
@pytest.mark.usefixtures("either_blocking_mode")
def test_a_timeout_in_a_handshake_or_a_kernel_and_a_new_group_after_it(backend):
    for stage in ("handshake", "kernel", "pair"):
        group = new_group([0, 1], channel=stage)
        group.connect(backend.device)
        if stage == "kernel":
            sum_of_ones(backend, group)
        if stage == "pair":
            (group.recv if group.rank else group.send)(
                full(backend, 1), sync_op=False
            ).synchronize()
        sync_ranks()
        if group.rank == 0:
            hasty = new_group([0, 1], channel=stage, timeout=0.5)
            call = hasty.recv if stage == "pair" else hasty.all_reduce
            with pytest.raises(CollectiveTimeoutError, match="s for rank 1"):
                call(full(backend, 1), sync_op=False).synchronize()
            backend.finish()
        sync_ranks()
        assert sum_of_ones(backend, new_group([0, 1], channel=stage)) == 2


def free_memory(torch):
    torch.empty(64 << 20, device="cuda")
    torch.cuda.empty_cache()


def fill_the_queue(torch):
    tensor = torch.zeros(1, device="cuda")
    for _ in range(5000):
        tensor += 1


# The driver may hold its locks in these while it waits for the kernel that we must abort.
WAYS_TO_BLOCK = {
    "synchronize": lambda torch: torch.cuda.synchronize(),
    "copy to the host": lambda torch: torch.zeros(1, device="cuda").item(),
    "free memory": free_memory,
    "load a kernel": lambda torch: torch.zeros(1, device="cuda").digamma(),
    "fill the queue": fill_the_queue,
}


@on_gpus(2)
@pytest.mark.parametrize("way", WAYS_TO_BLOCK)
def test_the_watchdog_frees_a_program_that_is_blocked_in_the_driver(backend, way):
    tensor = backend.torch.zeros(1, device="cuda")
    tensor += 1
    sum_of_ones(backend, new_group([0, 1]))
    group = new_group([0, 1], timeout=0.5)
    if group.rank == 0:
        group.all_reduce(full(backend, 1))
        WAYS_TO_BLOCK[way](backend.torch)
        backend.finish()
        with pytest.raises(CollectiveTimeoutError, match=r"call 2 on .* for rank 1"):
            group.all_reduce(full(backend, 1))
    sync_ranks()


@on_gpus(3, may_die=[2])
@pytest.mark.usefixtures("either_blocking_mode")
def test_a_death_during_a_collective_is_blamed_on_the_dead_rank_and_survivors_regroup(backend):
    world, tensor = orthostrat.get_group(), full(backend, 0, 16 << 20)
    world.all_reduce(tensor, sync_op=False).synchronize()
    sync_ranks()

    def keep_reducing():
        for _ in range(1000):
            task = world.all_reduce(tensor, sync_op=False)
            if world.rank == 2:
                time.sleep(0.01)
                die()
            task.synchronize()

    with pytest.raises(PeerLostError, match="rank 2 died") as caught:
        keep_reducing()
    assert caught.value.culprits == [2]
    backend.finish()
    if world.rank == 0:
        world.close()
    assert sum_of_ones(backend, new_group([0, 1])) == 2


@on_gpus(2, may_die=[1])
def test_a_death_unblocks_a_graph_replay(backend):
    world, tensor = orthostrat.get_group(), full(backend, 1)
    sum_of_ones(backend, world)
    replay = Torch().capture(lambda: world.all_reduce(tensor))
    replay()
    assert only_value(tensor) == 2
    if world.rank == 0:
        replay()
    sync_ranks()
    if world.rank == 1:
        die()
    backend.finish()
    with pytest.raises(PeerLostError, match="cannot be replayed: rank 1 died"):
        world.all_reduce(tensor)


@on_gpus(2)
def test_ctrl_c_in_a_handshake(backend):
    group, tensor = new_group([0, 1]), full(backend, 1)
    group.connect(backend.device)
    if group.rank == 0:
        with interrupted():
            group.all_reduce(tensor)
        assert only_value(tensor) == 1
    sync_ranks()
    assert sum_of_ones(backend, new_group([0, 1])) == 2


@on_gpus(2)
def test_two_ranks_on_one_gpu_are_told_the_remedy(backend, monkeypatch):
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    backend.torch.cuda.set_device(0)
    with pytest.raises(orthostrat.Error, match="--share-gpu"):
        orthostrat.get_group().all_reduce(full(backend, 1))
