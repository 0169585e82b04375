"""What only a newer NCCL or GPU has: 8-bit reductions, and initialising from several ids."""

import ml_dtypes
import numpy as np
import pytest
import standin
from support.devices import OLDEST_AND_NEWEST, on_standin, on_standin_and_gpus, sum_of_ones

import orthostrat
from orthostrat import BackendError, nccl

FLOAT8 = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)


def has_float8(backend):
    if backend.name == "standin":
        return nccl.version() >= 22400
    return nccl.version() >= 22400 and backend.torch.cuda.get_device_capability() >= (9, 0)


@on_standin_and_gpus(2, versions=OLDEST_AND_NEWEST)
def test_float8_is_reduced_where_nccl_can_and_is_refused_elsewhere(backend):
    world = orthostrat.get_group()
    inputs = np.array([[1, -3, 0.5], [3, 1, 2.5]])
    results = {"sum": [4, -2, 3], "avg": [2, -1, 1.5], "prod": [3, -3, 1.25]}
    results |= {"max": [3, 1, 2.5], "min": [1, -3, 0.5]}
    for dtype in FLOAT8:
        for op, expected in results.items():
            tensor = backend.tensor(inputs[world.rank].astype(dtype))
            if has_float8(backend):
                world.all_reduce(tensor, op)
                assert backend.numpy(tensor).astype(float).tolist() == expected
            else:
                with pytest.raises(BackendError, match=r"needs NCCL 2\.24 and .* capability 9\.0"):
                    world.all_reduce(tensor, op)
        with pytest.raises(ValueError, match="only by a collective on CUDA tensors"):
            world.all_reduce(inputs[0].astype(dtype))
    assert sum_of_ones(backend, world) == 2


@on_standin(2)
def test_float8_is_refused_on_an_older_gpu_and_in_nccls_unknown_formats(backend):
    world = orthostrat.get_group()
    with pytest.raises(ValueError, match="float8_e4m3fnuz cannot be reduced"):
        world.all_reduce(backend.tensor(np.ones(2, ml_dtypes.float8_e4m3fnuz)))
    standin.set_capability(89)
    with pytest.raises(BackendError, match=r"capability 9\.0, but .* has 8\.9"):
        world.all_reduce(backend.tensor(np.ones(2, FLOAT8[0])))
    assert sum_of_ones(backend, world) == 2


@on_standin(3, versions=OLDEST_AND_NEWEST)
@pytest.mark.parametrize(("ranks_per_id", "makers"), [("2", [0, 2]), ("", [0])])
def test_a_large_group_on_several_hosts_initialises_from_several_ids(
    backend, monkeypatch, simulate_hosts, ranks_per_id, makers
):
    rank = simulate_hosts("aab")
    monkeypatch.setenv("ORTHOSTRAT_NCCL_RANKS_PER_ID", ranks_per_id)
    assert sum_of_ones(backend, orthostrat.get_group()) == 3
    makers = makers if nccl.version() >= 22300 else [0]
    assert standin.counters()["ncclGetUniqueId"] == (rank in makers)
    assert standin.counters()["ncclCommInitRankScalable"] == (len(makers) > 1)


@on_standin(1)
def test_a_bad_number_of_ranks_per_id_is_refused(backend, monkeypatch):
    for text in ("0", "-1", "many", "2x", str(2**31)):
        monkeypatch.setenv("ORTHOSTRAT_NCCL_RANKS_PER_ID", text)
        with pytest.raises(ValueError, match=f"must be a positive integer, not '{text}'"):
            nccl.version()
