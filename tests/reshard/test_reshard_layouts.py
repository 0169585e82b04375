"""Reshard between seeded pairs of layouts, on every backend, beside NumPy's indexing.

`python test_reshard_layouts.py BACKEND PAIRS` is one rank of the tests across hosts.
"""

import math
import random
import sys
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import standin
from support import launched
from support.backends import Host, StandIn, on_backends
from support.checkpoints import cut, noise, same
from support.devices import needs_standin
from support.frameworks import needs_torch
from support.hosts import INTERFACE, two_hosts
from support.mpis import each_mpi
from support.processes import clean_environ, run_together

import orthostrat
from orthostrat import Layout, Part, Reshard, _core
from orthostrat._checkpoint.entries import FlatPart

FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
TYPES = [*FLOATS, "uint8", "int16", "int64", "complex64"]
Transfers = _core._Transfers


def draw_layout(rng, size):
    ranks = rng.sample(range(size), rng.choice([size, rng.randint(1, size)]))
    degrees, left = {}, len(ranks)
    for axis in "ab":
        degrees[axis] = rng.choice([n for n in range(1, left + 1) if left % n == 0])
        left //= degrees[axis]
    return Layout(degrees | {"c": left}, ranks)


def draw_boxes(rng, box, count):
    """Cuts a box, which is a list of slices, into `count` boxes. Some may be empty."""
    if count == 1:
        return [box]
    k, some = rng.randrange(len(box)), rng.randint(1, count - 1)
    at = rng.randint(box[k].start, box[k].stop)
    low, high = list(box), list(box)
    low[k], high[k] = slice(box[k].start, at), slice(at, box[k].stop)
    return draw_boxes(rng, low, some) + draw_boxes(rng, high, count - some)


class Held(NamedTuple):
    """A rank's elements, as their numbers in the whole tensor, and how it makes their entry."""

    numbers: np.ndarray
    entry: object


def draw_holders(rng, numbers, layout):
    """What each rank that names the tensor holds of it."""
    kind = rng.choice(["placement", "placement", "flat", "parts", "parts", "plain"])
    some = rng.sample(list(layout.ranks), rng.randint(1, layout.size))
    if kind == "plain" or (kind == "parts" and not numbers.ndim):
        return {rank: Held(numbers, lambda tensor: tensor) for rank in some}
    if kind == "parts":
        boxes = draw_boxes(rng, [slice(0, n) for n in numbers.shape], rng.randint(1, len(some)))
        return {
            rank: Held(
                numbers[tuple(box)],
                lambda tensor, box=box: Part(tensor, [each.start for each in box], numbers.shape),
            )
            for rank, box in zip(some, boxes * len(some), strict=False)
        }
    axes = [[] for _ in range(numbers.ndim + 1)]
    for axis in rng.sample(layout.names, 3):
        rng.choice(axes).append(axis)
    placement = tuple(tuple(each) or None for each in axes[1:])
    if kind == "placement":
        return {
            rank: Held(cut(numbers, placement, layout, rank), lambda tensor: (tensor, placement))
            for rank in layout.ranks
        }
    # The replicas of a cell divide its elements, as the shards of an optimizer do.
    replicas, held = {}, {}
    for rank in layout.ranks:
        coord = layout.coord(rank)._asdict()
        replicas.setdefault(tuple(coord[a] for each in axes[1:] for a in each), []).append(rank)
    for ranks in replicas.values():
        cell = cut(numbers, placement, layout, ranks[0])
        ranges = draw_boxes(rng, [slice(0, cell.size)], rng.randint(1, len(ranks)))
        for rank, [own] in zip(ranks, ranges * len(ranks), strict=False):
            piece = own.start, own.stop, cell.shape, False
            held[rank] = Held(
                cell.reshape(-1)[own],
                lambda tensor, piece=piece: (FlatPart(tensor, 0, *piece), placement),
            )
    return held


