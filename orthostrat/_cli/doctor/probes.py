"""The probes of `orthostrat doctor`, each of which runs in a process of its own.

A probe reports the fields of its finding as it learns them, so that a crash loses only the rest.
"""

import ctypes
import importlib
import importlib.util
import itertools
import json
import math
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import orthostrat
from orthostrat import _core
from orthostrat._cli.bench.patterns import DTYPES
from orthostrat._cli.doctor import cuda
from orthostrat._cli.doctor.memory import GpuMemory, HostMemory, Tensor
from orthostrat._cli.doctor.mpi import LAUNCH, family_of
from orthostrat._interop import libraries
from orthostrat._launch import processes
from orthostrat._paths import user_path

REPORT_PREFIX = "orthostrat-doctor: "

# The names that the extension tries.
_NCCL = "libnccl.so.2"
_NVRTC = ("libnvrtc.so.12", "libnvrtc.so.13", "libnvrtc.so.11.2", "libnvrtc.so")
# dlopen has no error codes, so only this text of its own tells a missing library from a broken one.
_NO_SUCH_LIBRARY = ": cannot open shared object file: No such file"
_TRIAL_ELEMENTS = 1 << 16


class _MissingError(Exception):
    """What the probe looks for is not installed."""


def _report(**fields: Any) -> None:
    os.write(1, f"\n{REPORT_PREFIX}{json.dumps(fields)}\n".encode())


def _file_of(library: ctypes.CDLL, symbol: str) -> str:
    """The file that defines a symbol of the library or of those that it needs."""
    info = (ctypes.c_char_p * 4)()  # Dl_info, which starts with the file's name.
    processes.libc.dladdr(library[symbol], info)
    return os.path.realpath(os.fsdecode(info[0] or b""))


def is_absent(library: str) -> bool:
    """Whether the loader finds no such library, as opposed to one that it cannot load."""
    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error).startswith(library + _NO_SUCH_LIBRARY)
    return False


def _orthostrat() -> None:
    version, python = orthostrat.__version__, sys.version.split()[0]
    _report(
        summary=f"{version} on Python {python}",
        version=version,
        path=os.path.dirname(orthostrat.__file__),
        details={"python": python, "executable": sys.executable},
    )


def _driver() -> None:
    if is_absent(cuda.LIBRARY):
        raise _MissingError
    driver = cuda.Driver()
    _report(path=_file_of(driver.library, "cuInit"))
    version = driver.version()
    _report(summary=f"for CUDA {version}", version=version)


def _gpus() -> None:
    driver = cuda.Driver()
    devices = [driver.describe(index) for index in range(driver.start())]
    if not devices:
        raise _MissingError
    models = itertools.groupby(devices, cuda.model_of)
    lines = [f"{len(list(run))} x {text}" for text, run in models]
    _report(summary="\n".join(lines), details={"devices": devices})


def loaded_nccl() -> tuple[str, str]:
    """The version and file of the NCCL that a collective would use in this process."""
    code = _core._nccl_version()
    library = ctypes.CDLL(
        user_path(os.environ.get("ORTHOSTRAT_NCCL_LIBRARY") or _NCCL), os.RTLD_NOLOAD
    )
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}", _file_of(library, "ncclGetVersion")


def _nccl() -> None:
    named, bundled = libraries.nccl_paths()
    _report(path=os.fsdecode(named or bundled) or None)
    try:
        version, path = loaded_nccl()
    except orthostrat.BackendError:
        if not (named or bundled) and is_absent(_NCCL):
            raise _MissingError from None
        raise
    in_wheel = bundled and os.path.samefile(bundled, path)
    source = "ORTHOSTRAT_NCCL_LIBRARY" if named else "wheel" if in_wheel else "system"
    _report(summary=f"{version} ({source})", version=version, path=path, details={"source": source})


def _nvrtc() -> None:
    bundled = libraries.nvrtc_path()
    _report(path=os.fsdecode(bundled) or None)
    try:
        major, minor, loaded = _core._nvrtc()
    except orthostrat.BackendError:
        if not bundled and all(map(is_absent, _NVRTC)):
            raise _MissingError from None
        raise
    version, path = f"{major}.{minor}", os.path.realpath(os.fsdecode(loaded))
    source = "wheel" if loaded == bundled else "system"
    _report(summary=f"{version} ({source})", version=version, path=path, details={"source": source})


def _import(name: str) -> Any:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:  # Any folder of that name is a namespace package.
        raise _MissingError
    _report(path=os.path.dirname(spec.origin))
    module = importlib.import_module(name)
    _report(summary=str(module.__version__), version=str(module.__version__))
    return module


def _mpi() -> None:
    os.environ["MPI4PY_RC_INITIALIZE"] = "0"  # Starting MPI would open the network.
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        attempts = [line for line in str(error).splitlines() if ".so" in line]
        if attempts and all("libmpi" in line and _NO_SUCH_LIBRARY in line for line in attempts):
            raise _MissingError from None
        raise
    vendor, numbers = mpi.get_vendor()
    version = ".".join(map(str, numbers))
    path = _file_of(ctypes.CDLL(mpi.__file__), "PMPI_Get_version")
    _report(summary=f"{vendor} {version}", version=version, path=path, details={"vendor": vendor})


