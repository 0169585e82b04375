"""The examples, run as a user runs them."""

import contextlib
import importlib.util
import itertools
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from support.frameworks import needs_torch
from support.paths import EXAMPLES
from support.processes import clean_environ, run_together

import orthostrat

DEADLINE = 240

# torch's optimizers import this, which takes seconds. Ranks that are forked from here share it.
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("torch._dynamo")

both_examples = pytest.mark.parametrize(
    "name", ["train_numpy", pytest.param("train_torch", marks=needs_torch)]
)


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def examples_import_each_other(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def run(tmp_path):
    def run(name, ranks, flags=""):
        launcher = ["-m", "orthostrat", "run", "-n", str(ranks)] if ranks else []
        return subprocess.run(
            [sys.executable, *launcher, EXAMPLES / f"{name}.py", *flags.split()],
            cwd=tmp_path,
            env=clean_environ() | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )

    return run


def assert_trained(output, title):
    assert output.splitlines()[0] == title
    rows = re.findall(r"^ *(\d+) +(\S+) +(\S+) +(\S+)$", output, re.MULTILINE)
    steps, parallel, alone, difference = np.array(rows, float).T
    assert len(steps) >= 20
    assert steps.tolist() == list(range(1, len(steps) + 1))
    np.testing.assert_allclose(parallel, alone, rtol=1e-5, equal_nan=False)
    np.testing.assert_allclose(difference, abs(parallel - alone) / alone, rtol=0.1, atol=1e-7)
    assert parallel[0] == pytest.approx(math.log(256), rel=0.1)
    assert parallel[-5:].mean() < 0.7 * parallel[0]


@pytest.mark.parametrize(
    ("name", "ranks", "flags", "title"),
    [
        ("train_numpy", 8, "", "dp2 x mp2 x pp2"),
        ("train_numpy", 4, "--pp 4", "dp1 x mp1 x pp4"),
        pytest.param("train_numpy", 8, "--dp 1 --mp 1", "dp1 x mp1 x pp8", marks=pytest.mark.slow),
        pytest.param("train_numpy", 6, "--mp 3 --pp 1", "dp2 x mp3 x pp1", marks=pytest.mark.slow),
        ("train_numpy", 3, "", "dp3 x mp1 x pp1"),
        ("train_numpy", None, "", "dp1 x mp1 x pp1"),
        pytest.param(
            "train_torch", 2, "", "dp1 x mp2 x pp1 on cpu", marks=[needs_torch, pytest.mark.slow]
        ),
    ],
)
def test_losses_match_one_process_and_fall(run, name, ranks, flags, title):
    result = run(name, ranks, flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert_trained(result.stdout, title)


def test_a_sharded_run_resumes_under_other_layouts_with_the_same_losses(run):
    def losses(ranks, flags, title):
        result = run("train_sharded", ranks, flags)
        assert (result.returncode, result.stdout.partition("\n")[0]) == (0, title), result.stderr
        rows = re.findall(r"^ *(\d+) +(\S+) +\S+ +\S+$", result.stdout, re.MULTILINE)
        return {int(step): float(loss) for step, loss in rows}

    unbroken = losses(8, "--stop 16", "dp2 x mp2 x pp2")
    first = losses(8, "--stop 6 --save run", "dp2 x mp2 x pp2")
    for ranks, flags, title in [
        (4, "--dp 4", "dp4 x mp1 x pp1"),
        (3, "--mp 3", "dp1 x mp3 x pp1"),
        (None, "", "dp1 x mp1 x pp1"),
    ]:
        rest = losses(ranks, f"--resume run --stop 16 {flags}", title)
        assert list(rest) == list(range(7, 17))
        assert first | rest == pytest.approx(unbroken, rel=1e-5)


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize(
    ("flags", "title"),
    [
        pytest.param("", "dp2 x mp2 x pp2 on cpu", marks=pytest.mark.ranks(8)),
        pytest.param("--pp 4", "dp1 x mp1 x pp4 on cpu", marks=pytest.mark.ranks(4)),
        pytest.param("--mp 3", "dp1 x mp3 x pp1 on cpu", marks=pytest.mark.ranks(3)),
        pytest.param("", "dp1 x mp1 x pp1 on cuda", marks=pytest.mark.gpus(1)),
        pytest.param("--pp 2", "dp1 x mp1 x pp2 on cuda", marks=pytest.mark.gpus(2)),
        pytest.param("", "dp1 x mp2 x pp2 on cuda", marks=pytest.mark.gpus(4)),
        pytest.param("", "dp2 x mp2 x pp2 on cuda", marks=pytest.mark.gpus(8)),
    ],
)
def test_torch_trains_on_each_device(monkeypatch, capsys, flags, title):
    if title.endswith("cpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["train_torch.py", *flags.split()])
    load("train_torch").main()
    if orthostrat.get_rank() == 0:
        assert_trained(capsys.readouterr().out, title)


@needs_torch
@pytest.mark.parametrize(
    ("flags", "title"),
    [
        pytest.param(
            "--ep 2", "pp2 x dp2 x sp2, as pp2 x edp2 x ep2 on cpu", marks=pytest.mark.ranks(8)
        ),
        pytest.param(
            "--pp 1",
            "pp1 x dp2 x sp2, as pp1 x edp1 x ep4 on cpu",
            marks=[pytest.mark.ranks(4), pytest.mark.slow],
        ),
        pytest.param("", "pp2 x dp1 x sp2, as pp2 x edp1 x ep2 on cuda", marks=pytest.mark.gpus(4)),
    ],
)
def test_experts_train_on_each_device(monkeypatch, capsys, flags, title):
    if title.endswith("cpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["train_moe.py", *flags.split()])
    example, sent = load("train_moe"), []
    all_to_all = example.all_to_all

    def watched(*args, **options):
        sent.append(options.get("counts", []))
        return all_to_all(*args, **options)

    monkeypatch.setattr(example, "all_to_all", watched)
    example.main()
    assert any(len(set(counts)) > 1 for counts in sent)
    if orthostrat.get_rank() == 0:
        assert_trained(capsys.readouterr().out, title)


@needs_torch
@pytest.mark.parametrize("name", ["train_torch", "train_moe"])
def test_attention_sees_the_past_and_not_the_future(name):
    example, torch = load(name), importlib.import_module("torch")
    x = torch.randn(1, example.CONTEXT, example.WIDTH, requires_grad=True)
    example.Block()(x)[0, 3].square().sum().backward()
    assert x.grad[0].any(1).tolist() == [token <= 3 for token in range(example.CONTEXT)]


@pytest.mark.slow
@needs_torch
def test_torch_clips_some_steps_only(monkeypatch):
    example, norms = load("train_torch"), []
    clip = example.nn.utils.clip_grad_norm_
    monkeypatch.setattr(example.nn.utils, "clip_grad_norm_", lambda *a: norms.append(clip(*a)))
    list(itertools.islice(example.train_alone("cpu"), 13))
    assert min(norms[:-1]) < example.MAX_NORM < max(norms[:-1])


@needs_torch
@pytest.mark.parametrize(
    ("gpus", "shared", "devices", "notices"),
    [
        (0, False, ["cpu"] * 3, 0),
        (0, True, ["cpu"] * 3, 0),
        (2, False, ["cpu"] * 3, 1),
        (2, True, ["cuda:0", "cuda:1", "cuda:0"], 0),
        (3, False, ["cuda:0", "cuda:1", "cuda:2"], 0),
    ],
)
def test_torch_chooses_devices(monkeypatch, capsys, gpus, shared, devices, notices):
    example = load("train_torch")
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("os.environ", {"NCCL_HOSTID": "own"} if shared else {})
    monkeypatch.setattr(orthostrat, "get_world_size", lambda: len(devices))
    for rank, device in enumerate(devices):
        monkeypatch.setattr(orthostrat, "get_rank", rank.__int__)
        monkeypatch.setattr(orthostrat, "get_local_rank", rank.__int__)
        assert str(example.choose_device()) == device
    assert capsys.readouterr().out.count("--share-gpu") == notices


@both_examples
@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (1, "--dp 2 --mp 2 --pp 2", "need 8 ranks, but the job has 1"),
        (8, "--pp 2 --mp 3", "need 6 ranks, but the job has 8"),
        (3, "--pp 3", "pp=3 cannot split the 8 blocks evenly"),
        (5, "--mp 5", "mp=5 cannot split the 96 hidden units evenly"),
        (7, "", "dp=7 cannot split"),
        (4, "--dp 0", "dp=0 cannot split"),
        (4, "--dp -1", "dp=-1 cannot split"),
    ],
)
def test_impossible_degrees_are_refused(monkeypatch, capsys, name, ranks, flags, message):
    assert_refused(monkeypatch, capsys, name, ranks, flags, message)


@needs_torch
@pytest.mark.parametrize(
    ("name", "ranks", "flags", "message"),
    [
        ("train_moe", 4, "--pp 4", "pp=4 must divide the 2 blocks and 4 ranks"),
        ("train_moe", 4, "--ep 4", "ep=4 must divide the 8 experts and 2 ranks"),
        ("train_moe", 4, "--sp 0", "sp=0 must divide"),
        ("train_moe", 7, "", "dp=7 must divide"),
    ],
)
def test_degrees_must_suit_the_experts(monkeypatch, capsys, name, ranks, flags, message):
    assert_refused(monkeypatch, capsys, name, ranks, flags, message)


def assert_refused(monkeypatch, capsys, name, ranks, flags, message):
    monkeypatch.setattr(orthostrat, "get_world_size", lambda: ranks)
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        load(name).main()
    assert message in capsys.readouterr().err


@both_examples
@pytest.mark.parametrize(
    ("losses", "expected", "message"),
    [
        ([5, 4.0001, 3], [5, 4, 3], "differ"),
        ([5, math.nan, 3], [5, 4, 3], "differ"),
        ([5, 4, 5], [5, 4, 5], "did not fall"),
    ],
)
def test_wrong_losses_fail_the_script(name, losses, expected, message):
    with pytest.raises(SystemExit, match=message):
        load(name).compare(losses, expected)


def test_numpy_gradients_match_finite_differences():
    example, rng, step = load("train_numpy"), np.random.default_rng(0), 1e-6
    weights = {name: weight.astype(float) for name, weight in example.initial_weights().items()}
    batch = next(example.batches())[:32]
    _, grads = example.loss_and_grads(weights, batch)
    for name, weight in weights.items():
        direction = rng.normal(size=weight.shape)
        above, _ = example.loss_and_grads(weights | {name: weight + step * direction}, batch)
        below, _ = example.loss_and_grads(weights | {name: weight - step * direction}, batch)
        slope = (above - below) / (2 * step)
        assert np.vdot(grads[name], direction) == pytest.approx(slope, rel=1e-5), name


@pytest.mark.slow
def test_numpy_clips_some_steps_only(monkeypatch):
    """Always clipping would hide a gradient's wrong scale, and never clipping a wrong norm."""
    example, norms = load("train_numpy"), []
    update = example.update
    monkeypatch.setattr(example, "update", lambda *args: (norms.append(args[-1]), update(*args)))
    list(example.train_alone())
    assert min(norms[:-1]) < example.MAX_NORM < max(norms[:-1])


def test_survivors_reach_the_weights_of_one_process(tmp_path):
    command = ["-m", "orthostrat", "run", "-n", "4", "--keep-going", EXAMPLES / "survive.py"]
    (result,) = run_together([[sys.executable, *command]], clean_environ(), tmp_path)
    assert "lost [3], going on with [0, 1, 2]" in result.stdout
    assert result.stdout.count("has the weights of one process") == 3
    assert result.returncode == 128 + 9
