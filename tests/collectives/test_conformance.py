"""Every operation on every backend, element type, group size and length, against NumPy."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from support.backends import on_backends

import orthostrat

SIZES = (1, 2, 3, 4, 8)
# The newest NCCL, the oldest, and one whose own gather, scatter and all-to-all we call.
pytestmark = on_backends(
    *SIZES,
    versions={None: SIZES, "2.14.3": (2, 3), "2.28.9": (3,)},
    on_gpus=(1, 2, 3, 8),  # With 4 too, `make test-gpu` would not fit in its time.
    slow=["shm-1", "shm-4", *(f"standin-{size}" for size in (1, 3, 4, 8)), "standin2.14.3-3"],
)

OPS = ("sum", "max", "min", "prod", "avg")
INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
REDUCTIONS = {
    **dict.fromkeys((*INTEGERS, "float16", "bfloat16", "float32", "float64"), OPS),
    "bool": ("max", "min"),
    "complex64": ("sum", "avg"),
    "complex128": ("sum", "avg"),
}
TYPES = (*REDUCTIONS, "int16", "uint16", "float8_e4m3fn", "float8_e5m2")
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
# Buffers and thresholds are powers of two, or such a power shared among the members.
POWERS = (5, 6, 7, 12, 14, 15, 16, 17, 18, 19, 20)
GUARD_BYTES, GUARD = 64, 0xA5
NOISE = np.frombuffer(np.random.default_rng(0).bytes(8 << 20), "uint8")


def exact_average(stack):
    """Of each column, truncated toward zero, in Python's unbounded integers."""
    total = stack.astype(object).sum(0)
    return (np.sign(total) * (abs(total) // len(stack))).astype(stack.dtype)


class Trial:
    """One rank's view of one call: everyone's inputs, and its own tensors between guards."""

    def __init__(self, backend, number, dtype, length, op):
        self.backend, self.group = backend, orthostrat.get_group()
        self.rank, self.size = self.group.rank, self.group.nranks
        self.members = range(self.size)
        self.number, self.dtype, self.length, self.op = number, np.dtype(dtype), length, op
        self.root = number // 2 % self.size
        self.sync = number % 2 == 0
        self._expected = []

    def __repr__(self):
        return f"{self.length} x {self.dtype}, op={self.op}, root={self.root}, sync={self.sync}"

    def values(self, member, length=None, part=0):
        """Random bits, or for a reduction numbers whose result is exact in any order."""
        length = self.length if length is None else length
        start = 1009 * self.number + 65537 * member + 4099 * part
        noise = NOISE[start : start + length * self.dtype.itemsize]
        if self.dtype.kind == "b":
            return noise < {"max": 32, "bor": 32, "min": 224, "band": 224}.get(self.op, 128)
        if self.op is None or self.dtype.kind in "iu":
            return noise.view(self.dtype)
        if self.op == "prod":
            return np.array([-2, -1, 0.5, 1, 2], self.dtype)[noise[:length] % 5]
        if self.dtype.itemsize <= 2:
            return ((noise[:length] % 31).view("int8") - 15).astype(self.dtype)
        wide = noise[: 4 * length].view("int32") >> 12
        return (wide + 1j * wide[::-1] if self.dtype.kind == "c" else wide).astype(self.dtype)

    def reduced(self, length=None, part=0):
        stack = np.stack([self.values(member, length, part) for member in self.members])
        if self.op in BITWISE:
            return BITWISE[self.op].reduce(stack)
        if self.op == "avg" and self.dtype.kind in "iu":
            return exact_average(stack)
        if stack.dtype.name in ("float16", "bfloat16"):
            stack = stack.astype("float32")
        ufunc = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}.get(self.op, np.add)
        total = ufunc.reduce(stack, dtype=stack.dtype)
        if self.op != "avg":
            return total.astype(self.dtype)
        return (total.view(total.real.dtype) / self.size).view(total.dtype).astype(self.dtype)

    def joined(self, lengths=None, part=0):
        lengths = lengths or [self.length] * self.size
        return [self.values(member, lengths[member], part) for member in self.members]

    def uneven(self, shift=0):
        """A length for each member, some of them 0."""
        choices = (self.length, 0, self.length // 3, 1, self.length + 2)
        return [choices[(member + shift + self.number) % 5] for member in self.members]

    def blank(self, like):
        return np.full(like.nbytes, GUARD, "uint8").view(like.dtype)

    def place(self, array, is_only_read):
        return self.backend.tensor(array)

    def tensor(self, before, after=None):
        """A tensor that holds `before` now, and must hold `after`, or the same, at the end."""
        guard = np.full(GUARD_BYTES, GUARD, "uint8").view(self.dtype)
        whole = self.place(np.concatenate([guard, before, guard]), after is None)
        self._expected.append((whole, before if after is None else after, after is not None))
        return whole[len(guard) : len(guard) + len(before)]

    def output(self, after):
        return self.tensor(self.blank(after), after)

    def call(self, method, *args, **kwargs):
        result = getattr(self.group, method)(*args, **kwargs, sync_op=self.sync)
        if self.sync:
            assert result is None
        else:
            result.wait()

    def verify(self):
        for whole, expected, written in self._expected:
            raw = self.backend.numpy(whole).view("uint8")
            assert set(raw[:GUARD_BYTES]) == set(raw[-GUARD_BYTES:]) == {GUARD}, self
            found = raw[GUARD_BYTES:-GUARD_BYTES]
            if np.array_equal(found, expected.view("uint8")):
                continue
            # NCCL scales each input before adding, so its average is not the rounded quotient.
            assert self.backend.on_device, self._first_difference(found, expected)
            assert (written, self.op) == (True, "avg"), self._first_difference(found, expected)
            assert self.dtype.kind not in "iu", self._first_difference(found, expected)
            error = np.abs(found.view(self.dtype).astype("complex128") - expected.astype("D"))
            largest = 16 if self.dtype.itemsize == 2 else 2**20
            assert error.max() <= 2 * largest * float(ml_dtypes.finfo(self.dtype).eps), self

    def _first_difference(self, found, expected):
        at = np.flatnonzero(found != expected.view("uint8"))[0] // self.dtype.itemsize
        return f"{self}: element {at} is {found.view(self.dtype)[at]}, not {expected[at]}"


class SharedTrial(Trial):
    """On shared tensors at any address, alone or mixed with ordinary ones."""

    MIXES = ("all", "inputs", "all", "some members", "all", "some tensors")

    def __init__(self, mix, *args):
        super().__init__(*args)
        self.mix, self.rng = mix, np.random.default_rng([self.number, self.rank])

    def __repr__(self):
        return f"{super().__repr__()}, shared: {self.mix}"

    def place(self, array, is_only_read):
        if {
            "inputs": not is_only_read,
            "some members": self.rank == self.number % self.size,
            "some tensors": self.rng.random() < 0.25,
        }.get(self.mix):
            return array
        start = int(self.rng.choice([4096 - GUARD_BYTES, self.rng.integers(4096)]))
        memory = np.from_dlpack(orthostrat.shared_zeros(start + array.nbytes, "uint8"))
        tensor = memory[start:].view(array.dtype)
        tensor[:] = array
        return tensor


def _shared_trials(backend, reduces, size):
    kinds = [("float32", "sum"), ("bfloat16", "avg"), ("uint8", "max"), ("complex128", "sum")]
    # In bytes: the least that is zero-copy for a part, for a send and for a whole tensor, and more.
    edges = ((size << 15) + 100_016, 1 << 15, size << 15, 1 << 16, (size << 15) + 16)
    for number, mix in enumerate(SharedTrial.MIXES * 2 + ("all",) * 3):
        dtype, op = kinds[number % 4]
        length = edges[number % 5] // np.dtype(dtype).itemsize
        yield SharedTrial(
            mix, backend, number + number // 6, dtype, length, op if reduces else None
        )


def _cases(backend, reduces, size):
    kinds = (
        [(dtype, op) for dtype, ops in REDUCTIONS.items() for op in ops]
        if reduces
        else [(dtype, None) for dtype in TYPES]
    )
    for index, (dtype, op) in enumerate(kinds):
        short = (0, 1, 0, 3, 8)[(index + index // 5) % 5]
        yield from ((dtype, length, op) for length in ((short, 133) if size < 8 else (short * 17,)))
    # Each boundary is met exactly and passed by one element, with the types taken in turn.
    edges = {(1 << power) // parts for power in POWERS for parts in (1, size)}
    edges = sorted(edge for edge in edges if edge * size <= 2 << 20 or edge == 1 << 19)
    if backend.on_device:
        edges = [(1 << 19) // size]  # NCCL cuts its own chunks
    turns = itertools.cycle(kinds[i * 7 % len(kinds)] for i in range(len(kinds)))
    for edge, extra in itertools.product(edges, (0, 1)):
        dtype, op = next(turns)
        yield dtype, edge // np.dtype(dtype).itemsize + extra, op


def trials(backend, reduces=False):
    """Yields a Trial for each case, and verifies it once the loop's body has run."""
    # Asked first, while no rank can have left the job.
    is_shm = not backend.on_device and orthostrat.get_group().backend_for(NOISE) == "shm"
    for index, case in enumerate(_cases(backend, reduces, orthostrat.get_world_size())):
        # The number picks the root, the form and sync_op; skipping some unties it from the length.
        trial = Trial(backend, index + index // 4, *case)
        yield trial
        trial.verify()
    if is_shm:
        for trial in _shared_trials(backend, reduces, orthostrat.get_world_size()):
            yield trial
            trial.verify()


def cut(tensor, lengths, index):
    start = sum(lengths[:index])
    return tensor[start : start + lengths[index]]


def test_all_reduce(backend):
    for t in trials(backend, reduces=True):
        own, total = t.values(t.rank), t.reduced()
        t.call("all_reduce", t.tensor(own, total), t.op)
        t.call("all_reduce", t.tensor(own), t.op, out=t.output(total))


def test_reduce(backend):
    for t in trials(backend, reduces=True):
        result = t.reduced() if t.rank == t.root else None
        t.call("reduce", t.tensor(t.values(t.rank), result), t.root, t.op)


def test_broadcast(backend):
    for t in trials(backend):
        t.call("broadcast", t.tensor(t.values(t.rank), t.values(t.root)), t.root)


def _all_gather(t, lengths, **counts):
    parts = t.joined(lengths)
    own, whole = parts[t.rank], np.concatenate(parts)
    form = t.number % 3 if t.length > 200 else None
    if form in (None, 0):
        t.call("all_gather", t.output(whole), t.tensor(own), **counts)
    if form in (None, 1):
        t.call("all_gather", [t.output(part) for part in parts], t.tensor(own))
    if form in (None, 2):
        start = t.blank(whole)
        cut(start, lengths, t.rank)[:] = own
        out = t.tensor(start, whole)
        t.call("all_gather", out, cut(out, lengths, t.rank), **counts)


def test_all_gather(backend):
    for t in trials(backend):
        _all_gather(t, [t.length] * t.size)
        _all_gather(t, t.uneven(), counts=t.uneven())


def _reduce_scatter(t, lengths, **counts):
    parts = [t.values(t.rank, lengths[member], member) for member in t.members]
    whole, total = np.concatenate(parts), t.reduced(lengths[t.rank], t.rank)
    form = t.number % 3
    if form == 0:
        t.call("reduce_scatter", t.output(total), t.tensor(whole), t.op, **counts)
    elif form == 1:
        t.call("reduce_scatter", t.output(total), [t.tensor(part) for part in parts], t.op)
    else:
        end = whole.copy()
        cut(end, lengths, t.rank)[:] = total
        tensor = t.tensor(whole, end)
        t.call("reduce_scatter", cut(tensor, lengths, t.rank), tensor, t.op, **counts)


def test_reduce_scatter(backend):
    for t in trials(backend, reduces=True):
        _reduce_scatter(t, [t.length] * t.size)
        _reduce_scatter(t, t.uneven(), counts=t.uneven())


class Extremes(Trial):
    """Columns in which some members hold one telling integer, and the rest another."""

    def values(self, member, length=None, part=0):
        info = np.iinfo(self.dtype)
        telling = {info.min, info.min + 1, -(2**32), -1, 0, 1, 2**32 - 1, info.max - 1, info.max}
        fitting = sorted(value for value in telling if info.min <= value <= info.max)
        column = [
            first if member < split else second
            for first, second in itertools.product(fitting, repeat=2)
            for split in (1, self.size // 2)
        ]
        length = self.length if length is None else length
        return np.resize(np.roll(np.array(column, self.dtype), part), length)


def test_integer_averages_of_extremes(backend):
    for number, dtype in enumerate(INTEGERS):
        t = Extremes(backend, number, dtype, 2 * 9 * 9, "avg")
        own, average = t.values(t.rank), t.reduced()
        assert {np.iinfo(dtype).min, np.iinfo(dtype).max} <= set(average.tolist())
        t.call("all_reduce", t.tensor(own, average), t.op)
        t.call("reduce", t.tensor(own, average if t.rank == t.root else None), t.root, t.op)
        for t.number in range(number, number + 3):
            _reduce_scatter(t, [t.length] * t.size)
            _reduce_scatter(t, t.uneven(), counts=t.uneven())
        t.verify()


def test_bitwise_reductions(backend):
    kinds = itertools.product(("bool", "int16", "uint16", *INTEGERS), BITWISE)
    # In bytes: a tail alone, whole vectors and a tail, and more than one round's buffer.
    sizes = itertools.cycle((8, 328, 1, 40_008, 168, 0, 600_008))
    for number, (dtype, op) in enumerate(kinds):
        t = Trial(backend, number, dtype, -(-next(sizes) // np.dtype(dtype).itemsize), op)
        own, total = t.values(t.rank), t.reduced()
        if backend.on_device and (dtype != "bool" or op == "bxor"):
            with pytest.raises(ValueError, match=f"CUDA tensor of {dtype} .* {op}, which NCCL"):
                t.call("all_reduce", t.tensor(own), op)
        else:
            t.call("all_reduce", t.tensor(own, total), op)
            t.call("reduce", t.tensor(own, total if t.rank == t.root else None), t.root, op)
            _reduce_scatter(t, [t.length] * t.size)
            _reduce_scatter(t, t.uneven(), counts=t.uneven())
        t.verify()
    for dtype, op in zip(("bfloat16", "float32", "complex64"), BITWISE, strict=True):
        with pytest.raises(ValueError, match=f"{dtype} cannot be reduced with {op}; it has only"):
            t.group.all_reduce(backend.tensor(np.ones(2, dtype)), orthostrat.ReduceOp[op.upper()])


def _all_to_all(t, table, even):
    counts, out_counts = table[t.rank], [row[t.rank] for row in table]
    sent = [t.values(t.rank, counts[member], member) for member in t.members]
    received = t.joined(out_counts, t.rank)
    if t.number % 3:
        given = {} if even else {"counts": counts, "out_counts": out_counts}
        out, tensor = t.output(np.concatenate(received)), t.tensor(np.concatenate(sent))
        t.call("all_to_all", out, tensor, **given)
    else:
        t.call("all_to_all", [t.output(part) for part in received], [*map(t.tensor, sent)])


def test_all_to_all(backend):
    for t in trials(backend):
        _all_to_all(t, [[t.length] * t.size] * t.size, even=True)
        _all_to_all(t, [t.uneven(2 * member) for member in t.members], even=False)


def test_gather(backend):
    for t in trials(backend):
        even, uneven = t.joined(), t.joined(t.uneven())
        whole, is_root = np.concatenate(even), t.rank == t.root
        if is_root and t.number % 3 == 0:
            start = t.blank(whole)
            cut(start, [t.length] * t.size, t.rank)[:] = even[t.rank]
            out = t.tensor(start, whole)
            t.call("gather", out, cut(out, [t.length] * t.size, t.rank), t.root)
        else:
            t.call("gather", t.output(whole) if is_root else None, t.tensor(even[t.rank]), t.root)
        # Elsewhere than on the root, an out that is given is left alone.
        outs = [t.output(part) if is_root else t.tensor(t.blank(part)) for part in uneven]
        t.call("gather", outs, t.tensor(uneven[t.rank]), t.root)


def test_scatter(backend):
    for t in trials(backend):
        even, uneven = t.joined(), t.joined(t.uneven())
        is_root = t.rank == t.root
        whole = t.tensor(np.concatenate(even)) if is_root else None
        in_place = is_root and t.number % 3 == 0
        out = cut(whole, [t.length] * t.size, t.rank) if in_place else t.output(even[t.rank])
        t.call("scatter", out, whole, t.root)
        parts = [*map(t.tensor, uneven)] if is_root else None
        t.call("scatter", t.output(uneven[t.rank]), parts, t.root)


def test_send_and_recv(backend):
    for t in trials(backend):
        # Along a chain with plain calls, then round a ring of any step, 0 included, in a batch.
        if t.rank > 0:
            t.call("recv", t.output(t.values(t.rank - 1)), t.rank - 1)
        if t.rank + 1 < t.size:
            t.call("send", t.tensor(t.values(t.rank)), t.rank + 1)
        source, destination = (t.rank - t.root) % t.size, (t.rank + t.root) % t.size
        with orthostrat.batch():
            for part in (1, 2):
                t.group.recv(t.output(t.values(source, part=part)), source)
                t.group.send(t.tensor(t.values(t.rank, part=part)), destination)


def test_partial_transfers(backend):
    for t in trials(backend):
        slices, index = 3, t.number % 3
        lengths = [t.length] * slices
        source, destination = (t.rank - 1) % t.size, (t.rank + 1) % t.size
        own = t.values(t.rank, sum(lengths))
        end = t.blank(own)
        cut(end, lengths, index)[:] = cut(t.values(source, sum(lengths)), lengths, index)
        with orthostrat.batch():
            t.group.send_partial(t.tensor(own), destination, slices, index)
            t.group.recv_partial(t.output(end), source, slices, index)


def test_all_gather_partial(backend):
    for t in trials(backend):
        lengths = [t.length] * t.size
        wholes = t.joined([sum(lengths)] * t.size)
        end = np.concatenate([cut(wholes[member], lengths, member) for member in t.members])
        if t.number % 3:
            t.call("all_gather_partial", t.output(end), t.tensor(wholes[t.rank]), t.size, t.rank)
        else:
            tensor = t.tensor(wholes[t.rank], end)
            t.call("all_gather_partial", tensor, tensor, t.size, t.rank)


def test_parts_join_along_dimension_0(backend):
    group = orthostrat.get_group()
    rank, size = group.rank, group.nranks
    everything = np.arange(size * size * 6, dtype="int32").reshape(size, size, 2, 3)

    def run(method, shape, tensor, **counts):
        out = backend.tensor(np.full(shape, -1, "int32"))
        getattr(group, method)(out, backend.tensor(tensor), **counts)
        return backend.numpy(out).ravel().tolist()

    for shape in [(size * 6,), (size * 2, 3), (size, 2, 3)]:
        own = everything[rank].reshape(shape)
        assert run("all_gather", shape, everything[0, rank]) == everything[0].ravel().tolist()
        assert run("reduce_scatter", (2, 3), own) == everything[:, rank].sum(0).ravel().tolist()
        assert run("all_to_all", shape, own) == everything[:, rank].ravel().tolist()
    assert run("all_gather", (size,), np.array(rank, "int32")) == list(range(size))
    rows = list(range(size))
    gathered = run("all_gather", (sum(rows), 3), np.full((rank, 3), rank, "int32"), counts=rows)
    assert gathered == np.repeat(rows, [3 * count for count in rows]).tolist()


def test_many_tasks_in_flight(backend):
    cases = [("float32", 3 + 4099 * (number % 4) ** 3, "sum") for number in range(12)]
    pending = [Trial(backend, number, *case) for number, case in enumerate(cases)]
    tasks = [
        t.group.all_reduce(t.tensor(t.values(t.rank), t.reduced()), sync_op=False) for t in pending
    ]
    for task, trial in reversed(list(zip(tasks, pending, strict=True))):
        task.synchronize()
        assert task.is_completed()
        trial.verify()


def test_positions_follow_the_members_order(backend):
    rank, size = orthostrat.get_rank(), orthostrat.get_world_size()
    members = [*range(1, size), 0][::-1] if size > 2 else [*range(size)][::-1]
    group = orthostrat.new_group(members, keep_order=True)
    own, out = backend.tensor(np.array([rank])), backend.tensor(np.full(size, -1))
    assert group.backend_for(own) == backend.reported_name
    group.all_gather(out, own)
    assert backend.numpy(out).tolist() == members
    group.broadcast(own, size - 1)
    assert backend.numpy(own).tolist() == members[-1:]


def test_barrier_and_objects(backend, tmp_path):
    group = orthostrat.get_group()
    group.all_reduce(backend.tensor(np.ones(1, "float32")))
    for turn in range(4):
        (tmp_path / f"{turn}-{group.rank}").touch()
        if turn % 2:
            group.barrier(sync_op=False).wait()
        else:
            assert group.barrier() is None
        assert len(list(tmp_path.glob(f"{turn}-*"))) == group.nranks

    def make(member):
        return {"from": member, "bytes": NOISE[: member % 3 * 300_001].tobytes(), "pi": math.pi}

    assert group.all_gather_object(make(group.rank)) == [*map(make, range(group.nranks))]
    assert group.all_gather_object(None) == [None] * group.nranks
    for root in range(group.nranks):
        assert group.broadcast_object(make(group.rank), root) == make(root)
