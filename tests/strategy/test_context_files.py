"""The strategy file and the group file."""

import json
import os

import numpy as np
import pytest
from support.checkpoints import cut
from support.paths import STORED

import orthostrat
from orthostrat import CheckpointError, Layout, ParallelContext, StrategyError

pytestmark = pytest.mark.usefixtures("no_job")

# Never regenerate them: they stand for what users have stored.
STRATEGY_1 = STORED / "strategy-1.json"
GROUPS_1 = STRATEGY_1.with_name("groups-1.json")
ITS_LAYOUT = Layout({"pp": 1, "dp": 2, "mp": 2}, [1, 0, 3, 2])


def test_files_of_version_1_open():
    orthostrat.init("dry", rank=0, world_size=4)
    layout, parameters = ParallelContext().load_strategy(STRATEGY_1)
    assert (layout, len(parameters)) == (ITS_LAYOUT, 7)
    assert parameters["weight"] == ((5, 7), "float32", (None, "mp"), layout)
    assert parameters["weight"].slices(0) == (slice(0, 5), slice(4, 7))
    assert parameters["embedding"] == ((3,), "bfloat16", (("dp", "mp"),), layout)
    assert parameters["experts"] == ((4, 2), "int16", ("ep", None), Layout({"ep": 4}))
    groups = {name: group.ranks for name, group in ParallelContext().load_groups(GROUPS_1).items()}
    assert groups == {"pp": [0], "dp": [0, 2], "mp": [0, 1], "all": [0, 1, 2, 3]}


@pytest.mark.ranks(4)
def test_the_strategy_file_has_each_parameters_full_shape(tmp_path):
    path, rank = tmp_path / "new" / "strategy.json", orthostrat.get_rank()
    context = ParallelContext(parallel_mode="hybrid_parallel", pipeline_stages=2)
    strategy, whole = context.build_strategy(mp=2), np.arange(15).reshape(3, 5)
    own = cut(whole, (None, "mp"), strategy.layout, rank)
    tensors = {f"stage{rank // 2}": (own, (None, "mp"))}
    assert context.save_strategy(tensors, strategy) is False
    assert list(tmp_path.iterdir()) == []
    orthostrat.get_group().barrier()

    context.strategy_ckpt_save_file = path
    assert context.save_strategy(tensors, strategy) is True
    with pytest.raises(CheckpointError, match="no rank holds"):
        context.save_strategy(tensors if rank else {}, strategy)
    layout, parameters = context.load_strategy(path)
    assert layout == strategy.layout
    assert {name: each.shape for name, each in parameters.items()} == {
        "stage0": (3, 5),
        "stage1": (3, 5),
    }
    assert (whole[parameters["stage0"].slices(rank)] == own).all()


def test_building_writes_the_files_that_are_set_and_follows_the_one_to_load(tmp_path):
    orthostrat.init("dry", rank=0, world_size=4)
    context = ParallelContext(parallel_mode="hybrid_parallel")
    assert context.build_strategy().layout == Layout({"pp": 1, "dp": 4, "mp": 1})
    with pytest.raises(ValueError, match="group_ckpt_save_file is not set"):
        context.load_groups()
    context.update(
        strategy_ckpt_load_file=STRATEGY_1,
        strategy_ckpt_save_file=tmp_path / "strategy.json",
        group_ckpt_save_file=tmp_path / "groups.json",
    )
    assert context.build_strategy({"all": ["dp", "mp"]}).layout == ITS_LAYOUT
    for written, stored in [("strategy.json", STRATEGY_1), ("groups.json", GROUPS_1)]:
        assert json.loads((tmp_path / written).read_text()) == json.loads(stored.read_text())


@pytest.mark.ranks(4)
def test_loaded_groups_communicate():
    rank = orthostrat.get_rank()
    assert ParallelContext().load_groups(GROUPS_1)["dp"].all_gather_object(rank)[1] == rank | 2


