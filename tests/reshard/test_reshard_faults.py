"""Reshard refuses bad input on every rank before any tensor changes, and outlives no failure."""

import itertools
import random

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.checkpoints import ALONE
from support.devices import on_standin
from support.jobs import die, sync_ranks

import orthostrat
from orthostrat import (
    CheckpointError,
    Layout,
    MismatchError,
    Part,
    PeerLostError,
    Reshard,
    StrategyError,
)

TP = Layout({"tp": 3})


def refusals(rank):
    """The error and its text, the source's "w", the target's "w", and other arguments."""

    def rows(*starts, length=2, shape=(6, 4), dtype="float32"):
        return Part(np.ones((length, shape[1]), dtype), (starts[rank], 0), shape)

    def good(**options):
        return rows(0, 2, 4, **options)

    def only(culprit, odd, usual):
        return odd if rank == culprit else usual

    frozen = np.ones((6, 4), "float32")
    frozen.flags.writeable = False
    shared = np.ones((6, 4), "float32")
    bad = CheckpointError
    for side, broken, text in itertools.chain.from_iterable(
        [
            (side, rows(0, 1, 4), r"'w' overlap at \(1, 0\)"),
            (side, rows(0, 0, 4), r"no rank holds the element \(2, 0\) of 'w'"),
            (side, only(2, None, (np.ones((2, 4), "float32"), ("tp", None))), "no rank holds.*'w'"),
            (side, good(shape=only(1, (7, 4), (6, 4))), r"'w' has the full shape \(7, 4\)"),
            (side, good(dtype=only(2, "int32", "float32")), "'w' is float32 .* int32 on rank 2"),
        ]
        for side in ("source", "target")
    ):
        pair = (broken, good()) if side == "source" else (good(), broken)
        yield bad, f"in the {side}, .*{text}", *pair, {}
    yield bad, r"'w' .* \(6, 5\) in the target, but \(6, 4\) in", good(), good(shape=(6, 5)), {}
    yield bad, r"'w' .* \(24,\) in the target", good(), np.ones(24, "float32"), {}
    yield bad, "'w' is float16, but float32 .* cast=True", good(), good(dtype="float16"), {}
    yield bad, "'w' is int32, .* converts only", good(), good(dtype="int32"), {"cast": True}
    yield bad, "wants 'w', which the source lacks", None, only(1, shared, None), {}
    yield bad, "different arguments to Reshard: 'cast'", good(), good(), {"cast": rank == 1}
    other = only(0, Layout({"dp": 3}), TP)
    yield bad, "'target_layout' differs", good(), good(), {"target_layout": other}
    pair = Layout({"tp": 2})
    yield StrategyError, "source.*rank 2", good(), good(), {"source_layout": pair}
    yield (
        StrategyError,
        "the target has 'sound' on rank [12]",
        good(),
        shared,
        {"target_layout": ALONE},
    )
    yield ValueError, "in the target, .*'w'.* read-only", good(), only(1, frozen, shared), {}
    yield TypeError, "in the source, .*'w'", only(2, "text", good()), good(), {}
    moved = Part(shared[:2], (2 * rank, 0), (6, 4))
    yield ValueError, "'w' of the target shares memory with 'w' of the source", moved, shared, {}


@pytest.mark.ranks(3)
def test_bad_input_is_refused_by_name_on_every_rank():
    rank = orthostrat.get_rank()
    sound = np.zeros(3)
    for kind, text, given, wanted, options in refusals(rank):
        source = {"sound": np.ones(3)} | ({} if given is None else {"w": given})
        target = {"sound": sound} | ({} if wanted is None else {"w": wanted})
        options = {"source_layout": TP, "target_layout": TP} | options
        with pytest.raises(kind, match=text):
            Reshard(source=source, target=target, **options)
        assert not sound.any()
    with Reshard({"sound": np.ones(3)} if rank == 0 else {}, TP, {"sound": sound}, TP) as reshard:
        reshard.run()
    assert sound.all()


@pytest.mark.ranks(3)
def test_a_source_with_two_values_for_an_element_is_refused():
    rank, found = orthostrat.get_rank(), np.zeros(6)
    odd = np.full(6, 1.0 + (rank == 2))
    stages = [{"embed": np.ones(6)}, {}, {"head": odd}][rank]
    tied = {"embed": found, "head": found}
    for source, target, text in [
        (
            {"w": odd, "unwanted": np.full(1, rank)},
            {"w": found},
            "'w' differs between ranks 0 and 2",
        ),
        (
            stages,
            tied,
            "'embed' and 'head' are one tensor in the target, but have different values",
        ),
    ]:
        odd[:], found[:] = 1 + (rank == 2), 0
        with Reshard(source, TP, target, TP) as reshard:
            for _ in range(2):
                with pytest.raises(CheckpointError, match=text):
                    reshard.run()
            assert not found.any()
            odd[:] = 1
            reshard.run()
        assert (found == 1).all()
    with pytest.raises(CheckpointError, match="differ in their types or cuts"):
        Reshard({"embed": odd, "head": (odd[:2], ("tp",))}, TP, tied, TP)


