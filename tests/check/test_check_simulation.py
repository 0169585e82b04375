"""Scripts for GPUs run on the CPU, with real or with fake tensors."""

import re
from pathlib import Path

import pytest
from support.checking import check, check_file, marks
from support.paths import BENCHMARKS

from orthostrat._simulate import NOTES, missing_kernels

pytest.importorskip("torch", reason="torch is not installed")

PROGRAMS = Path(__file__).with_name("programs")
START = """\
import sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
rank = dist.get_rank()
"""
PARALLELISM = {
    "ddp": "ddp ddp_options ddp_join ddp_mixed_precision zero",
    "sharding": "fsdp1 fsdp2 hsdp tensor_parallel fsdp2_and_tensor_parallel experts",
    "pipelines": """GPipe 1F1B Interleaved1F1B LoopedBFS InterleavedZeroBubble ZBVZeroBubble
        pipeline_and_fsdp2""",
}


def kind_of(note):
    kinds = (kind for kind, text in NOTES.items() if text[1:] in note["summary"])
    return next(kinds, note["kind"])


def assert_notes_are_as_marked(checked, source):
    """There is a note of the right kind for each line that ends with a kind, and no other."""
    assert checked.status == 0, checked.text + checked.stderr
    due = {
        (number, match[1])
        for number, line in enumerate(source.splitlines(), 1)
        if (match := re.search(r"  # (\w+)$", line))
    }
    notes = checked.report["notes"]
    assert {(side["line"], kind_of(note)) for note in notes for side in note["sides"]} == due


@pytest.mark.parametrize("options", [[], pytest.param(["--fake-tensors"], marks=pytest.mark.slow)])
def test_what_scripts_ask_of_cuda_runs_on_the_cpu(tmp_path, options):
    program = PROGRAMS / "cuda_calls.py"
    checked = check_file(tmp_path, 2, *options, program)
    assert (checked.status, checked.stderr) == (0, ""), checked.text
    if not options:
        assert_notes_are_as_marked(checked, program.read_text("utf-8"))


def test_fake_tensors_take_no_memory_and_made_up_values_are_noted(tmp_path):
    program = PROGRAMS / "fake_tensors.py"
    (tmp_path / "model.pt").write_text("trained")
    checked = check_file(tmp_path, 3, "--fake-tensors", program, tmp_path)
    assert_notes_are_as_marked(checked, program.read_text("utf-8"))
    assert (tmp_path / "model.pt").read_text() == "trained"
    assert (tmp_path / "step2.pt").exists()
    assert max(group["bytes"] for group in checked.report["groups"]) > 1 << 38


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "difference"),
    [
        ("dist.all_reduce(torch.ones((1 << 34) + rank))", "size"),
        (
            "dist.broadcast(torch.ones(1 << 34, dtype=[torch.half, torch.bfloat16][rank]), 0)",
            "type",
        ),
        ("[dist.send, dist.recv][rank](torch.ones(1 << 17, 1 << 17 + rank), 1 - rank)", "size"),
    ],
)
def test_calls_on_fake_tensors_are_compared(tmp_path, call, difference):
    checked = check(tmp_path, f"{START}{call}  # here\n", 2, "--fake-tensors")
    assert set(marks(checked.only(1, "mismatch")).values()) == {"here"}
    assert difference in checked.report["faults"][0]["message"]


@pytest.mark.slow
def test_no_checkpoint_is_written_from_fake_tensors(tmp_path):
    pytest.importorskip("safetensors", reason="safetensors is not installed")
    source = f"""{START}
import orthostrat, safetensors.torch, torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
plain = {{"weight": torch.ones(1 << 17, 1 << 17)}}
mesh, layout = init_device_mesh("cuda", (2,)), orthostrat.Layout({{"dp": 2}})
sharded = {{"weight": distribute_tensor(plain["weight"], mesh, [Shard(0)])}}
torch.save(sharded, "saved/torch.pt")  # save
safetensors.torch.save_file(plain, "saved/model.safetensors")  # save
dcp.save(sharded, checkpoint_id="saved/dcp")  # save
orthostrat.save_sharded("saved/ours", sharded, layout)  # save
orthostrat.save_sharded("saved/ours", plain, layout, sync_op=False).wait()  # save
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
orthostrat.compare_replicas(model.state_dict(), layout)  # compare
orthostrat.Reshard(sharded, layout, plain, layout).run()  # reshard
"""
    (tmp_path / "saved").mkdir()
    assert_notes_are_as_marked(check(tmp_path, source, 2, "--fake-tensors"), source)
    assert list((tmp_path / "saved").iterdir()) == []


