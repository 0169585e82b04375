"""Strategies as one rank sees them. A dry job plays that rank without peers."""

import gc
import math
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import little_address_space

import orthostrat
from orthostrat import (
    BackendError,
    DPGroup,
    Layout,
    MPGroup,
    OrthogonalStrategy,
    PPGroup,
    RankTable,
    ShardingGroup,
    StrategyError,
    StrategyGroupBase,
)

pytestmark = pytest.mark.usefixtures("no_job")

CUBE = [("dp", 2, DPGroup), ("mp", 2, MPGroup), ("pp", 2, PPGroup)]
GROUP_CLASSES = [StrategyGroupBase, DPGroup, MPGroup, ShardingGroup, PPGroup]


def play(rank, world_size):
    orthostrat.shutdown()
    orthostrat.init("dry", rank=rank, world_size=world_size)


def test_a_cube():
    play(6, 8)
    strategy = OrthogonalStrategy(CUBE, {"check": ["mp", "pp"]})
    assert strategy.layout == Layout({"dp": 2, "mp": 2, "pp": 2})
    assert strategy.coord._asdict() == {"dp": 1, "mp": 1, "pp": 0}
    for (name, _, kind), ranks in zip(CUBE, [[2, 6], [4, 6], [6, 7]], strict=True):
        axis = strategy.strategy_group(name=name)
        assert type(axis) is kind
        assert (axis.world_size, axis.group.ranks, axis.group.name) == (2, ranks, name)
        assert (axis.list_of_group, axis._rank) == ([axis.group], 6)
        assert strategy.rank_in_strategy(name) == ranks.index(6)
        assert strategy.group(name).id == axis.group.id
    check = strategy.fused_strategy_group("check")
    assert type(check) is StrategyGroupBase
    assert (check.group.name, check._list_of_ranks) == ("check", [[0, 1, 2, 3], [4, 5, 6, 7]])
    assert (strategy.group("mp", "pp").name, strategy.group().ranks) == ("mp+pp", [6])
    assert strategy.group("mp", "pp").id == check.group.id
    assert strategy.group("mp", "pp", channel="overlap").id != check.group.id
    assert repr(strategy) == f"OrthogonalStrategy({strategy.layout}, fused=['check'], rank=6)"
    assert repr(check) == f"StrategyGroupBase(world_size=4, group={check.group!r})"


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 3), min_size=3, max_size=3), st.booleans(), st.data())
def test_members_are_sorted_unless_the_order_is_kept(degrees, keep_order, data):
    size = math.prod(degrees)
    ranks = data.draw(st.permutations(range(size)) | st.just(range(size)[::-1]))
    rank = data.draw(st.sampled_from(ranks))
    play(rank, size)
    axes = [(name, degree, kind) for (name, _, kind), degree in zip(CUBE, degrees, strict=True)]
    strategy = OrthogonalStrategy(axes, {"f": ["pp", "dp"]}, ranks, keep_order=keep_order)
    grid, arrange = np.reshape(ranks, degrees), list if keep_order else sorted
    dp, mp, pp = np.argwhere(grid == rank)[0]
    for name, row in {"dp": grid[:, mp, pp], "mp": grid[dp, :, pp], "pp": grid[dp, mp]}.items():
        assert strategy.strategy_group(name).group.ranks == arrange(row)
        assert strategy.rank_in_strategy(name) == arrange(row).index(rank)
        assert strategy.group(name).ranks == list(row)
    fused = grid[:, mp].T.ravel()
    assert strategy.fused_strategy_group("f").group.ranks == arrange(fused)
    assert strategy.group("pp", "dp").ranks == list(fused)
    assert strategy.strategy_group("pp").stage == pp


