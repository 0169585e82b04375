"""When gather, scatter and all-to-all are NCCL's own calls, and when sends and receives."""

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.devices import full, on_standin, sum_of_ones
from support.jobs import sync_ranks
from support.timing import interrupted

import orthostrat

NATIVE = ("ncclAlltoAll", "ncclGather", "ncclScatter")
WITH_NATIVE = ("2.28.9", "2.30.7")


def part(source, destination, length):
    return np.arange(length, dtype="int32") * 64 + 8 * source + destination


def exchange(backend, group, lengths, as_lists=False):
    """All three operations, where member i has lengths[i][j] elements for member j."""
    rank, members = group.rank, range(group.nranks)
    sent = [part(rank, member, lengths[rank][member]) for member in members]
    due = [part(member, rank, lengths[member][rank]) for member in members]

    def hold(parts):
        """One block of memory and views of its parts; with `as_lists`, in reverse order."""
        order = slice(None, None, -1 if as_lists else 1)
        block = backend.tensor(np.concatenate(parts[order]))
        ends = np.cumsum([len(each) for each in parts[order]]).tolist()
        return [block[start:end] for start, end in zip([0, *ends], ends, strict=False)][order]

    def check(tensors, expected):
        for tensor, array in zip(tensors, expected, strict=True):
            np.testing.assert_array_equal(backend.numpy(tensor), array)

    inputs, outs = hold(sent), hold([~each for each in due])
    group.all_to_all(outs, inputs)
    check(outs, due)
    outs = hold([~each for each in due])
    for root in members:
        group.gather(outs if root == rank else None, inputs[root], root)
    check(outs, due)
    outs = hold([~each for each in due])
    for root in members:
        group.scatter(outs[root], inputs if root == rank else None, root)
    check(outs, due)


@on_backends(3, versions=("2.28.9", None))
def test_members_with_equal_parts_match_members_with_uneven_ones(backend):
    group = orthostrat.get_group()
    for n in (5, 300_001):
        exchange(backend, group, [[n, n, n], [n, 0, n + 7], [n, 0, 1]])
        exchange(backend, group, [[0, 0, 0], [0, n, 2], [0, n, n]])
        exchange(backend, group, [[n] * 3] * 3, as_lists=group.rank == 1)
    if backend.name == "standin":
        is_native = orthostrat._core._nccl_version() == 22809
        assert standin.counters()["ncclAlltoAll"] == [4, 0, 2][group.rank] * is_native


def count_calls(action):
    """Of each of NATIVE, and of sends and receives."""
    before = standin.counters()
    action()
    made = standin.counters() - before
    return [made[name] for name in NATIVE], made["ncclSend"] + made["ncclRecv"]


@on_standin(2, versions=WITH_NATIVE)
def test_equal_parts_that_lie_end_to_end_use_the_native_calls(backend):
    group = orthostrat.get_group()
    equal, unequal, empty = [[3, 3]] * 2, [[1, 2], [2, 1]], [[0, 0]] * 2
    assert count_calls(lambda: exchange(backend, group, equal)) == ([1, 2, 2], 0)
    assert count_calls(lambda: exchange(backend, group, empty)) == ([0, 0, 0], 0)
    # Away from the root, a member has only one part.
    assert count_calls(lambda: exchange(backend, group, unequal)) == ([0, 1, 1], 4)
    assert count_calls(lambda: exchange(backend, group, equal, as_lists=True)) == ([0, 1, 1], 4)


@on_standin(2, versions=("2.14.3", "2.31.2"))
def test_other_versions_only_send_and_receive(backend):
    group = orthostrat.get_group()
    assert count_calls(lambda: exchange(backend, group, [[3, 3]] * 2)) == ([0, 0, 0], 6)


@on_standin(2, versions=WITH_NATIVE[:1])
def test_nccls_global_check_mode_turns_the_native_calls_off(backend, monkeypatch):
    monkeypatch.setenv("NCCL_CHECK_MODE", "DEBUG_GLOBAL")
    group = orthostrat.get_group()
    assert count_calls(lambda: exchange(backend, group, [[3, 3]] * 2)) == ([0, 0, 0], 6)


@on_standin(2, versions=WITH_NATIVE[:1])
@pytest.mark.parametrize("method", ["gather", "scatter", "all_to_all"])
def test_a_native_call_that_needs_a_new_connection_can_be_interrupted(backend, method):
    group = orthostrat.get_group()
    sum_of_ones(backend, group)
    own, whole, other = (full(backend, 1, count) for count in (4, 8, 8))
    calls = {
        "gather": lambda root: group.gather(whole, own, root, sync_op=False),
        "scatter": lambda root: group.scatter(own, whole, root, sync_op=False),
        "all_to_all": lambda root: group.all_to_all(other, whole, sync_op=False),
    }
    # The same size, and where it can be the same kind, but in one direction only.
    calls["gather" if method == "all_to_all" else method](0).synchronize()
    sync_ranks()
    if group.rank == 0:
        with interrupted():
            calls[method](1)
    sync_ranks()