def _mpiexec() -> None:
    import re
    import shutil
    import subprocess

    path = shutil.which("mpiexec")
    if not path:
        raise _MissingError
    _report(path=path)
    dying_with_us = partial(processes.signal_when_orphaned, signal.SIGKILL, os.getpid())
    done = subprocess.run(
        [path, "--version"], stdout=subprocess.PIPE, errors="replace", preexec_fn=dying_with_us
    )
    if done.returncode:
        raise orthostrat.BackendError(
            f"mpiexec --version {processes.describe_exit(done.returncode)}"
        )
    family = family_of(done.stdout)
    _report(details={"family": family})
    if version := re.search(r"\d+(\.\d+)+", done.stdout):
        _report(summary=f"{family or ''} {version[0]}".lstrip(), version=version[0])


def _jax_cuda(_: Any) -> str | None:
    """From its plugins' names: asking JAX would start every platform, remote ones too."""
    import pkgutil

    names = (module.name for module in pkgutil.iter_modules())
    plugins = [name for name in names if name.startswith("jax_cuda") and name.endswith("_plugin")]
    return max(plugins).removeprefix("jax_cuda").removesuffix("_plugin") if plugins else None


def _cupy_cuda(cupy: Any) -> str | None:
    code = cupy.cuda.driver.get_build_version()
    return None if cupy.cuda.runtime.is_hip else f"{code // 1000}.{code % 1000 // 10}"


def _paddle_cuda(paddle: Any) -> str | None:
    return None if paddle.version.cuda() == "False" else str(paddle.version.cuda())


def _framework(name: str, built_for: Callable[[Any], str | None]) -> None:
    module = _import(name)
    cuda_version, nccl = built_for(module), None
    summary = (
        f"{module.__version__}, {f'for CUDA {cuda_version}' if cuda_version else 'without CUDA'}"
    )
    try:
        ctypes.CDLL(_NCCL, os.RTLD_NOLOAD)
        version, path = loaded_nccl()
    except (OSError, orthostrat.BackendError):
        pass  # It has loaded none that we would take.
    else:
        nccl = {"version": version, "path": path}
        summary += f", with NCCL {version}"
    _report(summary=summary, details={"cuda": cuda_version, "nccl": nccl})


def _all_reduce(backend: str) -> None:
    orthostrat.init(backend)
    world = orthostrat.get_group()
    if world.nranks != 2:
        raise orthostrat.BackendError(f"2 ranks were started, but the job has {world.nranks}")
    indices = range(_TRIAL_ELEMENTS)
    memory = GpuMemory(orthostrat.get_local_rank()) if backend == "nccl" else HostMemory()
    dtype = DTYPES["float32"]
    tensor = Tensor(memory, dtype, dtype.pack([(world.rank + 1) * (i + 1) for i in indices]))
    world.all_reduce(tensor, sync_op=False).synchronize()
    factor = sum(range(1, world.nranks + 1))
    for index, value in zip(indices, dtype.unpack(tensor.read()[0]), strict=True):
        if value != factor * (index + 1):
            raise orthostrat.BackendError(
                f"wrong sum on rank {world.rank}: element {index} is {value:g}, "
                f"not {factor * (index + 1)}"
            )
    orthostrat.shutdown()
    _report(summary=f"{_TRIAL_ELEMENTS:,} sums correct")


def _try_mpi() -> NoReturn:
    import shlex

    if launch := shlex.split(os.environ.pop(LAUNCH, "")):
        # mpiexec replaces this process, so that it too dies with the doctor.
        os.execv(launch[0], [*launch, *sys.orig_argv])
    _all_reduce("mpi")
    _report(status="ok")
    sys.exit()  # MPI finalises in exit handlers, which `main` would skip.


_PROBES: dict[str, Callable[[], object]] = {
    "orthostrat": _orthostrat,
    "driver": _driver,
    "gpus": _gpus,
    "nccl": _nccl,
    "nvrtc": _nvrtc,
    "mpi4py": lambda: _import("mpi4py"),
    "mpi": _mpi,
    "mpiexec": _mpiexec,
    "numpy": lambda: _framework("numpy", lambda _: None),
    "torch": lambda: _framework("torch", lambda torch: torch.version.cuda),
    "paddle": lambda: _framework("paddle", _paddle_cuda),
    "cupy": lambda: _framework("cupy", _cupy_cuda),
    "jax": lambda: _framework("jax", _jax_cuda),
    "try_shm": lambda: _all_reduce("shm"),
    "try_nccl": lambda: _all_reduce("nccl"),
    "try_mpi": _try_mpi,
}


def main(name: str, timeout: float) -> NoReturn:
    """Run a probe and end the process, without the frameworks' slow teardown."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    processes.signal_when_orphaned(signal.SIGKILL, os.getppid())
    signal.alarm(math.ceil(timeout) + 5)  # In case the doctor died before the line above.
    code = 0
    try:
        _PROBES[name]()
        _report(status="ok")
    except _MissingError:
        _report(status="missing")
    except Exception as error:
        is_ours = isinstance(error, orthostrat.Error)
        _report(error=str(error) if is_ours else f"{type(error).__name__}: {error}")
        code = 1
    processes.libc.fflush(None)
    os._exit(code)