def test_one_rank_of_a_large_job():
    play(5000, 16384)
    strategy = OrthogonalStrategy([("pp", 16, PPGroup), ("dp", -1, DPGroup), ("tp", 8, MPGroup)])
    assert strategy.coord == (4, 113, 0)
    assert strategy.strategy_group("tp").group.ranks == list(range(5000, 5008))
    assert strategy.strategy_group("dp").group.ranks == list(range(4096, 5120, 8))
    assert strategy.strategy_group("pp").group.ranks == list(range(904, 16384, 1024))


def test_nothing_is_listed_in_the_largest_job():
    size = 2**31 - 128
    play(size - 1, size)
    axes = [("dp", -1, DPGroup), ("pp", 16, PPGroup), ("mp", 8, MPGroup)]
    with little_address_space():
        strategy = OrthogonalStrategy(axes, {"replica": ["mp", "dp"]})
        ends = OrthogonalStrategy.from_layout(strategy.layout.select(pp=[0, -1], mp=[6, 7]))
    assert strategy.fused_strategy_group("replica").group.rank == size // 16 - 1
    assert ends.strategy_group("pp").rank_of_prev_stage == size - 121


def test_what_a_factory_is_given():
    class Subclass(MPGroup):
        def __init__(self, list_of_ranks):
            self.given = list_of_ranks
            super().__init__(list_of_ranks)

    play(0, 4)
    axes = [("a", 2, lambda rows: rows), ["b", 2, Subclass, "extra"]]
    strategy = OrthogonalStrategy(axes, strategy_rank_list=[1, 0, 3, 2], keep_order=True)
    rows, made = strategy.strategy_group("a"), strategy.strategy_group("b")
    assert (type(rows), rows) == (list, [[1, 3], [0, 2]])
    assert (type(made.given), made.given) == (RankTable, [[1, 0], [3, 2]])
    assert (made.group.ranks, made.group.name) == ([1, 0], "b")


def test_from_layout():
    class PaddleStyle(OrthogonalStrategy):
        def __init__(self, list_of_strategy, fused_strategy_dict, strategy_rank_list):
            self.mine = True
            super().__init__(list_of_strategy, fused_strategy_dict, strategy_rank_list)

    play(3, 4)
    layout = Layout({"pp": 1, "sharding": 1, "ep": 1, "mp": 1, "dp": 2, "tp": 2}, [3, 1, 0, 2])
    strategy = PaddleStyle.from_layout(layout, {"all": ["dp", "tp"]})
    assert (strategy.mine, strategy.layout) == (True, layout)
    kinds = [type(strategy.strategy_group(name)) for name in layout.names]
    assert kinds == [PPGroup, ShardingGroup, StrategyGroupBase, MPGroup, DPGroup, MPGroup]
    assert strategy.fused_strategy_group("all").group.ranks == [0, 1, 2, 3]
    assert OrthogonalStrategy.from_layout(layout, keep_order=True).rank_in_strategy("tp") == 0


def test_a_rank_outside_the_strategy():
    play(1, 4)
    strategy = OrthogonalStrategy([("dp", 2, DPGroup), ("pp", 1, PPGroup)], None, [0, 2])
    dp, pp = strategy.strategy_group("dp"), strategy.strategy_group("pp")
    assert (dp.group, dp.list_of_group, dp.world_size) == (None, [], 2)
    assert (pp.stage, pp.is_first_stage, pp.p2p_groups) == (None, False, (None,) * 4)
    for ask in lambda: strategy.coord, strategy.group, lambda: strategy.rank_in_strategy("dp"):
        with pytest.raises(StrategyError, match="rank 1 is"):
            ask()
    with pytest.raises(StrategyError, match="in no pipeline"):
        pp.send_forward(b"x", wrap=True)


def test_rows_may_intersect_or_differ_in_length():
    play(1, 4)
    rows = [[1, 0], range(1, 4), np.array([2])]
    base = StrategyGroupBase(rows)
    assert base._list_of_ranks is rows
    assert base.world_size == [2, 3, 1]
    assert base.group is base.list_of_group
    assert [group.ranks for group in base.group] == [[0, 1], [1, 2, 3]]
    assert DPGroup([[1, 0]], keep_order=True).group.ranks == [1, 0]
    for kind in GROUP_CLASSES[1:]:
        with pytest.raises(StrategyError, match=r"rank 1 is in 2 \w+ groups"):
            kind(rows)


