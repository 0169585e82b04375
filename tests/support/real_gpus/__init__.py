"""`pytest --real-gpus`: only the `gpus` tests, in the order of schedule.py and within a deadline.

None of them may skip. An hour with a GPU is rare, so each failure is printed when it happens, and
the report on disk is always up to date.
"""

import importlib
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from orthostrat._launch import processes
from support.real_gpus import schedule
from support.real_gpus.report import FAILED, LEFT_OUT, PASSED, UNFINISHED, Report, replace

# More ranks than this take too long on a GPU that they must share.
MOST_RANKS_SHARING = 4
INCOMPLETE = 6
"""The exit status if nothing failed, but some tests did not run."""

_COUNT_GPUS = "from orthostrat._cli.doctor.cuda import Driver; print(Driver().start())"


def pytest_addoption(parser):
    add = parser.getgroup("real GPUs").addoption
    add("--real-gpus", action="store_true", help="only the gpus tests; none may skip")
    add("--gpu-deadline", type=float, default=math.inf, help="when to stop, as `date +%%s` says it")
    add("--gpu-test-seconds", type=float, default=120, help="the longest that any test may take")
    add("--gpu-reports", default="build/gpu", help="the folder of the report")
    add("--gpu-report-name", default="tests", help="the name of the report")


def configure(config):
    if config.pluginmanager.has_plugin("orthostrat-fork-server"):
        config.pluginmanager.register(PreloadingTorch())
        return
    if hasattr(config, "workerinput"):
        processes.signal_when_orphaned(signal.SIGKILL, os.getppid())
        gpus = config.workerinput["gpus"]
    else:
        reporter = Reporter(config)
        config.pluginmanager.register(reporter)
        gpus = reporter.count_gpus()
    config.option.share_gpu |= gpus < MOST_RANKS_SHARING
    config.pluginmanager.register(Runner(config, gpus))


class PreloadingTorch:
    """In a fork server, so that its ranks need not each import torch."""

    def pytest_collection_finish(self, session):
        is_needed = any("backend" in getattr(item, "fixturenames", ()) for item in session.items)
        if is_needed and importlib.util.find_spec("torch"):
            importlib.import_module("torch")


def _plan_file(config):
    """xdist's main process collects nothing, so it reads here what the workers have planned."""
    return Path(config.getoption("gpu_reports"), f".{config.getoption('gpu_report_name')}-plan")


def _name(node_id):
    """Without the batch's number, which xdist appends."""
    return re.sub(r"@\d+$", "", node_id)


class Runner:
    """In each process that runs tests: chooses them, orders them and limits their time."""

    def __init__(self, config, gpus):
        self.most_ranks = max(gpus, MOST_RANKS_SHARING)
        self.deadline = config.getoption("gpu_deadline")
        self.jobs = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config, items):
        for item in items:
            if (mark := item.get_closest_marker("gpus")) and mark.args[0] <= self.most_ranks:
                self.jobs[item] = schedule.Job(item.nodeid, mark.args[0])
        config.hook.pytest_deselected(items=[item for item in items if item not in self.jobs])
        item_of = {job: item for item, job in self.jobs.items()}
        batches = schedule.plan(list(item_of))
        for number, batch in enumerate(batches):
            for job in batch.jobs:
                item_of[job].add_marker(pytest.mark.xdist_group(str(number)))
        items[:] = self.jobs
        yield  # xdist reads the groups, and -k deselects.
        chosen = {self.jobs[item] for item in items}
        batches = [
            batch._replace(jobs=jobs)
            for batch in batches
            if (jobs := [job for job in batch.jobs if job in chosen])
        ]
        items[:] = [item_of[job] for batch in batches for job in batch.jobs]
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        stages = {job.name: batch.stage for batch in batches for job in batch.jobs}
        replace(_plan_file(config), json.dumps([stages, schedule.estimate(batches, workers)]))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if time.time() + self.jobs[item].seconds > self.deadline:
            self.deadline = -math.inf  # pytest cannot go on after a test that it did not run.
            return True
        for mark in (*item.iter_markers("gpus"), *item.iter_markers("ranks")):
            own = mark.kwargs.get("timeout") or math.inf
            mark.kwargs["timeout"] = min(own, item.config.getoption("gpu_test_seconds"))
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report):
        """Only here has the report got the outcome of the ranks."""
        if report.skipped:
            report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
        return (yield)


