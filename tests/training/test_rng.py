"""RNGStatesTracker, with each framework that it drives."""

import io
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
from support.frameworks import needs_paddle

from orthostrat import RNGStatesTracker, StrategyError, _rng
from orthostrat._rng import generators


@pytest.fixture(params=["random", "numpy", "torch", "paddle"])
def framework(request):
    """Its own function for seeding, and one that draws a number."""
    module = pytest.importorskip(request.param, reason=f"{request.param} is not installed")
    if module in (random, np):
        module = random if module is random else np.random
        return module.seed, module.random
    seed = module.manual_seed if request.param == "torch" else module.seed
    return seed, lambda: module.rand([1]).item()


@pytest.fixture
def tracker():
    made = RNGStatesTracker()
    made.add("a", 1)
    made.add("b", seed=2)
    return made


def first_draws(framework, seed):
    set_seed, draw = framework
    set_seed(seed)
    return [draw() for _ in range(4)]


def test_each_stream_goes_on_from_where_it_stopped(tracker, framework):
    set_seed, draw = framework
    expected = [first_draws(framework, seed) for seed in range(3)]
    outside, a, b = [], [], []
    set_seed(0)
    for _ in range(2):
        outside.append(draw())
        with tracker.rng_state("a"):
            a.append(draw())
            with tracker.rng_state("b"):
                b.append(draw())
                with tracker.rng_state("a"):
                    a.append(draw())
        outside.append(draw())
        with pytest.raises(KeyError), tracker.rng_state("b"):
            raise KeyError(b.append(draw()))
    assert [outside, a, b] == expected


def test_saved_states_replay_a_stream(tracker, framework):
    expected, draw = first_draws(framework, 1), framework[1]
    at_start = tracker.get_states_tracker()
    with tracker.rng_state("a"):
        draw()
        saved = pickle.dumps(tracker.get_states_tracker())
        assert draw() == expected[1]
        tracker.set_states_tracker(at_start)
        assert draw() == expected[0]
    resumed = RNGStatesTracker()
    resumed.add("a", 8)
    resumed.add("b", 9)
    resumed.set_states_tracker(pickle.loads(saved))
    with resumed.rng_state("a"):
        assert draw() == expected[1]
    with resumed.rng_state("b"):
        drawn = draw()
    assert drawn == first_draws(framework, 2)[0]


