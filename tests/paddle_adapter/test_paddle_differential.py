"""Our classes beside Paddle's own, as one rank of a job whose groups make no connection."""

import contextlib
import math
import random
from types import SimpleNamespace
from unittest import mock

import pytest

import orthostrat
from orthostrat import BackendError, Layout, StrategyError

pytest.importorskip("paddle", reason="paddlepaddle is not installed")

from paddle.distributed import collective, parallel
from paddle.distributed.communication.group import Group, _GroupManager
from paddle.distributed.fleet.base import orthogonal_strategy, strategy_group, topology

import orthostrat.paddle

FLEET = SimpleNamespace(**vars(strategy_group) | vars(orthogonal_strategy))
KINDS = {
    "dp": "DPGroup",
    "mp": "MPGroup",
    "sharding": "ShardingGroup",
    "pp": "PPGroup",
    "ep": "StrategyGroupBase",
}
STRATEGIES = 300

both_of_ours = pytest.mark.parametrize("ours", [orthostrat, orthostrat.paddle], ids=["c", "paddle"])


@contextlib.contextmanager
def as_rank(rank, size):
    """Paddle's own `new_group` runs, on registries of its own. Yields the groups by id."""
    world = Group(rank, 0, list(range(size)), name="world")
    groups = {0: world}
    orthostrat.shutdown()
    orthostrat.init("dry", rank=rank, world_size=size)
    with (
        mock.patch.object(parallel, "_global_parallel_env", SimpleNamespace(rank=rank)),
        mock.patch.object(_GroupManager, "group_map_by_id", groups),
        mock.patch.object(topology, "_HYBRID_PARALLEL_GROUP"),
        mock.patch.multiple(
            collective,
            _group_map={0: world},
            _group_map_backend={},
            _group_map_by_name={collective._default_group_name: world},
            _new_process_group_impl=lambda *_, **__: mock.Mock(),
            _start_ring_id=0,
        ),
    ):
        try:
            yield groups
        finally:
            orthostrat.shutdown()


