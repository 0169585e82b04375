"""Runs the backend tests that ship in torch's wheel, on CPUs, on any backend.

    python suite_runner.py BACKEND [FILTER] [--ranks 3] [--deadline 60] [--profiler] [--json FILE]

FILTER is a regular expression for test names. torch's suite needs `expecttest`. It is imported as
if for Gloo, so that it skips what Gloo skips, and is then pointed at BACKEND. Groups that a test
asks for by the name "gloo" stay on Gloo. The exit status is 1 if a test failed.
"""

import argparse
import faulthandler
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import types
import unittest
from datetime import timedelta
from pathlib import Path

# The suite asks for MPI in some tests of calls that other backends have too.
OPENED = re.compile(r"Only MPI supports")


def unchanged(test):
    return test


class AlsoGloo(str):
    """A name that passes for "gloo" too where a test's body compares it."""

    def __eq__(self, other):
        return other in (str(self), "gloo")

    __hash__ = str.__hash__


def load_suite(options):
    backend, ranks = options.backend, options.ranks
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", INIT_METHOD="file://")
    os.environ.update(PYTORCH_PRINT_REPRO_ON_FAILURE="0")
    import torch._dynamo  # noqa: F401  (or every rank that makes an optimizer would import it)
    from torch.testing._internal import common_distributed, common_utils

    gate = common_utils.skip_but_pass_in_sandcastle_if

    def wider_gate(closed, reason):
        return gate(closed and not OPENED.search(reason), reason)

    common_utils.skip_but_pass_in_sandcastle_if = wider_gate
    if ranks >= 3:  # Those tests use the group [1, 2], although their gate asks for 8 ranks.
        common_distributed.skip_if_small_worldsize = unchanged
    from torch.testing._internal.distributed import distributed_test as suite

    suite.BACKEND, os.environ["BACKEND"] = AlsoGloo(backend), backend
    if options.profiler:
        suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
        suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    # Its barrier polls a folder ten times a second.
    suite.time = types.SimpleNamespace(**vars(time))
    suite.time.sleep = lambda seconds: time.sleep(0.004 if seconds == 0.1 else seconds)
    return suite, type("Case", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})


def be_rank(body, rank, folder, deadline):
    """Runs one rank in a forked child, records its outcome, and exits."""
    try:
        log = os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.dump_traceback_later(max(deadline - 1, 1))
        from torch.testing._internal.common_distributed import TEST_SKIPS

        skips = {skip.exit_code: skip.message for skip in TEST_SKIPS.values()}
        try:
            body(rank, folder)
            outcome = ["passed", ""]
        except unittest.SkipTest as skip:
            outcome = ["skipped", str(skip)]
        except SystemExit as end:
            status = "skipped" if end.code in skips else "failed" if end.code else "passed"
            outcome = [status, skips.get(end.code, f"exit status {end.code}")]
        except BaseException:
            outcome = ["failed", traceback.format_exc()]
        (folder / f"outcome{rank}").write_text(json.dumps(outcome))
    finally:
        os._exit(0)


def run_ranks(body, ranks, deadline):
    """Forks `body(rank, folder)` for each rank. The first rank to fail or skip decides."""
    sys.stdout.flush()
    with tempfile.TemporaryDirectory(prefix="suite-") as name:
        folder, start, alive = Path(name), time.monotonic(), {}
        for rank in range(ranks):
            alive[os.fork() or be_rank(body, rank, folder, deadline)] = rank
        status, detail, end = "passed", "", start + deadline
        try:
            while alive and time.monotonic() < end:
                time.sleep(0.005)
                for pid in list(alive):
                    ended, code = os.waitpid(pid, os.WNOHANG)
                    if not ended:
                        continue
                    rank = alive.pop(pid)
                    file = folder / f"outcome{rank}"
                    log = (folder / f"log{rank}").read_text(errors="replace")[-3000:]
                    crash = ["failed", f"{log}\ndied with wait status {code}"]
                    found, text = json.loads(file.read_text()) if file.exists() else crash
                    if found != "passed" and status == "passed":
                        status, detail = found, f"rank {rank}: {text}"
                        end = min(end, time.monotonic() + 0.3)
                    elif found == "failed" and status == "failed":
                        detail = f"rank {rank}: {text}\n{detail}"
            if alive and status == "passed":
                logs = [(folder / f"log{r}").read_text(errors="replace") for r in alive.values()]
                status = "failed"
                detail = "\n".join(log[-3000:] for log in logs) + f"\npast {deadline} s"
        finally:
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    return {"status": status, "seconds": round(time.monotonic() - start, 2), "detail": detail}


def rank_of(suite, case, name, options):
    def body(rank, folder):
        import torch
        import torch.distributed as dist

        for part in ("barrier", "test_dir"):
            (folder / part).mkdir(exist_ok=True)
        os.environ["TEMP_DIR"] = str(folder)
        suite.INIT_METHOD = os.environ["INIT_METHOD"] = f"file://{folder}/again"
        test = case(name)
        test.rank, test.file_name = rank, str(folder / "store")
        dist.init_process_group(
            options.backend,
            init_method=test.init_method,
            rank=rank,
            world_size=options.ranks,
            timeout=timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, 60)),
        )
        test._barrier()
        torch.manual_seed(1234)
        getattr(test, name)()
        test._barrier(wait_for=options.ranks)
        dist.destroy_process_group()

    return body


def needs_gpus(test):
    """Whether one of torch's gates for GPUs wraps it."""
    while test:
        gate = getattr(getattr(test, "__code__", None), "co_qualname", "")
        if gate.startswith(("skip_if_no_gpu", "skip_if_lt_x_gpu")):
            return True
        test = getattr(test, "__wrapped__", None)
    return False


def report(tests, path):
    """Prints and saves the outcomes. `tests` yields each name and its outcome."""
    outcomes = {}
    for name, outcome in tests:
        outcomes[name] = outcome
        why = outcome["detail"].strip().rpartition("\n")[2][:150]
        print(f"{outcome['status']:7} {outcome['seconds']:6.2f} {name} {why}", flush=True)
        Path(path).write_text(json.dumps(outcomes, indent=1))
    found = [outcome["status"] for outcome in outcomes.values()]
    print(", ".join(f"{found.count(word)} {word}" for word in ("passed", "failed", "skipped")))
    return int("failed" in found)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("backend")
    parser.add_argument("filter", nargs="?", default="")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--deadline", type=float, default=60, help="seconds for each test")
    parser.add_argument("--json", help="by default torch_suite-BACKEND-RANKS.json")
    parser.add_argument("--profiler", action="store_true", help="expect events, as of Gloo")
    parser.add_argument("--plugin", help="a module to import first, which registers BACKEND")
    options = parser.parse_args()
    if options.plugin:
        importlib.import_module(options.plugin)
    suite, case = load_suite(options)

    def outcome(name):
        test = getattr(case, name)
        if getattr(test, "__unittest_skip__", False) or needs_gpus(test):
            why = getattr(test, "__unittest_skip_why__", "needs GPUs")
            return {"status": "skipped", "seconds": 0, "detail": why}
        return run_ranks(rank_of(suite, case, name, options), options.ranks, options.deadline)

    names = [name for name in dir(case) if name.startswith("test_")]
    tests = ((name, outcome(name)) for name in names if re.search(options.filter, name))
    return report(tests, options.json or f"torch_suite-{options.backend}-{options.ranks}.json")


if __name__ == "__main__":
    sys.exit(main())
