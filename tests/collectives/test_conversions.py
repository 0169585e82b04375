"""Conversions give NumPy's and ml_dtypes' numbers, on the CPU and through the CUDA kernel."""

import gc
import itertools
import threading
import types

import ml_dtypes
import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.devices import live, on_gpus, on_standin

import orthostrat
from orthostrat import _core

FLOATS = [np.dtype(t) for t in ("float16", ml_dtypes.bfloat16, "float32", "float64")]
PAIRS = list(itertools.product(FLOATS, FLOATS))
OTHERS = [np.dtype(t) for t in ("int8", "int16", "int32", "int64", "complex128")]
DIVISORS = (1, 3, 64, 1000)
TILE_BYTES, PAIRS_PER_LAUNCH = 16384, 127

everywhere = on_backends(1, timeout=120)
# The inputs include NaNs and values that overflow.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")


def convert_all(pairs, divisor=1, stream=0):
    _core._convert_all(pairs, divisor, stream)


def converted(values, dtype, divisor):
    if values.dtype == dtype and divisor == 1:
        return values
    wider = np.float64 if "float64" in (values.dtype, dtype) else np.float32
    quotients = values.astype(wider) / wider(divisor)
    return quotients.astype(np.float32 if dtype.itemsize == 2 else dtype).astype(dtype)


def assert_same(actual, expected, case):
    """Bit for bit, except that any NaN is as good as another."""
    bits = f"u{expected.itemsize}"
    wrong = (actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected))
    assert not wrong.any(), (
        case,
        np.flatnonzero(wrong)[:4],
        actual[wrong][:4],
        expected[wrong][:4],
    )


def noise(dtype, count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)


def ties(narrow, wide):
    """Halfway from each of `narrow` to the next, or to overflow, and a step to either side."""
    values = np.sort(narrow[np.isfinite(narrow) & (narrow >= 0)].astype("float64"))
    values = np.append(values, 2 * values[-1] - values[-2])
    middles = ((values[:-1] + values[1:]) / 2).astype(wide)
    near = np.concatenate(
        [middles, *(np.nextafter(middles, wide.type(end)) for end in (0, np.inf))]
    )
    return near * np.resize([1, -1], near.size).astype(wide)


def hard_values(dtype):
    patterns = np.arange(1 << 16, dtype="uint16")
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    narrower = [patterns.view(narrow) for narrow in FLOATS[:2]]
    if dtype == "float64":
        starts = (0, 0x7FFF00, 0x3F800000, 0x7F7FFE00)
        narrower += [np.arange(start, start + 512, dtype="uint32").view("f4") for start in starts]
    limits, bits = np.finfo(dtype), f"u{dtype.itemsize}"
    edges = np.array([0, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal], dtype)
    # Cutting the first short would give an infinity, and rounding the second a zero.
    nans = np.array([edges.view(bits)[1] + 1, np.iinfo(bits).max], bits).view(dtype)
    subnormals = (noise(np.dtype(bits), 999) >> limits.nexp + 1).view(dtype)
    parts = [edges, -edges, nans, subnormals, noise(dtype, 9999)]
    return np.concatenate(parts + [ties(narrow, dtype) for narrow in narrower])


@everywhere
def test_every_pair_of_floats_rounds_as_numpy_does(backend):
    for given in FLOATS:
        values = hard_values(given)
        source = backend.tensor(values)
        for dtype, divisor in itertools.product(FLOATS, DIVISORS):
            target = backend.tensor(np.ones(values.size, dtype))
            convert_all([(target, source)], divisor)
            expected = converted(values, dtype, divisor)
            assert_same(backend.numpy(target), expected, (given, dtype, divisor))


def spans(dtype):
    """(count, offset of the target, offset of the source), about the sizes of a pack and a tile."""
    tile = TILE_BYTES // dtype.itemsize
    small = itertools.product((0, 1, 7, 8, 33), range(8), (0, 1, 4))
    large = itertools.product((tile - 1, tile, 2 * tile + 5), (0, 3), (0, 3))
    return [*small, *large]


