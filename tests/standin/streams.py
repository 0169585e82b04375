"""Streams, each thread's current stream, and graphs."""

import contextlib
import ctypes
import os
import threading

from standin.libraries import context, create, driver, loaded, own

_NOT_READY = 600
_DISABLE_TIMING = 2

host_function = ctypes.CFUNCTYPE(None)


class _Entered(threading.local):
    def __init__(self):
        self.streams = []


_entered = _Entered()


class Stream:
    """A stream that, like those of torch's pool, lasts as long as the process."""

    def __init__(self, device=0, blocking=False, *, handle=None):
        if handle is None:
            with context(device):
                handle = create("cuStreamCreate", not blocking)
            own["streams"] += 1
        self.device = device
        self.handle = self.cuda_stream = handle

    def __cuda_stream__(self):
        return 0, self.handle

    def __enter__(self):
        _entered.streams.append(self)
        self._publish()
        return self

    def __exit__(self, *exception):
        _entered.streams.pop()
        self._publish()

    def _publish(self):
        loaded().dlpack.standin_set_current_stream(self.device, current_stream(self.device).handle)

    def call(self, name, *arguments):
        """Calls a driver function whose last argument is the stream."""
        with context(self.device):
            driver(name, *arguments, self.handle)

    def synchronize(self):
        self.call("cuStreamSynchronize")

    def done(self):
        with context(self.device):
            result = loaded().cuda.cuStreamQuery(self.handle)
        if result not in (0, _NOT_READY):
            raise RuntimeError(f"cuStreamQuery failed with CUDA error {result}")
        return result == 0

    def capturing(self):
        status = ctypes.c_int()
        with context(self.device):
            result = loaded().cuda.cuStreamIsCapturing(self.handle, ctypes.byref(status))
        return bool(result or status.value)

    def wait_stream(self, other):
        with context(other.device):
            event = create("cuEventCreate", _DISABLE_TIMING)
            driver("cuEventRecord", event, other.handle)
            try:
                with context(self.device):
                    driver("cuStreamWaitEvent", self.handle, event, 0)
            finally:
                driver("cuEventDestroy_v2", event)

    def _launch(self, function, argument):
        with context(self.device):
            driver("cuLaunchHostFunc", self.handle, function, argument)

    def run(self, function):
        """Queues a `host_function`, which must outlive its runs."""
        self._launch(function, None)

    def delay(self, seconds):
        self._launch(loaded().cuda.standin_sleep, round(seconds * 1e6))

    @contextlib.contextmanager
    def held(self):
        reading, writing = os.pipe()
        try:
            self._launch(loaded().cuda.standin_await_close, reading)
            yield self
        finally:
            os.close(writing)


def default_stream(device=0):
    return Stream(device, handle=0)


def current_stream(device=0):
    mine = (stream for stream in reversed(_entered.streams) if stream.device == device)
    return next(mine, None) or default_stream(device)


def synchronize(device=0):
    with context(device):
        driver("cuCtxSynchronize")


class Graph:
    def __init__(self, device):
        self.device = device
        self.handle = None

    def launch(self):
        current_stream(self.device).call("cuGraphLaunch", self.handle)

    def destroy(self):
        with context(self.device):
            driver("cuGraphExecDestroy", self.handle)
        own["graphs"] -= 1


@contextlib.contextmanager
def capture(stream):
    """Makes `stream` current and captures it, in the global mode that torch uses."""
    graph = Graph(stream.device)
    recorded = ctypes.c_void_p()
    with context(stream.device):
        driver("cuStreamBeginCapture_v2", stream.handle, 0)
    try:
        with stream:
            yield graph
    except BaseException:
        with context(stream.device):
            if loaded().cuda.cuStreamEndCapture(stream.handle, ctypes.byref(recorded)) == 0:
                driver("cuGraphDestroy", recorded)
        raise
    with context(stream.device):
        driver("cuStreamEndCapture", stream.handle, ctypes.byref(recorded))
        graph.handle = create("cuGraphInstantiateWithFlags", recorded, 0)
        driver("cuGraphDestroy", recorded)
    own["graphs"] += 1
