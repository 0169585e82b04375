"""Scripts that use torch.distributed, under any backend's name."""

import importlib.util

import pytest
from support.checking import check, marks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
slow = pytest.mark.slow


def test_torchs_groups_are_judged_by_nccls_rules(tmp_path):
    source = """
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        dist.init_process_group("nccl")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        rank, x = dist.get_rank(), torch.ones(4)
        draws = [None] * 4
        dist.all_gather_object(draws, torch.rand(1).item())
        assert len(set(draws)) == 4

        # A group for Gloo beside NCCL's stays on the CPU, so its order is free.
        groups = [dist.new_group(backend="gloo"), None][:: 1 if rank else -1]
        works = [dist.all_reduce(x.clone(), group=each, async_op=True) for each in groups]
        while not all(work.is_completed() for work in works):
            pass

        groups = [mesh.get_group("dp"), None][:: 1 if rank < 2 else -1]
        works = [dist.all_reduce(x.clone(), group=each, async_op=True) for each in groups]  # both
        for work in works:
            work.wait()

        if rank % 2 == 0:
            dist.isend(x, rank + 1)  # dropped
            dist.recv(x.clone(), rank + 1)
            dist.recv(x.clone(), rank + 1)
        else:
            dist.recv(x, rank - 1)
            dist.send(x, rank - 1)
            dist.send(x, rank - 1)

        if rank < 2:
            dist.new_group([0, 1])
        dist.barrier(dist.new_group())  # made
        dist.destroy_process_group()
        """
    checked = check(tmp_path, source, 4)
    assert checked.kinds() == ["group-order", "gpu-order", "never-waited"], checked.text
    made, order = checked.report["faults"]
    assert marks(made) == {(0, 1): "made", (2, 3): "made"}
    assert marks(order) == {(0, 1): "both", (2, 3): "both"}
    assert "ranks 0, 1 (dp=0): starting all_reduce(4 x float32, sum) on 'dp'" in checked.text
    assert marks(checked.report["notes"][0]) == {(0, 2): "dropped"}


@slow
def test_every_backends_name_is_served_even_if_torch_is_imported_late(tmp_path):
    source = """
        import importlib, os

        torch = importlib.import_module("torch")
        dist = torch.distributed
        for number, name in enumerate(["mpi", "gloo", "ucc", "xccl", "hccl", "orthostrat", None,
                                       "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:orthostrat"]):
            store = {} if name == "mpi" else {"init_method": f"file://{os.getcwd()}/store{number}",
                                              "rank": int(os.environ["RANK"]), "world_size": 2}
            dist.init_process_group(name, **store)
            for group in (None, dist.new_group()):
                dist.all_reduce(x := torch.ones(1), group=group)
                assert x.item() == 2
            dist.destroy_process_group()
        """
    checked = check(tmp_path, source, 2, environ={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    checked.assert_clean()
    assert checked.report["calls"] == [18, 18]


DDP = """
    import contextlib, sys, torch, torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    dist.init_process_group("gloo")
    for hooked in (True, False):
        layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        if hooked:
            state = power.PowerSGDState(None, start_powerSGD_iter=2)
            model.register_comm_hook(state, power.powerSGD_hook)
        with model.join() if sys.argv[1:] else contextlib.nullcontext():
            for _ in range(4 if hooked else 2 + dist.get_rank()):
                model(torch.ones(2, 64)).sum().backward()  # step
    """


@slow
def test_ddps_join_and_hooks_are_no_fault(tmp_path):
    check(tmp_path, DDP, 3, arguments=["join"]).assert_clean()


@slow
def test_ddp_with_uneven_inputs_is(tmp_path):
    fault = check(tmp_path, DDP, 3).only(1, "ended-early")
    assert (fault["culprits"], marks(fault)[1, 2]) == ([0], "step")
