"""Bad arguments, damaged checkpoints, and saves that fail or are killed."""

import errno
import hashlib
import json
import mmap
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.checkpoints import (
    ALONE,
    INDEX,
    assert_holds,
    cut,
    flip_byte,
    leftovers,
    noise,
    read_index,
    save_alone,
    uncut,
    write_index,
)
from support.processes import DEADLINE, clean_environ, limited, private_disk, wait_until

import orthostrat
from orthostrat import (
    CheckpointError,
    CollectiveError,
    Layout,
    MismatchError,
    StrategyError,
    load_sharded,
    save_sharded,
)
from orthostrat._checkpoint import folder as folders

pytestmark = pytest.mark.usefixtures("no_job")

ARRAYS = {"first": noise((3, 4)), "last": noise(5000, "int16")}
PAIR = Layout({"mp": 2})


@pytest.fixture
def saved(tmp_path):
    save_alone(folder := tmp_path / "run", ARRAYS, 1)
    return folder


def part_file(folder):
    return min(folder.glob("*.safetensors"))


def assert_refused(folder, text, error=CheckpointError, **changed):
    targets = {name: np.zeros_like(array) for name, array in ARRAYS.items()} | changed
    with pytest.raises(error, match=text):
        load_sharded(folder, uncut(targets), ALONE)
    assert not any(array.any() for array in targets.values())


def link_to_moved(path):
    path.symlink_to(path.rename(path.parent.parent / "moved"))


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda path: os.truncate(path, 5000), "cut short: it has 5,000 bytes"),
        (lambda path: os.truncate(path, 50000), "too long"),
        (os.unlink, "it is missing"),
        (lambda path: flip_byte(path, -1), "'last': .*checksum"),
        (lambda path: flip_byte(path, 30), "header does not match"),
        (lambda path: flip_byte(path, 6), "header does not match"),
        (link_to_moved, "symbolic link"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
)
def test_a_damaged_file_is_named_and_no_tensor_changes(damage, text, saved):
    damage(path := part_file(saved))
    assert_refused(saved, f"{path.name}.*{text}")


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (os.unlink, "a save or a copy did not finish"),
        (lambda path: os.truncate(path, 200), "not JSON, or is cut short"),
        (lambda path: os.truncate(path, 0), "not JSON, or is cut short"),
        (lambda path: path.write_text("[" * 100_000), "not JSON"),
        (lambda path: path.write_text("[]"), "must be an object"),
        (lambda path: path.write_text(path.read_text().replace("16", "32")), "damaged or edited"),
        (link_to_moved, "symbolic link"),
    ],
)
def test_a_damaged_index_is_named(damage, text, saved):
    damage(saved / INDEX)
    assert_refused(saved, f"{INDEX}.*{text}")


def test_every_changed_byte_is_noticed(tmp_path):
    arrays = {"w": noise(3)}
    save_alone(tmp_path, arrays, [1])
    for path in (part_file(tmp_path), tmp_path / INDEX):
        for position in range(path.stat().st_size):
            flip_byte(path, position)
            with pytest.raises(CheckpointError):
                assert_holds(tmp_path, arrays, [1])
            flip_byte(path, position)
    assert_holds(tmp_path, arrays, [1])


