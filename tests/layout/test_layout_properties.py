"""Layouts against a NumPy array that holds every rank."""

import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orthostrat import Layout, StrategyError

quick = settings(max_examples=120, derandomize=True, deadline=None, database=None)


class Naive:
    def __init__(self, names, grid):
        self.names, self.grid = list(names), np.asarray(grid)

    def layout(self):
        return Layout(zip(self.names, self.grid.shape, strict=True), self.grid.ravel().tolist())

    def arranged(self, names):
        return self.grid.transpose([self.names.index(name) for name in names])

    def rows(self, axes):
        others = [name for name in self.names if name not in axes]
        width = math.prod(self.grid.shape[self.names.index(name)] for name in axes)
        return self.arranged(others + axes).reshape(-1, width).tolist()

    def fuse(self, name, axes):
        names = [name if n == axes[0] else n for n in self.names if n not in axes[1:]]
        order = [part for n in names for part in (axes if n == name else [n])]
        shape = [-1 if n == name else self.grid.shape[self.names.index(n)] for n in names]
        return Naive(names, self.arranged(order).reshape(shape))

    def split(self, axis, parts):
        k, shape = self.names.index(axis), self.grid.shape
        grid = self.grid.reshape(*shape[:k], *parts.values(), *shape[k + 1 :])
        return Naive([*self.names[:k], *parts, *self.names[k + 1 :]], grid)

    def select(self, axis, pick):
        k = self.names.index(axis)
        if isinstance(pick, int):
            return Naive(self.names[:k] + self.names[k + 1 :], self.grid.take(pick, k))
        distinct = dict.fromkeys(index % self.grid.shape[k] for index in pick)
        return Naive(self.names, self.grid.take(list(distinct), k))


def some_axes(names, min_size=0):
    if not names:
        return st.just([])
    return st.lists(st.sampled_from(names), unique=True, min_size=min_size)


def derive(draw, layout, naive, new_name):
    axis = draw(st.sampled_from(layout.names))
    degree = layout.degrees[layout.names.index(axis)]
    step = draw(st.sampled_from(["fuse", "split", "select"]))
    if step == "fuse":
        axes = draw(some_axes(layout.names, 1))
        return layout.fuse(new_name, *axes), naive.fuse(new_name, axes)
    if step == "split":
        inner = draw(st.sampled_from([n for n in range(1, degree + 1) if degree % n == 0]))
        parts = {axis: -1, new_name: inner}
        return layout.split(axis, parts), naive.split(axis, parts)
    index = st.integers(-degree, degree - 1)
    pick = draw(index | st.lists(index, min_size=1, max_size=5))
    return layout.select(**{axis: pick}), naive.select(axis, pick)


@st.composite
def layouts(draw):
    degrees = draw(st.lists(st.sampled_from([2, 3, 1, 4, 6]), min_size=1, max_size=4))
    names, size = "abcd"[: len(degrees)], math.prod(degrees)
    start, step = draw(st.integers(0, 9)), draw(st.integers(1, 3))
    ranks = range(start, start + size * step, step)[:: draw(st.sampled_from([1, -1]))]
    if draw(st.integers(0, 3)) == 0:
        ranks = np.random.default_rng(draw(st.integers(0, 99))).permutation(ranks)
    pair = Layout(zip(names, degrees, strict=True), ranks), Naive(names, np.reshape(ranks, degrees))
    for number in range(draw(st.integers(0, 4))):
        if pair[0].names:
            pair = derive(draw, *pair, f"x{number}")
    return pair


@quick
@given(layouts())
def test_every_rank_has_its_coordinates(pair):
    layout, naive = pair
    assert (layout.names, layout.degrees) == (tuple(naive.names), naive.grid.shape)
    assert layout.size == naive.grid.size
    assert list(layout.ranks) == np.asarray(layout.ranks).tolist() == naive.grid.ravel().tolist()
    for coord, rank in np.ndenumerate(naive.grid):
        assert layout.coord(rank) == coord
        assert layout.rank(**layout.coord(rank)._asdict()) == rank
    members = [rank for rank in range(-2, naive.grid.max() + 9) if rank in layout]
    assert members == sorted(naive.grid.ravel())


@quick
@given(layouts(), st.data())
def test_groups(pair, data):
    layout, naive = pair
    axes = data.draw(some_axes(layout.names))
    table, rows = layout.groups(*axes), naive.rows(axes)
    assert table.tolist() == list(table) == np.asarray(table).tolist() == rows
    assert table == rows
    assert table == naive.layout().groups(*axes) == pickle.loads(pickle.dumps(table))
    for number, row in enumerate(rows):
        assert layout.group_of(row[0], *axes) == layout.group_of(row[-1], *axes) == row
        assert table.index(row) == number


