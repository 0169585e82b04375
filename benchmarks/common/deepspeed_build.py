"""Compiles DeepSpeed's shared-memory all-reduce from the sources in its package.

DeepSpeed's own builder would need all of its dependencies. Run this file to build beforehand.
"""

import os
import platform
import shutil
import sys
from pathlib import Path

NAME = "deepspeed_shm_comm"


def needs_port() -> bool:
    """Without AVX-512, DeepSpeed leaves 16-bit floats to Gloo, which is no match for anyone."""
    return platform.machine() == "x86_64" and "avx512bw" not in Path("/proc/cpuinfo").read_text()


def built_in(folder: Path) -> Path:
    return folder.absolute() / ("avx2" if needs_port() else "unchanged") / f"{NAME}.so"


def build(folder: Path) -> None:
    """`folder` is where pip has installed DeepSpeed. It takes about a minute."""
    from torch.utils import cpp_extension

    place = built_in(folder).parent
    shutil.copytree(folder / "deepspeed/ops/csrc/cpu/comm", place, dirs_exist_ok=True)
    flags = ["-O2", "-fopenmp"]  # DeepSpeed's own.
    if needs_port():
        shutil.copy(Path(__file__).with_name("deepspeed_avx2.h"), place / "x86_64/shm.h")
        flags += ["-mavx2", "-mf16c"]
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # For ninja.
    sources = [str(place / name) for name in ("shm_interface.cpp", "shm.cpp")]
    cpp_extension.load(NAME, sources, flags, extra_ldflags=["-fopenmp"], build_directory=str(place))


if __name__ == "__main__":
    build(Path(sys.argv[1]))
