"""Where the members' lines parted: in series of calls, and in the errors of real jobs."""

import random
import re
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.devices import on_standin
from support.jobs import sync_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import MismatchError, PeerLostError, _cli, _core


def parting(*members, first=1):
    """Each letter is a line. All calls agree, except those at E."""
    series = [(first, [(ord(line), line == "E") for line in lines]) for lines in members]
    found = _core._find_parting(series)
    assert _core._find_parting(series[::-1]) == found
    return found and found[0]


@pytest.mark.parametrize(
    ("one", "other", "number"),
    [
        ("ABXABABA", "ABABABA", 3),  # a stray call, and the others exit
        ("AAXAAAA", "AAAAAA", 3),  # the same, in a loop of one line
        ("AAXAAA", "AAAAAE", 3),
        ("AAXYZAA", "AAAAAAE", 3),
        ("AAABXAAABAAAB", "AAABAAABAAABE", 5),  # the lines meet by chance afterwards
        ("ABXABXABXA", "ABABABABA", 3),  # a stray call in each step
        ("AXAXAXAXA", "AAAAAAAAE", 2),
        ("ABBABE", "ABABAB", 3),  # a skipped call
        ("FFGGFFFFGGFFGG", "FFGGFFGGFFGGFF", 7),  # a skipped backward pass
        ("C", "BC", 1),
        ("RARAXRARA", "rArArArA", 5),  # beside a root's branch
        ("PQPQZPQPQ", "pqpqpqpq", 5),  # programs with no line in common
        ("APQS", "ApqE", 2),  # branches that end in a mismatch
        ("RARS", "rArE", 4),
        ("ABAB", "ABABA", None),
        ("APAB", "AQABA", None),  # branches that rejoined
        ("APAE", "AQAE", None),
        ("AAR", "AArA", None),  # a branch of its own, and then a hang
        ("AAXAAA", "AAAAAAA", None),
        ("ABBAAB", "ABABABA", None),  # two calls in another order
        ("FGFGWWWWWWFGFG", "FGFGFGFGFGFGFGF", None),  # DDP's join()
        ("PQPQPQ", "wwwwwww", None),
        ("", "AB", None),
    ],
)
def test_series_of_calls(one, other, number):
    assert parting(one, other) == parting(other, one, other) == number


def test_a_parting_before_the_known_calls_is_not_dated_exactly():
    def find(*members):
        return _core._find_parting([(50, [(ord(line), 0) for line in each]) for each in members])

    assert find("BABABABAB", "ABABABAB") == (50, True)
    assert find("ABABXABAB", "ABABABAB") == (54, False)


def test_unknown_lines_never_part():
    assert _core._find_parting([(1, [(0, 1), (0, 2)]), (1, [(5, 2), (6, 3)])]) is None


def test_a_stray_or_skipped_call_is_found_in_random_loops_and_nothing_in_healthy_ones():
    for seed in range(300):
        draw = random.Random(seed)
        body = "".join(line * draw.choice([1, 1, 2, 5]) for line in draw.sample("ABCDFG", 4))
        body += "R" * draw.randrange(2)
        healthy = body * draw.randrange(4, 12)
        others = healthy.replace("R", "r")
        assert parting(healthy[: draw.randrange(len(healthy))], others) is None
        at = draw.randrange(len(body), len(healthy) - 2 * len(body))
        assert parting(f"{healthy[:at]}X{healthy[at:]}", others) == at + 1, seed
        skipped = healthy[:at] + healthy[at + 1 :]
        first_difference = next(i for i in range(at, len(skipped)) if skipped[i] != healthy[i])
        assert parting(skipped, others) == first_difference + 1, seed


def line_here():
    return f"test_parting.py:{sys._getframe(1).f_lineno}"


def parted(number, odd_line, usual_line):
    return re.escape(
        f"lines parted at call {number} on 'world' and never rejoined: ranks 0, 1 were at "
        f"{usual_line}, and rank 2 was at {odd_line}"
    )


