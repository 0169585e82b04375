"""Seeded random programs of collectives, and the result that each call must give.

Every rank runs the same list of calls, each on its own group along some axes of a random layout. No
two calls of a program have the same size.
"""

import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import orthostrat
from orthostrat import Layout

Array = NDArray[Any]
REDUCING, ROOTED = (
    ("all_reduce", "reduce", "reduce_scatter"),
    ("broadcast", "reduce", "gather", "scatter"),
)
METHODS = sorted({*REDUCING, *ROOTED, "all_gather", "all_to_all", "transfer"})
PARTED_IN, PARTED_OUT = (
    ("reduce_scatter", "all_to_all", "scatter"),
    ("all_gather", "all_to_all", "gather"),
)
REDUCTIONS: dict[str, Callable[..., Array]] = {"sum": np.sum, "max": np.max, "min": np.min}
TYPES = ("float32", "int32", "float64", "int64")


@dataclass(frozen=True)
class Call:
    number: int
    axes: tuple[str, ...]
    method: str
    """A `transfer` goes from each even member to the next. An odd one out does nothing."""
    count: int
    dtype: str
    reduction: str
    root: int
    lag: int
    """If not 0, it runs beside so many later calls."""


@dataclass(frozen=True)
class Program:
    layout: Layout
    calls: list[Call]

    def members(self, call: Call, rank: int) -> list[int]:
        """Those who take part with `rank`."""
        row = next(row for row in self.layout.groups(*call.axes) if rank in row)
        start = row.index(rank) // 2 * 2
        return row[start : start + 2] if call.method == "transfer" else row


def make_program(
    rng: random.Random, size: int, length: int, *, most_lag: int = 0, large: float = 0.1
) -> Program:
    """`large` is the share of calls that take several rounds of shared memory."""
    degrees, left = [1, 1, 1], size
    for prime in range(2, size + 1):
        while left % prime == 0:
            left //= prime
            degrees[rng.randrange(3)] *= prime
    layout = Layout(zip(("pp", "dp", "tp"), degrees, strict=True), rng.sample(range(size), size))
    names = [name for name, degree in zip(layout.names, degrees, strict=True) if degree > 1]
    calls = []
    for number, count in enumerate(rng.sample(range(1, 4 * length), length)):
        axes = tuple(name for name in names if rng.random() < 0.5) or (rng.choice(names),)
        calls.append(
            Call(
                number,
                axes,
                rng.choice(METHODS),
                count + (rng.random() < large) * 70_000,
                rng.choice(TYPES),
                rng.choice(list(REDUCTIONS)),
                rng.randrange(len(layout.groups(*axes)[0])),
                rng.randint(0, most_lag),
            )
        )
    # So that no rank can end in good order unless all do.
    calls[-1] = replace(calls[-1], axes=tuple(names), method="all_reduce")
    return Program(layout, calls)


def input_of(call: Call, rank: int, members: int) -> Array:
    """Small whole numbers, whose sums are exact in any order."""
    count = call.count * (members if call.method in PARTED_IN else 1)
    return ((np.arange(count) * (2 * rank + 1) + 31 * call.number + rank) % 1009).astype(call.dtype)


def buffers_of(call: Call, rank: int, members: list[int]) -> tuple[Array, Array]:
    """The input and the output, which are one for a call that works in place."""
    tensor = input_of(call, rank, len(members))
    if call.method not in (*PARTED_IN, *PARTED_OUT):
        return tensor, tensor
    count = call.count * (len(members) if call.method in PARTED_OUT else 1)
    return tensor, np.full(count, -1, call.dtype)


def is_right(call: Call, rank: int, members: list[int], output: Array) -> bool:
    position, size = members.index(rank), len(members)
    inputs = np.stack([input_of(call, member, size) for member in members])
    if call.method in PARTED_IN:
        inputs = inputs.reshape(size, size, -1)[:, position]
    if call.method in ("reduce", "gather") and position != call.root:
        return True
    if call.method in REDUCING:
        due = REDUCTIONS[call.reduction](inputs, axis=0)
    elif call.method in PARTED_OUT:
        due = inputs.ravel()
    else:
        due = inputs[0 if call.method == "transfer" else call.root]
    return bool(np.array_equal(output, due))


class Ours:
    """Makes a program's calls on orthostrat."""

    def __init__(self, layout: Layout) -> None:
        self._group_along = functools.cache(orthostrat.OrthogonalStrategy.from_layout(layout).group)

    def start(self, call: Call, tensor: Any, out: Any) -> Callable[[], object]:
        """Returns what waits for its end."""
        group, method = self._group_along(*call.axes), call.method
        options: dict[str, Any] = {"sync_op": call.lag == 0}
        if method in REDUCING:
            options["op"] = call.reduction
        if method in ROOTED:
            options["root"] = call.root
        if method == "transfer":
            method, options["peer"] = "recv" if group.rank % 2 else "send", group.rank ^ 1
        task = getattr(group, method)(*([tensor] if out is tensor else [out, tensor]), **options)
        return task.wait if call.lag else lambda: None


class InMemoryOf(Ours):
    """On tensors of one of the backends in tests/support/backends.py."""

    def __init__(self, layout: Layout, backend: Any) -> None:
        super().__init__(layout)
        self._backend = backend

    def start(self, call: Call, tensor: Any, out: Any) -> Callable[[], object]:
        there = self._backend.tensor(tensor)
        out_there = there if out is tensor else self._backend.tensor(out)
        wait = super().start(call, there, out_there)

        def fetch() -> None:
            wait()
            out[:] = self._backend.numpy(out_there)

        return fetch


class WrongResultError(Exception):
    """A call returned, and its output is not what the program means."""


def find_wrong(
    program: Program, calls: list[Call], rank: int, library: Any, before: Callable[[Call], object]
) -> Iterator[Call]:
    """Makes `calls`, which may be a faulty copy of the program's. Yields the wrong ones."""
    running: list[tuple[int, Callable[[], object], Call, list[int], Array]] = []
    for position, call in enumerate(calls):
        before(call)
        if len(members := program.members(call, rank)) > 1:
            tensor, out = buffers_of(call, rank, members)
            running.append(
                (position + call.lag, library.start(call, tensor, out), call, members, out)
            )
        for each in [each for each in running if each[0] <= position or call is calls[-1]]:
            running = [other for other in running if other is not each]
            _, wait, ended, members, out = each
            wait()
            if not is_right(program.calls[ended.number], rank, members, out):
                yield ended


def run(
    program: Program, calls: list[Call], rank: int, library: Any, before: Callable[[Call], object]
) -> None:
    for call in find_wrong(program, calls, rank, library, before):
        raise WrongResultError(f"rank {rank}: {call}")
