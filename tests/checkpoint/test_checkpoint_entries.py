"""Parts, plain tensors and tied names as entries."""

import math
import random

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import (
    ALONE,
    assert_holds,
    box_of,
    noise,
    random_boxes,
    read_index,
    same,
)
from support.devices import on_standin

import orthostrat
from orthostrat import CheckpointError, Layout, ParallelContext, Part, load_sharded, save_sharded
from orthostrat._checkpoint.cover import find_miscovered
from orthostrat._checkpoint.safetensors import CHUNK_BYTES

pytestmark = pytest.mark.usefixtures("no_job")

PAIR = Layout({"tp": 2})
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@pytest.mark.ranks(4)
def test_any_cut_into_boxes_loads_as_any_other(tmp_path):
    rank, layout = orthostrat.get_rank(), Layout({"all": 4})
    rng, wholes, saved, wanted = random.Random(0), {}, {}, {}
    for name in map(str, range(50)):
        shape = tuple(rng.choice([0, 1, 2, 3, 7, 40]) for _ in range(rng.randrange(4)))
        whole = wholes[name] = noise(shape, rng.choice(["int8", "float32"]), int(name))
        # With fewer boxes than ranks, some are replicas.
        boxes = random_boxes(rng, shape, rng.randint(1, 4))
        start, size = boxes[rank % len(boxes)]
        saved[name] = Part(whole[box_of(start, size)], start, shape)
        start, size = random_boxes(rng, shape, 4)[rank]
        wanted[name] = Part(np.zeros(size, whole.dtype, order=rng.choice("CF")), start, shape)
    save_sharded(tmp_path, saved, layout)
    load_sharded(tmp_path, wanted, layout)
    for name, part in wanted.items():
        assert same(part.tensor, wholes[name][box_of(part.start, part.tensor.shape)])
    assert_holds(tmp_path, wholes)
    for name, tensor in read_index(tmp_path)["tensors"].items():
        assert sum(math.prod(part["shape"]) for part in tensor["parts"]) == wholes[name].size


@pytest.mark.ranks(4)
def test_kinds_of_entries_mix_and_an_empty_part_may_start_past_the_end(tmp_path):
    rank, layout, whole = orthostrat.get_rank(), Layout({"tp": 4}), noise((5, 3))
    rows = np.array_split(whole, 4)[rank]
    entries = {
        "chunked": Part(whole[2 * rank : 2 * rank + 2], np.array([2 * rank, 0]), [5, 3]),
        "mixed": (rows, ("tp", None)) if rank else Part(rows, (0, 0), (5, 3)),
        "plain": whole if rank else Part(whole, (0, 0), (5, 3)),
    }
    save_sharded(tmp_path, entries, layout)
    assert_holds(tmp_path, dict.fromkeys(entries, whole))


def test_the_check_of_a_cover_agrees_with_counting():
    rng, outcomes = random.Random(0), set()
    for _ in range(1500):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randrange(5)))
        boxes = random_boxes(rng, shape, rng.randint(1, 9))
        # Moving a box, or swapping it for another, may keep the volume.
        for _ in range(rng.randrange(3)):
            start, size = boxes.pop(rng.randrange(len(boxes)))
            moved = tuple(max(0, at + rng.choice([0, 0, 1, -1])) for at in start), size
            boxes.append(rng.choice([moved, rng.choice(random_boxes(rng, shape, 3))]))
        excess = np.zeros([length + 2 for length in shape], int)
        excess[box_of([0] * len(shape), shape)] -= 1
        for box in boxes:
            excess[box_of(*box)] += 1
        index = find_miscovered(shape, boxes)
        assert not excess.any() if index is None else min(index, default=0) >= 0 and excess[index]
        outcomes.add(index is None)
    assert outcomes == {False, True}


