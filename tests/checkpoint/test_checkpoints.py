"""What one layout saves, any other loads."""

import math
import random

import ml_dtypes
import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.checkpoints import (
    ALONE,
    assert_holds,
    bytes_read,
    cut,
    leftovers,
    noise,
    read_index,
    same,
    save_alone,
)
from support.devices import each_flavour, on_standin, on_standin_and_gpus

import orthostrat
from orthostrat import Layout, ParallelContext, ShardedParameters, load_sharded, save_sharded

pytestmark = pytest.mark.usefixtures("no_job")

TYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]


def random_layout(rng, size):
    degrees, left = [1, 1, 1], size
    for prime in (2, 2, 2, 3, 5):
        if left % prime == 0:
            left //= prime
            degrees[rng.randrange(3)] *= prime
    return Layout(zip("abc", degrees, strict=True), rng.sample(range(size), size))


def random_placement(rng, ndim):
    entries = [[] for _ in range(ndim + 1)]
    for axis in rng.sample("abc", 3):
        rng.choice(entries).append(axis)
    return tuple(each[0] if len(each) == 1 else tuple(each) or None for each in entries[:ndim])


def random_tensors(rng):
    """Short dimensions give empty parts, and long ones parts of several blocks."""
    lengths = [0, 1, 1, 2, 3, 3, 5, 7, 12, 37]
    shapes = [[rng.choice(lengths) for _ in range(rng.randrange(5))] for _ in range(8)]
    shapes.append(rng.sample([3, 70, 500], 3))
    return {f"t{n}": noise(shape, rng.choice(TYPES), n) for n, shape in enumerate(shapes)}


def assert_loads_under(folder, wholes, layout, rng):
    placements = {name: random_placement(rng, whole.ndim) for name, whole in wholes.items()}
    for rank in layout.ranks:
        orthostrat.init("dry", rank=rank, world_size=layout.size)
        due = {name: cut(wholes[name], placements[name], layout, rank) for name in wholes}
        found = {name: np.zeros_like(part) for name, part in due.items()}
        load_sharded(folder, {name: (found[name], placements[name]) for name in found}, layout)
        assert [name for name in due if not same(found[name], due[name])] == []
        orthostrat.shutdown()


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (4, 6)])
def test_resharding_between_random_layouts(size, tmp_path):
    rank, cases, sizes_of_parts = orthostrat.get_rank(), [], set()
    for seed in range(18):
        rng, folder = random.Random(100 * size + seed), tmp_path / str(seed)
        wholes, layout = random_tensors(rng), random_layout(rng, size)
        placements = {name: random_placement(rng, whole.ndim) for name, whole in wholes.items()}
        own = {name: (cut(wholes[name], at, layout, rank), at) for name, at in placements.items()}
        save_sharded(folder, own, layout)
        cases.append((folder, wholes, rng))
        sizes_of_parts |= {
            (part.size > 0, wholes[name].size > 0) for name, (part, _) in own.items()
        }
        for name, tensor in read_index(folder)["tensors"].items():
            assert sum(math.prod(part["shape"]) for part in tensor["parts"]) == wholes[name].size
    assert (False, True) in set().union(*orthostrat.get_group().all_gather_object(sizes_of_parts))
    orthostrat.shutdown()
    for folder, wholes, rng in cases[rank::size]:
        assert_loads_under(folder, wholes, random_layout(rng, rng.choice([1, 2, 3, 8, 10])), rng)


@on_backends(4)
def test_a_job_loads_what_it_saved_under_another_layout(backend, tmp_path):
    rank, wholes = orthostrat.get_rank(), {"w": noise((5, 1030)), "b": noise(3, ml_dtypes.bfloat16)}
    strategy = orthostrat.OrthogonalStrategy(
        [("dp", 2, orthostrat.DPGroup), ("mp", 2, orthostrat.MPGroup)]
    )
    saved = {"w": (None, "mp"), "b": (None,)}
    own = {
        k: (backend.tensor(cut(wholes[k], at, strategy.layout, rank)), at)
        for k, at in saved.items()
    }
    save_sharded(tmp_path, own, strategy, extra={"step": 2**70, "rate": 0.1, "name": "é\n"})

    layout, wanted = Layout({"x": 4}, [2, 0, 3, 1]), {"w": ("x", None), "b": ("x",)}
    due = {name: cut(wholes[name], at, layout, rank) for name, at in wanted.items()}
    found = {name: backend.tensor(np.zeros_like(part)) for name, part in due.items()}
    extra = load_sharded(tmp_path, {name: (found[name], wanted[name]) for name in found}, layout)
    assert extra == {"step": 2**70, "rate": 0.1, "name": "é\n"}
    assert all(same(backend.numpy(found[name]), due[name]) for name in due)


