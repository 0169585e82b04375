"""A replacement for fleet's `CommunicateTopology`, which `HybridCommunicateGroup` reads."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from paddle.distributed import fleet

from orthostrat import Layout, StrategyError
from orthostrat._core import _require_order

_Topology = TypeVar("_Topology", bound="CommunicateTopology")


class CommunicateTopology:
    """Ranks on named axes, of which the last varies fastest. It makes no groups."""

    def __init__(
        self, hybrid_group_names: Sequence[str] | None = None, dims: Sequence[int] | None = None
    ) -> None:
        if hybrid_group_names is None:
            # The default axes differ between releases of Paddle.
            hybrid_group_names = fleet.CommunicateTopology().get_hybrid_group_names()
        names = list(_require_order(hybrid_group_names, "hybrid_group_names"))
        degrees = [1] * len(names) if dims is None else list(_require_order(dims, "dims"))
        if len(names) != len(degrees):
            raise StrategyError(f"the axes {names} need {len(names)} dims, not {degrees}")
        self.layout = Layout(zip(names, degrees, strict=True))

    @classmethod
    def from_layout(cls: type[_Topology], layout: Layout) -> _Topology:
        """The topology of a layout, such as one that `Layout.place` has reordered."""
        for axis in layout.names:
            for row in layout.groups(axis):
                if row != sorted(row):
                    raise StrategyError(
                        f"the ranks {row} along {axis!r} must rise: fleet takes a coordinate for "
                        "a position in the group, whose members Paddle sorts"
                    )
        topology = cls(layout.names, layout.degrees)
        topology.layout = layout
        return topology

    @property
    def coordinate(self) -> type[Any]:
        """The named tuple that `get_coord` returns."""
        return type(self.layout.coord(self.layout.ranks[0]))

    def get_hybrid_group_names(self) -> list[str]:
        return list(self.layout.names)

    def world_size(self) -> int:
        return self.layout.size

    def get_dim(self, axis_name: str) -> int:
        return len(self.layout.group_of(self.layout.ranks[0], axis_name))

    get_dim_size = get_dim

    def get_rank(self, **coords: int) -> int:
        return self.layout.rank(**coords)

    def get_coord(self, rank: int) -> Any:
        return self.layout.coord(rank)

    def get_axis_list(self, axis_name: str, index: int) -> list[int]:
        """The ranks that have this index on that axis, sorted."""
        return sorted(self.layout.select(**{axis_name: [index]}).ranks)

    def get_comm_list(self, axis_name: str) -> list[list[int]]:
        """The rows along one axis."""
        return self.layout.groups(axis_name).tolist()

    def get_fused_ranks(self, fused_axis: Iterable[str]) -> list[list[int]]:
        """The rows along several axes, in row-major order of the others."""
        if isinstance(fused_axis, str):
            raise StrategyError(f"fused_axis is a list of axes, not the string {fused_axis!r}")
        return self.layout.groups(*_require_order(fused_axis, "fused_axis")).tolist()

    def get_rank_from_stage(self, global_rank: int, **coords: int) -> int:
        """The rank that differs from `global_rank` in just these coordinates."""
        return self.layout.rank(**self.layout.coord(global_rank)._asdict() | coords)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layout!r})"
