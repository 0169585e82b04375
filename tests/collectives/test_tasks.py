"""Calls that do not block, batches and threads, on CPU memory."""

import gc
import os
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import on_backends
from support.processes import wait_until
from support.timing import let_run

import orthostrat
from orthostrat import BackendError, batch, new_group

pytestmark = pytest.mark.ranks(2)


def test_posting_waits_for_no_peer_even_one_that_has_not_started(tmp_path):
    if os.environ["RANK"] == "1":
        wait_until((tmp_path / "posted").exists)
    world = orthostrat.get_group()
    summed, sent, received = np.ones(1 << 20), np.full(1 << 20, world.rank + 5), np.full(1 << 20, 0)
    tasks = [
        world.all_reduce(summed, sync_op=False),
        world.send(sent, sync_op=False),
        world.recv(received, sync_op=False),
        world.barrier(sync_op=False),
    ]
    if world.rank == 0:
        assert not any(task.is_completed() for task in tasks)
        (tmp_path / "posted").touch()
    for task in tasks * 2:
        assert (task.wait(), task.synchronize(), task.is_completed()) == (True, None, True)
    assert (set(np.unique(summed)), set(np.unique(received))) == ({2}, {6 - world.rank})


def test_a_dropped_task_goes_on_while_the_caller_computes(world, tmp_path):
    if world.rank == 1:
        wait_until((tmp_path / "dropped").exists)
    tensor, out = np.ones(1 << 20), np.zeros(1 << 20)
    alive = weakref.ref(tensor)
    world.all_reduce(tensor, out=out, sync_op=False)
    del tensor
    gc.collect()
    if world.rank == 0:
        assert alive() is not None
        (tmp_path / "dropped").touch()
    while not out.all():
        pass
    assert set(np.unique(out)) == {2}
    world.barrier()
    world.barrier()
    assert alive() is None


def test_a_buffer_is_held_until_its_task_ends_and_no_longer(world):
    buffer = bytearray(3)
    task = world.recv(buffer, world.rank, sync_op=False)
    with pytest.raises(BufferError):
        buffer.clear()
    world.send(b"abc", world.rank)
    task.wait()
    buffer.append(ord("d"))
    assert buffer == b"abcd"


def test_transfers_finish_in_either_order_of_posting(world):
    for size in (4, 64 << 20):
        sent, received = np.full(size, world.rank + 1, "uint8"), np.zeros(size, "uint8")
        for step in (1, -1):
            received[:] = 0
            calls = [(world.recv, received), (world.send, sent)][::step]
            for task in [call(tensor, sync_op=False) for call, tensor in calls]:
                task.wait()
            assert received.min() == received.max() == 2 - world.rank


@pytest.mark.ranks(4)
def test_a_first_exchange_needs_only_its_two_stages(world, tmp_path):
    if world.rank < 2:
        received = bytearray(1)
        with batch():
            world.recv(received, 1 - world.rank)
            world.send(bytes([world.rank + 1]), 1 - world.rank)
        assert received[0] == 2 - world.rank
        (tmp_path / str(world.rank)).touch()
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)


@pytest.mark.ranks(3)
def test_a_random_mix_of_blocking_and_posted_calls_keeps_its_order(world):
    shared, own = random.Random(0), random.Random(world.rank)
    groups, checks, tasks = [world, new_group(range(3), channel="b")], [], []
    for number in range(600):
        group, length = shared.choice(groups), shared.choice([0, 1, 5, 3000, 70_000])
        source, destination = shared.sample(range(3), 2)
        tensor, sync = np.full(length, number + world.rank), own.random() < 0.3
        if shared.random() < 0.5:
            tasks.append(group.all_reduce(tensor, sync_op=sync))
            checks.append((tensor, 3 * number + 3))
        elif world.rank == source:
            tasks.append(group.send(tensor, destination, sync_op=sync))
        elif world.rank == destination:
            tasks.append(group.recv(tensor, source, sync_op=sync))
            checks.append((tensor, number + source))
        if tasks and own.random() < 0.1 and (task := own.choice(tasks)):
            task.wait()
    assert all(task.wait() for task in tasks if task)
    assert all((tensor == expected).all() for tensor, expected in checks)


def test_a_batch_posts_at_its_end_on_any_groups(world):
    other = new_group([1, 0], keep_order=True)
    inbox = [bytearray(1) for _ in range(20)]
    with batch():
        with batch():
            task = other.recv(inbox[0], sync_op=False)
        assert not task.is_completed()
        with pytest.raises(BackendError, match="its batch is still open"):
            task.wait()
        for number in range(1, 20):
            assert world.send(bytes([number])) is None
            world.recv(inbox[number])
        other.send(b"\x63")
        assert not any(b"".join(inbox))
    assert task.is_completed()
    assert list(b"".join(inbox)) == [0x63, *range(1, 20)]
    with batch():
        pass


def test_a_batch_that_raises_or_is_refused_sends_nothing(world):
    def attempt(*calls):
        with batch():
            world.send(b"no")
            for call in calls:
                call()

    room = np.zeros(3, "uint8")
    if world.rank == 0:
        with pytest.raises(ZeroDivisionError):
            attempt(lambda: 1 / 0)
        with pytest.raises(ValueError, match=r"barrier cannot be called inside batch\(\)"):
            attempt(world.barrier)
        with pytest.raises(ValueError, match="may not share memory"):
            attempt(lambda: world.recv(room[:2]), lambda: world.recv(room[1:]))
        with pytest.raises(ValueError, match="may not share memory"):
            attempt(lambda: world.recv(room), lambda: world.send(room))
        with batch() as _, pytest.raises(ZeroDivisionError):
            attempt(lambda: 1 / 0)
        world.send(b"yes")
    else:
        world.recv(room)
        assert room.tobytes() == b"yes"


