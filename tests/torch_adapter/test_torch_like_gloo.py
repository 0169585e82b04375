"""Calls beyond the plain collectives: compiled and uneven DDP, other reductions, the profiler."""

import functools
import gc
import operator
from datetime import timedelta

import pytest
from support.jobs import fails
from support.torch_jobs import (  # noqa: F401
    TIMEOUT,
    assert_equal,
    device_fixture,
    dist,
    torch,
    wait_for_rank_0,
)

import orthostrat

DDP = torch.nn.parallel.DistributedDataParallel
Op = dist.ReduceOp
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def gloo(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def trained(group, steps, wrap=lambda model: model, **join):
    """The state of a model with buffers and a sparse gradient after some steps of DDP."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
    inner = torch.nn.Sequential(*([] if join else [torch.nn.Embedding(9, 4, sparse=True)]), *layers)
    ddp = DDP(inner, process_group=group)
    model, optimizer = wrap(ddp), torch.optim.SGD(inner.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    with ddp.join(enable=bool(join), **join):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(torch.randn(3, 4) if join else torch.randint(9, (3,))).sin().sum()
            gc.collect(0)
            loss.backward()
            optimizer.step()
    return inner.state_dict()


@pytest.mark.ranks(2)
def test_ddp_trains_as_on_gloo_with_sparse_gradients_and_uneven_inputs(gloo):
    torch.testing.assert_close(trained(None, 3), trained(gloo, 3))
    steps = 2 + 2 * dist.get_rank()
    for divides in (False, True):
        ours, gloos = (
            trained(group, steps, divide_by_initial_world_size=divides) for group in (None, gloo)
        )
        torch.testing.assert_close(ours, gloos)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_compiled_ddp_trains_as_on_gloo(gloo):
    def compiled(model):
        return torch.compile(model, backend="eager")

    torch.testing.assert_close(trained(None, 3, compiled), trained(gloo, 3))

    @torch.compile(backend="eager")
    def summed(tensor):
        dist.all_reduce(tensor := tensor + 1, async_op=True).wait()
        orthostrat.get_group().all_reduce(tensor, sync_op=False).wait()
        return tensor * 2

    assert summed(torch.zeros(2)).tolist() == [8, 8]


@pytest.mark.ranks(2)
def test_an_error_under_ddp_keeps_its_class_and_culprits(device, tmp_path):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    for hook in (None, default_hooks.fp16_compress_hook):
        group = dist.new_group(group_desc="replicas")
        model = DDP(torch.nn.Linear(2, 2), process_group=group)
        if hook:
            model.register_comm_hook(group, hook)
        if dist.get_rank() == 0:
            group.set_timeout(timedelta(seconds=0.2))
            loss = model(torch.ones(2)).sum()
            fails(orthostrat.CollectiveTimeoutError, "'replicas'", [1], loss.backward)
        wait_for_rank_0(tmp_path / group.group_name)


def check_bitwise_reductions(rank):
    pairs = (Op.BAND, operator.and_), (Op.BOR, operator.or_), (Op.BXOR, operator.xor)
    for dtype in (torch.bool, torch.uint8, torch.int64):
        everyone = [(torch.arange(6) * (2 * each + 3) % 7).to(dtype) for each in range(3)]
        for op, combine in pairs:
            expected = functools.reduce(combine, everyone)
            dist.all_reduce(tensor := everyone[rank].clone(), op)
            assert_equal(tensor, expected)
            dist.reduce_scatter_tensor(tensor[:2], everyone[rank], op)
            assert_equal(tensor[:2], expected[2 * rank : 2 * rank + 2])


def check_premultiplied_sums(rank):
    given = torch.arange(6.0) + rank
    expected = sum((torch.arange(6.0) + each) * (each + 0.5) for each in range(3))
    for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(tensor := given.clone(), op, async_op=True).wait()
        assert_equal(tensor, expected)
        dist.reduce(tensor := given.clone(), 1, op)
        assert_equal(tensor, expected if rank == 1 else given)
        dist.reduce_scatter_tensor(out := torch.zeros(2), tensor := given.clone(), op)
        assert_equal([out, tensor], [expected[2 * rank : 2 * rank + 2], given])
        dist.all_reduce_coalesced([tensor, tensor], op)
        assert_equal(tensor, expected)


def check_sparse_sums(rank):
    everyone = [torch.arange(12.0).view(4, 3) * (torch.arange(4) < n)[:, None] for n in (0, 2, 3)]
    for sparse_dim in (1, 2):
        tensor = everyone[rank].to_sparse(sparse_dim)
        (result,) = dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert tensor.is_coalesced()
        assert_equal([tensor.to_dense(), result.to_dense()], [sum(everyone)] * 2)
    dist.all_reduce(empty := everyone[0].to_sparse())
    assert_equal(empty.to_dense(), everyone[0])
    odd = torch.ones(3 + (rank == 2)).to_sparse()
    fails(orthostrat.MismatchError, r"rank 2 has shape \(4,\)", [2], dist.all_reduce, odd)


def check_receives_from_any_source(rank):
    if rank:
        for tag in (0, 5, 0):
            dist.send(torch.full((2,), 10.0 * rank + tag), 0, tag=tag)
        return
    for tag, got in [(0, torch.zeros(2)), (5, torch.zeros(2, 2)[:, 0])]:
        found = {dist.recv(got, tag=tag): got.tolist() for _ in range(2)}
        assert found == {1: [10 + tag] * 2, 2: [20 + tag] * 2}
    tensors = torch.zeros(2, 2)
    works = [dist.irecv(row) for row in tensors]
    assert all(work.wait() for work in works)
    assert tensors[:, 0].tolist() == [10 * work._source_rank() for work in works]


@pytest.mark.ranks(3)
def test_other_reductions_and_receives(device):
    check_bitwise_reductions(dist.get_rank())
    check_premultiplied_sums(dist.get_rank())
    check_sparse_sums(dist.get_rank())
    dist.barrier()
    check_receives_from_any_source(dist.get_rank())
    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_fsdp2_divides_gradients_by_a_chosen_factor(device):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    model.set_gradient_divide_factor(8.0)
    model(torch.full((1, 4), dist.get_rank() + 1.0)).sum().backward()
    assert_equal(model.weight.grad.full_tensor(), torch.full((4, 4), 3 / 8))


@pytest.mark.ranks(2)
def test_calls_for_which_torch_looks_for_a_backend(device):
    rank, world, functional = dist.get_rank(), dist.group.WORLD, torch.ops._c10d_functional
    own, out = torch.full((2,), rank + 1.0), torch.zeros(4)
    functional.wait_tensor(functional.all_gather_into_tensor_out(own, 2, world.group_name, out=out))
    assert out.tolist() == [1, 1, 2, 2]
    world.gather_single(out.zero_(), own, 1).wait()
    assert out.tolist() == ([1, 1, 2, 2] if rank else [0] * 4)
    assert not world._has_hooks()
    with pytest.raises(NotImplementedError, match="do not support merge_remote_group"):
        world.merge_remote_group(dist.HashStore(), 2)


def profiled_events(group):
    rank, ones = dist.get_rank(), torch.ones
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(ones(2, 3), group=group)
        dist.all_reduce(ones(3, 2).t(), group=group, async_op=True).wait()
        dist.all_reduce_coalesced([ones(1), ones(2)], group=group)
        dist.broadcast(ones(4), 0, group)
        dist.reduce(ones(5), 0, group=group)
        dist.all_gather([ones(6), ones(6)], ones(6), group)
        dist.all_to_all_single(ones(8), ones(8), group=group)
        (dist.send if rank else dist.recv)(ones(9), 1 - rank, group)
        dist.send(ones(10), 0, group) if rank else dist.recv(ones(10), group=group)
        dist.barrier(group)
    prefix = f"{dist.get_backend(group)}:"
    events = [each for each in profile.events() if each.name.startswith(prefix)]
    return [(each.name.removeprefix(prefix), each.input_shapes, each.is_async) for each in events]


@pytest.mark.ranks(2)
def test_the_profiler_sees_the_events_that_it_sees_of_gloo(gloo):
    ours = profiled_events(None)
    assert len(ours) == 10
    assert ours == profiled_events(gloo)

    model = DDP(torch.nn.Linear(4, 4))
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.ones(4)).sum().backward()
    (event,) = (each for each in profile.events() if each.name == "orthostrat:all_reduce")
    assert (event.input_shapes, event.is_async) == ([[20]], True)
