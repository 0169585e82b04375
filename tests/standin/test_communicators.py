"""The stand-in NCCL's init, configuration, failures and teardown."""

import ctypes
import os
import struct
from ctypes import byref

import standin
from standin.harness import (
    CUDA_ERROR,
    IN_PROGRESS,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR,
    SYSTEM_ERROR,
    Call,
    ranks,
    reported,
    stuck,
)

UNSET = -(2**31)


def config(size=48, magic=0xCAFEBEEF, version=21801, blocking=UNSET, ctas=(UNSET, UNSET), net=None):
    name = ctypes.cast(net, ctypes.c_void_p).value or 0
    return struct.pack("QIIiiiiQi4x", size, magic, version, blocking, UNSET, *ctas, name, UNSET)


@ranks(2)
def test_init_waits_for_all_and_ids_are_single_use(me):
    unique = me.unique_id()
    if me.rank:
        me.barrier()
    call = Call(me.rank, me.init, unique)
    if not me.rank:
        assert call.blocked()
        me.barrier()
    assert call.result()[0] == 0
    assert me.init(unique)[0] == INVALID_USAGE
    assert reported("second communicator")
    unique.internal[127] ^= 1
    assert me.init(unique)[0] == SYSTEM_ERROR


@ranks(2)
def test_two_ranks_cannot_share_a_device(me):
    with standin.context(0):
        result, comm = me.init()
    me.barrier()  # Rank 0's process serves the id until the other has its answer too.
    assert result == INVALID_USAGE
    assert b"Duplicate GPU" in me.nccl.ncclGetLastError(None)
    assert standin.counters()["communicators"] == 1
    assert me.nccl.ncclCommAbort(comm) == 0
    assert standin.counters()["communicators"] == 0


@ranks(2, hosts=True)
def test_ranks_with_their_own_host_ids_can(me):
    with standin.context(0):
        data = standin.tensor([me.rank + 1])
        assert me.all_reduce(me.connect(), data, code=4) == 0
    assert data.numpy().tolist() == [3]


@ranks(1)
def test_init_needs_a_context(me):
    held = ctypes.c_void_p()
    assert me.cuda.cuCtxPopCurrent_v2(byref(held)) == 0
    assert me.init()[0] == CUDA_ERROR
    assert me.cuda.cuCtxSetCurrent(held) == 0
    assert reported("no context is current")


@ranks(1)
def test_configs_are_checked_and_can_be_read_back(me):
    net = b"Socket"
    assert me.init(config=config(blocking=1, ctas=(2, 4), net=net))[0] == 0
    assert standin.configs() == [{"blocking": 1, "minCTAs": 2, "maxCTAs": 4, "netName": "Socket"}]
    for bad, complaint in [
        (config(magic=0), "magic"),
        (config(size=24), "size"),
        (config(version=1), "version"),
        (config(version=21403, ctas=(2, 4)), "ignored"),
    ]:
        assert me.init(config=bad)[0] == INVALID_ARGUMENT
        assert reported(complaint)
    assert me.init(config=config(ctas=(2, UNSET)))[0] == INVALID_ARGUMENT


@ranks(1, version="2.14.3")
def test_an_old_version_lacks_newer_things(me):
    version, data = ctypes.c_int(), me.tensor([1])
    assert (me.nccl.ncclGetVersion(byref(version)), version.value) == (0, 21403)
    assert not any(hasattr(me.nccl, name) for name in ["ncclAlltoAll", "ncclGather", "ncclScatter"])
    assert me.all_reduce(me.connect(), data, code=10) == INVALID_ARGUMENT
    assert reported("invalid type")
    assert me.init(config=config(ctas=(2, 4)))[0] == INVALID_ARGUMENT
    assert reported("ignored")

    result, comm = me.init(config=config(blocking=0))
    assert result == IN_PROGRESS
    me.await_state(comm, 0)
    assert me.all_reduce(comm, data) == 0  # before 2.23, only connecting is left in progress