def draw_strategy(seed):
    """Axes, fusions, a rank list, and a rank of that list in a job that may be larger."""
    rng = random.Random(seed)
    names = rng.sample(list(KINDS), rng.randint(1, len(KINDS)))
    degrees = {}
    for name in names:
        degrees[name] = rng.randint(1, min(5, 72 // math.prod(degrees.values())))
    cells = math.prod(degrees.values())
    size = cells + rng.choice([0, 0, 3])
    ranks = rng.sample(range(size), cells) if size > cells or rng.random() < 0.5 else None
    fusions = {f"f{n}": rng.sample(names, rng.randint(0, len(names))) for n in range(seed % 3)}
    return degrees, fusions, ranks, rng.choice(ranks or range(size)), size


def observe(module, degrees, fusions, ranks, rank, size):
    """What this rank sees, and the members of every Paddle group that was made, by id."""
    axes = [(name, degree, getattr(module, KINDS[name])) for name, degree in degrees.items()]
    with as_rank(rank, size) as made:
        strategy = module.OrthogonalStrategy(axes, fusions, ranks)
    seen, ids = {}, {}
    for name in degrees:
        axis = strategy.strategy_group(name)
        seen[name] = list(axis._list_of_ranks), axis._rank, axis.world_size, axis.group.ranks
        seen[f"rank in {name}"] = strategy.rank_in_strategy(name)
        ids[name] = axis.group.id, axis.group.rank
    for name in fusions:
        fused = strategy.fused_strategy_group(name)
        # Paddle orders these rows by the hashes of the other axes' names.
        seen[name] = sorted(fused._list_of_ranks), fused.world_size, fused.group.ranks
    if "pp" in degrees:
        pp = strategy.strategy_group("pp")
        seen["neighbours"] = pp.rank_of_prev_stage, pp.rank_of_next_stage
        seen["links"] = [group and (group.ranks, group.rank) for group in pp.p2p_groups]
        ids["links"] = [group and group.id for group in pp.p2p_groups]
    return seen, ids, {id: group.ranks for id, group in made.items()}


def test_a_rank_sees_what_it_sees_in_paddle():
    for seed in range(STRATEGIES):
        degrees, _, _, rank, size = case = draw_strategy(seed)
        expected, ids, made = observe(FLEET, *case)
        for name in (name for name in degrees if degrees[name] == 1):
            assert expected[f"rank in {name}"] == -1
            expected[f"rank in {name}"] = 0
        assert observe(orthostrat, *case)[0] == expected, case
        seen, our_ids, our_made = observe(orthostrat.paddle, *case)
        assert (seen, our_ids) == (expected, ids), case
        assert sorted(our_made.values()) == sorted(made.values()), case
        # Another rank, which need not be in the strategy, must number the groups alike.
        if case[2] is None or "pp" not in degrees:
            assert made_by(degrees, *case[1:3], (rank + 1) % size, size) == our_made, case


def made_by(degrees, fusions, ranks, rank, size):
    with as_rank(rank, size) as made:
        orthostrat.paddle.OrthogonalStrategy.from_layout(Layout(degrees, ranks), fusions)
    return {id: group.ranks for id, group in made.items()}


def test_fused_groups_are_made_in_row_major_order():
    made = made_by({"a": 2, "b": 2, "c": 2}, {"f": ["b"]}, None, 0, 8)
    assert list(made.values())[-4:] == [[0, 2], [1, 3], [4, 6], [5, 7]]


@both_of_ours
@pytest.mark.parametrize(
    "misuse",
    [
        lambda m: m.OrthogonalStrategy([("dp", 3, m.DPGroup)]),
        lambda m: m.OrthogonalStrategy([("dp", 4, m.DPGroup)], {"f": ["mp"]}),
        lambda m: m.OrthogonalStrategy([("dp", 4, m.DPGroup)]).strategy_group("mp"),
        lambda m: m.OrthogonalStrategy([("dp", 4, m.DPGroup)]).rank_in_strategy("mp"),
        lambda m: m.OrthogonalStrategy([("dp", 4, m.DPGroup)]).fused_strategy_group("dp"),
        lambda m: m.OrthogonalStrategy([("dp", 2, m.DPGroup)] * 2),
        lambda m: m.OrthogonalStrategy([("lambda", 4, m.DPGroup)]),
        lambda m: m.StrategyGroupBase([]),
        lambda m: m.DPGroup([[0, 1], [0, 2]]),
        lambda m: m.MPGroup([[0, 1], [0, 2]]),
        lambda m: m.ShardingGroup([[0, 1], [0, 2]]),
        lambda m: m.PPGroup([[0, 1], [0, 2]]),
        lambda m: m.PPGroup([[1, 2]]),
    ],
)
def test_a_handler_for_paddles_error_catches_ours(ours, misuse):
    with as_rank(0, 4):
        with pytest.raises((AssertionError, ValueError)) as theirs:
            misuse(FLEET)
        with pytest.raises(theirs.type):
            misuse(ours)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.DPGroup([[0, 1], [2, 2]]), "row 1 of list_of_ranks: rank 2 is repeated"),
        (lambda m: m.PPGroup([[0, 1], [2, 4]]), "row 1 of list_of_ranks: rank 4 is outside"),
        (lambda m: m.DPGroup([[0], []]), "row 1 of list_of_ranks"),
        (lambda m: m.DPGroup([0, 1]), "list of lists, but row 0 is 0"),
        (lambda m: m.MPGroup([[1, 0]], keep_order=True), "keep_order=True cannot"),
        (lambda m: m.OrthogonalStrategy([("a", 4, m.DPGroup)], keep_order=True), "keep_order"),
        (lambda m: m.OrthogonalStrategy.from_layout(Layout({"a": 4}), keep_order=True), "keep_o"),
        (lambda m: m.OrthogonalStrategy([("a", 4)]), "with a callable factory"),
        (lambda m: m.OrthogonalStrategy([("a", 2, list)], None, [0, 7]), "rank 7 is outside"),
        (lambda m: m.OrthogonalStrategy([("a", 4, m.DPGroup)], {"f": "a"}), "not the string"),
        (lambda m: m.OrthogonalStrategy([("a", 4, m.DPGroup)], {"f": ["a", "a"]}), "'a'"),
        (lambda m: m.OrthogonalStrategy([("a", 4, m.DPGroup)], ["a"]), "must map names"),
    ],
)
def test_bad_input_is_refused_before_any_group_is_made(misuse, message):
    with as_rank(0, 4) as made, pytest.raises((StrategyError, TypeError), match=message):
        misuse(orthostrat.paddle)
    assert list(made) == [0]


