"""Schedules: the published orders, a simulation of NCCL's rules, pictures and bad arguments."""

import ctypes
import itertools
import pickle
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.paths import ROOT

from orthostrat import Schedule
from orthostrat._show.schedule import timeline

KINDS = ("1f1b", "gpipe")
FINISHED, DEADLOCK = 0, 1
SVG = "{http://www.w3.org/2000/svg}"


class Outcome(ctypes.Structure):
    _fields_ = (
        ("time", ctypes.c_int64),
        ("held", ctypes.c_int32 * 16),
        ("warmup", ctypes.c_int32 * 16),
        ("waiting", ctypes.c_int32),
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("simulation") / "simulation.so"
    sources = [Path(__file__).with_name("simulation.c"), ROOT / "csrc/pipeline/schedule.c"]
    flags = ["-std=c11", "-O2", f"-I{ROOT / 'csrc'}", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *flags, *sources, "-o", path], check=True)
    loaded = ctypes.CDLL(path)
    loaded.ost_pipeline_held.restype = loaded.ost_pipeline_warmup.restype = ctypes.c_int64
    return loaded


def in_c(schedule):
    counts = schedule.stages, schedule.micro_batches, schedule.chunks
    return (ctypes.c_int32 * 4)(KINDS.index(schedule.kind), *counts)


def simulate(library, schedule, durations=(1, 2), *, directions=2, sends_first=False):
    outcome, times = Outcome(), (ctypes.c_int64 * 2)(*durations)
    status = library.simulate(in_c(schedule), directions, times, sends_first, ctypes.byref(outcome))
    return status, outcome


def schedules(stages, micro_batches, chunks):
    for kind, *counts, each in itertools.product(KINDS, stages, micro_batches, chunks):
        yield Schedule(kind, *counts, chunks=each)


def published_warmup(schedule, stage):
    """From Huang et al. (2019) for GPipe, and Narayanan et al. (2021) for the others."""
    later, chunks = schedule.stages - 1 - stage, schedule.chunks
    if schedule.kind == "gpipe":
        return schedule.micro_batches * chunks
    return later if chunks == 1 else 2 * later + (chunks - 1) * schedule.stages


def step_time(schedule, durations=(1, 2)):
    busy = schedule.micro_batches * schedule.chunks * sum(durations)
    return pytest.approx(busy * (1 + schedule.bubble))


@pytest.mark.parametrize("chunks", [(1, 2), pytest.param(range(3, 9), marks=pytest.mark.slow)])
def test_no_schedule_deadlocks_or_holds_more_than_the_published_one(library, chunks):
    ratios = itertools.cycle([(1, 2), (1, 1), (1, 7), (3, 1), (2, 3)])
    for schedule in schedules(range(1, 17), range(1, 65), chunks):
        status, outcome = simulate(library, schedule, durations := next(ratios))
        assert status == FINISHED, schedule
        assert outcome.time == step_time(schedule, durations), schedule
        # GPipe's later chunks get their inputs early, and would hold them all the same.
        assert outcome.waiting <= 1 or schedule.kind == "gpipe", schedule
        pipeline = in_c(schedule)
        for stage in range(schedule.stages):
            held = outcome.held[stage]
            assert held <= published_warmup(schedule, stage) + 1, (schedule, stage)
            assert held == library.ost_pipeline_held(pipeline, stage), (schedule, stage)
            assert 0 <= outcome.warmup[stage] - library.ost_pipeline_warmup(pipeline, stage) <= 1
        assert simulate(library, schedule, directions=1)[0] == FINISHED, schedule


@pytest.mark.parametrize("schedule", [Schedule("1f1b", 2, 2), Schedule("gpipe", 3, 4, chunks=2)])
def test_the_simulation_deadlocks_if_a_batch_is_split(library, schedule):
    assert simulate(library, schedule, sends_first=True)[0] == DEADLOCK


