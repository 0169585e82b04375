"""The real NVRTC: finding it, and what it makes of our kernel."""

import ctypes.util
import os
import re
import subprocess
from pathlib import Path

import pytest
import standin
from support.devices import needs_standin
from support.processes import DEADLINE, python_output
from support.wheels import NVRTC_LAYOUTS, NVRTC_WHEEL, needs_nvrtc_wheel

import orthostrat
from orthostrat import _core
from orthostrat._interop.libraries import nvrtc_path

PATH = "print(orthostrat._core._nvrtc()[2].decode())"

# A process keeps the first NVRTC that it loads.
in_a_fresh_process = pytest.mark.ranks(1)


@needs_nvrtc_wheel
@in_a_fresh_process
@pytest.mark.parametrize(
    "capability",
    [pytest.param(75, marks=pytest.mark.slow), 90, pytest.param(120, marks=pytest.mark.slow)],
)
def test_the_kernel_compiles_to_a_cubin_without_warnings(capability):
    assert _core._nvrtc() == (13, 0, os.fsencode(NVRTC_WHEEL))
    image, log = _core._compile_convert(capability)
    assert log == ""
    assert image.startswith(b"\x7fELF")
    assert b".text.orthostrat_convert\0" in image
    assert f"-arch sm_{capability} ".encode() in image


@needs_nvrtc_wheel
@in_a_fresh_process
def test_a_gpu_newer_than_nvrtc_gets_ptx_that_is_exact_wide_and_kept_in_registers(tmp_path):
    image, log = _core._compile_convert(990)
    ptx = image.removesuffix(b"\0").decode()
    assert (log, ".target sm_121\n" in ptx) == ("", True)
    arithmetic = set(re.findall(r"\b(?:div|rcp|mul|fma|add)\.[\w.]*f\d\d\b", ptx))
    assert arithmetic == {"div.rn.f32", "div.rn.f64", "mul.rn.f32", "mul.rn.f64"}
    assert not re.search(r"\.ftz|\.local|\b(ld|st)\.(?!global|param)", ptx)
    assert "ld.global.v4" in ptx
    assert "st.global.v4" in ptx
    (tmp_path / "move.ptx").write_text(ptx)
    strict = ["--warning-as-error", "--warn-on-spills", "--warn-on-local-memory-usage"]
    command = [Path(NVRTC_WHEEL).parents[1] / "bin/ptxas", "-arch=sm_121", *strict, "move.ptx"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=DEADLINE)


@needs_nvrtc_wheel
@in_a_fresh_process
def test_a_gpu_older_than_nvrtc_supports_is_told_the_remedy():
    with pytest.raises(orthostrat.BackendError, match=r"13.0 .* capability 7.0; .*nvrtc-cu12"):
        _core._compile_convert(70)


@needs_nvrtc_wheel
def test_absent_builtins_are_named(tmp_path):
    if ctypes.util.find_library("nvrtc-builtins"):
        pytest.skip("this system has an NVRTC of its own")
    alone = tmp_path / NVRTC_LAYOUTS[13]
    alone.parent.mkdir(parents=True)
    alone.symlink_to(NVRTC_WHEEL)
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); orthostrat._core._compile_convert(90)"
    )
    assert re.search(
        r"BackendError: .*\n.*open libnvrtc-builtins.so.13.0", python_output(script, "-S")
    )


@needs_standin
def test_a_loaded_copy_comes_before_the_wheel_and_that_before_the_systems():
    other = standin.build().nvrtc
    assert python_output(f"import ctypes; ctypes.CDLL({str(other)!r}); {PATH}") == str(other)
    assert python_output(PATH, LD_LIBRARY_PATH=str(other.parent)) == (NVRTC_WHEEL or str(other))
    assert python_output(PATH, "-S", LD_LIBRARY_PATH=str(other.parent)) == str(other)


def test_wheels_of_cuda_13_and_12_are_found_and_the_older_is_preferred(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert nvrtc_path() == b""
    for major in (13, 12):
        library = tmp_path / NVRTC_LAYOUTS[major]
        library.parent.mkdir(parents=True)
        library.touch()
        assert nvrtc_path() == bytes(library)


def test_a_failed_load_lists_what_was_tried_and_the_remedy(tmp_path):
    if ctypes.util.find_library("nvrtc"):
        pytest.skip("this system has an NVRTC of its own")
    broken = tmp_path / NVRTC_LAYOUTS[12]
    broken.parent.mkdir(parents=True)
    broken.write_text("no library")
    with_wheel = f"import sys; sys.path.append({str(tmp_path)!r}); {PATH}"
    for script, second in [(PATH, "a wheel on Python's path: there is"), (with_wheel, str(broken))]:
        advice, _, tried = python_output(script, "-S").partition("Tried:\n")
        assert "pip install nvidia-cuda-nvrtc" in advice
        names = [f"libnvrtc.so{suffix}: " for suffix in (".12", ".13", ".11.2", "")]
        for line, start in zip(tried.splitlines(), ["a copy", second, *names], strict=True):
            assert line.strip().startswith(start)

    broken.unlink()
    broken.symlink_to(_core.__file__)
    assert "is not NVRTC 11.2 or later: it lacks nvrtcGetErrorString" in python_output(
        with_wheel, "-S"
    )
