"""What the stored formats share: versioned JSON that is replaced in one step.

Readers raise ValueError with a reason, to which the caller adds the file.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from orthostrat._permissions import create, read_permissions, set_permissions

_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    bool: "true or false",
}


@contextlib.contextmanager
def naming_path(path: str, temporary: str = "") -> Iterator[None]:
    """Names the path in an OSError that names no file, or only the path's temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename2 and error.filename in (None, temporary):
            error.filename = path
        raise


def commit_file(file: BinaryIO, temporary: str, path: str) -> None:
    """Gives a temporary file the path's permissions, syncs and closes it, and renames it there."""
    file.flush()
    if permissions := read_permissions([path]):
        set_permissions(file.fileno(), permissions)
    os.fsync(file.fileno())
    file.close()
    os.replace(temporary, path)


@contextlib.contextmanager
def replacing(path: str, *, is_private: bool = False) -> Iterator[BinaryIO]:
    """A new file, which takes the path's place once the block has filled it.

    A symbolic link stays, and its target is replaced. `is_private` applies if the path is new.
    """
    path = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(path), f".orthostrat-{os.urandom(8).hex()}")
    is_private = is_private or os.path.exists(path)
    try:
        with naming_path(path, temporary), create(temporary, is_private=is_private) as file:
            yield file
            commit_file(file, temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def format_document(document: Mapping[str, Any], *tables: str) -> bytes:
    """JSON with a line for each field, and for each entry of the fields `tables`."""

    def table(entries: Mapping[str, Any] | list[Any]) -> str:
        if isinstance(entries, list):
            return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in entries) + "\n ]"
        return f"{{{lines(entries, '  ')}\n }}"

    def lines(fields: Mapping[str, Any], indent: str) -> str:
        return ",".join(
            f"\n{indent}{json.dumps(key)}: "
            + (table(each) if indent == " " and key in tables else json.dumps(each))
            for key, each in fields.items()
        )

    return f"{{{lines(document, ' ')}\n}}\n".encode()


def checked(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{what} must be {_KINDS[kind]}, not {json.dumps(value):.40}")
    return value


def field(fields: dict[str, Any], key: str, kind: type, where: str = "") -> Any:
    if key not in fields:
        raise ValueError(f"{key!r}{where} is missing")
    return checked(fields[key], kind, f"{key!r}{where}")


def numbers(fields: dict[str, Any], key: str, where: str = "") -> tuple[int, ...]:
    found = tuple(field(fields, key, list, where))
    if not all(type(number) is int and number >= 0 for number in found):
        raise ValueError(f"{key!r}{where} must hold whole numbers from 0 up, not {found!r:.80}")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} appears twice")
        fields[key] = value
    return fields


def read_object(file: BinaryIO, max_bytes: int) -> dict[str, Any]:
    size = os.fstat(file.fileno()).st_size or max_bytes  # A pipe has no size.
    content = file.read(min(size, max_bytes) + 1)
    if len(content) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB")
    return parse_object(content)


def parse_object(content: bytes | bytearray) -> dict[str, Any]:
    try:
        parsed = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON, or is cut short: {error}") from None
    document: dict[str, Any] = checked(parsed, dict, "it")
    return document


def read_document(file: BinaryIO, kind: str, version: int, max_bytes: int) -> dict[str, Any]:
    document = read_object(file, max_bytes)
    require_format(document, kind, version)
    return document


def require_format(document: dict[str, Any], kind: str, version: int) -> None:
    if (found := field(document, "format", str)) != f"orthostrat-{kind}":
        raise ValueError(f"its format is {found!r}, not 'orthostrat-{kind}'")
    if (found := field(document, "version", int)) != version:
        advice = "; a newer orthostrat wrote it" if found > version else ""
        raise ValueError(f"it has version {found}, but this release reads {version}{advice}")
