"""Finding the libraries, and our declarations against the real ones."""

import ctypes.util
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import standin
from support.devices import needs_standin
from support.paths import CSRC
from support.processes import DEADLINE, python_output
from support.wheels import NCCL_WHEEL, needs_nccl_wheel

HEADERS = [
    CSRC / f"{name}_api.h" for name in ("device/driver", "backends/nccl/nccl", "device/nvrtc")
]
VERSION = "print(orthostrat._core._nccl_version())"
CUDA_TENSOR = """
class Tensor:
    __cuda_array_interface__ = {"version": 3, "shape": (1,), "typestr": "<f4", "data": (64, False)}
orthostrat.get_group().all_reduce(Tensor())
"""


def compile_c(*arguments):
    includes = [f"-isystem{folder}" for folder in standin.include_dirs()]
    command = [*shlex.split(os.environ.get("CC", "cc")), "-std=c11", f"-I{CSRC}", *includes]
    subprocess.run([*command, *arguments], check=True, timeout=DEADLINE)


@needs_standin
def test_declarations_agree_with_the_real_headers(tmp_path):
    source = Path(__file__).with_name("nccl_declarations.c")
    compile_c(source, "-o", tmp_path / "check")
    assert subprocess.run([tmp_path / "check"], timeout=DEADLINE).returncode == 0

    declared = "".join(header.read_text() for header in HEADERS)
    constants = set(re.findall(r"\bOST_(?:CU|NCCL|NVRTC)_\w+", declared))
    ours_alone = {"OST_NCCL_CONFIG_VERSION", "OST_NCCL_OLDEST_VERSION"}
    assert constants - set(re.findall(r"\w+", source.read_text())) == ours_alone


@needs_standin
def test_no_driver_function_is_loaded_under_the_name_of_an_older_abi(tmp_path):
    names = re.findall(r"X\(CUresult, (\w+),", HEADERS[0].read_text())
    (tmp_path / "macros.c").write_text("#include <cuda.h>")
    compile_c("-E", "-dM", tmp_path / "macros.c", "-o", tmp_path / "macros")
    renamed = dict(re.findall(r"#define (cu\w+) (cu\w+_v\d)\n", (tmp_path / "macros").read_text()))
    assert "cuEventDestroy" in renamed
    assert "cuInit" in names
    assert not renamed.keys() & names


@needs_nccl_wheel
def test_the_real_nccl_is_found_in_its_wheel_and_has_every_symbol():
    header = (Path(NCCL_WHEEL).parents[1] / "include/nccl.h").read_text()
    assert python_output(VERSION) == re.search(r"#define NCCL_VERSION_CODE (\d+)", header)[1]
    optional = HEADERS[1].read_text().partition("OST_NCCL_TRANSFER_FUNCTIONS")[2]
    names = re.findall(r"X\(ncclResult_t, (\w+),", optional)
    look_up = f"import ctypes; print(sum(hasattr(ctypes.CDLL({NCCL_WHEEL!r}), n) for n in {names}))"
    assert python_output(look_up) == str(len(names))


@needs_standin
def test_a_named_library_comes_first_and_a_loaded_one_before_the_wheel():
    old, new = (str(standin.build(version).nccl) for version in ("2.14.3", None))
    assert python_output(VERSION, ORTHOSTRAT_NCCL_LIBRARY=old) == "21403"
    assert python_output(f"import ctypes; ctypes.CDLL({old!r}); {VERSION}") == "21403"
    loading_new = f"import ctypes; ctypes.CDLL({new!r}); {VERSION}"
    assert python_output(loading_new, ORTHOSTRAT_NCCL_LIBRARY=old) == "21403"
    assert python_output(VERSION, "-S", LD_LIBRARY_PATH=str(Path(old).parent)) == "21403"


def test_a_named_library_that_is_unfit_is_not_replaced_by_another(tmp_path):
    absent = str(tmp_path / "absent.so")
    complaint = python_output("orthostrat.init('nccl')", ORTHOSTRAT_NCCL_LIBRARY=absent)
    assert "BackendError: cannot load the NCCL that ORTHOSTRAT_NCCL_LIBRARY names" in complaint
    assert absent in complaint
    complaint = python_output("orthostrat.init('nccl')", ORTHOSTRAT_NCCL_LIBRARY="libm.so.6")
    assert "libm.so.6 is not NCCL 2.14.3 or later: it lacks ncclGetVersion" in complaint


def test_a_failed_load_lists_what_was_tried(tmp_path):
    if ctypes.util.find_library("nccl"):
        pytest.skip("this system has an NCCL of its own")
    broken = tmp_path / "nvidia/nccl/lib/libnccl.so.2"
    broken.parent.mkdir(parents=True)
    broken.write_text("no library")
    for setup, second in [
        ("", "nvidia/nccl/lib on Python's path: there is none"),
        (f"import sys; sys.path.append({str(tmp_path)!r}); ", f"{broken}: "),
    ]:
        tried = python_output(setup + VERSION, "-S").partition("Tried:\n")[2].splitlines()
        starts = ["a copy that is loaded already", second, "libnccl.so.2: cannot open"]
        assert len(tried) == len(starts)
        assert all(map(str.startswith, map(str.strip, tried), starts)), tried


def test_a_cuda_tensor_without_a_driver_names_the_remedy():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this system has a CUDA driver")
    assert re.search(
        r"BackendError: .*NVIDIA's driver.*libcuda.so.1.*install it", python_output(CUDA_TENSOR)
    )


@needs_standin
def test_a_driver_without_devices_or_a_false_address_is_named():
    assert "CUDA_VISIBLE_DEVICES" in python_output(CUDA_TENSOR, **standin.environment(devices=0))
    assert "0x40, is not CUDA memory" in python_output(CUDA_TENSOR, **standin.environment())
