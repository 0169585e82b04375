"""Builds the extension. Everything else is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup

# No contraction: a fused multiply-add would make results depend on the processor.
FLAGS = ["-std=c11", "-fvisibility=hidden", "-ffp-contract=off"]
if not any(flag.startswith("-O") for flag in os.environ.get("CFLAGS", "").split()):
    FLAGS.append("-O3")

setup(
    ext_modules=[
        Extension(
            "orthostrat._core",
            sources=sorted(glob("csrc/**/*.c", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            include_dirs=["csrc"],
            define_macros=[("_GNU_SOURCE", "1")],
            libraries=["dl", "m", "pthread"],
            extra_compile_args=FLAGS,
        )
    ]
)