def test_a_job_of_one_rank_needs_no_set_up():
    strategy = OrthogonalStrategy([("dp", -1, DPGroup), ("pp", 1, PPGroup)])
    values = np.array([1.0, 2.0])
    strategy.connect()
    strategy.strategy_group("dp").group.all_reduce(values)
    assert (strategy.rank_in_strategy("dp"), values.tolist()) == (0, [1, 2])


REFUSED = {
    r"\(dp=2, mp=2\) multiply to 4, but the job's size is 8": lambda: OrthogonalStrategy(CUBE[:2]),
    "multiply to 8, but the number of ranks is 2": lambda: OrthogonalStrategy(CUBE, {}, [0, 1]),
    "multiple of 3, but the job's size is 8": lambda: OrthogonalStrategy(
        [("dp", -1, DPGroup), ("mp", 3, MPGroup)]
    ),
    "axis 'dp' is repeated": lambda: OrthogonalStrategy(CUBE[:1] * 3),
    "'d p' cannot name an axis": lambda: OrthogonalStrategy([("d p", 8, DPGroup)]),
    "rank 0 is repeated": lambda: OrthogonalStrategy(CUBE[:1], None, [0, 0]),
    "rank 8 is outside the job": lambda: OrthogonalStrategy([("a", 2, list)], None, [8, 0]),
    r"0 to 7: the degrees \(a=5, b=2\) multiply to 10": lambda: DPGroup(
        Layout({"a": 5, "b": 2}).groups("b")
    ),
    "there is no axis 'tp'": lambda: OrthogonalStrategy(CUBE, {"f": ["tp"]}),
    "axis 'mp' is repeated": lambda: OrthogonalStrategy(CUBE, {"f": ["mp", "mp"]}),
    "not the string 'mp'": lambda: OrthogonalStrategy(CUBE, {"f": "mp"}),
    "there is no axis 'f'": lambda: OrthogonalStrategy(CUBE, {"f": []}).strategy_group("f"),
    "there is no axis 'g'": lambda: OrthogonalStrategy(CUBE).rank_in_strategy("g"),
    "there is no axis 'h'": lambda: OrthogonalStrategy(CUBE).group("dp", "h"),
    r"no fusion 'dp'; the fusions are \['f'\]": lambda: OrthogonalStrategy(
        CUBE, {"f": []}
    ).fused_strategy_group("dp"),
    "has no rows": lambda: StrategyGroupBase([]),
    "row 1 of list_of_ranks: .*at least one rank": lambda: DPGroup([[0], []]),
    "row 1 of list_of_ranks: rank 2 is repeated": lambda: DPGroup([[0, 1], [2, 2]]),
    "row 1 of list_of_ranks: rank 8 is outside": lambda: DPGroup([[0, 1], [2, 8]]),
    "rank 0 is in no pipeline": lambda: PPGroup([[1, 2]]),
}
MISTYPED = {
    r"\(name, degree, factory\).* not \('dp', 8\)": lambda: OrthogonalStrategy([("dp", 8)]),
    "callable factory": lambda: OrthogonalStrategy([("dp", 8, None)]),
    "must map names to lists": lambda: OrthogonalStrategy(CUBE, ["mp"]),
    "channel must be a str": lambda: OrthogonalStrategy(CUBE).group("dp", channel=1),
    "must be orthostrat.Layout": lambda: OrthogonalStrategy.from_layout({"dp": 8}),
    "list of lists, but row 0 is 0": lambda: DPGroup([0, 1]),
    "rank must be an integer": lambda: DPGroup([[0.0]]),
}


@pytest.mark.parametrize("message", REFUSED | MISTYPED)
def test_bad_input_is_refused(message):
    play(0, 8)
    with pytest.raises(StrategyError if message in REFUSED else TypeError, match=message):
        (REFUSED | MISTYPED)[message]()