@on_backends(3, only=["shm", "standin"])
def test_a_stray_call_of_the_same_size_is_blamed_where_it_was_made(backend):
    world, lines = orthostrat.get_group(), {}
    if backend.name == "standin":
        standin.ignore_mismatches()
    tensor = backend.tensor(np.zeros(4, "float32"))

    def train():
        for step in range(6):
            if step == 2 and world.rank == 2:
                world.all_reduce(tensor), lines.setdefault("stray", line_here())
            world.all_reduce(tensor), lines.setdefault("usual", line_here())
        world.all_reduce(tensor, "max")
        orthostrat.verify()

    with pytest.raises(MismatchError) as caught:
        train()
    stray = orthostrat.new_group(range(3), channel="lines").broadcast_object(lines, 2)["stray"]
    caller = r" \(from test_parting.py:\d+\)"
    told = parted(3, f"{stray}@", f"{lines['usual']}@").replace("@", caller)
    assert re.search(told, str(caught.value))
    orthostrat.regroup()


@pytest.mark.ranks(3)
def test_a_skipped_call_is_blamed_when_its_rank_has_left():
    world, lines = orthostrat.get_group(), {}
    with pytest.raises(PeerLostError) if world.rank < 2 else nullcontext() as caught:
        for step in range(4):
            if (step, world.rank) != (1, 2):
                world.all_reduce(np.ones(1)), lines.setdefault("gradient", line_here())
            world.all_reduce(np.ones(1)), lines.setdefault("loss", line_here())
    if caught:
        assert re.search(parted(3, lines["loss"], lines["gradient"]), str(caught.value))
    orthostrat.shutdown()


@pytest.mark.ranks(3)
def test_a_parting_is_named_in_the_failure_of_another_group():
    world, other = orthostrat.get_group(), orthostrat.new_group(range(3), channel="other")
    other.barrier()
    if world.rank == 2:
        world.barrier()
    tasks = [world.barrier(sync_op=False) for _ in range(2)]
    tasks[0].wait()
    with pytest.raises(MismatchError, match=r"parted at call 1 on 'world'.*, and rank 2 was at"):
        other.all_reduce(np.ones(1 + world.rank))
    sync_ranks()
    orthostrat.regroup()


@pytest.mark.ranks(2)
def test_a_parting_that_the_job_got_over_is_not_named_again(tmp_path, capsys):
    world, other = orthostrat.get_group(), orthostrat.new_group([0, 1], channel="other")
    with pytest.raises(MismatchError, match="parted at call 1"):  # noqa: PT012
        if world.rank:
            world.barrier()
        world.barrier()
        world.all_reduce(np.ones(1))
    other.barrier()
    with pytest.raises(MismatchError, match=r"2 elements$"):
        other.all_reduce(np.ones(1 + world.rank))
    orthostrat.write_record(tmp_path)
    wait_until(lambda: len(list(tmp_path.glob("*.jsonl"))) == 2)
    assert _cli.main(["explain", str(tmp_path)]) == 0
    told = capsys.readouterr().out
    assert ("2 elements" in told, "parted" in told) == (True, False)


@pytest.mark.ranks(3)
def test_branches_that_rejoined_are_not_blamed():
    world = orthostrat.get_group()
    for root in (0, 1, 0, 2):
        if world.rank == root:
            world.broadcast(np.ones(1), root)
        else:
            world.broadcast(np.zeros(1), root)
    if world.rank != 0:
        world.barrier()
    if world.rank == 0:
        world.barrier()
    with pytest.raises(MismatchError, match=r"rank 2 passed 2 elements$"):
        world.all_reduce(np.ones(1 + (world.rank == 2)))


@on_standin(2)
def test_a_mismatch_that_is_found_late_gives_the_line_of_its_call(backend):
    world, tensor = orthostrat.get_group(), backend.tensor(np.zeros(4, "float32"))
    standin.ignore_mismatches()
    for _ in range(2):
        world.all_reduce(tensor)
    line = (world.all_reduce(tensor, ["sum", "max"][world.rank]), line_here())[1]
    with pytest.raises(MismatchError, match=f"; in call 3, ranks 0, 1 were at {line}"):
        orthostrat.verify()
    orthostrat.regroup()
