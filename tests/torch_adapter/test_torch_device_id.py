"""A `device_id` connects a process group when it is made."""

from unittest import mock

import pytest
import standin
from support.devices import on_standin
from support.torch_jobs import dist, torch


@on_standin(2)
@pytest.mark.parametrize(
    ("name", "is_bound", "connects"),
    [
        ("orthostrat", True, True),
        pytest.param("orthostrat", False, False, marks=pytest.mark.slow),
        pytest.param("cpu:gloo,cuda:orthostrat", True, True, marks=pytest.mark.slow),
        pytest.param("cpu:orthostrat,cuda:gloo", True, False, marks=pytest.mark.slow),
    ],
)
def test_only_a_bound_group_that_carries_cuda_tensors_connects_at_once(
    backend, monkeypatch, name, is_bound, connects
):
    # A build of torch for CUDA has loaded the real NCCL, which would be preferred.
    monkeypatch.setenv("ORTHOSTRAT_NCCL_LIBRARY", str(standin.libraries.loaded().paths.nccl))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gpu = torch.device("cuda", backend.device)
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch.multiple(
            "torch.accelerator", current_accelerator=lambda **_: gpu, device_count=lambda: 2
        ),
    ):
        dist.init_process_group(name, device_id=gpu if is_bound else None)
        assert standin.counters()["communicators_made"] == connects
        dist.new_group()
        assert standin.counters()["communicators_made"] == 2 * connects
    dist.destroy_process_group()
