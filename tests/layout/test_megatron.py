"""Megatron's rank order: tables from its generator, and that generator where it is installed."""

import itertools
import runpy
from importlib.metadata import PackageNotFoundError

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import BENCHMARKS

from orthostrat import Layout, StrategyError

ORDER = "tp-cp-ep-dp-pp"
DENSE = Layout.from_megatron(ORDER, tp=2, cp=2, dp=2, pp=2)
TABLES = {
    "tp": [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11], [12, 13], [14, 15]],
    "cp": [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11], [12, 14], [13, 15]],
    "dp": [[0, 4], [1, 5], [2, 6], [3, 7], [8, 12], [9, 13], [10, 14], [11, 15]],
    "pp": [[0, 8], [1, 9], [2, 10], [3, 11], [4, 12], [5, 13], [6, 14], [7, 15]],
    "tp-dp": [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]],
    "dp-cp": [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10, 12, 14], [9, 11, 13, 15]],
    "tp-pp": [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 12, 13], [6, 7, 14, 15]],
}
BLOCKS_OF_FOUR = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]


def groups(layout, token):
    """A token is a set of axes, which Megatron always takes in the grid's order."""
    return layout.groups(*(name for name in layout.names if name in token.split("-")))


@pytest.mark.parametrize("token", TABLES)
def test_sixteen_ranks(token):
    assert groups(DENSE, token) == TABLES[token]


def test_rank_offset():
    layout = Layout.from_megatron(ORDER, 4, tp=2, dp=3, pp=2)
    assert layout.groups("dp") == [[4, 6, 8], [5, 7, 9], [10, 12, 14], [11, 13, 15]]
    assert layout == Layout.from_megatron(tp=2, dp=3, rank_offset=4, pp=2, order=ORDER)


def test_an_axis_left_out_of_the_order_is_the_slowest():
    layout = Layout.from_megatron("TP-dp", tp=2, dp=3, cp=1)
    assert layout == Layout({"cp": 1, "dp": 3, "tp": 2})


def test_expert_folding():
    wide = Layout.from_megatron(ORDER, ep=4, dp=2, pp=2)
    assert wide.groups("ep") == BLOCKS_OF_FOUR
    assert wide.groups("dp") == TABLES["dp"]
    assert groups(wide, "tp-ep-pp") == [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    narrow = Layout.from_megatron(ORDER, tp=2, ep=2, dp=2, pp=2)
    assert narrow.groups("ep") == DENSE.groups("cp")
    assert groups(narrow, "tp-ep") == BLOCKS_OF_FOUR
    DENSE.require_same_groups(wide, "pp")
    DENSE.require_same_groups(narrow, "pp")


def test_grids_that_disagree_on_pipelines_are_refused():
    order = "tp-cp-ep-pp-dp"
    dense = Layout.from_megatron(order, tp=2, pp=2, dp=2)
    assert dense.groups("pp") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    dense.require_same_groups(Layout.from_megatron(order, ep=2, pp=2, dp=2), "pp")
    with pytest.raises(StrategyError, match=r"\(pp\): rank 0 is in \[0, 2\] .* \[0, 1\] in the"):
        dense.require_same_groups(Layout.from_megatron(order, pp=2, dp=4), "pp")


def test_embedding_groups():
    layout = Layout.from_megatron(ORDER, tp=2, pp=4)
    assert layout.groups("pp") == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert layout.select(pp=[0, -1]).groups("pp") == [[0, 6], [1, 7]]
    assert layout.select(pp=[0]).groups("pp") == [[0], [1]]
    assert layout.select(pp=[0, 2, 3, -1]).groups("pp") == [[0, 4, 6], [1, 5, 7]]
    assert Layout.from_megatron(ORDER, tp=2).select(pp=[0, -1]).groups("pp") == [[0], [1]]


@pytest.fixture(scope="module")
def rank_generator():
    loader = runpy.run_path(str(BENCHMARKS / "common/megatron_generator.py"))
    try:
        return loader["load_rank_generator"]()
    except PackageNotFoundError:
        pytest.skip("megatron-core is not installed")


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.permutations(ORDER.split("-")), st.sampled_from(["cp", "ep"]), st.data())
def test_against_megatrons_generator(rank_generator, names, unused, data):
    degrees = {name: 1 if name == unused else data.draw(st.integers(1, 3)) for name in names}
    settings = {"order": "-".join(names), "rank_offset": data.draw(st.integers(0, 5)), **degrees}
    theirs, ours = rank_generator(**settings), Layout.from_megatron(**settings)
    for count in 1, 2, 3:
        for token in map("-".join, itertools.combinations(names, count)):
            assert groups(ours, token) == theirs.get_ranks(token)