@pytest.mark.parametrize(
    ("size", "settings", "degrees", "text"),
    [
        (8, {}, {}, "a layout of size 4, but the job's size is 8"),
        (4, {"parallel_mode": "data_parallel"}, {}, "mp=2, which parallel_mode 'data_parallel'"),
        (4, {"pipeline_stages": 2}, {}, "pp=1, but pipeline_stages is 2"),
        (4, {}, {"mp": 4}, "mp=2, but build_strategy was given 4"),
        (4, {}, {"ranks": range(4)}, "another order of ranks"),
    ],
)
def test_a_strategy_file_that_contradicts_the_job_is_refused(size, settings, degrees, text):
    orthostrat.init("dry", rank=0, world_size=size)
    with pytest.raises(StrategyError, match=f"strategy-1.json' has {text}"):
        ParallelContext(strategy_ckpt_load_file=STRATEGY_1, **settings).build_strategy(**degrees)


def test_a_group_file_for_another_size_is_refused():
    with pytest.raises(StrategyError, match="job of size 4, but this one's size is 1"):
        ParallelContext().load_groups(GROUPS_1)


@pytest.mark.parametrize(
    ("stored", "old", "new", "text"),
    [
        (STRATEGY_1, '"version": 1', '"version": 2', "a newer orthostrat wrote it"),
        (STRATEGY_1, "-strategy", "-group", "its format is 'orthostrat-group'"),
        (STRATEGY_1, "\n}", "", "not JSON, or is cut short"),
        (STRATEGY_1, '"long"', '"weight"', "'weight' appears twice"),
        (STRATEGY_1, "[5, 7]", "[5, 7.0]", "'shape' of parameter 'weight' must hold whole numbers"),
        (STRATEGY_1, '[null, "mp"]', '[null, "tp"]', "'placement' of parameter 'weight' has 'tp'"),
        (STRATEGY_1, "[1, 0, 3, 2]", "[1, 0, 3]", "number of ranks is 3"),
        (GROUPS_1, "[0, 2]", "[0, 4]", "group 'dp' has rank 4, but world_size is 4"),
        (GROUPS_1, "[0, 2]", "[0, 1]", "group 'dp' has rank 1 twice"),
        (GROUPS_1, "[0, 2]", "0", "each row of group 'dp' must be a list"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(stored, old, new, text, tmp_path):
    (path := tmp_path / "bad.json").write_text(stored.read_text().replace(old, new))
    context = ParallelContext()
    with pytest.raises(StrategyError, match=f"bad.json' cannot be used: .*{text}"):
        (context.load_groups if stored == GROUPS_1 else context.load_strategy)(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_reads_the_same(encoding, tmp_path):
    (path := tmp_path / "edited.json").write_text(STRATEGY_1.read_text(), encoding, newline="\r\n")
    assert ParallelContext().load_strategy(path) == ParallelContext().load_strategy(STRATEGY_1)


def test_files_that_cannot_be_opened_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot read the strategy file.*none.json"):
        ParallelContext(strategy_ckpt_load_file=tmp_path / "none.json").build_strategy()
    with pytest.raises(IsADirectoryError, match="cannot write the group file"):
        ParallelContext(group_ckpt_save_file=tmp_path).build_strategy()


def test_a_special_file_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(StrategyError, match="pipe' is not a regular file"):
        ParallelContext(strategy_ckpt_save_file=pipe).build_strategy()
    assert pipe.is_fifo()


def test_any_rank_of_a_stand_alone_job_finds_its_slices(tmp_path):
    orthostrat.init("dry", rank=1, world_size=2)
    context = ParallelContext(
        parallel_mode="stand_alone", strategy_ckpt_save_file=(path := tmp_path / "strategy.json")
    )
    context.save_strategy({"w": (np.zeros(3), ("mp",))}, context.build_strategy())
    assert context.load_strategy(path).parameters["w"].slices(1) == (slice(0, 3),)


@pytest.mark.ranks(2)
def test_groups_that_were_just_built_are_not_those_of_an_older_file(tmp_path):
    world, path = orthostrat.get_group(), tmp_path / "groups.json"
    context = ParallelContext(parallel_mode="hybrid_parallel", group_ckpt_save_file=path)
    context.build_strategy(mp=1)
    for turn in (1, 0):  # Rank 1 is through before rank 0 has begun to write.
        world.barrier()
        if world.rank == turn:
            context.build_strategy(mp=2)
            assert context.load_groups()["mp"].ranks == [0, 1]
