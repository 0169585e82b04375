"""Pickles that release 0.1.0 wrote still load, and new ones avoid private modules."""

import pickle
import pickletools
import random
from pathlib import Path

import pytest

import orthostrat
from orthostrat import Cluster, Constants, Device, Layout, Model

STORED = Path(__file__).parents[1] / "stored"
LAYOUT = Layout({"dp": 2, "mp": 2}, [3, 1, 2, 0])
ERRORS = [name for name in orthostrat.__all__ if name.endswith("Error")]


@pytest.fixture
def stored():
    """One object of each class that can be pickled, by the name of the class."""
    return pickle.loads((STORED / "objects-1.pickle").read_bytes())


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_keeps_its_class_message_and_culprits(stored, name):
    error = stored[name]
    assert (type(error), str(error)) == (getattr(orthostrat, name), "a message")
    if isinstance(error, orthostrat.CollectiveError):
        assert error.culprits == [1, 3]


def test_a_layout_its_groups_and_a_coordinate(stored):
    assert stored["Layout"] == LAYOUT
    assert type(stored["RankTable"]) is orthostrat.RankTable
    assert stored["RankTable"].tolist() == [[3, 1], [2, 0]]
    assert stored["Coordinate"]._asdict() == {"dp": 1, "mp": 0}


def test_a_reduction_and_a_groups_statistics(stored):
    assert stored["ReduceOp"] is orthostrat.ReduceOp.AVG
    assert type(stats := stored["GroupStats"]) is orthostrat.GroupStats
    assert stats._asdict() == {"calls": 3, "bytes": 96, "seconds": 0.5, "waited_for": {1: 0.25}}


def test_a_plan_and_its_inputs(stored):
    model = Model(layers=4, hidden=256, heads=4, seq_len=128, vocab=1000, flash_attention=False)
    device = Device(tflops=100, memory_gib=16, memory_gb_per_s=900, link_gb_per_s=50)
    plan, constants = stored["Plan"], stored["Constants"]
    assert stored["Model"] == plan.model == model
    assert (stored["Device"], stored["Device"].name) == (device, "card")
    assert (type(constants), constants.usable_memory) == (Constants, 0.85)
    assert stored["Cluster"] == Cluster(device=device, devices=4, constants=constants)
    assert plan.cluster == stored["Cluster"]
    assert plan.layout == Layout({"pp": 1, "dp": 2, "mp": 2})
    assert (plan.step_seconds, plan.memory_bytes) == (0.022393014507590188, 39522304)
    assert stored["NothingFitsError"].closest is plan


def test_a_context_and_a_loaded_strategy_file(stored):
    context = orthostrat.ParallelContext(parallel_mode="data_parallel", gradients_mean=True)
    context.set_all_reduce_fusion_split_indices([2, 5])
    assert stored["ParallelContext"] == context
    saved = stored["SavedStrategy"]
    assert saved == context.load_strategy(STORED / "strategy-1.json")
    assert saved.parameters["weight"].slices(0) == (slice(0, 5), slice(4, 7))


def test_a_random_stream_goes_on_from_a_tracker_and_from_its_states(stored):
    reference = random.Random(7)
    reference.random()  # One number was drawn before the stream was stored.
    following = reference.random()
    resumed = orthostrat.RNGStatesTracker()
    resumed.add("dropout", 0)
    resumed.set_states_tracker(stored["rng_states"])
    for tracker in (stored["RNGStatesTracker"], resumed):
        with tracker.rng_state("dropout"):
            assert random.random() == following


def test_only_objects_with_unexported_classes_name_a_private_module(stored):
    def names_private_module(value):
        opcodes = pickletools.genops(pickle.dumps(value, protocol=2))
        return any(op.name == "GLOBAL" and "orthostrat._" in name for op, name, _ in opcodes)

    found = {name for name, value in stored.items() if names_private_module(value)}
    assert found == {"Coordinate", "RNGStatesTracker", "SavedStrategy"}
