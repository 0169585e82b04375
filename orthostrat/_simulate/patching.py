"""Replaces functions of other packages."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes the function call `around(original, ...)`, if this release has that function."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    setattr(owner, name, wrapper)


def convert_arguments(owner: Any, name: str, **converters: Callable[[Any], Any]) -> None:
    """Passes each of these arguments of a Python function through its converter, if it is given."""
    if not hasattr(owner, name):
        return
    parameters = list(inspect.signature(getattr(owner, name)).parameters)

    def call(original: Any, /, *arguments: Any, **named: Any) -> Any:
        positional = list(arguments)
        for key, convert in converters.items():
            if key in named:
                named[key] = convert(named[key])
            elif key in parameters[: len(positional)]:
                positional[parameters.index(key)] = convert(positional[parameters.index(key)])
        return original(*positional, **named)

    wrap(owner, name, call)


class _ImportHook:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[ModuleType], None], module: ModuleType) -> None:
        original(module)
        self._action(module)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action(module)` now, or when the module is first imported, which may take seconds."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))
