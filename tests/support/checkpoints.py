"""Helpers for tests of checkpoints."""

import errno
import hashlib
import json
import re
from pathlib import Path

import numpy as np

import orthostrat
from orthostrat import Layout

INDEX = "orthostrat.index.json"
ALONE = Layout({"dp": 1})


def noise(shape, dtype="float32", seed=0):
    """Random bits, so that only a copy of the right bytes is equal."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    array = np.frombuffer(raw, dtype).reshape(shape).copy()
    return np.array(array.view("uint8") % 2, bool) if dtype.kind == "b" else array


def same(found, expected):
    return all(getattr(found, k) == getattr(expected, k) for k in ("dtype", "shape")) and (
        found.tobytes() == expected.tobytes()
    )


def cut(whole, placement, layout, rank):
    """A rank's part, by NumPy alone."""
    coords = dict(zip(layout.names, layout.coord(rank), strict=True))
    degrees = dict(zip(layout.names, layout.degrees, strict=True))
    for dimension, entry in enumerate(placement):
        for axis in entry if isinstance(entry, tuple) else filter(None, [entry]):
            whole = np.array_split(whole, degrees[axis], dimension)[coords[axis]]
    return whole.copy()


def box_of(start, shape):
    return (*(slice(at, at + length) for at, length in zip(start, shape, strict=True)), ...)


def random_boxes(rng, shape, count):
    """Starts and shapes that cover a tensor once, and form no grid. A scalar's are all the same."""
    boxes = [((0,) * len(shape), tuple(shape))]
    while shape and len(boxes) < count:
        start, size = boxes.pop(rng.randrange(len(boxes)))
        k = rng.randrange(len(shape))
        at = rng.randint(0, size[k])
        for skipped, length in ((0, at), (at, size[k] - at)):
            moved = (*start[:k], start[k] + skipped, *start[k + 1 :])
            boxes.append((moved, (*size[:k], length, *size[k + 1 :])))
    return boxes if shape else boxes * count


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def uncut(arrays):
    return {name: (array, (None,) * array.ndim) for name, array in arrays.items()}


def save_alone(folder, arrays, extra=None, **options):
    orthostrat.save_sharded(folder, uncut(arrays), ALONE, extra=extra, **options)


def assert_holds(folder, arrays, extra=None):
    loaded = {name: np.zeros_like(array) for name, array in arrays.items()}
    assert orthostrat.load_sharded(folder, uncut(loaded), ALONE) == extra
    assert [name for name in arrays if not same(loaded[name], arrays[name])] == []


def read_index(folder):
    return json.loads((folder / INDEX).read_bytes())


def write_index(folder, index):
    """With the checksum that the format's description gives it."""
    content = {key: value for key, value in index.items() if key != "sha256"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    signed = content | {"sha256": hashlib.sha256(text.encode()).hexdigest()}
    (folder / INDEX).write_text(json.dumps(signed))


def leftovers(folder):
    used = {INDEX, ".orthostrat.lock", *read_index(folder)["files"]}
    return {path.name for path in folder.iterdir()} - used


def before_first_call(monkeypatch, owner, name, action):
    """Runs the action at that point of a save or load, as another thread or process might."""
    original = getattr(owner, name)

    def interfere(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, interfere)


def remove_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
