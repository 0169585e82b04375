"""Each library's fastest way to make each call, with all that can be done beforehand done.

A broadcast's root goes round the ranks, and a send is answered by one back, as in the Intel MPI
Benchmarks. So every operation depends on the one before, and moves bytes that have just changed.
"""

import atexit
import ctypes
import importlib.util
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import deepspeed_build
from common.comparison import Work, import_copy

Array = NDArray[Any]
Call = Callable[[], object]


class Step(NamedTuple):
    """The calls that make the shortest series of operations which can be repeated."""

    calls: list[Call]
    operations: int = 1
    repeat: Callable[[int], object] | None = None
    """In place of `calls`: runs that many operations without coming back to Python."""


class Library:
    rank: int
    size: int
    communicates = True

    def bind(self, work: Work, tensor: Array, out: Array) -> Step:
        given = self.wrap(work, tensor), self.wrap(work, out)
        if work.collective == "broadcast":
            series = [("broadcast", root) for root in range(self.size)]
        elif work.collective == "send_recv":
            series = [(name, self.rank ^ 1) for name in ("send", "recv")][
                :: -1 if self.rank % 2 else 1
            ]
        else:
            series = [(work.collective, 0)]
        calls = [call for name, other in series for call in self.calls(work, name, *given, other)]
        return Step(calls, len(series))

    def wrap(self, work: Work, array: Array) -> Any:
        if work.form != "torch":
            return array
        import torch

        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, work.dtype))

    def calls(self, work: Work, name: str, tensor: Any, out: Any, other: int) -> list[Call]:
        """`other` is the root or the peer."""
        raise NotImplementedError

    def share(self, size: int) -> Array:
        raise NotImplementedError


class Ours(Library):
    def __init__(self, backend: str | None = None, check: bool | None = None) -> None:
        import orthostrat

        orthostrat.init(backend, check=check)
        self.world = orthostrat.get_group()
        self.rank, self.size = self.world.rank, self.world.nranks

    def calls(self, work: Work, name: str, tensor: Any, out: Any, other: int) -> list[Call]:
        method = getattr(self.world, name)
        if name in ("broadcast", "send", "recv"):
            return [partial(method, tensor, other)]
        return [partial(method, tensor) if name == "all_reduce" else partial(method, out, tensor)]

    def share(self, size: int) -> Array:
        import orthostrat

        return np.from_dlpack(orthostrat.shared_zeros(size, "uint8"))


class Torch(Library):
    def __init__(self, backend: str) -> None:
        import torch.distributed as dist

        if backend == "orthostrat":
            import orthostrat.torch  # noqa: F401  So that a build in place will do.
        dist.init_process_group(backend)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def wrap(self, work: Work, array: Array) -> Any:
        return super().wrap(work._replace(form="torch"), array)

    def calls(self, work: Work, name: str, tensor: Any, out: Any, other: int) -> list[Call]:
        import torch.distributed as dist

        call: dict[str, Call] = {
            "all_reduce": partial(dist.all_reduce, tensor),
            "all_gather": partial(dist.all_gather_single, out, tensor),
            "reduce_scatter": partial(dist.reduce_scatter_single, out, tensor),
            "all_to_all": partial(dist.all_to_all_single, out, tensor),
            "broadcast": partial(dist.broadcast, tensor, other),
            "send": partial(dist.send, tensor, other),
            "recv": partial(dist.recv, tensor, other),
        }
        return [call[name]]


class TorchDoingNothing(Torch):
    """The floor for a backend in Python: what torch.distributed itself spends on an all-reduce."""

    communicates = False

    def __init__(self) -> None:
        import torch.distributed as dist

        class Ready(dist.Work):
            def wait(self, timeout: object = None) -> bool:
                return True

        class Nothing(dist.ProcessGroup):
            def allreduce(self, tensors: object, options: object) -> dist.Work:
                return ready

        ready = Ready()
        dist.Backend.register_backend(
            "nothing", lambda _store, rank, size, _timeout: Nothing(rank, size), devices=["cpu"]
        )
        super().__init__("nothing")


