"""Building the stand-in, and finding it as a program finds the real libraries."""

import concurrent.futures
import ctypes
import os
import subprocess
import sys

import pytest

import standin
from standin import builder
from standin.harness import ranks

needs_headers = pytest.mark.skipif(bool(standin.skip_reason()), reason=standin.skip_reason() or "")


@ranks(1)
def test_loaded_libraries_answer_to_their_sonames(me):
    for name, library in [("libcuda.so.1", me.cuda), ("libnccl.so.2", me.nccl)]:
        assert ctypes.CDLL(name, os.RTLD_NOLOAD)._handle == library._handle


@needs_headers
def test_another_program_finds_it_through_the_environment():
    script = """
import ctypes, os
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
ctypes.CDLL(os.environ["ORTHOSTRAT_NCCL_LIBRARY"]).ncclAllReduce
ask = lambda: cuda.cuDeviceGetCount(ctypes.byref(count))
print(ask(), cuda.cuInit(0), ask(), count.value)
"""
    variables = os.environ | standin.environment(devices=2)
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.split() == ["3", "0", "0", "2"]
    assert "before cuInit" in done.stderr


@needs_headers
def test_simultaneous_builds_compile_once_and_an_edit_compiles_again(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "SOURCES", tmp_path)
    monkeypatch.setattr(builder, "BUILD", tmp_path / "build")

    def compile_it(_=None):
        library = builder._compile("libone.so", "*.c")
        return library, library.stat().st_ino

    (tmp_path / "one.c").write_text("int one = 1;")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(compile_it, range(4)))
    (tmp_path / "one.c").write_text("int one = 2;")
    assert compile_it()[0] != first[0]


def test_a_missing_header_is_named(monkeypatch):
    monkeypatch.setitem(builder.HEADERS, "absent.h", "its-wheel")
    assert "absent.h (from its-wheel)" in standin.skip_reason()
