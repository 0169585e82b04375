"""A pipeline's schedule as SVG: a row for each stage, with time running to the right."""

from collections import defaultdict
from typing import NamedTuple

from orthostrat._core import Schedule
from orthostrat._show.canvas import INK, MARGIN, PALE_INK, PAPER, Canvas, text_width
from orthostrat._text import counted, wrap

MOST_PASSES = 1 << 15
_DURATIONS = {"forward": 1, "backward": 2}
# Chunks take turns at these shades. The text on the dark ones is white.
_FILLS = {
    "forward": ["#93c2f0", "#2563b0", "#d6e8fb", "#173f73"],
    "backward": ["#ffb877", "#b4530f", "#ffe3c7", "#73350a"],
}
_IDLE = "#f1f3f6"
_ROW, _SPACE = 24, 3


class Pass(NamedTuple):
    stage: int
    direction: str
    micro_batch: int
    chunk: int
    start: int
    """In units of a forward pass."""


def timeline(schedule: Schedule) -> list[Pass]:
    """When each pass starts on equal stages, whose transfers take no time."""
    ticks: dict[int, list[Pass]] = defaultdict(list)
    for stage in range(schedule.stages):
        for direction, micro_batch, chunk, tick in schedule._steps_with_ticks(stage):
            ticks[tick].append(Pass(stage, direction, micro_batch, chunk, 0))
    free_at, passes = [0] * schedule.stages, []
    for _, same_tick in sorted(ticks.items()):
        for each in same_tick:
            passes.append(each._replace(start=free_at[each.stage]))
            free_at[each.stage] += _DURATIONS[each.direction]
        # The two ends of a transfer wait for each other.
        posted_at = free_at.copy()
        for each in same_tick:
            piece = each.chunk * schedule.stages + each.stage
            piece += 1 if each.direction == "forward" else -1
            if 0 <= piece < schedule.stages * schedule.chunks:
                ends = each.stage, piece % schedule.stages
                for stage in ends:
                    free_at[stage] = max(free_at[stage], *(posted_at[end] for end in ends))
    return passes


def _count_passes(schedule: Schedule) -> int:
    return 2 * schedule.stages * schedule.micro_batches * schedule.chunks


def _title(schedule: Schedule) -> str:
    name = "GPipe" if schedule.kind == "gpipe" else "1F1B"
    stages = counted(schedule.stages, "stage")
    if schedule.chunks > 1:
        name, stages = f"Interleaved {name}", f"{stages} of {schedule.chunks:,} chunks"
    return f"{name}: {stages}, {counted(schedule.micro_batches, 'micro-batch', 'es')}"


def to_svg(schedule: Schedule) -> str:
    if (count := _count_passes(schedule)) > MOST_PASSES:
        raise ValueError(f"a picture holds at most {MOST_PASSES:,} passes, not {count:,}")
    idle = schedule.bubble / (1 + schedule.bubble)
    subtitle = f"The bubble is {schedule.bubble:.1%}: each stage idles for {idle:.1%} of a step."
    canvas, passes = Canvas(_title(schedule), subtitle), timeline(schedule)
    canvas.write(MARGIN, MARGIN + 18, _title(schedule), font_size=18, font_weight="bold")
    canvas.write(MARGIN, MARGIN + 38, subtitle, fill=PALE_INK)
    left, top = MARGIN + text_width(f"stage {schedule.stages - 1}", 12) + 10, MARGIN + 52
    unit = max(16, text_width(str(schedule.micro_batches - 1), 11) + 4)
    width = unit * max(each.start + _DURATIONS[each.direction] for each in passes)
    canvas.reach(left + width)
    rows = []
    for stage in range(schedule.stages):
        y, label = top + stage * (_ROW + _SPACE), f"stage {stage}"
        canvas.write(MARGIN, y + 16, label, font_size=12, fill=PALE_INK)
        place = f"translate({left} {y})"
        rows.append(
            canvas.add("g", transform=place, font_size=11, text_anchor="middle", aria_label=label)
        )
        canvas.add("rect", rows[-1], width=width - 1, height=_ROW, rx=3, fill=_IDLE)
    for each in passes:
        row, x, size = rows[each.stage], each.start * unit, _DURATIONS[each.direction] * unit - 1
        fills = _FILLS[each.direction]
        fill, ink = fills[each.chunk % len(fills)], PAPER if each.chunk % 2 else INK
        canvas.add("rect", row, x=x, width=size, height=_ROW, rx=3, fill=fill)
        canvas.add("text", row, x=x + size / 2, y=16, fill=ink).text = str(each.micro_batch)
    legend = (
        "Forward passes are blue. Backward passes are orange, and are drawn twice as long. "
        "The numbers are micro-batches"
        + (", and the shades chunks." if schedule.chunks > 1 else ".")
    )
    y = top + schedule.stages * (_ROW + _SPACE)
    for line in wrap(legend, canvas.room(12)):
        y += 18
        canvas.write(MARGIN, y, line, font_size=12, fill=PALE_INK)
    return canvas.finish(y)


def for_notebook(schedule: Schedule) -> str | None:
    """None makes the notebook show the schedule's repr."""
    return to_svg(schedule) if _count_passes(schedule) <= MOST_PASSES else None
