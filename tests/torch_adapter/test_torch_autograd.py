"""The differentiable collectives, on CPU memory and on GPUs."""

import functools
import importlib
import itertools
import os
import subprocess
import sys
import sysconfig
from typing import Any, NamedTuple

import pytest
from support.backends import on_backends
from support.mpis import MPICH, needs
from support.processes import DEADLINE, clean_environ

import orthostrat

torch = pytest.importorskip("torch", reason="torch is not installed")

# Seconds of importing, which the ranks that are forked from here share.
importlib.import_module("torch._dynamo")

import orthostrat.torch as ot  # noqa: E402

on_devices = functools.partial(on_backends, only=("shm", "nccl"), timeout=180)
# ROWS[i][j] go from member i to member j. Member 0 sends nothing, and member 2 gets nothing.
ROWS = [[0, 0, 0], [3, 1, 0], [1, 2, 0]]


@pytest.fixture
def device(backend):
    return "cuda" if backend.on_device else "cpu"


class Case(NamedTuple):
    name: str
    call: Any
    shapes: list
    """Each member's input."""
    expected: Any
    """This member's output, from all members' inputs."""
    shared_input: bool = False
    shared_output: bool = False


def cases(group, dims):
    n, me = group.nranks, group.rank
    shapes = [(n, 1, 2 * n)] * n

    def case(function, expected, shapes=shapes, shared=(False, False), **options):
        call = functools.partial(function, group=group, **options)
        return Case(f"{function.__name__} {options}", call, shapes, expected, *shared)

    def mine(tensor, dim):
        return tensor.tensor_split(n, dim)[me]

    def along(dim):
        other = 0 if dim else -1
        return [
            case(ot.scatter_to_group, lambda xs: mine(xs[me], dim), shared=(True, False), dim=dim),
            case(
                ot.gather_from_group, lambda xs: torch.cat(xs, dim), shared=(False, True), dim=dim
            ),
            case(ot.all_gather, lambda xs: torch.cat(xs, dim), dim=dim),
            case(ot.reduce_scatter, lambda xs: mine(sum(xs), dim), dim=dim),
            *(
                case(
                    ot.all_to_all,
                    lambda xs, joined=joined: torch.cat([mine(x, dim) for x in xs], joined),
                    scatter_dim=dim,
                    gather_dim=joined,
                )
                for joined in (dim, other)
            ),
        ]

    rows = [row[:n] for row in ROWS[:n]]
    return [
        case(ot.copy_to_group, lambda xs: xs[me], shared=(True, False)),
        case(ot.reduce_from_group, sum, shared=(False, True)),
        case(ot.reduce_from_group, sum, [()] * n, shared=(False, True)),
        case(ot.all_gather, lambda xs: torch.cat(xs, 1), dim=1),
        case(
            ot.all_to_all,
            lambda xs: torch.cat([x.split(row)[me] for x, row in zip(xs, rows, strict=True)]),
            [(sum(row), 2) for row in rows],
            counts=rows[me],
            out_counts=[row[me] for row in rows],
        ),
        *itertools.chain.from_iterable(map(along, dims)),
    ]


def noise(shape, seed, device, dtype=torch.float64):
    """Quarters, whose small sums are exact in every type."""
    values = torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed)) / 4
    return values.to(device, dtype)


def inputs(case, device, dtype=torch.float64):
    return [
        noise(shape, 0 if case.shared_input else rank, device, dtype)
        for rank, shape in enumerate(case.shapes)
    ]


def objective(case, group, x):
    """This member's term of the job's loss, or all of it if the output is shared."""
    y = case.call(x)
    weights = noise(y.shape, 100 if case.shared_output else 101 + group.rank, y.device)
    return ((weights + 0.1) * y.sin()).sum()


def gradient(case, group, x):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(objective(case, group, x), x, create_graph=True)[0]


