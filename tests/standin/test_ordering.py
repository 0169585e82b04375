"""What blocks in the stand-in NCCL, and how groups get round it."""

import numpy as np

import standin
from standin.harness import INVALID_ARGUMENT, INVALID_USAGE, Call, ranks, reported, stuck


def exchange(me, comm, outgoing, incoming, stream=None):
    with me.group():
        assert me.send(comm, outgoing, (me.rank + 1) % me.size, stream) == 0
        assert me.recv(comm, incoming, (me.rank - 1) % me.size, stream) == 0


@ranks(2, cases=[("transfer",), ("collective",)])
def test_only_the_first_use_blocks_the_host(me, kind):
    comm, data = me.connect(), me.tensor([me.rank + 1])

    def post():
        if kind == "collective":
            return me.all_reduce(comm, data)
        return (me.recv if me.rank else me.send)(comm, data, 1 - me.rank)

    for first in [True, False]:
        if me.rank == 0:
            call = Call(0, post)
            assert call.blocked() if first else call.result() == 0
            assert first or stuck(standin.default_stream(0))  # nothing is buffered
            me.barrier()
            assert call.result() == 0
        else:
            me.barrier()
            assert post() == 0
    assert data.numpy().tolist() == [6 if kind == "collective" else 1]


@ranks(2)
def test_an_ungrouped_exchange_deadlocks_even_on_two_streams(me):
    comm, outgoing, incoming = me.connect(), me.tensor([me.rank]), me.tensor([9])
    exchange(me, comm, outgoing, incoming)
    assert incoming.numpy().tolist() == [1 - me.rank]
    sending, receiving = standin.Stream(me.rank), standin.Stream(me.rank)
    assert me.send(comm, outgoing, 1 - me.rank, sending.handle) == 0
    assert me.recv(comm, incoming, 1 - me.rank, receiving.handle) == 0
    assert stuck(receiving)
    assert not sending.done()
    me.barrier()
    assert me.nccl.ncclCommAbort(comm) == 0


@ranks(3)
def test_a_nested_group_spans_communicators_and_keeps_message_order(me):
    comms = [me.connect(), me.connect()]
    outgoing = standin.tensor(
        np.arange(4).repeat(200_000).reshape(4, -1).astype("i4") + me.rank, me.rank
    )
    incoming = standin.empty(outgoing.shape, "int32", me.rank)
    streams = [standin.Stream(me.rank, blocking=True).handle for _ in comms]
    with me.group():
        for row in [0, 2, 1, 3] if me.rank else [1, 3, 0, 2]:
            exchange(me, comms[row % 2], outgoing[row], incoming[row], streams[row % 2])
    np.testing.assert_array_equal(incoming.numpy(), outgoing.numpy() - me.rank + (me.rank - 1) % 3)


@ranks(2)
def test_a_groups_communicators_run_in_turn_on_one_stream(me):
    comms, outgoing, incoming = [me.connect(), me.connect()], me.tensor([1]), me.tensor([0])
    with me.group():
        assert me.send(comms[me.rank], outgoing, 1 - me.rank) == 0
        assert me.recv(comms[1 - me.rank], incoming, 1 - me.rank) == 0
    assert stuck(standin.default_stream(me.rank))
    me.barrier()
    for comm in comms if me.rank == 0 else comms[::-1]:
        assert me.nccl.ncclCommAbort(comm) == 0


@ranks(1)
def test_a_group_launches_at_its_end_and_joins_its_streams(me):
    comm, source, target = me.connect(), me.tensor([4]), me.tensor([0])
    standin.synchronize()
    first, second = standin.Stream(), standin.Stream()
    with first.held():
        with me.group():
            assert me.send(comm, source, 0, first.handle) == 0
            assert me.recv(comm, target, 0, second.handle) == 0
            assert second.done()
            assert Call(0, me.nccl.ncclGroupEnd).result() == INVALID_USAGE
            assert reported("not in a group")
        assert stuck(second)
    second.synchronize()
    assert target.numpy().tolist() == [4]


@ranks(1)
def test_a_group_remembers_an_error_and_drops_its_work(me):
    comm, source, target = me.connect(), me.tensor([4]), me.tensor([0])
    with me.group(expect=INVALID_ARGUMENT):
        exchange(me, comm, source, target)
        assert me.send(comm, source, 7) == INVALID_ARGUMENT
    assert reported("invalid root or peer")
    assert target.numpy().tolist() == [0]
    assert me.state(comm) == INVALID_ARGUMENT


@ranks(1)
def test_misused_groups_are_refused(me):
    data = me.tensor([1, 2, 3])
    assert me.send(me.connect(), data, 0) == INVALID_USAGE
    assert reported("send to self")

    comm = me.connect()
    with me.group(expect=INVALID_ARGUMENT):
        assert me.send(comm, data[:2], 0) == 0
        assert me.recv(comm, data[1:], 0) == INVALID_ARGUMENT
    assert reported("overlap")

    comm = me.connect()
    with me.group(expect=INVALID_USAGE):
        assert me.all_reduce(comm, data) == 0
        me.connect()
    assert reported("mixes init")

    comm = me.connect()
    with me.group(expect=INVALID_USAGE):
        assert me.all_reduce(comm, data) == 0
        assert Call(0, me.all_reduce, comm, data).result() == INVALID_USAGE
    assert reported("two threads")
