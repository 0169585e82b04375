"""Checkpoints of many tensors that are alike, and of views that are larger than a chunk."""

import random
import tracemalloc

import numpy as np
import pytest
from support.checkpoints import (
    ALONE,
    assert_holds,
    before_first_call,
    cut,
    flip_byte,
    noise,
    read_index,
    same,
    save_alone,
    uncut,
)
from support.devices import on_standin

import orthostrat
from orthostrat import (
    CheckpointError,
    Layout,
    ParallelContext,
    ShardedParameters,
    _core,
    load_sharded,
    save_sharded,
)
from orthostrat._checkpoint import index, reader, safetensors, writer

pytestmark = pytest.mark.usefixtures("no_job")

PAIR = Layout({"dp": 2})


@pytest.mark.ranks(4)
def test_tensors_that_are_alike_keep_their_own_values(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FILE_PARTS", 17)
    monkeypatch.setattr(reader, "_SELECTION_TENSORS", 5)
    rank, layout = orthostrat.get_rank(), Layout({"dp": 2, "tp": 2})
    # Cut in two, 7 and 8 rows are alike on one rank but not on the other.
    wholes = {str(n): noise((7 + n % 2, 300), seed=n) for n in range(120)}
    cuts = [("tp", None), (None, None), (("dp", "tp"), None), (None, "dp"), ("tp", "dp")]
    names = random.Random(rank).sample(list(wholes), len(wholes))

    def entries(shift):
        placed = {name: cuts[(int(name) + shift) % len(cuts)] for name in names}
        return {name: (cut(wholes[name], at, layout, rank), at) for name, at in placed.items()}

    save_sharded(tmp_path, entries(0), layout)
    due = entries(2)
    found = {
        name: (np.zeros_like(part, order="CF"[int(name) % 7 == 0]), at)
        for name, (part, at) in due.items()
    }
    load_sharded(tmp_path, found, layout)
    assert [name for name in due if not same(found[name][0], due[name][0])] == []
    assert_holds(tmp_path, wholes)


@pytest.mark.ranks(3)
def test_replicas_write_equal_shares_of_many_tensors(tmp_path):
    arrays = {str(n): noise(4, seed=n) for n in range(99)}
    save_sharded(tmp_path, uncut(arrays), Layout({"dp": 3}))
    files = [each["parts"][0]["file"] for each in read_index(tmp_path)["tensors"].values()]
    assert [files.count(name) for name in set(files)] == [33] * 3
    assert_holds(tmp_path, arrays)


@pytest.mark.ranks(2)
def test_flat_shards_of_tensors_that_are_alike(tmp_path):
    wholes = {str(n): np.arange(15, dtype="float32").reshape(3, 5) + 100 * n for n in range(9)}
    for joins in (False, True):
        context = ParallelContext(optimizer_weight_shard_integrated_save=joins)
        params = [whole.copy() for whole in wholes.values()]
        sharded = ShardedParameters(params, [None] * 9, orthostrat.get_group(), context, op="sum")
        state = {k: sharded.part(sharded.param_shard, int(k), (None, None)) for k in wholes}
        save_sharded(tmp_path, state, PAIR)
        assert_holds(tmp_path, wholes)


@pytest.mark.ranks(2)
def test_a_fault_in_one_of_many_tensors_names_that_one(tmp_path, monkeypatch):
    rank, arrays = orthostrat.get_rank(), {f"t{n:02}": np.zeros(4) for n in range(40)}
    with pytest.raises(CheckpointError, match="'t17' differs between ranks"):
        save_sharded(tmp_path, uncut(arrays | {"t17": np.full(4, rank, float)}), PAIR)
    with pytest.raises(CheckpointError, match="'t18' has the shape"):
        save_sharded(tmp_path, uncut(arrays | {"t18": np.zeros(4 + rank)}), PAIR)
    before_first_call(monkeypatch, writer.Writer, "write", lambda: arrays["t29"].fill(1))
    with pytest.raises(CheckpointError, match="'t29' changed during the save"):
        save_sharded(tmp_path, uncut(arrays), PAIR)
    save_alone(folder := tmp_path / str(rank), arrays)
    flip_byte(*folder.glob("*.safetensors"), -3 * 32)
    with pytest.raises(CheckpointError, match="reading 't37': the block"):
        assert_holds(folder, arrays)


def test_equal_descriptions_are_parsed_once(tmp_path, monkeypatch):
    save_alone(tmp_path, arrays := {str(n): noise(1 + n % 3, seed=n) for n in range(300)})
    parsed, parse = [], index._parse_tensor
    monkeypatch.setattr(index, "_parse_tensor", lambda *a: parsed.append(a) or parse(*a))
    assert_holds(tmp_path, arrays)
    assert len(parsed) in (3, 4)  # The last line has no comma.


def test_a_large_view_is_not_copied_whole(tmp_path):
    source = np.arange(6 * safetensors.CHUNK_BYTES // 8).reshape(-1, 384)
    source, target = source[::-1, 1:], np.zeros_like(source)[:, :-1]
    save_alone(tmp_path, {})
    assert_holds(tmp_path, {})
    tracemalloc.start()
    save_alone(tmp_path, {"v": source})
    load_sharded(tmp_path, uncut({"v": target}), ALONE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.nbytes / 4
    assert same(target, source)


@on_standin(1)
def test_any_range_of_any_view_on_a_device_is_read_and_written(backend):
    rng = random.Random(0)
    for seed in range(60):
        expected = noise((4, 3, 5, 6), rng.choice(["int8", "float32"]), seed)
        whole = backend.tensor(expected)
        slices = [np.s_[:], np.s_[:], np.s_[1:], np.s_[::2], np.s_[::-1], np.s_[:1]]
        view = expected[tuple(rng.choices(slices, k=4))].transpose(rng.sample(range(4), 4))
        steps = tuple(step // view.itemsize for step in view.strides)
        offset = (view.ctypes.data - expected.ctypes.data) // view.itemsize
        memory = _core._TensorBytes(whole._view(view.shape, steps, offset), True)
        start, stop = sorted(rng.sample(range(view.size + 1), 2))
        memory.read_into(start, found := np.zeros(stop - start, view.dtype))
        assert same(found, view.flat[start:stop])
        view.flat[start:stop] = values = noise(stop - start, view.dtype, 100 + seed)
        memory.write_from(start, values)
        assert same(whole.numpy(), expected)