def test_a_batch_belongs_to_its_thread(world):
    opened, received = batch(), bytearray(1)
    with ThreadPoolExecutor(1) as pool, opened:
        world.send(b"a")
        world.recv(received)
        assert pool.submit(world.all_gather_object, world.rank).result() == [0, 1]
        with pytest.raises(RuntimeError, match="not opened in this thread"):
            pool.submit(opened.__exit__, None, None, None).result()
        with pytest.raises(RuntimeError, match="open already"):
            opened.__enter__()
    assert received == b"a"


def test_threads_work_at_once_on_their_own_channels():
    def work(number):
        group = new_group([0, 1], channel=str(number))
        for turn in range(100):
            tensor = np.full(1 + turn % 3 * 20_000, number + turn)
            if task := group.all_reduce(tensor, sync_op=turn % 2):
                task.wait()
            assert (tensor == 2 * (number + turn)).all()
            if turn % 25 == 0:
                new_group([0, 1], channel=str(number)).close()

    def stream(sending):
        world, tensor = orthostrat.get_group(), np.zeros(10_000)
        for turn in range(200):
            world.send(np.full(10_000, float(turn))) if sending else world.recv(tensor)
            assert sending or (tensor == turn).all()

    with ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(work, n) for n in range(4)] + [pool.submit(stream, s) for s in (0, 1)]
        for job in jobs:
            job.result()


def test_several_threads_may_wait_for_one_task(world):
    for _ in range(20):
        tensor = np.ones(200_000)
        task = world.all_reduce(tensor, sync_op=False)
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(lambda each: each.wait(), [task] * 3))
        assert (tensor == 2).all()


def test_shutdown_frees_a_thread_that_waits(world, tmp_path):
    if world.rank == 0:
        calling = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(lambda: calling.set() or world.barrier())
            calling.wait()
            orthostrat.shutdown()
            with pytest.raises(BackendError, match="shut down"):
                waiting.result()
        (tmp_path / "over").touch()
    wait_until((tmp_path / "over").exists)


@pytest.mark.ranks(2, timeout=30)
def test_a_wait_also_drives_what_was_posted_behind_its_finished_transfers():
    pipeline = orthostrat.PPGroup([[0, 1]])
    first, second, answer = np.array([1]), np.array([2]), np.array([0])
    if pipeline.is_first_stage:
        task = pipeline.exchange(send_forward=first, recv_backward=answer, sync_op=False)
        pipeline.send_forward(second, sync_op=False)
        task.wait()
        assert answer[0] == 3
    else:
        pipeline.recv_forward(second)
        pipeline.recv_forward(first)
        pipeline.send_backward(first + second)


def test_a_timeout_of_zero_is_refused_rather_than_taken_for_none():
    with pytest.raises(ValueError, match="positive number of seconds, not 0"):
        orthostrat.get_group().barrier(sync_op=False).wait(0)
    orthostrat.shutdown()


@on_backends(2, only=["shm", "standin"])
def test_a_second_thread_in_a_blocking_collective_is_refused(backend, tmp_path):
    world, tensor = orthostrat.get_group(), backend.tensor(np.ones(2))
    if world.rank == 1:
        wait_until((tmp_path / "refused").exists)
        if backend.on_device:
            assert world.all_gather_object(1) == [0, 1]
        world.all_reduce(tensor)
    else:
        thread = threading.Thread(target=world.all_reduce, args=[tensor])
        thread.start()
        let_run(thread.native_id, 0.3)  # It stays inside until rank 1 comes.
        with pytest.raises(BackendError, match="another thread is inside a collective"):
            world.broadcast(backend.tensor(np.ones(1)), 0)
        if not backend.on_device:
            with pytest.raises(BackendError, match="another thread"):
                world.all_gather_object(0)
        (tmp_path / "refused").touch()
        if backend.on_device:  # As torch's async_save does beside training.
            assert world.all_gather_object(0) == [0, 1]
        thread.join()
    assert backend.numpy(tensor).tolist() == [2, 2]


@pytest.mark.ranks(2)
def test_a_call_may_not_race_with_a_task_for_its_tensor():
    world, other, gate = (new_group([0, 1], channel=name) for name in "abc")
    tensor, read = np.ones(4), np.ones(1)
    if world.rank == 1:
        gate.barrier()
    tasks = [world.all_reduce(tensor, sync_op=False) for _ in range(2)]
    tasks.append(world.all_reduce(read, out=np.empty(1), sync_op=False))
    tasks.append(other.all_reduce(read, out=np.empty(1), sync_op=False))
    if world.rank == 0:
        for call in (
            lambda: other.all_reduce(tensor[3:]),
            lambda: world.send(tensor, sync_op=False),
            lambda: world.recv(read),
        ):
            with pytest.raises(ValueError, match=r"task of all_reduce.* still using this memory"):
                call()
        gate.barrier()
    for task in tasks:
        task.wait()
    other.all_reduce(tensor)
    assert tensor.tolist() == [8] * 4
