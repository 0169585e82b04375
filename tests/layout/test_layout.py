"""Layouts by example: values that must not change, the limits, and bad input."""

import copy
import enum
import itertools
import pickle
from collections.abc import Sequence

import numpy as np
import pytest

from orthostrat import Layout, RankTable, StrategyError

CUBE = Layout({"dp": 2, "mp": 2, "pp": 2})


def test_the_last_axis_varies_fastest():
    assert CUBE.groups("dp") == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert CUBE.groups("mp") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert CUBE.groups("pp") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert CUBE.groups("mp", "pp") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert CUBE.groups("pp", "mp") == [[0, 2, 1, 3], [4, 6, 5, 7]]


def test_one_rank_of_a_large_job():
    layout = Layout({"pp": 16, "dp": 128, "tp": 8})
    assert layout.coord(5000) == (4, 113, 0)
    assert layout.group_of(5000, "tp") == list(range(5000, 5008))
    assert layout.group_of(5000, "dp") == list(range(4096, 5120, 8))
    assert layout.group_of(5000, "pp") == list(range(904, 16384, 1024))


def test_a_custom_order_is_kept():
    layout = Layout({"dp": 2, "tp": 2}, [3, 1, 0, 2])
    assert layout.groups("tp") == [[3, 1], [0, 2]]
    assert layout.groups("dp") == [[3, 0], [1, 2]]


def test_slices_that_look_alike_hold_their_own_ranks():
    plain, swapped = (Layout({"cp": 2, "tp": 2}, ranks) for ranks in ([0, 1, 2, 3], [0, 1, 3, 2]))
    assert plain.select(cp=0) == swapped.select(cp=0)
    assert (plain.select(cp=1).ranks, swapped.select(cp=1).ranks) == ([2, 3], [3, 2])


def test_a_rank_outside_the_layout():
    layout = Layout({"dp": 2}, [0, 2])
    assert not any(value in layout for value in (1, -1, 2**32, 2**70, "0", None))
    for ask in layout.coord, lambda r: layout.group_of(r, "dp"), lambda r: layout.seed(0, r):
        with pytest.raises(StrategyError, match=r"rank 1 is not in .*dp=2.*\[0, 2\]"):
            ask(1)


