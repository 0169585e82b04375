"""What a save or a merge keeps of what was there: tensors, permissions and links."""

import contextlib
import errno
import os
import struct

import numpy as np
import pytest
from support.checkpoints import (
    INDEX,
    assert_holds,
    before_first_call,
    leftovers,
    noise,
    read_index,
    save_alone,
    write_index,
)

import orthostrat
from orthostrat import CheckpointError, Layout, ParallelContext, ShardedParameters, save_sharded
from orthostrat._checkpoint import folder as folders
from orthostrat._checkpoint.merge import merge
from orthostrat._cli import main

pytestmark = pytest.mark.usefixtures("no_job")

MODEL, OPTIMIZER = {"w": noise(5), "b": noise(2)}, {"w.mean": noise(5, seed=1)}
PAIR = Layout({"mp": 2})
ACL = "system.posix_acl_access"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def mode(path):
    return path.stat().st_mode & 0o777


def own_files(folder):
    return [folder / INDEX, *folder.glob("*.safetensors")]


@pytest.mark.parametrize(
    ("arrays", "text"),
    [(OPTIMIZER, "2 tensors .*'b', 'w'"), ({}, "2 tensors"), ({"w": noise(5)}, "1 tensor .*'b'")],
)
def test_a_save_that_would_drop_a_tensor_needs_replace(arrays, text, tmp_path):
    save_alone(tmp_path, MODEL, 1)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=f"would drop {text}.*replace=True"):
        save_alone(tmp_path, arrays, 2)
    assert contents(tmp_path) == before
    save_alone(tmp_path, arrays, 2, replace=True)
    assert read_index(tmp_path)["tensors"].keys() == arrays.keys()
    assert leftovers(tmp_path) == set()


