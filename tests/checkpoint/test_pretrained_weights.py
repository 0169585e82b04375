"""Loads from safetensors files and Hugging Face folders, whole or damaged."""

import json
import os
import random
import shutil
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import (
    ALONE,
    INDEX,
    assert_holds,
    before_first_call,
    box_of,
    bytes_read,
    cut,
    noise,
    random_boxes,
    same,
    save_alone,
)

import orthostrat
from orthostrat import CheckpointError, Layout, Part, load_sharded
from orthostrat._checkpoint import load, pretrained, reader
from orthostrat._checkpoint.merge import merge

pytestmark = pytest.mark.usefixtures("no_job")

ARRAYS = {
    "embed": noise((5, 7), ml_dtypes.bfloat16),
    "norm": noise(6),
    "steps": np.array(7),
    "empty": np.zeros((0, 2), bool),
}
ONE, LIST = "model.safetensors", "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
WEIGHT_MAP = {"embed": FIRST, "steps": FIRST, "norm": SECOND, "empty": SECOND}


def publish(folder, arrays=ARRAYS):
    folder.mkdir(parents=True)
    for file in (FIRST, SECOND):
        save_file({k: v for k, v in arrays.items() if WEIGHT_MAP[k] == file}, folder / file)
    (folder / LIST).write_text(json.dumps({"metadata": {}, "weight_map": WEIGHT_MAP}, indent=2))
    return folder


@pytest.fixture
def folder(tmp_path):
    return publish(tmp_path / "model")


def assert_refused(path, text, error=CheckpointError):
    targets = {name: np.zeros_like(array) for name, array in ARRAYS.items()}
    with pytest.raises(error, match=text):
        load_sharded(path, targets, ALONE)
    assert not any(array.any() for array in targets.values())