class Local:
    """A tensor with seeded strides, inside memory that is checked whole."""

    def __init__(self, rng, backend, numbers, dtype):
        self.backend, self.numbers, self.dtype = backend, numbers, np.dtype(dtype)
        order, strides, self.length = list(range(numbers.ndim)), [0] * numbers.ndim, 1
        is_plain = rng.random() < 0.5
        if not is_plain:
            rng.shuffle(order)
        self.offset = rng.randrange(3)
        for k in reversed(order):
            strides[k] = self.length * (1 if is_plain else rng.choice([1, 1, 2]))
            self.length = strides[k] * max(1, numbers.shape[k]) + (not is_plain) * rng.randrange(2)
            if not is_plain and backend.name != "nccl" and numbers.size and rng.random() < 0.15:
                self.offset += strides[k] * (numbers.shape[k] - 1)
                strides[k] *= -1
        self.strides, self.length = tuple(strides), self.length + 2
        self.memory = backend.tensor(np.zeros(self.length, dtype))
        self.tensor = self.view(self.memory)

    def view(self, memory):
        shape, size = self.numbers.shape, self.dtype.itemsize
        if isinstance(memory, np.ndarray):
            steps = [stride * size for stride in self.strides]
            return np.ndarray(shape, self.dtype, memory, self.offset * size, steps)
        if isinstance(memory, standin.Tensor):
            return memory._view(shape, self.strides, self.offset)
        return memory.as_strided(shape, self.strides, self.offset)

    def holding(self, whole):
        memory = np.zeros(self.length, self.dtype)
        self.view(memory)[...] = whole.reshape(-1)[self.numbers]
        return memory

    def fill(self, whole):
        if isinstance(self.memory, standin.Tensor):
            self.memory.copy_from(self.holding(whole))
        else:
            self.memory[...] = self.backend.tensor(self.holding(whole))

    def holds(self, whole):
        return same(self.backend.numpy(self.memory), self.holding(whole))


def draw_values(shape, types, seed):
    """A whole tensor as the source has it, and as the target should."""
    if types[0] == types[1]:
        return [noise(shape, types[0], seed)] * 2
    # float64 reaches 16 bits by way of float32.
    values = np.array(np.random.default_rng(seed).normal(size=shape) * 100).astype(types[0])
    return values, values.astype("float32").astype(types[1])


def in_more_rounds(factor):
    """Small tensors would otherwise travel in one round."""

    class Planned:
        def __init__(self, *arguments):
            self.real = Transfers(*arguments)

        def __getattr__(self, name):
            return getattr(self.real, name)

        def count_rounds(self, is_on_device):
            return self.real.count_rounds(is_on_device) * factor

    return mock.patch.object(_core, "_Transfers", Planned)