def test_more_names_other_shapes_and_another_extra_need_no_replace(tmp_path):
    reshaped = {"w": noise((2, 9)), "b": noise(0, "int8")} | OPTIMIZER
    for arrays, extra in [({}, 0), ({}, 1), (MODEL, 2), (MODEL | OPTIMIZER, 3), (reshaped, None)]:
        save_alone(tmp_path, arrays, extra)
        assert_holds(tmp_path, arrays, extra)


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda run: write_index(run, read_index(run) | {"version": 2}), "a newer orthostrat"),
        (lambda run: os.truncate(run / INDEX, 100), "cut short"),
        (lambda run: os.unlink(run / INDEX), "it is missing"),
    ],
)
def test_a_checkpoint_whose_index_cannot_be_used_needs_replace(damage, text, tmp_path, monkeypatch):
    save_alone(tmp_path, MODEL, 1)
    damage(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=f"{text}.*replace=True"):
        save_alone(tmp_path, MODEL, 2)
    assert contents(tmp_path) == before
    before_first_call(monkeypatch, os, "replace", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        save_alone(tmp_path, MODEL, 2, replace=True)
    assert contents(tmp_path).items() >= before.items()
    save_alone(tmp_path, OPTIMIZER, 3, replace=True)
    assert_holds(tmp_path, OPTIMIZER, 3)
    assert leftovers(tmp_path) == set()


def test_an_index_that_cannot_be_read_is_not_taken_for_none(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    save_alone(tmp_path, MODEL, 1)
    with monkeypatch.context() as patch:
        patch.setattr("orthostrat._checkpoint.index.read_index", fail)
        with pytest.raises(OSError, match=r"Input/output error.*replace=True"):
            save_alone(tmp_path, OPTIMIZER)
    assert_holds(tmp_path, MODEL, 1)


def test_a_file_that_a_rank_writes_after_a_first_save_has_failed_is_no_damage(
    tmp_path, monkeypatch
):
    written = {}

    def interrupt():
        written.update((path, path.read_bytes()) for path in tmp_path.glob("*.safetensors"))
        raise KeyboardInterrupt

    before_first_call(monkeypatch, folders, "commit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_alone(tmp_path, MODEL)
    ((path, content),) = written.items()
    path.write_bytes(content)
    with pytest.raises(FileNotFoundError):
        assert_holds(tmp_path, MODEL)
    save_alone(tmp_path, OPTIMIZER)
    assert leftovers(tmp_path) == set()


def test_a_stale_temporary_index_in_a_copied_folder_does_not_lose_the_checkpoint(tmp_path):
    save_alone(tmp_path, MODEL)
    (tmp_path / f".{own_files(tmp_path)[1].name[:16]}.index").touch()
    with pytest.raises(CheckpointError, match="would drop"):
        save_alone(tmp_path, {})
    assert_holds(tmp_path, MODEL)


def test_a_save_whose_file_was_removed_does_not_commit(tmp_path, monkeypatch):
    save_alone(tmp_path, MODEL, 1)
    remove = lambda: os.unlink(tmp_path / min(leftovers(tmp_path), key=lambda x: x[0] == "."))  # noqa: E731
    before_first_call(monkeypatch, folders, "commit", remove)
    with pytest.raises(CheckpointError, match="were removed"):
        save_alone(tmp_path, MODEL, 2)
    assert_holds(tmp_path, MODEL, 1)


@pytest.mark.ranks(2)
def test_the_names_of_all_ranks_count_and_all_ranks_raise(tmp_path):
    rank, layout, w = orthostrat.get_rank(), Layout({"pp": 2}), np.ones(2)
    save_sharded(tmp_path, {f"stage{rank}": (w, (None,))}, layout, extra=1)
    save_sharded(tmp_path, {f"stage{1 - rank}": (w, (None,))}, layout, extra=2)
    with pytest.raises(CheckpointError, match=r"would drop 1 tensor .*'stage0'"):
        save_sharded(tmp_path, {"stage1": (w, (None,))} if rank else {}, layout, extra=3)
    assert_holds(tmp_path, {"stage0": w, "stage1": w}, 2)


@contextlib.contextmanager
def modes_at_creation(monkeypatch):
    """Whoever opens a file in that moment can read all that is written to it."""
    modes, original = [], os.open

    def watch(path, flags, *rest, **options):
        file = original(path, flags, *rest, **options)
        if flags & os.O_EXCL:
            modes.append(os.fstat(file).st_mode & 0o777)
        return file

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", watch)
        yield modes


@pytest.mark.ranks(2)
def test_the_files_of_every_rank_keep_their_mode(tmp_path, monkeypatch):
    world, weight = orthostrat.get_group(), noise(4000)
    context = ParallelContext(optimizer_weight_shard_integrated_save=True)
    sharded = ShardedParameters([weight], [np.zeros_like(weight)], world, context, op="sum")
    state = {"w": (weight, ("mp",)), "joined": sharded.part(sharded.param_shard, 0, (None,))}
    save_sharded(tmp_path, state, PAIR)
    assert set(map(mode, own_files(tmp_path))) == {0o644}
    for index, first, others, due in [
        (0o600, 0o600, 0o600, 0o600),
        (0o666, 0o664, 0o664, 0o664),
        (0o644, 0o640, 0o604, 0o600),
        (0o400, 0o440, 0o440, 0o440),
    ]:
        world.barrier()
        if world.rank == 0:
            for number, path in enumerate(own_files(tmp_path)):
                path.chmod([index, first, others][min(number, 2)])
        with modes_at_creation(monkeypatch) as modes:
            save_sharded(tmp_path, state, PAIR)
        assert set(modes) == {0o600}
        assert mode(tmp_path / INDEX) == index
        assert set(map(mode, own_files(tmp_path)[1:])) == {due}


@pytest.mark.parametrize("damage", [lambda run: None, lambda run: os.truncate(run / INDEX, 9)])
@pytest.mark.parametrize("arrays", [MODEL, {}])
def test_replace_keeps_the_mode_too(arrays, damage, tmp_path):
    save_alone(tmp_path, arrays)
    damage(tmp_path)
    for path in own_files(tmp_path):
        path.chmod(0o600)
    save_alone(tmp_path, OPTIMIZER, replace=True)
    assert list(map(mode, own_files(tmp_path))) == [0o600, 0o600]


def write_by_merge(path):
    source = path.parent / "source"
    save_alone(source, MODEL)
    merge(str(source), str(path), [], lambda *_: None, force=True)


def write_strategy(path):
    ParallelContext(parallel_mode="stand_alone", strategy_ckpt_save_file=path).build_strategy()


def write_groups(path):
    ParallelContext(parallel_mode="stand_alone", group_ckpt_save_file=path).build_strategy()


@pytest.mark.parametrize("write", [write_by_merge, write_strategy, write_groups])
def test_a_single_file_keeps_its_mode_and_the_link_to_it(write, tmp_path, monkeypatch):
    write(target := tmp_path / "target")
    assert mode(target) == 0o644
    (link := tmp_path / "link").symlink_to(target)
    for due, path in [(0o600, target), (0o660, link)]:
        target.write_text("old")
        target.chmod(due)
        with modes_at_creation(monkeypatch) as modes:
            write(path)
        assert set(modes) == {0o600}
        assert (mode(target), link.is_symlink()) == (due, True)
        assert target.read_bytes() != b"old"


def test_the_merge_of_a_private_checkpoint_is_private(tmp_path):
    save_alone(run := tmp_path / "run", MODEL)
    own_files(run)[1].chmod(0o640)
    merge(str(run), str(tmp_path / "out"), [], lambda *_: None)
    assert mode(tmp_path / "out") == 0o600


def test_a_merge_without_force_leaves_a_file_that_appears_meanwhile(tmp_path):
    save_alone(run := tmp_path / "run", MODEL)
    output = tmp_path / "out"
    with pytest.raises(FileExistsError, match="pass --force"):
        merge(str(run), str(output), [], lambda *_: output.write_text("theirs"))
    assert output.read_text() == "theirs"


def refuse(*_):
    raise PermissionError(errno.EPERM, "Operation not permitted")


@needs_root
@pytest.mark.parametrize(
    ("refused", "before", "after"),
    [
        (None, 0o640, (12345, 54321, 0o640)),
        ("fchown", 0o640, (0, os.getegid(), 0o600)),
        ("fchown", 0o664, (0, os.getegid(), 0o644)),
        ("fchmod", 0o644, (12345, 54321, 0o600)),
    ],
)
def test_owner_and_group_are_kept_or_else_permissions_are_narrowed(
    refused, before, after, tmp_path, monkeypatch
):
    save_alone(tmp_path, MODEL)
    for path in own_files(tmp_path):
        os.chown(path, 12345, 54321)
        path.chmod(before)
    if refused:
        monkeypatch.setattr(os, refused, refuse)
    save_alone(tmp_path, MODEL)
    assert {(x.stat().st_uid, x.stat().st_gid, mode(x)) for x in own_files(tmp_path)} == {after}


def acl(group):
    """The owner may write and user 12345 may read. The mode is 640 whatever the group's rights."""
    entries = [(1, 6, -1), (2, 4, 12345), (4, group, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


@needs_root
def test_an_access_list_is_kept_and_none_is_gained(tmp_path, monkeypatch):
    save_alone(tmp_path, MODEL)
    try:
        os.setxattr(tmp_path, "system.posix_acl_default", acl(0))
    except OSError as error:
        pytest.skip(f"this file system has no access lists: {error}")
    save_alone(tmp_path, MODEL)
    assert [(ACL in os.listxattr(x), mode(x)) for x in own_files(tmp_path)] == [(False, 0o644)] * 2
    for path in own_files(tmp_path):
        os.setxattr(path, ACL, acl(4))
        os.chown(path, -1, 54321)
    save_alone(tmp_path, MODEL)
    assert {os.getxattr(path, ACL) for path in own_files(tmp_path)} == {acl(4)}
    monkeypatch.setattr(os, "fchown", refuse)
    save_alone(tmp_path, MODEL)
    assert {os.getxattr(path, ACL) for path in own_files(tmp_path)} == {acl(0)}


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    home, work = tmp_path / "home", tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    save_alone("~/run", MODEL, 1)
    assert_holds(home / "run", MODEL, 1)
    assert_holds("~/run", MODEL, 1)
    assert main(["merge", "~/run", "~/model"]) == 0
    files = {"strategy_ckpt_save_file": "~/strategy", "group_ckpt_save_file": "~/groups"}
    context = ParallelContext(parallel_mode="stand_alone", **files)
    layout = context.build_strategy().layout
    assert context.load_strategy("~/strategy").layout == layout
    assert context.load_groups()
    assert sorted(os.listdir(home)) == ["groups", "model", "run", "strategy"]
    assert os.listdir(work) == []
