"""Maps the tags of `torch.distributed`'s sends and receives to channels."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any

from torch import Tensor

import orthostrat
from orthostrat import Group
from orthostrat.torch._transfers import Transfer
from orthostrat.torch._work import Work

# The channel of a tag below this number stays connected.
_PERSISTENT_TAGS = 64
# Any other tag gets a new channel for each of its first messages, so that a program that numbers
# its messages does not run out of memory. After this many it keeps one channel, so that a program
# with a constant tag does not run out of MPI communicators.
_SINGLE_USE_MESSAGES = 16


class TagChannels:
    """Finds the group that carries a tag's messages, and tracks the unfinished transfers."""

    def __init__(self, untagged: Group, nccl_config: Any) -> None:
        self._untagged, self._nccl_config = untagged, nccl_config
        self._persistent: dict[object, Group] = {0: untagged}
        self._single_use: dict[Work, Group] = {}
        self._uses: Counter[tuple[int, int, bool]] = Counter()
        self._unfinished: dict[Work, Group] = {}
        self._next_sweep = 0
        self._name = ""
        self._lock = threading.RLock()

    def transfer(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Transfer:
        """A receive whose `peer` is None takes a message from any member."""
        work = Work([tensor])
        work.source, work.on_finish = None if sends else lambda: peer, self._forget
        with self._lock:
            if len(self._unfinished) >= self._next_sweep:
                self._sweep()
            if 0 <= tag < _PERSISTENT_TAGS:
                group = self._persistent.get(tag) or self._keep(
                    tag, self._untagged.ranks, f"tag {tag}"
                )
                transfer = Transfer(work, group, tensor, peer, sends, lambda: self._forget(work))
            elif peer is None:
                raise ValueError(
                    f"tag is {tag}, but to receive from any source it must be 0 to "
                    f"{_PERSISTENT_TAGS - 1}"
                )
            else:
                transfer = self._for_one_pair(work, tensor, peer, tag, sends)
            self._unfinished[work] = transfer.group
        return transfer

    def set_name(self, name: str) -> None:
        """Names all of the groups in errors."""
        self._name = name
        for group in self.groups():
            group._set_name(name)

    def groups(self) -> list[Group]:
        with self._lock:
            return [*self._persistent.values(), *self._single_use.values()]

    def idle_groups(self) -> list[Group]:
        """The groups whose transfers have all finished or, on a GPU, have been waited for."""
        with self._lock:
            self._sweep()
            busy = {group.id for work, group in self._unfinished.items() if work.tasks}
            return [group for group in self.groups() if group.id not in busy]

    def _sweep(self) -> None:
        """Forgets completed transfers that failed or that the program never waited for."""
        for work in list(self._unfinished):
            if work._poll() is not None:
                self._forget(work)
        self._next_sweep = 2 * len(self._unfinished) + 1

    def _forget(self, work: Work) -> None:
        with self._lock:
            self._unfinished.pop(work, None)
            if group := self._single_use.pop(work, None):
                group.close()

    def _group(self, ranks: list[int], purpose: str) -> Group:
        group = orthostrat.new_group(
            ranks,
            keep_order=True,
            channel=f"torch/{purpose}/{self._untagged.id:x}",
            timeout=self._untagged.timeout,
            nccl_config=self._nccl_config,
        )
        group._set_name(self._name)
        return group

    def _keep(self, key: object, ranks: list[int], purpose: str) -> Group:
        return self._persistent.setdefault(key, self._group(ranks, purpose))

    def _for_one_pair(
        self, work: Work, tensor: Tensor, peer: int, tag: int, sends: bool
    ) -> Transfer:
        if tensor.is_cuda:
            raise ValueError(f"tag is {tag}, but on GPUs it must be 0 to {_PERSISTENT_TAGS - 1}")
        here, there = map(self._untagged.get_global_rank, (self._untagged.rank, peer))
        pair, key = sorted({here, there}), (tag, peer, sends)
        purpose = f"tag {tag}/from {here if sends else there}"
        if self._uses[key] < _SINGLE_USE_MESSAGES:
            group = self._single_use[work] = self._group(pair, f"{purpose}/{self._uses[key]}")
        else:
            group = self._persistent.get(key) or self._keep(key, pair, purpose)
        self._uses[key] += 1

        def withdraw() -> None:
            with self._lock:
                self._uses[key] -= 1
                self._single_use.pop(work, None)
                self._forget(work)

        return Transfer(work, group, tensor, pair.index(there), sends, withdraw)