def check_spans(backend, dtype, given, divisor):
    """All in one call, into one buffer, whose bytes between the targets must not change."""
    cases = spans(dtype if given is None or dtype.itemsize > given.itemsize else given)
    room = [(count + 31) // 16 * 16 for count, _, _ in cases]
    expected = noise(dtype, sum(room), seed=1).copy()
    values = np.zeros(max(room), dtype) if given is None else noise(given, max(room))
    target, source, pairs = backend.tensor(expected), backend.tensor(values), []
    for start, (count, to, at) in zip(np.cumsum(room) - room, cases, strict=True):
        here, there = slice(start + to, start + to + count), slice(at, at + count)
        pairs.append((target[here], None if given is None else source[there]))
        expected[here] = converted(values[there], dtype, divisor)
    convert_all(pairs, divisor)
    if given is None or (given, divisor) == (dtype, 1):
        assert backend.numpy(target).tobytes() == expected.tobytes(), (given, dtype)
    else:
        assert_same(backend.numpy(target), expected, (given, dtype))


@everywhere
def test_any_length_and_offset_is_converted_and_nothing_beside_it(backend):
    for dtype, given in PAIRS:
        check_spans(backend, dtype, given, 3)


@everywhere
def test_copies_keep_every_bit_and_zeros_fill_any_type(backend):
    for dtype in FLOATS + OTHERS:
        check_spans(backend, dtype, dtype, 1)
        check_spans(backend, dtype, None, 3 if dtype in FLOATS else 1)


@everywhere
def test_conversions_work_in_place(backend):
    for dtype, divisor, start in itertools.product(FLOATS, (1, 7), (0, 1)):
        expected = noise(dtype, TILE_BYTES + 3).copy()
        tensor = backend.tensor(expected)
        convert_all([(tensor[start:], tensor[start:])], divisor)
        expected[start:] = converted(expected[start:], dtype, divisor)
        assert_same(backend.numpy(tensor), expected, (dtype, divisor, start))


@everywhere
def test_one_call_mixes_types_and_takes_the_fewest_kernel_launches(backend):
    counts = [1 + i * i % 3001 for i in range(3 * PAIRS_PER_LAUNCH)]
    cases = [(*pair, count) for pair, count in zip(itertools.cycle(PAIRS), counts)]
    pairs = [
        (backend.tensor(np.ones(count, dtype)), backend.tensor(noise(given, count, count)))
        for dtype, given, count in cases
    ]
    empty = (pairs[0][0][:0], None)
    convert_all([*(each for pair in pairs for each in (empty, pair)), empty], 5)
    for (target, _), (dtype, given, count) in zip(pairs, cases, strict=True):
        expected = converted(noise(given, count, count), dtype, 5)
        assert_same(backend.numpy(target), expected, (given, dtype, count))
    if backend.name == "standin":
        assert standin.counters()["cuLaunchKernel"] == 3


@on_gpus(1)
def test_more_than_2_to_the_32_elements_are_converted(backend):
    torch, count = backend.torch, 2**32 + 5
    tensor = torch.full([count + 1], 6, dtype=torch.float16, device="cuda")
    convert_all([(tensor[:count], tensor[:count])], 3)
    assert [bound.item() for bound in tensor[:count].aminmax()] == [2, 2]
    assert tensor[count].item() == 6


@on_gpus(1)
def test_a_graph_on_a_gpu_replays_conversions(backend):
    torch = backend.torch
    source = torch.zeros(5000, device="cuda")
    target = torch.ones(5000, dtype=torch.bfloat16, device="cuda")
    convert_all([(target, source)])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        convert_all([(target, source)], 2, torch.cuda.current_stream().cuda_stream)
    for value in (4, 6):
        source.fill_(value)
        graph.replay()
        assert (target == value / 2).all()


@on_standin(1)
def test_a_graph_replays_conversions_even_if_the_kernel_is_loaded_during_the_capture(backend):
    stream = standin.Stream()
    with stream:
        source, target = standin.empty(5000, "float32"), standin.empty(5000, "float16")
        with standin.capture(stream) as graph:
            convert_all([(target, source)], 2, stream.handle)
        for value in (4, 6):
            source.fill(value)
            graph.launch()
            assert (target.numpy() == value / 2).all()
        graph.destroy()


@on_standin(1)
def test_each_device_loads_the_kernel_once_and_threads_keep_their_contexts(backend):
    def halve(device):
        tensor = standin.tensor(np.full(3, 8, "float32"), device)
        convert_all([(tensor, tensor)], 2)
        results.append(tensor.numpy().tolist())

    results = []
    with standin.context(2):
        for device in (0, 1, 0):
            halve(device)
        assert standin.libraries.create("cuCtxGetDevice") == 2
    thread = threading.Thread(target=halve, args=[1])
    thread.start()
    thread.join()
    assert results == [[4, 4, 4]] * 4
    assert standin.counters()["cuModuleLoadData"] == 2


@on_standin(1)
def test_a_failed_load_names_the_versions_and_can_be_tried_again(backend):
    tensor = backend.tensor(np.ones(3, "float32"))
    standin.plant_error("cuModuleLoadData", 200)
    with pytest.raises(orthostrat.BackendError, match=r"invalid; NVRTC 13.0 \(/.*is for CUDA 13"):
        convert_all([(tensor, None)])
    convert_all([(tensor, None)])
    assert not tensor.numpy().any()


@on_standin(1)
def test_a_workspace_is_ordered_between_streams_and_freed_after_its_work(backend):
    param, grad = (backend.tensor(np.full(9, value, "float32")) for value in (1, 2))
    arguments = [param], [grad], orthostrat.get_group()
    standin.plant_error("cuMemAlloc_v2", 2, times=2)
    with pytest.raises(MemoryError, match=r"CUDA device 0 has no room for \d+ bytes"):
        orthostrat.ShardedParameters(*arguments, op="avg")
    standin.plant_error("cuMemAlloc_v2", 2)  # It tries again once deferred frees are done.
    sharded = orthostrat.ShardedParameters(*arguments, op="avg")
    standin.synchronize()
    standin.set_delay(0.02)
    for stream in (standin.Stream(), standin.Stream()):
        with stream:
            sharded.refresh()
    assert live()["allocations"]
    del sharded
    gc.collect()
    assert "allocations" not in live()


@on_standin(1)
def test_the_stand_in_checks_what_the_kernel_touches(backend):
    one, other = (backend.tensor(np.ones(9000, "float32")) for _ in range(2))
    described = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (other.pointer + 2, False)}
    askew = types.SimpleNamespace(__cuda_array_interface__=described)
    for pairs, complaint in [
        ([(one, other[1:])], "out of bounds"),
        ([(one[:4], askew)], "misaligned"),
        ([(one[:4], np.ones(4, "float32"))], "host pointer"),
        ([(one[:4], standin.empty(4, "float32", device=1))], "is on device 1"),
        ([(one[1:], one[:-1])], "race: blocks"),
        ([(one[:5], None), (one[4:], None)], "race: blocks 0 and 1"),
    ]:
        with pytest.raises(orthostrat.BackendError, match="illegal memory access"):
            convert_all(pairs, 2)
        assert [complaint in line for line in standin.take_violations()] == [True]

    standin.synchronize()
    streams = [standin.Stream() for _ in range(2)]
    convert_all([(one[:10], None), (one[20:], None)], 1, streams[0].handle)
    convert_all([(one[10:20], None)], 1, streams[1].handle)
    assert standin.violations() == []
    convert_all([(other[:1], one[9:10])], 1, streams[1].handle)
    assert [line[:30] for line in standin.take_violations()] == ["race: orthostrat_convert reads"]
    standin.synchronize()