def test_states_that_hold_the_frameworks_own_objects_still_load(tracker, framework):
    """Older files have them. What is saved again must suit `torch.load`, which refuses them."""
    set_seed, draw = framework
    set_seed(5)
    draw()
    states = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        states["torch.cpu"] = torch.get_rng_state()
    if paddle := sys.modules.get("paddle"):
        states["paddle.cpu"] = paddle.base.core.default_cpu_generator().get_state()
    tracker.set_states_tracker(pickle.loads(pickle.dumps({"a": {"seed": 5, "states": states}})))
    expected = first_draws(framework, 5)
    for number in expected[1:3]:
        with tracker.rng_state("a"):
            assert draw() == number
        if torch:
            torch.save(tracker.get_states_tracker(), file := io.BytesIO())
            tracker.set_states_tracker(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def test_the_widest_seed(tracker, framework):
    tracker.add("model_parallel_rng", 2**64 - 1)
    saved = tracker.get_states_tracker()
    with tracker.rng_state():
        drawn = framework[1]()
    tracker.set_states_tracker(saved)
    with tracker.rng_state():
        assert framework[1]() == drawn


LATE_IMPORT = """
import sys, orthostrat
tracker = orthostrat.RNGStatesTracker()
tracker.add("a", 7)
with tracker.rng_state("a"):
    assert not {"numpy", "torch", "paddle"} & set(sys.modules)
    import numpy
    numpy.random.seed(3)
with tracker.rng_state("a"):
    assert numpy.random.random() == numpy.random.RandomState(7).random()
assert numpy.random.random() == numpy.random.RandomState(3).random()
"""


def test_a_framework_that_is_imported_late():
    result = subprocess.run([sys.executable, "-c", LATE_IMPORT], capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode()


def test_every_cuda_generator_of_torch_follows(tracker, monkeypatch):
    """CPU generators stand in for those of two devices."""
    torch = pytest.importorskip("torch", reason="torch is not installed")
    devices = [torch.Generator().manual_seed(seed) for seed in (10, 11)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_generators", devices)
    with tracker.rng_state("b"):
        assert [device.initial_seed() for device in devices] == [2, 2]
    assert [device.initial_seed() for device in devices] == [10, 11]


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_a_resumed_stream_goes_on_on_another_device(name, monkeypatch):
    """Each stand-in for a device's generator holds a state that the CPU's draws from."""
    module = pytest.importorskip(name, reason=f"{name} is not installed")
    cpu = dict(generators.find_generators())[f"{name}.cpu"]

    class Device:
        def __init__(self):
            self.state = cpu.get()

        def get(self):
            return self.state

        def put(self, state):
            cpu.put(state)
            self.state = cpu.get()

        def seed(self, seed):
            cpu.seed(seed)
            self.state = cpu.get()

        def draw(self):
            cpu.put(self.state)
            drawn, self.state = module.rand([1]).item(), cpu.get()
            return drawn

    def start_process(count):
        devices = {f"{name}.cuda:{index}": Device() for index in range(count)}
        monkeypatch.setattr(_rng, "find_generators", devices.items)
        monkeypatch.setattr(_rng, "SWITCHER", _rng.StreamSwitcher())
        tracker = RNGStatesTracker()
        tracker.add("a", 5)
        return tracker, list(devices.values())

    cpu.seed(5)
    expected, drawn, saved = [module.rand([1]).item() for _ in range(5)], [], {}
    for count, index in [(3, 2), (3, 0), (2, 1), (1, 0), (4, 3)]:
        tracker, devices = start_process(count)
        tracker.set_states_tracker(pickle.loads(pickle.dumps(saved)))
        before = tracker.get_states_tracker()
        for _ in ("forward", "recomputation"):
            with tracker.rng_state("a"):
                drawn.append(devices[index].draw())
            saved = tracker.get_states_tracker()
            tracker.set_states_tracker(before)
    assert drawn[::2] == drawn[1::2] == expected


def test_blocks_that_do_not_nest_are_refused_and_leave_no_stream_behind(tracker):
    def numbers(name):
        with tracker.rng_state(name):
            yield random.random()

    random.seed(9)
    first, second = numbers("a"), numbers("b")
    assert (next(first), next(second)) == (random.Random(1).random(), random.Random(2).random())
    with pytest.raises(StrategyError, match="'a' ended while a later block was open"):
        next(first)
    assert list(second) == []
    assert random.random() == random.Random(9).random()


LATE_PADDLE = """
import orthostrat
tracker = orthostrat.RNGStatesTracker()
tracker.add("model_parallel_rng", 7)
import paddle
from paddle.distributed.fleet.recompute import recompute

def layer(x):
    with tracker.rng_state():
        return paddle.nn.functional.dropout(x)

x = paddle.ones([64])
x.stop_gradient = False
y = recompute(layer, x, preserve_rng_state=True)
y.sum().backward()
assert x.grad.tolist() == y.tolist()
"""


@needs_paddle
def test_paddle_recomputes_a_stream_that_was_added_before_it_was_imported():
    result = subprocess.run([sys.executable, "-c", LATE_PADDLE], capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.gpus(1)
def test_torch_on_a_gpu(tracker):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    with tracker.rng_state("a"):
        drawn = [torch.rand(1, device="cuda").item()]
    torch.rand(1, device="cuda")
    with tracker.rng_state("a"):
        drawn.append(torch.rand(1, device="cuda").item())
    torch.manual_seed(1)
    assert drawn == [torch.rand(1, device="cuda").item() for _ in range(2)]


def test_bad_input_changes_nothing(tracker):
    before = tracker.get_states_tracker()
    moved = {"seed": 5, "states": {}}
    for message, misuse in {
        "stream 'a' already exists": lambda: tracker.add("a", 3),
        "seed 2 already exists, in random stream 'b'": lambda: tracker.add("c", 2),
        "seed -1 is outside": lambda: tracker.add("c", -1),
        r"'c' does not exist; the streams are \['a', 'b'\]": tracker.rng_state("c").__enter__,
        "'d' does not exist": lambda: tracker.set_states_tracker({"a": moved, "d": moved}),
        "'b' did not come from": lambda: tracker.set_states_tracker({"a": moved, "b": []}),
    }.items():
        with pytest.raises(StrategyError, match=message):
            misuse()
    with pytest.raises(TypeError):
        tracker.add("c", 1.5)
    assert tracker.get_states_tracker() == before
    tracker.reset()
    tracker.add("a", 2)
    assert list(tracker.get_states_tracker()) == ["a"]
