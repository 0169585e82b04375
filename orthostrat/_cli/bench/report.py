"""The results, as a table for people and as the JSON that docs/bench.md describes."""

import statistics
from collections.abc import Sequence
from typing import Any

from orthostrat import _documents
from orthostrat._cli.bench.collectives import COLLECTIVES
from orthostrat._cli.bench.trial import Outcome
from orthostrat._cli.bench.workload import Series, Workload
from orthostrat._cli.options import discard_stdout
from orthostrat._text import counted, format_row

FORMAT, VERSION = "orthostrat-bench", 1

_COLUMNS = ("bytes", "time us", "spread", "algbw GB/s", "busbw GB/s", "wrong")


class Report:
    """Prints each result as it comes."""

    def __init__(self, workload: Workload, hosts: list[str]) -> None:
        self._workload, self._hosts = workload, hosts
        self._axes: dict[str, dict[str, Any]] = {}
        self._results: list[dict[str, Any]] = []
        self.has_reader = True
        """False once stdout's reader has left, as `head` does."""
        axes = zip(workload.layout.names, workload.layout.degrees, strict=True)
        layout = ",".join(f"{name}={degree}" for name, degree in axes)
        self.say(f"{len(hosts)} ranks on {counted(len(set(hosts)), 'host')}, as {layout}")

    def say(self, text: str) -> None:
        """Print a line. A closed pipe is no error, since the other ranks would lose this one."""
        try:
            print(text, flush=True)
        except BrokenPipeError:
            self.has_reader = False
            discard_stdout()

    def _say_row(self, cells: Sequence[str]) -> None:
        self.say(format_row(cells, [12] * len(cells), left=0, gap=" "))

    @property
    def wrong(self) -> int:
        """How many results had a wrong element."""
        return sum(bool(result["wrong"]) for result in self._results)

    def begin(self, series: Series, backends: list[str]) -> None:
        label, groups = "+".join(series.axes), self._workload.layout.groups(*series.axes).tolist()
        hosts = max(len({self._hosts[rank] for rank in ranks}) for ranks in groups)
        self._axes[label] = {
            "names": series.axes,
            "group_size": series.members,
            "hosts_per_group": hosts,
            "groups": groups,
        }
        words = [series.collective, self._workload.dtype.name * series.moves_data, series.op]
        via = f", by {' and '.join(backends)}" if backends else ""
        self.say(
            f"\n{' '.join(filter(None, words))} along {label}: {counted(len(groups), 'group')} of "
            f"{series.members} ranks on {counted(hosts, 'host')}{via}"
        )
        self._say_row(_COLUMNS)

    def add(self, series: Series, backends: list[str], count: int, outcome: Outcome) -> None:
        size, seconds = count * self._workload.dtype.size, statistics.median(outcome.seconds)
        bandwidth = size / seconds
        bus_bandwidth = bandwidth * COLLECTIVES[series.collective].bus_factor(series.members)
        self._results.append(
            {
                "axis": "+".join(series.axes),
                "collective": series.collective,
                "backends": backends,
                "dtype": self._workload.dtype.name if count else None,
                "op": series.op,
                "bytes": size,
                "seconds": seconds,
                "algorithm_bandwidth": bandwidth,
                "bus_bandwidth": bus_bandwidth,
                "wrong": outcome.wrong,
                "calls": outcome.calls,
                "rounds": outcome.seconds,
            }
        )
        spread = (max(outcome.seconds) - min(outcome.seconds)) / seconds
        rates = [f"{each / 1e9:.3f}" if count else "-" for each in (bandwidth, bus_bandwidth)]
        wrong = "-" if outcome.wrong is None else str(outcome.wrong)
        self._say_row([str(size), f"{seconds * 1e6:.2f}", f"{spread:.0%}", *rates, wrong])

    def as_json(self) -> bytes:
        layout = self._workload.layout
        document = {
            "format": FORMAT,
            "version": VERSION,
            "layout": {"axes": list(zip(layout.names, layout.degrees, strict=True)), "ranks": None},
            "hosts": self._hosts,
            "axes": self._axes,
            "results": self._results,
        }
        return _documents.format_document(document, "axes", "results")
