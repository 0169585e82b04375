"""Helpers for tests of the `torch.distributed` backend."""

import importlib
import os
from datetime import timedelta

import pytest

from support.jobs import wait_for_ranks

torch = pytest.importorskip("torch", reason="torch is not installed")
dist = torch.distributed
# Ranks are forked with these loaded, which would otherwise take each of them seconds.
for module in ("torch._dynamo", "torch.distributed.tensor", "orthostrat.torch"):
    importlib.import_module(module)

TIMEOUT = timedelta(seconds=60)


def on_devices(*sizes, gpu_size=2, slow=()):
    """Parametrises the `device` fixture: jobs of these sizes on CPUs, and one on GPUs.

    `slow` lists the sizes on CPUs that get that mark.
    """
    cases = [
        pytest.param(
            "cpu", marks=[pytest.mark.ranks(n), *[pytest.mark.slow] * (n in slow)], id=f"cpu-{n}"
        )
        for n in sizes
    ]
    cases.append(pytest.param("cuda", marks=pytest.mark.gpus(gpu_size), id=f"cuda-{gpu_size}"))
    return pytest.mark.parametrize("device", cases, indirect=True)


@pytest.fixture(name="device")
def device_fixture(request):
    """Initialises torch.distributed on orthostrat, and makes new tensors on that device."""
    kind = getattr(request, "param", "cpu")
    if kind == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("this build of torch cannot use the GPU")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.set_default_device("cuda")
    dist.init_process_group("orthostrat", timeout=TIMEOUT)
    yield kind
    if dist.is_initialized():
        dist.destroy_process_group()


def wait_for_rank_0(folder):
    """Waits outside any call, where a timeout on rank 0 blames this rank and finds no deadlock."""
    folder.mkdir(exist_ok=True)
    (folder / f"done{dist.get_rank()}").touch()
    wait_for_ranks(folder, [0])


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