@ranks(2, cases=[("config",), ("environment",)])
def test_non_blocking_calls_must_be_polled(me, source):
    if source == "environment":
        os.environ["NCCL_COMM_BLOCKING"] = "0"
    result, comm = me.init(config=config(blocking=source == "environment"))
    data = me.tensor([1])
    assert result == IN_PROGRESS
    assert me.all_reduce(comm, data) == INVALID_ARGUMENT
    assert reported("in progress")
    me.await_state(comm, 0)
    for before in [1, 2]:
        assert me.all_reduce(comm, data) == IN_PROGRESS
        assert me.state(comm) == IN_PROGRESS
        assert data.numpy().tolist() == [before]
        me.await_state(comm, 0)
        assert data.numpy().tolist() == [2 * before]
    assert me.nccl.ncclCommFinalize(comm) == IN_PROGRESS
    me.await_state(comm, 0)
    assert me.nccl.ncclCommDestroy(comm) == 0


def lose_rank_one(me):
    comm, data = me.connect(), me.tensor([1])
    assert me.all_reduce(comm, data) == 0
    assert data.numpy().tolist() == [2]
    if me.rank:
        os._exit(0)
    assert me.all_reduce(comm, data) == 0
    assert stuck(standin.default_stream(0))
    return comm, data


@ranks(2)
def test_a_death_on_the_host_is_a_hang_that_abort_ends_over_garbage(me):
    comm, data = lose_rank_one(me)
    event = me.event()
    assert me.state(comm) == 0
    assert me.nccl.ncclCommAbort(comm) == 0
    assert me.cuda.cuEventSynchronize(event) == 0
    assert data.numpy().tobytes() == b"\xa5" * 4
    assert me.nccl.ncclCommAbort(comm) == INVALID_ARGUMENT
    assert reported("not a live communicator")


@ranks(2, hosts=True)
def test_a_remote_death_is_an_error_after_which_destroy_is_wrong(me):
    comm, _ = lose_rank_one(me)
    me.await_state(comm, REMOTE_ERROR)
    assert b"closed by remote peer" in me.nccl.ncclGetLastError(comm)
    assert me.nccl.ncclCommDestroy(comm) == REMOTE_ERROR
    assert reported("use ncclCommAbort")
    assert me.nccl.ncclGroupEnd() == 0  # the group that the failed call left open
    assert me.nccl.ncclCommAbort(comm) == 0


@ranks(2)
def test_abort_unblocks_a_handshake_and_an_init(me):
    comm, unique = me.connect(), me.unique_id()
    if me.rank == 0:
        second = ctypes.c_void_p()
        for handle, *blocking in [
            (comm, me.send, comm, me.tensor([1]), 1),
            (second, me.nccl.ncclCommInitRank, byref(second), 2, unique, 0),
        ]:
            call = Call(0, *blocking)
            while not (call.blocked() and handle.value):
                assert call.is_alive()
            assert me.nccl.ncclCommAbort(handle) == 0
            assert call.result() != 0
        assert standin.counters()["communicators"] == 0
        assert reported("revoke it first")
    me.barrier()


@ranks(2, cases=[("facing",), ("both",)])
def test_a_pair_must_connect_mirrored_directions_at_first(me, case):
    comm, first, second = me.connect(), me.tensor([1]), me.tensor([2])
    with me.group(expect=3):
        me.send(comm, first, 1 - me.rank)
        if case == "both" and me.rank:
            me.recv(comm, second, 0)
    assert reported("Message truncated")
    me.barrier()


@ranks(2)
def test_destroy_waits_for_the_hosts_other_ranks(me):
    comm = me.connect()
    assert me.nccl.ncclCommFinalize(comm) == 0
    assert me.nccl.ncclCommFinalize(comm) == INVALID_ARGUMENT
    assert reported("already finalized")
    if me.rank:
        me.barrier()
    call = Call(me.rank, me.nccl.ncclCommDestroy, comm)
    if not me.rank:
        assert call.blocked()
        me.barrier()
    assert call.result() == 0


@ranks(2)
def test_a_communicator_leaves_no_descriptor(me):
    def cycle():
        assert me.nccl.ncclCommDestroy(me.connect()) == 0
        me.barrier()
        return len(os.listdir("/proc/self/fd"))

    # The id's listener may still be closing its two sockets.
    assert cycle() + 2 >= [cycle() for _ in range(10)][-1]
