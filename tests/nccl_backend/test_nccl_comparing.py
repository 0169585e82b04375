"""Calls on NCCL are compared by default, with no call waiting for that.

The stand-in lets calls that differ finish over garbage here, or hang, as NCCL's do.
"""

import contextlib
import ctypes
import os
import threading
import time

import numpy as np
import pytest
import standin
from support.devices import INTERNAL_ERROR, full, on_standin, only_value, sum_of_ones
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import CheckpointError, Layout, MismatchError, get_group, new_group, verify
from orthostrat._job.store_transport import DirectoryTransport

anywhere = pytest.mark.parametrize("hosts", ["aaa", "abb"])


@pytest.fixture
def rank(backend, hosts, monkeypatch, tmp_path):
    rank = int(os.environ["RANK"])
    if len(set(hosts)) > 1:
        monkeypatch.setenv("ORTHOSTRAT_HOST_ID", hosts[rank])
        monkeypatch.setenv("ORTHOSTRAT_STORE", str(tmp_path / "store"))
    standin.ignore_mismatches()
    return rank


def mismatch(text, culprits, *steps):
    """The last step must raise it. On one host, the watchdog may make an earlier one do so too."""
    for step in steps[:-1]:
        with contextlib.suppress(MismatchError):
            step()
    with pytest.raises(MismatchError, match=text) as caught:
        steps[-1]()
    assert caught.value.culprits == culprits
    orthostrat.regroup()


def sums(backend, group, count):
    for _ in range(count):
        group.all_reduce(full(backend, 0))


@anywhere
@on_standin(3)
def test_a_mismatch_is_raised_by_the_next_comparison(backend, rank):
    for bad, due in [(1, 1), (3, 4), (129, 256)]:
        group = new_group(range(3))
        sums(backend, group, bad - 1)

        def go_on(group=group, bad=bad, due=due):
            last = group.all_reduce(full(backend, 1), "max" if rank == 1 else "sum", sync_op=False)
            for _ in range(due - bad):
                last = group.all_reduce(full(backend, 0), sync_op=False)
            last.synchronize()

        text = f"ranks 0, 2 passed op=sum; rank 1 passed op=max; that was in call {bad}, which"
        mismatch(text, [1], go_on)


@pytest.mark.parametrize("hosts", ["abb"])
@on_standin(3)
def test_a_mismatch_is_named_though_a_member_is_slow_to_reply(backend, rank):
    group = new_group(range(3))
    sums(backend, group, 3)

    def call():
        task = group.all_reduce(full(backend, 1), "max" if rank == 1 else "sum", sync_op=False)
        if rank == 2:
            # With the GIL held, its OOB thread is silent for longer than a status probe waits.
            ctypes.PyDLL(None).usleep(1_600_000)
        task.synchronize()

    mismatch("ranks 0, 2 passed op=sum; rank 1 passed op=max; that was in call 4", [1], call)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["abb"])
@on_standin(3)
def test_a_mismatch_is_named_though_its_report_is_slow(backend, rank, monkeypatch):
    """Rank 2 hears of it long after rank 1, on the same host, has aborted and begun to regroup."""
    group, post = new_group(range(3)), DirectoryTransport.post
    sums(backend, group, 3)

    def post_slowly(self, to, address, message):
        if to == 2 and b"passed op=max" in message:
            time.sleep(3.2)  # Until rank 2 has asked the others itself.
        post(self, to, address, message)

    def call():
        task = group.all_reduce(full(backend, 1), "max" if rank == 1 else "sum", sync_op=False)
        task.synchronize()

    monkeypatch.setattr(DirectoryTransport, "post", post_slowly)
    mismatch("ranks 0, 2 passed op=sum; rank 1 passed op=max; that was in call 4", [1], call)


@anywhere
@on_standin(3)
def test_verify_names_a_mismatch_that_no_comparison_has_reached(backend, rank):
    odd = rank == 2

    def new(count, dtype="float32"):
        return backend.tensor(np.ones(count, dtype))

    def transfer(group):
        if rank < 2:
            for count in (4, 4, 4 + rank):
                group.recv(new(count), 0) if rank else group.send(new(count), 1)

    def uneven(group):
        counts = [1, 3, 2] if odd else [2, 2, 2]
        group.all_to_all(new(6), new(6), counts=counts, out_counts=[2, 2, 2])

    for text, culprits, call in [
        ("rank 2 passed 5 elements", [2], lambda g: g.all_reduce(new(4 + odd))),
        ("rank 2 passed int32", [2], lambda g: g.all_reduce(new(4, "i" if odd else "f"))),
        ("rank 2 passed root=1", [2], lambda g: g.broadcast(new(4), int(odd))),
        ("sends 4 elements to rank 1, which expects 5; that was in send 3", [0, 1], transfer),
        ("sizes of uneven parts, .* in call 5", [0, 1, 2], uneven),
        ("number of calls .* made 5, but rank 2 only 4", [2], lambda g: odd or sums(backend, g, 1)),
    ]:
        group = new_group(range(3))
        sums(backend, group, 4)
        group.broadcast(new(4), 0) if "root" in text else None
        verify()
        mismatch(text, culprits, lambda call=call, group=group: call(group), verify)


