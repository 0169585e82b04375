"""A replacement for Paddle's `OrthogonalStrategy`: a layout and this rank's Paddle groups in it."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn, SupportsIndex, TypeVar

import orthostrat
from orthostrat import BackendError, Group, Layout, RankTable, StrategyError
from orthostrat._core import _require_order
from orthostrat.paddle import _job
from orthostrat.paddle._groups import DPGroup, MPGroup, PPGroup, ShardingGroup, StrategyGroupBase

_Entry = tuple[str, SupportsIndex, Callable[[Any], object]]
_Fusions = Mapping[str, Iterable[str]] | None
_Strategy = TypeVar("_Strategy", bound="OrthogonalStrategy")

_CLASS_OF_AXIS = {
    "dp": DPGroup,
    "mp": MPGroup,
    "tp": MPGroup,
    "sharding": ShardingGroup,
    "pp": PPGroup,
}


def _read_entry(entry: object) -> _Entry:
    if not isinstance(entry, tuple | list) or len(entry) < 3 or not callable(entry[2]):
        raise TypeError(
            f"a strategy is (name, degree, factory), with a callable factory, not {entry!r}"
        )
    return entry[0], entry[1], entry[2]


def _read_fusions(layout: Layout, fusions: _Fusions) -> dict[str, RankTable]:
    if fusions is None:
        return {}
    if not isinstance(fusions, Mapping):
        raise TypeError(f"fused_strategy_dict must map names to lists of axes, not {fusions!r}")
    for name, axes in fusions.items():
        if isinstance(axes, str):
            raise StrategyError(f"fusion {name!r} needs a list of axes, not the string {axes!r}")
        _require_order(axes, "a fusion's axes")
    return {name: layout.groups(*axes) for name, axes in fusions.items()}


class OrthogonalStrategy:
    """Parallel axes, each (name, degree, factory), and this rank's groups along them.

    The last axis varies fastest. Every rank of the job must make it, with the same arguments.
    """

    def __init__(
        self,
        list_of_strategy: Iterable[_Entry],
        fused_strategy_dict: _Fusions = None,
        strategy_rank_list: Iterable[SupportsIndex] | None = None,
        *,
        keep_order: bool = False,
    ) -> None:
        _job.refuse_keep_order(keep_order)
        _require_order(list_of_strategy, "list_of_strategy")
        entries = [_read_entry(entry) for entry in list_of_strategy]
        self.__rank, job_size = _job.rank_and_size()
        ranks = range(job_size) if strategy_rank_list is None else strategy_rank_list
        self.__layout = layout = Layout([entry[:2] for entry in entries], ranks)
        _job.require_in_job(layout.ranks, job_size)
        fused_rows = _read_fusions(layout, fused_strategy_dict)
        # Groups are made in the order of Paddle's class, so that they get the same ids.
        self.__axes = {name: make(layout.groups(name).tolist()) for name, _, make in entries}
        self.__fusions = {name: StrategyGroupBase(rows) for name, rows in fused_rows.items()}

    @classmethod
    def from_layout(
        cls: type[_Strategy],
        layout: Layout,
        fused_strategy_dict: _Fusions = None,
        *,
        keep_order: bool = False,
    ) -> _Strategy:
        """The strategy of a layout. Axes called dp, mp, tp, sharding and pp get their classes."""
        _job.refuse_keep_order(keep_order)
        axes = zip(layout.names, layout.degrees, strict=True)
        entries = [
            (name, degree, _CLASS_OF_AXIS.get(name, StrategyGroupBase)) for name, degree in axes
        ]
        return cls(entries, fused_strategy_dict, layout.ranks)

    def strategy_group(self, name: str) -> Any:
        """What the factory of that axis returned."""
        if name not in self.__axes:
            raise StrategyError(f"there is no axis {name!r}; the axes are {self.__layout.names}")
        return self.__axes[name]

    def fused_strategy_group(self, name: str) -> StrategyGroupBase:
        """The StrategyGroupBase of that fusion."""
        if name not in self.__fusions:
            raise StrategyError(f"there is no fusion {name!r}; the fusions are {[*self.__fusions]}")
        return self.__fusions[name]

    def rank_in_strategy(self, name: str) -> int:
        """This rank's position in the group of that axis."""
        group = self.strategy_group(name).group
        if group is None:
            raise StrategyError(f"rank {self.__rank} is in no group along {name!r}")
        # Paddle gives the only member of a group the rank -1.
        position: int = max(group.rank, 0)
        return position

    # Paddle's class lacks what follows. Cached properties let a subclass assign to these names.

    @cached_property
    def layout(self) -> Layout:
        """The Layout of the axes over the strategy's ranks."""
        return self.__layout

    @cached_property
    def coord(self) -> Any:
        """This rank's coordinates, as a named tuple."""
        return self.__layout.coord(self.__rank)

    def group(self, *axes: str, channel: str = "") -> Group:
        """This rank's orthostrat Group along any axes. Only its members need to call this."""
        _job.require_same_job()
        native = orthostrat.OrthogonalStrategy.from_layout(self.__layout)
        return native.group(*axes, channel=channel)

    def connect(self, device: object = None) -> NoReturn:
        """Not available here, since Paddle decides when its groups connect."""
        raise BackendError(
            "connect() cannot connect Paddle's groups; set FLAGS_eager_communication_connection=1 "
            "to have Paddle connect each as it is made"
        )

    def __repr__(self) -> str:
        facts = f"{self.__layout!r}, fused={[*self.__fusions]}, rank={self.__rank}"
        return f"{type(self).__name__}({facts})"
