"""Real torch tensors in CPU memory."""

import gc
import subprocess
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.paths import CSRC

import orthostrat

torch = pytest.importorskip("torch", reason="torch is not installed")


@pytest.mark.ranks(2)
def test_types_agree_with_numpys(world):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"
    names += " float64 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz"
    for name in names.split():
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        sent = np.array([0, 1, 1]).astype(dtype)
        received = torch.zeros(3, dtype=getattr(torch, name))
        world.broadcast(received if world.rank else sent, 0)
        if world.rank:
            assert received.view(torch.uint8).tolist() == sent.view("uint8").tolist()


@pytest.mark.ranks(2)
def test_parameters_views_and_subclasses(world):
    class Tagged(torch.Tensor):
        pass

    parameter = torch.nn.Parameter(torch.full((2, 3), world.rank + 1.0, dtype=torch.bfloat16))
    loss = (parameter * 2).sum()
    with torch.inference_mode():
        inferred = torch.tensor(world.rank + 1)
    whole = torch.ones(6)
    for tensor in (parameter, inferred, whole[2:4].as_subclass(Tagged), torch.empty(0, 3), loss):
        world.all_reduce(tensor)
    assert (parameter.tolist(), inferred.item(), loss.item()) == ([[3] * 3] * 2, 3, 36)
    assert whole.tolist() == [1, 1, 2, 2, 1, 1]
    loss.backward()
    assert parameter.grad.tolist() == [[2] * 3] * 2


@pytest.mark.ranks(2)
def test_reductions_are_matched_by_name(world):
    ops = torch.distributed.ReduceOp
    cases = [(ops.SUM, 8), (ops.MAX, 6), (ops.MIN, 2), (ops.PRODUCT, 12), (ops.AVG, 4)]
    for op, expected in [*cases, (ops(ops.MAX), 6)]:
        tensor = torch.tensor([2.0, 6.0][world.rank])
        world.all_reduce(tensor, op)
        assert tensor.item() == expected
    with pytest.raises(ValueError, match="float32 cannot be reduced with band"):
        world.all_reduce(tensor, ops.BAND)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.ranks(1)
def test_tensors_that_are_not_plain_memory_are_refused(world):
    freed = torch.ones(1 << 20)
    views = [freed[1:], freed[-1:]]
    freed.untyped_storage().resize_(0)
    number = torch.tensor([1 + 2j])
    for tensor, reason in [
        (torch.ones(2, 3).T, "not C-contiguous"),
        (torch.ones(1).expand(3), "not C-contiguous"),
        (number.conj(), "resolve_conj"),
        (number.conj().imag, "resolve_neg"),
        (torch.eye(2).to_sparse(), "storage"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.nn.UninitializedParameter(), "uninitialized"),
        *((tensor, "no memory behind it|storage of size 0") for tensor in [freed, *views]),
    ]:
        with pytest.raises(ValueError, match=reason) as caught:
            world.all_reduce(tensor)
        assert "\n" not in str(caught.value)
    out = np.zeros(1, "complex64")
    world.all_reduce(number.conj().resolve_conj(), out=out)
    assert out[0] == 1 - 2j


@pytest.mark.ranks(1)
def test_memory_outlives_a_swap_of_data_and_no_more(world):
    def send(**options):
        tensor = torch.arange(100_000)
        storage = weakref.ref(tensor.untyped_storage())
        task = world.send(tensor, 0, **options)
        tensor.data = torch.zeros(1, dtype=torch.int64)
        assert storage() is not None
        return task, storage

    first, second = torch.zeros(2, 100_000, dtype=torch.int64)
    task, posted = send(sync_op=False)
    world.recv(first, 0)
    task.wait()
    with orthostrat.batch():
        _, collected = send()
        world.recv(second, 0)
    assert first.tolist() == second.tolist() == list(range(100_000))
    world.all_reduce(first)
    blocking = weakref.ref(first.untyped_storage())
    del first, second
    gc.collect()
    assert (posted(), collected(), blocking()) == (None, None, None)


