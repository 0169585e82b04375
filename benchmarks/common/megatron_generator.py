"""Loads Megatron's own `RankGenerator` from an installed megatron-core.

Importing that package needs its whole training stack, so only the generator's two definitions are
run. `pip install --no-deps megatron-core` is enough.
"""

import ast
import typing
from importlib.metadata import distribution

DEFINITIONS = ("generate_masked_orthogonal_rank_groups", "RankGenerator")


def load_rank_generator() -> typing.Any:
    """Raises `PackageNotFoundError` if megatron-core is not installed."""
    path = distribution("megatron-core").locate_file("megatron/core/parallel_state.py")
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in DEFINITIONS]
    namespace = dict(vars(typing))
    exec(compile(tree, str(path), "exec"), namespace)
    return namespace["RankGenerator"]
