"""Importing the framework that an adapter needs."""

import importlib
import re
from importlib.util import find_spec

from orthostrat._errors import BackendError


class FrameworkError(BackendError, ImportError):
    """An ImportError too, so that `try: import orthostrat.torch` can be guarded as usual."""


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
