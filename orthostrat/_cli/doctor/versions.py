"""The lines at the head of the report of `orthostrat doctor --full`. They name no host or user."""

import importlib.metadata
import os
import platform
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import orthostrat
from orthostrat._cli.doctor import cuda, probes
from orthostrat._cli.doctor.memory import GpuMemory, HostMemory
from orthostrat._text import counted

_PACKAGES = (
    *("torch", "paddlepaddle", "paddlepaddle-gpu", "cupy", "cupy-cuda12x", "cupy-cuda13x"),
    *("jax", "numpy", "mpi4py"),
)
_SETTINGS = re.compile(
    r"NCCL_(?!HOSTID|COMM_ID|.*(FILE|PATH|ADDR))\w+|ORTHOSTRAT_(BACKEND|CHECK)"
    r"|GLOO_SOCKET_IFNAME|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)"
)
_MOST_VARIANTS = 3


def _packages() -> str:
    found = []
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found) or "none"


def _driver(driver: cuda.Driver) -> str:
    release = None
    with suppress(OSError):
        release = re.search(r"\d+(\.\d+)+", Path("/proc/driver/nvidia/version").read_text())
    return f"{f'{release[0]}, ' if release else ''}for CUDA {driver.version()}"


def of_host() -> dict[str, str]:
    """What this rank knows without a GPU."""
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    settings = [f"{name}={os.environ[name]}" for name in os.environ if _SETTINGS.fullmatch(name)]
    return {
        "orthostrat": f"{orthostrat.__version__}, Python {platform.python_version()}, {system}",
        "packages": _packages(),
        "settings": " ".join(sorted(settings)) or "none",
    }


def add_device(versions: dict[str, str], memory: HostMemory | GpuMemory) -> None:
    """Add the GPU and its libraries one by one, so that a failure loses only the rest."""
    if isinstance(memory, HostMemory):
        versions["GPU"] = "none"
        return
    versions["GPU"] = cuda.model_of(memory.driver.describe(memory.index))
    versions["CUDA driver"] = _driver(memory.driver)
    versions["NCCL"] = probes.loaded_nccl()[0]


def merged(of_ranks: Sequence[dict[str, str]]) -> dict[str, str]:
    """One text for each line, which counts the ranks where they differ."""
    lines = {}
    for label in dict.fromkeys(label for versions in of_ranks for label in versions):
        counts = Counter(versions.get(label, "unknown") for versions in of_ranks)
        texts = [
            f"{text} ({counted(count, 'rank')})" if len(counts) > 1 else text
            for text, count in counts.most_common(_MOST_VARIANTS)
        ]
        lines[label] = "\n".join(texts)
    return lines
