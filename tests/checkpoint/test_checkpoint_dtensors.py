"""A `state_dict()` is saved and loaded as it is, also where it holds DTensors."""

import itertools

import pytest
from support.checkpoints import ALONE
from support.torch_jobs import assert_equal, device_fixture, dist, on_devices, torch  # noqa: F401

# isort: split
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.placement_types import _StridedShard

from orthostrat import CheckpointError, Layout, StrategyError, load_sharded, save_sharded
from orthostrat.torch import device_mesh

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")

GRID, ROW = Layout({"dp": 2, "tp": 2}, [3, 1, 0, 2]), Layout({"dp": 4})
# Before 2.8, FSDP2 refuses uneven strided shards.
HIDDEN = 7 if torch.__version__ >= "2.8" else 8


def new_model(seed):
    """On 4 ranks, some shards are short and some are empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(5, 6), nn.Linear(6, HIDDEN), nn.Linear(HIDDEN, 6), nn.Linear(6, 5, bias=False)
    )
    model[3].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(seed))
    return model


def over_tensor_parallelism(model, mesh):
    plan = {"1": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])


def local_state(model):
    return {k: v.to_local() if isinstance(v, DTensor) else v for k, v in model.state_dict().items()}


@on_devices(4, gpu_size=4)
def test_fsdp2s_state_moves_between_meshes_and_comes_from_a_safetensors_file(device, tmp_path):
    grid, row, whole = device_mesh(GRID, device), device_mesh(ROW, device), new_model(0)
    tokens, published = torch.arange(5), tmp_path / f"{dist.get_rank()}.safetensors"
    save_file({k: v for k, v in whole.state_dict().items() if k != "3.weight"}, published)
    path = published
    for seed, shard in enumerate(
        [
            lambda model: fully_shard(model, mesh=row),
            lambda model: over_tensor_parallelism(model, grid),
            lambda model: fully_shard(model, mesh=grid),
            lambda model: model,
        ]
    ):
        model = shard(new_model(1 + seed))
        if seed == 0:
            model(tokens)  # This leaves the root's parameters gathered.
        load_sharded(path, model.state_dict(), ROW)
        assert_equal(local_state(model), local_state(shard(new_model(0))))
        if seed == 0:
            torch.testing.assert_close(model(tokens), whole(tokens))
        save_sharded(path := tmp_path / str(seed), model.state_dict(), ROW)
        load_sharded(path, found := new_model(9).state_dict(), ALONE)
        assert_equal(found, whole.state_dict())


@on_devices(4, gpu_size=4)
def test_every_placement_on_a_grid_is_read_as_torch_cuts(device, tmp_path):
    mesh, wholes, tensors = device_mesh(GRID, device), {}, {}
    choices = itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)
    for placements, shape in itertools.product(choices, [(5, 3), (1, 9), (8, 0)]):
        name = f"{placements}{shape}"
        wholes[name] = torch.arange(shape[0] * shape[1]).view(shape)
        tensors[name] = distribute_tensor(wholes[name], mesh, placements, src_data_rank=None)
    # The pair of ranks that is not in this mesh names the tensor too.
    wholes["pair"], pair = torch.arange(3), dist.DeviceMesh(device, [2, 0])
    tensors["pair"] = distribute_tensor(wholes["pair"], pair, [Shard(0)], src_data_rank=None)
    save_sharded(tmp_path, tensors, GRID)
    load_sharded(tmp_path, found := {k: torch.zeros_like(v) for k, v in wholes.items()}, ALONE)
    assert_equal(found, wholes)

    due = {name: tensor.to_local().clone() for name, tensor in tensors.items()}
    for tensor in tensors.values():
        tensor.to_local().zero_()
    load_sharded(tmp_path, tensors, GRID)
    assert_equal({name: tensor.to_local() for name, tensor in tensors.items()}, due)

    def wrap(*placements, **options):
        return DTensor.from_local(torch.ones(4), mesh, placements, **options)

    for tensor, error, text in [
        (wrap(Shard(0), Partial()), ValueError, "'w'.* holds partial values"),
        (wrap(_StridedShard(0, split_factor=2), Replicate()), ValueError, "'w'.* one box"),
        (wrap(Shard(0), Shard(0), shape=(15,), stride=(1,)), ValueError, "'w'.* as a Part"),
        (DTensor.from_local(torch.tensor(dist.get_rank()), mesh), CheckpointError, "'w' differs"),
    ]:
        with pytest.raises(error, match=text):
            save_sharded(tmp_path, {"w": tensor}, GRID, replace=True)
    is_outside = pair.get_coordinate() is None
    with pytest.raises(StrategyError if is_outside else CheckpointError, match=r"no rank.*"):
        save_sharded(tmp_path / "a", {"w": tensors["pair"]}, Layout({"a": 1}, [dist.get_rank()]))


@on_devices(2)
def test_channels_last_shards_are_saved_and_filled_by_their_indices(device, tmp_path):
    layout, whole = Layout({"tp": 2}), torch.arange(120.0).view(3, 5, 4, 2)
    mesh = device_mesh(layout, device)

    def shard(tensor, dimension):
        local = tensor.chunk(2, dimension)[dist.get_rank()].to(memory_format=torch.channels_last)
        assert not local.is_contiguous()
        return DTensor.from_local(
            local, mesh, [Shard(dimension)], shape=whole.shape, stride=whole.stride()
        )

    save_sharded(tmp_path, {"w": shard(whole, 0)}, layout)
    target = shard(torch.zeros_like(whole, dtype=torch.bfloat16), 1)
    load_sharded(tmp_path, {"w": target}, layout, cast=True)
    assert_equal(target.to_local(), whole.chunk(2, 1)[dist.get_rank()].bfloat16())
