"""Imports a script's frameworks once for all ranks, and has torch use our backend and the CPU."""

import ast
import importlib
import importlib.util
import math
import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orthostrat import Group, _core, _simulate, _torch_plugin
from orthostrat._cli.check import stacks
from orthostrat._cli.check.trace import Origin
from orthostrat._interop import torch_private
from orthostrat._interop.frameworks import TORCH_BACKEND
from orthostrat._simulate.patching import when_imported

# Importing these reads no rank's variables, as the user's own modules might.
_PRELOADED = {"numpy", "orthostrat", "paddle", "torch", "transformers"}
_USED_BY_EVERY_RANK = (
    "orthostrat._job.resolve",
    "orthostrat._job.rendezvous",
    "orthostrat._interop.tensors",
)
_WITHOUT_TORCH = {"numpy", "orthostrat", "ml_dtypes", "mpi4py", *sys.stdlib_module_names}
# These make torch import its compiler, which takes longer than torch itself.
_NEEDS_COMPILER = re.compile(rb"\b(nn|optim|fsdp|pipelining|DTensor|transformers)\b")
_MESH_AXIS = "mesh_"

_origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
_notes: list[Callable[[str], None]] = []
"""Where this rank's notes go. The parent of the ranks has none."""


def _imported_names(source: bytes, package: list[str]) -> Iterator[str]:
    """`from a import b` gives both `a` and `a.b`."""
    with suppress(SyntaxError, ValueError, RecursionError):  # The ranks will report it.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parents = package[: len(package) + 1 - node.level] if node.level else []
                module = ".".join(filter(None, [*parents, node.module]))
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def find_imports(script: list[str], folder: str) -> tuple[list[str], bytes]:
    """What the script and the modules in its folder import from elsewhere, and all their source."""
    foreign: dict[str, None] = {}
    sources: dict[Path, bytes] = {}
    names = [script[1], f"{script[1]}.__main__"] if script[0] == "-m" else []

    def read(path: Path, package: list[str]) -> None:
        if path not in sources and os.path.isfile(path) and os.access(path, os.R_OK):
            sources[path] = path.read_bytes()
            names.extend(_imported_names(sources[path], package))

    if not names:
        read(Path(script[1]), [])
    for name in names:
        parts = [part for part in name.split(".") if part]
        top = os.path.join(folder, *parts[:1])
        if not (os.path.exists(f"{top}.py") or os.path.isdir(top)) or parts[:1] == ["orthostrat"]:
            foreign[name] = None
            continue
        for depth in range(1, len(parts) + 1):
            read(Path(folder, *parts[:depth], "__init__.py"), parts[:depth])
            read(Path(folder, *parts[: depth - 1], f"{parts[depth - 1]}.py"), parts[: depth - 1])
    return list(foreign), b"\n".join(sources.values())


def may_use_torch(names: list[str]) -> bool:
    """An installed package may import torch, which would then cost every rank seconds."""
    packages = {name.partition(".")[0] for name in names}
    is_named = "torch" in packages or "orthostrat.torch" in names
    unknown = packages - _WITHOUT_TORCH - {"", *sys.modules}
    is_likely = "paddle" not in packages and any(map(importlib.util.find_spec, unknown))
    return (is_named or is_likely) and importlib.util.find_spec("torch") is not None


def paddle_variables(environ: dict[str, str]) -> dict[str, str]:
    """What Paddle's launcher would add to a rank's environment on CPUs."""
    master = f"{environ['MASTER_ADDR']}:{environ['MASTER_PORT']}"
    return {
        "PADDLE_TRAINER_ID": environ["RANK"],
        "PADDLE_TRAINERS_NUM": environ["WORLD_SIZE"],
        "PADDLE_MASTER": master,
        "PADDLE_CURRENT_ENDPOINT": master,
        "PADDLE_DISTRI_BACKEND": "gloo",
    }


def preload(names: list[str], source: bytes) -> None:
    """What cannot be imported is left for the ranks, whose traceback then names the line."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if may_use_torch(names):
            with suppress(Exception):
                torch = importlib.import_module("torch")
                if _NEEDS_COMPILER.search(source):
                    torch.compiler.disable(print)
        for name in (*names, *_USED_BY_EVERY_RANK):
            if name.partition(".")[0] in _PRELOADED:
                module, _, attribute = name.rpartition(".")
                with suppress(Exception):
                    if not (module and hasattr(importlib.import_module(module), attribute)):
                        importlib.import_module(name)


def _record_origin(group: Any, backends: set[str]) -> None:
    name = "" if backends == {TORCH_BACKEND} else group.group_name
    _origins[group] = Origin(name, backends == {"gloo"}, stacks.current())


def _note(kind: str) -> None:
    for note in _notes:
        note(_simulate.NOTES[kind])


def _prepare_torch(size: int, fake_tensors: bool) -> None:
    distributed = importlib.import_module("torch.distributed")
    if distributed.is_available():
        from orthostrat._interop.torch_redirect_private import redirect_all

        if TORCH_BACKEND not in distributed.Backend.backend_list:
            _torch_plugin.register()
        redirect_all(_record_origin)
        importlib.import_module("orthostrat.torch._backend")
        _simulate.install(size, fake_tensors=fake_tensors, note=_note)


def prepare_torch_at_import(size: int, fake_tensors: bool) -> None:
    """Once in each new Python. The processes that it forks inherit the effect."""
    when_imported("torch", lambda _: _prepare_torch(size, fake_tensors))


def enter_rank(note: Callable[[str], None]) -> None:
    """A forked rank would draw the same numbers as all others, which a real one does not."""
    _notes.append(note)
    # The script's GPUs would not cause it. `preload` drops filters that are set at import.
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")
    seed = int.from_bytes(os.urandom(4), "little")
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)
    if "paddle" in sys.modules:
        sys.modules["paddle"].seed(seed)


def is_called_directly() -> bool:
    return "torch" not in sys.modules or not torch_private.is_called_by_torch()


def find_origin(group: Group) -> Origin | None:
    for process_group, origin in list(_origins.items()):
        if any(each.id == group.id for each in process_group._tags.groups()):
            return origin
    return None


def mesh_coordinates() -> str:
    """Such as "dp=1, tp=0", from the groups of torch's meshes. Flattened axes come last."""
    axes: dict[str, Any] = {}
    for group in list(_origins):
        is_new_axis = group.group_desc.startswith(_MESH_AXIS) and group.size() > 1
        cells = math.prod(each.size() for each in (*axes.values(), group))
        if is_new_axis and cells <= _core.get_world_size():
            axes.setdefault(group.group_desc.removeprefix(_MESH_AXIS), group)
    return ", ".join(f"{name}={group.rank()}" for name, group in axes.items())