@pytest.mark.slow
def test_fake_tensors_destroy_no_earlier_checkpoint(tmp_path):
    source = f"""{START}
import io, os, pathlib, pickle, shutil, numpy, pytest
weight, own = torch.ones(2000), pathlib.Path(f"own{{rank}}.pt")
torch.save(weight, buffer := io.BytesIO())
own.write_bytes(buffer.getvalue())
for destroy in [
    lambda: torch.save(weight, open("old/model.pt", "wb")),
    lambda: pickle.dump(weight, open("link.pt", "wb")),
    lambda: numpy.save("old/model.npy", numpy.ones(2)),
    lambda: os.replace(own, b"old/model.pt"),
    lambda: shutil.copy(own, "old/model.pt"),
    lambda: os.truncate("old/model.pt", 0),
    lambda: os.unlink("model.pt", dir_fd=os.open("old", os.O_RDONLY)),
    lambda: pathlib.Path("old/model.pt").unlink(),
    lambda: shutil.rmtree("old", ignore_errors=True),
]:
    with pytest.raises(PermissionError, match="--fake-tensors"):
        destroy()
torch.save({{"step": 1}}, "old/model.pt")  # keep
own.unlink()
pathlib.Path("log.txt").write_text("new")
dist.barrier()
"""
    held = {"model.pt": b"PK\0trained", "model.npy": b"\1\0trained", "config.json": b"{}"}
    (tmp_path / "old").mkdir()
    for name, content in held.items():
        (tmp_path / "old" / name).write_bytes(content)
    (tmp_path / "link.pt").symlink_to("old/model.pt")
    (tmp_path / "log.txt").write_text("old")
    assert_notes_are_as_marked(check(tmp_path, source, 2, "--fake-tensors"), source)
    assert {each.name: each.read_bytes() for each in (tmp_path / "old").iterdir()} == held
    assert (tmp_path / "log.txt").read_text() == "new"


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--fake-tensors"]], ids=["real", "fake"])
@pytest.mark.parametrize("family", PARALLELISM)
def test_torchs_own_parallelism_raises_no_alarm(tmp_path, family, options):
    cases = PARALLELISM[family].split()
    checked = check_file(tmp_path, 4, *options, PROGRAMS / "torch_parallelism.py", *cases)
    assert checked.status == 0, checked.text + checked.stderr
    kinds = set(map(kind_of, checked.report["notes"]))
    assert kinds <= ({"read", "shape"} if options else set()), checked.text


@pytest.mark.slow
def test_the_benchmarks_model_is_checked(tmp_path):
    arguments = BENCHMARKS / "llama_step.py", "--tp", "2", "--layers", "1"
    assert check_file(tmp_path, 4, "--fake-tensors", *arguments).status == 0


@pytest.mark.slow
def test_an_operator_for_cuda_only_is_refused_unless_it_can_be_faked(tmp_path):
    source = f"""{START}
@torch.library.custom_op("mine::fused", mutates_args=(), device_types="cuda")
def fused(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError
fused.register_fake(torch.empty_like)
dist.all_reduce(fused(torch.ones(4, device="cuda")))
"""
    refused = check(tmp_path, source, 2)
    assert refused.status == 2
    assert "needs the operator mine::fused" in refused.text
    assert "train.py:9" in refused.text
    check(tmp_path, source, 2, "--fake-tensors").assert_clean()


def raised_in(path, error):
    try:
        exec(compile("raise error", path, "exec"), {"error": error})
    except Exception as raised:
        return raised


@pytest.mark.parametrize(
    ("path", "error", "named"),
    [
        ("train.py", ModuleNotFoundError(name="flash_attn"), "flash_attn"),
        ("/env/site-packages/triton/runtime/driver.py", RuntimeError("0 active drivers"), "triton"),
        ("train.py", ImportError("libcudart.so.12: cannot open shared object"), "libcudart.so.12"),
        ("/env/site-packages/torch/utils/cpp_extension.py", OSError("CUDA_HOME"), "cpp_extension"),
        ("train.py", ModuleNotFoundError(name="tritonclient"), None),
        ("/home/triton/train.py", ValueError("CUDA_HOME"), None),
    ],
)
def test_a_need_for_cuda_kernels_is_told_from_other_failures(path, error, named):
    reason = missing_kernels(raised_in(path, error))
    assert named in reason if named else reason is None
