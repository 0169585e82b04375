"""The probes of `orthostrat doctor`, each of which runs in a process of its own.

A probe tells the fields of its finding as it learns them, so that a crash loses only the rest.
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
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import orthostrat
from orthostrat import _core
from orthostrat._cli.doctor import cuda as _doctor_cuda
from orthostrat._cli.doctor import mpi as _doctor_mpi
from orthostrat._interop import libraries
from orthostrat._launch import processes
from orthostrat._paths import user_path

MARK = "orthostrat-doctor: "

_NCCL = "libnccl.so.2"
_NO_SUCH_LIBRARY = ": cannot open shared object file: No such file"
_TRIAL_ELEMENTS = 1 << 16


class _MissingError(Exception):
    """What the probe looks for is not installed."""


def _tell(**fields: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(fields)}\n".encode())


def _file_of(library: ctypes.CDLL, symbol: str) -> str:
    """The file that defines a symbol of the library or of those that it needs."""
    info = (ctypes.c_char_p * 4)()  # Dl_info, which starts with the file's name.
    processes.libc.dladdr(library[symbol], info)
    return os.path.realpath(os.fsdecode(info[0] or b""))


def _orthostrat() -> None:
    version, python = orthostrat.__version__, sys.version.split()[0]
    _tell(
        summary=f"{version} on Python {python}",
        version=version,
        path=os.path.dirname(orthostrat.__file__),
        details={"python": python, "executable": sys.executable},
    )


def _driver() -> None:
    try:
        driver = _doctor_cuda.Driver()
    except OSError as error:
        if str(error).startswith(_doctor_cuda.LIBRARY + _NO_SUCH_LIBRARY):
            raise _MissingError from None
        raise
    _tell(path=_file_of(driver.library, "cuInit"))
    code = driver.get(ctypes.c_int, "cuDriverGetVersion")
    version = f"{code // 1000}.{code % 1000 // 10}"
    _tell(summary=f"for CUDA {version}", version=version)


def _gpus() -> None:
    driver = _doctor_cuda.Driver()
    devices = [driver.describe(index) for index in range(driver.start())]
    if not devices:
        raise _MissingError

    def model(device: dict[str, Any]) -> str:
        size, capability = device["memory_bytes"] / 2**30, device["compute_capability"]
        return f"{device['name']}, {size:.0f} GiB, compute capability {capability}"

    lines = [f"{len(list(run))} x {text}" for text, run in itertools.groupby(devices, model)]
    _tell(summary="\n".join(lines), details={"devices": devices})


def _loaded_nccl() -> tuple[str, str]:
    """The version and file of the NCCL that a collective would use in this process."""
    code = _core._nccl_version()
    library = ctypes.CDLL(
        user_path(os.environ.get("ORTHOSTRAT_NCCL_LIBRARY") or _NCCL), os.RTLD_NOLOAD
    )
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}", _file_of(library, "ncclGetVersion")


def _nccl() -> None:
    named, bundled = libraries.nccl_paths()
    _tell(path=os.fsdecode(named or bundled) or None)
    try:
        version, path = _loaded_nccl()
    except orthostrat.BackendError as error:
        if not (named or bundled) and f" {_NCCL}{_NO_SUCH_LIBRARY}" in str(error):
            raise _MissingError from None
        raise
    in_wheel = bundled and os.path.samefile(bundled, path)
    source = "ORTHOSTRAT_NCCL_LIBRARY" if named else "wheel" if in_wheel else "system"
    _tell(summary=f"{version} ({source})", version=version, path=path, details={"source": source})


def _nvrtc() -> None:
    bundled = libraries.nvrtc_path()
    _tell(path=os.fsdecode(bundled) or None)
    try:
        major, minor, loaded = _core._nvrtc()
    except orthostrat.BackendError as error:
        attempts = [line for line in str(error).splitlines() if ".so" in line]
        if not bundled and all(_NO_SUCH_LIBRARY in line for line in attempts):
            raise _MissingError from None
        raise
    version, path = f"{major}.{minor}", os.path.realpath(os.fsdecode(loaded))
    source = "wheel" if loaded == bundled else "system"
    _tell(summary=f"{version} ({source})", version=version, path=path, details={"source": source})


def _import(name: str) -> Any:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:  # Any folder of that name is a namespace package.
        raise _MissingError
    _tell(path=os.path.dirname(spec.origin))
    module = importlib.import_module(name)
    _tell(summary=str(module.__version__), version=str(module.__version__))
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
    _tell(summary=f"{vendor} {version}", version=version, path=path, details={"vendor": vendor})


def _mpiexec() -> None:
    import re
    import shutil
    import subprocess

    path = shutil.which("mpiexec")
    if not path:
        raise _MissingError
    _tell(path=path)
    dying_with_us = partial(processes.signal_when_orphaned, signal.SIGKILL, os.getpid())
    done = subprocess.run(
        [path, "--version"], stdout=subprocess.PIPE, errors="replace", preexec_fn=dying_with_us
    )
    if done.returncode:
        raise orthostrat.BackendError(
            f"mpiexec --version {processes.describe_exit(done.returncode)}"
        )
    family = _doctor_mpi.family_of(done.stdout)
    _tell(details={"family": family})
    if version := re.search(r"\d+(\.\d+)+", done.stdout):
        _tell(summary=f"{family or ''} {version[0]}".lstrip(), version=version[0])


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
    cuda, nccl = built_for(module), None
    summary = f"{module.__version__}, {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
    try:
        ctypes.CDLL(_NCCL, os.RTLD_NOLOAD)
        version, path = _loaded_nccl()
    except (OSError, orthostrat.BackendError):
        pass  # It has loaded none that we would take.
    else:
        nccl = {"version": version, "path": path}
        summary += f", with NCCL {version}"
    _tell(summary=summary, details={"cuda": cuda, "nccl": nccl})


def _all_reduce(backend: str, place: Callable[["array[float]"], Any]) -> None:
    """`place` turns values into a tensor with `tolist`, in the memory that the back end carries."""
    orthostrat.init(backend)
    world = orthostrat.get_group()
    if world.nranks != 2:
        raise orthostrat.BackendError(f"2 ranks were started, but the job has {world.nranks}")
    indices = range(_TRIAL_ELEMENTS)
    tensor = place(array("f", [(world.rank + 1) * (index + 1) for index in indices]))
    world.all_reduce(tensor, sync_op=False).synchronize()
    factor = sum(range(1, world.nranks + 1))
    for index, value in zip(indices, tensor.tolist(), strict=True):
        if value != factor * (index + 1):
            raise orthostrat.BackendError(
                f"wrong sum on rank {world.rank}: element {index} is {value:g}, "
                f"not {factor * (index + 1)}"
            )
    orthostrat.shutdown()
    _tell(summary=f"{_TRIAL_ELEMENTS:,} sums correct")


def _try_mpi() -> NoReturn:
    import shlex

    if launch := shlex.split(os.environ.pop(_doctor_mpi.LAUNCH, "")):
        # As this very process, mpiexec dies with the doctor.
        os.execv(launch[0], [*launch, *sys.orig_argv])
    _all_reduce("mpi", lambda values: values)
    _tell(status="ok")
    sys.exit()  # MPI takes leave of mpiexec in exit handlers, which `main` would skip.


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
    "try_shm": lambda: _all_reduce("shm", lambda values: values),
    "try_nccl": lambda: _all_reduce(
        "nccl", lambda values: _doctor_cuda.DeviceArray(values, orthostrat.get_local_rank())
    ),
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
        _tell(status="ok")
    except _MissingError:
        _tell(status="missing")
    except Exception as error:
        is_ours = isinstance(error, orthostrat.Error)
        _tell(error=str(error) if is_ours else f"{type(error).__name__}: {error}")
        code = 1
    processes.libc.fflush(None)
    os._exit(code)
