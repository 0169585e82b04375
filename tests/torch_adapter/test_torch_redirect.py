"""`orthostrat run --torch-backend`: a script that asks for Gloo or NCCL gets orthostrat."""

import importlib.metadata
import socket
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
from support.processes import clean_environ, loopback_only, run_together
from support.torch_jobs import dist, torch
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh

import orthostrat
from orthostrat import _cli
from orthostrat._torch_plugin import register
from orthostrat.torch._process_group import ProcessGroup

pytestmark = pytest.mark.filterwarnings("ignore:Attempted to get default timeout for nccl")
needs_entry_point = pytest.mark.skipif(
    not importlib.metadata.entry_points(group="torch.backends", name="orthostrat"),
    reason="needs orthostrat to be installed",
)


@pytest.fixture
def redirected(monkeypatch):
    """Only for a test with ranks, as it lasts until the process ends."""
    monkeypatch.setenv("ORTHOSTRAT_TORCH_BACKEND", "1")
    monkeypatch.setenv("ORTHOSTRAT_TIMEOUT", "55")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    register()
    yield
    dist.destroy_process_group()


def is_ours(group):
    total = torch.ones(1)
    dist.all_reduce(total, group=group)
    assert total.item() == group.size()
    return isinstance(group, ProcessGroup)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["gloo", "NCCL", None, "cpu:gloo,cuda:nccl", "cpu:gloo"])
def test_every_group_is_ours_under_the_name_that_was_asked_for(backend, redirected):
    dist.init_process_group(backend)
    name = (backend or "undefined").lower()
    mesh = init_device_mesh("cpu", (1, 2))
    for group in (dist.group.WORLD, dist.new_group(), mesh.get_group(0), mesh.get_group(1)):
        assert is_ours(group)
        assert group.name() == "orthostrat"
        assert dist.get_backend(group) == name
        assert dist.get_backend_config(group) == str(dist.BackendConfig(name))

    side = dist.new_group([1], backend="gloo")
    if dist.get_rank() == 1:
        assert is_ours(side)
        assert dist.get_backend(side) is dist.Backend.GLOO
    else:
        assert side == dist.GroupMember.NON_GROUP_MEMBER
    dist.monitored_barrier(dist.new_group(backend="gloo"))


@pytest.mark.ranks(2)
def test_between_hosts_with_gpus_a_group_that_asks_for_the_cpu_has_it(
    redirected, simulate_hosts, monkeypatch
):
    simulate_hosts("ab")
    dist.init_process_group("cpu:gloo,cuda:nccl")
    on_cpu = [dist.group.WORLD, *(dist.new_group(backend=b) for b in ("gloo", "cpu:orthostrat"))]
    on_gpu = [dist.new_group(backend=each) for each in ("nccl", "orthostrat")]
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        # `async_save` refuses a group without it, and objects would go through the current GPU.
        has_cpu = [torch.device("cpu") in group._device_types for group in on_cpu + on_gpu]
    assert has_cpu == [True, True, True, False, False]
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_mesh_that_starts_torch_distributed_is_ours(redirected):
    assert is_ours(init_device_mesh("cpu", (2,)).get_group())


@pytest.mark.ranks(1)
def test_our_timeout_replaces_the_default_of_nccl_but_not_a_given_one(redirected, monkeypatch):
    # A torch without NCCL has no such default.
    monkeypatch.setattr(distributed_c10d, "default_pg_nccl_timeout", timedelta(minutes=10))
    dist.init_process_group("nccl")
    assert dist.group.WORLD._group.timeout == 55
    assert dist.new_group(timeout=timedelta(minutes=10))._group.timeout == 600


def nccl_options(**fields):
    """torch's, or an object with the same attributes where torch has no NCCL."""
    if dist.is_nccl_available():
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    else:
        unset = dict.fromkeys(["blocking", "cga_cluster_size", "min_ctas", "max_ctas"], -(2**31))
        config = SimpleNamespace(**unset, net_name=None, unsafe_get_ptr=lambda: 0)
        options = SimpleNamespace(config=config, is_high_priority_stream=True)
    for name, value in fields.items():
        setattr(options.config, name, value)
    return options


@pytest.mark.ranks(1)
def test_the_options_of_the_backend_that_was_asked_for(redirected):
    dist.init_process_group("gloo", pg_options=dist.ProcessGroupGloo._Options())
    assert is_ours(dist.group.WORLD)
    assert dist.new_group(backend="nccl", pg_options=nccl_options())._nccl_config is None
    fields = {"min_ctas": 2, "max_ctas": 8, "net_name": "Socket"}
    for backend in ("nccl", "orthostrat"):
        group = dist.new_group(backend=backend, pg_options=nccl_options(**fields))
        assert group._nccl_config == fields
    assert dist.group.WORLD.split_group([0], opts=nccl_options(**fields))._nccl_config == fields
    with pytest.raises(ValueError, match="cannot honour pg_options of type int"):
        dist.new_group(backend="nccl", pg_options=3)


