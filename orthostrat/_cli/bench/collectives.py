"""For each collective: its tensors, its call, its right result and its bus bandwidth."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from orthostrat._core import Group, batch

ROOT = 0
REDUCED = None
"""As a source, the reduction of all members' inputs."""

Extent = Literal["whole", "part", "none"]


def _send_and_receive(group: Group, out: Any, tensor: Any, following: int, previous: int) -> None:
    with batch():
        group.send(tensor, following)
        group.recv(out, previous)


def _around_the_ring(group: Group, out: Any, tensor: Any, op: str) -> Callable[[], object]:
    following, previous = (group.rank + 1) % group.nranks, (group.rank - 1) % group.nranks
    return partial(_send_and_receive, group, out, tensor, following, previous)


def _all_but_own_part(members: int) -> float:
    return (members - 1) / members


class Collective(NamedTuple):
    bind: Callable[[Group, Any, Any, str], Callable[[], object]]
    """Makes the call of a group, an output, an input and a reduction."""
    sources: Callable[[int, int], Sequence[int | None]]
    """By position and number of members: whose input each equal piece of the result comes from."""
    bus_factor: Callable[[int], float] = lambda members: 1
    """By the number of members, as nccl-tests defines it."""
    tensor: Extent = "whole"
    out: Extent = "none"
    """Without one, it works in place."""
    scatters: bool = False
    """A member gets its own part of each source, and not the beginning."""
    reduces: bool = False

    def parts(self, members: int) -> int:
        """How many equal parts a size is cut into."""
        return members if self.scatters or self.tensor == "part" else 1


COLLECTIVES = {
    "all_reduce": Collective(
        lambda group, out, tensor, op: partial(group.all_reduce, tensor, op),
        lambda position, members: [REDUCED],
        lambda members: 2 * _all_but_own_part(members),
        reduces=True,
    ),
    "broadcast": Collective(
        lambda group, out, tensor, op: partial(group.broadcast, tensor, ROOT),
        lambda position, members: [ROOT],
    ),
    "reduce": Collective(
        lambda group, out, tensor, op: partial(group.reduce, tensor, ROOT, op),
        lambda position, members: [REDUCED if position == ROOT else position],
        reduces=True,
    ),
    "all_gather": Collective(
        lambda group, out, tensor, op: partial(group.all_gather, out, tensor),
        lambda position, members: range(members),
        _all_but_own_part,
        tensor="part",
        out="whole",
    ),
    "reduce_scatter": Collective(
        lambda group, out, tensor, op: partial(group.reduce_scatter, out, tensor, op),
        lambda position, members: [REDUCED],
        _all_but_own_part,
        out="part",
        scatters=True,
        reduces=True,
    ),
    "all_to_all": Collective(
        lambda group, out, tensor, op: partial(group.all_to_all, out, tensor),
        lambda position, members: range(members),
        _all_but_own_part,
        out="whole",
        scatters=True,
    ),
    "gather": Collective(
        lambda group, out, tensor, op: partial(
            group.gather, out if group.rank == ROOT else None, tensor, ROOT
        ),
        lambda position, members: range(members if position == ROOT else 0),
        _all_but_own_part,
        tensor="part",
        out="whole",
    ),
    "scatter": Collective(
        lambda group, out, tensor, op: partial(
            group.scatter, out, tensor if group.rank == ROOT else None, ROOT
        ),
        lambda position, members: [ROOT],
        _all_but_own_part,
        out="part",
        scatters=True,
    ),
    "send_recv": Collective(
        _around_the_ring, lambda position, members: [(position - 1) % members], out="whole"
    ),
    "barrier": Collective(
        lambda group, out, tensor, op: group.barrier, lambda position, members: [], tensor="none"
    ),
}
