"""`clip_grad_norm_` clips a model on any layout as torch does in one process."""

import pytest
from support.torch_jobs import dist, torch

import orthostrat
from orthostrat import CheckpointError, Layout, OrthogonalStrategy, ParallelContext, Part
from orthostrat.torch import ShardedOptimizer, clip_grad_norm_
from orthostrat.torch._optimizer import clipping

nn, assert_close = torch.nn, torch.testing.assert_close

SHAPES = {"embed": (5, 4), "fused": (9, 4), "norm": (4,), "last": (4, 7), "thin": (1, 2)}
PAIR = Layout({"dp": 2})


def whole_gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(shape, generator=generator).double() for k, shape in SHAPES.items()}


def norm_of(tensors):
    return torch.cat([each.flatten() for each in tensors]).norm()


class Model:
    """The first stage ties "head" to "embed", and the last has it only as "head"."""

    def __init__(self, layout, dtype=torch.float64):
        coord = layout.coord(orthostrat.get_rank())
        stages, _, self.degree = layout.degrees
        self.mp, self.entries = coord.mp, {}
        names = ["embed", "fused", "thin"] * (coord.pp == 0)
        names += ["embed", "norm", "last"] * (coord.pp == stages - 1)
        self.own = {
            name: nn.Parameter(torch.zeros_like(self.cut(name, whole), dtype=dtype))
            for name, whole in whole_gradients(0).items()
            if name in names
        }
        own, entries = self.own, self.entries
        entries["head"] = own["embed"], ("mp", None)
        if coord.pp == 0:
            entries["embed"], entries["thin"] = entries["head"], (own["thin"], ["mp", None])
            entries |= {
                k: (v, ("mp", None)) for k, v in zip("qkv", own["fused"].chunk(3), strict=True)
            }
        if "last" in own:
            start = 0, self.mp * -(-7 // self.degree)
            entries |= {"norm": own["norm"], "last": Part(own["last"], start, (4, 7))}
        entries["frozen"] = nn.Parameter(torch.ones(3), requires_grad=False)

    def cut(self, name, whole):
        if name == "fused":
            return torch.cat([each.tensor_split(self.degree)[self.mp] for each in whole.chunk(3)])
        if name == "last":
            return whole.chunk(self.degree, 1)[self.mp].contiguous()
        return whole if name == "norm" else whole.tensor_split(self.degree)[self.mp]

    def backward(self, seed):
        for name, parameter in self.own.items():
            parameter.grad = self.cut(name, whole_gradients(seed)[name]).to(parameter, copy=True)


@pytest.mark.ranks(4)
def test_each_element_counts_once_on_any_layout(monkeypatch):
    planned, plan = [], clipping._choose_counted
    monkeypatch.setattr(clipping, "_choose_counted", lambda *a: planned.append(1) or plan(*a))
    for degrees in [(2, 1, 2), (1, 2, 2), (2, 2, 1), (1, 1, 4), (1, 4, 1)]:
        layout = Layout(zip(("pp", "dp", "mp"), degrees, strict=True))
        strategy, model = OrthogonalStrategy.from_layout(layout), Model(layout)
        dp, planned[:] = strategy.group("dp"), []
        for seed, most in enumerate([0.5, 1e3, 2]):
            model.backward(seed)
            whole = whole_gradients(seed)
            norm = clip_grad_norm_(model.entries, most, strategy)
            assert_close(norm, norm_of(whole.values()))
            for name, parameter in model.own.items():
                assert_close(
                    parameter.grad, model.cut(name, whole[name]) * min(1, most / (norm + 1e-6))
                )
        assert len(planned) == 1

        context = ParallelContext(optimizer_weight_shard_size=min(dp.nranks, 2))
        optimizer = ShardedOptimizer(
            model.own.values(), torch.optim.SGD, dp, context, op="sum", lr=1
        )
        for passes in (1, 2):
            for parameter in model.own.values():
                parameter.data.zero_()
            model.backward(dp.rank)
            whole = {k: sum(whole_gradients(n)[k] for n in range(dp.nranks)) for k in SHAPES}
            norm = clip_grad_norm_(model.entries, 0.5, strategy, optimizer=optimizer)
            assert_close(norm, norm_of(whole.values()))
            for parameter in model.own.values() if passes == 2 else ():
                parameter.grad *= 2  # The step has to reduce them again.
            optimizer.step()
            for name, parameter in model.own.items():
                assert_close(
                    parameter.data, model.cut(name, whole[name]) * -0.5 * passes / (norm + 1e-6)
                )
        assert len(planned) == 2
        optimizer.close()


def parameter_with(grad):
    parameter = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype))
    parameter.grad = grad
    return parameter


def check_changing_entries(rank):
    a, b = (parameter_with(torch.tensor([value])) for value in (3.0, 4.0))
    for entries, expected in [
        ({"a": a}, 3),
        ({"a": a} | ({"b": b} if rank else {}), 5),
        ({"a": a}, 3),
        ({"b": b} if rank else {}, 4),
        ({"a": a} if rank else {}, 3),
        ({"b": b} if rank else {}, 4),
        ({}, 0),
        *(({f"a{n}": a}, 3) for n in range(20)),
    ]:
        assert clip_grad_norm_(entries, 100, PAIR) == expected


