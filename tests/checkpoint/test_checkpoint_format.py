"""The stored format, as other programs see it, and `orthostrat merge`."""

import base64
import json
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors
from support.checkpoints import (
    assert_holds,
    flip_byte,
    noise,
    read_index,
    same,
    save_alone,
    write_index,
)
from support.paths import STORED
from support.processes import DEADLINE, clean_environ

from orthostrat import _core
from orthostrat._checkpoint import index, writer
from orthostrat._checkpoint.merge import merge
from orthostrat._checkpoint.reader import open_index
from orthostrat._checkpoint.safetensors import TYPES

pytestmark = pytest.mark.usefixtures("no_job")

# Never regenerate it: it stands for what users have stored.
VERSION_1 = STORED / "checkpoint-1"
WEIGHT = np.arange(35, dtype="float32").reshape(5, 7)
ITS_TENSORS = {
    "weight": WEIGHT,
    "weight.mean": -WEIGHT,
    "embedding": np.arange(3, dtype=ml_dtypes.bfloat16),
    "long": (np.arange(4100) % 251).astype("uint8"),
    "steps": np.array(7),
    "empty": np.zeros((0, 2), bool),
    "experts": np.arange(4, dtype="int16").repeat(2).reshape(4, 2),
}
ITS_EXTRA = {"step": 7, "name": "é"}
DTYPES = {kind.code: getattr(ml_dtypes, name, name) for name, kind in TYPES.items()}


def opened_by_the_library(path):
    return {
        name: np.frombuffer(each["data"], DTYPES[each["dtype"]]).reshape(each["shape"])
        for name, each in safetensors.deserialize(path.read_bytes())
    }


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not same(found[name], expected[name])] == []


def test_a_checkpoint_of_version_1_opens():
    assert_holds(VERSION_1, ITS_TENSORS, ITS_EXTRA)


def test_the_index_and_the_safetensors_library_are_enough_to_read_one():
    wholes = {}
    for name, tensor in read_index(VERSION_1)["tensors"].items():
        whole = wholes[name] = np.zeros(tensor["shape"], tensor["dtype"])
        for part in tensor["parts"]:
            box = (slice(at, at + n) for at, n in zip(part["start"], part["shape"], strict=True))
            stored = opened_by_the_library(VERSION_1 / part["file"])[name]
            whole[(*box, ...)].flat[slice(*part.get("range", [None]))] = stored.ravel()
    assert_equal(wholes, ITS_TENSORS)


ODD_NAMES = ['":{"dtype":', '\\":{', ' "tensors": {\n', "\\", "", "é", "\U0001f600", "\uffff"]


@pytest.mark.parametrize("count", [0, 1, 256, 257, 600])
def test_an_index_has_the_documented_checksum_and_reads_alike_with_any_spacing(
    count, tmp_path, monkeypatch
):
    names = [*ODD_NAMES, *map(str, range(count))][:count]
    arrays = {name: noise(n % 3, seed=n) for n, name in enumerate(names)}
    save_alone(tmp_path, arrays, extra := {"z": 0.1, "tensors": {}, "a": ODD_NAMES})
    with monkeypatch.context() as patch:
        patch.delattr(index, "_read_whole")
        as_saved = open_index(str(tmp_path))
    assert list(as_saved.extra) == list(extra)
    write_index(tmp_path, read_index(tmp_path))
    assert open_index(str(tmp_path)) == as_saved
    assert_holds(tmp_path, arrays, extra)


def test_the_safetensors_library_reads_every_type(tmp_path):
    arrays = {name: noise((3, 5), DTYPES[kind.code]) for name, kind in TYPES.items()}
    save_alone(tmp_path, arrays)
    assert_equal(opened_by_the_library(*tmp_path.glob("*.safetensors")), arrays)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


@pytest.mark.parametrize("portable", [False, True])
def test_checksums_are_crc32c(portable):
    assert _core._checksums(b"123456789", portable) == (0xE3069283).to_bytes(4, "little")
    data = memoryview(noise(5 * 4096, "uint8"))[1:]
    for length in (0, 1, 8, 4095, 4096, 4097, 4 * 4096 + 77):
        blocks = (data[at : min(at + 4096, length)] for at in range(0, length, 4096))
        assert _core._checksums(data[:length], portable) == b"".join(map(crc32c, blocks))


def test_checksums_are_stored_in_the_metadata(tmp_path):
    save_alone(tmp_path, {"w": np.frombuffer(b"123456789", "uint8")})
    with safetensors.safe_open(*tmp_path.glob("*.safetensors"), "numpy") as file:
        assert base64.b64decode(file.metadata()["crc32c:w"]) == crc32c(b"123456789")


@pytest.mark.parametrize(("limit", "value"), [("_FILE_BYTES", 80), ("_FILE_PARTS", 2)])
def test_a_rank_starts_a_new_file_at_a_limit(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, limit, value)
    monkeypatch.setattr("orthostrat._checkpoint.reader._MOST_OPEN_FILES", 2)
    save_alone(tmp_path, arrays := {str(n): noise(10, seed=n) for n in range(7)})
    assert len(read_index(tmp_path)["files"]) == 4
    assert_holds(tmp_path, arrays)


def run_merge(*arguments):
    command = [sys.executable, "-m", "orthostrat", "merge", *arguments]
    return subprocess.run(
        command, env=clean_environ(), capture_output=True, text=True, timeout=DEADLINE
    )


def test_merge_makes_one_file_and_shows_progress(tmp_path):
    result = run_merge(VERSION_1, output := tmp_path / "model.safetensors")
    assert result.returncode == 0
    assert "100%" in result.stderr
    assert_equal(opened_by_the_library(output), ITS_TENSORS)
    with safetensors.safe_open(output, "numpy") as file:
        assert json.loads(file.metadata()["extra"]) == ITS_EXTRA

    assert (
        run_merge(VERSION_1, output, "--force", "--exclude=*.mean", "--exclude=e*").returncode == 0
    )
    assert opened_by_the_library(output).keys() == {"weight", "long", "steps"}


def test_a_merge_that_fails_says_why_and_changes_nothing(tmp_path):
    save_alone(folder := tmp_path / "run", {"w": noise(9)})
    (part,), output = folder.glob("*.safetensors"), tmp_path / "out"
    flip_byte(part, -1)
    output.write_text("before")
    for arguments, text in [
        ((folder, output), "exists; pass --force"),
        ((folder, output, "--force"), f"{part.name}' cannot be used"),
        ((folder, part, "--force"), "one of the checkpoint's own files"),
        ((folder, tmp_path / "none" / "out"), "does not exist"),
        ((tmp_path, tmp_path / "new"), "there is no checkpoint"),
        ((folder, tmp_path / "new", "--exclude=v"), "no tensor's name matches 'v'"),
    ]:
        result = run_merge(*arguments)
        assert (result.returncode, text in result.stderr) == (1, True), result.stderr
    assert output.read_text() == "before"
    assert set(tmp_path.iterdir()) == {folder, output}


def test_merge_holds_only_a_part_of_a_large_tensor(tmp_path):
    whole, reports = np.arange(10 << 20).reshape(5, -1), []
    save_alone(tmp_path, {"w": whole})
    tracemalloc.start()
    merge(str(tmp_path), str(tmp_path / "out"), [], lambda *report: reports.append(report))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 4
    assert reports == [(n << 22, whole.nbytes) for n in range(1, 21)]
    assert same(opened_by_the_library(tmp_path / "out")["w"], whole)
