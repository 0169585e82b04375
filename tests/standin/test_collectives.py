"""The stand-in NCCL's results, and its checks on buffers and calls."""

import functools

import ml_dtypes
import numpy as np

import standin
from standin.harness import (
    AVG,
    CUDA_ERROR,
    FLOAT32,
    INT32,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    MAX,
    MIN,
    PROD,
    SUM,
    ranks,
    reported,
    stuck,
)

TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
TYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@ranks(3, cases=[(2,), (100_000,)])
def test_every_collective_moves_the_right_bytes(me, count):
    comm, nccl, root = me.connect(), me.nccl, 1
    inputs = np.arange(9 * count, dtype="int32").reshape(3, 3, count)
    source, at_root = standin.tensor(inputs[me.rank], me.rank), me.rank == root
    for function, extra, expected in [
        (nccl.ncclAllReduce, [SUM], inputs[:, 0].sum(0)),
        (nccl.ncclBroadcast, [root], inputs[root, 0]),
        (nccl.ncclReduce, [SUM, root], inputs[:, 0].sum(0) if at_root else np.empty(0)),
        (nccl.ncclAllGather, [], inputs[:, 0]),
        (nccl.ncclReduceScatter, [SUM], inputs[:, me.rank].sum(0)),
        (nccl.ncclAlltoAll, [], inputs[:, me.rank]),
        (nccl.ncclGather, [root], inputs[:, 0] if at_root else np.empty(0)),
        (nccl.ncclScatter, [root], inputs[root, me.rank]),
    ]:
        target = standin.empty(expected.shape, "int32", me.rank)
        assert function(source.pointer, target.pointer, count, INT32, *extra, comm, None) == 0
        np.testing.assert_array_equal(target.numpy(), expected)
    assert (
        nccl.ncclAllGather(source[me.rank].pointer, source.pointer, count, INT32, comm, None) == 0
    )
    np.testing.assert_array_equal(source.numpy(), inputs[[0, 1, 2], [0, 1, 2]])
    assert nccl.ncclCommDestroy(comm) == 0
    counted = standin.counters()
    assert [counted[name] for name in ["communicators_made", "communicators", "ncclAllGather"]] == [
        1,
        0,
        2,
    ]


def reference(inputs, op):
    dtype, size = inputs.dtype, len(inputs)
    step = {SUM: np.add, PROD: np.multiply, MAX: np.fmax, MIN: np.fmin, AVG: np.add}[op]
    if dtype.kind in "iu":
        total = functools.reduce(step, inputs).tolist()
        return [abs(x) // size * (-1 if x < 0 else 1) for x in total] if op == AVG else total

    def rounded(values):
        limit = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
        return np.clip(values, -limit, limit).astype(dtype).astype("f8")

    values = inputs.astype("f8")
    if op == AVG:
        values = rounded(values * rounded(np.array(1 / size)))
    return functools.reduce(lambda a, b: rounded(step(a, b)), values)


@ranks(3)
def test_arithmetic_is_that_of_nccl(me):
    comm, random = me.connect(), np.random.default_rng(0)
    for code, dtype in enumerate(map(np.dtype, TYPES)):
        # Random bits reach wrapping, subnormals, infinities and NaNs.
        inputs = np.frombuffer(random.bytes(3 * 2000 * dtype.itemsize), dtype).reshape(3, -1)
        for op in [SUM, PROD, MAX, MIN, AVG]:
            with np.errstate(all="ignore"):
                if dtype.kind not in "iu":  # signalling NaNs become quiet ones
                    inputs = np.where(np.isnan(inputs), np.array(np.nan, dtype), inputs)
                data = standin.tensor(inputs[me.rank], me.rank)
                assert me.all_reduce(comm, data, op=op, code=code) == 0
                wide = dtype if dtype.kind in "iu" else "f8"
                expected = np.array(reference(inputs, op), wide)
                np.testing.assert_array_equal(data.numpy().astype(wide), expected, f"{dtype} {op}")


@ranks(1)
def test_bad_arguments_are_refused(me):
    data, host, foreign = me.tensor(range(8)), np.zeros(8, "int32"), standin.empty(8, "int32", 1)
    start = data.pointer
    for arguments, complaint in [
        ((host.ctypes.data, start, 8, INT32, SUM, 0), "host pointer"),
        ((start, start, 9, INT32, SUM, 0), "out of bounds"),
        ((start, start, 1 << 62, INT32, SUM, 0), "out of bounds"),
        ((foreign.pointer, start, 8, INT32, SUM, 0), "on device 1"),
        ((start, start + 4, 4, INT32, SUM, 0), "overlap"),
        ((start + 1, start + 1, 4, INT32, SUM, 0), "misaligned"),
        ((start, start, 8, 12, SUM, 0), "invalid type"),
        ((start, start, 8, INT32, 5, 0), "invalid reduction"),
        ((start, start, 8, INT32, SUM, 1), "invalid root"),
    ]:
        assert me.nccl.ncclReduce(*arguments, me.connect(), None) == INVALID_ARGUMENT
        assert reported(complaint)
    assert me.nccl.ncclAlltoAll(start, start, 8, INT32, me.connect(), None) == INVALID_ARGUMENT
    assert reported("overlap")
    comm = me.connect()
    with standin.context(1):
        assert me.all_reduce(comm, data) == CUDA_ERROR
    assert reported("context of device 0")


@ranks(2)
def test_in_place_means_this_ranks_part(me):
    data = me.tensor([0, 0])
    result = me.nccl.ncclAllGather(
        data[1 - me.rank].pointer, data.pointer, 1, INT32, me.connect(), None
    )
    assert result == INVALID_ARGUMENT
    assert reported("overlap")


@ranks(2, cases=[("count",), ("type",), ("op",), ("root",)])
def test_mismatches_are_reported(me, field):
    comm, data = me.connect(), me.tensor([1, 2])
    call = {"count": 2, "type": INT32, "op": SUM, "root": 0}
    if me.rank:
        call[field] = {"count": 1, "type": FLOAT32, "op": MAX, "root": 1}[field]
    assert me.nccl.ncclReduce(data.pointer, data.pointer, *call.values(), comm, None) == 0
    me.await_state(comm, INVALID_USAGE)
    assert reported("mismatch")
    assert b"mismatch" in me.nccl.ncclGetLastError(None)


@ranks(2)
def test_different_first_collectives_are_reported(me):
    comm, data = me.connect(), me.tensor([1])
    function = me.nccl.ncclBroadcast if me.rank else me.nccl.ncclAllReduce
    assert function(data.pointer, data.pointer, 1, INT32, 0, comm, None) == INVALID_USAGE
    assert reported("mismatch")


@ranks(2)
def test_an_empty_collective_is_dropped_but_an_empty_send_is_not(me):
    comm, nothing, data = me.connect(), me.tensor([]), me.tensor([1])
    if me.rank == 0:
        assert me.all_reduce(comm, nothing) == 0
        assert me.send(comm, nothing, 1) == 0
        assert stuck(standin.default_stream(0))
    else:
        assert me.recv(comm, data, 0) == 0
        me.await_state(comm, INVALID_USAGE)
        assert reported("ncclSend(count 0")
    me.barrier()
