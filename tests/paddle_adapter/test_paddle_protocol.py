"""`Group.process_group`, called as Paddle calls it, on every backend. It needs no Paddle."""

import contextlib
from datetime import timedelta

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.devices import full, on_standin, only_value, sum_of_ones
from support.jobs import sync_ranks

import orthostrat
from orthostrat import ReduceOp


def data(rank, size):
    return np.arange(2 * size, dtype="int32") + 100 * rank


@contextlib.contextmanager
def coalescing(group):
    """Paddle ends the block in a `finally`. Each use of `process_group` gives a new object."""
    group.process_group._start_coalescing()
    try:
        yield
    finally:
        group.process_group._end_coalescing()


def on_calc_stream(group, name, *arguments):
    if name == "gather":
        return group.process_group.gather(*arguments, True, True)
    return getattr(group.process_group, f"{name}_on_calc_stream")(*arguments)


def synchronously(group, name, *arguments):
    assert getattr(group.process_group, name)(*arguments, True).is_sync()


def asynchronously(group, name, *arguments):
    task = getattr(group.process_group, name)(*arguments, False)
    assert (task.is_sync(), task.wait(timedelta(0))) == (False, True)


class Checker:
    """Makes this rank's tensors, and knows every rank's."""

    def __init__(self, backend):
        self.backend, self.group = backend, orthostrat.get_group()
        self.rank, self.size = self.group.rank, self.group.nranks
        self.all = np.stack([data(rank, self.size) for rank in range(self.size)])
        self.mine = slice(2 * self.rank, 2 * self.rank + 2)

    def own(self):
        return self.backend.tensor(self.all[self.rank])

    def own_parts(self):
        return [self.backend.tensor(part) for part in np.split(self.all[self.rank], self.size)]

    def empty(self, count):
        return full(self.backend, -1, count)

    def empty_parts(self, count):
        return [self.empty(count) for _ in range(self.size)]

    def expect(self, tensors, expected):
        parts = tensors if isinstance(tensors, list) else [tensors]
        found = np.concatenate([self.backend.numpy(part) for part in parts])
        assert found.tolist() == np.ravel(expected).tolist()


def check_collectives(c, call):
    group, size, root = c.group, c.size, c.size - 1
    call(group, "all_reduce", own := c.own(), ReduceOp.MAX)
    c.expect(own, c.all.max(0))
    call(group, "broadcast", own := c.own(), root)
    c.expect(own, c.all[root])
    call(group, "reduce", own := c.own(), root, ReduceOp.SUM)
    c.expect(own, c.all.sum(0) if c.rank == root else c.all[c.rank])
    call(group, "all_gather", out := c.empty_parts(2 * size), c.own())
    c.expect(out, c.all)
    call(group, "all_gather_into_tensor", out := c.empty(c.all.size), c.own())
    c.expect(out, c.all)
    for name, given in ("reduce_scatter", c.own_parts), ("reduce_scatter_tensor", c.own):
        call(group, name, out := c.empty(2), given(), ReduceOp.SUM)
        c.expect(out, c.all.sum(0)[c.mine])
    call(group, "all_to_all", out := c.empty_parts(2), c.own_parts())
    c.expect(out, c.all[:, c.mine])
    for name, *sizes in [["all_to_all_tensor"], ["all_to_all_single", [], [2] * size]]:
        call(group, name, out := c.empty(2 * size), c.own(), *sizes)
        c.expect(out, c.all[:, c.mine])
    sent = [0] * root + [2 * size]
    out = c.empty(size * sent[c.rank])
    call(group, "all_to_all_single", out, c.own(), [sent[c.rank]] * size, sent)
    c.expect(out, c.all if c.rank == root else [])

    # Away from the root, Paddle passes a list that holds this rank's one tensor n times.
    for name, given in ("scatter", c.own_parts), ("scatter_tensor", c.own):
        out = c.empty(2)
        name, given = (name, given()) if c.rank == root else ("scatter", [out] * size)
        call(group, name, out, given, root)
        c.expect(out, c.all[root, c.mine])
    own = c.own()
    out = c.empty_parts(2 * size) if c.rank == root else [own] * size
    call(group, "gather", own, out, root)
    c.expect(out, c.all if c.rank == root else [c.all[c.rank]] * size)

    if c.rank == 0:
        call(group, "send", c.own(), root)
        call(group, "send_partial", c.own(), root, size, 1)
    if c.rank == root:
        call(group, "recv", out := c.empty(2 * size), 0)
        c.expect(out, c.all[0])
        call(group, "recv_partial", out := c.empty(2 * size), 0, size, 1)
        c.expect(out, [-1, -1, 2, 3] + [-1, -1] * (size - 2))


