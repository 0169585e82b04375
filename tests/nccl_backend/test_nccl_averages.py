"""The kernels and the scratch of an integer average. test_conformance.py checks its results."""

import contextlib
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.devices import live, on_standin, sum_of_ones
from support.jobs import sync_ranks

import orthostrat
from orthostrat import _core

OUT_OF_MEMORY, JIT_COMPILER_NOT_FOUND = 2, 221
LARGEST = np.iinfo("int64").max


def test_nvidias_assembler_takes_the_kernels_for_its_oldest_and_newest_gpu(tmp_path):
    in_wheels = (path for entry in sys.path for path in Path(entry).glob("nvidia/*/bin/ptxas"))
    ptxas = next(in_wheels, None) or shutil.which("ptxas")
    if not ptxas:
        pytest.skip("needs ptxas (from nvidia-cuda-nvcc)")

    def run(*arguments):
        done = subprocess.run(
            [ptxas, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    [text] = re.findall(rb"\.version \d[^\0]*", Path(_core.__file__).read_bytes())
    (tmp_path / "average.ptx").write_bytes(text)
    targets = [int(number) for number in re.findall(r"'sm_(\d+)'", run("--help"))]
    for target in (min(targets), max(targets)):
        run("--warning-as-error", f"-arch=sm_{target}", "average.ptx", "-o", "average.cubin")
        binary = (tmp_path / "average.cubin").read_bytes()
        assert b"orthostrat_widen" in binary
        assert b"orthostrat_narrow" in binary


def capture(backend, step):
    """Returns functions that replay and destroy the graph."""
    if backend.name == "standin":
        with standin.capture(standin.Stream(backend.device)) as graph:
            step()
        return graph.launch, graph.destroy
    graph = backend.torch.cuda.CUDAGraph()
    with backend.torch.cuda.graph(graph):
        step()
    return graph.replay, graph.reset


@on_backends(2, only=["standin", "nccl"])
def test_a_first_average_in_a_capture_and_one_longer_than_the_grid(backend):
    group, rank = orthostrat.get_group(), orthostrat.get_rank()
    given, whole, own = (backend.tensor(np.full(n, LARGEST - 3 * rank)) for n in (6, 6, 3))
    # Sums of as many bytes as the averages' words connect NCCL.
    group.all_reduce(backend.tensor(np.zeros(12, "int64")))
    group.reduce_scatter(*(backend.tensor(np.zeros(n, "int64")) for n in (6, 12)))

    def step():
        group.all_reduce(given, "avg", out=whole)
        group.reduce_scatter(own, [whole[3:], given[:3]], "avg", sync_op=False).wait()

    replay, destroy = capture(backend, step)
    for top in (LARGEST, -LARGEST + 3):
        fresh = backend.tensor(np.full(6, top - 3 * rank))
        given.copy_from(fresh) if backend.name == "standin" else given.copy_(fresh)
        replay()
        average = top - 2 if top > 0 else top - 1
        assert backend.numpy(whole).tolist() == [average] * 6
        assert backend.numpy(own).tolist() == [average] * 3
    destroy()

    inputs = np.random.default_rng(0).integers(0, 256, (2, 1024 * 256 + 259), "uint8")
    tensor = backend.tensor(inputs[rank])
    group.all_reduce(tensor, "avg")
    np.testing.assert_array_equal(backend.numpy(tensor), inputs.sum(0) // 2)


@on_standin(2)
def test_the_kernels_are_loaded_once_for_each_device_as_it_connects(backend):
    rank, together = orthostrat.get_rank(), threading.Barrier(4)
    orthostrat.new_group([rank]).all_reduce(backend.tensor(np.ones(3, "int32")), "avg")
    assert standin.counters()["cuModuleLoadData"] == 0

    def average(index):
        group, device = orthostrat.new_group([0, 1], channel=str(index)), 2 * (index % 2) + rank
        # On a stream that two threads shared, the ranks could order their groups differently.
        with standin.Stream(device):
            tensor = standin.tensor(np.full(5, 200 + rank, "uint8"), device)
            group.connect(device)
            together.wait(30)
            assert standin.counters()["cuModuleLoadData"] == 2
            for _ in range(2):
                group.all_reduce(tensor, "avg", sync_op=False).wait()
            return tensor.numpy().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(average, range(4))) == [[200] * 5] * 4
    assert standin.counters()["cuModuleLoadData"] == 2
    assert "allocations" not in live()


@on_standin(2)
def test_a_failure_names_the_remedy_and_leaves_nothing_behind(backend):
    rank = orthostrat.get_rank()
    standin.plant_error("cuModuleLoadData", JIT_COMPILER_NOT_FOUND)
    backend.flavour = "interface"  # whose scratch is our own
    group = orthostrat.new_group([0, 1], channel="failing")
    sum_of_ones(backend, group)
    sync_ranks()
    if rank == 0:
        tensor = backend.tensor(np.full(5, 200, "uint8"))
        standin.plant_error("cuModuleLoadData", JIT_COMPILER_NOT_FOUND)
        with pytest.raises(orthostrat.BackendError, match=r"221.*integer avg.*ptxjitcompiler"):
            group.all_reduce(tensor, "avg")
        assert tensor.numpy().tolist() == [200] * 5
        assert "allocations" not in live()
    sync_ranks()
    tensor = backend.tensor(np.full(5, 200, "uint8"))
    orthostrat.get_group().all_reduce(tensor, "avg")
    assert tensor.numpy().tolist() == [200] * 5


@on_standin(2)
def test_a_lists_scratch_is_freed_when_copying_out_of_it_fails(backend):
    backend.flavour, group = "interface", orthostrat.get_group()
    tensor, *outs = (backend.tensor(np.ones(3, "int32")) for _ in range(3))
    sum_of_ones(backend, group)
    sync_ranks()
    if group.rank == 0:
        standin.plant_error("cuMemcpyDtoDAsync_v2", OUT_OF_MEMORY)
        with pytest.raises(orthostrat.BackendError, match="cuMemcpyDtoDAsync_v2 failed"):
            group.all_gather(outs[::-1], tensor)
    else:
        with contextlib.suppress(
            orthostrat.PeerLostError
        ):  # It may finish before the error arrives.
            group.all_gather(outs[::-1], tensor, sync_op=False).synchronize()
    group.close()
    assert "allocations" not in live()


@on_standin(1)
def test_a_misaligned_reduction_is_refused(backend):
    backend.flavour = "interface"
    interface = backend.tensor(np.zeros(2, "int32")).__cuda_array_interface__
    address = (whole := backend.tensor(np.zeros(4, "int32"))).__cuda_array_interface__["data"][0]
    odd = SimpleNamespace(__cuda_array_interface__=interface | {"data": (address + 1, False)})
    with pytest.raises(ValueError, match="tensor is not aligned to 4 bytes"):
        orthostrat.get_group().all_reduce(odd)
    orthostrat.get_group().broadcast(odd, 0)
    orthostrat.get_group().all_reduce(whole)