def check_kinds_of_gradients(rank):
    half = parameter_with(torch.full((4,), 300.0, dtype=torch.float16))
    sparse = parameter_with(
        torch.sparse_coo_tensor([[0, 0]], [400.0, 400.0], (3,), check_invariants=True)
    )
    columns = parameter_with(torch.tensor([[3j, 0], [0, 4]]))
    entries = {"half": half, "sparse": sparse, "unused": nn.Parameter(torch.ones(1))}
    assert_close(clip_grad_norm_(entries, 10, PAIR), torch.tensor(1000.0))
    assert (half.grad.tolist(), round(sparse.grad.to_dense()[0].item(), 3)) == ([3] * 4, 8)
    assert clip_grad_norm_({"left": columns[:, 0], "right": columns[:, 1]}, 1, PAIR) == 5
    assert_close(columns.grad, torch.tensor([[0.6j, 0], [0, 0.8]]))
    overflowed = parameter_with(torch.tensor([torch.inf if rank else 1.0]))
    assert clip_grad_norm_({"w": (overflowed, ("dp",))}, 1, PAIR) == torch.inf


def check_two_optimizers(rank):
    shared = parameter_with(torch.full((1, 2, 2, 2), 0.5).to(memory_format=torch.channels_last))
    shared.data = shared.data.to(memory_format=torch.channels_last)
    expert = parameter_with(torch.tensor([2.0]))
    optimizers = [
        ShardedOptimizer([shared], torch.optim.SGD, orthostrat.get_group(), op="sum", lr=1),
        ShardedOptimizer([expert], torch.optim.SGD, orthostrat.new_group([rank]), op="sum", lr=1),
    ]
    entries = {"shared": shared.detach(), "expert": (expert, ("dp",))}
    with pytest.raises(ValueError, match="a ShardedOptimizer holds 'shared'"):
        clip_grad_norm_(entries | {"shared": shared}, 2, PAIR)
    assert_close(clip_grad_norm_(entries, 2, PAIR, optimizer=optimizers), torch.tensor(4.0))
    for optimizer in optimizers:
        optimizer.step()
    assert_close((shared.data, expert.data), (torch.full((1, 2, 2, 2), -0.5), torch.tensor([-1.0])))


def check_refusals(rank):
    w = parameter_with(torch.ones(4))
    for odd, error, text in [
        ([w], TypeError, "must map names to entries"),
        ({"w": w.detach().numpy()}, TypeError, r"parameters\['w'\]: .* torch tensor"),
        ({"w": w * 1}, ValueError, "was computed from other tensors"),
        ({"w": w, "half": w[:2]}, ValueError, "'half' overlaps .*'w'"),
        ({"w": Part(w, (0,), (8,))}, CheckpointError, "'w' has the shape"),
        (
            {"w": w, "gap": Part(parameter_with(w.grad), (0,), (8,))},
            CheckpointError,
            "no rank holds",
        ),
    ]:
        assert clip_grad_norm_({"w": w}, 2.5, PAIR) == 2
        with pytest.raises(error, match=text):
            clip_grad_norm_(odd if rank else {"w": w}, 0.1, PAIR)
    with pytest.raises(ValueError, match=r"state_dict\(\) are detached"):
        clip_grad_norm_({"detached": w.detach()}, 0.1, PAIR)
    with pytest.raises(ValueError, match="different values as max_norm"):
        clip_grad_norm_({"new": w}, rank, PAIR)
    with pytest.raises(TypeError, match="must be a ShardedOptimizer, not SGD"):
        clip_grad_norm_({"w": w}, 0.1, PAIR, optimizer=torch.optim.SGD([w]))
    assert w.grad.tolist() == [1] * 4


def check_dtensors(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    dist.init_process_group("orthostrat")
    mesh, rows = dist.device_mesh.init_device_mesh("cpu", (2,)), torch.arange(6.0).view(3, 2)
    cut = nn.Parameter(distribute_tensor(torch.zeros(3, 2), mesh, [Shard(0)]))
    cut.grad = distribute_tensor(rows.clone(), mesh, [Shard(0)])
    summed = nn.Parameter(distribute_tensor(torch.zeros(1), mesh, [Replicate()]))
    summed.grad = DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Partial()])
    assert_close(clip_grad_norm_({"cut": cut, "summed": summed}, 4, PAIR), torch.tensor(8.0))
    assert_close(cut.grad.full_tensor(), rows / 2)
    assert_close(summed.grad.full_tensor(), torch.tensor([1.5]))
    dist.destroy_process_group()


@pytest.mark.ranks(2)
def test_unusual_entries_and_bad_ones():
    rank = orthostrat.get_group().rank
    check_changing_entries(rank)
    check_kinds_of_gradients(rank)
    check_two_optimizers(rank)
    check_refusals(rank)
    check_dtensors(rank)


@pytest.mark.usefixtures("no_job")
def test_one_process_and_a_rank_of_a_dry_job():
    w = parameter_with(torch.tensor([3.0, 4.0]))
    assert clip_grad_norm_({"w": w, "tied": w}, 1e3, Layout({"dp": 1})) == 5
    orthostrat.init("dry", rank=1, world_size=2)
    assert clip_grad_norm_({"w": (w, ("dp",))}, 1, PAIR) == 5
    assert_close(w.grad, torch.tensor([0.6, 0.8]))
    orthostrat.compare_replicas({"w": (w, ("dp",))}, PAIR)
