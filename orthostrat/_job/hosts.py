"""Which host each rank is on."""

import os
from collections import Counter

from orthostrat import _core
from orthostrat._job import discovery


def get_hosts() -> list[str]:
    """The name of each rank's host, in rank order, as `Layout.place` takes them.

    All ranks call it. Hosts that have one name but share no memory get "#2", "#3" and so on.
    """
    given = os.environ.get(discovery.HOST_ID, "").strip()
    own = (discovery.host_number(os.environ), given or os.uname().nodename)
    everyone = _core.new_group(range(_core.get_world_size()), channel="orthostrat.hosts")
    hosts = everyone.all_gather_object(own)
    names: dict[int, str] = {}
    uses: Counter[str] = Counter()
    for number, name in hosts:
        if number not in names:
            uses[name] += 1
            names[number] = name if uses[name] == 1 else f"{name}#{uses[name]}"
    return [names[number] for number, _ in hosts]


_has_warned = False


def warn_if_needlessly_inter_node(group: _core.Group, ranks_on_host: int) -> None:
    """Warns once if a tensor-parallel group spans hosts, though it could be node-local."""
    global _has_warned
    if _has_warned or ranks_on_host % group.nranks:
        return
    _has_warned = True
    import warnings

    warnings.warn(
        f"the tensor-parallel group {group.name!r} has ranks {group.ranks} on several hosts, "
        f"though a host's {ranks_on_host} ranks could hold it; make it the last axis, and order "
        "the ranks with layout.place(orthostrat.get_hosts())",
        RuntimeWarning,
        stacklevel=2,
    )
