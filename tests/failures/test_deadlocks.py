"""Cycles of waits, which are found whatever the timeout, and waits that only look like one."""

import re
import threading
import time

import numpy as np
import pytest
from support.devices import on_standin
from support.jobs import fails, sync_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import CollectiveTimeoutError, Layout, new_group

# A deadlock is declared after 2.5 s, and looked for twice a second.
LONG = 3.6


@pytest.fixture(autouse=True)
def _no_timeout_comes_first():
    orthostrat.init(timeout=3600)


@pytest.mark.ranks(3, timeout=30)
def test_a_ring_of_receives_is_shown():
    world = orthostrat.get_group()
    site = r"jobs.py:\d+ \(from test_deadlocks.py:\d+\)"
    step = rf"waits in recv\(1 x float64, peer=\d\) on 'world' at {site} for rank \d"
    text = rf"deadlock: rank \d \(pid .*\) {step} .*, which {step} .*, which {step}(;|$)"
    fails(CollectiveTimeoutError, text, [0, 1, 2], world.recv, np.ones(1), (world.rank + 1) % 3)


@pytest.mark.ranks(6, timeout=30)
def test_the_rank_that_takes_its_groups_in_another_order_is_blamed():
    strategy = orthostrat.OrthogonalStrategy.from_layout(Layout({"dp": 2, "tp": 3}))
    groups = [strategy.group("tp"), orthostrat.get_group()]

    def step():
        for group in groups[:: -1 if orthostrat.get_rank() == 4 else 1]:
            group.all_reduce(np.ones(2), sync_op=False).wait()

    fails(CollectiveTimeoutError, "deadlock: .*the likely cause is rank 4", [4], step)


@pytest.mark.ranks(3, timeout=30)
def test_a_send_that_faces_a_collective_blames_both_ranks():
    world = orthostrat.get_group()
    call = world.barrier if world.rank else lambda: world.send(np.ones(1), 1)
    fails(CollectiveTimeoutError, "deadlock", [0, 1], call)


@pytest.mark.slow
@on_standin(2)
def test_a_cycle_among_calls_on_streams_is_suspected(backend, capfd, tmp_path):
    groups = [new_group([0, 1], channel=name) for name in "ab"]
    tensor = backend.tensor(np.ones(1, "float32"))
    for group in groups:
        group.all_reduce(tensor, sync_op=False).synchronize()
    groups[orthostrat.get_rank()].all_reduce(tensor)

    def is_printed():
        if printed := capfd.readouterr().err:
            (tmp_path / "printed").write_text(printed)
        return (tmp_path / "printed").exists()

    wait_until(is_printed)
    sync_ranks()
    printed = (tmp_path / "printed").read_text()
    assert re.match(r"orthostrat: suspected deadlock: .* at test_deadlocks.py:\d+ for", printed)
    sync_ranks()
    orthostrat.regroup()


@pytest.mark.ranks(3)
def test_a_chain_that_ends_at_a_slow_rank_is_no_deadlock():
    world, token = orthostrat.get_group(), np.array([orthostrat.get_rank()])
    if world.rank == 2:
        # It has a call pending that closes the cycle, but is not waiting for it.
        pending = world.recv(np.zeros(1, int), 0, sync_op=False)
        time.sleep(LONG)
    else:
        world.recv(token, world.rank + 1)
    world.send(token, (world.rank - 1) % 3)
    if world.rank == 2:
        pending.wait()
    assert token[0] == 2


@pytest.mark.ranks(2)
def test_a_thread_that_can_still_post_is_waited_for_and_the_cycle_is_printed_once(capfd, tmp_path):
    world, token, printed = orthostrat.get_group(), np.zeros(1), []

    def has_any_printed():
        printed.append(capfd.readouterr().err)
        if printed[-1]:
            (tmp_path / "printed").touch()
        return (tmp_path / "printed").exists()

    def end_the_cycle():
        wait_until(has_any_printed)
        if world.rank == 0:
            time.sleep(0.3)  # In which the other rank looks too.
            world.send(np.ones(1), 1)

    (watcher := threading.Thread(target=end_the_cycle)).start()
    world.recv(token, 1 - world.rank)
    if world.rank == 1:
        world.send(token, 0)
    watcher.join()
    assert token[0] == 1
    step = r"waits in recv\(1 x float64, peer=.\) on 'world' at test_deadlocks.py:\d+ for rank \d"
    told = (
        rf"orthostrat: suspected deadlock: rank \d .* {step} .*, which {step}\. The ranks go .*\n"
    )
    assert re.fullmatch(
        told, "".join(world.all_gather_object("".join(printed) + capfd.readouterr().err))
    )


@pytest.mark.ranks(2, timeout=30)
def test_threads_that_all_wait_are_a_deadlock():
    rank, errors = orthostrat.get_rank(), []

    def receive(channel):
        group = new_group([0, 1], channel=channel)
        errors.append(
            fails(CollectiveTimeoutError, "deadlock", [0, 1], group.recv, np.ones(1), 1 - rank)
        )

    (other := threading.Thread(target=receive, args=["a"])).start()
    receive("b")
    other.join()
    assert len(errors) == 2


@pytest.mark.ranks(2)
def test_beside_an_idle_thread_the_timeout_shows_the_cycle():
    (idle := threading.Timer(600, print)).start()
    orthostrat.get_group().barrier()
    group = new_group([0, 1], timeout=1 + 20 * orthostrat.get_rank())
    text = "timed out: .* there is a cycle: rank . .* waits in recv"
    try:
        fails(CollectiveTimeoutError, text, [1], group.recv, np.ones(1), 1 - group.rank)
    finally:
        idle.cancel()
