"""What passes on CPUs and can hang on GPUs, and the notes."""

import itertools
import random
import textwrap
from collections import deque

import pytest
from support.checking import check_numpy, marks

from orthostrat._cli.check import gpu_rules
from orthostrat._cli.check.branches import are_out_of_step

slow = pytest.mark.slow


def test_collectives_of_two_groups_in_different_orders(tmp_path):
    body = """
        pair = orthostrat.new_group([0, 1], channel="pair")
        tasks = []
        if rank == 1:
            tasks.append(pair.all_reduce(x.copy(), sync_op=False))  # first
        tasks.append(world.all_reduce(x, sync_op=False))  # world
        if rank == 0:
            tasks.append(pair.all_reduce(x.copy(), sync_op=False))  # second
        for task in tasks:
            task.wait()
        """
    fault = check_numpy(tmp_path, body, 3).only(1, "gpu-order")
    assert marks(fault) == {(0,): "world", (1,): "first"}
    assert [side["then"]["group"] for side in fault["sides"]] == ["'pair'", "'world'"]


@slow
@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (
            """
            task = world.send(x.copy(), (rank + 1) % size, sync_op=False)
            world.recv(x, (rank - 1) % size)
            task.wait()
            """,
            "gpu-order",
        ),
        (
            """
            task = rank == 0 and world.send(x, 1, sync_op=False)
            world.barrier()
            world.recv(x, 0) if rank == 1 else task and task.wait()
            """,
            "gpu-order",
        ),
        ("world.barrier()\nif rank == 0: world.recv(x, 1, sync_op=False)", "unmatched-receive"),
    ],
    ids=["ring of single transfers", "barrier behind a first send", "receive left open"],
)
def test_transfers_that_hang_only_on_gpus(tmp_path, body, kind):
    check_numpy(tmp_path, body, 3).only(1, kind)


def test_what_is_right_on_gpus_raises_nothing(tmp_path):
    body = """
        with orthostrat.batch():
            world.send(x.copy(), (rank + 1) % size)
            world.recv(x, (rank - 1) % size)

        if rank > 0:
            world.barrier()
        if rank == 0:
            world.barrier()
        if rank == 0:
            world.broadcast(x, 0)
        if rank > 0:
            world.broadcast(x, 0)
        if rank == 1:
            world.all_reduce(x)
        else:
            world.all_reduce(np.zeros_like(x))

        # Bytes stay on the CPU, and a group that has connected does not block its caller.
        other = orthostrat.new_group(range(size), channel="other")
        starts = [
            lambda: other.all_gather(bytearray(size), b"x", sync_op=False),
            lambda: world.all_reduce(x, sync_op=False),
        ]
        tasks = [start() for start in starts[:: 1 if rank else -1]]
        while not all(task.is_completed() for task in tasks):
            time.sleep(0.001)

        try:
            world.send(x, rank)
        except ValueError:
            world.all_gather_object(rank)
        """
    check_numpy(tmp_path, body, 3).assert_clean()


def test_notes_leave_the_status_at_0(tmp_path):
    body = """
        def mean():
            world.all_reduce(x, "avg")
        if rank == 0:
            mean()  # stray
        mean()  # step
        if rank > 0:
            mean()
        world.all_reduce(x, sync_op=False)  # dropped
        """
    checked = check_numpy(tmp_path, body, 3)
    assert (checked.status, checked.kinds()) == (0, ["stray-call", "never-waited"]), checked.text
    stray, dropped = checked.report["notes"]
    assert [side["callers"][0]["source"] for side in stray["sides"]] == [
        "mean()  # stray",
        "mean()  # step",
    ]
    assert marks(dropped) == {(0, 1, 2): "dropped"}


@pytest.mark.parametrize(
    ("source", "is_stray"),
    [
        ("if a:\n  one()\nelse:\n  two()", False),
        ("if a:\n  one()\nelif b:\n  pass\nelif c:\n  two()", False),
        ("for _ in a:\n  if a:\n    one()\n    continue\n  two()", False),
        ("try:\n  one()\nexcept E:\n  two()", False),
        ("match a:\n  case 0:\n    one()\n  case _:\n    two()", False),
        ("with one():\n  two()", False),
        ("def f():\n  one()\ndef g():\n  two()", False),
        ("if a:\n  one()\ntwo()", True),
        ("for _ in a:\n  one()\n  two()", True),
        ("if a:\n  one()\n  two()\nelse:\n  pass", True),
        ("if a:\n  one()\n  two()\nelse:\n  two()\n  one()", True),
    ],
)
def test_only_lines_that_are_no_pair_of_branches_suggest_a_stray_call(tmp_path, source, is_stray):
    (path := tmp_path / "script.py").write_text(textwrap.dedent(source))
    lines = source.splitlines()
    one = next(n for n, line in enumerate(lines, 1) if "one()" in line)
    two = max(n for n, line in enumerate(lines, 1) if "two()" in line)
    assert are_out_of_step(((str(path), one),), ((str(path), two),)) == is_stray


def has_one_order(orders):
    keys = sorted({key for order in orders for key in order})
    return any(
        all([key for key in whole if key in order] == order for order in orders)
        for whole in itertools.permutations(keys)
    )


def test_queues_drain_exactly_if_one_order_fits_all_ranks():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        orders = [rng.sample(range(5), rng.randint(1, 3)) for _ in range(rng.randint(2, 4))]
        stuck = gpu_rules._drain([deque({key: None} for key in order) for order in orders])
        assert (not stuck) == has_one_order(orders), orders
        outcomes.add(not stuck)
    assert outcomes == {True, False}
