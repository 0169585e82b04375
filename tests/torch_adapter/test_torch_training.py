"""torch's own ways of training in parallel reach the same losses on our backend as on Gloo."""

import os
from unittest import mock

import pytest
from support.torch_jobs import TIMEOUT, device_fixture, dist, on_devices, torch  # noqa: F401

# isort: split
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

import orthostrat
from orthostrat import Layout, OrthogonalStrategy
from orthostrat.torch import device_mesh, mesh_layout, process_group

STEPS = 4

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 5))


def batches(shard):
    torch.manual_seed(1 + shard)
    return [(torch.randn(8, 6), torch.randn(8, 5))] * STEPS


def train(model, shard, optimizer=None, steps=STEPS):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.3, foreach=False), []
    for inputs, targets in batches(shard)[:steps]:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def with_ddp(mesh, **options):
    group = mesh.get_group()
    return DistributedDataParallel(new_model(), process_group=group, bucket_cap_mb=1e-4, **options)


def ddp(mesh):
    return train(with_ddp(mesh), mesh.get_local_rank())


def ddp_with_a_hook_and_unused_parameters(mesh):
    model = with_ddp(mesh, find_unused_parameters=True, gradient_as_bucket_view=True)
    model.register_comm_hook(mesh.get_group(), default_hooks.allreduce_hook)
    return train(model, mesh.get_local_rank())


def ddp_with_uneven_inputs(mesh):
    model, rank = with_ddp(mesh), mesh.get_local_rank()
    with Join([model]):
        losses = train(model, rank, steps=STEPS - rank)
    return losses + train(model, rank)


def zero(mesh):
    model = with_ddp(mesh)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, process_group=mesh.get_group(), lr=0.3
    )
    return train(model, mesh.get_local_rank(), optimizer)


def shard_fully(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(mesh):
    return train(shard_fully(new_model(), mesh), mesh.get_local_rank())


def split_layers(mesh):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(new_model(), mesh, plan)


def tensor_parallel(mesh):
    return train(split_layers(mesh), 0)


def pipeline(mesh):
    rank, losses = mesh.get_local_rank(), []
    part = new_model()[2:] if rank else new_model()[:2]
    stage = PipelineStage(part, rank, 2, torch.get_default_device(), group=mesh.get_group())
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), 0.3)
    for inputs, targets in batches(0):
        optimizer.zero_grad()
        schedule.step(target=targets, losses=(parts := [])) if rank else schedule.step(inputs)
        optimizer.step()
        losses.append(sum(parts).item() if rank else part[0].weight.sum().item())
    return losses