@anywhere
@on_standin(3)
def test_a_mismatched_call_that_hangs_is_named(backend, rank, hosts):
    warm = new_group(range(3))
    sums(backend, warm, 4)
    warm.all_to_all(full(backend, 0, 3), full(backend, 0, 3), sync_op=False).synchronize()
    sync_ranks()
    # On one host it needs no timeout.
    group = new_group(range(3), timeout=0.5 if "b" in hosts else 600)

    def call():
        if rank == 0:
            return group.all_to_all(full(backend, 0, 3), full(backend, 0, 3), sync_op=False)
        return group.all_reduce(full(backend, 0), sync_op=False)

    text = "rank 0 called all_to_all; ranks 1, 2 called all_reduce; that was in call 6"
    mismatch(text, [0], lambda: call().synchronize())


@anywhere
@on_standin(3)
def test_no_call_waits_for_a_member_and_correct_ones_pass(backend, rank):
    world = get_group()
    sum_of_ones(backend, world)
    shape = [(6,), (2, 3), (3, 2, 1)][rank]  # These make every comparison look closer.
    tensors = [backend.tensor(np.full(shape, number, "float32")) for number in range(300)]
    world.all_reduce(backend.tensor(np.ones(shape, "float32")))
    if rank:
        sync_ranks()
    for tensor in tensors:
        world.all_reduce(tensor)
    if not rank:
        sync_ranks()
    verify()
    assert [only_value(tensor) for tensor in tensors] == [3 * number for number in range(300)]
    assert standin.counters()["ncclAllReduce"] == 302 + len([1, 2, 4, 8, 16, 32, 64, 128, 256])


@anywhere
@on_standin(3)
def test_a_group_that_was_closed_is_verified_too(backend, rank):
    def use_and_close(odd):
        with new_group(range(3), channel=str(odd)) as group:
            sums(backend, group, 2)
            group.all_reduce(full(backend, 1), "max" if odd and rank == 2 else "sum")

    use_and_close(False)
    verify()
    mismatch("rank 2 passed op=max", [2], lambda: use_and_close(True), verify)

    # Uneven parts leave the shapes to the histories.
    with contextlib.suppress(MismatchError), new_group(range(3)) as group:
        group.all_gather(full(backend, 0, 6), full(backend, 0, rank + 1), counts=[1, 2, 3])
        sums(backend, group, 1)
        group.all_reduce(full(backend, 1, (2, 3) if rank else (3, 2)))
    mismatch("disagree on the shape", [0], verify)


@pytest.mark.parametrize("hosts", ["abb"])
@on_standin(3)
def test_regrouping_does_not_hide_calls_that_were_not_compared(backend, rank):
    world = get_group()
    sums(backend, world, 2)
    world.all_reduce(full(backend, 1), "sum" if rank else "max", sync_op=False).synchronize()
    # A rank that is past the barrier may regroup before the answer has reached this one.
    with contextlib.suppress(orthostrat.PeerLostError):
        sync_ranks()
    orthostrat.regroup()
    mismatch("rank 0 passed op=max", [0], verify)
    verify()


@anywhere
@on_standin(3)
def test_a_receiver_finds_a_mismatch_within_128_receives(backend, rank):
    def transfer(group):
        for number in range(1, 70 + 128):
            tensor = backend.tensor(np.ones(2, "i" if number == 70 and rank else "f"))
            task = (group.recv if rank else group.send)(tensor, sync_op=False)
        task.synchronize()
        assert rank == 0
        group.barrier()

    if rank < 2:
        with pytest.raises(MismatchError, match="rank 1 passed int32; that was in send 70"):
            transfer(new_group([0, 1]))
    sync_ranks()


@on_standin(2)
def test_a_batch_may_face_single_calls_at_every_comparison(backend, join):
    for group in (get_group(), join()):
        for number in range(5):
            sent, received = full(backend, number), full(backend, -1)
            if group.rank == 0 or number == 0:
                with orthostrat.batch():
                    group.send(sent)
                    group.recv(received)
            else:
                group.recv(received)
                group.send(sent)
            assert only_value(received) == number
        group.barrier()
    verify()


