"""Converts layouts to and from torch's `DeviceMesh`. Both are row-major, so the axes match."""

import torch
from torch.distributed.device_mesh import DeviceMesh

import orthostrat
from orthostrat import Layout, OrthogonalStrategy, StrategyError
from orthostrat.torch._backend import process_group


def device_mesh(
    strategy: OrthogonalStrategy | Layout, device_type: str | None = None
) -> DeviceMesh:
    """A mesh with the strategy's axes, on its groups. It sends nothing.

    `device_type` is "cuda" by default if torch finds a GPU, and otherwise "cpu". As torch's own
    meshes do, it makes the local rank's GPU current if CUDA has not been used yet.
    """
    layout = getattr(strategy, "layout", strategy)
    if not isinstance(layout, Layout):
        raise TypeError(
            f"strategy must be an OrthogonalStrategy or a Layout, not {type(strategy).__name__}"
        )
    if device_type is None:
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"device_type must be 'cpu' or 'cuda', not {device_type!r}")
    if orthostrat.get_rank() not in layout:
        raise StrategyError(f"rank {orthostrat.get_rank()} is not in {layout!r}")
    if device_type == "cuda" and not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.set_device(orthostrat.get_local_rank() % max(torch.cuda.device_count(), 1))
    if isinstance(strategy, Layout):
        strategy = OrthogonalStrategy.from_layout(strategy)
    groups = [process_group(strategy.group(axis)) for axis in layout.names]
    ranks = torch.tensor(layout.ranks, device="cpu").view(layout.degrees)
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=layout.names)


def mesh_layout(mesh: DeviceMesh) -> Layout:
    """The mesh's axes and ranks. Dimensions without names become `dim0`, `dim1` and so on."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    names = mesh.mesh_dim_names or [f"dim{index}" for index in range(mesh.ndim)]
    return Layout(zip(names, mesh.shape, strict=True), mesh.mesh.flatten().tolist())
