"""The strategy file and the group file, as docs/context.md describes them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from orthostrat._context_files import SavedParameter, SavedStrategy
from orthostrat._core import Layout
from orthostrat._documents import checked, field, format_document, numbers, read_document, replacing
from orthostrat._errors import StrategyError
from orthostrat._paths import user_path
from orthostrat._placement import check_placement

_VERSION = 1
_MAX_BYTES = 64 << 20
_Content = TypeVar("_Content")


def _write(path: str, kind: str, fields: Mapping[str, Any], table: str) -> None:
    path = user_path(path)
    text = format_document({"format": f"orthostrat-{kind}", "version": _VERSION, **fields}, table)
    if len(text) > _MAX_BYTES:
        raise StrategyError(f"the {kind} file {path!r} would pass {_MAX_BYTES >> 20} MiB")
    # The rename would put a file in place of a pipe or a device, such as /dev/null.
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise StrategyError(f"the {kind} file {path!r} is not a regular file")
    try:
        os.makedirs(os.path.dirname(os.path.realpath(path)), exist_ok=True)
        with replacing(path) as file:
            file.write(text)
    except OSError as error:
        raise OSError(
            error.errno, f"cannot write the {kind} file: {error.strerror}", path
        ) from None


def _layout_fields(layout: Layout) -> dict[str, Any]:
    # Each rank of a stand_alone job has a layout of its own, and all are saved as rank 0's.
    in_order = layout.size == 1 or layout == Layout(zip(layout.names, layout.degrees, strict=True))
    return {
        "axes": list(zip(layout.names, layout.degrees, strict=True)),
        "ranks": None if in_order else list(layout.ranks),
    }


def write_strategy(path: str, layout: Layout, parameters: Mapping[str, SavedParameter]) -> None:
    table = {
        name: {"shape": each.shape, "dtype": each.dtype, "placement": each.placement}
        | ({} if each.layout == layout else {"layout": _layout_fields(each.layout)})
        for name, each in parameters.items()
    }
    _write(path, "strategy", {"layout": _layout_fields(layout), "parameters": table}, "parameters")


def write_groups(path: str, world_size: int, groups: Mapping[str, list[list[int]]]) -> None:
    _write(path, "group", {"world_size": world_size, "groups": groups}, "groups")


def _read(path: str, kind: str, parse: Callable[[dict[str, Any]], _Content]) -> _Content:
    path = user_path(path)
    try:
        with open(path, "rb") as file:
            return parse(read_document(file, kind, _VERSION, _MAX_BYTES))
    except OSError as error:
        raise OSError(error.errno, f"cannot read the {kind} file: {error.strerror}", path) from None
    except (TypeError, ValueError) as error:
        raise StrategyError(f"the {kind} file {path!r} cannot be used: {error}") from None


def _parse_layout(owner: dict[str, Any], where: str = "") -> Layout:
    fields = field(owner, "layout", dict, where)
    where = f" of the layout{where}"
    ranks = None if fields.get("ranks") is None else field(fields, "ranks", list, where)
    return Layout(field(fields, "axes", list, where), ranks)


def _parse_parameter(name: str, fields: Any, layout: Layout) -> SavedParameter:
    where = f" of parameter {name!r}"
    checked(fields, dict, f"parameter {name!r}")
    if "layout" in fields:
        layout = _parse_layout(fields, where)
    shape = numbers(fields, "shape", where)
    try:
        placement = check_placement(field(fields, "placement", list, where), len(shape), layout)
    except StrategyError as error:
        raise ValueError(f"'placement'{where} {error}") from None
    return SavedParameter(shape, field(fields, "dtype", str, where), placement, layout)


def _parse_strategy(document: dict[str, Any]) -> SavedStrategy:
    layout = _parse_layout(document)
    table = field(document, "parameters", dict)
    return SavedStrategy(layout, {key: _parse_parameter(key, table[key], layout) for key in table})


def _parse_groups(document: dict[str, Any]) -> tuple[int, dict[str, list[list[int]]]]:
    size, groups = field(document, "world_size", int), field(document, "groups", dict)
    for name, rows in groups.items():
        seen = set()
        for row in checked(rows, list, f"group {name!r}"):
            for rank in checked(row, list, f"each row of group {name!r}"):
                if not 0 <= checked(rank, int, f"each rank of group {name!r}") < size:
                    raise ValueError(f"group {name!r} has rank {rank}, but world_size is {size}")
                if rank in seen:
                    raise ValueError(f"group {name!r} has rank {rank} twice")
                seen.add(rank)
    return size, groups


def read_strategy(path: str) -> SavedStrategy:
    return _read(path, "strategy", _parse_strategy)


def read_groups(path: str) -> tuple[int, dict[str, list[list[int]]]]:
    """The job's size, and the rows of each group."""
    return _read(path, "group", _parse_groups)