def check_pair(seed, backend):
    """Returns the bytes that this rank has sent and received."""
    rank, size = orthostrat.get_rank(), orthostrat.get_world_size()
    rng, own_rng = random.Random(seed), random.Random(f"{seed} {rank}")
    layouts = draw_layout(rng, size), draw_layout(rng, size)
    if rank not in layouts[0] and rank not in layouts[1]:
        return 0, 0
    cast, factor = rng.random() < 0.3, rng.choice([1, 1, 2, 5])
    on_host = rng.choice([0, 0, 0, 0.3])
    entries, tensors, wholes, lacking = ({}, {}), ({}, {}), {}, 0
    for family in range(rng.randint(1, 4)):
        shape = [rng.choice([0, *range(1, 8), *range(2, 6), 19]) for _ in range(rng.randrange(5))]
        numbers = np.arange(math.prod(shape)).reshape(shape)
        types = rng.choices(FLOATS, k=2) if cast else [rng.choice(TYPES)] * 2
        held = [draw_holders(rng, numbers, layout).get(rank) for layout in layouts]
        for name in [f"{family}.{n}" for n in range(rng.choice([1, 1, 3]))]:
            wholes[name] = shape, types
            sides = [0] if rng.random() < 0.1 and name != "0.0" else [0, 1]
            for side in [side for side in sides if held[side]]:
                memory = Host() if own_rng.random() < on_host else backend
                local = tensors[side][name] = Local(
                    own_rng, memory, held[side].numbers, types[side]
                )
                entries[side][name] = held[side].entry(local.tensor)
            if name in tensors[1]:
                missing = np.setdiff1d(held[1].numbers, held[0].numbers if held[0] else [])
                lacking += missing.size * min(np.dtype(each).itemsize for each in types)
    entries = [dict(own_rng.sample(list(each.items()), len(each))) for each in entries]
    with in_more_rounds(factor):
        reshard = Reshard(entries[0], layouts[0], entries[1], layouts[1], cast=cast)
    with reshard:
        assert reshard.received_bytes == lacking, f"seed {seed}"
        for run in range(rng.choice([1, 1, 2])):
            values = {
                name: draw_values(*each, [seed, run, number])
                for number, (name, each) in enumerate(wholes.items())
            }
            for name, local in tensors[0].items():
                local.fill(values[name][0])
            reshard.run()
            for side in (0, 1):
                for name, local in tensors[side].items():
                    assert local.holds(values[name][side]), f"seed {seed}: {name}"
    return reshard.sent_bytes, reshard.received_bytes


def check_pairs(backend, seeds):
    own = [check_pair(seed, backend) for seed in seeds]
    sent, received = np.sum(orthostrat.get_group().all_gather_object(own), axis=0).T
    assert sent.tolist() == received.tolist()
    assert np.count_nonzero(sent) > len(seeds) / 2


@on_backends(4)
def test_seeded_pairs(backend):
    check_pairs(backend, range(20 if backend.on_device else 60))


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(1000, 3000), marks=pytest.mark.ranks(3, timeout=600)),
        pytest.param(range(3000, 10000), marks=pytest.mark.ranks(4, timeout=600)),
        pytest.param(range(10000, 11000), marks=pytest.mark.ranks(8, timeout=600)),
    ],
    ids=len,
)
def test_ten_thousand_seeded_pairs(seeds):
    check_pairs(Host(), seeds)


@pytest.mark.slow
@on_backends(4, only=["standin"], versions=("2.14.3", None), timeout=600)
def test_more_seeded_pairs_on_the_stand_in(backend):
    check_pairs(backend, range(200, 450))


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


def assert_ran(hosts, results, backend):
    assert launched.reports(hosts.directory, *results)["backend"] == [backend] * 4


@pytest.mark.slow
@each_mpi
def test_seeded_pairs_across_hosts_on_mpi(hosts, mpi):
    assert_ran(hosts, [hosts.mpiexec(mpi, 2, __file__, "host", 100)], "mpi")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "backend"),
    [
        pytest.param("host", "gloo", marks=needs_torch),
        pytest.param("standin", "nccl", marks=[needs_standin, needs_torch]),
    ],
)
def test_seeded_pairs_across_hosts_without_mpi(hosts, memory, backend):
    if memory == "standin":
        standin.build()
    environ = clean_environ() | {
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "4",
        "ORTHOSTRAT_STORE": str(hosts.directory / "store"),
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "STANDIN_SOCKETS": str(hosts.directory),
    }
    commands = [
        host.command(
            *("env", f"RANK={rank}", f"LOCAL_RANK={rank % 2}"),
            *(sys.executable, __file__, memory, 50),
        )
        for rank, host in enumerate([hosts.alpha] * 2 + [hosts.beta] * 2)
    ]
    assert_ran(hosts, run_together(commands, environ, timeout=300), backend)


def main(memory, pairs):
    backend = StandIn(None) if memory == "standin" else Host()
    check_pairs(backend, range(500, 500 + int(pairs)))
    launched.report(backend=orthostrat.get_group().backend_for(backend.tensor([0])))
    backend.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
