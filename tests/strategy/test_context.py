"""ParallelContext as a holder of settings."""

import copy
import gc
import os
import pickle
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orthostrat
from orthostrat import ParallelContext, StrategyError

pytestmark = pytest.mark.usefixtures("no_job")

# Each setting's default, and another value.
SETTINGS = {
    "parallel_mode": ("stand_alone", "semi_auto_parallel"),
    "device_num": (1, 12000),
    "global_rank": (0, 5000),
    "pipeline_stages": (1, 3),
    "auto_parallel_search_mode": ("dynamic_programming", "recursive_programming"),
    "communi_parallel_mode": ("all_group_parallel", "no_group_parallel"),
    "parameter_broadcast": (False, True),
    "full_batch": (False, True),
    "gradients_mean": (False, True),
    "gradient_fp32_sync": (True, False),
    "loss_repeated_mean": (True, False),
    "grad_accumulation_step": (1, 4),
    "enable_all_reduce_fusion": (False, True),
    "all_reduce_fusion_config": ([], [0, 5]),
    "all_reduce_fusion_split_sizes": ([], [30, 70]),
    "all_reduce_fusion_bytes": (0, 1 << 33),
    "enable_parallel_optimizer": (False, True),
    "optimizer_weight_shard_size": (-1, 2),
    "optimizer_weight_shard_integrated_save": (False, True),
    "strategy_ckpt_load_file": ("", "in.json"),
    "strategy_ckpt_save_file": ("", "out.json"),
    "group_ckpt_save_file": ("", "groups.json"),
}
EVERYTHING = {
    name: other for name, (_, other) in SETTINGS.items() if name != "all_reduce_fusion_split_sizes"
}


def test_every_setting_has_its_default_until_it_is_set_and_after_it_is_deleted():
    context = ParallelContext()
    assert {n for n in dir(context) if not callable(getattr(context, n)) and n[0] != "_"} == {
        *SETTINGS
    }
    for name, (default, other) in SETTINGS.items():
        for value in (default, other):
            assert (repr(getattr(context, name)), context.is_set(name)) == (repr(default), False)
            setattr(context, name, value)
            assert (getattr(context, name), context.is_set(name)) == (value, True)
            assert context == ParallelContext(**{name: value}) != ParallelContext()
            delattr(context, name)
    assert not orthostrat.is_initialized()


@pytest.mark.parametrize("name", ["device_num", "global_rank", "parameter_broadcast"])
def test_mindspores_flags(name):
    context = ParallelContext()
    flags = [method for method in dir(context) if method.endswith("_is_set")]
    context.update(**{name: SETTINGS[name][0]})
    assert [flag for flag in flags if getattr(context, flag)()] == [f"get_{name}_is_set"]