def test_no_factory_runs_for_a_bad_strategy():
    play(0, 2)
    calls = []
    with pytest.raises(StrategyError):
        OrthogonalStrategy([("dp", 2, calls.append)], {"f": ["tp"]})
    assert calls == []


USES = {
    StrategyGroupBase: ["group", "world_size", "random_states_tracker", "add_random_seed('a', 1)"],
    PPGroup: ["stage", "p2p_groups", "embedding_group", "send_forward(b'x')", "exchange()"],
    OrthogonalStrategy: [
        *["layout", "coord", "connect()", "group('a')", "strategy_group('a')"],
        *["fused_strategy_group('a')", "rank_in_strategy('a')"],
    ],
}


@pytest.mark.parametrize("kind", USES)
def test_use_before_init(kind):
    blank = kind.__new__(kind)
    assert repr(blank) == f"<{kind.__name__}, not initialised>"
    for use in USES[kind]:
        with pytest.raises(StrategyError, match=f"{kind.__name__} is not initialised"):
            eval(f"blank.{use}")


def test_a_second_init_replaces_everything_or_nothing():
    play(1, 8)
    strategy, pp = OrthogonalStrategy(CUBE, {"f": ["dp"]}), PPGroup([[0, 1]])
    pp.add_random_seed("a", 1)
    with pytest.raises(ZeroDivisionError):
        strategy.__init__([("x", 8, lambda rows: 1 / 0)])
    with pytest.raises(StrategyError):
        pp.__init__([[2, 3]])
    assert (strategy.coord, pp.stage, pp.group.ranks) == ((0, 0, 1), 1, [0, 1])
    strategy.__init__([("x", 8, DPGroup)])
    pp.__init__([[1]])
    assert (strategy.coord, pp.stage, pp.rank_of_prev_stage) == ((1,), 0, None)
    assert pp.random_states_tracker.get_states_tracker() == {}
    with pytest.raises(StrategyError, match="no fusion"):
        strategy.fused_strategy_group("f")


def test_init_from_inside_a_call():
    class Meddling(str):
        def __hash__(self):
            strategy.__init__([("x", 8, DPGroup)])
            return super().__hash__()

    play(0, 8)
    strategy = OrthogonalStrategy(CUBE, {"f": ["dp"]})
    assert strategy.fused_strategy_group(Meddling("f")).group.ranks == [0, 4]
    assert strategy.layout.names == ("x",)


@pytest.mark.parametrize("restart", [False, True])
def test_use_after_shutdown(restart):
    strategy = OrthogonalStrategy([("pp", 1, PPGroup)])
    pp = strategy.strategy_group("pp")
    orthostrat.shutdown()
    if restart:
        orthostrat.init()
    assert (strategy.coord, pp.stage, strategy.rank_in_strategy("pp")) == ((0,), 0, 0)
    for use in (
        lambda: strategy.group("pp"),
        strategy.connect,
        pp.group.barrier,
        lambda: pp.exchange(send_forward=b"x", recv_forward=bytearray(1), wrap=True),
    ):
        with pytest.raises(BackendError, match="shut"):
            use()
    assert orthostrat.is_initialized() == restart


@pytest.mark.parametrize("subclass", [False, True])
@pytest.mark.parametrize("kind", [OrthogonalStrategy, *GROUP_CLASSES])
def test_objects_take_attributes_and_are_collected(kind, subclass):
    play(0, 8)
    make = type("Subclass", (kind,), {}) if subclass else kind
    argument = CUBE if kind is OrthogonalStrategy else [[0, 1]]
    dropped = weakref.ref(make(argument))
    assert dropped() is None
    made = make(argument)
    made.itself = made
    assert vars(made) == {"itself": made}
    if kind is OrthogonalStrategy:
        made.strategy_group("dp").owner = made
    else:
        made.list_of_group.append(made)
    reference = weakref.ref(made)
    del made
    gc.collect()
    assert reference() is None