def gradient_error(case, group, device, step=1e-6):
    """Perturbs every element of every member's input in turn, and watches the job's loss."""
    xs = inputs(case, device)
    x = xs[group.rank]
    owners = [None] if case.shared_input else range(group.nranks)
    elements = [(owner, index) for owner in owners for index in range(xs[owner or 0].numel())]
    slopes = x.new_zeros(len(elements))
    for row, (owner, index) in enumerate(elements):
        change = torch.zeros_like(x)
        if owner in (None, group.rank):
            change.view(-1)[index] = step
        above, below = (objective(case, group, x + sign * change).detach() for sign in (1, -1))
        slopes[row] = (above - below) / (2 * step)
    if not case.shared_output:
        group.all_reduce(slopes)
    own = slopes[[row for row, (owner, _) in enumerate(elements) if owner in (None, group.rank)]]
    errors = (gradient(case, group, x).flatten() - own).abs().tolist()
    return max(itertools.chain(*group.all_gather_object(errors)), default=0)


@on_devices(2, 3, slow=["shm-3"])
def test_gradients_match_finite_differences(device):
    world = orthostrat.get_group()
    # Ranks that share a GPU take turns on it, which makes each of the many calls slow.
    for case in cases(world, dims=[-1] if device == "cuda" else [0, -1]):
        assert gradient_error(case, world, device) < 1e-7, case.name
        if device == "cpu" or world.nranks == 2:
            first = functools.partial(gradient, case, world)
            second = case._replace(call=first, shared_output=case.shared_input)
            assert gradient_error(second, world, device) < 1e-5, f"twice through {case.name}"


@pytest.mark.ranks(2, timeout=180)
def test_the_gradient_check_finds_a_wrong_backward_pass():
    """These pairs have the same forward pass, so each is the other with a broken backward."""
    world = orthostrat.get_group()
    named = {case.name: case for case in cases(world, dims=[0])}
    gather, all_gather = named["gather_from_group {'dim': 0}"], named["all_gather {'dim': 0}"]
    for case, wrong in [
        (gather, all_gather.call),
        (all_gather, gather.call),
        (named["copy_to_group {}"], lambda x: x),
    ]:
        assert gradient_error(case._replace(call=wrong), world, "cpu") > 0.1, case.name


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@on_devices(1, 3)
def test_values_types_and_strides(device):
    # Members that are out of order show a rank taken for a position.
    group = orthostrat.new_group(range(orthostrat.get_world_size())[::-1], keep_order=True)
    for case, dtype in itertools.product(cases(group, [0, -1]), [torch.float32, torch.bfloat16]):
        xs = inputs(case, device, dtype)
        expected = case.expected(xs)
        grads = []
        for x, layout in [
            (xs[group.rank].clone(), torch.clone),
            (strided(xs[group.rank]), strided),
        ]:
            with torch.autocast(device, torch.float16):
                y = case.call(x.requires_grad_())
            assert (y.dtype, y.shape) == (dtype, expected.shape), case.name
            assert y.equal(expected), case.name
            ones = layout(torch.ones_like(y))
            expanded = y.new_ones(()).expand_as(y)
            grads += [
                torch.autograd.grad(y, x, dy, retain_graph=True)[0] for dy in (ones, expanded)
            ]
            assert ones.eq(1).all(), case.name
            if case.call.func is not ot.copy_to_group:
                y.mul_(2)
            assert x.equal(xs[group.rank]), case.name
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    assert case.call(x).equal(expected), case.name
        assert all(grad.dtype == dtype and grad.equal(grads[0]) for grad in grads), case.name

    n = group.nranks
    leaf, dy = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    for _ in range(2):
        ot.reduce_from_group(leaf, group).backward(dy)
    assert (leaf.grad.tolist(), dy.tolist()) == ([2, 2], [1, 1])
    conjugate = torch.full((1,), 1j, device=device).conj()
    assert ot.reduce_from_group(conjugate, group).item() == -1j * n
    assert ot.all_gather(conjugate.imag, group, 0).tolist() == [-1] * n
    assert ot.all_gather(torch.tensor([group.rank], device=device), group, 0).tolist() == [
        *range(n)
    ]
    empty = torch.empty(2, 0, n, device=device, requires_grad=True)
    for call, shape in [
        (functools.partial(ot.all_gather, dim=2), (2, 0, n * n)),
        (functools.partial(ot.reduce_scatter, dim=1), (2, 0, n)),
        (functools.partial(ot.all_to_all, scatter_dim=2), (2 * n, 0, 1)),
    ]:
        y = call(empty, group)
        assert (y.shape, torch.autograd.grad(y.sum(), empty)[0].shape) == (shape, empty.shape)

    counts = [100 * group.rank + index for index in range(2 * n)]
    expected = [100 * member + 2 * group.rank + index for member in range(n) for index in (0, 1)]
    assert ot.exchange_counts(counts, group) == expected
    assert ot.exchange_counts(torch.tensor(counts, device=device), group) == expected


