"""Runs one test on every backend.

    @on_backends(2, 4)
    def test_sum(backend):
        tensor = backend.tensor(np.ones(3, "float32"))
        orthostrat.get_group().all_reduce(tensor)
        assert backend.numpy(tensor)[0] == orthostrat.get_world_size()

"shm" is NumPy on shared memory. "standin" is our NCCL backend on the stand-in libraries, and any
rule that they see broken fails the test. "nccl" is torch on real GPUs.
"""

import gc
import importlib.util
import os

import ml_dtypes
import numpy as np
import pytest
import standin

import orthostrat

BACKENDS = ("shm", "standin", "nccl")
TIMEOUT = 60


class Host:
    name = reported_name = "shm"
    """`reported_name` is what `Group.backend_for` calls it."""
    on_device = False

    def tensor(self, array):
        """A copy of a NumPy array in this backend's memory. It has slices and `reshape`."""
        return np.array(array, order="C")

    def numpy(self, tensor):
        """A copy on the host, taken behind the work on the current stream."""
        return tensor.copy()

    def finish(self):
        pass


class StandIn:
    name, reported_name = "standin", "nccl"
    on_device = True
    flavours = standin.FLAVOURS

    def __init__(self, version):
        standin.load(version)
        self.device = int(os.environ["LOCAL_RANK"])
        self.flavour = "exchange"

    def tensor(self, array):
        return standin.tensor(array, self.device, self.flavour)

    def numpy(self, tensor):
        return tensor.numpy()

    def finish(self):
        orthostrat.shutdown()
        gc.collect()
        assert standin.violations() == []


class Gpu:
    name = reported_name = "nccl"
    on_device = True
    flavours = tuple(filter(importlib.util.find_spec, ("torch", "cupy")))

    def __init__(self):
        self.flavour = "torch"
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this build of torch cannot use the GPU")
        self.device = int(os.environ["LOCAL_RANK"]) % self.torch.cuda.device_count()
        self.torch.cuda.set_device(self.device)

    # Both go through bytes, as torch converts neither bfloat16 nor float8 to or from NumPy.
    def tensor(self, array):
        array = np.array(array, order="C")
        if self.flavour == "cupy":
            return importlib.import_module("cupy").asarray(array)
        dtype = getattr(self.torch, array.dtype.name)
        tensor = self.torch.empty(array.shape, dtype=dtype, device="cuda")
        if array.size:
            raw = self.torch.from_numpy(array.reshape(-1).view("uint8"))
            tensor.view(-1).view(self.torch.uint8).copy_(raw)
        return tensor

    def numpy(self, tensor):
        if not isinstance(tensor, self.torch.Tensor):
            return tensor.get()
        name = str(tensor.dtype).removeprefix("torch.")
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        if not tensor.numel():
            return np.empty(tuple(tensor.shape), dtype)
        raw = tensor.detach().reshape(-1).view(self.torch.uint8).cpu().numpy()
        return raw.view(dtype).reshape(tuple(tensor.shape))

    def finish(self):
        self.torch.cuda.synchronize()


def on_backends(*sizes, only=BACKENDS, versions=(None,), on_gpus=(), slow=(), **options):
    """Parametrises the `backend` fixture, with a job of each size on each backend.

    `versions` are the NCCL releases that the stand-in plays, such as "2.14.3"; None is that of
    nccl.h. A dict gives each release sizes of its own, and `on_gpus` gives real GPUs theirs. `slow`
    lists the ids of the cases that get that mark, such as "shm-4". `options`, such as `may_die`, go
    to the `ranks` or `gpus` mark.
    """
    cases = []
    played = versions if isinstance(versions, dict) else dict.fromkeys(versions, sizes)
    for name in only:
        mark = pytest.mark.gpus if name == "nccl" else pytest.mark.ranks
        reason = standin.skip_reason() if name == "standin" else None
        skips = [pytest.mark.skip(reason=reason)] if reason else []
        real = on_gpus if name == "nccl" and on_gpus else sizes
        for version, its_sizes in played.items() if name == "standin" else [(None, real)]:
            for size in its_sizes:
                label = f"{name}{version or ''}-{size}"
                marks = [mark(size, **options), *skips, *[pytest.mark.slow] * (label in slow)]
                cases.append(pytest.param((name, version), marks=marks, id=label))
    assert set(slow) <= {case.id for case in cases}, f"{slow} names a case that does not exist"
    return pytest.mark.parametrize("backend", cases, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """The job has not started yet, so the test may call `init`."""
    name, version = request.param
    monkeypatch.setenv("ORTHOSTRAT_TIMEOUT", str(TIMEOUT))
    chosen = StandIn(version) if name == "standin" else Gpu() if name == "nccl" else Host()
    yield chosen
    chosen.finish()