def first_part(index):
    return index["tensors"]["first"]["parts"][0]


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda i: i.update(version=2), "version 2, .* a newer orthostrat wrote it"),
        (lambda i: i.update(format="other"), "its format is 'other'"),
        (lambda i: i.pop("files"), "'files' is missing"),
        (lambda i: i["files"].update({"../x.safetensors": {}}), "not the name of a file of parts"),
        (lambda i: first_part(i).update(file="/x"), "'/x', which 'files' does not list"),
        (lambda i: first_part(i).update(start=[1, 0]), "'first' do not cover it once"),
        (lambda i: first_part(i).update(start=[-1, 0]), "whole numbers from 0 up"),
        (lambda i: first_part(i).update(range=[0, 11]), "'first' do not cover it once"),
        (lambda i: first_part(i).update(shape=[12]), "need 2 numbers each"),
        (lambda i: i["tensors"]["first"]["parts"].append(first_part(i)), "do not cover it once"),
        (lambda i: i["tensors"]["first"].update(parts=[]), "do not cover it once"),
        (lambda i: i["tensors"]["first"].update(dtype="object"), "the unknown 'object'"),
        (lambda i: i["tensors"]["first"].update(shape=[2**40] * 2), "there can be no tensor"),
        (lambda i: i["tensors"].update(first=i["tensors"]["last"]), "but int16 in the checkpoint"),
    ],
)
def test_an_index_that_makes_no_sense_is_refused_whatever_its_checksum(edit, text, saved):
    edit(index := read_index(saved))
    write_index(saved, index)
    assert_refused(saved, text)


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ('"start":[0]', '"start":[1]', "'last' do not cover it once"),
        ('"last"', '"first"', "'first' appears twice"),
        ('"last"', '"__metadata__"', "there can be no tensor"),
        ('"last"', '1,"last"', "not JSON"),
    ],
)
def test_a_line_that_makes_no_sense_is_refused_whatever_its_checksum(old, new, text, saved):
    def sign(content):
        return hashlib.sha256(content.encode()).hexdigest()

    fields = read_index(saved)
    checksum = fields.pop("sha256")
    compact = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    edited = (saved / INDEX).read_text().replace(checksum, sign(compact.replace(old, new)))
    (saved / INDEX).write_text(edited.replace(old, new))
    assert_refused(saved, f"{INDEX}.*({text}|damaged or edited)")


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda h: h.pop("last"), "lacks 'last'"),
        (lambda h: h.update(last=[]), "reading 'last'"),
        (lambda h: h["last"].update(dtype="U16"), "header and the index disagree"),
        (lambda h: h["last"].update(shape=[1]), "header and the index disagree"),
        (lambda h: h["last"].update(data_offsets=[-1, 0]), "offset lies beyond"),
        (lambda h: h["last"].update(data_offsets=[0]), "reading 'last'"),
        (lambda h: h["__metadata__"].pop("crc32c:last"), "lacks 'crc32c:last'"),
        (lambda h: h["__metadata__"].update({"crc32c:last": "AAAA"}), "number of checksums"),
    ],
)
def test_a_header_that_makes_no_sense_is_refused_whatever_its_checksum(edit, text, saved):
    content, index = (path := part_file(saved)).read_bytes(), read_index(saved)
    end = 8 + int.from_bytes(content[:8], "little")
    edit(fields := json.loads(content[8:end]))
    header = content[:8] + json.dumps(fields, separators=(",", ":")).encode().ljust(end - 8)
    path.write_bytes(header + content[end:])
    index["files"][path.name]["header_sha256"] = hashlib.sha256(header).hexdigest()
    write_index(saved, index)
    assert_refused(saved, f"{path.name}.*{text}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_again_still_loads(encoding, saved):
    (saved / INDEX).write_text((saved / INDEX).read_text(), encoding, newline="\r\n")
    assert_holds(saved, ARRAYS, 1)


def test_missing_optimizer_state_is_not_taken_for_a_misspelt_weight(tmp_path):
    one = np.zeros(1)
    save_sharded(tmp_path, dict.fromkeys(["a", "b", "b.optimizer.sum"], one), ALONE)
    for name, text in [
        ("a.optimizer.step", "it has no optimizer state for 'a'"),
        ("b.optimizer.step", "its optimizer state for 'b' is sum, so make"),
        ("module.b.optimizer.sum", "the nearest name is 'b.optimizer.sum'"),
    ]:
        with pytest.raises(CheckpointError, match=text):
            load_sharded(tmp_path, {name: one}, ALONE)


def test_what_the_checkpoint_does_not_hold_is_named(saved):
    assert_refused(saved, "no tensor 'lasts'; the nearest name is 'last'", lasts=np.zeros(1))
    assert_refused(saved, "'last' is int32, but int16", last=np.zeros(5000, "int32"))
    assert_refused(saved, r"shape \(4999,\), but \(5000,\)", last=np.zeros(4999, "int16"))
    assert_refused(saved, r"shape \(50, 100\), but \(5000,\)", last=np.zeros((50, 100), "int16"))
    assert_refused(saved, "'last'.*read-only", ValueError, last=np.frombuffer(bytes(10000), "h"))
    assert_refused(saved / "none", "there is no checkpoint", FileNotFoundError)
    assert_refused(saved / INDEX, "a checkpoint is a folder", NotADirectoryError)


@pytest.mark.parametrize(
    ("tensors", "extra", "error", "text"),
    [
        ([], None, TypeError, "tensors must map names to entries"),
        ({"w": (np.zeros(2),)}, None, TypeError, r"tensors\['w'\]: it must be a tensor, a Part"),
        ({"w": ([1.0], (None,))}, None, TypeError, r"tensors\['w'\]"),
        ({"w": (np.zeros(2), "dp")}, None, TypeError, "placement must be a tuple"),
        ({"w": (np.zeros(2), ())}, None, StrategyError, "an entry for each of 1 dimensions"),
        ({"w": (np.zeros(2), ("tp",))}, None, StrategyError, "'tp', which is none of the axes"),
        ({"w": (np.zeros((1, 1)), ("dp", "dp"))}, None, StrategyError, "'dp' twice"),
        ({"w": (np.zeros(2, complex), (None,))}, None, ValueError, "no type for complex128"),
        ({"w": (np.zeros(2, ">f4"), (None,))}, None, (TypeError, ValueError), r"tensors\['w'\]"),
        ({"w": (np.zeros(2, object), (None,))}, None, (TypeError, ValueError), r"tensors\['w'\]"),
        ({1: (np.zeros(()), ())}, None, TypeError, "a name must be a str"),
        ({"__metadata__": (np.zeros(()), ())}, None, ValueError, "reserves that name"),
        ({}, {"step": np.int64(1)}, TypeError, r"JSON values: extra\['step'\] is of type int64"),
        ({}, {"loss": np.nan}, ValueError, r"JSON values: extra\['loss'\] is nan"),
        ({}, [{1: 2}], TypeError, r"the key 1 of extra\[0\] would come back as a str"),
    ],
)
def test_bad_arguments_leave_the_previous_checkpoint(tensors, extra, error, text, saved):
    with pytest.raises(error, match=text):
        save_sharded(saved, tensors, ALONE, extra=extra)
    assert_holds(saved, ARRAYS, 1)


@pytest.mark.ranks(2)
def test_ranks_that_disagree_all_raise_and_can_save_again(tmp_path):
    rank, w = orthostrat.get_rank(), np.zeros(2)
    good = {"tensors": {"w": (w, ("mp",))}, "path": tmp_path, "extra": 1}
    save_sharded(strategy=PAIR, **good)
    for odd, error, text in [
        ({"tensors": {}}, CheckpointError, r"no rank holds the part of 'w' at \[1\]"),
        ({"tensors": {"w": (w, (None,))}}, CheckpointError, "check its placements"),
        ({"tensors": {"w": (w.view(int), ("mp",))}}, CheckpointError, "but int64 on rank 1"),
        ({"tensors": {"w": (np.zeros(3), ("mp",))}}, CheckpointError, "as numpy.array_split cuts"),
        ({"tensors": None}, TypeError, "must map names" if rank else "on rank 1: tensors must"),
        ({"extra": 2}, CheckpointError, "ranks 0 and 1 passed different values as extra"),
        ({"replace": True}, CheckpointError, "ranks 0 and 1 passed different values as replace"),
        ({"path": None}, TypeError, "expected str"),
        ({"path": tmp_path / "other"}, CheckpointError, "is not the folder that rank 0 saves to"),
    ]:
        with pytest.raises(error, match=text):
            save_sharded(strategy=PAIR, **good | (odd if rank else {}))
    with pytest.raises(
        CheckpointError, match=r"'r' differs between ranks . and ., which.*two stages"
    ):
        save_sharded(
            tmp_path, {"r": (np.arange(9000) * (np.arange(9000) < 8999 + rank), (None,))}, PAIR
        )
    with pytest.raises(MismatchError, match="called save_sharded, but rank 1 called load_sharded"):
        (load_sharded if rank else save_sharded)(tmp_path, good["tensors"], PAIR)
    orthostrat.get_group().barrier()
    assert leftovers(tmp_path) == set()
    assert_holds(tmp_path, {"w": np.zeros(4)}, 1)
    orthostrat.get_group().barrier()
    save_sharded(strategy=PAIR, **good | {"extra": 3})
    assert_holds(tmp_path, {"w": np.zeros(4)}, 3)


@pytest.mark.ranks(2)
def test_damage_that_one_rank_finds_changes_no_tensor_on_the_other(tmp_path):
    rank, target = orthostrat.get_rank(), np.zeros(5000)
    save_sharded(tmp_path, {"w": (np.ones(5000), ("mp",))}, PAIR)
    if rank:
        flip_byte(max(tmp_path.glob("*.safetensors")), -1)
    with pytest.raises(CheckpointError, match=r"-1-0.safetensors.* reading 'w'"):
        load_sharded(tmp_path, {"w": (target, ("mp",))}, PAIR)
    assert not target.any()


@pytest.mark.ranks(2, may_die=[1])
def test_the_output_of_a_collective_that_failed_in_the_background_is_not_saved(
    saved_by_each, capfd
):
    world = orthostrat.get_group()
    world.barrier()
    if world.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    world.all_reduce(total := np.ones(1), sync_op=False)
    wait_until(lambda: "failed in the background" in capfd.readouterr().err)
    with pytest.raises(CheckpointError, match="failed in the background"):
        save_alone(saved_by_each, {"total": total})
    assert_holds(saved_by_each, ARRAYS, 1)


@pytest.fixture
def saved_by_each(tmp_path_factory):
    save_alone(folder := tmp_path_factory.mktemp("run"), ARRAYS, 1)
    return folder


@pytest.mark.ranks(2)
def test_a_write_that_fails_on_one_rank_raises_on_all_and_leaves_nothing(tmp_path):
    save_sharded(tmp_path, {"w": (np.ones(2), ("mp",))}, PAIR)
    most = 5000 if orthostrat.get_rank() else resource.RLIM_INFINITY
    with limited(resource.RLIMIT_FSIZE, most), pytest.raises(OSError, match=r"-1-0.safe") as caught:
        save_sharded(tmp_path, {"w": (np.zeros(9000), ("mp",))}, PAIR)
    assert caught.value.errno == errno.EFBIG
    orthostrat.get_group().barrier()
    assert leftovers(tmp_path) == set()
    assert_holds(tmp_path, {"w": np.ones(4)})


FILL_THE_DISK = """
import errno, itertools, pathlib, numpy as np
from support.checkpoints import *
folder, arrays, failures = pathlib.Path("disk/run"), {"w": noise(5000)}, set()
save_alone(folder, arrays, 0)
for pages in itertools.count():  # With ever more room, the save fails ever later.
    with open("disk/filler", "wb", 0) as filler:
        filler.truncate(filler.write(bytes(1 << 20)) - 4096 * pages)
    try:
        save_alone(folder, arrays, 1)
        break
    except OSError as error:
        assert error.errno == errno.ENOSPC, error
        failures.add(pathlib.Path(error.filename).suffix)
    assert_holds(folder, arrays, 0)
    assert not leftovers(folder)
assert_holds(folder, arrays, 1)
assert failures == {".safetensors", ".json"}, failures
"""


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    (tmp_path / "disk").mkdir()
    if not (confined := private_disk(tmp_path / "disk", "256k")):
        pytest.skip("mounting a small file system is not permitted here")
    command = [*confined, sys.executable, "-c", FILL_THE_DISK]
    subprocess.run(command, cwd=tmp_path, env=clean_environ(), timeout=DEADLINE, check=True)


def test_a_url_does_not_become_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="not the URL 's3://bucket/run'"):
        save_alone("s3://bucket/run", ARRAYS)
    assert_refused("s3://bucket/run", "not the URL", ValueError)