@both_of_ours
def test_a_rank_in_no_row_or_in_several(ours):
    def view(module, rank):
        with as_rank(rank, 5):
            made = module.StrategyGroupBase([[2, 0], [0, 1, 3]])
        shape = type(made.group) is list, made.group is None
        return shape, made.world_size, [group.ranks for group in made.list_of_group]

    for rank in range(5):
        assert view(ours, rank) == view(FLEET, rank)


def test_what_is_added_agrees_with_the_c_classes():
    def view(module, rank):
        with as_rank(rank, 7):
            layout = Layout({"pp": 3, "tp": 2}, [5, 3, 1, 0, 4, 2])
            strategy = module.OrthogonalStrategy.from_layout(layout)
            uneven = module.PPGroup([[3, 0, 1], [2], [5, 4]])
            seen = [strategy.layout, strategy.coord, repr(strategy)]
            seen += [type(strategy.strategy_group(name)).__name__ for name in layout.names]
            seen += [strategy.group("tp", "pp", channel="x").id]
            for pp in strategy.strategy_group("pp"), uneven:
                seen += [pp.stage, pp.is_first_stage, pp.is_last_stage, pp.world_size]
                seen += [pp.embedding_group and pp.embedding_group.ranks, pp.rank_of_next_stage]
                seen += [[group and group.ranks for group in pp.p2p_groups]]
        return seen

    for rank in range(6):
        assert view(orthostrat.paddle, rank) == view(orthostrat, rank)


def test_what_cannot_work_on_paddles_groups_says_so():
    ours = orthostrat.paddle
    with as_rank(3, 4):
        strategy = ours.OrthogonalStrategy([("dp", -1, ours.DPGroup), ("pp", 2, ours.PPGroup)])
        assert repr(strategy.strategy_group("dp")).startswith("DPGroup(world_size=2, group=<rank")
        with pytest.raises(BackendError, match="FLAGS_eager_communication_connection"):
            strategy.connect()
        with pytest.raises(StrategyError, match="rank 3 is in no group along 'dp'"):
            ours.OrthogonalStrategy([("dp", 2, ours.DPGroup)], None, [0, 1]).rank_in_strategy("dp")
        orthostrat.shutdown()
        orthostrat.init("dry", rank=1, world_size=2)
        for use in strategy.group, strategy.strategy_group("pp").exchange:
            with pytest.raises(BackendError, match="rank 3 of 4 to Paddle, but rank 1 of 2"):
                use()


def test_a_job_that_paddle_has_not_started(monkeypatch):
    ours = orthostrat.paddle
    with as_rank(0, 1) as made:
        del made[0]
        monkeypatch.setattr(parallel._global_parallel_env, "world_size", 1, raising=False)
        alone = ours.OrthogonalStrategy([("dp", -1, ours.DPGroup), ("pp", 1, ours.PPGroup)])
        assert (alone.rank_in_strategy("dp"), alone.strategy_group("pp").group.ranks) == (0, [0])
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "4")
        with pytest.raises(BackendError, match="WORLD_SIZE is 4, but Paddle sees a job of one"):
            ours.OrthogonalStrategy([("dp", -1, ours.DPGroup)])
        parallel._global_parallel_env.world_size = 4
        with pytest.raises(StrategyError, match="init_parallel_env"):
            ours.DPGroup([[0, 1]])


@both_of_ours
def test_subclasses_written_for_paddle(ours):
    def view(module):
        class Experts(module.StrategyGroupBase):
            def __init__(self, rows):
                self._lengths = self.label = "experts"
                super().__init__(rows)
                self.source = self.group.ranks[0], self._rank, self._lengths

        class Stages(module.PPGroup):
            def __init__(self, rows):
                self.stage = "before"
                super().__init__(rows)
                self.is_first_stage = "after"

        class Hybrid(module.OrthogonalStrategy):
            def __init__(self):
                self.layout = self._layout = "NCHW"
                super().__init__([("ep", 3, Experts), ("pp", 2, Stages)], fused_strategy_dict={})
                self.coord = self.rank_in_strategy("ep")

        with as_rank(3, 6):
            hybrid = Hybrid()
        experts, pp = hybrid.strategy_group("ep"), hybrid.strategy_group("pp")
        attributes = hybrid.layout, hybrid._layout, hybrid.coord, pp.stage, pp.is_first_stage
        return attributes, experts.source, experts.world_size, pp.rank_of_next_stage

    assert view(ours) == view(FLEET)


