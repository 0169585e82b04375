"""What torch's NCCL backend offers beyond the collectives.

On the stand-in the tensors are not torch's, so those tests reach no copy for strides or aliases.
"""

from datetime import timedelta
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import standin
from support.devices import OLDEST_AND_NEWEST, full, on_standin, only_value
from support.torch_jobs import assert_equal, device_fixture, dist, on_devices, torch  # noqa: F401

import orthostrat
from orthostrat.torch import _process_group
from orthostrat.torch._nccl.scaled_sum import ScaledSum


@pytest.fixture
def start(backend, monkeypatch):
    # A build of torch for CUDA has loaded the real NCCL, which would be preferred.
    monkeypatch.setenv("ORTHOSTRAT_NCCL_LIBRARY", str(standin.libraries.loaded().paths.nccl))
    for name, value in {"is_sparse": False, "is_cuda": True}.items():
        monkeypatch.setattr(standin.Tensor, name, value, raising=False)
    monkeypatch.setattr(standin.Tensor, "is_floating_point", lambda _: True, raising=False)
    monkeypatch.setattr(_process_group, "only", lambda tensor: tensor)
    monkeypatch.setattr(_process_group, "may_share_elements", lambda _: False)
    monkeypatch.setattr(_process_group, "separate_calls", lambda _, inputs: inputs)

    def start(**options):
        dist.init_process_group("orthostrat", timeout=timedelta(seconds=30), **options)
        return dist.group.WORLD

    yield start
    dist.destroy_process_group()


def options(op=dist.ReduceOp.SUM, *, is_async=False):
    return mock.Mock(reduceOp=op, asyncOp=is_async, timeout=timedelta(0))


def count(name):
    return standin.counters()[name]


def check_coalescing(backend, world):
    rank = world.rank()
    for is_async in (False, True):
        parts = [full(backend, rank + size, size) for size in (1, 2, 3)]
        wholes = [full(backend, 0, 2 * size) for size in (1, 2, 3)]
        for call, arguments in [
            (world.allreduce_coalesced, [parts]),
            (world.all_gather_single_coalesced, [wholes, parts]),
            (world.reduce_scatter_single_coalesced, [parts, wholes]),
        ]:
            groups = count("ncclGroupEnd")
            call(*arguments, options(is_async=is_async)).wait()
            assert count("ncclGroupEnd") - groups in (1, 2)  # The second is a comparison.
        assert [only_value(part) for part in parts] == [6, 10, 14]

    # Calls that write the same memory cannot be in one group.
    groups = count("ncclGroupEnd")
    world.all_gather_single_coalesced([wholes[0]] * 3, [parts[0]] * 3, options()).wait()
    assert (only_value(wholes[0]), count("ncclGroupEnd") - groups) == (6, 3)


def check_premultiplying(backend, world):
    rank = world.rank()
    op = dist._make_nccl_premul_sum(rank + 0.5)
    for dtype in ("float16", ml_dtypes.bfloat16, "float32", "float64"):
        whole, part = (backend.tensor(np.full(size, 2 + rank, dtype)) for size in (4, 2))
        world.reduce_scatter_single(part, whole, options(op))
        assert (only_value(part), only_value(whole)) == (5.5, 2 + rank)
        world.allreduce_coalesced([whole, part], options(op, is_async=True)).wait()
        assert (only_value(part), only_value(whole)) == (11, 5.5)
    assert (count("ncclRedOpCreatePreMulSum"), count("operators")) == (12, 0)


@on_standin(2, versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-2"])
def test_coalesced_calls_are_one_group_and_nccl_premultiplies(backend, start):
    world = start()
    check_coalescing(backend, world)
    check_premultiplying(backend, world)
    orthostrat.verify()


@pytest.mark.slow
@on_standin(2)
def test_members_that_coalesce_or_premultiply_differently_are_a_mismatch(backend, start):
    rank = start().rank()
    standin.ignore_mismatches()
    tensors = [backend.tensor(np.ones(2)) for _ in range(2)]

    def coalesce_on_one(group):
        for together in [tensors] if rank else [tensors[:1], tensors[1:]]:
            group.allreduce_coalesced(together, options())

    def premultiply_on_one(group):
        op = dist._make_nccl_premul_sum(2.0) if rank else dist.ReduceOp.SUM
        group.allreduce(tensors[0], options(op))

    for call in (coalesce_on_one, premultiply_on_one):
        group = dist.new_group()
        for _ in range(4):
            group.allreduce(tensors[0], options())
        with pytest.raises(orthostrat.MismatchError, match="on coalescing or PREMUL_SUM"):
            call(group), orthostrat.verify()
        orthostrat.regroup()


@pytest.mark.parametrize(
    ("dtype", "factor", "is_exact"),
    [
        ("bfloat16", 0.125, True),
        ("bfloat16", 1 / 3, False),
        ("float16", 1 / 3, False),
        ("float16", 1e6, False),
        ("float32", 1 / 3, True),
        ("float8_e5m2", 1.0, False),
    ],
)
def test_nccl_gets_no_factor_that_it_would_round(dtype, factor, is_exact):
    dtype = getattr(torch, dtype)
    scalar = ScaledSum(factor, mock.Mock(dtype=dtype, is_cuda=True)).nccl_scalar
    expected = bytes(torch.tensor([factor]).to(dtype).view(torch.uint8).tolist())
    assert scalar == (expected if is_exact else None)


class Pool:
    """What a backend sees of a `torch.cuda.MemPool`."""

    def __init__(self):
        self.tensors = []

    def snapshot(self):
        return [
            {"address": each.pointer, "total_size": each.nbytes, "device": each.device}
            for each in self.tensors
        ]


@pytest.mark.slow
@on_standin(2)
def test_a_device_id_connects_at_once_and_pools_are_registered(backend, start, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    device = torch.device("cuda", backend.device)
    with (
        mock.patch("torch.accelerator.current_accelerator", return_value=device),
        mock.patch("torch.accelerator.device_count", return_value=8),
    ):
        world = start(device_id=device)
    assert (world.bound_device_id, count("communicators")) == (device, 1)
    group = dist.new_group()
    assert (group.bound_device_id, count("communicators")) == (device, 2)

    # As Megatron does around each block in which it allocates.
    pool, theirs = Pool(), group._get_backend(device)
    assert not theirs.supports_tensor_alloc(device)
    with pytest.raises(RuntimeError, match="not registered"):
        theirs.deregister_mem_pool(pool)
    for segments in (1, 2):
        pool.tensors.append(full(backend, 1))
        for _ in range(2):
            theirs.register_mem_pool(pool, symm=True)
            assert count("registrations") == segments
        group.allreduce(pool.tensors[-1], options())
        theirs.deregister_mem_pool(pool)
        assert (only_value(pool.tensors[-1]), count("registrations")) == (2, 0)


@on_devices()
def test_torchs_own_pool_is_registered(device):
    theirs = dist.group.WORLD._get_backend(torch.device(device))
    pool = torch.cuda.MemPool(theirs.mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        whole = torch.zeros(2, 1 << 20)
    theirs.register_mem_pool(pool, symm=True)
    whole[dist.get_rank()] = dist.get_rank() + 1
    dist.all_gather_into_tensor(whole.view(-1), whole[dist.get_rank()])
    dist.all_reduce(whole)
    theirs.deregister_mem_pool(pool)
    assert_equal(whole, torch.tensor([[2.0], [4.0]]).expand_as(whole))
