"""Tensors that share memory, in `torch.distributed`'s calls on our backend."""

import random
from collections import Counter

import pytest
from support.torch_jobs import TIMEOUT, assert_equal, device_fixture, dist, on_devices, torch  # noqa: F401

from orthostrat.torch import _aliasing

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")


def fresh(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + 100 * dist.get_rank()


def coalesce(function, calls, group, asynchronous):
    with dist._coalescing_manager(group, async_ops=asynchronous) as manager:
        for call in calls:
            function(*call, group=group)
    manager.wait()


def reduce_together(views, group, asynchronous):
    if work := dist.all_reduce_coalesced(views, group=group, async_op=asynchronous):
        work.wait()


REDUCED = [
    lambda x: [x, x],
    lambda x: [x[:3], x[2:], x[1, 1:3]],
    lambda x: [x[:, :3], x[:, 2:], x.t()],
    lambda x: [x[:, 0], x[:, 1], x[0, :0]],
]
# Each call is (whole, part). The parts of one call lie in the whole of another.
GATHERED = [
    lambda x: [(x[0], x[1, :2]), (x[1], x[0, 2:]), (x[2], x[0, :2])],
    lambda x: [(x[0], x[3, :2]), (x[0], x[3, :2])],
    lambda x: [(x[row], x[row].chunk(2)[dist.get_rank()]) for row in (0, 1, 0)],
]


def run_aliasing_calls(group, asynchronous, device):
    results = []
    for views in REDUCED:
        results += [fresh(4, 4).to(device), fresh(4, 4).to(device)]
        reduce_together(views(results[-2]), group, asynchronous)
        coalesce(dist.all_reduce, zip(views(results[-1])), group, asynchronous)
    for calls in GATHERED:
        results += [fresh(4, 4).to(device), fresh(4, 4).to(device)]
        coalesce(dist.all_gather_into_tensor, calls(results[-2]), group, asynchronous)
        swapped = [call[::-1] for call in calls(results[-1])]
        if calls is not GATHERED[1]:
            coalesce(dist.reduce_scatter_tensor, swapped, group, asynchronous)
    x = fresh(4, 4).to(device)
    outputs = [[x[0], x[1]], [x[2], x[3]]]
    if work := dist.all_gather_coalesced(outputs, [x[3], x[0]], group, asynchronous):
        work.wait()
    return [each.cpu() for each in (*results, x)]


def check_premultiplied_aliases(device):
    """PREMUL_SUM stages each call, inside the staging of the aliased tensors."""
    op, gate = dist._make_nccl_premul_sum(3.0), dist.new_group()
    total = 3 * (2 * fresh(4, 4) + 100 - 200 * dist.get_rank())

    def coalesced(views):
        return dist.all_reduce_coalesced(views, op, async_op=True).wait

    def managed(views, function=dist.all_reduce):
        with dist._coalescing_manager(async_ops=True) as manager:
            for view in views:
                function(view, op)
        return manager.wait

    def scattered(views):
        return managed(views, lambda x, op: dist.reduce_scatter_tensor(x[:, 0], x[2:], op))

    def posted_first_on_rank_0(post, views):
        is_gated = device == "cpu"
        if is_gated and dist.get_rank():
            dist.barrier(gate)
        wait = post(views)
        if is_gated and not dist.get_rank():
            dist.barrier(gate)
        wait()

    def worked(views):
        options = dist.AllreduceCoalescedOptions()
        options.reduceOp = op
        return dist.group.WORLD.allreduce_coalesced(views, options).wait

    for post in (coalesced, managed, worked):
        for views in REDUCED[:3]:
            posted_first_on_rank_0(post, views(x := fresh(4, 4)))
            assert_equal(x, total)
    posted_first_on_rank_0(scattered, [x := fresh(4, 4)] * 2)
    assert_equal(x[:, 0], total[2 + dist.get_rank()])


@on_devices(2)
def test_coalesced_calls_that_share_memory_give_gloos_results(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    expected = run_aliasing_calls(dist.new_group(backend="gloo", timeout=TIMEOUT), False, "cpu")
    assert_equal(expected[0], 2 * torch.arange(16.0, device="cpu").view(4, 4) + 100)
    for asynchronous in (False, True):
        assert_equal(run_aliasing_calls(None, asynchronous, device), expected)
    check_premultiplied_aliases(device)


@on_devices(2)
def test_aliased_outputs_are_refused_before_anything_is_sent(device):
    rank, x, part = dist.get_rank(), fresh(4, 4), fresh(4)
    gather, peer = dist.all_gather_into_tensor, 1 - rank

    def exchange(*transfers):
        operations = [dist.P2POp(each, tensor, peer, tag=tag) for each, tensor, tag in transfers]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    def receive(first, second, use=dist.irecv):
        exchange((dist.irecv, first, 0), (use, second, 1))

    calls = [
        lambda: coalesce(gather, [(x[:2], part), (x[1:3], part)], None, False),
        lambda: coalesce(gather, [(x[:2], part), (x[:2], part + 1)], None, True),
        lambda: coalesce(dist.reduce_scatter_tensor, [(x[0], x[2:]), (x[:, 1], x[2:])], None, True),
        lambda: dist.all_gather_coalesced([[x[0], x[1]], [x[2], x[0]]], [part, part + 1]),
        lambda: coalesce(dist.all_reduce, [[x], [x.view(torch.int32)]], None, False),
        lambda: dist.all_reduce_coalesced([part, x[0].expand(2, 4)]),
        lambda: dist.broadcast(part.unfold(0, 2, 1), peer),
        lambda: dist.recv(part.expand(2, 4), peer),
    ]
    for pair in ([x[0], x[0]], [x[:, 0], x[:, 0]], [x[:, 1], x[2]], [x[:2, :2], x[1:3, 1:3]]):
        calls += [
            lambda pair=pair: dist.all_gather(pair, part.view_as(pair[0])),
            lambda pair=pair: dist.gather(part.view_as(pair[0]), pair, rank),
            lambda pair=pair: dist.all_to_all(pair, [part, part]),
            lambda pair=pair: receive(*pair),
            lambda pair=pair: receive(*pair, dist.isend),
            lambda pair=pair: receive(*pair[::-1], dist.isend),
        ]
    # One rank alone makes them, so anything that it sent would be missed by the calls below.
    for call in calls if rank == 0 else ():
        with pytest.raises(ValueError, match=r"overlap|share memory"):
            call()
    assert_equal(x, fresh(4, 4))
    dist.all_gather([x[:, 0], x[:, 1]], part)
    exchange(
        (dist.isend, x[:, 0], 0),
        (dist.isend, x[:, :2], 0),
        (dist.irecv, x[:, 2], 0),
        (dist.irecv, received := fresh(4, 2), 0),
    )
    rows = torch.arange(4.0)
    assert_equal(x[:, :3], torch.stack([rows, rows + 100, rows], 1))
    assert_equal(received, x[:, :2])


def random_view(generator, flat):
    if generator.random() < 0.3:
        sizes = [generator.randint(0, 3) for _ in range(generator.randint(0, 3))]
        strides = [generator.randint(0, 12) for _ in sizes]
        return flat.as_strided(sizes, strides, generator.randint(0, 40))
    view = flat.view(generator.choice([(4, 5, 6), (4, 5, 6), (10, 12)]))
    for dim, size in enumerate(view.shape):
        start, step = generator.randrange(size), generator.randint(1, 3)
        view = view.movedim(dim, 0)[start : start + generator.randint(1, 5) : step].movedim(0, dim)
    return view.permute(generator.sample(range(view.ndim), view.ndim))


def test_aliasing_detection_agrees_with_brute_force():
    generator, flat, outcomes = random.Random(0), torch.arange(120, dtype=torch.int16), Counter()
    for _ in range(2000):
        views = [random_view(generator, flat) for _ in range(generator.randint(2, 4))]
        uses = [(view.flatten().tolist(), generator.random() < 0.7) for view in views]
        regions = [_aliasing.region_of(view, use[1]) for view, use in zip(views, uses, strict=True)]
        repeats = [written and len(set(cells)) < len(cells) for cells, written in uses]
        assert [each.written and _aliasing.aliases_itself(each) for each in regions] == repeats
        if not any(repeats):
            users = Counter(cell for cells, _ in uses for cell in set(cells))
            expected = any(users[cell] > 1 for cells, written in uses if written for cell in cells)
            assert _aliasing.conflict(regions) == expected
            outcomes[expected, any(_aliasing.clusters(regions))] += 1
    assert min(outcomes[True, True], outcomes[False, True], outcomes[False, False]) > 100


def test_slices_of_one_tensor_are_told_apart_without_visiting_their_elements(monkeypatch):
    monkeypatch.delattr(_aliasing, "_marks_collide")
    x = torch.empty(6, 8, 10)
    tiles = [tile for rows in x.chunk(2, 1) for tile in rows.chunk(5, 2)]
    for views in (x.unbind(1), x.unbind(2), x[1:, 2:].mT.chunk(3, 1), tiles):
        assert not _aliasing.conflict([_aliasing.region_of(view, True) for view in views])