def test_the_process_wide_context():
    orthostrat.set_auto_parallel_context(**EVERYTHING)
    context = orthostrat.auto_parallel_context()
    context.set_all_reduce_fusion_split_sizes([100], "dp")
    assert {name: orthostrat.get_auto_parallel_context(name) for name in EVERYTHING} == EVERYTHING
    assert ParallelContext().gradients_mean is False
    context.reset("gradients_mean", "device_num")
    assert (context.is_set("device_num"), context.gradients_mean) == (False, False)
    assert context.full_batch
    orthostrat.reset_auto_parallel_context()
    assert context is orthostrat.auto_parallel_context() == ParallelContext()


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"gradient_mean": True}, ValueError, "did you mean 'gradients_mean'"),
        ({"PIPELINE_STAGES": 2}, ValueError, "did you mean 'pipeline_stages'"),
        ({"zzz": 1}, ValueError, "no setting 'zzz'; they are parallel_mode, "),
        ({"device_num": True}, TypeError, "device_num must be an integer, not bool"),
        ({"device_num": 8.0}, TypeError, "device_num must be an integer, not float"),
        ({"device_num": 0}, ValueError, "device_num must be from 1 to"),
        ({"device_num": 1 << 70}, ValueError, f"not {1 << 70}"),
        ({"global_rank": -1}, ValueError, "global_rank must be from 0 to"),
        ({"grad_accumulation_step": 0}, ValueError, "grad_accumulation_step must be from 1"),
        ({"all_reduce_fusion_bytes": -1}, ValueError, "all_reduce_fusion_bytes must be from 0"),
        ({"optimizer_weight_shard_size": 0}, ValueError, "or -1 for all, not 0"),
        ({"gradients_mean": 1}, TypeError, "gradients_mean must be True or False, not int"),
        ({"gradients_mean": None}, TypeError, "not NoneType"),
        ({"parallel_mode": "ddp"}, ValueError, "one of stand_alone, .*auto_parallel, not 'ddp'"),
        ({"parallel_mode": b"stand_alone"}, TypeError, "parallel_mode must be a str"),
        ({"auto_parallel_search_mode": "greedy"}, ValueError, "recursive_programming, not"),
        ({"communi_parallel_mode": ""}, ValueError, "no_group_parallel, not ''"),
        ({"all_reduce_fusion_config": [3, 3]}, ValueError, "must rise, but 3 follows 3"),
        ({"all_reduce_fusion_config": [-1]}, ValueError, "each entry of all_reduce_fusion_config"),
        ({"all_reduce_fusion_config": [True]}, TypeError, "must be an integer, not bool"),
        ({"all_reduce_fusion_config": {1, 2}}, TypeError, "a list of integers, not set"),
        ({"all_reduce_fusion_config": ""}, TypeError, "a list of integers, not str"),
        ({"all_reduce_fusion_split_sizes": [0.5]}, TypeError, "not float"),
        ({"all_reduce_fusion_split_sizes": [60, 60]}, ValueError, "add up to 120"),
        ({"strategy_ckpt_save_file": 3}, TypeError, "a str or a path, not int"),
        ({"strategy_ckpt_save_file": "a\0b"}, ValueError, "save_file cannot be a file's name"),
        ({"global_rank": 8}, StrategyError, "global_rank is 8, but must be below device_num, 8"),
        ({"pipeline_stages": 3}, StrategyError, "3, which does not divide device_num, 8"),
        ({"optimizer_weight_shard_size": 16}, StrategyError, "device_num is only 8"),
        ({"pipeline_stages": 2, "parallel_mode": "data_parallel"}, StrategyError, "whole model"),
        ({"all_reduce_fusion_split_sizes": [50]}, StrategyError, "both cut the buckets"),
        (
            {"group_ckpt_save_file": "a", "strategy_ckpt_save_file": Path("a")},
            StrategyError,
            "are both 'a'",
        ),
    ],
)
def test_a_refused_update_changes_nothing(change, error, text):
    context = orthostrat.auto_parallel_context()
    context.update(device_num=8, all_reduce_fusion_config=[1])
    before = copy.copy(context)
    for update in (context.update, orthostrat.set_auto_parallel_context):
        with pytest.raises(error, match=text):
            update(full_batch=True, **change, loss_repeated_mean=False)
        assert context == before


def test_an_unknown_name_is_refused_wherever_it_is_given():
    context = ParallelContext(full_batch=True)
    for call in (
        context.is_set,
        orthostrat.get_auto_parallel_context,
        lambda name: context.reset("full_batch", name),
        lambda name: setattr(context, name, 2),
        lambda name: ParallelContext(**{name: 2}),
    ):
        with pytest.raises(ValueError, match="did you mean 'device_num'"):
            call("num_device")
    assert context.full_batch


@settings(derandomize=True, database=None, max_examples=30, deadline=None)
@given(st.permutations(list(EVERYTHING)))
def test_settings_may_be_given_one_at_a_time_in_any_order(order):
    context = ParallelContext()
    for name in order:
        setattr(context, name, EVERYTHING[name])
    assert context == ParallelContext(**EVERYTHING)


@pytest.mark.parametrize("source", ["launcher", "job"])
def test_settings_that_contradict_the_job_are_refused(source, monkeypatch):
    if source == "job":
        orthostrat.init("dry", rank=3, world_size=4)
    else:
        monkeypatch.setattr(os, "environ", {"RANK": "3", "WORLD_SIZE": "4"})
    context = ParallelContext()
    for change, text in [
        ({"device_num": 2}, "device_num is 2, but the job's size is 4"),
        ({"global_rank": 0}, "global_rank is 0, but this process is rank 3"),
        ({"pipeline_stages": 3}, "does not divide the job's size, 4"),
    ]:
        with pytest.raises(StrategyError, match=text):
            context.update(full_batch=True, **change)
    assert context == ParallelContext()
    context.update(device_num=4, global_rank=3, pipeline_stages=2)
    assert orthostrat.is_initialized() == (source == "job")