def reference_mesh(kind):
    """On Gloo, or for GPUs on torch's own NCCL backend."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    group = dist.new_group(backend="gloo" if kind == "cpu" else "nccl", timeout=TIMEOUT)
    return DeviceMesh.from_group(group, kind)


@on_devices(2, 3, slow=[3])
def test_the_losses_are_gloos(device):
    ours, theirs = init_device_mesh(device, (dist.get_world_size(),)), reference_mesh(device)
    assert [dist.get_backend(m.get_group()) == "orthostrat" for m in (ours, theirs)] == [1, 0]
    ways = [ddp, ddp_with_a_hook_and_unused_parameters, ddp_with_uneven_inputs, zero, fsdp2]
    # Before torch 2.8, a schedule drops some of its sends, which Gloo then never makes.
    has_pipeline = ours.size() == 2 and torch.__version__ >= "2.8"
    for way in [*ways, tensor_parallel, *[pipeline] * has_pipeline]:
        losses = way(ours)
        # Gloo's reduce-scatter did not average before torch 2.8.
        reference = ddp if way is fsdp2 and torch.__version__ < "2.8" else way
        assert losses == pytest.approx(reference(theirs), rel=1e-5), way.__name__
        assert losses[-1] != pytest.approx(losses[0], rel=1e-3), way.__name__


@on_devices(4, gpu_size=4)
def test_fsdp2_over_tensor_parallelism_on_a_strategys_mesh(device, tmp_path):
    def trained(mesh):
        model = shard_fully(split_layers(mesh["tp"]), mesh["dp"])
        return model, train(model, mesh["dp"].get_local_rank())

    layout = Layout({"dp": 2, "tp": 2})
    mesh = device_mesh(OrthogonalStrategy.from_layout(layout), device)
    model, losses = trained(mesh)
    assert losses == trained(init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp")))[1]

    whole = new_model()
    optimizer = torch.optim.SGD(whole.parameters(), 0.3)
    data = [batches(shard)[0] for shard in range(2)]
    for loss in losses:
        optimizer.zero_grad()
        expected = [nn.functional.mse_loss(whole(inputs), targets) for inputs, targets in data]
        (sum(expected) / 2).backward()
        optimizer.step()
        assert loss == pytest.approx(expected[mesh["dp"].get_local_rank()].item(), rel=1e-5)

    checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
    checkpoint.load(loaded := new_model().state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(loaded, whole.state_dict())


@on_devices(4, gpu_size=4)
def test_a_mesh_keeps_the_layouts_order(device):
    layout = Layout({"x": 2, "one": 1, "y": 2}, [3, 1, 0, 2])
    strategy = OrthogonalStrategy.from_layout(layout)
    mesh = device_mesh(strategy, device)
    assert mesh_layout(mesh) == layout
    assert mesh_layout(mesh["y"]) == layout.select(x=strategy.coord.x, one=0)
    assert tuple(mesh.get_coordinate()) == strategy.coord
    assert mesh.get_group("x") is process_group(strategy.group("x"))
    assert mesh_layout(init_device_mesh(device, (2, 2))) == Layout({"dim0": 2, "dim1": 2})

    whole = torch.arange(30.0).view(5, 6)
    tensor = distribute_tensor(whole, mesh, [Shard(0), Replicate(), Shard(1)])
    assert tensor.to_local().equal(whole.chunk(2)[strategy.coord.x].chunk(2, 1)[strategy.coord.y])
    assert tensor.redistribute(placements=[Shard(1), Shard(0), Shard(0)]).full_tensor().equal(whole)
    # What moves a shard to another dimension on GPUs.
    moved = torch.ops._dtensor.shard_dim_alltoall(whole, 0, 1, mesh.get_group("y").group_name)
    assert moved.equal(whole.chunk(2, 1)[strategy.coord.y].repeat(2, 1))
    summed = DTensor.from_local(whole, mesh, [Partial(), Replicate(), Partial()])
    assert summed.redistribute(placements=[Shard(0)] * 3).full_tensor().equal(4 * whole)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("world", [None, "gloo"])
def test_a_group_becomes_a_process_group(world, monkeypatch):
    if world:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(world, timeout=TIMEOUT)
    group = orthostrat.new_group([2, 0], keep_order=True, timeout=60)
    adapted = process_group(group)
    assert dist.get_backend() == (world or "orthostrat")
    if group.is_member():
        assert (dist.get_process_group_ranks(adapted), adapted.rank()) == ([2, 0], group.rank)
        dist.broadcast(tensor := torch.tensor(dist.get_rank() + 1), 2, adapted)
        # One communicator, so either may answer the other.
        group.all_reduce(tensor) if group.rank else dist.all_reduce(tensor, group=adapted)
        assert tensor.item() == 6
    else:
        assert adapted is dist.GroupMember.NON_GROUP_MEMBER
    if not world:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with pytest.raises(RuntimeError, match="call init_process_group first"):
            dist.new_group(backend="gloo", timeout=TIMEOUT)
    dist.barrier()
    dist.destroy_process_group()
    if group.is_member():
        assert group.all_gather_object(group.rank) == [0, 1]


@pytest.mark.ranks(2)
def test_ddp_raises_when_a_peer_has_gone(device):
    model = DistributedDataParallel(new_model())
    train(model, 0)
    if dist.get_rank():
        orthostrat.shutdown()
    else:
        with pytest.raises(orthostrat.PeerLostError, match="rank 1"):
            train(model, 0)


@pytest.mark.ranks(3)
def test_survivors_with_different_pasts_start_again(device, tmp_path):
    rank = dist.get_rank()
    dist.new_group([0, 1])
    dist.barrier()
    dist.destroy_process_group()
    if rank != 1:
        place = {"rank": rank // 2, "world_size": 2, "timeout": TIMEOUT}
        dist.init_process_group("orthostrat", f"file://{tmp_path}/store", **place)
        dist.all_reduce(total := torch.tensor(rank + 1))
        assert total.item() == 4


@pytest.mark.ranks(1)
def test_a_mesh_on_gpus_chooses_the_local_ranks():
    orthostrat.init("dry", rank=5, world_size=8)
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: False, device_count=lambda: 4, set_device=mock.DEFAULT
    ) as mocks:
        device_mesh(OrthogonalStrategy.from_layout(Layout({"a": 8})), "cuda")
    mocks["set_device"].assert_called_once_with(1)


@pytest.mark.ranks(1)
def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="no field 'fast'"):
        dist.init_process_group("orthostrat", pg_options={"fast": 1})
    assert not orthostrat.is_initialized()
    orthostrat.init("dry", rank=5, world_size=8)
    assert device_mesh(OrthogonalStrategy.from_layout(Layout({"a": 4, "b": 2}))).get_rank() == 5
    elsewhere = OrthogonalStrategy.from_layout(Layout({"a": 2}))
    with pytest.raises(orthostrat.StrategyError, match="rank 5 is not in"):
        device_mesh(elsewhere)
    with pytest.raises(ValueError, match="not 'mps'"):
        device_mesh(elsewhere, "mps")
    assert device_mesh(Layout({"a": 4, "b": 2})).get_coordinate()[0] == 2
    with pytest.raises(TypeError, match="or a Layout, not dict"):
        device_mesh({"a": 8})
    for function in (mesh_layout, process_group):
        with pytest.raises(TypeError, match="not Layout"):
            function(elsewhere.layout)
    dist.destroy_process_group()
    with pytest.raises(orthostrat.BackendError, match=r"rank 0 of 1, but .* rank 5 of 8"):
        dist.init_process_group("orthostrat", store=dist.HashStore(), rank=0, world_size=1)