def draw_topology(rng):
    names = ["data", "pipe", "sharding", "sep", "model"]
    rng.shuffle(names)
    return names, [rng.choice([1, 1, 2, 3]) for _ in names]


def describe_topology(kind, seed):
    rng = random.Random(seed)
    names, dims = draw_topology(rng)
    topo = kind(names, dims)
    rank, fused = rng.randrange(math.prod(dims)), rng.sample(names, rng.randint(0, 3))
    coord = topo.get_coord(rank)
    seen = [topo.get_hybrid_group_names(), topo.world_size(), coord._asdict()]
    seen += [topo.get_rank(**coord._asdict()), topo.coordinate(*coord) == coord]
    seen += [sorted(topo.get_fused_ranks(fused))]
    for name, dim in zip(names, dims, strict=True):
        index = rng.randrange(dim)
        seen += [topo.get_dim(name), topo.get_dim_size(name), topo.get_comm_list(name)]
        seen += [topo.get_axis_list(name, index), topo.get_rank_from_stage(rank, **{name: index})]
    return seen


def test_the_topology_answers_as_paddles():
    ours, theirs = orthostrat.paddle.CommunicateTopology, topology.CommunicateTopology
    for seed in range(200):
        assert describe_topology(ours, seed) == describe_topology(theirs, seed), seed
    assert ours().get_coord(0)._asdict() == theirs().get_coord(0)._asdict()
    for misuse in (
        lambda topo: topo.get_dim("other"),
        lambda topo: topo.get_dim_size("other"),
        lambda topo: topo.get_comm_list("other"),
        lambda topo: topo.get_coord(6),
        lambda topo: topo.get_rank(a=0),
        lambda topo: topo.get_rank(a=2, b=0),
        lambda topo: topo.get_rank_from_stage(0, b=3),
        lambda topo: topo.get_rank_from_stage(0, other=0),
    ):
        with pytest.raises((AssertionError, ValueError)) as error:
            misuse(theirs(["a", "b"], [2, 3]))
        with pytest.raises(error.type):
            misuse(ours(["a", "b"], [2, 3]))


@pytest.mark.filterwarnings("ignore:Current global rank")
def test_fleet_builds_the_same_groups_on_either_topology():
    def build(kind, names, dims, rank):
        with as_rank(rank, math.prod(dims)) as made, mock.patch.object(topology, "logger"):
            hybrid = topology.HybridCommunicateGroup(kind(names, dims))
        plain = {key: value for key, value in vars(hybrid).items() if type(value) in (int, list)}
        groups = {id: group.ranks for id, group in made.items()}
        return plain, groups, hybrid.get_rank_from_stage(0), hybrid.get_parallel_mode()

    for rng in map(random.Random, range(30)):
        names, dims = draw_topology(rng)
        case = names, dims, rng.randrange(math.prod(dims))
        expected = build(topology.CommunicateTopology, *case)
        assert build(orthostrat.paddle.CommunicateTopology, *case) == expected, case


def test_a_topology_from_a_layout():
    kind = orthostrat.paddle.CommunicateTopology
    placed = kind.from_layout(Layout({"data": 2, "model": 2}).place("abab"))
    assert placed.get_comm_list("model") == [[0, 2], [1, 3]]
    assert (placed.get_coord(1), placed.get_axis_list("model", 1)) == ((1, 0), [2, 3])
    with pytest.raises(StrategyError, match=r"\[1, 0\] along 'model' must rise"):
        kind.from_layout(Layout({"model": 2}, [1, 0]))
    with pytest.raises(StrategyError, match=r"need 2 dims, not \[2\]"):
        kind(["a", "b"], [2])
    with pytest.raises(StrategyError, match="not the string 'data'"):
        placed.get_fused_ranks("data")
