"""What the adapters of all frameworks share. Only `require` imports a framework."""

import importlib
import re
from collections.abc import Mapping
from importlib.util import find_spec

from orthostrat._errors import BackendError

TORCH_BACKEND = "orthostrat"
"""The name under which `torch.distributed` knows our backend."""

_FRAMEWORKS = ("torch", "paddle", "cupy", "jax", "jaxlib")


class FrameworkError(BackendError, ImportError):
    """An ImportError too, so that `try: import orthostrat.torch` can be guarded as usual."""


def framework_of(tensor: object) -> str:
    """The package that defines the tensor's class or a base of it, or "" if it is no framework."""
    packages = {base.__module__.partition(".")[0] for base in type(tensor).__mro__}
    return next((name for name in _FRAMEWORKS if name in packages), "")


def alias_methods(cls: type, aliases: Mapping[str, str]) -> None:
    """Gives methods of `cls` the names by which a framework calls them, which are the keys."""
    for alias, name in aliases.items():
        setattr(cls, alias, vars(cls)[name])


def require(module: str, package: str, oldest: tuple[int, int]) -> None:
    """Imports `module`, which pip knows as `package`, and raises if it is missing or too old."""
    version = ".".join(map(str, oldest))
    needed = f"orthostrat.{module} needs {package} {version} or later"
    remedy = f"pip install '{package}>={version}'"
    if find_spec(module) is None:
        raise FrameworkError(f"{needed}, which is not installed: {remedy}")
    found = importlib.import_module(module).__version__
    release = tuple(map(int, re.findall(r"\d+", found)[:2]))
    # Paddle's builds from source call themselves 0.0.0.
    if (0, 0) < release < oldest:
        raise FrameworkError(f"{needed}, but found {found}: {remedy}")
