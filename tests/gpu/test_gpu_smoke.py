"""The first stage of `make test-gpu`. If one of these fails, so would nearly every other test."""

import pytest
from support.devices import full, on_standin_and_gpus, only_value

import orthostrat
from orthostrat._cli.bench.patterns import DTYPES
from orthostrat._cli.doctor import versions
from orthostrat._cli.doctor.memory import GpuMemory, Tensor


@pytest.mark.gpus(2, timeout=30)
def test_nccl_sums_with_no_framework(record_property, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    orthostrat.init(timeout=20)
    memory, found = GpuMemory(orthostrat.get_local_rank()), versions.of_host()
    versions.add_device(found, memory)
    record_property("versions", found)
    world, dtype = orthostrat.get_group(), DTYPES["float32"]
    tensor = Tensor(memory, dtype, dtype.pack([1, world.rank + 1]))
    world.all_reduce(tensor, sync_op=False).synchronize()
    assert dtype.unpack(tensor.read()[0]) == (2, 3)


@on_standin_and_gpus(2, timeout=30)
def test_a_frameworks_tensors_are_summed_and_sent(backend):
    world = orthostrat.get_group()
    tensor = full(backend, world.rank + 1)
    world.all_reduce(tensor)
    assert only_value(tensor) == 3
    tensor = full(backend, 7 + world.rank)
    (world.recv if world.rank else world.send)(tensor)
    assert only_value(tensor) == 7
    orthostrat.verify()