@pytest.mark.slow
@on_devices(2)
def test_compiled_and_recomputed_models_have_the_same_gradients(device):
    world = orthostrat.get_group()

    def model(x):
        x = ot.all_gather(x.sin(), world, 1) * (world.rank + 1)
        x = ot.reduce_from_group(x.cos(), world)
        return ot.copy_to_group(x.sin(), world).square().sum()

    results = []
    for run in (
        model,
        torch.compile(model, backend="aot_eager"),
        functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=True),
        functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False),
    ):
        x = noise((2, 3), world.rank, device).requires_grad_()
        run(x).backward()
        results.append(x.grad)
    torch.testing.assert_close(results[1:], results[:1] * 3)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(model, backend="eager", fullgraph=True)(x)
    with pytest.raises(RuntimeError, match="all_gather cannot be traced by make_fx"):
        torch.fx.experimental.proxy_tensor.make_fx(model)(x)


@on_devices(3)
def test_members_that_disagree_are_named(device):
    orthostrat.init(check=device == "cuda")
    world = orthostrat.get_group()
    odd = world.rank == 1

    def disagreement(message):
        return pytest.raises(orthostrat.MismatchError, match=message)

    x = torch.ones(3, 6, device=device, requires_grad=True)
    for call in (ot.copy_to_group, ot.all_to_all):
        with disagreement(r"ranks \[0, 2\] are in .* needing a gradient; ranks \[1\]") as caught:
            call(x.detach() if odd else x, world)
        assert caught.value.culprits == [1]
    # Its backward pass sends nothing, so nobody waits.
    assert ot.reduce_from_group(x.detach() if odd else x, world).eq(3).all()
    with disagreement(r"shape \(3, 6\).* shape \(6, 3\)"):
        ot.all_gather(x.T if odd else x, world, 0)
    with disagreement("dim=0.*dim=1"):
        ot.reduce_scatter(x, world, int(odd))

    # One member leaves a result unused, and goes on to another sum of the same size.
    y = ot.copy_to_group(x, world)
    with disagreement(r"backward pass of copy_to_group .*\[1\] are in reduce_from_group"):
        ot.reduce_from_group(x, world) if odd else y.sum().backward()

    with pytest.raises(ValueError, match=r"equally many counts, but gave \[3, 6, 3\]"):
        ot.exchange_counts([1] * (6 if odd else 3), world)
    with disagreement("rank 2 sends 6 elements to rank 1, which expects 12"):
        ot.all_to_all(x, world, counts=[1, 1, 1], out_counts=[1, 1, 2 if odd else 1])


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.filterwarnings("ignore:.*(nested|quantize).*")
def test_bad_input_is_refused_before_anything_is_sent():
    world, x = orthostrat.get_group(), torch.ones(3, 2)

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    def uneven(counts, out_counts=(1, 1), **dims):
        return ot.all_to_all(x, world, counts=counts, out_counts=out_counts, **dims)

    others = orthostrat.new_group([1 - world.rank])
    quantized = torch.quantize_per_tensor(x, 1, 0, torch.qint8)
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2,))
    table = ot.copy_to_group(x.clone().requires_grad_(), world)
    looked_up = torch.nn.functional.embedding(torch.tensor([0]), table, sparse=True)
    wrong_values = {
        "copy_to_group: a torch.sparse_coo tensor": lambda: ot.copy_to_group(x.to_sparse(), world),
        "backward pass of copy_to_group: a torch.sparse_coo": looked_up.sum().backward,
        "a nested tensor": lambda: ot.all_gather(torch.nested.nested_tensor([x]), world, 0),
        "a quantized tensor": lambda: ot.all_gather(quantized, world, 0),
        "not a member": lambda: ot.scatter_to_group(x, others, 0),
        r"scatter_to_group: dim=0 of shape \(3, 2\)": lambda: ot.scatter_to_group(x, world, 0),
        "has size 3, which 2 members cannot share": lambda: ot.reduce_scatter(x, world, -2),
        "scatter_dim=0 of shape": lambda: ot.all_to_all(x, world),
        "dim=2 is out of range": lambda: ot.gather_from_group(x, world, 2),
        r"dim=0 is out of range for shape \(\)": lambda: ot.all_gather(x.sum(), world, 0),
        "give both counts and out_counts": lambda: uneven([1, 2], None),
        "counts are rows": lambda: uneven([1, 2], gather_dim=1),
        "each of 2 members, but have 3 and 2": lambda: uneven([1, 1, 1]),
        "add up to 2, but the tensor has 3 rows": lambda: uneven([1, 1]),
        "out_counts must not be negative": lambda: uneven([1, 2], [-1, 1]),
        "each of 2 members, but have 3$": lambda: ot.exchange_counts([1, 2, 3], world),
    }
    wrong_types = {
        "expected a torch.Tensor, not list": lambda: ot.reduce_from_group([1.0], world),
        "a Wrapper is not supported": lambda: ot.reduce_from_group(wrapper, world),
        "must be an orthostrat.Group.* not NoneType": lambda: ot.copy_to_group(x, None),
        "dim must be an integer, not float": lambda: ot.all_gather(x, world, 1.0),
        "counts must be a sequence of integers": lambda: uneven(torch.tensor([1.0, 2.0])),
    }
    # On one rank only, so that anything sent would upset the sum below.
    for error, misuses in [(ValueError, wrong_values), (TypeError, wrong_types)] * world.rank:
        for message, misuse in misuses.items():
            with pytest.raises(error, match=message):
                misuse()
    assert ot.reduce_from_group(x, world).eq(2).all()


