"""The CPU's arithmetic, bit for bit, in the loops of each vector width."""

import ctypes
import ctypes.util
import functools
import itertools
import platform
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import orthostrat

HALVES = (np.dtype("float16"), np.dtype(ml_dtypes.bfloat16))
FLOATS = (*HALVES, np.dtype("float32"), np.dtype("float64"))
INTEGERS = tuple(map(np.dtype, ("int8", "uint8", "int32", "uint32", "int64", "uint64")))
UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply, "avg": np.add}


@pytest.fixture(params=[64, 32, 16], ids=["avx512", "avx2", "portable"])
def world(request):
    if orthostrat._core._choose_reductions(request.param) != request.param:
        pytest.skip(f"this processor lacks the instructions for {request.param}-byte vectors")
    with np.errstate(all="ignore"):
        yield orthostrat.get_group()


def in_member_order(inputs, op):
    dtype = inputs[0].dtype
    total = functools.reduce(UFUNCS[op], [x.astype("f") if dtype in HALVES else x for x in inputs])
    return (total / total.dtype.type(len(inputs)) if op == "avg" else total).astype(dtype)


def bits(array):
    return array.view(f"u{array.itemsize}")


def check(world, inputs, op):
    """Each way to reduce gives the oracle's bits, or a NaN for its NaN, the same on all members."""
    own, expected = inputs[world.rank], in_member_order(inputs, op)
    total, to_root, part = own.copy(), own.copy(), own[: len(own) // world.nranks].copy()
    world.all_reduce(total, op)
    world.reduce(to_root, world.nranks - 1, op)
    world.reduce_scatter(part, own[: len(part) * world.nranks], op)
    is_nan = expected != expected
    np.testing.assert_array_equal(total != total, is_nan)
    if op in ("max", "min"):  # Which of two zeros NumPy returns depends on the processor.
        np.testing.assert_array_equal(total[~is_nan], expected[~is_nan])
    else:
        np.testing.assert_array_equal(bits(total)[~is_nan], bits(expected)[~is_nan])
    assert world.broadcast_object(total.tobytes(), 0) == total.tobytes()
    mine = slice(world.rank * len(part), (world.rank + 1) * len(part))
    np.testing.assert_array_equal(bits(part)[~is_nan[mine]], bits(total[mine])[~is_nan[mine]])
    if world.rank == world.nranks - 1:
        np.testing.assert_array_equal(bits(to_root)[~is_nan], bits(total)[~is_nan])


@pytest.mark.ranks(2)
def test_every_16_bit_pattern(world):
    patterns = np.arange(1 << 16, dtype="uint16")
    shuffled = np.random.default_rng(0).permutation(patterns)
    # Against itself, its negative, near neighbours (for ties), zero, the least number and any.
    partners = [patterns, patterns ^ 0x8000, patterns + 1, patterns - 0x2C00, patterns - 0x400]
    partners += [patterns & 0, patterns & 0 | 1, shuffled]
    pair = np.tile(patterns, len(partners)), np.concatenate(partners)
    for dtype in HALVES:
        for op in UFUNCS:
            check(world, [side.view(dtype) for side in pair], op)


@pytest.mark.ranks(2)
def test_16_bit_floats_have_every_reduction(world):
    for dtype in HALVES:
        for op, expected in {
            "sum": [3.75, -1.5],
            "max": [2.25, 0.5],
            "avg": [1.875, -0.75],
        }.items():
            tensor = np.array([[1.5, -2], [2.25, 0.5]][world.rank], dtype)
            world.all_reduce(tensor, op)
            assert tensor.tolist() == expected


@pytest.mark.ranks(3)
def test_16_bit_floats_are_rounded_once(world):
    for length in (1, 50_000):
        for dtype, op, values, expected in [
            ("float16", "sum", [2048, 1, 1], 2050),
            ("bfloat16", "sum", [256, 1, 1], 258),
            ("float16", "sum", [65504, 65504, -65504], 65504),
            ("float16", "avg", [65504, 65504, 65504], 65504),
            ("float16", "prod", [2**-14, 2**-14, 2**15], 2**-13),
        ]:
            tensor = np.full(length, values[world.rank], dtype)
            world.all_reduce(tensor, op)
            assert set(tensor.tolist()) == {expected}


@pytest.mark.ranks(5)
def test_floats_are_reduced_in_member_order(world):
    group = orthostrat.new_group([3, 1, 4, 0, 2], keep_order=True)
    random = np.random.default_rng(1)
    for dtype in FLOATS:
        for length in (7, 203, 70_001):
            scales = 2.0 ** random.integers(-6, 6, (5, length))
            inputs = list((random.normal(size=(5, length)) * scales).astype(dtype))
            for op in ("sum", "prod", "avg"):
                check(group, inputs, op)


@pytest.mark.ranks(3)
def test_max_and_min_keep_a_nan_and_order_the_zeros(world, request):
    width = request.node.callspec.params["world"]
    backwards = orthostrat.new_group([2, 1, 0], keep_order=True)
    random = np.random.default_rng(4)
    for dtype, op in itertools.product(FLOATS, ("max", "min")):
        special = np.array([np.nan, -np.nan, np.inf, 0.0, -0.0, np.inf, -np.inf, 1.5, -3], dtype)
        bits(special)[2] += 1  # A signalling NaN.
        triples = np.array(list(itertools.product(special, repeat=3)), dtype)
        for length in (*range(1, 20), 45, 100, len(triples), 70_001):
            inputs = np.resize(random.permutation(triples), (length, 3)).T.copy()
            check(world, list(inputs), op)
            total, again = inputs[world.rank].copy(), inputs[world.rank].copy()
            world.all_reduce(total, op)
            sign = np.signbit(inputs.astype("d"))
            sign = sign.all(0) if op == "max" else sign.any(0)
            assert (np.signbit(total.astype("d")) == sign)[total == 0].all()
            orthostrat._core._choose_reductions(16 << world.rank)
            backwards.all_reduce(again, op)
            orthostrat._core._choose_reductions(width)
            np.testing.assert_array_equal(bits(again), bits(total))


@pytest.mark.ranks(3)
def test_integers_wrap_but_their_average_is_exact(world):
    random = np.random.default_rng(2)
    for dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        inputs = random.integers(low, high, (3, 141), dtype, endpoint=True)
        inputs[:, :4] = np.array(
            [[low, high, low, 0], [low, high, high, 0], [low, high, 0, 2]], dtype
        )
        for op in ("sum", "prod", "max", "min"):
            check(world, list(inputs), op)
        expected = [int(Fraction(sum(column), 3)) for column in inputs.T.tolist()]
        for repeats in (1, 200):
            tensor = np.tile(inputs[world.rank], repeats)
            world.all_reduce(tensor, "avg")
            assert tensor.tolist() == expected * repeats


@pytest.mark.ranks(2)
def test_unaligned_memory_and_every_tail(world):
    for dtype in (*FLOATS, *INTEGERS):
        for length in (*range(1, 330 // dtype.itemsize + 2), 40_001):
            values = np.arange(length) % 31
            room = np.zeros(2 * length * dtype.itemsize + 9, "uint8")
            start = 1 + 2 * world.rank
            tensor, out = np.split(room[start : start + 2 * length * dtype.itemsize].view(dtype), 2)
            tensor[:] = values + world.rank
            world.all_reduce(tensor, out=out)
            world.all_reduce(tensor, "max")
            assert out.tolist() == (2 * values + 1).tolist()
            assert tensor.tolist() == (values + 1).tolist()
            assert not room[:start].any()
            assert not room[start + 2 * length * dtype.itemsize :].any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets x86's rounding mode")
@pytest.mark.ranks(2)
def test_one_ranks_rounding_mode_changes_nothing(world):
    libm, toward_zero = ctypes.CDLL(ctypes.util.find_library("m")), 0xC00
    for dtype in FLOATS:
        inputs = np.random.default_rng(3).normal(size=(2, 40_001)).astype(dtype)
        expected, tensor = in_member_order(list(inputs), "sum"), inputs[world.rank].copy()
        mode = toward_zero * world.rank
        libm.fesetround(mode)
        world.all_reduce(tensor)
        third = 1 / float(world.nranks + 8)
        libm.fesetround(0)
        assert (third == 0.1) == (mode == 0), "the rank's own mode was not put back"
        np.testing.assert_array_equal(bits(tensor), bits(expected))
