"""Finds the random operations that torch's tracers record. It never imports torch."""

from __future__ import annotations

import sys
from collections.abc import Callable

from orthostrat._interop import torch_private
from orthostrat._rng.generators import find_generators, same
from orthostrat._typing import Any

# An operation that is marked as random draws nothing if one of these is zero or false.
_SWITCHES = ("train", "training", "p", "dropout", "dropout_p")


def _draws(node: Any) -> bool:
    if sys.modules["torch"].Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = torch_private.operator_defaults(node.target)
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    return all(given.get(name) != 0 for name in _SWITCHES)


def watch_tracer() -> Callable[[], bool] | None:
    """Under a tracer, returns a function that tells whether a draw has been traced since."""
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_dynamo_compiling():
        return None
    if (graph := torch_private.graph_being_traced()) is not None:
        nodes = graph.nodes
        count = len(nodes)
        return lambda: any(map(_draws, list(nodes)[count:]))
    if torch.jit.is_tracing():
        start = [(each, each.get()) for key, each in find_generators() if key.startswith("torch.")]
        return lambda: not all(same(each.get(), state) for each, state in start)
    return None
