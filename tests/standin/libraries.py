"""Loads the libraries into this process, and reads what they have seen."""

import collections
import contextlib
import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from standin.builder import Paths, build


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class Settings(ctypes.Structure):
    _fields_ = [
        ("devices", c_int),
        ("delay_us", c_int),
        ("report_lost_peers", c_int),
        ("ignore_mismatches", c_int),
        ("blocking_queries", c_int),
        ("cache_fills_device", c_int),
        ("capability", c_int),
    ]


class Libraries(NamedTuple):
    cuda: ctypes.CDLL
    nccl: ctypes.CDLL
    dlpack: ctypes.PyDLL
    settings: Settings
    paths: Paths


_TYPES = {"p": c_void_p, "n": c_size_t, "i": c_int, "u": UniqueId, "o": ctypes.py_object}
# Symbols by their arguments: pointer, size, int, unique id, object.
_PROTOTYPES = {
    "p": """cuCtxSetCurrent cuCtxPushCurrent_v2 cuStreamDestroy_v2 cuStreamQuery cuStreamSynchronize
        cuEventQuery cuEventSynchronize cuEventDestroy_v2 cuMemFree_v2 cuMemFreeHost cuGraphDestroy
        cuGraphExecDestroy ncclCommFinalize ncclCommDestroy ncclCommAbort ncclGetLastError""",
    "pp": """cuEventRecord cuMemFreeAsync cuStreamIsCapturing cuStreamEndCapture cuGraphLaunch
        standin_recycle cuModuleLoadData ncclCommGetAsyncError""",
    "pi": "cuStreamBeginCapture_v2",
    "pn": "cuMemAlloc_v2 cuMemAllocHost_v2 standin_read_counters standin_read_configs",
    "o": "standin_set_allocator",
    "ip": "standin_set_current_stream",
    "oi": "standin_capsule",
    "ppi": "cuStreamWaitEvent",
    "ppp": "cuLaunchHostFunc cuModuleGetFunction",
    "pip": "cuPointerGetAttribute",
    "pni": "standin_read_violations",
    "pnp": "cuMemAllocAsync",
    "ppn": "cuMemcpyHtoD_v2 cuMemcpyDtoH_v2 cuGraphInstantiateWithFlags",
    "pinp": "cuMemsetD8Async",
    "ppnp": "cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2",
    "piui": "ncclCommInitRank",
    "piuip": "ncclCommInitRankConfig",
    "pniipp": "ncclSend ncclRecv",
    "ppnipp": "ncclAllGather ncclAlltoAll",
    "ppniipp": "ncclAllReduce ncclBroadcast ncclReduceScatter ncclGather ncclScatter",
    "ppniiipp": "ncclReduce",
    "piiiiiiippp": "cuLaunchKernel",
}
_RELAXED = 2

_loaded = None
_contexts = {}
# The live objects that this package made, which counters() leaves out.
own = collections.Counter()


def load(version=None, devices=8):
    global _loaded
    paths = build(version)
    if _loaded is None:
        cuda, nccl = ctypes.CDLL(str(paths.cuda)), ctypes.CDLL(str(paths.nccl))
        dlpack = ctypes.PyDLL(str(paths.dlpack))
        for codes, names in _PROTOTYPES.items():
            for name in names.split():
                for library in (cuda, nccl, dlpack):
                    if hasattr(library, name):
                        getattr(library, name).argtypes = [_TYPES[code] for code in codes]
        nccl.ncclGetLastError.restype = nccl.ncclGetErrorString.restype = c_char_p
        dlpack.standin_capsule.restype = dlpack.standin_exchange_api.restype = ctypes.py_object
        _loaded = Libraries(cuda, nccl, dlpack, Settings.in_dll(cuda, "standin_settings"), paths)
    elif _loaded.paths != paths:
        raise RuntimeError("this process has already loaded another version of the stand-in")
    _loaded.settings.devices = devices
    return _loaded


def loaded():
    if _loaded is None:
        raise RuntimeError("call standin.load() first")
    return _loaded


def driver(name, *arguments):
    """Calls the driver, and raises if it fails."""
    if result := getattr(loaded().cuda, name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {result}: {violations()[-1:]}")


def create(name, *arguments):
    """Calls a driver function whose first argument receives a handle, and returns the handle."""
    handle = c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle.value


class context:
    def __init__(self, device):
        if device not in _contexts:
            driver("cuInit", 0)
            _contexts[device] = create("cuDevicePrimaryCtxRetain", device)
            own["contexts"] += 1
        self._handle = _contexts[device]

    def __enter__(self):
        driver("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *exception):
        driver("cuCtxPopCurrent_v2", None)


@contextlib.contextmanager
def relaxed_capture_mode():
    mode = c_int(_RELAXED)
    driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def _lines(read, *arguments):
    text = ctypes.create_string_buffer(1 << 16)
    read(text, len(text), *arguments)
    return text.value.decode(errors="replace").splitlines()


def violations():
    return _lines(loaded().cuda.standin_read_violations, False)


def take_violations():
    return _lines(loaded().cuda.standin_read_violations, True)


def counters():
    pairs = map(str.split, _lines(loaded().cuda.standin_read_counters))
    return collections.Counter({name: int(value) - own[name] for name, value in pairs})


def configs():
    def parse(line):
        pairs = (field.split("=", 1) for field in line.split("\t") if field)
        return {name: value if name.endswith("Name") else int(value) for name, value in pairs}

    return [parse(line) for line in _lines(loaded().nccl.standin_read_configs)]


def set_delay(seconds):
    loaded().settings.delay_us = round(seconds * 1e6)


def ignore_mismatches():
    loaded().settings.ignore_mismatches = True


def block_queries(blocks):
    loaded().settings.blocking_queries = blocks


def fill_device(is_full):
    loaded().settings.cache_fills_device = is_full


def set_capability(capability):
    loaded().settings.capability = capability


def report_lost_peers(always):
    loaded().settings.report_lost_peers = always


def plant_error(symbol, code, times=1):
    loaded().cuda.standin_plant_error(symbol.encode(), code, times)
