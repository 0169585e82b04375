"""Reads weights as they are published: a safetensors file, or a Hugging Face model folder.

Their headers are put into the form of a checkpoint's index, in which each tensor has one part.
"""

import contextlib
import hashlib
import json
import os
from array import array
from collections.abc import Collection, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from orthostrat._checkpoint import index as index_format
from orthostrat._checkpoint.index import File, Index, Region, SavedPart, Tensor
from orthostrat._checkpoint.reader import (
    Located,
    Reader,
    Selection,
    open_index,
    open_plain_file,
    unusable,
)
from orthostrat._checkpoint.safetensors import Header, read_header
from orthostrat._documents import checked, field, naming_path, read_object
from orthostrat._errors import CheckpointError
from orthostrat._placement import Numbers

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_CONFIG, _HEAD, _EMBEDDING = "config.json", "lm_head.weight", "model.embed_tokens.weight"


def _find_weights(folder: str) -> list[str]:
    """The name of an index, or else of all files of weights. transformers chooses in this order."""
    listed = os.listdir(folder) if os.path.isdir(folder) else []
    names = sorted(n for n in listed if n[0] != "." and not index_format.PART_FILE.fullmatch(n))
    for usual in (f"model{_SUFFIX}", f"model{_INDEX_SUFFIX}"):
        if usual in names:
            return [usual]
    indexes = [name for name in names if name.endswith(_INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise CheckpointError(f"{folder!r} has the indexes {indexes}; pass the path of one")
    found = indexes or [name for name in names if name.endswith(_SUFFIX)]
    if not found and (pickled := [n for n in names if n.startswith("pytorch_model")]):
        raise CheckpointError(
            f"{folder!r} has no safetensors file, and {pickled[0]!r} is not read, as it could run "
            "code; convert it with save_pretrained"
        )
    return found


def _list_homes(folder: str) -> list[Path]:
    """Where a folder's files may lie. In Hugging Face's cache they are links to blobs."""
    real = Path(os.path.realpath(folder))
    repositories = [each.parent for each in real.parents if each.name == "snapshots"]
    # Blobs are kept for each repository, or for the whole cache.
    return [real, *(owner / "blobs" for each in repositories for owner in (each, each.parent))]


def _read_json(file: int) -> dict[str, Any]:
    with open(file, "rb", closefd=False) as stream:
        return read_object(stream, index_format.MAX_BYTES)


def _read_weight_map(file: int) -> dict[str, str]:
    weight_map: dict[str, str] = field(_read_json(file), "weight_map", dict)
    checked_paths = set()
    for name, path in weight_map.items():
        if type(path) is str and path in checked_paths:
            continue
        checked(path, str, what := f"the file of {name!r:.200}")
        if not path or not path.isprintable() or path[0] == "/" or ".." in path.split("/"):
            raise ValueError(f"{what} is {path!r:.200}, which is not a file in its folder")
        checked_paths.add(path)
    return weight_map


def _read_extra(header: Header) -> Any:
    """What `orthostrat merge` has kept. Another program may use the key for any text."""
    try:
        return json.loads(header.metadata["extra"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


def _version_of(status: os.stat_result) -> Numbers:
    return status.st_ino, status.st_size, status.st_mtime_ns


class PretrainedReader(Reader):
    """Reads the files `names`, or those that the one index among them gives for `wanted`.

    `is_named` says that the user gave the file's path, so that it may be a link to anywhere.
    """

    has_checksums = False

    def __init__(
        self, folder: str, names: list[str], wanted: Iterable[str], *, is_named: bool
    ) -> None:
        super().__init__(folder, Index({}, {}, None))
        self._homes, self._named = _list_homes(folder), names if is_named else []
        self._versions: dict[str, Numbers] = {}
        self._offsets: dict[str, int] = {}
        self._weight_map: dict[str, str] = {}
        if names[0].endswith(".json"):
            with self._parsing(names[0]) as file:
                self._weight_map = _read_weight_map(file)
            self._add_indexed(wanted)
            identity = json.dumps(self._weight_map, sort_keys=True)
        else:
            identity = self._add_files(names)
        self.index = self.index._replace(sha256=hashlib.sha256(identity.encode()).hexdigest())

    def hold(self, files: Collection[str]) -> None:
        self.check_files(files)

    def list_names(self) -> Collection[str]:
        return self._weight_map or self.index.tensors

    def add_tied(self, wanted: Container[str]) -> None:
        """A last pipeline stage has the head, and no embedding to which it could be tied."""
        if _HEAD not in wanted or _HEAD in self.index.tensors:
            return
        if _EMBEDDING in self.list_names() and os.path.exists(self._path(_CONFIG)):
            with self._parsing(_CONFIG) as file:
                is_tied = _read_json(file).get("tie_word_embeddings") is True
            if is_tied:
                self._add_indexed([_EMBEDDING])
                self.index.tensors[_HEAD] = self.index.tensors[_EMBEDDING]
                self._offsets[_HEAD] = self._offsets[_EMBEDDING]

    def is_outdated(self) -> bool:
        try:
            self.require_current()
        except (CheckpointError, OSError) as error:
            return isinstance(error, CheckpointError)
        return False

    def require_current(self) -> None:
        """Otherwise ranks could hold different files with equal headers."""
        for name in self._versions:
            self._require_version(name, os.stat(self._path(name)))

    def require_unchanged(self) -> None:
        for name, file in self._open.items():
            self._require_version(name, os.fstat(file))

    def _require_version(self, name: str, status: os.stat_result) -> None:
        if self._versions.setdefault(name, _version_of(status)) != _version_of(status):
            raise unusable(self._path(name), "it changed while it was being read")

    def _open_file(self, name: str) -> int:
        path = self._path(name)
        real = Path(os.path.realpath(path))
        if name not in self._named and not any(map(real.is_relative_to, self._homes)):
            reason = f"it is a link to {str(real)!r}, outside its folder; copy that with cp -rL"
            raise unusable(path, reason)
        try:
            file = open_plain_file(str(real))
        except (FileNotFoundError, NotADirectoryError):
            raise unusable(path, "it is missing") from None
        try:
            self._require_version(name, os.fstat(file))
        except BaseException:
            os.close(file)
            raise
        return file

    @contextlib.contextmanager
    def _parsing(self, name: str) -> Iterator[int]:
        file = self._open_file(name)
        try:
            with naming_path(self._path(name)):
                yield file
        except (ValueError, RecursionError) as error:
            raise unusable(self._path(name), error) from None
        finally:
            os.close(file)

    def _read_file(self, name: str) -> Header:
        with self._parsing(name) as file:
            header = read_header(file)
            self.index.files[name] = File(os.fstat(file).st_size, header.sha256)
        return header

    def _add_tensors(self, file: str, header: Header, names: Iterable[str]) -> None:
        known: dict[tuple[str, Numbers], Tensor] = {}
        for name in names:
            dtype, shape, self._offsets[name], _ = header.tensors[name]
            if (dtype, shape) not in known:
                whole = SavedPart(file, Region.of_box((0,) * len(shape), shape))
                known[dtype, shape] = Tensor(dtype, shape, [whole])
            self.index.tensors[name] = known[dtype, shape]

    def _add_files(self, files: list[str]) -> str:
        for file in files:
            header = self._read_file(file)
            if repeated := header.tensors.keys() & self.index.tensors.keys():
                raise CheckpointError(
                    f"{self._folder!r} has no index, and has {min(repeated)!r:.200} both in "
                    f"{self.index.tensors[min(repeated)].parts[0].file!r} and in {file!r}; pass "
                    "the path of one file"
                )
            self._add_tensors(file, header, header.tensors)
        if len(files) == 1:
            self.index = self.index._replace(extra=_read_extra(header))
        return "".join(each.header_sha256 for each in self.index.files.values())

    def _add_indexed(self, wanted: Iterable[str]) -> None:
        by_file: dict[str, list[str]] = {}
        for name in filter(self._weight_map.__contains__, wanted):
            by_file.setdefault(self._weight_map[name], []).append(name)
        for file, names in by_file.items():
            header = self._read_file(file)
            if lacking := [name for name in names if name not in header.tensors]:
                raise unusable(self._path(file), f"it lacks {lacking[0]!r}, which the index lists")
            self._add_tensors(file, header, names)

    def _locate_in_file(self, file_name: str, wanted: list[tuple[Selection, SavedPart]]) -> None:
        for selection, part in wanted:
            offsets = array("q", map(self._offsets.__getitem__, selection.names))
            selection.located.append(Located(part, offsets.tobytes(), b""))


def open_reader(path: str, wanted: Iterable[str]) -> Reader:
    """A reader for whatever `load_sharded` takes. It holds no file open yet."""
    try:
        return Reader(path, open_index(path))
    except NotADirectoryError:
        folder, name = os.path.split(path)
        if name == index_format.NAME or not os.path.isfile(path):
            raise
        names = [name]
    except FileNotFoundError:
        if not (names := _find_weights(folder := path)):
            raise
    return PretrainedReader(folder, names, wanted, is_named=folder != path)
