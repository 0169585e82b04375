"""A set is refused wherever order counts, and accepted wherever it does not."""

import numpy as np
import pytest

import orthostrat
from orthostrat import DPGroup, Layout, MPGroup, ParallelContext, PPGroup, StrategyGroupBase

pytestmark = pytest.mark.usefixtures("no_job")
each_kind = pytest.mark.parametrize("kind", [set, frozenset])

AXES = [("dp", 2), ("mp", 2)]
GRID = Layout(AXES)


def refused(*calls):
    for call in calls:
        with pytest.raises(TypeError, match=r"definite order, which a (frozen)?set does not have"):
            call()


def check_strategy_classes(module, kind):
    """In a job of two ranks."""
    strategy, pair = (
        module.OrthogonalStrategy,
        [("dp", 2, module.DPGroup), ("mp", 1, module.MPGroup)],
    )
    refused(
        lambda: strategy(kind(pair)),
        lambda: strategy(pair, {"all": kind(["dp", "mp"])}),
        lambda: strategy(pair, strategy_rank_list=kind([0, 1])),
        lambda: strategy.from_layout(Layout({"dp": 2, "mp": 1}), {"all": kind(["dp", "mp"])}),
        lambda: module.PPGroup([kind([0, 1])]),
        lambda: module.StrategyGroupBase(kind([(0,), (0, 1)])),
    )
    assert module.DPGroup([kind([1, 0])]).group.ranks == [0, 1]


@each_kind
def test_layouts(kind):
    refused(
        lambda: Layout(kind(AXES)),
        lambda: Layout(AXES, kind(range(4))),
        lambda: Layout({"dp": 4}).split("dp", kind(AXES)),
    )
    for call in [
        lambda: GRID.select(dp=kind([0, 1])),
        lambda: GRID.groups(kind(["dp", "mp"])),
        lambda: GRID.fuse("all", kind(["dp", "mp"])),
        lambda: GRID.place(kind("abcd")),
    ]:
        with pytest.raises(TypeError, match="set"):
            call()
    assert Layout(kind([("dp", 1)]), kind([3])) == Layout({"dp": 1}, [3])
    assert Layout(dict(AXES).items(), dict.fromkeys(range(4)).keys()) == GRID


@each_kind
def test_strategies(kind):
    orthostrat.init("dry", rank=1, world_size=2)
    check_strategy_classes(orthostrat, kind)
    build = ParallelContext(parallel_mode="data_parallel").build_strategy
    refused(
        lambda: MPGroup([kind([0, 1])], keep_order=True),
        lambda: StrategyGroupBase(kind([(0, 1), (1, 0)])),
        lambda: build({"all": kind(["dp", "mp"])}),
        lambda: build(ranks=kind([0, 1])),
        lambda: orthostrat.new_group(kind([0, 1]), keep_order=True),
        lambda: orthostrat.get_group().all_gather(np.zeros(3), np.zeros(2), counts=kind([1, 2])),
    )
    assert orthostrat.new_group(kind([1, 0])).ranks == [0, 1]
    for rows in (DPGroup, PPGroup):
        assert rows(kind([(0,), (1,)])).group.ranks == [1]


@each_kind
def test_tensors_and_placements(kind, tmp_path):
    class Hashable(np.ndarray):
        __hash__ = object.__hash__

    world, tensors = orthostrat.get_group(), kind(np.zeros(2).view(Hashable) for _ in range(2))
    grid = Layout({"dp": 1, "mp": 1})
    refused(
        lambda: ParallelContext().broadcast_parameters(tensors, world),
        lambda: orthostrat.save_sharded(tmp_path, {"w": (np.zeros(2), (kind(grid.names),))}, grid),
    )
    with pytest.raises(TypeError, match="set"):
        world.all_gather(tensors, np.zeros(2))


@each_kind
def test_torchs_counts(kind):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    from orthostrat.torch import all_to_all, exchange_counts
    from orthostrat.torch._process_group import ProcessGroup

    orthostrat.init("dry", rank=0, world_size=2)
    world, x, counts = orthostrat.get_group(), torch.zeros(3), kind([2, 1])
    refused(
        lambda: exchange_counts(counts, world),
        lambda: all_to_all(x, world, counts=[2, 1], out_counts=counts),
        lambda: ProcessGroup(world).all_to_all_single(x, x.clone(), [2, 1], counts),
    )


@pytest.mark.parametrize("kind", [set, pytest.param(frozenset, marks=pytest.mark.slow)])
@pytest.mark.ranks(2)
def test_paddles_classes(kind):
    pytest.importorskip("paddle", reason="paddlepaddle is not installed")
    from support.paddle_jobs import start_paddle

    import orthostrat.paddle as adapter

    start_paddle()
    check_strategy_classes(adapter, kind)
    topology = adapter.CommunicateTopology
    refused(
        lambda: topology(kind(["dp", "mp"]), [2, 1]),
        lambda: topology(["dp", "mp"], kind([2, 1])),
        lambda: topology(["dp", "mp"], [2, 1]).get_fused_ranks(kind(["dp", "mp"])),
    )
