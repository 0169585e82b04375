"""Makes one test's outcome out of what its ranks recorded."""

import re
import sys
import warnings
from contextlib import suppress

import pytest

from orthostrat._launch.processes import describe_exit
from orthostrat._testing.messages import (
    Exited,
    Finished,
    Phase,
    Reply,
    Request,
    Warned,
    read_records,
)

_RUNNER_FRAME = re.compile(r'  File "(.*/(_pytest/|pluggy/)|<string>)')


class _RankResult:
    """All that one rank left."""

    def __init__(self, config: pytest.Config, request: Request, number: int, code: int) -> None:
        self.number, self.code, self._request = number, code, request
        self.records = list(read_records(request.file(number, "records")))
        self.finished = any(isinstance(record, Finished) for record in self.records)
        self.reports: list[pytest.TestReport] = []
        self.lost_peer = False
        self.problem: pytest.TestReport | None = None
        """Its first failure, or else its skip or xfail."""
        for record in self.records:
            if isinstance(record, Phase):
                report = config.hook.pytest_report_from_serializable(
                    config=config, data=record.report
                )
                is_subtest = type(report) is not pytest.TestReport
                if is_subtest and not report.failed:
                    continue
                self.reports.append(report)
                if not report.passed and not self.problem:
                    self.problem, self.lost_peer = report, record.lost_peer

    def read(self, kind: str) -> str:
        with suppress(FileNotFoundError):
            return self._request.file(self.number, kind).read_bytes().decode(errors="replace")
        return ""

    def stacks(self) -> str:
        """faulthandler's dump, without the frames that every test has below it."""
        kept, hiding = [], False
        for line in self.read("stacks").partition("\nExtension modules:")[0].splitlines():
            hiding = line.startswith("  ") and (hiding or line.endswith(" in pytest_pyfunc_call"))
            if not hiding and not _RUNNER_FRAME.match(line) and "/orthostrat/_" not in line:
                kept.append(line)
        return "\n".join(kept).strip()

    def summary(self) -> str:
        if not self.problem:
            return f"rank {self.number} {describe_exit(self.code)} before the test ended"
        crash = getattr(self.problem.longrepr, "reprcrash", None)
        message = (crash.message if crash else self.problem.longreprtext).partition("\n")[0]
        return f"rank {self.number} {self.problem.outcome}: {message}"

    def precedence(self) -> int:
        """The lowest decides the test: a failure of its own, then a skip, then a lost peer."""
        if self.lost_peer:
            return 2
        return 1 if self.problem and self.problem.skipped else 0


class Outcome:
    """The outcome of one test."""

    def __init__(self, item: pytest.Item, request: Request, reply: Reply) -> None:
        ranks = [_RankResult(item.config, request, *each) for each in enumerate(reply.codes)]
        failures = sorted((ranks[number] for number in reply.failures), key=_RankResult.precedence)
        self._size, self._has_failures = request.size, bool(failures)
        self._others = [rank for rank in failures[1:] if rank.precedence() != 1]
        self._deciding_rank = (
            failures[0] if failures else next((r for r in ranks if r.finished), ranks[0])
        )
        self._setup_seconds = 0.0
        self.job_error = ""
        """Why the test fails, when no rank's own report can say: a crash or the deadline."""
        if reply.timed_out:
            self.job_error = _describe_timeout(request, ranks, reply.timed_out)
            self._others = [rank for rank in failures if rank.problem]
        elif failures and not self._deciding_rank.problem:
            self.job_error = (
                f"{self._deciding_rank.summary()}\n\n{self._deciding_rank.stacks()}".strip()
            )
        elif not failures:
            # As when the job was stopped from outside: that must not look like a pass.
            for rank in ranks:
                if not rank.finished and rank.number not in request.may_die:
                    self.job_error = rank.summary()
        self._sections = _sections(
            [self._deciding_rank, *(r for r in ranks if r is not self._deciding_rank)]
        )
        _replay(item, [record for rank in ranks for record in rank.records])

    def amend(self, report: pytest.TestReport) -> None:
        """Put the deciding rank's outcome into the report of a phase that ran here."""
        report.sections += self._sections
        if report.when == "setup":  # The whole job ran in it.
            self._setup_seconds, report.duration = report.duration, 0.0
        elif report.when == "call":
            report.duration = self._setup_seconds
        if self.job_error:
            if report.when == "call" and report.failed and self._others:
                report.sections.insert(0, ("other ranks", self._describe_others()))
            return
        phases = [each for each in self._deciding_rank.reports if each.when == report.when]
        theirs = next((each for each in phases if not each.passed), phases[0] if phases else None)
        if theirs is None:
            return
        report.user_properties += theirs.user_properties
        if report.failed and theirs.passed:  # A fixture of an earlier test, torn down here.
            return
        report.outcome, report.longrepr = theirs.outcome, theirs.longrepr
        vars(report).pop("wasxfail", None)
        if hasattr(theirs, "wasxfail"):
            report.wasxfail = theirs.wasxfail
        if report.failed and self._has_failures:
            heading = f"rank {self._deciding_rank.number} of {self._size} failed first"
            text = f"{self._deciding_rank.summary()}\n{self._describe_others()}".strip()
            if add_section := getattr(report.longrepr, "addsection", None):
                add_section(heading, text)
            else:
                report.longrepr = f"{report.longreprtext}\n\n{heading}\n{text}"

    def _describe_others(self) -> str:
        return "\n".join(rank.summary() for rank in self._others)


def _describe_timeout(request: Request, ranks: list[_RankResult], timed_out: list[int]) -> str:
    parts = [f"the test did not end within {request.timeout:g} s"]
    for rank in ranks:
        if rank.number in timed_out:
            parts.append(f"rank {rank.number} was at:\n{rank.stacks() or '(it gave no stack)'}")
        else:
            ending = "finished" if rank.finished else f"ended: it {describe_exit(rank.code)}"
            parts.append(f"rank {rank.number} had {ending}")
    return "\n\n".join(parts)


def _sections(ranks: list[_RankResult]) -> list[tuple[str, str]]:
    sections = []
    for rank in ranks:
        own = [(f"Captured {kind}", rank.read(kind)) for kind in ("stdout", "stderr")]
        own += rank.reports[-1].sections if rank.reports else []
        sections += [(f"{title} on rank {rank.number}", text) for title, text in own if text]
    return sections


def _replay(item: pytest.Item, records: list[object]) -> None:
    """Repeat here what ranks did that concerns the whole session."""
    for warning in dict.fromkeys(record for record in records if isinstance(record, Warned)):
        # Its class may live in a module that only the rank imported.
        category = getattr(sys.modules.get(warning.category_module), warning.category, Warning)
        message = warnings.WarningMessage(warning.text, category, warning.filename, warning.line)
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
        )
    for record in records:
        if isinstance(record, Exited):
            pytest.exit(record.reason, record.code)
