"""Finds the NCCL and NVRTC libraries that the extension loads at run time."""

import os
import sys

from orthostrat._paths import user_path

# CUDA 12's comes first because its output suits the drivers of both 12 and 13, and older GPUs.
_NVRTC_IN_WHEELS = ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia/cu13/lib/libnvrtc.so.13")


def _in_wheels(*names: str) -> bytes:
    paths = (f"{entry or '.'}/{name}" for entry in sys.path for name in names)
    return os.fsencode(next(filter(os.path.isfile, paths), ""))


def nccl_paths() -> tuple[bytes, bytes]:
    """The NCCL that the user named, and the one that a wheel installed. Each may be empty."""
    named = os.fsencode(user_path(os.environ.get("ORTHOSTRAT_NCCL_LIBRARY", "")))
    return named, _in_wheels("nvidia/nccl/lib/libnccl.so.2")


def nvrtc_path() -> bytes:
    """The NVRTC that a wheel installed, or nothing."""
    return _in_wheels(*_NVRTC_IN_WHEELS)