def test_a_folder_loads_with_an_index_of_any_name_or_without(folder, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_OPEN_FILES", 1)
    (folder / f"._{FIRST}").write_text("macOS leaves these")
    save_file({"embed": noise(1)}, folder / "consolidated.safetensors")
    assert_holds(folder, ARRAYS)
    assert_holds(folder / LIST, ARRAYS)
    other = (folder / LIST).rename(folder / f"diffusion_{LIST}")
    assert_holds(folder, ARRAYS)
    shutil.copy(other, folder / f"second_{LIST}")
    assert_refused(folder, "has the indexes .* pass the path of one")
    for path in folder.glob("*.json"):
        path.unlink()
    assert_refused(folder, f"'embed' both in 'consolidated.safetensors' and in '{FIRST}'")
    (folder / "consolidated.safetensors").unlink()
    assert_holds(folder, ARRAYS)


def test_our_checkpoint_goes_before_one_file_and_that_before_an_index(folder):
    save_file(single := {"embed": noise(3)}, folder / ONE, {"extra": "not JSON"})
    assert_holds(folder, single)
    assert_holds(folder / ONE, single)
    save_alone(folder, ours := {"embed": noise(4)}, 1)
    assert_holds(folder, ours, 1)
    (folder / INDEX).unlink()
    assert_refused(folder, "a save or a copy did not finish")


def test_a_merged_file_loads_with_its_extra(tmp_path):
    save_alone(tmp_path / "run", ARRAYS, {"step": 3})
    merge(str(tmp_path / "run"), str(tmp_path / "merged"), [], lambda *_: None)
    assert_holds(tmp_path / "merged", ARRAYS, {"step": 3})


def test_a_folder_without_safetensors_says_what_it_has(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert_refused(tmp_path, "there is no checkpoint", FileNotFoundError)
    assert_refused(tmp_path / ONE, "there is no checkpoint", FileNotFoundError)
    assert_refused(tmp_path / "config.json", "config.json.*'weight_map' is missing")
    (pickled := tmp_path / "pytorch_model.bin").write_bytes(b"PK\3\4" + bytes(99))
    assert_refused(tmp_path, "'pytorch_model.bin' is not read")
    assert_refused(pickled, "as torch.save writes")


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("inner", ["", "unet"])
def test_the_hugging_face_cache_links_to_blobs(is_shared, inner, tmp_path):
    repository = tmp_path / "hub" / "models--a--b"
    snapshot = publish(repository / "snapshots" / "abc" / inner)

    def move(path, target):
        target.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(path.rename(target), path.parent))

    for number, path in enumerate(list(snapshot.iterdir())):
        move(path, blob := repository / "blobs" / str(number))
        if is_shared:
            move(blob, tmp_path / "hub" / "blobs" / "ab" / str(number))
    (tmp_path / "link").symlink_to(snapshot)
    for path in (snapshot, snapshot / LIST, tmp_path / "link"):
        assert_holds(path, ARRAYS)
    move((snapshot / SECOND).resolve(), tmp_path / "private")
    assert_refused(snapshot, f"{SECOND}.* a link to .*private', outside its folder")
    assert_holds(snapshot / SECOND, {"norm": ARRAYS["norm"]})


@pytest.mark.parametrize("has_index", [False, True])
def test_a_head_gets_the_embedding_only_if_the_config_ties_them(has_index, tmp_path):
    name, embedding = "model.embed_tokens.weight", noise((5, 3))
    save_file({name: embedding}, tmp_path / FIRST)
    if has_index:
        (tmp_path / LIST).write_text(json.dumps({"weight_map": {name: FIRST}}))
    for config in (None, {}, {"tie_word_embeddings": False}):
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(CheckpointError, match=r"has no tensor 'lm_head\.weight'"):
            assert_holds(tmp_path, {"lm_head.weight": embedding})
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    assert_holds(tmp_path, {"lm_head.weight": embedding})
    assert_holds(tmp_path, {name: embedding, "lm_head.weight": embedding})
    save_file({"lm_head.weight": (own := noise((5, 3), seed=1)), name: embedding}, tmp_path / ONE)
    assert_holds(tmp_path, {"lm_head.weight": own})


def test_any_box_of_a_file_is_loaded(tmp_path):
    rng, shapes = random.Random(0), [(3, 150_001), (40, 3, 2100), (2000, 70), (7,), ()]
    wholes = {str(n): noise(shape, seed=n) for n, shape in enumerate(shapes)}
    save_file(wholes, tmp_path / ONE)
    for _ in range(40):
        parts = {}
        for name, whole in wholes.items():
            start, size = rng.choice(random_boxes(rng, whole.shape, rng.randint(1, 3)))
            parts[name] = Part(np.zeros(size, "f", order=rng.choice("CCF")), start, whole.shape)
        load_sharded(tmp_path, parts, ALONE)
        for name, part in parts.items():
            assert same(part.tensor, wholes[name][box_of(part.start, part.tensor.shape)])


@pytest.mark.parametrize("placement", [("tp", None), (None, "tp")])
def test_a_rank_reads_only_its_bytes_once_and_only_the_files_that_hold_them(placement, tmp_path):
    whole, layout = noise((16, 70_001)), Layout({"tp": 16})
    folder = publish(tmp_path / "model", {"embed": whole, "steps": whole})
    (folder / SECOND).unlink()
    assert_holds(folder, {"embed": whole})
    orthostrat.init("dry", rank=5, world_size=16)
    found, before = np.zeros_like(due := cut(whole, placement, layout, 5)), bytes_read()
    load_sharded(folder, {"embed": (found, placement), "head": (found, placement)}, layout)
    assert due.nbytes <= bytes_read() - before < due.nbytes + 1000
    assert same(found, due)


def rewrite_header(path, edit):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    edited = edit(fields := json.loads(content[8:end]))
    text = edited if isinstance(edited, bytes) else json.dumps(fields).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + content[end:])


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda h: b"", "not JSON"),
        (lambda h: b'{"\xff":1}', "not JSON"),
        (lambda h: b"[" * 100_000, "not JSON"),
        (lambda h: b"[]", "must be an object"),
        (lambda h: json.dumps(h).replace("empty", "norm").encode(), "'norm' appears twice"),
        (lambda h: h.update(__metadata__=[1]), "'__metadata__' must be an object"),
        (lambda h: h.update(norm=None), "tensor 'norm' must be an object"),
        (lambda h: h.update(other=h.pop("norm")), "lacks 'norm', which the index lists"),
        (lambda h: h.update(twin=h["norm"]), "'norm' and 'twin' overlap"),
        (lambda h: h["norm"].pop("shape"), "'shape' of tensor 'norm' is missing"),
        (lambda h: h["norm"].update(dtype="F31"), "'norm' is the unknown 'F31'"),
        (lambda h: h["norm"].update(dtype=["F32"]), "'norm' must be a string"),
        (lambda h: h["norm"].update(dtype="F64"), "'norm' .* does not fit float64"),
        (lambda h: h["norm"].update(shape=[-2, -3]), "'norm' must hold whole numbers"),
        (lambda h: h["norm"].update(shape=[6.0]), "'norm' must hold whole numbers"),
        (lambda h: h["norm"].update(shape=[2**62 + 6]), "'norm' is the impossible"),
        (lambda h: h["norm"].update(shape=[6] + [1] * 99), "'norm' is the impossible"),
        (lambda h: h["norm"].update(data_offsets=[24, 0]), "'norm' .* does not fit"),
        (lambda h: h["norm"].update(data_offsets=[0]), "'norm' .* does not fit"),
        (lambda h: h["norm"].update(data_offsets=[-24, 0]), "'norm' must hold whole numbers"),
        (lambda h: h["empty"].update(data_offsets=[2**70] * 2), "cut short.* lacks 'empty'"),
        (lambda h: h["norm"].update(shape=[5], data_offsets=[4, 24]), "before 'norm' belong to no"),
    ],
)
def test_a_header_that_makes_no_sense_is_refused(edit, text, folder):
    rewrite_header(folder / SECOND, edit)
    assert_refused(folder, f"{SECOND}.*{text}")


