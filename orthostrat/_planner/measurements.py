"""Takes a cluster's links from what `orthostrat bench --json` wrote."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from orthostrat._documents import checked, field, read_document

if TYPE_CHECKING:
    from orthostrat._planner.cluster import Cluster

_MAX_BYTES = 64 << 20
# Between these sizes a call's time shows neither latency nor bandwidth alone.
_SMALL, _LARGE = 4 << 10, 1 << 20
_RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}


@dataclass(frozen=True)
class _Link:
    gb_per_s: float
    hop_seconds: float | None


@dataclass(frozen=True)
class _Axis:
    members: int
    members_per_host: int
    """The fewest members that an inter-node group has on a host, or 0 if all are node-local."""


@dataclass(frozen=True)
class _Timing:
    crosses_hosts: bool
    size: int
    gb_per_s: float
    """Of one device."""
    hop_seconds: float
    is_on_gpus: bool


def _read_axis(label: str, fields: Any, hosts: list[str]) -> _Axis:
    where = f" of axis {label!r}"
    checked(fields, dict, f"axis {label!r}")
    shares: list[int] = []
    for group in field(fields, "groups", list, where):
        ranks = checked(group, list, f"a group{where}")
        if not all(type(rank) is int and 0 <= rank < len(hosts) for rank in ranks):
            raise ValueError(f"a group{where} has a rank that 'hosts' lacks")
        counts = Counter(hosts[rank] for rank in ranks)
        shares += counts.values() if len(counts) > 1 else ()
    return _Axis(field(fields, "group_size", int, where), min(shares, default=0))


def _read_timings(document: dict[str, Any], hosts: list[str]) -> list[_Timing]:
    axes = {
        key: _read_axis(key, each, hosts) for key, each in field(document, "axes", dict).items()
    }
    timings = []
    for result in field(document, "results", list):
        checked(result, dict, "a result")
        where = " of a result"
        passes = _RING_PASSES.get(field(result, "collective", str, where))
        if (axis := axes.get(field(result, "axis", str, where))) is None:
            raise ValueError(f"a result is along {result['axis']!r}, which 'axes' lacks")
        if not passes or axis.members < 2:
            continue
        if result.get("wrong"):
            raise ValueError(f"its {result['collective']} gave wrong elements")
        seconds, size = result.get("seconds"), field(result, "bytes", int, where)
        if not isinstance(seconds, float | int) or not 0 < seconds < 1e9 or size >> 64:
            raise ValueError(f"a result has {seconds!r:.40} seconds for {size!r:.40} bytes")
        hop = seconds / (passes * (axis.members - 1))
        rate = size / axis.members / hop / 1e9 / (axis.members_per_host or 1)
        is_on_gpus = field(result, "backends", list, where) == ["nccl"]
        timings.append(_Timing(axis.members_per_host > 0, size, rate, hop, is_on_gpus))
    return timings


def _summarise(timings: list[_Timing]) -> _Link | None:
    """The best rate at the largest size, and the shortest hop of a small call."""
    if not (large := [(each.size, each.gb_per_s) for each in timings if each.size >= _LARGE]):
        return None
    hops = [each.hop_seconds for each in timings if each.size <= _SMALL]
    return _Link(max(large)[1], min(hops, default=None))


def _apply(document: dict[str, Any], cluster: Cluster, caveats: list[str]) -> dict[str, Any]:
    """Measured rates include all overheads, so their efficiency becomes 1."""
    hosts = [checked(host, str, "a host") for host in field(document, "hosts", list)]
    timings = _read_timings(document, hosts)
    node_local = _summarise([each for each in timings if not each.crosses_hosts])
    inter_node = _summarise([each for each in timings if each.crosses_hosts])
    if not (node_local or inter_node):
        raise ValueError("it has no all_reduce, all_gather or reduce_scatter of 1 MiB or more")
    if not all(each.is_on_gpus for each in timings):
        caveats.append("are of CPU memory, not of GPUs; measure those with --backend nccl")
    changes: dict[str, Any] = {}
    constants: dict[str, float | None] = {}
    if node_local:
        changes["device"] = replace(cluster.device, link_gb_per_s=node_local.gb_per_s)
        constants |= {"link_efficiency": 1, "link_hop_seconds": node_local.hop_seconds}
    if inter_node and not cluster.network_gbps:
        per_host = max(Counter(hosts).values())
        changes["network_gbps"] = 8 * inter_node.gb_per_s * per_host
        constants |= {"network_efficiency": 1, "network_hop_seconds": inter_node.hop_seconds}
        if per_host < cluster.per_host:
            caveats.append(
                f"are of {per_host} per host, which may not have used all of the network "
                f"that {cluster.per_host} would"
            )
    measured = {name: value for name, value in constants.items() if value is not None}
    return changes | {"constants": replace(cluster.constants, **measured)}


def measure(path: str, cluster: Cluster) -> dict[str, Any]:
    """The fields of the cluster that the file changes. A network that was given is kept."""
    caveats: list[str] = []
    try:
        with open(path, "rb") as file:
            changes = _apply(read_document(file, "bench", 1, _MAX_BYTES), cluster, caveats)
    except ValueError as error:
        raise ValueError(f"the measurements {path!r} cannot be used: {error}") from None
    for caveat in caveats:
        warnings.warn(f"the measurements {path!r} {caveat}", RuntimeWarning, stacklevel=3)
    return changes
