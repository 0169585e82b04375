"""`paddle.distributed`'s functions on our groups, in a job that Paddle has started too."""

import numpy as np
import pytest

import orthostrat

paddle = pytest.importorskip("paddle", reason="paddlepaddle is not installed")

import paddle.distributed as dist  # noqa: E402
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication  # noqa: E402
from support.paddle_jobs import start_paddle  # noqa: E402

import orthostrat.paddle  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Specific .* is meaningless")

OPS = dist.ReduceOp
REDUCTIONS = {OPS.SUM: np.sum, OPS.MAX: np.max, OPS.MIN: np.min, OPS.PROD: np.prod}


class Member:
    """One rank, which knows every member's data. `all[i, j]` is what member i has for member j."""

    def __init__(self, group, dtype):
        self.group, self.at, self.size, self.dtype = group, group.rank, group.nranks, dtype
        self.all = np.random.default_rng(0).integers(1, 9, (self.size, self.size, 2, 3))
        self.all = self.all.astype(dtype)

    def own(self):
        return paddle.to_tensor(self.all[self.at].reshape(-1, 3))

    def parts(self):
        return [paddle.to_tensor(part) for part in self.all[self.at]]

    def empty(self, rows):
        return paddle.full([rows, 3], -1, self.dtype)


def expect(tensors, expected):
    found = np.stack([each.numpy() for each in tensors]) if type(tensors) is list else tensors
    np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=1e-6)


def check_reductions(m, api, run):
    reductions = dict(REDUCTIONS)
    if api is dist.stream and m.dtype == "float32":  # The others ask a CPU build for its NCCL.
        reductions[OPS.AVG] = np.mean
    for op, function in reductions.items():
        reduced = function(m.all, 0)
        run(api.all_reduce, own := m.own(), op)
        expect(own, reduced)
        for at, root in enumerate(m.group.ranks):
            run(api.reduce, own := m.own(), root, op)
            expect(own, reduced if at == m.at else m.all[m.at])
        for given in m.parts(), m.own():
            run(api.reduce_scatter, out := m.empty(2), given, op)
            expect(out, reduced[m.at])


def check_transfers(m, api, run):
    for out in [], [m.empty(2 * m.size) for _ in m.all], m.empty(2 * m.size**2):
        run(api.all_gather, out, m.own())
        expect(out, m.all)
    for out, given in ([], m.parts()), (m.empty(2 * m.size), m.own()):
        run(api.alltoall, out, given)
        expect(out, m.all[:, m.at])
    run(api.alltoall_single, out := m.empty(2 * m.size), m.own())
    expect(out, m.all[:, m.at])

    rows = np.add.outer(2 * np.arange(m.size), np.arange(m.size)) % 3
    uneven = [[m.all[i, j, :count] for j, count in enumerate(row)] for i, row in enumerate(rows)]
    sizes = {"in_split_sizes": rows[m.at].tolist(), "out_split_sizes": rows[:, m.at].tolist()}
    out, given = m.empty(rows[:, m.at].sum()), paddle.to_tensor(np.concatenate(uneven[m.at]))
    run(api.alltoall_single, out, given, **sizes)
    expect(out, np.concatenate([sent[m.at] for sent in uneven]))

    for at, root in enumerate(m.group.ranks):
        run(api.broadcast, own := m.own(), root)
        expect(own, m.all[at])
        for given in m.parts(), m.own():
            run(api.scatter, out := m.empty(2), given, root)
            expect(out, m.all[at, m.at])
        run(api.gather, own := m.own(), out := [], root)
        expect(*((out, m.all) if at == m.at else (own, m.all[m.at])))
        receiver = (at + 1) % m.size
        if m.at == at:
            run(api.send, m.own(), m.group.ranks[receiver])
        if m.at == receiver:
            run(api.recv, out := m.empty(2 * m.size), root)
            expect(out, m.all[at])


def check_collectives(m):
    def runner(**mode):
        def run(function, *arguments, **options):
            task = function(*arguments, group=m.group, **mode, **options)
            assert task.is_completed() if mode.get("sync_op", True) else task.wait()

        return run

    modes = [(api, {"sync_op": sync}) for api in (dist, dist.stream) for sync in (True, False)]
    for api, mode in [*modes, (dist.stream, {"use_calc_stream": True})]:
        check_reductions(m, api, runner(**mode))
        check_transfers(m, api, runner(**mode))


def check_lists_that_paddle_would_copy(m):
    def strided():
        parts = paddle.to_tensor(np.moveaxis(m.all[m.at], 0, -1).copy()).unbind(-1)
        assert not parts[0].is_contiguous()
        return parts

    dist.alltoall(out := [m.empty(2) for _ in m.all], strided(), m.group)
    expect(out, m.all[:, m.at])
    dist.alltoall(parts := m.parts(), parts, m.group)
    expect(parts, m.all[:, m.at])
    dist.scatter(out := m.empty(2), strided(), m.group.ranks[0], m.group)
    expect(out, m.all[0, m.at])
    parts = m.parts()
    dist.reduce_scatter(parts[0], parts, group=m.group, sync_op=False).wait()
    expect(parts[0], m.all.sum(0)[m.at])