@anywhere
@on_standin(3)
def test_a_save_after_a_mismatch_is_refused_until_the_program_goes_on(backend, rank, tmp_path):
    layout, folder = Layout({"dp": 3}), tmp_path / "run"
    world, weight = get_group(), full(backend, 1)
    sums(backend, world, 2)
    orthostrat.save_sharded(folder, {"w": (weight, ("dp",))}, layout)
    with contextlib.suppress(MismatchError):
        world.all_reduce(weight, "max" if rank == 0 else "sum")
    for _ in range(2):
        with pytest.raises(MismatchError, match="rank 0 passed op=max") as caught:
            orthostrat.save_sharded(folder, {"w": (weight, ("dp",))}, layout)
        assert isinstance(caught.value, CheckpointError)
        assert caught.value.culprits == [0]
        # That the group has raised it is not enough: this is the save of an `except` block.
        with pytest.raises(MismatchError):
            world.all_reduce(weight)
    orthostrat.load_sharded(folder, {"w": (weight, ("dp",))}, layout)
    assert only_value(weight) == 1
    assert sum_of_ones(backend, new_group(range(3))) == 3
    orthostrat.save_sharded(folder, {"w": (weight, ("dp",))}, layout)
    verify()


@pytest.mark.parametrize("hosts", ["aa"])
@on_standin(2)
def test_saves_pass_beside_calls_that_are_still_to_be_matched(backend, rank, tmp_path):
    world, layout = get_group(), Layout({"dp": 2})
    entries = {"w": (np.ones(2), ("dp",))}
    world.recv(full(backend, 0), 0) if rank else world.send(full(backend, 0), 1)
    sum_of_ones(backend, world)
    received = full(backend, 0)
    task = world.recv(received, 0, sync_op=False) if rank else None
    orthostrat.save_sharded(tmp_path / "a", entries, layout)
    task.synchronize() if rank else world.send(full(backend, 7), 1)
    assert only_value(received) == 7 * rank

    # A thread saves while rank 0 is a call ahead, and must launch nothing.
    if rank == 0:
        sums(backend, world, 1)
    before, saved = standin.counters()["ncclGroupEnd"], []
    thread = threading.Thread(
        target=lambda: saved.append(orthostrat.save_sharded(tmp_path / "b", entries, layout))
    )
    thread.start()
    thread.join()
    assert (saved, standin.counters()["ncclGroupEnd"]) == ([None], before)
    if rank == 1:
        sums(backend, world, 1)
    verify()


@pytest.mark.parametrize("hosts", ["aa"])
@on_standin(2)
def test_a_rank_that_saves_alone_sees_a_mismatch_on_its_host(backend, rank, tmp_path):
    world = get_group()
    sums(backend, world, 2)
    weight = full(backend, 1)
    with contextlib.suppress(MismatchError):
        world.all_reduce(weight, ["sum", "max"][rank], sync_op=False).synchronize()
    new_group([0, 1], channel="host").barrier()
    with pytest.raises(MismatchError, match="that was in call 3"):
        orthostrat.save_sharded(tmp_path / str(rank), {"w": (weight, (None,))}, Layout({"dp": 1}))


@pytest.mark.parametrize("hosts", ["aa"])
@on_standin(2)
def test_captured_calls_are_compared_by_the_next_call_that_is_not(backend, rank):
    world, tensor = get_group(), full(backend, 1)
    sum_of_ones(backend, world)
    with standin.capture(standin.Stream(backend.device)) as graph:
        world.all_reduce(tensor, ["sum", "max"][rank])
    graph.destroy()
    with pytest.raises(MismatchError, match="that was in call 2"):
        sum_of_ones(backend, world)


@on_standin(2)
def test_a_joined_group_compares_at_every_collective(backend, join):
    standin.ignore_mismatches()
    for call in [
        lambda group: group.all_reduce(full(backend, 1), ["sum", "max"][group.rank], sync_op=False),
        lambda group: group.broadcast_object(1, group.rank),
    ]:
        group = join()
        sums(backend, group, 2)
        with pytest.raises(MismatchError, match=r"call 3 on .* disagree on this call"):
            call(group).synchronize()
        sync_ranks()
    group = join()
    for count in (4, 5):
        if group.rank == 0:
            group.send(full(backend, 1, count), 1)
        else:
            group.recv(full(backend, 1, 9 - count), 0)
    with pytest.raises(MismatchError, match="disagree on this call or a send before it"):
        group.barrier()
    sync_ranks()


@pytest.mark.parametrize("hosts", ["aa"])
@on_standin(2)
def test_check_false_adds_no_call(backend, rank):
    orthostrat.init(check=False)
    sums(backend, get_group(), 4)
    verify()
    wait_until(lambda: standin.counters()["ncclAllReduce"] == 4)
    assert standin.counters()["cuMemAllocHost_v2"] == 0


@on_standin(2)
def test_a_joined_member_detects_an_abort_though_the_kernels_end(backend, join):
    group = join()
    sum_of_ones(backend, group)
    stream, tensor = standin.Stream(backend.device), full(backend, 1)
    standin.synchronize(backend.device)
    sync_ranks()
    if group.rank == 0:
        standin.plant_error("ncclCommAbort", INTERNAL_ERROR)  # So that its kernels go on sending.
        with stream, stream.held():
            group.all_reduce(tensor)
            group._abort()
        stream.synchronize()
    else:
        with pytest.raises(MismatchError, match="or one of them has aborted it"):
            sum_of_ones(backend, group)
    sync_ranks()