@pytest.mark.parametrize(("call", "step"), [("fsync", 1), ("replace", 2)])
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_handler_that_raises_leaves_a_whole_checkpoint(
    error, call, step, saved, monkeypatch
):
    def interrupt(*arguments):
        monkeypatch.undo()
        getattr(os, call)(*arguments)
        raise error

    monkeypatch.setattr(os, call, interrupt)
    with pytest.raises(error):
        save_alone(saved, ARRAYS, 2)
    assert_holds(saved, ARRAYS, step)


@pytest.mark.ranks(2)
def test_ctrl_c_on_a_rank_that_has_reported_its_files_does_not_remove_them(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    if rank := orthostrat.get_rank():
        monkeypatch.setattr("orthostrat._checkpoint.save._Save.integrate", interrupt)
    with pytest.raises(KeyboardInterrupt if rank else CollectiveError):
        save_sharded(tmp_path, {"w": (np.ones(2), ("mp",))}, PAIR)
    orthostrat.get_group().barrier()
    assert_holds(tmp_path, {"w": np.ones(4)})


def test_a_first_save_that_is_killed_leaves_no_checkpoint_and_is_cleared(tmp_path, monkeypatch):
    run, killed = tmp_path / "run", tmp_path / "killed"
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *_: shutil.copytree(run, killed))
        save_alone(run, ARRAYS)
    assert_refused(killed, "there is no checkpoint", FileNotFoundError)
    left = part_file(killed)
    with folders.claimed(str(killed)):
        assert not left.exists()


