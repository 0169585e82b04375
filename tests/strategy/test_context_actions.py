"""What the settings do to strategies, batches and parameters."""

import ml_dtypes
import numpy as np
import pytest
from support.backends import on_backends

import orthostrat
from orthostrat import (
    BackendError,
    DPGroup,
    Layout,
    MPGroup,
    ParallelContext,
    PPGroup,
    StrategyError,
)

pytestmark = pytest.mark.usefixtures("no_job")


def build(mode, *arguments, stages=1, **options):
    context = ParallelContext(pipeline_stages=stages)
    if mode:
        context.parallel_mode = mode
    return context.build_strategy(*arguments, **options)


def test_the_mode_and_the_stages_decide_the_layout():
    orthostrat.init("dry", rank=5, world_size=8)
    assert build("stand_alone").layout == Layout({"pp": 1, "dp": 1, "mp": 1}, [5])
    assert build("stand_alone", mp=1).group("dp").ranks == [5]
    assert build("data_parallel").layout == Layout({"pp": 1, "dp": 8, "mp": 1})
    for mode in ("hybrid_parallel", "semi_auto_parallel"):
        assert build(mode, mp=2).layout == Layout({"pp": 1, "dp": 4, "mp": 2})
        assert build(mode, dp=2, mp=-1).layout == Layout({"pp": 1, "dp": 2, "mp": 4})
        assert build(mode, stages=2, mp=2, ep=2).layout == Layout(
            {"pp": 2, "dp": 1, "ep": 2, "mp": 2}
        )
    strategy = build("hybrid_parallel", {"model": iter(["pp", "mp"])}, stages=2, mp=2)
    kinds = [type(strategy.strategy_group(axis)) for axis in ("pp", "dp", "mp")]
    assert kinds == [PPGroup, DPGroup, MPGroup]
    assert strategy.strategy_group("pp").stage == 5 // 4
    assert strategy.fused_strategy_group("model").group.ranks == [0, 1, 4, 5]


def test_only_a_job_of_one_rank_needs_no_mode(tmp_path):
    path = tmp_path / "strategy.json"
    alone = ParallelContext(strategy_ckpt_save_file=path).build_strategy().layout
    assert alone == Layout({"pp": 1, "dp": 1, "mp": 1})
    orthostrat.shutdown()
    orthostrat.init("dry", rank=1, world_size=2)
    for settings, degrees in [({}, {}), ({}, {"dp": 1}), ({"strategy_ckpt_load_file": path}, {})]:
        context = ParallelContext(**settings)
        with pytest.raises(StrategyError, match="is not set, so each of the job's 2 ranks would"):
            context.build_strategy(**degrees)
        context.parallel_mode = "stand_alone"
        assert context.build_strategy(**degrees).group("dp").ranks == [1]


def test_device_num_and_global_rank_are_the_jobs_until_they_are_set(monkeypatch):
    context = ParallelContext()
    monkeypatch.setenv("RANK", "5")
    with pytest.raises(BackendError, match="RANK is set but WORLD_SIZE is not"):
        assert context.global_rank
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert (context.global_rank, context.device_num, orthostrat.is_initialized()) == (5, 8, False)
    orthostrat.init("dry", rank=2, world_size=3)
    assert (context.global_rank, orthostrat.get_auto_parallel_context("device_num")) == (2, 3)
    assert context == ParallelContext()


def test_ranks_reorders_the_cells():
    orthostrat.init("dry", rank=0, world_size=4)
    for keep_order, row in [(False, [0, 2]), (True, [2, 0])]:
        strategy = build("hybrid_parallel", mp=2, ranks=[2, 0, 3, 1], keep_order=keep_order)
        assert strategy.strategy_group("mp").group.ranks == row


@pytest.mark.parametrize(("size", "rank", "row"), [(8, 5, [5, 7]), (8, 0, [0, 2]), (4, 0, [0])])
def test_without_a_launcher_device_num_and_global_rank_start_the_job(size, rank, row):
    context = ParallelContext(
        parallel_mode="semi_auto_parallel", pipeline_stages=2, device_num=size, global_rank=rank
    )
    assert context.build_strategy(mp=2).group("dp").ranks == row
    assert (orthostrat.get_rank(), orthostrat.get_world_size()) == (rank, size)
    with pytest.raises(BackendError, match="nothing tells which processes make up this job"):
        orthostrat.get_group().barrier()


@pytest.mark.ranks(2)
def test_ranks_started_by_hand_rendezvous_through_their_settings(monkeypatch, tmp_path):
    rank = orthostrat.get_rank()
    orthostrat.shutdown()
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("ORTHOSTRAT_STORE", str(tmp_path))
    context = ParallelContext(parallel_mode="data_parallel", device_num=2, global_rank=1 - rank)
    assert context.build_strategy().group("dp").all_gather_object(rank) == [1, 0]


def test_a_large_job_is_not_listed():
    context = ParallelContext(
        parallel_mode="hybrid_parallel", device_num=3 << 29, global_rank=5, pipeline_stages=3
    )
    assert context.build_strategy(mp=2).group("pp").ranks == [5 + (n << 29) for n in range(3)]