class Reporter:
    """In the main process: keeps the report, and ends the run at the deadline."""

    def __init__(self, config):
        self.config, self.lock, self.start = config, threading.RLock(), time.time()
        self.report = Report(config.getoption("gpu_reports"), config.getoption("gpu_report_name"))
        self.report.write()
        self.output = open(os.dup(1), "w", errors="backslashreplace")  # noqa: SIM115
        config.option.no_summary = True  # It would repeat every failure.
        config.option.loadscopereorder = False  # xdist would start with the longest batch.
        self.seconds = config.getoption("gpu_deadline") - self.start
        self.timer = threading.Timer(min(self.seconds, threading.TIMEOUT_MAX), self.cut_off)
        self.timer.daemon = True
        self.timer.start()

    def say(self, text):
        print(f"\n{text}", file=self.output, flush=True)

    def count_gpus(self):
        command = [sys.executable, "-c", _COUNT_GPUS]
        probe = subprocess.run(command, capture_output=True, text=True, timeout=120)
        self.gpus = 0 if probe.returncode else int(probe.stdout.split()[-1])
        self.report.facts["GPUs"] = self.gpus
        if not self.gpus:
            reason = probe.stderr.strip().rpartition("\n")[2] or "the driver finds none"
            self.report.ending = f"There is no GPU: {reason}"
            self.report.write()
            raise pytest.UsageError(f"--real-gpus: {self.report.ending}")
        return self.gpus

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["gpus"] = self.gpus

    def read_plan(self):
        with self.lock:
            if self.report.stages:
                return
            self.report.stages, seconds = json.loads(_plan_file(self.config).read_text())
            self.report.states = dict.fromkeys(self.report.stages, LEFT_OUT)
            left = self.start + self.seconds - time.time()
            plan = f"{len(self.report.stages)} tests in about {seconds:.0f} s"
            plan += f", with {left:.0f} s left" if math.isfinite(left) else ""
            self.report.facts["planned"] = plan
            self.report.write()
            self.say(f"Planned: {plan}. The report is {self.report.path}.")

    def pytest_collection_finish(self):
        self.read_plan()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self):
        self.read_plan()

    def pytest_runtest_logstart(self, nodeid):
        with self.lock:
            self.report.states[_name(nodeid)] = UNFINISHED
            self.report.write()

    def note_failure(self, name, report):
        sections = (f"---- {title}\n{text.rstrip()}" for title, text in report.sections)
        text = "\n".join([report.longreprtext, *sections])
        self.report.failures[name] = text
        self.say(f"==== FAILED {name}\n{text}")

    def pytest_collectreport(self, report):
        if report.failed:
            with self.lock:
                self.note_failure(report.nodeid, report)
                self.report.write()

    def pytest_runtest_logreport(self, report):
        name = _name(report.nodeid)
        with self.lock:
            self.report.seconds[name] += report.duration
            self.report.facts |= dict(report.user_properties).get("versions", {})
            if report.failed and name not in self.report.failures:
                self.report.states[name] = FAILED
                self.note_failure(name, report)
            elif report.when == "teardown" and name not in self.report.failures:
                self.report.states[name] = PASSED
            self.report.write()

    def end(self, how):
        report = self.report
        report.ending = f"{how} after {time.time() - self.start:.0f} s."
        if set(report.states.values()) - {PASSED}:
            report.ending += f" To run what has not passed: make test-gpu TESTS=@{report.rest}"
        report.write()
        self.say(f"{report.summary()}\nThe report is {report.path}.")

    def cut_off(self):
        with self.lock:
            self.end("Cut off at the deadline")
            os._exit(
                1 if self.report.failures else INCOMPLETE
            )  # The workers and ranks die with us.

    def pytest_sessionfinish(self, session, exitstatus):
        with self.lock:
            self.timer.cancel()
            is_unfinished = not (self.report.is_complete or self.config.option.collectonly)
            if exitstatus == pytest.ExitCode.OK and is_unfinished:
                session.exitstatus = INCOMPLETE
                self.end("Ran out of time")
            else:
                self.end("Interrupted" if exitstatus == pytest.ExitCode.INTERRUPTED else "Ended")
