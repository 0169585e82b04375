"""The calls and bytes along each axis, or in each group."""

from collections import Counter
from dataclasses import dataclass, field

from orthostrat._cli.check.findings import name_group
from orthostrat._cli.check.trace import Trace


@dataclass
class Traffic:
    """Of all the groups that have one name."""

    name: str
    size: int = 0
    """Of the largest."""
    groups: set[int] = field(default_factory=set)
    calls: Counter[int] = field(default_factory=Counter)
    bytes: Counter[int] = field(default_factory=Counter)
    """By rank, as `calls` is."""
    operations: Counter[str] = field(default_factory=Counter)


def measure(trace: Trace) -> list[Traffic]:
    """The busiest first. Groups of one member move nothing, and are left out."""
    found: dict[str, Traffic] = {}
    for rank, own in enumerate(trace.ranks):
        calls = [call for launch in own.launches for call in launch.calls]
        examples = {call.site: call for call in calls}
        for site, count in Counter(call.site for call in calls).items():
            if (size := len(trace.members[site.group])) == 1 or site.method == "connect":
                continue
            name = name_group(trace, examples[site])
            traffic = found.setdefault(name, Traffic(name))
            traffic.size = max(traffic.size, size)
            traffic.groups.add(site.group)
            traffic.calls[rank] += count
            traffic.bytes[rank] += count * site.bytes
            traffic.operations[site.text.partition("(")[0]] += count
    return sorted(found.values(), key=lambda each: (-max(each.bytes.values()), each.name))
