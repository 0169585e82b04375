"""Reads each setting of a job from an argument, or else from an ORTHOSTRAT_* variable."""

from __future__ import annotations

import operator
import os

from orthostrat._errors import BackendError
from orthostrat._paths import user_path
from orthostrat._typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

_BACKENDS = ("shm", "nccl", "mpi", "dry")
_FLAGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class _Default(float):
    """Marks a timeout that the caller did not give, so that ORTHOSTRAT_TIMEOUT applies."""


DEFAULT_TIMEOUT = _Default(1800.0)
ignores_backend = False
"""Set in a rank of `orthostrat check`, which uses shared memory whatever the script asks for."""


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def flag(name: str) -> bool | None:
    """The value of a variable that turns something on or off, or None if it is not set."""
    text = variable(name)
    if text is None:
        return None
    if text.lower() not in _FLAGS:
        raise ValueError(f"{name} must be one of {', '.join(_FLAGS)}, not {text!r}")
    return _FLAGS[text.lower()]


def choose_backend(given: str | None) -> str | None:
    source = "backend" if given is not None else "ORTHOSTRAT_BACKEND"
    backend = given if given is not None else variable(source)
    if backend is not None and backend not in _BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    return None if ignores_backend else backend


def choose_timeout(given: float | None) -> float:
    if given is not None and given is not DEFAULT_TIMEOUT:
        return given
    text = variable("ORTHOSTRAT_TIMEOUT") or str(DEFAULT_TIMEOUT)
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"ORTHOSTRAT_TIMEOUT must be a positive number of seconds, not {text!r}")


def choose_check(given: bool | None) -> bool | None:
    return flag("ORTHOSTRAT_CHECK") if given is None else bool(given)


def choose_log() -> Callable[[str], object] | None:
    level = variable("ORTHOSTRAT_LOG")
    if level is None:
        return None
    if level.lower() != "debug":
        raise ValueError(f"ORTHOSTRAT_LOG must be 'debug' or empty, not {level!r}")
    import logging

    logger = logging.getLogger("orthostrat")
    logger.setLevel(logging.DEBUG)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    return logger.debug


def make_record_folder(given: str | os.PathLike[str] | None) -> bytes | None:
    source = "ORTHOSTRAT_RECORD_DIR" if given is None else "folder"
    folder = variable(source) if given is None else os.fspath(given)
    if folder is None:
        return None
    folder = user_path(folder)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"{source} cannot be made: {error.strerror}", folder) from None
    return os.fsencode(os.path.abspath(folder))


def check_place(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("give both rank and world_size, or neither")
    rank, world_size = operator.index(rank), operator.index(world_size)
    if not 0 <= rank < world_size < 2**31:
        raise ValueError(
            f"rank is {rank} and world_size is {world_size}, "
            "but 0 <= rank < world_size < 2**31 must hold"
        )
    return rank, world_size


def choose_store(given: Any) -> Any:
    store = variable("ORTHOSTRAT_STORE") if given is None else given
    if isinstance(store, str | os.PathLike):
        return os.path.abspath(user_path(store)) if os.fspath(store) else None
    if store is None or all(hasattr(store, name) for name in ("add", "get", "set")):
        return store
    raise BackendError(
        f"store must be a directory's path, or a torch or Paddle store, not {store!r}"
    )
