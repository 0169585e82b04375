"""A small torch model and its data, for tests that train without `torch.distributed`."""

import pytest

import orthostrat
from support.torch_jobs import torch

nn = torch.nn


@pytest.fixture(name="device")
def device_fixture(request):
    """Starts an orthostrat job, and makes new tensors on that device."""
    if request.param == "cuda":
        torch.cuda.set_device(orthostrat.get_local_rank() % torch.cuda.device_count())
        torch.set_default_device("cuda")
    orthostrat.init(timeout=60)
    return request.param


def layers(seed=0, count=4):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(count))).double()


def batch(rank, step=0):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * step + rank)).double()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]
