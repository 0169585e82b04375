"""What `orthostrat.nccl` offers besides `join`, and what `join` refuses at once."""

import ctypes.util
import enum
import random
import re
from pathlib import Path

import numpy as np
import pytest
import standin
from support.devices import needs_standin
from support.processes import python_output
from support.wheels import NCCL_WHEEL, needs_nccl_wheel

import orthostrat
from orthostrat import ReduceOp, nccl

ID = bytes(range(128))
TEXT = nccl.serialize_unique_id(ID)


def test_ids_survive_as_text_with_their_zeros():
    generator = random.Random(0)
    for raw in [bytes(128), b"\x01" * 128, b"\xff" * 128, ID, generator.randbytes(128)]:
        text = nccl.serialize_unique_id(raw)
        assert text == "".join(f"{byte:02x}" for byte in raw)
        assert nccl.serialize_unique_id(bytearray(raw)) == text
        for form in (text, text.upper(), f" \t{text}\r\n", f"{text}\n".encode()):
            assert nccl.parse_unique_id(form) == raw


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("", ValueError, "256 hex digits, but this one has 0;"),
        (TEXT[:-1], ValueError, "has 255;"),
        (TEXT + "00", ValueError, "has 258;"),
        ("0x" + TEXT[2:], ValueError, "has 'x' at index 1;"),
        (f"{TEXT[:10]}  {TEXT[12:]}", ValueError, "has ' ' at index 10;"),
        (TEXT[:-1] + "\N{ARABIC-INDIC DIGIT ONE}", ValueError, "at index 255;"),
        (ID, ValueError, "at index 0;"),
        (None, TypeError, "a str, not NoneType;"),
    ],
    ids=range(8),
)
def test_malformed_text_is_refused_with_cause_and_remedy(text, error, cause):
    with pytest.raises(error, match=f"{cause} pass .* serialize_unique_id returned"):
        nccl.parse_unique_id(text)


@pytest.mark.parametrize("use", [nccl.serialize_unique_id, lambda id: nccl.join(id, 0, 1)])
def test_a_malformed_id_is_refused_with_cause_and_remedy(use):
    for given, error, message in [
        (ID[:-1], ValueError, "128 bytes, but this one has 127; pass on all"),
        (TEXT.encode(), ValueError, "has 256; .*parse_unique_id"),
        (TEXT, TypeError, "128 bytes, not str; .*parse_unique_id"),
        (128, TypeError, "128 bytes, not int; use get_unique_id"),
    ]:
        with pytest.raises(error, match=message):
            use(given)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rank": 2}, ValueError, "rank is 2 and size is 2"),
        ({"rank": -1}, ValueError, "rank is -1"),
        ({"size": 2**20 + 1}, ValueError, "size <= 1048576"),
        ({"size": 2.0}, TypeError, "size must be an integer, not float"),
        ({"device": "cpu"}, ValueError, "must be a CUDA device, .* not 'cpu'"),
        ({"device": None}, ValueError, "must be a CUDA device, .* not None"),
        ({"device": -1}, ValueError, "device must be .* not -1"),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"nccl_config": {"colour": 1}}, ValueError, "colour"),
    ],
)
def test_join_refuses_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        nccl.join(ID, **{"rank": 0, "size": 2} | change)


def test_reductions_are_matched_by_name_and_unknown_codes_are_user_defined():
    foreign = enum.IntEnum("Foreign", {"MAX": 4, "PRODUCT": 2})
    bitwise = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
    for op in bitwise:
        with pytest.raises(ValueError, match=f"NCCL lacks the reduction {op.name.lower()}"):
            nccl.to_nccl_op(op)
    for op in set(ReduceOp) - set(bitwise):
        assert nccl.op_name(nccl.to_nccl_op(op)) == nccl.op_name(op) == op.name
        assert nccl.to_nccl_op(op.name.lower()) == nccl.to_nccl_op(op)
    assert [nccl.to_nccl_op(op) for op in foreign] == [2, 1]
    assert [nccl.op_name(code) for code in (np.int32(3), 5, -1)] == ["MIN", "UDF_5", "UDF_-1"]
    for unknown in (1, "xor", None):
        with pytest.raises(ValueError, match="op must be"):
            nccl.to_nccl_op(unknown)


def test_an_unknown_data_type_is_refused():
    for code in (-1, 12, 2**70):
        with pytest.raises(ValueError, match=f"0 to 11, not {code}"):
            nccl.dtype_name(code)
    with pytest.raises(TypeError, match="code must be an integer, not str"):
        nccl.dtype_name("7")


@needs_nccl_wheel
def test_codes_are_those_of_the_real_header():
    header = (Path(NCCL_WHEEL).parents[1] / "include/nccl.h").read_text()
    codes = {name: int(code) for name, code in re.findall(r"\bnccl(\w+)\s*= (\d+)", header)}
    for op in ("Sum", "Prod", "Max", "Min", "Avg"):
        assert nccl.to_nccl_op(op) == codes[op]
        assert nccl.op_name(codes[op]) == op.upper()
    fp8 = {"Float8e4m3": "float8_e4m3fn", "Float8e5m2": "float8_e5m2"}
    types = [name for name in codes if re.match(r"(Int|Uint|Float|Bfloat)\d", name)]
    assert len(types) >= 10
    for name in types:
        assert nccl.dtype_name(codes[name]) == fp8.get(name, name.lower())


def test_without_nccl_only_what_needs_it_raises(tmp_path):
    absent = {"ORTHOSTRAT_NCCL_LIBRARY": str(tmp_path / "absent.so")}
    script = "n = orthostrat.nccl; print(n.is_available(), n.op_name(n.to_nccl_op('max')))"
    assert python_output(script, **absent) == "False MAX"
    for call in ("version", "get_unique_id"):
        assert "BackendError: cannot load the NCCL" in python_output(
            f"orthostrat.nccl.{call}()", **absent
        )


@needs_nccl_wheel
def test_the_real_nccl_gives_its_version_and_ids_without_a_driver():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this system has a CUDA driver")
    script = """
n = orthostrat.nccl
one, other = n.get_unique_id(), n.get_unique_id()
print(n.version() > 21400, n.is_available(), type(one).__name__, len(one), one != other)
try:
    n.join(one, 0, 2)
except orthostrat.BackendError as error:
    print(error)
"""
    facts, complaint = python_output(
        script, NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0"
    ).splitlines()
    assert facts == "True False bytes 128 True"
    assert "NVIDIA's driver" in complaint


@needs_standin
def test_is_available_needs_a_device_and_starts_no_job():
    script = (
        "n = orthostrat.nccl; print(n.is_available(), n.version(), orthostrat.is_initialized())"
    )
    assert python_output(script, **standin.environment("2.14.3")) == "True 21403 False"
    assert python_output(script, **standin.environment("2.14.3", devices=0)) == "False 21403 False"
    assert "nccl" in orthostrat.__all__
