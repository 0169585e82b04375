"""Stand-ins for the CUDA driver, NCCL and NVRTC, stricter than the real ones and needing no GPU.

Loading, once in each rank and never in a process that must find no driver:
    skip_reason()               why the libraries cannot be built here, or None
    build(version=None)         their paths (.cuda, .nccl, .nvrtc), built once into build/standin/
    load(version=None, devices=8)   loads them; a version is "2.14.3" or 21403, by default nccl.h's.
                                Returns .cuda and .nccl, ctypes libraries with prototypes
    environment(version=None, devices=8)   variables with which another program finds them
    STANDIN_SOCKETS=directory   a variable that lets ranks in different network namespaces connect
    include_dirs()              where cuda.h, nccl.h and nvrtc.h are

Tensors, from a caching allocator that overwrites a released block on the stream that allocated it:
    tensor(array, device=0, flavour="exchange", readonly=False)
    empty(shape, dtype, device=0, flavour="exchange")
    FLAVOURS                    "exchange" (DLPack's C table), "dlpack", "interface" (CuPy's)
    t.numpy(), t.fill(value), t.copy_from(array or tensor)      all on the current stream
    t[i], t[i:j], t[::2], t.reshape(*shape)                     views
    t.pointer, .device, .shape, .dtype, .size, .nbytes

Streams. None of this leaves a context current, so the code under test must set its own:
    Stream(device=0, blocking=False)    `with stream:` makes it this thread's current stream
    current_stream(device=0), default_stream(device=0), synchronize(device=0)
    s.handle (also .cuda_stream), s.synchronize(), s.done(), s.wait_stream(other), s.delay(seconds)
    s.run(host_function(f))     queues a call of f()
    with s.held(): ...          nothing queued on s in the block runs before the block ends
    with capture(s) as graph: ...       then graph.launch() and graph.destroy()
    with context(device): ...   makes a device's context current, for calls through ctypes

Inspecting and injecting faults:
    violations(), take_violations()     the broken rules, as lines; the second also clears them
    counters()                  a Counter of calls by symbol, "communicators_made", the sum of
                                "bytes_allocated" on devices so far, and the live
                                "communicators", "streams", "events", "allocations", "graphs",
                                "host_allocations" and "contexts" (retains),
                                leaving out this package's own live objects
    configs()                   for each communicator, the ncclConfig_t fields that were set
    set_delay(seconds)          a pause before every piece of queued work
    plant_error(symbol, code)   makes the next call of that symbol fail, or the next `times`
    ignore_mismatches()         calls that differ are no violation, and finish over garbage or hang
    block_queries(True)         cuEventQuery blocks until its event fires, as the driver's calls can
    fill_device(True)           the tensors' cache holds all memory, so the driver's pools get none
    set_capability(80)          the compute capability that the devices report, by default 90
    report_lost_peers(True)     a dead peer gives ncclRemoteError; otherwise, as in NCCL, it does so
                                only if its NCCL_HOSTID or host name differs; else the rest hang

Two uses of the same device memory, one of them a write, that no stream, event or host wait orders
are a violation ("race: ..."), whether or not they met in time. That includes the kernels of
cuLaunchKernel, whose PTX is interpreted; cuda/ptx.h says how much of it.

The driver brings the stand-in NVRTC with it, which compiles a kernel's own CUDA C++ for the host,
once, with $CXX. Misaligned accesses, those out of bounds, and blocks that share written memory are
violations too; nvrtc/builtins.h says how much of CUDA C++ there is.
"""

from standin.builder import build, environment, include_dirs, skip_reason
from standin.libraries import (
    block_queries,
    configs,
    context,
    counters,
    fill_device,
    ignore_mismatches,
    load,
    plant_error,
    report_lost_peers,
    set_capability,
    set_delay,
    take_violations,
    violations,
)
from standin.streams import (
    Stream,
    capture,
    current_stream,
    default_stream,
    host_function,
    synchronize,
)
from standin.tensors import FLAVOURS, Tensor, empty, tensor

__all__ = [
    "FLAVOURS",
    "Stream",
    "Tensor",
    "block_queries",
    "build",
    "capture",
    "configs",
    "context",
    "counters",
    "current_stream",
    "default_stream",
    "empty",
    "environment",
    "fill_device",
    "host_function",
    "ignore_mismatches",
    "include_dirs",
    "load",
    "plant_error",
    "report_lost_peers",
    "set_capability",
    "set_delay",
    "skip_reason",
    "synchronize",
    "take_violations",
    "tensor",
    "violations",
]
