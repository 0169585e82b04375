"""Whether two source lines were written to stand for each other on different ranks."""

import ast
import functools
import linecache
from collections.abc import Iterator
from itertools import product

from orthostrat._cli.check.stacks import Stack

_JUMPS = (ast.Return, ast.Continue, ast.Break, ast.Raise)


def _span(statements: list[ast.stmt]) -> range:
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)


def _alternatives(node: ast.AST, end: int) -> list[list[range]]:
    """Each choice that a statement makes, as the lines of its branches. `end` is the file's."""
    if isinstance(node, ast.With):
        # Its context may call on one rank what its body calls on another, as DDP's join() does.
        return [[range(node.lineno, node.body[0].lineno), _span(node.body)]]
    if isinstance(node, ast.If):
        blocks = [node.body, node.orelse]
    elif isinstance(node, ast.Try):
        blocks = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
    elif isinstance(node, ast.Match):
        blocks = [case.body for case in node.cases]
    else:
        return []
    spans = [_span(block) for block in blocks if block]
    jumping = [_span(block) for block in blocks if block and isinstance(block[-1], _JUMPS)]
    # What follows a branch that returns or continues is the other branch.
    return [spans, *([span, range((node.end_lineno or 0) + 1, end)] for span in jumping)]


@functools.cache
def _read(path: str) -> tuple[list[range], list[list[range]]]:
    """The lines of a file's functions, the outermost first, and of each choice's branches."""
    lines = linecache.getlines(path)
    try:
        nodes = list(ast.walk(ast.parse("".join(lines))))
    except (SyntaxError, ValueError, RecursionError):
        nodes = []
    functions = [_span(node.body) for node in nodes if isinstance(node, ast.FunctionDef)]
    return functions, [spans for node in nodes for spans in _alternatives(node, len(lines) + 1)]


def _function_of(path: str, line: int) -> range | None:
    return next((span for span in reversed(_read(path)[0]) if line in span), None)


def _texts(path: str, lines: range) -> Iterator[str]:
    return (linecache.getline(path, line).strip() for line in lines)


def _are_alternatives(path: str, one: int, other: int) -> bool:
    text, other_text = (linecache.getline(path, line).strip() for line in (one, other))
    for spans in _read(path)[1]:
        own, others = (next((s for s in spans if line in s), None) for line in (one, other))
        if own and others and own != others:
            # Branches that have the same two calls in opposite orders are no pair.
            is_swapped = text in _texts(path, others) and other_text in _texts(path, own)
            return text == other_text or not is_swapped
    return False


@functools.cache
def are_out_of_step(one: Stack, other: Stack) -> bool:
    """Whether two ranks are at different points of one function, other than in two branches.

    Ranks that run different functions from the same line have different roles.
    """
    apart = [
        (path, line, other_line)
        for (path, line), (other_path, other_line) in product(one, other)
        if path == other_path
        and line != other_line
        and _function_of(path, line) == _function_of(path, other_line)
    ]
    return bool(apart) and not any(_are_alternatives(*each) for each in apart)
