"""Makes a random program's calls on torch.distributed's Gloo."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from common.programs import Array, Call, Program


class Gloo:
    def __init__(self, program: Program, rank: int, store: str, timeout: float) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        limit, size = timedelta(seconds=timeout), program.layout.size
        dist.init_process_group("gloo", f"file://{store}/gloo", limit, size, rank)
        self._groups: dict[tuple[str, ...], Any] = {}
        for axes in sorted({call.axes for call in program.calls}):
            for row in program.layout.groups(*axes):
                group = dist.new_group(row, limit, sort_ranks=False)
                if rank in row:
                    self._groups[axes] = group

    def start(self, call: Call, given: Array, result: Array) -> Callable[[], object]:
        group, root = self._groups[call.axes], call.root
        tensor, out = torch.from_numpy(given), torch.from_numpy(result)
        op, own, size = getattr(dist.ReduceOp, call.reduction.upper()), group.rank(), group.size()

        def parts(whole: torch.Tensor) -> list[torch.Tensor] | None:
            return list(whole.chunk(size)) if own == root else None

        methods: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: dist.all_reduce(tensor, op, group),
            "reduce": lambda: dist.reduce(tensor, op=op, group=group, group_dst=root),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(out, tensor, op, group),
            "broadcast": lambda: dist.broadcast(tensor, group=group, group_src=root),
            "gather": lambda: dist.gather(tensor, parts(out), group=group, group_dst=root),
            "scatter": lambda: dist.scatter(out, parts(tensor), group=group, group_src=root),
            "all_gather": lambda: dist.all_gather_into_tensor(out, tensor, group),
            "all_to_all": lambda: dist.all_to_all_single(out, tensor, group=group),
            "transfer": lambda: (
                dist.recv(tensor, group=group, group_src=own - 1)
                if own % 2
                else dist.send(tensor, group=group, group_dst=own + 1)
            ),
        }
        methods[call.method]()
        return lambda: None