@pytest.mark.parametrize("vector_bytes", [64, 16])
@pytest.mark.ranks(2)
def test_flush_to_zero_in_one_rank_changes_nothing(world, vector_bytes):
    orthostrat._core._choose_reductions(vector_bytes)
    least = np.array([1], "uint32").view("float32")
    if not torch.set_flush_denormal(world.rank == 1):
        pytest.skip("this processor cannot flush to zero")
    for dtype in map(np.dtype, ("float16", ml_dtypes.bfloat16, "float32", "float64")):
        for length in (3, 50_001):
            for op, expected in {"sum": 8, "avg": 4, "max": 6, "min": 2}.items():
                subnormals = np.full(length, [2, 6][world.rank], f"u{dtype.itemsize}")
                world.all_reduce(subnormals.view(dtype), op)
                assert set(subnormals.tolist()) == {expected}
    assert (least + least).view("uint32")[0] == [2, 0][world.rank]


def test_our_dlpack_declarations_match_the_real_header():
    structs = {
        ("ost_dl_version", "DLPackVersion"): "major minor",
        ("ost_dl_dtype", "DLDataType"): "code bits lanes",
        ("ost_dl_tensor", "DLTensor"): "data device_type=device.device_type ndim dtype shape "
        "device_id=device.device_id strides byte_offset",
        ("ost_dl_unversioned", "DLManagedTensor"): "tensor=dl_tensor context=manager_ctx deleter",
        ("ost_dl_managed", "DLManagedTensorVersioned"): "version context=manager_ctx deleter "
        "flags tensor=dl_tensor",
        ("ost_dl_exchange", "DLPackExchangeAPI"): "version=header.version "
        "older_table=header.prev_api export_tensor=managed_tensor_from_py_object_no_sync "
        "current_stream=current_work_stream",
    }
    constants = (
        "MAJOR_VERSION=DLPACK_MAJOR_VERSION CPU=kDLCPU CUDA=kDLCUDA CUDA_HOST=kDLCUDAHost "
        "CUDA_MANAGED=kDLCUDAManaged READ_ONLY=DLPACK_FLAG_BITMASK_READ_ONLY INT=kDLInt "
        "IS_COPIED=DLPACK_FLAG_BITMASK_IS_COPIED UINT=kDLUInt FLOAT=kDLFloat BFLOAT=kDLBfloat "
        "COMPLEX=kDLComplex BOOL=kDLBool FIRST_FLOAT8=kDLFloat8_e3m4 LAST_FLOAT8=kDLFloat8_e8m0fnu"
    )
    claims = [f"(int)OST_DL_{pair.replace('=', ' == (int)')}" for pair in constants.split()]
    claims.append("offsetof(DLManagedTensor, dl_tensor) == 0")
    for name in "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split():  # noqa: SIM905
        claims.append(f"OST_FLOAT8_{name.upper()} - OST_FLOAT8_E3M4 == kDLFloat8_{name} - 7")
    for (ours, real), fields in structs.items():
        claims.append(f"sizeof({ours}) == sizeof({real})")
        for field in fields.split():
            mine, theirs = field.split("=")[0], field.split("=")[-1]
            claims.append(f"offsetof({ours}, {mine}) == offsetof({real}, {theirs})")
            claims.append(f"sizeof((({ours} *)0)->{mine}) == sizeof((({real} *)0)->{theirs})")
    header = Path(torch.__file__).parent / "include/ATen/dlpack.h"
    if "DLPackExchangeAPI" not in header.read_text():
        pytest.skip("this torch's dlpack.h is older than the declarations")
    lines = [f'#include "{path}"' for path in (header, "python/tensor/dlpack.h", "op/dtype.h")]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command = ["cc", "-std=c11", "-fsyntax-only", f"-I{CSRC}", "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True, timeout=60)