class DeepSpeed(Ours):
    """The operator that its `inference_all_reduce` ends in. orthostrat only starts the ranks."""

    def __init__(self) -> None:
        import torch

        super().__init__()
        spec = importlib.util.spec_from_file_location(deepspeed_build.NAME, os.environ["OPERATOR"])
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
        # It names its shared memory after the address and the port, and never removes it.
        name = self.world.broadcast_object(f"benchmark{os.getpid()}", 0)
        os.environ.update(LOCAL_SIZE=str(self.size), MASTER_ADDR=name, MASTER_PORT="0")
        try:
            extension.initialize(self.size, self.rank)
            self.world.barrier()
        finally:
            for path in Path("/dev/shm").glob(f"deepspeed_*_{name}_0_{self.rank}"):
                path.unlink()
        self.all_reduce = torch.ops.deepspeed.inference_all_reduce_.default

    def bind(self, work: Work, tensor: Array, out: Array) -> Step:
        return Step([partial(self.all_reduce, self.wrap(work._replace(form="torch"), tensor))])


class Mpi(Library):
    """Its forms are "plain", "persistent", "nonblocking" and "torch"."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

    def wrap(self, work: Work, array: Array) -> Any:
        from mpi4py import MPI

        # mpi4py takes its own buffers sooner than arrays.
        return [super().wrap(work, array) if work.form == "torch" else MPI.buffer(array), MPI.FLOAT]

    def calls(self, work: Work, name: str, tensor: Any, out: Any, other: int) -> list[Call]:
        from mpi4py import MPI

        method, *arguments = {
            "all_reduce": ("Allreduce", MPI.IN_PLACE, tensor, MPI.SUM),
            "all_gather": ("Allgather", tensor, out),
            "reduce_scatter": ("Reduce_scatter_block", tensor, out, MPI.SUM),
            "all_to_all": ("Alltoall", tensor, out),
            "broadcast": ("Bcast", tensor, other),
            "send": ("Send", tensor, other),
            "recv": ("Recv", tensor, other),
        }[name]
        if work.form == "persistent":
            request = getattr(MPI.COMM_WORLD, f"{method}_init")(*arguments)
            atexit.register(request.Free)
            return [request.Start, request.Wait]
        if work.form == "nonblocking":
            start = partial(getattr(MPI.COMM_WORLD, f"I{method.lower()}"), *arguments)
            return [lambda: start().Wait()]
        return [partial(getattr(MPI.COMM_WORLD, method), *arguments)]


class OursOnMpi(Ours):
    """With the form "unchecked", the call is that of a second copy of the package, whose job has
    check=False. With "nonblocking" it is mpi4py's. All are in the same process."""

    def __init__(self) -> None:
        self.mpi = Mpi()
        super().__init__("mpi")
        self.folder = tempfile.TemporaryDirectory()  # Kept, as some modules load at first use.
        shutil.copytree(sys.modules["orthostrat"].__path__[0], f"{self.folder.name}/orthostrat")
        import_copy(Path(self.folder.name), "unchecked")
        self.unchecked = Ours("mpi", check=False)

    def bind(self, work: Work, tensor: Array, out: Array) -> Step:
        others = {"nonblocking": self.mpi, "unchecked": self.unchecked}
        return others.get(work.form, super()).bind(work, tensor, out)


class BareLoop(Ours):
    """bare_loop.c. orthostrat only tells the ranks where its memory is."""

    def __init__(self) -> None:
        super().__init__()
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name("bare_loop.c"), f"{folder}/bare_loop.so"
            flags = ["-O3", "-march=native", "-shared", "-fPIC"]
            subprocess.run(["cc", *flags, source, "-o", built], check=True)
            self.code = ctypes.CDLL(built)
        descriptor = ctypes.CDLL(None).memfd_create(b"bare loop", 0)  # Conda's os lacks it.
        os.ftruncate(descriptor, self.code.bare_bytes(self.size))
        path = self.world.broadcast_object(f"/proc/{os.getpid()}/fd/{descriptor}", 0)
        self.memory = mmap.mmap(os.open(path, os.O_RDWR), 0)
        cpus = set().union(*self.world.all_gather_object(os.sched_getaffinity(0)))
        address = ctypes.byref(ctypes.c_char.from_buffer(self.memory))
        self.code.bare_join(address, self.rank, self.size, self.size > len(cpus))

    def bind(self, work: Work, tensor: Array, out: Array) -> Step:
        data, count = ctypes.c_void_p(tensor.ctypes.data), ctypes.c_size_t(tensor.size)
        return Step([], repeat=partial(self.code.bare_all_reduce, data, count))


LIBRARIES: dict[str, Callable[[], Library]] = {
    "orthostrat": Ours,
    "through-torch": partial(Torch, "orthostrat"),
    "on-mpi": OursOnMpi,
    "unchecked": partial(Ours, check=False),
    "gloo": partial(Torch, "gloo"),
    "nothing": TorchDoingNothing,
    "deepspeed": DeepSpeed,
    "mpi": Mpi,
    "bare": BareLoop,
}
