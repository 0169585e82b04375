"""Finds what passes on CPUs, and can hang on GPUs.

On CPUs, a rank's unfinished calls all make progress. NCCL promises progress only if the ranks
launch their calls in one order, as a GPU may run them one at a time. So the launches of each thread
form a queue, and a call can run once it is at the front of all its members' queues. The calls of a
batch are one launch. If calls remain that can never run, the ranks' orders contradict each other.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice

from orthostrat._cli.check.findings import Finding, Step, fold, peers_of, step_of
from orthostrat._cli.check.trace import Call, Key, Launch, Trace

_Queue = deque[dict[Key, Call]]


def _device_test(trace: Trace) -> Callable[[Call], bool]:
    """Whether a call would go through NCCL if the script's tensors were on GPUs."""

    def may_be_on_device(call: Call) -> bool:
        site = call.site
        is_torchs_barrier = site.method == "barrier" and site.channel.startswith("torch/")
        return is_torchs_barrier or not site.is_host_only

    def is_on_device(call: Call) -> bool:
        origin = trace.ranks[call.launch.rank].origins.get(call.site.group)
        return may_be_on_device(call) and not (origin and origin.is_for_cpu)

    # A script that has only Gloo's groups is taken to use NCCL on the cluster.
    has_others = any(is_on_device(call) for own in trace.ranks for call in own.calls)
    return is_on_device if has_others else may_be_on_device


def _queues(trace: Trace, select: Callable[[Launch], list[Call]]) -> list[_Queue]:
    queues: dict[tuple[int, int], _Queue] = {}
    for own in trace.ranks:
        for launch in own.launches_in_step:
            if calls := {call.key: call for call in select(launch) if call.key}:
                queues.setdefault((launch.rank, launch.thread), deque()).append(calls)
    return list(queues.values())


def _drain(queues: list[_Queue]) -> list[_Queue]:
    """Removes every call that can run, and returns the queues that are stuck."""
    needed = Counter(key for queue in queues for launch in queue for key in launch)
    arrived: dict[Key, list[_Queue]] = {}
    moved = list(queues)
    while moved:
        queue = moved.pop()
        for key in list(queue[0]):
            arrived.setdefault(key, []).append(queue)
            if len(arrived[key]) < needed[key]:
                continue
            for member in arrived.pop(key):
                del member[0][key]
                if not member[0]:
                    member.popleft()
                    moved += [member] if member else []
    return [queue for queue in queues if queue]


def _find_later(queue: _Queue, keys: set[Key]) -> Call | None:
    later = (call for calls in islice(queue, 1, None) for call in calls.values())
    return next((call for call in later if call.key in keys), None)


def _find_contradiction(queues: list[_Queue]) -> list[tuple[Call, Call]]:
    """For each thread in a cycle, the call that it launches first, and a later one."""
    stuck = _drain(queues)
    while True:
        fronts = {key for queue in stuck for key in queue[0]}
        # A queue that holds up no other merely waits for the cycle.
        holding = [(queue, later) for queue in stuck if (later := _find_later(queue, fronts))]
        if len(holding) == len(stuck):
            return [(next(iter(queue[0].values())), later) for queue, later in holding]
        stuck = [queue for queue, _ in holding]


def _describe_order(trace: Trace, pairs: list[tuple[Call, Call]], reason: str) -> Finding:
    calls = [call for pair in pairs for call in pair]
    if all(call.site.is_transfer for call in calls):
        which = "sends and receives"
        remedy = "Post transfers that depend on each other in one batch, or in the same order"
    else:
        has_transfers = any(call.site.is_transfer for call in calls)
        which, remedy = "calls" if has_transfers else "collectives", "Make them in the same order"
    finding = Finding("gpu-order", f"Can hang on GPUs: ranks make {which} in different orders.")
    finding.advice = f"{reason}. {remedy} on all ranks."
    finding.groups = {call.site.group for call in calls}
    for first, later in pairs:
        steps = step_of(trace, "starting", first), step_of(trace, "and later", later)
        finding.add(first.launch.rank, *steps, peers=peers_of(first))
    return finding


def _find_disorder(trace: Trace, is_on_device: Callable[[Call], bool]) -> Iterator[Finding]:
    def on_device(launch: Launch) -> list[Call]:
        return list(filter(is_on_device, launch.calls))

    connected: set[tuple[int, int, int]] = set()

    def blocking_host(launch: Launch) -> list[Call]:
        """The first call of a group or a pair also blocks its thread, while NCCL connects."""
        blocking = []
        for call in launch.calls:
            link = launch.rank, call.site.group, call.site.peer if call.site.is_transfer else -1
            if link not in connected if is_on_device(call) else launch.is_blocking:
                blocking.append(call)
            if is_on_device(call):
                connected.add(link)
        return blocking

    if pairs := _find_contradiction(_queues(trace, on_device)):
        yield _describe_order(trace, pairs, "A GPU may run a rank's calls one at a time")
    elif pairs := _find_contradiction(_queues(trace, blocking_host)):
        yield _describe_order(trace, pairs, "NCCL's first call on a group waits for all members")


def _find_unmatched_receives(
    trace: Trace, is_on_device: Callable[[Call], bool]
) -> Iterator[Finding]:
    finding = Finding("unmatched-receive", "Can hang on GPUs: no send ever matches a receive.")
    finding.advice = "On a GPU a receive runs until its send comes, even if nothing waits for it."
    for calls in trace.matches.values():
        for rank, call in calls.items():
            is_unmatched = call.site.method == "recv" and len(calls) == 1
            if not is_unmatched or call.launch.is_awaited or not is_on_device(call):
                continue
            if trace.ranks[rank].has_finished and trace.ranks[call.site.peer].has_finished:
                finding.add(rank, step_of(trace, "starting", call), peers=peers_of(call))
    if finding.sides:
        yield finding


def _find_misnamed_groups(trace: Trace) -> Iterator[Finding]:
    """torch names a group by how many it has made. Our backend does without that name."""
    for group, members in trace.members.items():
        origins = {rank: trace.ranks[rank].origins.get(group) for rank in members}
        if len({origin.name for origin in origins.values() if origin}) < 2:
            continue
        summary = "Hangs on NCCL and Gloo: ranks make their groups in different orders."
        finding = Finding("group-order", summary)
        finding.advice = (
            "Every rank must call new_group for every group, member or not, in one order."
        )
        for rank, origin in origins.items():
            if origin:
                finding.add(rank, Step(f"making it as torch's group {origin.name}", origin.stack))
        yield finding
        return  # The names of all later groups differ too.


def find_faults(trace: Trace, *, has_hung: bool) -> list[Finding]:
    """The order of calls that have already hung on CPUs would only repeat that fault."""
    is_on_device = _device_test(trace)
    return fold(
        [
            *_find_misnamed_groups(trace),
            *(() if has_hung else _find_disorder(trace, is_on_device)),
            *_find_unmatched_receives(trace, is_on_device),
        ]
    )


def find_wildcards(trace: Trace) -> Iterator[Finding]:
    is_on_device = _device_test(trace)
    finding = Finding("any-source", "NCCL cannot receive from any source, so name the sender.")
    for rank, own in enumerate(trace.ranks):
        for call in own.calls:
            if call.site.method == "recv" and call.site.peer < 0 and is_on_device(call):
                finding.add(rank, step_of(trace, "calling", call))
    if finding.sides:
        yield finding
