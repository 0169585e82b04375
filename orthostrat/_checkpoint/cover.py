"""Checks that boxes cover a tensor exactly once, whether or not they form a grid."""

from collections import defaultdict
from collections.abc import Iterable

from orthostrat._placement import Box, Numbers

_Terms = dict[Box, int]
"""A function of a tensor's indices: the sum of the weights of the boxes that contain an index."""


def contains(box: Box, index: Numbers) -> bool:
    return all(start <= at < start + length for start, length, at in zip(*box, index, strict=True))


def _find_nonzero(terms: _Terms) -> Numbers | None:
    """An index at which the function is not 0.

    It is 0 everywhere if it changes nowhere along its first dimension. Each change is a function of
    the other dimensions, and is made of the faces of the boxes that begin or end there.
    """
    terms = {box: weight for box, weight in terms.items() if weight}
    if not terms:
        return None
    if ((), ()) in terms:
        return ()
    changes: dict[int, _Terms] = defaultdict(lambda: defaultdict(int))
    for (start, shape), weight in terms.items():
        face = start[1:], shape[1:]
        changes[start[0]][face] += weight
        changes[start[0] + shape[0]][face] -= weight
    # The changes add up to 0, so one can be skipped. Skipping the largest keeps the time from
    # doubling with each dimension.
    del changes[max(changes, key=lambda at: (len(changes[at]), at))]
    for at in sorted(changes):
        if (rest := _find_nonzero(changes[at])) is not None:
            here = sum(weight for box, weight in terms.items() if contains(box, (at, *rest)))
            return (at if here else at - 1, *rest)
    return None


def find_miscovered(shape: Numbers, boxes: Iterable[Box]) -> Numbers | None:
    """An index that lies in the tensor and in no box or several, or outside it and in some box."""
    terms: _Terms = defaultdict(int, {((0,) * len(shape), shape): -1})
    for box in boxes:
        terms[box] += 1
    return _find_nonzero(terms)