def test_a_cover_need_not_be_cut_by_whole_lines_and_may_have_many_dimensions():
    pinwheel = [((0, 0), (1, 2)), ((0, 2), (2, 1)), ((2, 1), (1, 2)), ((1, 0), (2, 1))]
    assert find_miscovered((3, 3), pinwheel) == (1, 1)
    assert find_miscovered((3, 3), [*pinwheel, ((1, 1), (1, 1))]) is None
    boxes = random_boxes(random.Random(0), shape := (2,) * 56, 60)
    assert find_miscovered(shape, boxes) is None
    assert find_miscovered(shape, [box for box in boxes if 0 not in box[1]][1:])


@pytest.mark.ranks(2)
def test_parts_that_do_not_fit_together_are_refused_on_every_rank(tmp_path):
    rank, top = orthostrat.get_rank(), Part(np.ones((2, 3)), (0, 0), (5, 3))
    save_sharded(tmp_path, {"w": np.ones(1)}, PAIR)
    rest = np.ones((3, 3))
    for other, error, text in [
        (Part(np.ones((4, 3)), (1, 0), (5, 3)), CheckpointError, r"'w' overlap at \(1, 0\)"),
        (Part(rest, (1, 0), (5, 3)), CheckpointError, r"'w' overlap|element \(4, 0\) of 'w'"),
        (Part(rest[1:], (3, 0), (5, 3)), CheckpointError, r"element \(2, 0\) of 'w'"),
        (Part(rest[:, 1:], (2, 0), (5, 3)), CheckpointError, r"element \(., 2\) of 'w'"),
        (Part(rest, (2, 0), (6, 3)), CheckpointError, r"'w' has the full shape \(6, 3\), but"),
        (Part(rest.view(int), (2, 0), (5, 3)), CheckpointError, "'w' is float64 on rank 0, but"),
        (rest, CheckpointError, r"'w' has the shape \(3, 3\), but \(5, 3\)"),
        (np.ones((5, 3)), CheckpointError, "'w' overlap"),
        (Part(rest, (3, 0), (5, 3)), ValueError, "'w'.* does not fit into the full shape"),
        (Part(rest, (-1, 0), (5, 3)), ValueError, "'w'.* does not fit into the full shape"),
        (Part(rest, (2,), (5, 3)), ValueError, "'w'.* differ in their numbers of dimensions"),
        (Part(rest, (2, 0), (2**40, 2**40)), ValueError, "'w'.* there can be no tensor"),
        (Part(rest, 2, (5, 3)), TypeError, "'w'.* its start must be a tuple"),
        (Part(rest, (2, 0), (5.0, 3)), TypeError, "'w'.* its full shape must be a tuple"),
        ({"exp_avg": rest}, TypeError, "'w'.* it is a dict"),
        (None, TypeError, "'w'"),
    ]:
        with pytest.raises(error, match=text):
            save_sharded(tmp_path, {"w": other if rank else top}, PAIR)
    with pytest.raises(CheckpointError, match=r"'w' has the shape \(2,\) on rank 1, .* use Part"):
        save_sharded(tmp_path, {"w": np.ones(1 + rank)}, PAIR)
    assert_holds(tmp_path, {"w": np.ones(1)})

    target = Part(np.zeros(1), (0,), (1 + rank,))
    with pytest.raises(CheckpointError, match=r"'w' has the full shape \(2,\), but \(1,\) in"):
        load_sharded(tmp_path, {"w": target}, PAIR)
    assert not target.tensor.any()

    context = ParallelContext(strategy_ckpt_save_file=str(tmp_path / "strategy.json"))
    with pytest.raises(TypeError, match=r"'w'.* a strategy file holds placements"):
        context.save_strategy({"w": top}, PAIR)


@pytest.mark.ranks(2)
def test_a_buffer_that_differs_is_saved_once_one_rank_alone_names_it(tmp_path):
    rank = orthostrat.get_rank()
    state = {"weight": np.ones(3), "running_mean": np.full(3, 5.0 + rank)}
    with pytest.raises(CheckpointError, match=r"'running_mean' differs .* on one rank only"):
        save_sharded(tmp_path, state, PAIR)
    save_sharded(tmp_path, {"weight": state["weight"]} if rank else state, PAIR)
    load_sharded(tmp_path, state, PAIR)
    assert state["running_mean"].tolist() == [5] * 3


