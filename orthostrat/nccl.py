"""NCCL itself: its version, its codes, and groups that are made from a unique id alone."""

from __future__ import annotations

import operator
from typing import SupportsIndex

from orthostrat import _core
from orthostrat._errors import BackendError as _BackendError
from orthostrat._job import settings as _settings

__all__ = [
    "dtype_name",
    "get_unique_id",
    "is_available",
    "join",
    "op_name",
    "parse_unique_id",
    "serialize_unique_id",
    "to_nccl_op",
    "version",
]

_ID_BYTES = 128
_MAX_SIZE = 2**20
# In the order of ncclRedOp_t and of ncclDataType_t.
_OPS = ("SUM", "PROD", "MAX", "MIN", "AVG")
_DTYPES = (
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
)


def is_available() -> bool:
    """Whether NCCL loads and the driver sees a GPU. It initialises the driver, and never raises."""
    try:
        _core._nccl_version()
        _core._check_driver()
    except _BackendError:
        return False
    return True


def version() -> int:
    """NCCL's version code: 22809 for 2.28.9. It needs no driver; without NCCL it raises."""
    return _core._nccl_version()


def get_unique_id() -> bytes:
    """A new unique id of 128 bytes, which serves for one `join`.

    NCCL listens on a TCP port in this process, which must live until all members have joined.
    """
    return _core._nccl_unique_id()


def _checked_id(id: object) -> bytes:
    if not isinstance(id, bytes | bytearray | memoryview):
        remedy = "pass text to parse_unique_id" if isinstance(id, str) else "use get_unique_id"
        raise TypeError(f"a unique id is {_ID_BYTES} bytes, not {type(id).__name__}; {remedy}")
    raw = bytes(id)
    if len(raw) != _ID_BYTES:
        raise ValueError(
            f"a unique id is {_ID_BYTES} bytes, but this one has {len(raw)}; pass on all that "
            "get_unique_id returned, or use parse_unique_id if these are hex digits"
        )
    return raw


def serialize_unique_id(id: bytes | bytearray | memoryview) -> str:
    """The id as 256 lower-case hex digits."""
    return _checked_id(id).hex()


def parse_unique_id(text: str | bytes) -> bytes:
    """Undo `serialize_unique_id`. Either case will do, and whitespace around the digits."""
    if not isinstance(text, str | bytes):
        raise TypeError(
            f"a unique id's text is a str, not {type(text).__name__}; "
            "pass what serialize_unique_id returned"
        )
    digits = (text if isinstance(text, str) else text.decode("latin-1")).strip()
    rest = digits.lstrip("0123456789abcdefABCDEF")
    if not rest and len(digits) == 2 * _ID_BYTES:
        return bytes.fromhex(digits)
    found = f"{rest[0]!r} at index {len(digits) - len(rest)}" if rest else len(digits)
    raise ValueError(
        f"a unique id's text is {2 * _ID_BYTES} hex digits, but this one has {found}; "
        "pass all that serialize_unique_id returned, and read a file only once it is complete"
    )


def _integer(value: SupportsIndex, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None


def to_nccl_op(op: object) -> int:
    """The `ncclRedOp_t` for any `op` that `Group.all_reduce` takes."""
    return _OPS.index(_core._reduction_name(op).upper())


def op_name(code: SupportsIndex) -> str:
    """The name of an `ncclRedOp_t`: "SUM", "PROD", "MAX", "MIN", "AVG" or "UDF_<code>"."""
    # A ReduceOp is an integer too, but not numbered as NCCL's are.
    number = to_nccl_op(code) if hasattr(code, "name") else _integer(code, "code")
    return _OPS[number] if 0 <= number < len(_OPS) else f"UDF_{number}"


def dtype_name(code: SupportsIndex) -> str:
    """The name of an `ncclDataType_t`, as NumPy and torch spell it."""
    number = _integer(code, "code")
    if not 0 <= number < len(_DTYPES):
        raise ValueError(f"NCCL's data types are 0 to {len(_DTYPES) - 1}, not {number}")
    return _DTYPES[number]


def join(
    unique_id: bytes | bytearray | memoryview,
    rank: int,
    size: int,
    device: object = 0,
    *,
    timeout: float | None = None,
    nccl_config: dict[str, int | str] | None = None,
    check: bool | None = None,
) -> _core.Group:
    """A group of the `size` processes that call this with one id, for CUDA tensors on `device`.

    It blocks until all have called it, and neither needs nor starts the job. `timeout`, in seconds,
    is for joining and for the group's calls; by default it is ORTHOSTRAT_TIMEOUT, or 1800. Calls
    are compared in the background unless `check`, or else ORTHOSTRAT_CHECK, is false on all ranks.
    """
    raw, rank, size = _checked_id(unique_id), _integer(rank, "rank"), _integer(size, "size")
    if not 0 <= rank < size <= _MAX_SIZE:
        raise ValueError(
            f"rank is {rank} and size is {size}, but 0 <= rank < size <= {_MAX_SIZE} must hold"
        )
    timeout, check = _settings.choose_timeout(timeout), _settings.choose_check(check)
    log = _settings.choose_log()
    return _core._nccl_join(raw, rank, size, device, timeout, nccl_config, check, log)