@pytest.mark.ranks(4)
def test_replicas_share_the_writing_and_a_stage_lists_only_its_own_names(tmp_path):
    rank, layout = orthostrat.get_rank(), Layout({"pp": 2, "dp": 2})
    wholes = {f"stage{n // 4}.{n}": noise(1000, seed=n) for n in range(8)}
    own = {name: (w, (None,)) for name, w in wholes.items() if name.startswith(f"stage{rank // 2}")}
    experts, wholes["experts"] = Layout({"ep": 4}), noise(4)
    own["experts"] = wholes["experts"][rank : rank + 1], ("ep",), experts
    save_sharded(tmp_path, own, layout, extra="from one rank" if rank == 2 else None)
    assert_holds(tmp_path, wholes, "from one rank")
    sizes = [path.stat().st_size for path in tmp_path.glob("*.safetensors")]
    assert len(sizes) == 4
    assert all(8000 < size < 9000 for size in sizes)


@pytest.mark.ranks(3)
def test_some_ranks_of_a_job_save_by_themselves(tmp_path):
    rank, whole = orthostrat.get_rank(), noise(5)
    layout = Layout({"mp": 1}, [1]) if rank == 1 else Layout({"mp": 2}, [2, 0])
    folder = tmp_path / "new" / str(layout.size)
    save_sharded(folder, {"w": (cut(whole, ("mp",), layout, rank), ("mp",))}, layout)
    assert_holds(folder, {"w": whole})


def test_a_rank_that_loads_alone_gets_its_own_part_of_an_entrys_layout(tmp_path):
    save_alone(tmp_path, {"w": np.arange(4)})
    orthostrat.init("dry", rank=2, world_size=4)
    part = np.zeros(1, int)
    load_sharded(tmp_path, {"w": (part, ("ep",), Layout({"ep": 4}))}, Layout({"dp": 1}))
    assert part[0] == 2


def test_a_later_save_replaces_the_checkpoint_and_nothing_else(tmp_path):
    (tmp_path / "model.safetensors").write_text("the user's")
    save_alone(tmp_path, {"old": noise(3)}, 1)
    save_alone(tmp_path, {"new": noise(4)}, 2, replace=True)
    assert list(read_index(tmp_path)["tensors"]) == ["new"]
    assert_holds(tmp_path, {"new": noise(4)}, 2)
    assert leftovers(tmp_path) == {"model.safetensors"}


def test_tensor_names_are_never_used_as_paths(tmp_path):
    names = ["../../up", "/abs", "", "a\0b", 'q"\\\n', "é" * 300, "crc32c:", "sha256", "$(x)"]
    arrays = {name: noise(2, seed=n) for n, name in enumerate(names)}
    save_alone(folder := tmp_path / "a" / "b" / "é *", arrays)
    assert_holds(folder, arrays)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {folder}


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[:, 2:5],
        lambda a: a[::-1, ::2, ::-3],
        lambda a: a[1, :, 4],
        lambda a: a[2:3, 1:2, ::5].transpose(2, 0, 1),
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_views_are_saved_and_filled_and_what_lies_between_is_kept(view, dtype, tmp_path):
    source, target = noise((4, 6, 700), dtype, 1), noise((4, 6, 700), dtype, 2)
    save_alone(tmp_path, {"v": view(source)})
    assert_holds(tmp_path, {"v": view(source).copy()})
    expected = target.copy()
    view(expected)[...] = view(source)
    load_sharded(tmp_path, {"v": (view(target), (None,) * view(target).ndim)}, ALONE)
    assert same(target, expected)


@on_standin_and_gpus(1)
def test_the_views_of_a_fused_weight_on_a_device(backend, tmp_path):
    source = noise((6, 300))
    for _ in each_flavour(backend):
        fused, target = backend.tensor(source), backend.tensor(np.zeros_like(source))
        save_sharded(tmp_path, {str(n): (fused[n::3], (None, None)) for n in range(3)}, ALONE)
        assert_holds(tmp_path, {str(n): source[n::3] for n in range(3)})
        load_sharded(tmp_path, {str(n): (target[n::3], (None, None)) for n in (0, 2)}, ALONE)
        assert same(backend.numpy(target), np.where(np.arange(6)[:, None] % 3 == 1, 0, source))


