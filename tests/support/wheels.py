"""NVIDIA's wheels, for tests that load the real NCCL or NVRTC."""

import os

import pytest

from orthostrat._interop.libraries import nccl_paths, nvrtc_path

NCCL_WHEEL = os.fsdecode(nccl_paths()[1])
needs_nccl_wheel = pytest.mark.skipif(
    not NCCL_WHEEL, reason="needs NCCL's wheel, such as nvidia-nccl-cu13"
)
NVRTC_WHEEL = os.fsdecode(nvrtc_path())
NVRTC_LAYOUTS = {12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 13: "nvidia/cu13/lib/libnvrtc.so.13"}
needs_nvrtc_wheel = pytest.mark.skipif(
    not NVRTC_WHEEL.endswith(NVRTC_LAYOUTS[13]), reason="needs CUDA 13's nvidia-cuda-nvrtc wheel"
)