def check_forms_without_sync_op(c):
    protocol, size = c.group.process_group, c.size
    for gather in protocol.all_gather_partial, protocol.all_gather_partial_on_calc_stream:
        gather(own := c.own(), own, size, c.rank).wait()
        c.expect(own, [c.all[rank, 2 * rank : 2 * rank + 2] for rank in range(size)])
    protocol.allreduce(own := c.own()).wait()
    c.expect(own, c.all.sum(0))
    protocol.all_gather(c.own(), out := c.empty(c.all.size)).wait()
    c.expect(out, c.all)
    protocol.all_gather(out := c.empty_parts(2 * size), c.own()).wait()
    c.expect(out, c.all)
    protocol.scatter(c.own(), out := c.empty(2), 1).wait()
    c.expect(out, c.all[1, c.mine])
    protocol.scatter(out := c.empty(2), c.own_parts(), 0).wait()
    c.expect(out, c.all[0, c.mine])
    protocol.alltoall(c.own(), out := c.empty(2 * size)).wait()
    c.expect(out, c.all[:, c.mine])
    sent = [2 * size] + [0] * (size - 1)
    out = c.empty(size * sent[c.rank])
    protocol.alltoall_single(c.own(), out, sent, [sent[c.rank]] * size).wait()
    c.expect(out, [] if c.rank else c.all)
    assert protocol.barrier(0).wait()


def check_coalescing(c):
    """Everyone sends first, which would deadlock if the calls were posted one by one."""
    protocol, size = c.group.process_group, c.size
    after, before = (c.rank + 1) % size, (c.rank - 1) % size
    with coalescing(c.group):
        protocol.send_on_calc_stream(c.own(), after)
        protocol.send_partial_on_calc_stream(c.own(), before, size, 0)
        protocol.recv_on_calc_stream(whole := c.empty(2 * size), before)
        protocol.recv_partial_on_calc_stream(part := c.empty(2 * size), after, size, 0)
    c.expect(whole, c.all[before])
    c.expect(part, [*c.all[after, :2], *[-1] * (2 * size - 2)])

    with pytest.raises(ValueError, match="peer"), coalescing(c.group):  # noqa: PT012
        protocol.send(c.empty(2 * size), after, False)
        protocol.recv(c.empty(2 * size), size, False)
    try:
        raise KeyError("being handled, and none of the batch's business")
    except KeyError:
        with coalescing(c.group):
            tasks = [protocol.send(c.own(), after, False)]
            tasks.append(protocol.recv(out := c.empty(2 * size), before, False))
    assert all(task.wait() for task in tasks)
    c.expect(out, c.all[before])
    with pytest.raises(orthostrat.BackendError, match="has not called _start_coalescing"):
        protocol._end_coalescing()


@on_backends(2, 3, timeout=120)
def test_every_call_in_every_form(backend):
    checker = Checker(backend)
    for call in on_calc_stream, synchronously, asynchronously:
        check_collectives(checker, call)
    check_forms_without_sync_op(checker)
    check_coalescing(checker)


@on_backends(2, only=["shm"], timeout=120)
def test_a_batch_of_tasks_does_not_wait_for_its_peer(backend):
    group, tensor = orthostrat.get_group(), full(backend, orthostrat.get_rank())
    protocol = group.process_group
    if group.rank == 0:
        with coalescing(group):
            task = protocol.recv(tensor, 1, False)
        assert not task.is_completed()
    sync_ranks()
    if group.rank == 1:
        task = protocol.send(tensor, 0, False)
    task.synchronize()
    assert (task.is_completed(), tensor.tolist()) == (True, [1] * 4)
    sync_ranks()
    if group.rank == 0:
        with pytest.raises(TimeoutError, match=r"waited 0\.02 s"):
            protocol.recv(tensor, 1, False).wait(timedelta(milliseconds=20))
    sync_ranks()


@on_standin(2)
def test_which_stream_a_call_runs_on(backend):
    group = orthostrat.get_group()
    protocol, other = group.process_group, 1 - group.rank
    sum_of_ones(backend, group)

    def swap(tensor, sync_op):
        with coalescing(group):
            protocol.send(full(backend, group.rank), other, sync_op)
            return protocol.recv(tensor, other, sync_op)

    swap(full(backend, 0), False).synchronize()
    with standin.Stream(backend.device) as stream:
        summed, swapped = full(backend, 3), full(backend, -1)
        waits = standin.counters()["cuStreamWaitEvent"]
        with stream.held():
            protocol.all_reduce_on_calc_stream(summed, ReduceOp.SUM)
            swap(swapped, True)
        assert (only_value(summed), only_value(swapped)) == (6, other)
        assert standin.counters()["cuStreamWaitEvent"] == waits

        # Rank 1 comes late. Rank 0's stream carries on until it is told to wait.
        if group.rank == 1:
            sync_ranks()
        task = swap(swapped := full(backend, -1), False)
        if group.rank == 0:
            stream.synchronize()
            assert not task.is_completed()
            sync_ranks()
        task.wait()
        assert only_value(swapped) == other
