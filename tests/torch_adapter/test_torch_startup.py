"""How torch finds the backend, and how the backend finds the job."""

import importlib.metadata
import importlib.util
import socket
import subprocess
import sys

import pytest
from support import launched
from support.frameworks import needs_torch
from support.launched import reports
from support.processes import DEADLINE, clean_environ, run_together


def python(program, *flags, cwd=None):
    command = [sys.executable, *flags, "-c", program]
    return subprocess.run(
        command, env=clean_environ(), cwd=cwd, capture_output=True, text=True, timeout=DEADLINE
    )


@needs_torch
def test_torch_finds_the_backend_without_an_import_and_is_otherwise_unchanged():
    if "orthostrat" not in importlib.metadata.entry_points(group="torch.backends").names:
        pytest.skip("needs orthostrat to be installed")
    result = python("""if True:
        import os, sys, torch, torch.distributed as dist
        print("orthostrat.torch" in sys.modules)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        for backend in (None, "cpu:gloo", "orthostrat"):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            dist.all_reduce(torch.ones(1))
            print(dist.group.WORLD.name())
            dist.destroy_process_group()""")
    assert result.stdout.split() == ["False", "gloo", "gloo", "orthostrat"], result.stderr


@needs_torch
@pytest.mark.slow
def test_a_newer_torch_finds_the_backend_without_autoloading():
    if (
        not {"orthostrat", "gloo"}
        <= importlib.metadata.entry_points(group="torch.distributed.backends").names
    ):
        pytest.skip("needs orthostrat to be installed, and torch 2.14")
    result = python("""if True:
        import os
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        import torch.distributed as dist
        print("orthostrat" in dist.Backend.backend_list)
        dist.init_process_group("orthostrat", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name(), type(dist.Backend._plugins).__name__)
        dist.destroy_process_group()""")
    assert result.stdout.split() == ["False", "orthostrat", "dict"], result.stderr


@pytest.mark.parametrize(
    ("module", "needed", "old"),
    [("torch", "torch 2.7", "2.6.0+cu124"), ("paddle", "paddlepaddle 3.0", "2.6.2")],
)
def test_a_missing_or_old_framework_is_named(module, needed, old, tmp_path):
    def message():
        program = f"try: import orthostrat.{module}\nexcept ImportError as error: print(error)"
        return python(program, "-S", cwd=tmp_path).stdout

    assert f"needs {needed} or later, which is not installed" in message()
    (tmp_path / f"{module}.py").write_text(f"__version__ = {old!r}")
    assert f"needs {needed} or later, but found {old}" in message()


@needs_torch
def test_ranks_that_only_torch_knows_of(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        environ = clean_environ() | {"FREE_PORT": str(probe.getsockname()[1])}
    command = [sys.executable, launched.__file__, "torch_backend_under_spawn", 3]
    facts = reports(tmp_path, *run_together([command], environ, tmp_path))
    assert facts["fil"] == [[0, 1, 2]] * 3
    assert facts["ended"] == [True] * 3
    assert facts["tcp"] == [[2, 1, 0]] * 3
    assert facts["last"] == [[2, 1, 0], [4, 2, 0], [4, 2, 0]]


@needs_torch
@pytest.mark.slow
def test_a_spawned_child_has_torchs_place_or_is_refused_and_a_fake_place_is_none(tmp_path):
    (tmp_path / "script.py").write_text("""if True:
        import os, pytest, torch, torch.distributed as dist, orthostrat
        def child(rank):
            if rank:
                with pytest.raises(orthostrat.BackendError, match="process 1 of torch.multi"):
                    orthostrat.get_rank()
            store = f"file://{os.getcwd()}/store"
            dist.init_process_group("gloo", store, rank=1 - rank, world_size=2)
            assert orthostrat.ParallelContext().global_rank == 1 - rank
            assert orthostrat.get_group().all_gather_object(rank) == [1, 0]
            orthostrat.shutdown()
            dist.destroy_process_group()
        torch.multiprocessing.start_processes(child, nprocs=2, start_method="fork")
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", rank=1, world_size=8, store=FakeStore())
        assert (orthostrat.get_rank(), orthostrat.get_world_size()) == (0, 1)""")
    environ = clean_environ() | {"GLOO_SOCKET_IFNAME": "lo"}
    (result,) = run_together([[sys.executable, "script.py"]], environ, tmp_path)
    assert result.returncode == 0, result.stderr


@needs_torch
@pytest.mark.slow
def test_exit_is_clean_with_a_future_pending(tmp_path):
    (tmp_path / "script.py").write_text("""if True:
        import torch, torch.distributed as dist, orthostrat.torch
        dist.init_process_group("orthostrat")
        group = dist.new_group()
        dist.barrier()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()""")
    command = [sys.executable, "-m", "orthostrat", "run", "-n", 2, "script.py"]
    (result,) = run_together([command], clean_environ(), tmp_path)
    assert result.returncode == 0, result.stderr