@on_standin(1)
def test_a_load_fills_any_view_on_a_device_and_nothing_else(backend, tmp_path):
    rng = random.Random(0)
    for seed in range(60):
        expected = noise((4, 3, 5, 6), rng.choice(["int8", "float32"]), seed)
        whole = backend.tensor(expected)
        cuts = [rng.choice([np.s_[:], np.s_[:], np.s_[1:], np.s_[::2], np.s_[:1]]) for _ in "abcd"]
        view = expected[tuple(cuts)].transpose(rng.sample(range(4), 4))
        steps = tuple(step // view.itemsize for step in view.strides)
        start = (view.ctypes.data - expected.ctypes.data) // view.itemsize
        view[...] = noise(view.shape, view.dtype, 100 + seed)
        save_alone(tmp_path, {"v": view})
        load_sharded(tmp_path, {"v": (whole._view(view.shape, steps, start), (None,) * 4)}, ALONE)
        assert same(whole.numpy(), expected)


@on_standin(1)
def test_another_stream_may_write_between_the_rows_of_a_view_that_is_loaded(backend, tmp_path):
    save_alone(tmp_path, {"v": np.ones((2, 4), "int32")})
    whole = backend.tensor(np.zeros((3, 4), "int32"))
    whole.numpy()
    with standin.Stream(backend.device) as stream:
        stream.delay(0.05)
        whole[1].copy_from(7)
    load_sharded(tmp_path, {"v": (whole[::2], (None, None))}, ALONE)
    stream.synchronize()
    assert whole.numpy()[:, 0].tolist() == [1, 7, 1]


@on_standin(1)
def test_a_save_and_a_load_follow_the_current_stream(backend, tmp_path):
    with standin.Stream(backend.device) as stream:
        tensor = backend.tensor(np.zeros(4, "int32"))
        stream.delay(0.1)
        tensor.copy_from(7)
        save_sharded(tmp_path, {"w": (tensor, (None,))}, ALONE)
        assert_holds(tmp_path, {"w": np.full(4, 7, "int32")})
        stream.delay(0.1)
        tensor.copy_from(8)
        load_sharded(tmp_path, {"w": (tensor, (None,))}, ALONE)
        assert tensor.numpy().tolist() == [7] * 4


@pytest.mark.parametrize("placement", [("mp", None), (None, "mp")])
def test_a_rank_reads_only_its_share(placement, tmp_path):
    whole, layout = noise((16, 1 << 16)), Layout({"mp": 16})
    save_alone(tmp_path, {"w": whole, "unused": whole})
    assert_holds(tmp_path, {"w": whole})
    orthostrat.init("dry", rank=5, world_size=16)
    found, before = np.zeros_like(due := cut(whole, placement, layout, 5)), bytes_read()
    load_sharded(tmp_path, {"w": (found, placement)}, layout)
    # Once to check it, before any tensor changes, and once to fill.
    assert 2 * due.nbytes <= bytes_read() - before < 2.1 * due.nbytes
    assert same(found, due)


SHAPES = {"a": (5, 7), "b": (3,), "c": (2, 3, 900)}
CUTS = {"a": (None, "mp"), "b": (None,), "c": (None, "mp", None)}


def sharded_state(backend, wholes, degrees, **settings):
    layout, rank = Layout(degrees), orthostrat.get_rank()
    params = [backend.tensor(cut(wholes[name], at, layout, rank)) for name, at in CUTS.items()]
    group = orthostrat.new_group(next(row for row in layout.groups("dp") if rank in row))
    sharded = ShardedParameters(params, [None] * 3, group, ParallelContext(**settings), op="sum")
    state = {k: sharded.part(sharded.param_shard, n, CUTS[k]) for n, k in enumerate(CUTS)}
    return sharded, params, state, layout


@on_backends(4)
def test_shards_are_saved_flat_or_joined_and_load_under_any_sharding(backend, tmp_path):
    rng = np.random.default_rng(0)
    wholes = {name: rng.random(shape, "float32") for name, shape in SHAPES.items()}
    zeros = {name: np.zeros_like(whole) for name, whole in wholes.items()}
    for joins in (False, True):
        _, _, state, layout = sharded_state(
            backend, wholes, {"dp": 2, "mp": 2}, optimizer_weight_shard_integrated_save=joins
        )
        save_sharded(tmp_path, state, layout)
        parts = read_index(tmp_path)["tensors"]["c"]["parts"]
        assert ["range" in part for part in parts] == [not joins] * (2 if joins else 4)
        assert leftovers(tmp_path) == set()
        assert_holds(tmp_path, wholes)
        for settings in ({}, {"optimizer_weight_shard_size": 2}):
            sharded, params, state, layout = sharded_state(
                backend, zeros, {"dp": 4, "mp": 1}, **settings
            )
            load_sharded(tmp_path, state, layout)
            sharded.gather()
            assert all(map(same, map(backend.numpy, params), wholes.values()))


@pytest.mark.ranks(2)
def test_torch_parameters_are_saved_and_loaded(tmp_path):
    torch = pytest.importorskip("torch")
    layout, models = Layout({"dp": 2}), []
    for seed in range(2):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4)).bfloat16()
        models.append(model.to(memory_format=torch.channels_last) if seed else model)
    states = [model.state_dict(keep_vars=True) for model in models]
    save_sharded(tmp_path, states[0], layout)
    load_sharded(tmp_path, states[1], layout)
    assert all(torch.equal(states[0][name], states[1][name]) for name in states[0])
    with pytest.raises(ValueError, match=r"tensors\['0.bias'\]: .*meta"):
        load_sharded(tmp_path, {"0.bias": (torch.empty(4, device="meta"), (None,))}, layout)