def test_whole_groups_run_in_the_published_order_with_the_published_bubble():
    for stages, groups, chunks, kind in itertools.product(range(1, 6), (1, 3), (1, 2, 3), KINDS):
        schedule = Schedule(kind, stages, count := stages * groups, chunks=chunks)
        assert schedule.bubble == pytest.approx((stages - 1) / (chunks * count))
        size = count if kind == "gpipe" else stages
        order = list(itertools.product(range(0, count, size), range(chunks), range(size)))
        for stage in range(stages):
            forward = [("forward", first + i, chunk) for first, chunk, i in order]
            backward = [("backward", first + i, chunks - 1 - chunk) for first, chunk, i in order]
            warmup = published_warmup(schedule, stage)
            pairs = list(zip(forward[warmup:], backward, strict=False))
            expected = [*forward[:warmup], *itertools.chain(*pairs), *backward[len(pairs) :]]
            assert schedule.steps(stage) == expected, (schedule, stage)


def test_a_short_group_leaves_out_passes_and_lengthens_the_bubble():
    short, whole = Schedule("1f1b", 4, 5, chunks=2), Schedule("1f1b", 4, 8, chunks=2)
    for stage in range(4):
        assert short.steps(stage) == [step for step in whole.steps(stage) if step[1] < 5]
    assert short.bubble == (3 + 3) / (2 * 5)


def test_a_picture_is_as_long_as_the_bubble_says():
    for schedule in schedules(range(1, 6), (1, 2, 5, 7), (1, 2, 3)):
        assert max(each.start for each in timeline(schedule)) + 2 == step_time(schedule), schedule


def test_a_picture_shows_each_stages_passes_in_order():
    schedule = Schedule("1f1b", 3, 4, chunks=2)
    assert schedule._repr_svg_() == schedule.to_svg()
    picture = ElementTree.fromstring(schedule.to_svg())
    title = "Interleaved 1F1B: 3 stages of 2 chunks, 4 micro-batches"
    assert picture.find(f"{SVG}title").text == title
    rows = picture.findall(f"{SVG}g")
    assert [row.get("aria-label") for row in rows] == ["stage 0", "stage 1", "stage 2"]
    fills = set()
    for stage, row in enumerate(rows):
        steps, (_, *boxes) = schedule.steps(stage), row.findall(f"{SVG}rect")
        assert [int(label.text) for label in row.findall(f"{SVG}text")] == [s[1] for s in steps]
        edges = [(x := float(box.get("x")), x + float(box.get("width"))) for box in boxes]
        assert all(left[1] < right[0] for left, right in itertools.pairwise(edges))
        fills |= {(s[0], s[2], box.get("fill")) for s, box in zip(steps, boxes, strict=True)}
    assert len(fills) == len({fill for *_, fill in fills}) == 4


def test_a_huge_schedule_has_a_bubble_but_no_picture():
    schedule = Schedule("1f1b", 1 << 10, 1 << 20)
    assert schedule.bubble == 1023 / (1 << 20)
    assert schedule._repr_svg_() is None
    with pytest.raises(ValueError, match="at most 32,768 passes"):
        schedule.to_svg()


def test_a_schedule_is_a_value():
    schedule = Schedule(kind="gpipe", stages=2, micro_batches=3, chunks=4)
    assert repr(schedule) == "Schedule('gpipe', 2, 3, chunks=4)"
    assert repr(Schedule("1f1b", 2, 3)) == "Schedule('1f1b', 2, 3)"
    assert {pickle.loads(pickle.dumps(schedule))} == {schedule}
    assert schedule != Schedule("1f1b", 2, 3, chunks=4)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: Schedule("zero-bubble", 2, 2), ValueError, "or 'gpipe', not 'zero-bubble'"),
        (lambda: Schedule(2, 2, 2), TypeError, "or 'gpipe', not 2"),
        (lambda: Schedule("1f1b", 0, 2), ValueError, "stages must be from 1 to 4194304, not 0"),
        (lambda: Schedule("1f1b", 2, 2.0), TypeError, "micro_batches must be an integer"),
        (lambda: Schedule("1f1b", 2, 10**30), ValueError, "micro_batches must be from 1"),
        (lambda: Schedule("1f1b", 2, 2, chunks=-1), ValueError, "chunks must be from 1"),
        (lambda: Schedule("1f1b", 2, 1 << 20, chunks=4), ValueError, "may be at most 4194304"),
        (lambda: Schedule("1f1b", 2, 2).steps(2), ValueError, "stage must be from 0 to 1, not 2"),
        (lambda: Schedule("1f1b", 2, 2).steps(-1), ValueError, "from 0 to 1, not -1"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, error, text):
    with pytest.raises(error, match=text):
        call()
