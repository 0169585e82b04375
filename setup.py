"""Builds the extension. The package's metadata is in pyproject.toml."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# No contraction: a fused multiply-add would make results depend on the processor.
FLAGS = ["-std=c11", "-fvisibility=hidden", "-ffp-contract=off"]
# Used where the compiler has them. Inlining across files, and clearing small structs without
# `rep stos`, take a fifth off a small call.
FASTER = []
USER_FLAGS = os.environ.get("CFLAGS", "").split()
if not any(flag.startswith("-O") for flag in USER_FLAGS):
    FLAGS.append("-O3")
    FASTER = ["-flto=auto", "-mmemset-strategy=vector_loop:256:noalign,libcall:-1:noalign"]
# Debug information names the build folder. Only a build for a debugger or a sanitizer keeps it.
STRIP = not any(flag.startswith(("-g", "-fsanitize")) and flag != "-g0" for flag in USER_FLAGS)
if STRIP:
    FLAGS.append("-g0")

# Two files take so much longer than the rest that more compilers than this gain nothing.
MOST_COMPILERS = 8


def is_pythons_rpath(flag: str) -> bool:
    """pyenv and conda link with a run path into their own prefix, where we need no library."""
    is_rpath = flag.startswith(("-Wl,-rpath,", "-Wl,-rpath="))
    return is_rpath and flag not in [*USER_FLAGS, *os.environ.get("LDFLAGS", "").split()]


class ParallelBuild(build_ext):
    """Compiles files side by side. setuptools' own --parallel only shares out whole extensions."""

    def can_build_with(self, flag: str) -> bool:
        command = [*self.compiler.linker_so, "-Werror", flag, "-xc", os.devnull]
        with tempfile.TemporaryDirectory() as folder:
            return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0

    def build_extensions(self) -> None:
        for extension in self.extensions:
            flags = [*FLAGS, *filter(self.can_build_with, FASTER)]
            extension.extra_compile_args = flags
            extension.extra_link_args = [*flags, "-s"] if STRIP else flags
        self.compiler.linker_so = [f for f in self.compiler.linker_so if not is_pythons_rpath(f)]
        compile_files = self.compiler.compile
        jobs = self.parallel or min(len(os.sched_getaffinity(0)), MOST_COMPILERS)

        def compile_side_by_side(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(jobs) as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_side_by_side
        super().build_extensions()


setup(
    # Not in pyproject.toml, where setuptools before 77 refuses an expression. An offline build uses
    # whichever setuptools is installed, and the older ones read `license`.
    license="Apache-2.0",
    license_expression="Apache-2.0",
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            "orthostrat._core",
            sources=sorted(glob("csrc/**/*.c", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            include_dirs=["csrc"],
            define_macros=[("_GNU_SOURCE", "1")],
            libraries=["dl", "m", "pthread"],
        )
    ],
)