@pytest.mark.ranks(2)
def test_other_backends_and_other_worlds_stay_with_torch(redirected):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    dist.init_process_group("gloo")
    assert not isinstance(dist.new_group(backend="fake"), ProcessGroup)
    # As a trainer connects to an inference server, with ranks that are not the job's.
    arguments = 1, 0, [], "gloo", dist.HashStore(), "server"
    other, _ = distributed_c10d._new_process_group_helper(*arguments, timeout=timedelta(minutes=1))
    distributed_c10d._world.pg_group_ranks[other] = {0: 0}
    assert not is_ours(other)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:orthostrat", "cuda:orthostrat,cpu:gloo"])
def test_a_string_that_names_us_keeps_its_other_backend(backend, redirected):
    dist.init_process_group(backend)
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
    assert not is_ours(dist.group.WORLD)


@pytest.mark.ranks(2)
def test_a_mismatch_is_named(redirected):
    dist.init_process_group("gloo")
    with pytest.raises(orthostrat.MismatchError):
        dist.all_reduce(torch.ones(1 + dist.get_rank()))


def output(launcher, script, tmp_path, **variables):
    (tmp_path / "script.py").write_text(script)
    command = [*loopback_only(), sys.executable, "-m", *launcher.split(), "script.py"]
    environ = clean_environ() | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    (result,) = run_together([command], environ, tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


UNEDITED = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
if dist.get_rank() == 0:
    print(dist.get_backend(), dist.group.WORLD.name(), int(total))
dist.destroy_process_group()
"""


@needs_entry_point
@pytest.mark.parametrize(
    ("launcher", "value", "expected"),
    [
        ("orthostrat run -n 1 --torch-backend", "", "gloo orthostrat 1"),
        pytest.param("orthostrat run -n 1", "0", "gloo gloo 1", marks=pytest.mark.slow),
        pytest.param(
            "torch.distributed.run --standalone --nproc-per-node 2",
            "1",
            "gloo orthostrat 2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_unedited_script(launcher, value, expected, tmp_path):
    assert output(launcher, UNEDITED, tmp_path, ORTHOSTRAT_TORCH_BACKEND=value) == expected.split()


SAVES_IN_THE_BACKGROUND = """
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

if __name__ == "__main__":
    dist.init_process_group("gloo")
    side, key = dist.new_group(backend="gloo"), f"rank{dist.get_rank()}"
    for kind in AsyncCheckpointerType:
        state = {key: torch.arange(4) + dist.get_rank()}
        saving = dcp.async_save(
            state, checkpoint_id=kind.name, process_group=side, async_checkpointer_type=kind
        )
        dist.all_reduce(torch.ones(1))
        saving.result()
        dcp.load(loaded := {key: torch.zeros_like(state[key])}, checkpoint_id=kind.name)
        assert torch.equal(loaded[key], state[key])
    if dist.get_rank() == 0:
        print(side.name())
"""


@pytest.mark.slow
@needs_entry_point
def test_torch_saves_from_a_thread_and_from_a_process(tmp_path):
    """With this variable, the saving processes have the very environment of the ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables = {"DCP_USE_PREFIX_STORE": "1", "MASTER_PORT": str(probe.getsockname()[1])}
    launcher = "orthostrat run -n 2 --torch-backend"
    assert output(launcher, SAVES_IN_THE_BACKGROUND, tmp_path, **variables) == ["orthostrat"]


def test_a_bad_value_is_named(monkeypatch):
    monkeypatch.setenv("ORTHOSTRAT_TORCH_BACKEND", "gloo")
    with pytest.raises(ValueError, match=r"ORTHOSTRAT_TORCH_BACKEND must be one of 1, .*'gloo'"):
        register()


@pytest.mark.parametrize("cause", ["TORCH_DEVICE_BACKEND_AUTOLOAD is '0'", "is not installed"])
def test_the_flag_is_refused_where_torch_would_not_load_us(cause, monkeypatch, capsys):
    if "AUTOLOAD" in cause:
        monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    else:
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda **selection: [])
    with pytest.raises(SystemExit):
        _cli.main(["run", "-n", "1", "--torch-backend", "-m", "this"])
    assert cause in capsys.readouterr().err
