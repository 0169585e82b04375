"""The checks of `orthostrat doctor --full`, as one rank runs them.

A wrong result is noted and the check goes on, so that the ranks keep making the same calls.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import orthostrat
from orthostrat import nccl
from orthostrat._cli.bench.patterns import DTYPES, PERIOD, Dtype
from orthostrat._cli.doctor.cuda import Stream
from orthostrat._cli.doctor.memory import GUARD, UNWRITTEN, GpuMemory, HostMemory, Tensor
from orthostrat._cli.doctor.values import FLOAT8, Reduction, first_difference, noise, reductions_of

_WORD, _FLOAT = DTYPES["uint32"], DTYPES["float32"]
# Elements. Enough for each backend's algorithms for large tensors.
_LARGE = 1 << 20
# Long enough that work which fails to wait for a stream runs first.
_DELAY_SECONDS = 0.05
# With more, an average of float8 underflows.
_MOST_RANKS_FOR_FLOAT8 = 256


class Trial:
    """Makes one rank's tensors, and notes its wrong results."""

    def __init__(self, memory: HostMemory | GpuMemory) -> None:
        self.memory, self.group = memory, orthostrat.get_group()
        self.cases, self.wrong = 0, list[str]()
        self.case, self.started = "", time.monotonic()

    def begin(self, case: str) -> None:
        """Start a case, which frees the tensors of the last one."""
        self.memory.release()
        self.case, self.started = case, time.monotonic()
        self.cases += 1

    def tensor(self, dtype: Dtype, data: bytes) -> Tensor:
        return Tensor(self.memory, dtype, data)

    def empty(self, dtype: Dtype, count: int) -> Tensor:
        return self.tensor(dtype, UNWRITTEN * (count * dtype.size))

    def message(self, dtype: Dtype, count: int, source: int, target: int | None = None) -> bytes:
        """What one member sends to another, or to all. No two messages are alike."""
        return noise(count * dtype.size, self.cases, self.group.id, source, target)

    def reduction(self, dtype: Dtype, op: str, *label: object) -> Reduction:
        return Reduction(dtype, op, self.group.nranks, self.cases, self.group.id, *label)

    def note(self, problem: str) -> None:
        self.wrong.append(f"{self.case}: {problem}")

    def expect(self, tensor: Tensor, right: bytes, tolerance: float = 0) -> None:
        found, guard = tensor.read()
        if problem := first_difference(tensor.element, found, right, tolerance):
            self.note(problem)
        elif guard != GUARD:
            self.note("it wrote past the end of the tensor")


def _all_reduce(trial: Trial, dtype: Dtype, count: int, op: str = "sum") -> None:
    group, values = trial.group, trial.reduction(dtype, op)
    mine, right = values.input(group.rank, count), values.result(count)
    tensor, out = trial.tensor(dtype, mine), trial.empty(dtype, count)
    group.all_reduce(tensor, op, out=out)
    trial.expect(out, right, values.tolerance)
    trial.expect(tensor, mine)
    group.all_reduce(tensor, op)
    trial.expect(tensor, right, values.tolerance)


def _reduce(trial: Trial, dtype: Dtype, count: int, op: str = "sum") -> None:
    group, values = trial.group, trial.reduction(dtype, op)
    root, mine = trial.cases % group.nranks, values.input(group.rank, count)
    tensor = trial.tensor(dtype, mine)
    group.reduce(tensor, root, op)
    if group.rank == root:
        trial.expect(tensor, values.result(count), values.tolerance)
    else:
        trial.expect(tensor, mine)


