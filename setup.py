"""Builds the extension. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "orthostrat._core",
            sources=sorted(glob("csrc/**/*.c", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            include_dirs=["csrc"],
            define_macros=[("_GNU_SOURCE", "1")],
            libraries=["dl", "m", "pthread"],
            # No contraction: a fused multiply-add would make results depend on the processor.
            extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", "-ffp-contract=off"],
        )
    ]
)