def test_arguments_of_the_wrong_kind():
    with pytest.raises(TypeError, match=r"target_layout must be .* Layout, not dict"):
        Reshard({}, ALONE, {}, {"dp": 1})
    with pytest.raises(TypeError, match=r"in the source, .* is list"):
        Reshard([], ALONE, {}, ALONE)
    with pytest.raises(CheckpointError, match=r"the nearest name is 'model.norm'"):
        Reshard({"model.norm": np.ones(1)}, ALONE, {"module.norm": np.ones(1)}, ALONE)
    with pytest.raises(CheckpointError, match="the target is empty on every rank"):
        Reshard({"w": np.ones(1)}, ALONE, {}, ALONE)


def test_targets_that_share_memory_are_refused():
    """Views that share an element always are, and few others."""
    rng, refused_needlessly, apart = random.Random(0), 0, 0

    def draw_view(memory):
        starts = [rng.randrange(n) for n in memory.shape]
        index = [slice(at, rng.randint(at + 1, 6), rng.choice([1, 1, 1, 2])) for at in starts]
        view = memory[tuple(index)].transpose(rng.sample(range(3), 3))
        return view[:: rng.choice([1, 1, -1])]

    for _ in range(600):
        memory = np.zeros((3, 4, 6), "int16")
        target = {"a": draw_view(memory), "b": draw_view(memory)}
        if target["a"].__array_interface__ == target["b"].__array_interface__:
            continue
        source = {name: np.ones(view.shape, "int16") for name, view in target.items()}
        shares = np.shares_memory(*target.values())
        apart += not shares
        try:
            Reshard(source, ALONE, target, ALONE).close()
        except ValueError as error:
            refusal = str(error)
        else:
            assert not shares
            continue
        assert "of the target shares memory with" in refusal
        refused_needlessly += not shares
    assert refused_needlessly < apart / 10


@pytest.mark.ranks(3)
def test_a_run_is_refused_if_a_tensor_has_changed_its_form():
    rank = orthostrat.get_rank()
    given, sound, tied = Part(np.ones(2), (2 * rank,), (6,)), np.zeros(6), np.zeros(6)
    twin = Part(tied, (0,), (6,))
    source, target = {"sound": given, "w": given}, {"sound": sound, "twin": twin}
    target["w"] = Part(tied, (0,), (6,))
    with Reshard(source, TP, target, TP) as reshard:
        for part, tensor, kind, text in [
            (given, np.ones(2, "float32"), CheckpointError, "'sound' of the source has changed"),
            (twin, np.zeros(6), CheckpointError, "'twin' of the target was tied or untied"),
            (given, sound[:2], ValueError, "'sound' of the target shares memory"),
        ]:
            before, part.tensor = part.tensor, tensor if rank == 1 else part.tensor
            with pytest.raises(kind, match=text):
                reshard.run()
            part.tensor = before
            assert not sound.any()
        reshard.run()
    assert sound.all()
    assert tied.all()


@pytest.mark.ranks(3)
def test_ranks_that_make_different_calls_are_told(tmp_path):
    rank, found = orthostrat.get_rank(), np.zeros((2, 3))
    one, other = (Reshard({"w": (np.ones(1), ("tp",))}, TP, {"w": out}, TP) for out in found)
    with pytest.raises(CheckpointError, match="ranks 0 and 2 ran different Reshards"):
        (other if rank == 2 else one).run()
    with pytest.raises(MismatchError, match=r"called Reshard.run, but rank 1 called save_sharded"):
        orthostrat.save_sharded(tmp_path, {}, TP) if rank == 1 else one.run()
    if rank == 0:
        one.close()
    with pytest.raises(ValueError, match="this Reshard is closed"):
        one.run()
    assert not found.any()
    other.run()
    assert found[1].all()


@on_backends(3, only=["shm", "standin"], may_die=[1])
def test_a_rank_that_dies_in_a_run_is_named(backend):
    source = {"w": (backend.tensor(np.ones(2)), ("tp",))}
    with Reshard(source, TP, {"w": backend.tensor(np.zeros(6))}, TP) as reshard:
        reshard.run()
        sync_ranks()
        if orthostrat.get_rank() == 1:
            reshard._copy = lambda tensors: die()
        with pytest.raises(PeerLostError) as caught:
            reshard.run()
    assert caught.value.culprits == [1]


@on_standin(3)
def test_faults_on_one_gpu_end_the_run_on_all(backend):
    rank = orthostrat.get_rank()
    source = {"w": (backend.tensor(np.ones(2)), ("tp",))}
    target = {"w": backend.tensor(np.zeros(6))}
    if rank == 1:
        standin.plant_error("cuMemAlloc_v2", 2, times=2)
    with pytest.raises(MemoryError):
        Reshard(source, TP, target, TP)
    with Reshard(source, TP, target, TP) as reshard:
        stream = standin.Stream(backend.device)
        with stream, standin.capture(stream) as graph, pytest.raises(ValueError, match="capture"):
            reshard.run()
        graph.destroy()
        reshard.run()
        sync_ranks()
        if rank == 1:
            standin.plant_error("cuMemcpyDtoDAsync_v2", 1)
        with pytest.raises(orthostrat.BackendError if rank == 1 else PeerLostError):
            reshard.run()