@quick
@given(layouts())
def test_a_layout_is_its_value_however_it_was_made(pair):
    layout, naive = pair
    rebuilt = Layout(zip(layout.names, layout.degrees, strict=True), layout.ranks)
    for twin in naive.layout(), rebuilt, pickle.loads(pickle.dumps(layout)):
        assert twin == layout
        assert hash(twin) == hash(layout)
    if layout.size > 1:
        axis = max(naive.names, key=lambda name: layout.degrees[layout.names.index(name)])
        mirrored = layout.select(**{axis: range(max(layout.degrees))[::-1]})
        assert mirrored != layout
        assert mirrored != naive.layout()


@quick
@given(layouts(), st.data())
def test_seeds_differ_along_the_axes_and_nowhere_else(pair, data):
    layout, naive = pair
    axes = data.draw(some_axes(layout.names))
    seeds = [[layout.seed(7, rank, *axes) for rank in row] for row in naive.rows(axes)]
    assert all(row == seeds[0] for row in seeds)
    assert len(set(seeds[0])) == len(seeds[0])
    turned = Naive(naive.names[::-1], naive.grid.T).layout()
    coords = [layout.coord(rank)._asdict() for rank in naive.rows(axes)[0]]
    assert [turned.seed(7, turned.rank(**coord), *axes[::-1]) for coord in coords] == seeds[0]


@quick
@given(st.data())
def test_require_same_groups(data):
    def draw_grid():
        degrees = data.draw(st.permutations([2, 2, 3]))
        ranks = data.draw(st.sampled_from([range(12), range(11, -1, -1), range(0, 24, 2)]))
        names = data.draw(st.permutations("abc"))
        layout = Layout(
            zip(names, degrees, strict=True), data.draw(st.sampled_from([ranks, [*ranks]]))
        )
        return layout, Naive(names, np.reshape(ranks, degrees))

    (one, naive_one), (two, naive_two) = draw_grid(), draw_grid()
    for axes in [], ["a"], ["b"], ["c"], ["a", "b"], ["c", "a"], ["a", "b", "c"]:
        if sorted(naive_one.rows(axes)) == sorted(naive_two.rows(axes)):
            assert one.require_same_groups(two, *axes) is None
        else:
            with pytest.raises(StrategyError, match="different groups"):
                one.require_same_groups(two, *axes)


@quick
@given(layouts(), st.integers(1, 9), st.integers(0, 99))
def test_place_keeps_as_many_groups_on_one_host_as_can_be(pair, host_count, seed):
    layout, _ = pair
    hosts = np.random.default_rng(seed).integers(host_count, size=layout.size).tolist()
    host_of = dict(zip(layout.ranks, hosts, strict=True))
    placed = layout.place(hosts)
    assert (placed.names, placed.degrees) == (layout.names, layout.degrees)
    assert sorted(placed.ranks) == sorted(layout.ranks)
    for k in range(len(layout.names)):
        rows = placed.groups(*layout.names[k:])
        whole = sum(len({host_of[rank] for rank in row}) == 1 for row in rows)
        assert whole == sum(count // len(rows[0]) for count in Counter(hosts).values())


def test_arrays_of_long_and_odd_rows():
    shape = {"a": 7, "b": 1031, "c": 3}
    layout, naive = Layout(shape), Naive(shape, np.arange(7 * 1031 * 3).reshape(7, 1031, 3))
    for count in range(4):
        for axes in itertools.permutations(shape, count):
            assert np.asarray(layout.groups(*axes)).tolist() == naive.rows(list(axes))


def test_more_strides_than_a_rank_set_holds():
    """Each round interleaves the bits of the rank further, until 17 strides are needed."""
    shape = {f"a{k}": 2 for k in range(15)} | {"b": 4}
    layout, naive = Layout(shape), Naive(shape, np.arange(2**17).reshape(*shape.values()))
    for step, *args in [
        ("fuse", "c", list(shape)[14::-1]),
        ("split", "b", {"d": 2, "e": 2}),
        ("fuse", "f", ["e", "c", "d"]),
    ]:
        naive = getattr(naive, step)(*args)
        layout = layout.fuse(args[0], *args[1]) if step == "fuse" else layout.split(*args)
    assert np.array_equal(layout.ranks, naive.grid)
    assert layout.coord(naive.grid[12345]) == (12345,)
