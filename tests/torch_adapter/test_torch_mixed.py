"""Process groups that we share with another backend, as in "cpu:orthostrat,cuda:nccl".

Gloo stands in for NCCL, which torch cannot create without a GPU.
"""

import gc
import os
from datetime import timedelta

import pytest
from support.jobs import fails
from support.processes import wait_until
from support.torch_jobs import TIMEOUT, assert_equal, dist, torch, wait_for_rank_0

import orthostrat

BRIEF = timedelta(seconds=0.1)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
can_split = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "split_group"), reason="this torch cannot split Gloo"
)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def backend_names(group):
    return {each.type: group._get_backend(each).name() for each in group._device_types}


def carriers(call):
    """The backends that carry the call, by the profiler's events."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {each.name.partition(":")[0] for each in profile.events()} & {"gloo", "orthostrat"}


def check_calls(group):
    rank, ones = dist.get_rank(), torch.ones(2)
    own, both = ones * (rank + 1), torch.tensor([1.0, 1, 2, 2])
    dist.all_reduce(total := own.clone(), group=group)
    dist.broadcast(sent := own.clone(), 1, group)
    dist.all_gather_into_tensor(gathered := torch.zeros(4), own, group)
    dist.reduce_scatter_tensor(part := torch.zeros(2), both, group=group)
    dist.all_to_all_single(swapped := torch.zeros(2), own, group=group)
    assert_equal([total, sent, gathered], [3 * ones, 2 * ones, both])
    assert_equal([part, swapped], [2 * own, both[1:3]])
    dist.all_gather_object(objects := [None, None], rank, group)
    assert objects == [0, 1]
    dist.all_reduce(sparse := own.to_sparse(), group=group)
    assert_equal(sparse.to_dense(), 3 * ones)

    work = dist.all_reduce(total, group=group, async_op=True)
    wait_until(work.is_completed)
    assert_equal(work.get_future().wait(), [6 * ones])
    if rank:
        dist.send(own, 0, group)
    else:
        assert dist.recv(sent, group=group) == 1
    transfers = [(dist.isend, own), (dist.irecv, sent.zero_())]
    works = dist.batch_isend_irecv([dist.P2POp(*each, 1 - rank, group) for each in transfers])
    assert [work.wait() for work in works] == [True, True]
    assert_equal(sent, 3 - own)

    functional = torch.ops._c10d_functional
    summed = functional.wait_tensor(functional.all_reduce(own, "sum", group.group_name))
    assert_equal(summed, 3 * ones)
    model = torch.nn.Linear(2, 1)
    torch.nn.parallel.DistributedDataParallel(model, process_group=group)(own).sum().backward()
    dist.monitored_barrier(group)
    dist.barrier(group)


@pytest.mark.ranks(2)
def test_each_device_has_its_own_backend_in_either_order():
    dist.init_process_group("cpu:orthostrat,cuda:gloo", timeout=TIMEOUT)
    groups = [(dist.group.WORLD, "orthostrat", "gloo"), (dist.new_group(), "orthostrat", "gloo")]
    for cpu, cuda in [("orthostrat", "gloo"), ("gloo", "orthostrat")]:
        for backend in (f"cpu:{cpu},cuda:{cuda}", f"cuda:{cuda},cpu:{cpu}"):
            groups.append((dist.new_group(backend=backend, timeout=TIMEOUT), cpu, cuda))
    gc.collect()
    for group, cpu, cuda in groups:
        assert backend_names(group) == {"cpu": cpu, "cuda": cuda}
        assert carriers(lambda group=group: dist.all_reduce(torch.ones(1), group=group)) == {cpu}
        check_calls(group)
    dist.destroy_process_group(groups[-1][0])
    dist.destroy_process_group()
    assert not orthostrat.is_initialized()


@pytest.mark.ranks(2)
def test_our_share_names_culprits_and_keeps_timeouts(monkeypatch, tmp_path):
    dist.init_process_group("cpu:orthostrat,cuda:gloo", timeout=TIMEOUT)
    shortened = dist.new_group(group_desc="shortened")
    dist.distributed_c10d._set_pg_timeout(BRIEF, shortened)
    monitored = dist.new_group()
    monkeypatch.setenv("ORTHOSTRAT_TIMEOUT", "0.1")
    brief = dist.new_group()
    if dist.get_rank() == 0:
        late = orthostrat.CollectiveTimeoutError
        fails(late, "'shortened'", [1], dist.all_reduce, torch.ones(1), group=shortened)
        fails(late, "Rank 1 failed to pass", [1], dist.monitored_barrier, monitored, BRIEF)
        fails(late, "'pg 3'.* in 100 ms|in 100 ms.*'pg 3'", [1], dist.monitored_barrier, brief)
    wait_for_rank_0(tmp_path)
    with pytest.raises(orthostrat.MismatchError, match="'default_pg'"):
        dist.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True).wait()


@pytest.mark.ranks(2)
def test_torchs_detailed_debugging_accepts_a_mixed_group():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("cpu:orthostrat,cuda:gloo", timeout=TIMEOUT)
    for group in (None, dist.new_group(backend="cpu:gloo,cuda:orthostrat")):
        dist.all_reduce(tensor := torch.ones(1), group=group)
        assert tensor.item() == 2
        dist.barrier(group)


@can_split
@pytest.mark.ranks(3)
def test_a_split_keeps_each_devices_backend():
    dist.init_process_group("cpu:orthostrat,cuda:gloo", timeout=TIMEOUT)
    rank, other = dist.get_rank(), dist.new_group(backend="cpu:gloo,cuda:orthostrat")
    for parent in (dist.group.WORLD, other):
        half = parent.split_group([0, 2] if rank != 1 else [1], group_name=f"half{rank % 2}")
        assert backend_names(half) == backend_names(parent)
        half.allreduce([tensor := torch.tensor(10**rank)]).wait()
        assert tensor.item() == (10 if rank == 1 else 101)
    dist.barrier()


@pytest.mark.ranks(1)
def test_a_backend_that_is_not_built_in_keeps_its_devices():
    """torch's own process group would give all such backends' devices to the first of them."""

    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend("other", create, devices=["cpu", "cuda"])
    dist.init_process_group("cuda:orthostrat,cpu:other", timeout=TIMEOUT)
    assert carriers(lambda: dist.all_reduce(torch.ones(1))) == {"gloo"}
    group = dist.new_group(backend="cuda:other,cpu:orthostrat")
    assert carriers(lambda: dist.all_reduce(torch.ones(1), group=group)) == {"orthostrat"}
    with pytest.raises(ValueError, match="no backend for meta tensors, only for cuda and cpu"):
        dist.all_reduce(torch.ones(1, device="meta"))


@pytest.mark.gpus(2)
@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("backend", ["cpu:orthostrat,cuda:nccl", "cpu:gloo,cuda:orthostrat"])
def test_on_gpus(backend, is_bound):
    if not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    dist.init_process_group(backend, timeout=TIMEOUT, device_id=gpu if is_bound else None)
    for group in (dist.group.WORLD, dist.new_group()):
        check_calls(group)
        dist.all_reduce(tensor := torch.ones(1, device=gpu), group=group)
        assert tensor.item() == 2
    dist.destroy_process_group()