def test_the_largest_layouts_are_never_listed():
    """Listing any of these would take gigabytes."""
    last = 2**31 - 2
    backwards = Layout({"dp": -1}, range(last, -1, -1))
    assert (backwards.size, backwards.coord(0), backwards.ranks[-1]) == (last + 1, (last,), 0)
    assert Layout({"dp": 2}, range(0, last + 1, last)).groups("dp") == [[0, last]]

    base = Layout({"dp": -1, "pp": 16, "mp": 8}, range(1, 2**31 - 256, 2))
    layout = base.fuse("x", "mp", "dp").split("x", {"a": 2, "b": -1}).select(pp=[0, -1], a=1)
    rank = base.rank(dp=5, pp=15, mp=4)
    assert layout.coord(rank) == (1, 5)
    assert layout.ranks[layout.size // 2 + 5] == rank
    assert layout.groups("pp")[5] == layout.group_of(rank, "pp") == [rank - 240, rank]
    assert [rank - 240, rank] in layout.groups("pp")
    saved = pickle.dumps(layout)
    assert len(saved) < 300
    twin = pickle.loads(saved)
    assert {layout: 1}[twin] == 1
    assert twin.groups("b") == layout.groups("b")
    assert Layout({"all": -1}, layout.ranks) == layout.fuse("all", "pp", "b")
    layout.require_same_groups(twin, "pp")
    assert len(repr(layout) + repr(layout.groups("b"))) < 300


def test_seeds_never_change():
    layout = Layout({"dp": 4, "mp": 8})
    seeds = [layout.seed(1234, 13, *axes) for axes in [(), ("dp",), ("mp",), ("mp", "dp")]]
    assert seeds == [301407680, 2946676073, 2875967266, 195721387]
    assert layout.seed(-1, 0) == layout.seed(2**64 - 1, 0) != layout.seed(2**32 - 1, 0)


def test_seeds_do_not_collide_where_a_hash_would():
    """Among this many random 32-bit numbers, ten pairs would be equal."""
    layout = Layout({"dp": 600, "mp": 500})
    seeds = {layout.seed(0, rank, "dp", "mp") for rank in layout.ranks}
    assert len(seeds) == layout.size
    assert 2**31 < max(seeds) < 2**32


def test_each_base_and_set_of_axes_has_its_own_seeds():
    layout = Layout({"dp": 1, "mp": 1, "pp": 1})
    sets = [axes for n in range(4) for axes in itertools.combinations(layout.names, n)]
    assert len({layout.seed(base, 0, *axes) for base in range(8) for axes in sets}) == 64


def test_seeds_ignore_the_other_axes():
    assert Layout({"mp": 2}).seed(5, 1, "mp") == Layout({"mp": 2, "dp": 9}).seed(5, 11, "mp")


def test_place():
    layout = Layout({"dp": 4, "mp": 2})
    assert layout.place("aaaabbbb") == layout
    assert layout.place(["x", "y"] * 4).ranks == [0, 2, 4, 6, 1, 3, 5, 7]
    assert layout.place(np.array([0, 0, 0, 1, 1, 1, 1, 1])).ranks == [0, 1, 3, 4, 5, 6, 2, 7]


def test_a_coordinate_is_a_named_tuple_that_pickles():
    coord = pickle.loads(pickle.dumps(CUBE.coord(6)))
    assert (coord.dp, coord.mp, coord.pp) == (1, 1, 0)
    assert repr(coord) == "Coordinate(dp=1, mp=1, pp=0)"


def test_names_and_numbers_of_other_types():
    axis = enum.Enum("Axis", {"DP": "dp"}, type=str).DP
    layout = Layout([[axis, np.int32(2)], ("données", 2)], np.arange(4, dtype="uint8"))
    assert layout == Layout({"dp": 2, "données": 2})
    assert layout.group_of(np.int64(1), axis) == [1, 3]
    assert layout.select(dp=np.array(1)) == layout.select(dp=1)
    assert layout.select(dp=np.array([1])) == layout.select(dp=[1])


def test_repr():
    assert repr(CUBE) == "Layout({'dp': 2, 'mp': 2, 'pp': 2})"
    assert repr(CUBE.select(dp=1, pp=0)) == "Layout({'mp': 2}, ranks=range(4, 8, 2))"
    assert repr(CUBE.select(mp=1)) == "Layout({'dp': 2, 'pp': 2}, ranks=[2, 3, 6, 7])"
    assert repr(Layout({"a": 20}).groups()) == "RankTable([[0], [1], [2], [3], ..., [19]])"


def test_layouts_are_immutable_values():
    with pytest.raises(AttributeError):
        CUBE.size = 3
    CUBE.__init__({"dp": 5})
    assert copy.deepcopy(CUBE) == CUBE == Layout({"dp": 2, "mp": 2, "pp": 2})
    others = [{"mp": 2, "dp": 2, "pp": 2}, {"dp": 4, "mp": 1, "pp": 2}, {"dp": 8}]
    assert all(Layout(axes) != CUBE for axes in others)


def test_a_table_is_a_read_only_sequence():
    table, rows = CUBE.groups("dp"), [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert isinstance(table, RankTable)
    assert isinstance(table, Sequence)
    assert (len(table), table[-1], table[3:0:-2]) == (4, rows[-1], rows[3:0:-2])
    assert list(reversed(table)) == rows[::-1]
    assert rows == table
    for other in rows[:3], rows[::-1], CUBE.groups("mp"), CUBE.groups(), "dp":
        assert table != other
    assert [table.count(row) for row in ([1, 5], [5, 1], [1, 6], [9, 9], [], 1)] == [1] + [0] * 5
    with pytest.raises(ValueError, match="not in the sequence"):
        table.index([1, 5], 2)
    for index in 4, -5, 2**70:
        with pytest.raises(IndexError):
            table[index]
    for misuse in RankTable, lambda: hash(table), lambda: table["dp"]:
        with pytest.raises(TypeError):
            misuse()


def test_a_table_as_an_array():
    table = CUBE.groups("dp")
    array = np.asarray(table)
    assert (array.shape, array.dtype) == ((4, 2), np.int64)
    array[:] = 0
    assert np.asarray(table, "int32").tolist() == table
    assert table.__array__("int32").dtype == np.int32
    with pytest.raises(ValueError, match="copy"):
        table.__array__(copy=False)


REFUSED = {
    r"\(dp=2, mp=3\) multiply to 6, but the number of ranks is 4": lambda: Layout(
        {"dp": 2, "mp": 3}, range(4)
    ),
    "multiple of 3, but the number of ranks is 4": lambda: Layout({"a": -1, "b": 3}, range(4)),
    "number of ranks is 0": lambda: Layout({"a": -1}, []),
    "only one -1": lambda: Layout({"a": -1, "b": -1}, range(4)),
    "no ranks to infer": lambda: Layout({"a": -1}),
    "'a' has degree 0": lambda: Layout({"a": 0}),
    "'a' has degree -2": lambda: Layout({"a": -2}, range(4)),
    f"'a' has degree {2**70}": lambda: Layout({"a": 2**70}),
    r"limit of 2\*\*31 - 1 ranks": lambda: Layout({"a": 2**16, "b": 2**15}),
    "at most 16 axes; 'a16'": lambda: Layout((f"a{k}", 1) for k in itertools.count()),
    "axis 'a' is repeated": lambda: Layout([("a", 1), ("a", 1)]),
    "'a-b' cannot name": lambda: Layout({"a-b": 1}),
    "'_a' cannot name": lambda: Layout({"_a": 1}),
    "'class' cannot name": lambda: Layout({"class": 1}),
    "'' cannot name": lambda: Layout({"": 1}),
    "rank 3 is repeated": lambda: Layout({"a": 3}, [3, 1, 3]),
    "rank -1 is outside": lambda: Layout({"a": 2}, [0, -1]),
    f"rank {10**30 - 1} is outside": lambda: Layout({"a": -1}, range(10**30)),
    r"no axis 'tp'; the axes are \('dp', 'mp', 'pp'\)": lambda: CUBE.groups("tp"),
    "axis 'dp' is repeated": lambda: CUBE.group_of(0, "dp", "dp"),
    "no coordinate on axis 'mp'": lambda: CUBE.rank(dp=0, pp=0),
    "coordinate -1 is outside axis 'pp'": lambda: CUBE.rank(dp=0, mp=0, pp=-1),
    "coordinate 2 is outside axis 'pp'": lambda: CUBE.rank(dp=0, mp=0, pp=2),
    "index -3 is outside axis 'pp', whose degree is 2": lambda: CUBE.select(pp=-3),
    "index 2 is outside": lambda: CUBE.select(dp=[0], pp=range(10**18)),
    "no index is selected": lambda: CUBE.select(pp=[]),
    "no axes to fuse": lambda: CUBE.fuse("x"),
    "axis 'pp' is repeated": lambda: CUBE.fuse("pp", "dp", "mp"),
    "multiply to 3, but the degree of 'dp' is 2": lambda: CUBE.split("dp", {"a": 3}),
    "axis 'mp' is repeated": lambda: CUBE.split("dp", {"mp": 2}),
    "no parts": lambda: CUBE.split("dp", {}),
    "at most 16 axes; 'pp'": lambda: CUBE.split("dp", {f"a{k}": 1 if k else 2 for k in range(15)}),
    "each of 8 ranks, but was given 2": lambda: CUBE.place([0, 1]),
    "'cp' has degree 2 but is not in the order": lambda: Layout.from_megatron("tp", cp=2),
    "axis 'tp' is repeated": lambda: Layout.from_megatron("tp-TP"),
    "rank_offset is -1": lambda: Layout.from_megatron("tp", -1),
    "rank_offset is 2147483646": lambda: Layout.from_megatron("tp", 2**31 - 2, tp=2),
    "no layout has the strides": lambda: Layout._from_strides({"a": 2}, 0, ((2, -1),)),
    "rank 1 is repeated": lambda: Layout._from_strides({"a": 4}, 0, ((2, 1), (2, 1))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_values_are_refused(message):
    with pytest.raises(StrategyError, match=message):
        REFUSED[message]()


MISTYPED = {
    "not iterable": lambda: Layout(4),
    "pair, not 'dp'": lambda: Layout(["dp"]),
    "name must be a str, not int": lambda: Layout({1: 1}),
    "degree of 'a' must be an integer, not float": lambda: Layout({"a": 2.0}),
    "rank must be an integer, not str": lambda: Layout({"a": 1}, "0"),
    "name must be a str, not list": lambda: CUBE.groups(["dp"]),
    "takes a rank": CUBE.group_of,
    "takes a name": CUBE.fuse,
    "takes a base seed": lambda: CUBE.seed(1),
    "'float' object cannot be interpreted": lambda: CUBE.seed(1.5, 0),
    "rank.. takes only keywords": lambda: CUBE.rank(0),
    "select.. takes only keywords": lambda: CUBE.select(0),
    "index must be an integer, not slice": lambda: CUBE.select(pp=slice(1)),
    "takes a Layout": lambda: CUBE.require_same_groups("pp"),
    "unhashable": lambda: CUBE.place([[]] * 8),
    "takes an order string": lambda: Layout.from_megatron(tp=2),
}


@pytest.mark.parametrize("message", MISTYPED)
def test_bad_types_are_refused(message):
    with pytest.raises(TypeError, match=message):
        MISTYPED[message]()