@pytest.mark.parametrize(
    ("mode", "options", "text"),
    [
        (None, {"stages": 2}, "pipeline_stages asks for pp=2, which parallel_mode 'stand_alone'"),
        (None, {"dp": 8}, "dp=8, .* set parallel_mode to 'data_parallel'"),
        (None, {"ranks": [0]}, "takes no ranks"),
        ("data_parallel", {"mp": 2}, "mp=2, .* set parallel_mode to 'hybrid_parallel'"),
        ("data_parallel", {"dp": 4}, "multiply to 4, but the number of ranks is 8"),
        ("hybrid_parallel", {"mp": 3}, "multiple of 3, but the number of ranks is 8"),
        ("hybrid_parallel", {"pp": 2}, "pp is 2, but pipeline_stages, which sets it, is 1"),
        ("hybrid_parallel", {"ranks": range(4)}, "must order all 8"),
    ],
)
def test_degrees_that_do_not_fit_are_refused(mode, options, text):
    orthostrat.init("dry", rank=0, world_size=8)
    with pytest.raises(StrategyError, match=text):
        build(mode, **options)


def test_settings_from_before_the_job_are_checked_when_they_are_used():
    context = ParallelContext(device_num=4)
    orthostrat.init("dry", rank=0, world_size=8)
    context.full_batch = True
    with pytest.raises(StrategyError, match="device_num is 4, but the job's size is 8"):
        context.build_strategy()


@pytest.mark.parametrize("rank", range(6))
def test_full_batch_decides_the_rows(rank):
    orthostrat.init("dry", rank=rank, world_size=6)
    strategy = build("hybrid_parallel", mp=2)
    for rows in (0, 2, 9, 11):
        batch = np.arange(rows)
        for among in (strategy, strategy.layout, strategy.group("dp")):
            own = batch[ParallelContext().batch_rows(rows, among)]
            assert own.tolist() == np.array_split(batch, 3)[rank // 2].tolist()
            assert ParallelContext(full_batch=True).batch_rows(rows, among) == slice(0, rows)


def test_batch_rows_refuses_what_is_no_count_or_no_group_of_this_rank():
    orthostrat.init("dry", rank=0, world_size=2)
    world, batch_rows = orthostrat.get_group(), ParallelContext().batch_rows
    for rows, group, error, text in [
        (4.0, world, TypeError, "number of rows, not float"),
        (-1, world, ValueError, "at least 0"),
        (4, "dp", TypeError, "must be a Group, not str"),
        (4, orthostrat.new_group([1]), ValueError, "not a member"),
        (4, orthostrat.Layout({"tp": 2}), StrategyError, "has no axis 'dp'"),
    ]:
        with pytest.raises(error, match=text):
            batch_rows(rows, group)


def parameters(rank):
    """No detour through float32 would keep these bits."""
    return [
        np.array([[1 + 2.0**-40 + rank, np.nan]]),
        np.array([2**60 + 1 + rank]),
        np.full(3, rank, ml_dtypes.bfloat16),
        np.zeros(0, "float32"),
    ]


@on_backends(4)
def test_parameter_broadcast_copies_the_first_replica(backend):
    rank, group = orthostrat.get_rank(), build("hybrid_parallel", mp=2).group("dp")
    for on, source in [(False, rank), (True, rank % 2), (None, rank % 2)]:
        tensors = [backend.tensor(array) for array in parameters(rank)]
        context = ParallelContext() if on is None else ParallelContext(parameter_broadcast=on)
        assert context.broadcast_parameters(iter(tensors), group) is (on is not False)
        assert [backend.numpy(tensor).tobytes() for tensor in tensors] == [
            array.tobytes() for array in parameters(source)
        ]


@pytest.mark.ranks(3)
def test_parameters_that_cannot_be_broadcast_are_named_on_every_rank_and_none_changes():
    world, context = orthostrat.get_group(), ParallelContext(parameter_broadcast=True)
    weight = np.full(2, world.rank)
    for odd, error, text in [
        ([np.zeros(3)], ValueError, r"tensor 1 is float64 of shape \(3,\) .* first member's is"),
        ([], ValueError, "there are 1 tensors, but the first member has 2"),
        ([np.zeros(4)[::2]], ValueError, "tensor 1 cannot be used: it is not C-contiguous"),
        ([np.frombuffer(bytes(16))], ValueError, "tensor 1 cannot be used: it is read-only"),
        ([None], TypeError, "tensor 1 cannot be used"),
    ]:
        with pytest.raises(error, match=f"group 'world': on rank 2, {text}"):
            context.broadcast_parameters(
                [weight, *(odd if world.rank == 2 else [np.zeros(2)])], world
            )
        assert weight[0] == world.rank
    context.broadcast_parameters({"weight": weight}, world)
    context.broadcast_parameters(alone := np.full(2, world.rank), world)
    assert [*weight, *alone] == [0] * 4


@pytest.mark.ranks(2)
def test_broadcast_parameters_with_tied_weights_and_names_in_another_order():
    world, broadcast = orthostrat.get_group(), ParallelContext().broadcast_parameters
    first = np.arange(8.0)
    for views in [
        lambda flat: [flat, flat],
        lambda flat: [flat[2:4], flat[:5], flat[4:], flat[:0], flat[:5]],
        lambda flat: [flat, flat.copy() if world.rank else flat],
    ]:
        tensors = views(first + 10 * world.rank)
        broadcast(tensors, world)
        assert list(map(list, tensors)) == list(map(list, views(first)))
    flat = first + 10 * world.rank
    for tied in ([flat[:4], flat[:4]], [flat[:4], flat[3:7]]):
        with pytest.raises(ValueError, match="rank 1, tensors 0 and 1 share memory, but the first"):
            broadcast(tied if world.rank else [flat[:4], flat[4:]], world)
    assert flat.tolist() == (first + 10 * world.rank).tolist()
    named = [("a", flat[:4]), ("b", flat[4:])]
    broadcast(dict(reversed(named) if world.rank else named), world)
    assert flat.tolist() == first.tolist()