def check_batches(m):
    ranks, group = m.group.ranks, m.group
    others = [at for at in range(m.size) if at != m.at]
    inbox = [m.empty(2) for _ in others]
    transfers = [dist.P2POp(dist.isend, m.parts()[at], ranks[at], group) for at in others]
    transfers += [
        dist.P2POp(dist.irecv, out, ranks[at], group) for out, at in zip(inbox, others, strict=True)
    ]
    strided = dist.P2POp(dist.isend, m.own().t(), ranks[others[0]], group)
    with pytest.raises(ValueError, match="not C-contiguous"):
        dist.batch_isend_irecv([transfers[-1], strided])
    assert all(task.wait() for task in dist.batch_isend_irecv(transfers))
    expect(inbox, m.all[others, m.at])

    # What fleet's pipelines do under tensor parallelism: move a slice, and gather the slices.
    fleet, out = p2p_communication, m.empty(2 * m.size)
    fleet.batch_send_recv_on_calc_stream(
        [
            fleet.P2PonCalcStream(op, tensor, ranks[(m.at + step) % m.size], group, m.size, 1)
            for op, tensor, step in [
                (fleet._send_on_calc_stream, m.own(), 1),
                (fleet._recv_on_calc_stream, out, -1),
            ]
        ]
    )
    expect(out[2:4], m.all[m.at - 1, 1])
    fleet.allgather_partial(own := m.own(), m.size, m.at, group)
    expect(own, [m.all[at, at] for at in range(m.size)])


def check_objects(group):
    rank = dist.get_rank()
    dist.all_gather_object(found := [], "x" * rank, group)
    assert found == ["x" * member for member in group.ranks]
    for root in group.ranks:
        dist.broadcast_object_list(found := [{rank: None}, "y" * rank], root, group)
        assert found == [{root: None}, "y" * root]
        dist.scatter_object_list(found, [[rank] * n for n in range(group.nranks)], root, group)
        assert found == [[root] * group.rank]
    if group.rank == 0:
        dist.send_object_list(["z", rank], group=group, dst_in_group=1)
    if group.rank == 1:
        dist.recv_object_list(found := [None, None], group.ranks[0], group)
        assert found == ["z", group.ranks[0]]


def check_refusals(group):
    embedding = paddle.nn.Embedding(4, 2, sparse=True)
    embedding(paddle.to_tensor([1])).sum().backward()
    dense = paddle.eye(3)
    for sparse in dense.to_sparse_coo(2), dense.to_sparse_csr(), embedding.weight.grad:
        with pytest.raises(ValueError, match="it is sparse"):
            dist.all_reduce(sparse, group=group)
        with pytest.raises(ValueError, match="it is sparse"):
            dist.reduce_scatter(dense, [sparse] * group.nranks, group=group)
    with pytest.raises(ValueError, match="not 'xor'"):
        group.process_group.all_reduce(dense, "xor", True)
    with pytest.raises(ValueError, match=r"prod.*bool|bool.*prod"):
        dist.all_reduce(dense.cast("bool"), OPS.PROD, group)
    with pytest.raises(TypeError, match="global_rank must be an integer, not NoneType"):
        dist.irecv(dense, group=group)


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(2, marks=[pytest.mark.ranks(2, timeout=120), pytest.mark.slow]),
        pytest.param(3, marks=pytest.mark.ranks(3, timeout=120)),
    ],
)
def test_every_function_gives_numpys_answer(size, monkeypatch):
    start_paddle()
    # Turned by one, so that no position equals its rank.
    group = orthostrat.new_group([*range(1, size), 0], keep_order=True)
    group.process_group.eager_connect()
    group.process_group.eager_connect_ring_exchange()
    check_refusals(group)
    for dtype in "float32", "int64":
        check_collectives(member := Member(group, dtype))
    check_lists_that_paddle_would_copy(member)
    check_batches(member)
    check_objects(group)

    waits = []
    monkeypatch.setattr(paddle.device, "synchronize", lambda: waits.append("device"))
    dist.barrier(group)
    group.process_group.barrier(0).wait()
    assert waits == ["device"]