def model_at(step):
    return {name: np.full((6, 3000), step + n) for n, name in enumerate("abc")}


def save_until_killed(rank, store, folder, begun, ended, sync_op):
    orthostrat.init(rank=rank, world_size=2, store=store, timeout=DEADLINE)
    cuts = {"a": ("mp", None), "b": (None, "mp"), "c": (None, None)}
    for step in range(int(begun[rank]) + 1, 2**62):
        own = {k: (cut(w, cuts[k], PAIR, rank), cuts[k]) for k, w in model_at(step).items()}
        begun[rank] = step
        try:
            if task := save_sharded(folder, own, PAIR, extra=step, sync_op=sync_op):
                while not task.is_completed():  # As training would.
                    for tensor, _ in own.values():
                        tensor += 1
                    time.sleep(0.0005)
        except CollectiveError:
            return
        ended[rank] = step


@pytest.mark.unsanitized("its hundred rounds repeat the same paths")
@pytest.mark.parametrize(
    ("kills", "sync_op"),
    [(12, True), (4, False)]
    + [pytest.param(100, sync_op, marks=pytest.mark.slow) for sync_op in (True, False)],
)
@pytest.mark.ranks(1)
def test_after_each_kill_the_old_or_the_new_checkpoint_is_whole(
    kills, sync_op, tmp_path, monkeypatch
):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name)
    rng, folder, fork = random.Random(0), tmp_path / "run", multiprocessing.get_context("fork")
    begun, ended = np.frombuffer(mmap.mmap(-1, 32), "int64").reshape(2, 2)
    cut_short = 0
    for kill in range(kills):
        begun[:] = start = begun.max()
        arguments = tmp_path / f"store{kill}", folder, begun, ended, sync_op
        ranks = [fork.Process(target=save_until_killed, args=(n, *arguments)) for n in range(2)]
        for process in ranks:
            process.start()
        wait_until(lambda: ended.min() > start)  # noqa: B023
        time.sleep(rng.uniform(0, 0.02))
        for process in rng.choice([ranks, ranks[:1], ranks[1:]]):
            process.kill()
        for process in ranks:
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
        step = load_sharded(folder, {}, ALONE)
        assert ended.max() <= step <= begun.min()
        assert_holds(folder, model_at(step), step)
        cut_short += bool(leftovers(folder))
    assert cut_short > 10 or kills < 100
    save_alone(folder, ARRAYS, replace=True)
    assert leftovers(folder) == set()


@pytest.mark.ranks(2)
def test_a_missing_rank_or_a_differing_extra_is_explained(tmp_path):
    orthostrat.init(timeout=1)
    rank, entries = orthostrat.get_rank(), {"w": (np.ones(2), ("mp",))}
    gate = orthostrat.new_group([0, 1], channel="sync", timeout=60)
    gate.barrier()
    if rank == 0:
        with pytest.raises(orthostrat.CollectiveError, match=r"^save_sharded: every rank of the"):
            save_sharded(tmp_path, entries, PAIR)
    gate.barrier()
    orthostrat.shutdown()
    with pytest.raises(CheckpointError, match="as extra: 'loss' differs"):
        save_sharded(tmp_path, entries, PAIR, extra={"step": 1, "loss": rank})
