"""The C code outside python/, cross-compiled for 64-bit Arm and run under qemu-user.

qemu runs Arm's instructions, but keeps the host's order of memory accesses. So on x86 these tests
cannot find a missing barrier.
"""

import functools
import io
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.paths import CSRC

NATIVE = Path(__file__).parent
COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# Those of setup.py, and the Makefile's warnings.
FLAGS = "-std=c11 -O3 -ffp-contract=off -D_GNU_SOURCE -Wall -Wextra -Wshadow -Wconversion -Werror"
INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
FLOATS = ("float16", ml_dtypes.bfloat16, "float32", "float64")
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(QEMU)),
        reason="it needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
    ),
]


def cross_compile(*arguments):
    command = [COMPILER, *FLAGS.split(), f"-I{CSRC}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Compiles every file with warnings as errors, and gives a function that runs a program."""
    folder = tmp_path_factory.mktemp("aarch64")
    sources = [path for path in CSRC.rglob("*.c") if not path.is_relative_to(CSRC / "python")]
    objects = [folder / f"{number}.o" for number in range(len(sources))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(
            pool.map(lambda source, made: cross_compile("-c", source, "-o", made), sources, objects)
        )
    archive = ["aarch64-linux-gnu-ar", "rcs", folder / "core.a", *objects]
    subprocess.run(archive, check=True, timeout=60)

    @functools.cache
    def link(name):
        wraps = ["-Wl,--wrap=mmap,--wrap=munmap"] * (name == "threads")
        cross_compile(
            NATIVE / f"{name}.c", folder / "core.a", *wraps, "-static", "-lm", "-o", folder / name
        )
        return folder / name

    def run(name, *numbers, data=b""):
        command = [QEMU, link(name), *map(str, numbers)]
        result = subprocess.run(command, cwd=folder, input=data, capture_output=True, timeout=300)
        assert (result.returncode, result.stderr) == (0, b"")
        return result.stdout

    return run


@pytest.mark.parametrize(("ranks", "calls"), [(2, 100), (3, 60), (5, 30)])
def test_collectives_on_shared_memory(run, ranks, calls):
    assert run("threads", ranks, calls, ranks) == b"%d calls on %d ranks\n" % (calls, ranks)


def test_corrupt_oob_messages_crash_nothing(run):
    assert 100 < int(run("oob_fuzzer", 400, 1).split()[0]) < 400


def make_inputs(dtype, count, length):
    """Random bits. Floats begin with special values, and with values of like size."""
    rng = np.random.default_rng(count)
    raw = rng.bytes(count * length * dtype.itemsize)
    inputs = np.frombuffer(raw, dtype).reshape(count, length).copy()
    if dtype.kind not in "iu":
        inputs[:, : length // 2] = rng.normal(size=(count, length // 2))
        edges = [np.inf, -np.inf, np.nan, 0.0, -0.0, ml_dtypes.finfo(dtype).smallest_subnormal]
        inputs[:, : length // 8] = rng.choice(np.array(edges, "float64"), (count, length // 8))
    return inputs


def reduce_in_numpy(inputs, op):
    if inputs.dtype.kind in "iu":
        if op != "avg":
            return functools.reduce((UFUNCS | BITWISE)[op], inputs)
        sums = inputs.astype(object).sum(0)
        return (np.sign(sums) * (abs(sums) // len(inputs))).astype(inputs.dtype)
    wide = inputs.astype("float32") if inputs.itemsize == 2 else inputs
    result = functools.reduce(UFUNCS.get(op, np.add), wide)
    if op in ("max", "min"):  # NumPy does not order the two zeros.
        is_negative = (np.all if op == "max" else np.any)(np.signbit(wide), 0)
        result = np.where((result == 0) & is_negative, -0.0, np.where(result == 0, 0.0, result))
    return (result / len(inputs) if op == "avg" else result).astype(inputs.dtype)


def bits(array):
    """Processors differ in which NaN they make."""
    return np.where(array != array, 0x7F, array.view(f"u{array.itemsize}")).tolist()


@pytest.mark.parametrize("dtype", [*map(np.dtype, INTEGERS + FLOATS)], ids=str)
def test_the_reduction_loops_give_the_bits_of_numpy(run, dtype):
    ops = [*UFUNCS, "avg", *(BITWISE if dtype.kind in "iu" else ())]
    shapes = [(2, 20_001), (3, 1), (3, 1003), (7, 259)]
    cases = [(op, make_inputs(dtype, *shape)) for op in ops for shape in shapes]
    data = b"".join(
        f"{dtype} {op} {len(inputs)} {inputs[0].nbytes}\n".encode() + inputs.tobytes()
        for op, inputs in cases
    )
    output = io.BytesIO(run("known_values", data=data))
    with np.errstate(all="ignore"):
        for op, inputs in cases:
            found = np.frombuffer(output.read(inputs[0].nbytes), dtype)
            assert bits(found) == bits(reduce_in_numpy(inputs, op)), (op, inputs.shape)


def test_the_processors_float16_conversions_give_the_bits_of_numpy(run):
    patterns = np.arange(1 << 16, dtype="uint16")
    # Against its negative, near neighbours (for ties), the least number and any.
    partners = [patterns ^ 0x8000, patterns + 1, patterns - 0x2C00, patterns - 0x400]
    partners += [patterns & 0 | 1, np.random.default_rng(0).permutation(patterns)]
    for op in ("sum", "prod", "avg"):
        pairs = [np.stack([patterns, partner]).view("float16") for partner in partners]
        data = b"".join(f"float16 {op} 2 {patterns.nbytes}\n".encode() + x.tobytes() for x in pairs)
        with np.errstate(all="ignore"):
            expected = np.concatenate([reduce_in_numpy(pair, op) for pair in pairs])
        assert bits(np.frombuffer(run("known_values", data=data), "float16")) == bits(expected)
    # As on x86, a NaN becomes quiet and keeps its sign and payload.
    found = run("known_values", data=b"float16 sum 1 %d\n" % patterns.nbytes + patterns.tobytes())
    assert found == np.where(patterns & 0x7FFF > 0x7C00, patterns | 0x200, patterns).tobytes()


@pytest.mark.parametrize("way", ["tables", "default"])
def test_checksums_are_crc32c_by_tables_and_by_instruction(way, tmp_path):
    def by_definition(block):
        crc = 0xFFFFFFFF
        for byte in block:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        return crc ^ 0xFFFFFFFF

    assert by_definition(b"123456789") == 0xE3069283
    data = np.random.default_rng(0).bytes(9 * 4096 + 13)
    lengths = [*range(18), 4095, 4096, 4097, 4 * 4096 - 1, 4 * 4096, len(data)]
    program, log = tmp_path / "checksums", tmp_path / "instructions"
    cross_compile(NATIVE / "checksums.c", CSRC / "checkpoint/checksums.c", "-static", "-o", program)
    command = [QEMU, "-d", "in_asm", "-D", log, program, way, *map(str, lengths)]
    found = subprocess.check_output(command, input=data, timeout=300)
    blocks = [data[:length][at : at + 4096] for length in lengths for at in range(0, length, 4096)]
    assert np.frombuffer(found, "<u4").tolist() == list(map(by_definition, blocks))
    # qemu logs the code that it has run, under the names of its functions.
    assert ("sum_by_instruction" in log.read_text()) == (way == "default")
