"""Runs the workload on one rank. Only rank 0 prints."""

import argparse
import sys

from orthostrat import _core, _job
from orthostrat._cli.bench import memory, report
from orthostrat._cli.bench.patterns import Patterns
from orthostrat._cli.bench.trial import Trial
from orthostrat._cli.bench.workload import Workload
from orthostrat._cli.options import UsageError, check_destination, write
from orthostrat._job.hosts import get_hosts


def _print_error(text: str) -> None:
    print(f"orthostrat bench: {text}", file=sys.stderr, flush=True)


def _prepare(
    options: argparse.Namespace, hosts: list[str]
) -> tuple[Workload, memory.Tensors] | None:
    """Returns None on every rank if any of them cannot go on."""
    world, prepared, problem = _core.get_group(), None, None
    try:
        workload = Workload.of(options, world.nranks)
        if options.json is not None and world.rank == 0:
            check_destination("--json", options.json)
        on_gpu = options.backend == "nccl"
        prepared = workload, memory.allocate(workload, on_gpu, hosts.count(hosts[world.rank]))
    except UsageError as error:
        problem = str(error)
    problems = list(filter(None, world.all_gather_object(problem)))
    if problems and world.rank == 0:
        _print_error(f"error: {problems[0]}")
    return None if problems else prepared


def _measure(
    workload: Workload,
    tensors: memory.Tensors,
    options: argparse.Namespace,
    results: report.Report | None,
) -> None:
    world = _core.get_group()
    for series in workload.series:
        ranks = workload.layout.group_of(world.rank, *series.axes)
        group = _core.new_group(ranks, keep_order=True, channel="bench")
        backends = []
        if series.moves_data:  # A barrier works even where no backend would carry the tensors.
            backends = sorted(set(world.all_gather_object(group.backend_for(tensors.tensor))))
        if results:
            results.begin(series, backends)
        contents = Patterns(workload.dtype, series.op, ranks)
        for count in series.counts:
            outcome = Trial(series, count, group, tensors, contents).run(options.seconds)
            if results:
                results.add(series, backends, count, outcome)
            wanted = results is not None and (results.has_reader or options.json is not None)
            if not world.broadcast_object(wanted, 0):
                return


def _finish(results: report.Report, path: str | None) -> int:
    if results.wrong:
        _print_error(f"{results.wrong} of the results had wrong elements")
    if path is not None:
        content = results.as_json()
        try:
            write(path, content)
        except OSError as error:
            _print_error(
                f"cannot write {path!r}: {error.strerror}; the JSON goes to stdout instead"
            )
            results.say(f"\n{content.decode().rstrip()}")
            return 1
    return 1 if results.wrong else 0


def main(options: argparse.Namespace) -> int:
    _job.init(options.backend)
    if options.backend == "nccl":
        _core._check_driver()
    world, hosts = _core.get_group(), get_hosts()
    code = 2
    if prepared := _prepare(options, hosts):
        workload, tensors = prepared
        results = report.Report(workload, hosts) if world.rank == 0 else None
        _measure(workload, tensors, options, results)
        code = _finish(results, options.json) if results else 0
    # A rank that left sooner could make its launcher stop rank 0 while it is printing.
    return int(world.broadcast_object(code, 0))