@pytest.mark.ranks(2)
def test_a_missing_name_is_filled_only_through_a_tie(tmp_path):
    rank, whole = orthostrat.get_rank(), noise((3, 3))
    save_sharded(tmp_path, {"embed": whole, "empty": whole[:1]}, PAIR)
    own, other = np.zeros_like(whole), np.zeros_like(whole)
    for head in (other, own.T, Part(own[:1], (0, 0), (3, 3))):
        with pytest.raises(CheckpointError, match="has no tensor 'head'"):
            load_sharded(tmp_path, {"head": head if rank else own, "embed": own}, PAIR)
    with pytest.raises(CheckpointError, match="has no tensor 'head'"):
        load_sharded(tmp_path, {"head": own, "tail": own}, PAIR)
    assert not own.any()
    row = other[: 1 - rank], ("tp", None)
    load_sharded(tmp_path, {"head": own[:], "embed": own, "empty": row, "alias": row}, PAIR)
    assert same(own, whole)
    assert same(row[0], whole[: 1 - rank])


def test_tied_names_that_differ_in_the_checkpoint_are_refused(tmp_path):
    whole, own = noise(9000), np.zeros(9000, "float32")
    save_sharded(tmp_path, {"a": whole, "b": whole, "c": np.append(whole[:-1], whole[0])}, ALONE)
    with pytest.raises(CheckpointError, match="'a' and 'c' are one tensor, but differ in"):
        load_sharded(tmp_path, dict.fromkeys("abc", own), ALONE)
    assert not own.any()
    load_sharded(tmp_path, dict.fromkeys("ab", own), ALONE)
    assert same(own, whole)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("saved", FLOATS)
def test_a_cast_rounds_as_numpy_does(saved, tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 50, 7)) * 10.0 ** np.arange(-9, 12, 3)
    values[0, 0, :3] = np.inf, -0.0, 65520
    wholes = values.astype("float32").astype(saved)
    save_sharded(tmp_path, dict(zip("abc", wholes, strict=True)), ALONE)
    for dtype in FLOATS:
        found = np.zeros((3, 50, 14), dtype)[:, :, ::2]
        targets = {"a": found[0], "b": found[1], "c": np.zeros((50, 7), dtype)}
        load_sharded(tmp_path, targets, ALONE, cast=True)
        assert same(np.stack(list(targets.values())), wholes.astype("float32").astype(dtype))


@on_standin(1)
def test_a_cast_of_several_chunks_reaches_a_device(backend, tmp_path):
    whole = (np.arange(CHUNK_BYTES // 2 + 9) % 251).astype(ml_dtypes.bfloat16)
    save_sharded(tmp_path, {"w": whole}, ALONE)
    target = backend.tensor(np.zeros(whole.size - 1, "float32"))
    load_sharded(tmp_path, {"w": Part(target, (1,), whole.shape)}, ALONE, cast=True)
    assert same(backend.numpy(target), whole[1:].astype("float32"))


def test_a_type_is_converted_only_on_request_and_only_between_wide_floats(tmp_path):
    eighth = np.ones(2, ml_dtypes.float8_e4m3fn)
    save_sharded(tmp_path, {"f": np.ones(2), "i": np.ones(2, int), "e": eighth}, ALONE)
    with pytest.raises(CheckpointError, match=r"'f' is float32, but float64 .* pass cast=True"):
        load_sharded(tmp_path, {"f": np.zeros(2, "float32")}, ALONE)
    for name, dtype in [("f", int), ("i", float), ("i", "int32"), ("e", float)]:
        with pytest.raises(CheckpointError, match=f"'{name}' is .* cast converts only between"):
            load_sharded(tmp_path, {name: np.zeros(2, dtype)}, ALONE, cast=True)
