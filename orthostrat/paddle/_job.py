"""Reads this process's rank in Paddle's job, and checks arguments and our own job against it."""

import os
from collections.abc import Iterable

import paddle.distributed as dist

import orthostrat
from orthostrat import BackendError, StrategyError
from orthostrat._job import discovery, launchers


def rank_and_size() -> tuple[int, int]:
    """This process's rank and the job's size, once Paddle is able to make groups."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if dist.is_initialized():
        return rank, size
    if size > 1:
        raise StrategyError(
            "orthostrat.paddle makes Paddle's groups, so call "
            "paddle.distributed.init_parallel_env() or fleet.init() first"
        )
    # Otherwise each rank would quietly train alone.
    launcher = None if "PADDLE_TRAINERS_NUM" in os.environ else launchers.find_launcher(os.environ)
    if launcher and (launched := discovery.discover(os.environ).world_size) > 1:
        source = launcher.size if launcher.size in os.environ else "the launcher's number of ranks"
        raise BackendError(
            f"{source} is {launched}, but Paddle sees a job of one rank; "
            "start orthostrat.paddle's ranks with `python -m paddle.distributed.launch`"
        )
    return rank, size


def require_in_job(ranks: Iterable[int], size: int) -> None:
    if (highest := max(ranks)) >= size:
        raise StrategyError(f"rank {highest} is outside the job, which has {size} ranks")


def refuse_keep_order(keep_order: bool) -> None:
    if keep_order:
        raise StrategyError(
            "keep_order=True cannot be honoured, since Paddle sorts the members of its groups; "
            "strategy.group() gives an orthostrat Group in the layout's order"
        )


def require_same_job() -> None:
    """Checks that Paddle and orthostrat agree on this process's rank and the job's size.

    We prefer RANK and WORLD_SIZE to Paddle's variables, and a scheduler may have set those two.
    """
    ours, paddles = (orthostrat.get_rank(), orthostrat.get_world_size()), rank_and_size()
    if ours != paddles:
        raise BackendError(
            f"this is rank {paddles[0]} of {paddles[1]} to Paddle, but rank {ours[0]} of {ours[1]} "
            "to orthostrat; unset RANK and WORLD_SIZE, or give Paddle's to orthostrat.init()"
        )