def test_values_are_copied_into_plain_types():
    indices = [1, 2]
    context = ParallelContext(
        device_num=np.int64(4), all_reduce_fusion_config=indices, group_ckpt_save_file=Path("a/b")
    )
    indices.append(3)
    context.all_reduce_fusion_config.append(4)
    assert repr(context) == (
        "ParallelContext(device_num=4, all_reduce_fusion_config=[1, 2], group_ckpt_save_file='a/b')"
    )
    context.all_reduce_fusion_config = np.arange(2)
    assert context.all_reduce_fusion_config == [0, 1]


def test_a_groups_own_fusion_list_replaces_the_general_one():
    orthostrat.init("dry", rank=0, world_size=4)
    context = ParallelContext(parallel_mode="hybrid_parallel", all_reduce_fusion_bytes=64)
    strategy = context.build_strategy(mp=2)
    dp, mp = strategy.strategy_group("dp").group, strategy.group("mp")
    context.set_all_reduce_fusion_split_indices([2, 5])
    context.set_all_reduce_fusion_split_sizes([25, 75], "dp")
    assert context.all_reduce_fusion_config == [2, 5]
    assert (context._fusion(dp), context._fusion(mp)) == (((), (25, 75), 64), ((2, 5), (), 64))
    assert context.get_all_reduce_fusion_split_sizes(dp) == [25, 75]
    assert context.get_all_reduce_fusion_split_sizes() == []
    assert context.get_all_reduce_fusion_split_indices(group="mp") == [2, 5]
    assert repr(context).endswith(" with 'dp' cut into [25, 75]%>")
    with pytest.raises(StrategyError, match="group 'dp' would be cut both"):
        context.set_all_reduce_fusion_split_indices([1], dp)
    with pytest.raises(TypeError, match="a Group or its name, not int"):
        context.set_all_reduce_fusion_split_indices([1], 0)
    context.set_all_reduce_fusion_split_sizes([], dp)
    assert context._fusion(dp) == ((2, 5), (), 64)
    context.set_all_reduce_fusion_split_indices(indices=[1], group=dp)
    assert context._fusion(dp) == ((1,), (), 64)
    context.set_enable_all_reduce_fusion(True)
    assert context.get_enable_all_reduce_fusion() is context.enable_all_reduce_fusion is True


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_copy_is_equal_and_independent_even_in_another_job(clone):
    context = ParallelContext(**EVERYTHING)
    assert eval(repr(context)) == context
    context.set_all_reduce_fusion_split_sizes([100], "dp")
    orthostrat.init("dry", rank=0, world_size=2)
    other = clone(context)
    assert other == context
    assert not other.is_set("all_reduce_fusion_split_sizes")
    other.reset()
    assert context.get_all_reduce_fusion_split_sizes("dp") == [100]
    assert context.device_num == 12000


def test_no_references_leak():
    def exercise():
        context = ParallelContext(**EVERYTHING)
        context.set_all_reduce_fusion_split_sizes([100], "dp")
        context._fusion("dp")
        for change in ({"global_rank": 20000}, {"all_reduce_fusion_config": [999, 998]}):
            with pytest.raises(ValueError, match="must"):
                copy.copy(context).update(device_num=3000, **change)
        context.reset()

    def count_blocks(repeats):
        for _ in range(repeats):
            exercise()
        gc.collect()
        # The interpreter caches the names of attributes that C code has looked up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        # Other threads of pytest's process allocate too, but never from this file.
        own = tracemalloc.Filter(True, __file__, all_frames=True)
        return len(tracemalloc.take_snapshot().filter_traces([own]).traces)

    tracemalloc.start(4)
    try:
        before = count_blocks(100)
        assert count_blocks(300) - before < 150
    finally:
        tracemalloc.stop()