def _parts(trial: Trial, total: int, uneven: bool = False, turn: int = 0) -> list[int]:
    """Each member's share of about `total` elements. Some uneven shares are empty."""
    members = trial.group.nranks
    share = -(-total // members)
    return [share * ((at + turn + 2) % 3 if uneven else 1) for at in range(members)]


def _reduce_scatter(
    trial: Trial, dtype: Dtype, count: int, op: str = "sum", *, uneven: bool = False
) -> None:
    group, values, counts = trial.group, trial.reduction(dtype, op), _parts(trial, count, uneven)
    tensor = trial.tensor(dtype, values.input(group.rank, sum(counts)))
    out = trial.empty(dtype, counts[group.rank])
    group.reduce_scatter(out, tensor, op, counts=counts if uneven else None)
    right = values.result(counts[group.rank], first=sum(counts[: group.rank]))
    trial.expect(out, right, values.tolerance)


def _broadcast(trial: Trial, dtype: Dtype, count: int) -> None:
    group, root = trial.group, trial.cases % trial.group.nranks
    tensor = trial.tensor(dtype, trial.message(dtype, count, group.rank))
    group.broadcast(tensor, root)
    trial.expect(tensor, trial.message(dtype, count, root))


def _from_each(trial: Trial, dtype: Dtype, counts: Sequence[int]) -> list[bytes]:
    return [trial.message(dtype, count, source) for source, count in enumerate(counts)]


def _all_gather(trial: Trial, dtype: Dtype, count: int, *, uneven: bool = False) -> None:
    group, counts = trial.group, _parts(trial, count, uneven)
    parts, out = _from_each(trial, dtype, counts), trial.empty(dtype, sum(counts))
    group.all_gather(out, trial.tensor(dtype, parts[group.rank]), counts=counts if uneven else None)
    trial.expect(out, b"".join(parts))


def _all_gather_list(trial: Trial, dtype: Dtype, count: int) -> None:
    group, counts = trial.group, _parts(trial, count)
    parts, outs = _from_each(trial, dtype, counts), [trial.empty(dtype, each) for each in counts]
    group.all_gather(outs, trial.tensor(dtype, parts[group.rank]))
    for out, part in zip(outs, parts, strict=True):
        trial.expect(out, part)


def _all_gather_partial(trial: Trial, dtype: Dtype, count: int) -> None:
    group, counts = trial.group, _parts(trial, count)
    parts, out = _from_each(trial, dtype, counts), trial.empty(dtype, sum(counts))
    whole = b"".join(
        part if at == group.rank else bytes(len(part)) for at, part in enumerate(parts)
    )
    group.all_gather_partial(out, trial.tensor(dtype, whole), group.nranks, group.rank)
    trial.expect(out, b"".join(parts))


def _all_to_all(trial: Trial, dtype: Dtype, count: int, *, uneven: bool = False) -> None:
    # What i sends to j is as long as what j sends to i.
    group, counts = trial.group, _parts(trial, count, uneven, turn=trial.group.rank)
    sent = (trial.message(dtype, each, group.rank, peer) for peer, each in enumerate(counts))
    right = (trial.message(dtype, each, peer, group.rank) for peer, each in enumerate(counts))
    out, given = trial.empty(dtype, sum(counts)), counts if uneven else None
    group.all_to_all(out, trial.tensor(dtype, b"".join(sent)), counts=given, out_counts=given)
    trial.expect(out, b"".join(right))


def _gather(trial: Trial, dtype: Dtype, count: int) -> None:
    group, root, counts = trial.group, trial.cases % trial.group.nranks, _parts(trial, count)
    parts = _from_each(trial, dtype, counts)
    out = trial.empty(dtype, sum(counts)) if group.rank == root else None
    group.gather(out, trial.tensor(dtype, parts[group.rank]), root)
    if out:
        trial.expect(out, b"".join(parts))


def _scatter(trial: Trial, dtype: Dtype, count: int) -> None:
    group, root, counts = trial.group, trial.cases % trial.group.nranks, _parts(trial, count)
    parts, out = _from_each(trial, dtype, counts), trial.empty(dtype, counts[0])
    group.scatter(out, trial.tensor(dtype, b"".join(parts)) if group.rank == root else None, root)
    trial.expect(out, parts[group.rank])


def _ring(trial: Trial, dtype: Dtype, count: int) -> None:
    group = trial.group
    following, previous = (group.rank + 1) % group.nranks, (group.rank - 1) % group.nranks
    mine, theirs = (trial.message(dtype, 2 * count, each) for each in (group.rank, previous))
    tensor = trial.tensor(dtype, mine)
    whole, half = trial.empty(dtype, 2 * count), trial.empty(dtype, 2 * count)
    with orthostrat.batch():
        group.send(tensor, following)
        group.send_partial(tensor, following, 2, 1)
        group.recv(whole, previous)
        group.recv_partial(half, previous, 2, 1)
    trial.expect(whole, theirs)
    middle = count * dtype.size
    trial.expect(half, UNWRITTEN * middle + theirs[middle:])


_REDUCING = {"all_reduce": _all_reduce, "reduce": _reduce, "reduce_scatter": _reduce_scatter}
_COPYING: dict[str, Callable[[Trial, Dtype, int], None]] = {
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "gather": _gather,
    "scatter": _scatter,
    "send and recv": _ring,
}
_VARIANTS: dict[str, Callable[[Trial, Dtype, int], None]] = {
    "uneven reduce_scatter": partial(_reduce_scatter, uneven=True),
    "uneven all_gather": partial(_all_gather, uneven=True),
    "uneven all_to_all": partial(_all_to_all, uneven=True),
    "all_gather into a list": _all_gather_list,
    "all_gather_partial": _all_gather_partial,
}


def _first_call(trial: Trial) -> None:
    trial.begin("all_reduce of 1 x float32")
    _all_reduce(trial, _FLOAT, 1)


def _operations(trial: Trial) -> None:
    operations = {**_REDUCING, **_COPYING, **_VARIANTS}
    for count, (name, run) in itertools.product((1, PERIOD, _LARGE + 1), operations.items()):
        trial.begin(f"{name} of {count:,} x uint32")
        run(trial, _WORD, count)
    group = trial.group
    trial.begin("barrier and objects")
    group.barrier()
    if group.all_gather_object(-group.rank) != [-rank for rank in range(group.nranks)]:
        trial.note("all_gather_object gave other objects")
    if group.broadcast_object({"from": group.rank}, 1) != {"from": 1}:
        trial.note("broadcast_object gave another object")


def _types(trial: Trial) -> None:
    for dtype, (name, run) in itertools.product(DTYPES.values(), _COPYING.items()):
        trial.begin(f"{name} of {dtype.name}")
        run(trial, dtype, PERIOD)


def _can_reduce_float8(trial: Trial) -> bool:
    memory = trial.memory
    if isinstance(memory, HostMemory) or trial.group.nranks > _MOST_RANKS_FOR_FLOAT8:
        return False
    capability = float(memory.driver.describe(memory.index)["compute_capability"])
    return all(trial.group.all_gather_object(capability >= 9 and nccl.version() >= 22400))


def _reductions(trial: Trial) -> None:
    dtypes = [*DTYPES.values(), *(FLOAT8 if _can_reduce_float8(trial) else ())]
    for dtype, (name, run) in itertools.product(dtypes, _REDUCING.items()):
        for op in reductions_of(dtype, isinstance(trial.memory, GpuMemory)):
            trial.begin(f"{name} of {dtype.name} with {op}")
            run(trial, dtype, PERIOD, op)


def _tasks(trial: Trial) -> None:
    trial.begin("several all_reduce calls in flight")
    group, counts = trial.group, (_LARGE, 1, PERIOD, _LARGE)
    sums = [trial.reduction(_FLOAT, "sum", number) for number in range(len(counts))]
    cases = list(zip(sums, counts, strict=True))
    tensors = [trial.tensor(_FLOAT, values.input(group.rank, count)) for values, count in cases]
    tasks = [group.all_reduce(tensor, sync_op=False) for tensor in tensors]
    for task, tensor, (values, count) in reversed(list(zip(tasks, tensors, cases, strict=True))):
        task.wait()
        trial.expect(tensor, values.result(count))


def _streams(trial: Trial) -> None:
    memory, group = trial.memory, trial.group
    assert isinstance(memory, GpuMemory)
    writer, reader = Stream(memory.driver, new=True), Stream(memory.driver, new=True)

    def on_the_current_stream(tensor: Tensor) -> None:
        memory.current = writer
        group.all_reduce(tensor)

    def on_a_named_stream(tensor: Tensor) -> None:
        group.all_reduce(tensor, stream=writer)
        memory.current = writer

    def awaited_by_another_stream(tensor: Tensor) -> None:
        memory.current = writer
        task = group.all_reduce(tensor, sync_op=False)
        memory.current = reader
        task.wait()

    for call in (on_the_current_stream, on_a_named_stream, awaited_by_another_stream):
        trial.begin(f"all_reduce {call.__name__.replace('_', ' ')}")
        values = trial.reduction(_FLOAT, "sum")
        source = trial.tensor(_FLOAT, values.input(group.rank, PERIOD))
        tensor = trial.empty(_FLOAT, PERIOD)
        writer.delay(_DELAY_SECONDS)
        writer.copy(tensor.address, source.address, source.bytes)
        call(tensor)
        trial.expect(tensor, values.result(PERIOD))
        memory.current = memory.default


def _graph(trial: Trial) -> None:
    memory, group = trial.memory, trial.group
    assert isinstance(memory, GpuMemory)
    following, previous = (group.rank + 1) % group.nranks, (group.rank - 1) % group.nranks
    trial.begin("a capture of all_reduce, send and recv")
    given, total, overlapped, received = (trial.empty(_WORD, PERIOD) for _ in range(4))
    stream = memory.current = Stream(memory.driver, new=True)

    def step() -> None:
        group.all_reduce(given, out=total)
        group.all_reduce(given, out=overlapped, sync_op=False).wait()
        with orthostrat.batch():
            group.send(given, following)
            group.recv(received, previous)

    step()
    stream.synchronize()
    with stream.capture(step) as replay:
        for number in range(3):
            trial.case = f"replay {number + 1} of a graph"
            values = trial.reduction(_WORD, "sum", number)
            source = trial.tensor(_WORD, values.input(group.rank, PERIOD))
            stream.copy(given.address, source.address, source.bytes)
            replay()
            trial.expect(total, values.result(PERIOD))
            trial.expect(overlapped, values.result(PERIOD))
            trial.expect(received, values.input(previous, PERIOD))
    memory.current = memory.default


def _pipeline(trial: Trial) -> None:
    layout = orthostrat.Layout({"pp": trial.group.nranks})
    pp = orthostrat.OrthogonalStrategy.from_layout(layout).strategy_group("pp")
    stage, has_previous, has_next = pp.stage, not pp.is_first_stage, not pp.is_last_stage

    for count in (1, _LARGE):
        message = partial(trial.message, _WORD, count)
        trial.begin(f"an exchange of {count:,} x uint32 with both neighbours")
        activation, gradient = trial.empty(_WORD, count), trial.empty(_WORD, count)
        pp.exchange(
            send_forward=trial.tensor(_WORD, message(stage, stage + 1)) if has_next else None,
            send_backward=trial.tensor(_WORD, message(stage, stage - 1)) if has_previous else None,
            recv_forward=activation if has_previous else None,
            recv_backward=gradient if has_next else None,
        )
        if has_previous:
            trial.expect(activation, message(stage - 1, stage))
        if has_next:
            trial.expect(gradient, message(stage + 1, stage))

    trial.begin("an activation through all stages")
    tensor = trial.tensor(_WORD, trial.message(_WORD, PERIOD, stage))
    if has_previous:
        pp.recv_forward(tensor)
    if has_next:
        pp.send_forward(tensor)
    trial.expect(tensor, trial.message(_WORD, PERIOD, 0))


def _subgroups(trial: Trial) -> None:
    world = trial.group
    # In a small job, one group of all ranks. Either way the members are in reverse order.
    step = 2 if world.nranks >= 4 else 1
    ranks = list(range(world.rank % step, world.nranks, step))[::-1]
    with orthostrat.new_group(ranks, keep_order=True) as trial.group:
        for name, run in (("all_reduce", _all_reduce), ("all_gather", _all_gather)):
            trial.begin(f"{name} on a group of {len(ranks)} ranks")
            run(trial, _WORD, PERIOD)
    trial.group = world


def checks(on_gpu: bool) -> Iterable[tuple[str, Callable[[Trial], None]]]:
    """By name, the most basic first."""
    yield from {"connecting": _first_call, "operations": _operations, "types": _types}.items()
    yield from {"reductions": _reductions, "tasks": _tasks}.items()
    if on_gpu:
        yield from {"streams": _streams, "graph": _graph}.items()
    yield from {"pipeline": _pipeline, "subgroups": _subgroups}.items()