DRY_RUN = """
import sys, torch, orthostrat, orthostrat.torch as ot
orthostrat.init("dry", rank=2, world_size=4)
x = ot.copy_to_group(torch.arange(4.0, requires_grad=True), orthostrat.get_group())
assert ot.scatter_to_group(x, orthostrat.get_group(), 0).tolist() == [2]
assert "torch._dynamo" not in sys.modules
"""


def test_local_steps_need_no_peers_and_no_compiler():
    command = [sys.executable, "-c", DRY_RUN]
    result = subprocess.run(command, env=clean_environ(), capture_output=True, timeout=DEADLINE)
    assert result.returncode == 0, result.stderr.decode()


SKIPPED_BACKWARD = """
import pytest, torch, orthostrat, orthostrat.torch as ot
orthostrat.init("mpi")
world, x = orthostrat.get_group(), torch.ones(3, requires_grad=True)
y = ot.copy_to_group(x, world)
with pytest.raises(orthostrat.MismatchError, match="backward pass of copy_to_group"):
    ot.reduce_from_group(x, world) if world.rank else y.sum().backward()
"""


@pytest.mark.slow
@needs(MPICH)
def test_a_skipped_backward_pass_is_named_on_mpi():
    paths = os.pathsep.join([MPICH.environ()["PYTHONPATH"], sysconfig.get_path("purelib")])
    result = MPICH.run(2, "-c", SKIPPED_BACKWARD, env={"PYTHONPATH": paths})
    assert result.returncode == 0, result.stderr