def test_a_class_with_two_bases_is_set_up_as_both():
    class Both(DPGroup, PPGroup):
        pass

    play(1, 2)
    assert Both([[0, 1]]).is_last_stage


def test_each_object_has_its_own_tracker():
    one, two = DPGroup([[0]]), DPGroup([[0]])
    one.add_random_seed("local", 5)
    assert one.get_random_states_tracker() is one.random_states_tracker
    assert list(one.random_states_tracker.get_states_tracker()) == ["local"]
    assert two.random_states_tracker.get_states_tracker() == {}
    two.random_states_tracker = one.random_states_tracker
    with pytest.raises(ValueError, match="already exists"):
        two.add_random_seed("local", 6)


def test_stages_follow_the_row_as_given():
    row, stages = [3, 1, 0, 2], []
    for rank in row:
        play(rank, 4)
        pp = PPGroup([row])
        stages.append([(group.id, group.ranks) for group in pp.p2p_groups])
        assert (pp.stage, pp.group.rank) == (row.index(rank), rank)
        assert (pp.is_first_stage, pp.is_last_stage) == (rank == 3, rank == 2)
        assert pp.rank_of_prev_stage == row[pp.stage - 1]
        assert pp.rank_of_next_stage == row[(pp.stage + 1) % 4]
        assert (pp.embedding_group.ranks if rank > 1 else pp.embedding_group) == (
            [2, 3] if rank > 1 else None
        )
    for stage, (_, send_prev, _, recv_prev) in enumerate(stages):
        send_next, _, recv_next, _ = stages[stage - 1]
        assert (send_next, recv_next) == (recv_prev, send_prev)
        assert send_next[1] == recv_next[1] == sorted([row[stage - 1], row[stage]])
    assert len({link[0] for links in stages for link in links}) == 8


def test_two_stages_have_four_channels_of_their_own():
    play(0, 2)
    pp = PPGroup([[0, 1]])
    assert len({group.id for group in (*pp.p2p_groups, pp.group)}) == 5
    assert pp.embedding_group.id == pp.group.id


@pytest.mark.parametrize(
    ("rank", "method"),
    [(0, "recv_forward"), (0, "send_backward"), (2, "send_forward"), (2, "recv_backward")],
)
def test_a_transfer_past_the_end_is_refused(rank, method):
    play(rank, 3)
    pp, tensor = PPGroup([[0, 1, 2]]), np.zeros(1)
    for call in lambda: getattr(pp, method)(tensor), lambda: pp.exchange(**{method: tensor}):
        with pytest.raises(ValueError, match=f"{method} on stage {rank}.*wrap=True"):
            call()


def test_keep_order_reaches_factories_that_copy_their_rows():
    class Copying(MPGroup):
        def __init__(self, list_of_ranks):
            super().__init__([list(row) for row in list_of_ranks])

    play(4, 8)
    for factory in (Copying, lambda rows: MPGroup(rows)):
        strategy = OrthogonalStrategy([("mp", 2, factory)], None, [5, 4], keep_order=True)
        assert strategy.strategy_group("mp").group.ranks == [5, 4]
    assert Copying([[5, 4]]).group.ranks == [4, 5]


def test_a_subclass_may_use_the_names_that_paddle_lacks():
    class Stages(PPGroup):
        def __init__(self, list_of_ranks):
            self.stage = self.embedding_group = "mine"
            super().__init__(list_of_ranks)

    class Strategy(OrthogonalStrategy):
        def __init__(self):
            self.layout = "mine"
            super().__init__([("pp", 2, Stages)])

    play(1, 2)
    strategy = Strategy()
    stages = strategy.strategy_group("pp")
    assert strategy.layout == stages.stage == stages.embedding_group == "mine"
    assert (strategy.coord.pp, stages.is_last_stage) == (1, True)
    del stages.stage
    assert stages.stage == 1
