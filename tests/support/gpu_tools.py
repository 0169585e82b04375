"""Streams, graphs and slow kernels of the frameworks that are installed, behind one interface."""

import importlib

from support.backends import Gpu
from support.devices import each_flavour, full

# About 0.1 s: long enough that work which fails to wait for it runs first.
CYCLES = 200_000_000


class Torch:
    def __init__(self):
        self.cuda = importlib.import_module("torch").cuda

    def new_stream(self):
        return self.cuda.Stream()

    def using(self, stream):
        return self.cuda.stream(stream)

    def is_idle(self, stream):
        return stream.query()

    def stall(self):
        """Keeps the current stream busy for a while."""
        self.cuda._sleep(CYCLES)

    def capture(self, step):
        """Returns a function that replays `step`, and owns the graph."""
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph):
            step()
        return graph.replay


class CuPy:
    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        loop = f"for (long long start = clock64(); clock64() - start < {CYCLES};);"
        self.kernel = self.cupy.RawKernel(f'extern "C" __global__ void s() {{ {loop} }}', "s")

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def is_idle(self, stream):
        return stream.done

    def stall(self):
        self.kernel((1,), (1,), ())

    def capture(self, step):
        with self.new_stream() as stream:
            stream.begin_capture()
            step()
            return stream.end_capture().launch


def each_framework(backend: Gpu):
    """Also makes `backend.tensor` give that framework's tensors."""
    for flavour in each_flavour(backend):
        framework = {"torch": Torch, "cupy": CuPy}[flavour]()
        # Loading a kernel waits for the whole device, which would hide a missing order.
        framework.stall()
        tensor = full(backend, 0)
        tensor += 1
        backend.finish()
        yield framework
