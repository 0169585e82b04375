"""Each recipe of docs/tools.md runs as it is written, and gives the losses that Gloo gives."""

import ast
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.hosts import INTERFACE, two_hosts
from support.paths import DOCS
from support.processes import clean_environ, loopback_only, run_together

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized("reaches no more of the C")]

PREFIX = Path(f"{sys.prefix}-tools")
PYTHON = PREFIX / "bin/python"
EXTENSIONS = PREFIX / "extensions"
# The first run compiles every module of these packages, and DeepSpeed's extension.
DEADLINE = 900

PAGE = (DOCS / "tools.md").read_text("utf-8")
RECIPES = {
    re.search(r"\w+\.py", script)[0]: script
    for script in re.findall(r"^```python\n(.*?)^```$", PAGE, re.M | re.S)
}
(ON_TWO_HOSTS,) = re.findall(r"^.* torchrun --nnodes 2 .*$", PAGE, re.M)
SWITCHES = ("--torch-backend", "ORTHOSTRAT_TORCH_BACKEND=1")
# The environment borrows these packages, and so lacks their commands.
COMMANDS = {
    "python": [PYTHON],
    "orthostrat": [PYTHON, "-m", "orthostrat"],
    "torchrun": [PYTHON, "-m", "torch.distributed.run"],
}


def python(program):
    return subprocess.run([PYTHON, "-c", program], capture_output=True, text=True, timeout=DEADLINE)


@functools.cache
def download(model):
    """Returns the error, if any. The jobs have no network, and read the model from the cache."""
    files = ["*.json", "*.txt", "model.safetensors"]
    call = f"snapshot_download({model!r}, allow_patterns={files})"
    result = python(f"from huggingface_hub import snapshot_download; {call}")
    return result.stderr.strip()[-500:] if result.returncode else None


def require_what_it_uses(script):
    if not PYTHON.exists():
        pytest.skip(f"there is no {PREFIX}; `make test ALL=1` makes it")
    for package in set(re.findall(r"^(?:import|from) (\w+)", script, re.M)):
        if python(f"import importlib.util as u; assert u.find_spec({package!r})").returncode:
            pytest.skip(f"{package} is not installed in {PREFIX}")
    for model in re.findall(r'^name = "(.*)"', script, re.M):
        if error := download(model):
            pytest.skip(f"cannot download {model}: {error}")


def command(line, on_orthostrat):
    words = [word for word in line.split() if on_orthostrat or word not in SWITCHES]
    return ["env", *(part for word in words for part in COMMANDS.get(word, [word]))]


def environ(interface, records):
    return clean_environ() | {
        "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}",
        "TORCH_EXTENSIONS_DIR": str(EXTENSIONS),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "ORTHOSTRAT_RECORD_DIR": str(records),
    }


def losses_of(results):
    for result in results:
        assert result.returncode == 0, result.stdout + result.stderr
    (losses,) = re.findall(r"losses: (\[.*\])", "".join(result.stdout for result in results))
    return ast.literal_eval(losses)


def ranks_that_reduced(records):
    """A tool that does not see the other ranks trains alone, and equally on any backend."""
    ranks = []
    for path in records.glob("*.jsonl"):
        header, *lines = map(json.loads, path.read_text("utf-8").splitlines())
        if any("reduce" in line["call"] for line in lines if line["line"] == "call"):
            ranks.append(header["rank"])
    return sorted(ranks)


def assert_same_losses(run, size, tmp_path):
    """`run(on_orthostrat, records)` returns the job's CompletedProcesses."""
    expected = losses_of(run(False, tmp_path / "gloo"))
    losses = losses_of(run(True, tmp_path / "ours"))
    assert ranks_that_reduced(tmp_path / "gloo") == []
    assert ranks_that_reduced(tmp_path / "ours") == list(range(size))
    assert len(set(expected)) >= 3
    difference = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
    print(f"The losses {losses} differ from Gloo's by at most {difference:.2g}")
    # A sum of two numbers does not depend on their order.
    assert losses == (expected if size == 2 else pytest.approx(expected, rel=1e-5))


def cases():
    for name, script in RECIPES.items():
        line = script.partition("\n")[0].removeprefix("# ")
        yield pytest.param(name, line, id=name)
        if name == "zero.py":
            for stage in "12":
                yield pytest.param(name, line.removesuffix("3") + stage, id=f"{name}-{stage}")
        if name == "lit.py":
            line = line.replace("python", "torchrun --standalone --nproc-per-node 2")
            yield pytest.param(name, line, id=f"{name}-torchrun")


@pytest.mark.parametrize(("name", "line"), list(cases()))
def test_on_one_host(name, line, tmp_path):
    require_what_it_uses(RECIPES[name])
    (tmp_path / name).write_text(RECIPES[name], "utf-8")
    # torch would wait for ever for the lock of a build that was killed.
    for lock in EXTENSIONS.glob("*/lock"):
        lock.unlink()

    def run(on_orthostrat, records):
        # Any group that is left to Gloo fails to find this interface.
        variables = environ("missing" if on_orthostrat else "lo", records)
        job = [*loopback_only(), *command(line, on_orthostrat)]
        return run_together([job], variables, tmp_path, DEADLINE)

    size = int(re.search(r"(?:-n |devices=)(\d+)", RECIPES[name])[1])
    assert_same_losses(run, size, tmp_path)


def test_trainer_on_two_hosts_without_mpi(tmp_path):
    require_what_it_uses(RECIPES["trainer.py"])
    assert python("import mpi4py").returncode != 0
    with two_hosts() as hosts:
        (hosts.directory / "trainer.py").write_text(RECIPES["trainer.py"], "utf-8")

        def run(on_orthostrat, records):
            return hosts.run(
                lambda index: command(ON_TWO_HOSTS.replace("$N", str(index)), on_orthostrat),
                environ(INTERFACE, records),
                DEADLINE,
            )

        assert_same_losses(run, 4, tmp_path)
