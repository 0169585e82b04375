"""The C programs here, under the sanitizers that cannot follow ranks in Python processes."""

import os
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parent
CSRC = NATIVE.parents[1] / "csrc"
CORE = ("base", "layout", "op", "record", "bootstrap", "diagnose", "comm")
SOURCES = [
    path
    for folder in (*CORE, "backends/shm", "backends/store")
    for path in sorted((CSRC / folder).rglob("*.c"))
    if not path.name.startswith("reduce_")
] + [NATIVE / "plain_loops.c"]
THREAD, ADDRESS = "-fsanitize=thread", "-fsanitize=address,undefined"
ONE_ADDRESS = "-Wl,--wrap=mmap,--wrap=munmap"
# For a longer run: EFFORT=100 make test TESTS=tests/native/test_sanitizers.py
EFFORT = int(os.environ.get("EFFORT", 1))


def compile_in(folder, *arguments):
    flags = ["-std=c11", "-g1", "-D_GNU_SOURCE", "-fno-sanitize-recover=undefined", f"-I{CSRC}"]
    subprocess.run(["cc", *flags, *arguments], cwd=folder, check=True, timeout=240)


def run_in(folder, program, *numbers):
    # Older sanitizers cannot cope with the widest randomisation of addresses.
    fixed = ["setarch", "--addr-no-randomize"]
    is_allowed = subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    command = [*fixed * is_allowed, f"./{program}", *map(str, numbers)]
    environ = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(
        command, cwd=folder, env=environ, capture_output=True, text=True, timeout=120 * EFFORT
    )


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    compile_in(
        folder := tmp_path_factory.mktemp("tsan"), THREAD, "-c", *SOURCES, NATIVE / "threads.c"
    )
    return sorted(folder.glob("*.o"))


def test_shared_memory_has_no_data_race(objects, tmp_path):
    compile_in(tmp_path, THREAD, ONE_ADDRESS, *objects, "-lm", "-o", "threads")
    for ranks, calls in [(2, 100 * EFFORT), (3, 60 * EFFORT), (5, 30 * EFFORT)]:
        result = run_in(tmp_path, "threads", ranks, calls, ranks)
        assert (result.stdout, result.stderr) == (f"{calls} calls on {ranks} ranks\n", "")


@pytest.mark.parametrize(
    ("file", "strong", "weak"),
    [
        ("rounds", "memory_order_release", "memory_order_relaxed"),
        (
            "ring",
            "shared->taken = ++end->next",
            "atomic_store_explicit(&shared->taken, ++end->next, memory_order_relaxed)",
        ),
    ],
    ids=["rounds", "ring"],
)
def test_a_flag_that_orders_nothing_is_caught(objects, tmp_path, file, strong, weak):
    source = (CSRC / f"backends/shm/{file}.c").read_text()
    (tmp_path / "weak.c").write_text(source.replace(strong, weak))
    others = [path for path in objects if path.stem != file]
    compile_in(tmp_path, THREAD, ONE_ADDRESS, "weak.c", *others, "-lm", "-o", "threads")
    assert "ThreadSanitizer: data race" in run_in(tmp_path, "threads", 2, 400, 2).stderr


@pytest.mark.slow
def test_corrupt_oob_messages_cause_no_memory_error(tmp_path):
    compile_in(tmp_path, ADDRESS, *SOURCES, NATIVE / "oob_fuzzer.c", "-lm", "-o", "oob_fuzzer")
    result = run_in(tmp_path, "oob_fuzzer", jobs := 400 * EFFORT, 1)
    assert (result.returncode, result.stderr) == (0, "")
    assert jobs / 4 < int(result.stdout.split()[0]) < jobs
