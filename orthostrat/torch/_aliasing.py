"""Detects aliasing among torch tensors of any strides.

A Group checks only the contiguous tensors of a single call.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Region(NamedTuple):
    """The bytes of a tensor: a contiguous run, repeated along some steps."""

    start: int
    end: int
    run: int
    steps: tuple[tuple[int, int], ...]
    """Each is a stride in bytes and a number of repeats, by rising stride."""
    written: bool


def _make_region(start: int, run: int, steps: Sequence[tuple[int, int]], written: bool) -> Region:
    end = start + run + sum(stride * (size - 1) for stride, size in steps)
    return Region(start, end, run, tuple(steps), written)


def region_of(tensor: Tensor, written: bool) -> Region:
    """The region of a dense tensor that is not a wrapper subclass."""
    start = tensor.data_ptr()
    nbytes = tensor.nbytes if start else 0
    if not nbytes or tensor.is_contiguous():
        return Region(start, start + nbytes, nbytes, (), written)
    run = tensor.element_size()
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    steps = sorted((stride * run, size) for stride, size in dimensions if size > 1)
    while steps and steps[0][0] == run:
        run *= steps.pop(0)[1]
    return _make_region(start, run, steps, written)


def clusters(regions: Sequence[Region]) -> Iterator[list[int]]:
    """Groups the indices of regions whose bounds intersect, directly or through other regions.

    It yields only groups of two or more in which at least one region is written.
    """
    chains: list[list[int]] = []
    reach = 0
    for index in sorted(range(len(regions)), key=regions.__getitem__):
        if (region := regions[index]).run:
            if region.start >= reach:
                chains.append([])
            chains[-1].append(index)
            reach = max(reach, region.end)
    return (each for each in chains if len(each) > 1 and any(regions[i].written for i in each))


def _cluster_regions(regions: Sequence[Region]) -> Iterator[list[Region]]:
    return ([regions[index] for index in cluster] for cluster in clusters(regions))


def _steps_nest(region: Region) -> bool:
    """Whether each stride exceeds the span of the smaller ones, as in any slice or transpose."""
    span = region.run
    for stride, size in region.steps:
        if stride < span:
            return False
        span += stride * (size - 1)
    return True


def _interleave(cluster: Sequence[Region]) -> bool:
    """Whether the regions are disjoint modulo their largest stride, like a matrix's columns."""
    period = max((region.steps[-1][0] for region in cluster if region.steps), default=0)
    if not period:
        return False
    origin = cluster[0].start
    folded = [
        _make_region((start - origin) % period, run, [s for s in steps if s[0] % period], written)
        for start, _, run, steps, written in cluster
    ]
    return all(each.end <= period for each in folded) and all(
        map(_interleave, _cluster_regions(folded))
    )


def _marks_collide(cluster: Sequence[Region]) -> bool:
    """Finds a shared byte by marking every element. It is exact for any strides, but slow."""
    origin = cluster[0].start
    unit = math.gcd(
        *(math.gcd(each.start - origin, each.run, *dict(each.steps)) for each in cluster)
    )
    span = max(region.end for region in cluster) - origin
    marks = torch.zeros(span // unit, dtype=torch.bool, device="cpu")

    def marks_of(region: Region) -> Tensor:
        strides, sizes = zip(*reversed(region.steps), (unit, region.run // unit), strict=True)
        offset = (region.start - origin) // unit
        return marks.as_strided(sizes, [stride // unit for stride in strides], offset)

    written = sum(marks_of(each).fill_(True).numel() for each in cluster if each.written)
    return int(marks.count_nonzero()) < written or any(
        marks_of(each).any() for each in cluster if not each.written
    )


def aliases_itself(output: Region) -> bool:
    return not _steps_nest(output) and (output.steps[0][0] == 0 or _marks_collide([output]))


def conflict(regions: Sequence[Region]) -> bool:
    """Whether a written region shares a byte with another region. No output may alias itself."""
    return any(not _interleave(each) and _marks_collide(each) for each in _cluster_regions(regions))