def link_outside(path):
    path.symlink_to(path.rename(path.parent.parent / "moved"))


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (os.unlink, "it is missing"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "it is missing"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (link_outside, "outside its folder"),
        (lambda path: os.truncate(path, 0), "cut short"),
        (lambda path: os.truncate(path, 20), "cut short"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short.* lacks 'norm'"),
        (lambda path: os.truncate(path, 999), "too long"),
        (lambda path: path.write_bytes(b"\xff" * 99), "not a safetensors file"),
        (
            lambda path: (path.write_bytes(struct.pack("<Q", 2**31)), os.truncate(path, 2**32)),
            "most",
        ),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
    ],
)
def test_a_damaged_file_is_refused(damage, text, folder):
    damage(folder / SECOND)
    assert_refused(folder, f"{SECOND}.*{text}")


@pytest.mark.slow
def test_no_changed_byte_of_a_header_gives_a_wrong_tensor(folder):
    content = (path := folder / SECOND).read_bytes()
    refused = 0
    for at in range(len(content) - ARRAYS["norm"].nbytes):
        for bit in (1, 2, 128):
            path.write_bytes(content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :])
            try:
                assert_holds(folder, ARRAYS)
            except CheckpointError:
                refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('{"weight_map": {"norm": "a', "not JSON, or is cut short"),
        ('{"weight_map": []}', "'weight_map' must be an object"),
        ('{"weight_map": {"a": "b", "a": "c"}}', "'a' appears twice"),
        ('{"weight_map": {"a": ["b"]}}', "the file of 'a' must be a string"),
        *[
            (json.dumps({"weight_map": {"a": path}}), "the file of 'a' .* not a file in its folder")
            for path in ("", f"../model/{FIRST}", "x/../../y", f"/{FIRST}", "a\0b", "\ud800")
        ],
    ],
)
def test_an_index_that_makes_no_sense_is_refused(content, text, folder):
    (folder / LIST).write_text(content)
    assert_refused(folder, f"{LIST}.*{text}")


def test_an_index_cannot_leave_its_folder_through_a_link(folder, tmp_path):
    (folder / "inner").symlink_to(publish(tmp_path / "private"))
    (folder / LIST).write_text((folder / LIST).read_text().replace(SECOND, f"inner/{SECOND}"))
    assert_refused(folder, f"inner/{SECOND}.* outside its folder")
    (folder / "inner").unlink()
    (tmp_path / "private").rename(folder / "inner")
    assert_holds(folder, ARRAYS)
    link_outside(folder / LIST)
    assert_refused(folder, f"{LIST}.* outside its folder")


def test_a_packed_type_is_refused_only_if_it_is_wanted(folder):
    rewrite_header(folder / SECOND, lambda h: h["norm"].update(dtype="F4", shape=[48]))
    assert_holds(folder, {"empty": ARRAYS["empty"]})
    assert_refused(folder, "'norm' is float32, but float4_e2m1fn in")


@pytest.mark.parametrize("step", ["hold", "require_current", "require_unchanged"])
def test_a_file_that_is_overwritten_during_a_load_is_read_again(step, tmp_path, monkeypatch):
    def overwrite():
        with open(path, "r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(np.ones(1))
        os.utime(path, (1, 1))

    save_file({"a": np.zeros(1)}, path := tmp_path / ONE)
    before_first_call(monkeypatch, pretrained.PretrainedReader, step, overwrite)
    assert_holds(path, {"a": np.ones(1)})


@pytest.mark.ranks(2)
def test_ranks_load_the_same_weights_or_none(tmp_path, monkeypatch):
    world, layout = orthostrat.get_group(), Layout({"pp": 2})
    name = ["embed", "norm"][world.rank]
    own, folder = {name: np.zeros_like(ARRAYS[name])}, publish(tmp_path / f"copy{world.rank}")
    content = (folder / SECOND).read_bytes()
    os.truncate(folder / SECOND, 9)
    with pytest.raises(CheckpointError, match=f"copy1/{SECOND}.* cut short"):
        load_sharded(folder, own, layout)
    (folder / SECOND).write_bytes(content)
    with pytest.raises(CheckpointError, match="no tensor 'norms'; the nearest name is 'norm'"):
        load_sharded(folder, own | ({} if world.rank else {"norms": np.zeros(1)}), layout)
    with pytest.raises(CheckpointError, match="found different checkpoints"):
        load_sharded(folder / [FIRST, SECOND][world.rank], own, layout)
    assert not own[name].any()
    load_sharded(folder, own, layout)
    assert same(own[name], ARRAYS[name])

    # Rank 0 has opened the file when it is replaced, and rank 1 has not.
    def export(value):
        if world.rank == 0:
            save_file({"w": np.full(2, value)}, tmp_path / "new")
            os.replace(tmp_path / "new", tmp_path / ONE)
        world.barrier()

    export(1)
    step = (load._Load, "_open") if world.rank else (pretrained.PretrainedReader, "hold")
    original = getattr(*step)

    def interfere(*arguments):
        monkeypatch.undo()
        result = None if world.rank else original(*arguments)
        export(2)
        return original(*arguments) if world.rank else result

    monkeypatch.setattr(*step, interfere)
    load_sharded(tmp_path / ONE, {"w": (found := np.zeros(2, int))}, layout)
    assert found.tolist() == [2, 2]