def check_what_paddle_asserts_of_a_strategy(module):
    def build(dp, mp, **options):
        axes = [("dp", dp, module.DPGroup), ("mp", mp, module.MPGroup)]
        axes += [("sharding", 1, module.ShardingGroup), ("pp", 1, module.PPGroup)]
        return module.OrthogonalStrategy(axes, {"checkness": ["mp", "sharding", "pp"]}, **options)

    for axis, fused_size, strategy in [
        ("dp", 1, build(2, 1)),
        ("mp", 2, build(1, 2, strategy_rank_list=[1, 0])),
    ]:
        along, fused = strategy.strategy_group(axis), strategy.fused_strategy_group("checkness")
        assert along.world_size == along.group.nranks == dist.get_world_size(along.group) == 2
        assert strategy.rank_in_strategy(axis) == dist.get_rank()
        assert fused.world_size == fused.group.nranks == fused_size
    along.add_random_seed("local_seed", 123)
    along.add_random_seed("global_seed", 321)
    with along.get_random_states_tracker().rng_state("local_seed"):
        drawn = paddle.randint(0, 100, [10]).tolist()
    paddle.seed(123)
    assert drawn == paddle.randint(0, 100, [10]).tolist()


def check_what_paddle_asserts_of_the_group_classes(module):
    for kind in module.StrategyGroupBase, module.DPGroup, module.MPGroup, module.ShardingGroup:
        made, values = kind([[0, 1]]), paddle.to_tensor([1, 2, 3])
        dist.all_reduce(values, group=made.group)
        assert (made.world_size, made.group.nranks, values.tolist()) == (2, 2, [2, 4, 6])

    pp, other = module.PPGroup([[0, 1]]), 1 - dist.get_rank()
    send_next, send_prev, recv_next, recv_prev = pp.p2p_groups
    assert pp.rank_of_prev_stage == pp.rank_of_next_stage == other
    for receiver in 1, 0:
        for outgoing, incoming in (send_next, recv_prev), (send_prev, recv_next):
            if other == receiver:
                dist.send(paddle.to_tensor([1, 2, 3]), other, outgoing)
            else:
                dist.recv(values := paddle.zeros([3], "int64"), other, incoming)
                assert values.tolist() == [1, 2, 3]


@pytest.mark.ranks(2, timeout=120)
def test_what_paddles_own_tests_assert():
    start_paddle()
    for module in orthostrat.paddle, orthostrat:
        assert not orthostrat.is_initialized()
        check_what_paddle_asserts_of_a_strategy(module)
        check_what_paddle_asserts_of_the_group_classes(module)


@pytest.mark.ranks(3, timeout=120)
def test_the_added_members_communicate_beside_paddles_groups():
    start_paddle()
    row, rank = [2, 0, 1], dist.get_rank()
    strategy = orthostrat.paddle.OrthogonalStrategy.from_layout(orthostrat.Layout({"pp": 3}, row))
    pp, own, got = strategy.strategy_group("pp"), paddle.to_tensor([rank]), paddle.to_tensor([-1])
    for group, members in (pp.group, [0, 1, 2]), (strategy.group("pp"), row):
        dist.all_gather(found := [], own, group)
        expect(found, members)
    pp.exchange(send_forward=own, recv_forward=got, wrap=True)
    assert got.item() == pp.rank_of_prev_stage
    for send, recv, sender in [
        (pp.send_backward, pp.recv_backward, pp.rank_of_next_stage),
        (pp.send_forward, pp.recv_forward, pp.rank_of_prev_stage),
    ]:
        sending = send(own, wrap=True, sync_op=False)
        recv(got, wrap=True)
        assert (sending.wait(), got.item()) == (True, sender)
    inputs = []
    pp.run(lambda x, *_: inputs.append(x) or own, None, 1, empty=paddle.empty)
    assert inputs == [None] if pp.is_first_stage else inputs[0].item() == pp.rank_of_prev_stage
    if rank != 0:
        dist.all_reduce(own, group=pp.embedding_group)
        assert own.item() == 3


@pytest.mark.ranks(2)
def test_outputs_that_overlap_are_refused():
    start_paddle()
    group = orthostrat.get_group()
    x, part, peer = paddle.zeros([3, 2]), paddle.ones([2]), 1 - group.rank
    flat, protocol = x.view([6]), group.process_group

    def post(*transfers):
        dist.batch_isend_irecv([dist.P2POp(op, tensor, peer, group) for op, tensor in transfers])

    for pair in ([x[0], x[0]], [flat[:2], flat[1:3]], [x[:2, 0], x[:2, 0]]):
        for call in [
            lambda pair: protocol.all_gather(pair, part, True),
            lambda pair: protocol.all_to_all(pair, [part, part], True),
            lambda pair: protocol.gather(part, pair, group.rank),
            lambda pair: post((dist.irecv, pair[0]), (dist.irecv, pair[1])),
            lambda pair: post((dist.isend, pair[0]), (dist.irecv, pair[1])),
        ]:
            with pytest.raises(ValueError, match=r"share memory|overlap|contiguous"):
                call(pair)
    assert not x.numpy().any()
    protocol.all_gather([x[0], x[2]], part + group.rank, True)
    expect(x, [[1, 1], [0, 0], [2, 2]])
