"""The order of the tests on real GPUs, and how long they should take."""

import heapq
import itertools
from fnmatch import fnmatch
from typing import NamedTuple

SMOKE = "smoke"
# From the most basic to the least. A file belongs to the first pattern that matches it.
STAGES = {
    SMOKE: "gpu/test_gpu_smoke",
    "collectives": "commands/test_doctor* collectives/test_conformance gpu/test_gpu_streams",
    "frameworks": """gpu/test_gpu_frameworks gpu/test_gpu_loading nccl_backend/test_nccl_pipelines
        torch_adapter/test_torch_collectives torch_adapter/test_torch_training
        project/test_examples""",
    "failures": "gpu/test_gpu_failures failures/test_failures",
    "features": """gpu/test_gpu_features nccl_backend/* training/* collectives/* checkpoint/*
        torch_adapter/*""",
    "others": "*",
}
REPEATS = "other sizes"
"""The last stage: tests that have already run with another number of ranks."""

# Estimates for one H100 that five jobs share. None has been measured.
IMPORT_SECONDS = 6.0  # A file's fork server, which imports torch.
JOB_SECONDS = 3.0  # Starting CUDA, and the test's own work.
RANK_SECONDS = 1.5  # Each rank's context, and NCCL's kernels and connections.

MOST_TESTS_IN_A_BATCH = 8


class Job(NamedTuple):
    """A test."""

    name: str
    """Its node id."""
    ranks: int

    @property
    def file(self):
        return self.name.partition("::")[0]

    @property
    def seconds(self):
        return JOB_SECONDS + RANK_SECONDS * self.ranks


class Batch(NamedTuple):
    """Tests of one file, which one worker runs in a row."""

    stage: str
    jobs: list[Job]


def _place(file):
    patterns = ((stage, each) for stage, text in STAGES.items() for each in text.split())
    return next(
        (number, stage)
        for number, (stage, pattern) in enumerate(patterns)
        if fnmatch(f"/{file}", f"*/{pattern}.py")
    )


def plan(jobs):
    """Each test function runs first with two ranks, or with the nearest number that it has."""
    sizes = {}
    for job in jobs:
        sizes.setdefault(job.name.partition("[")[0], set()).add(job.ranks)

    def key(job):
        first = min(sizes[job.name.partition("[")[0]], key=lambda n: (abs(n - 2), n == 1))
        return job.ranks != first, *_place(job.file), job.file

    batches = []
    for (is_repeat, _, stage, _), alike in itertools.groupby(sorted(jobs, key=key), key):
        while some := list(itertools.islice(alike, MOST_TESTS_IN_A_BATCH)):
            batches.append(Batch(REPEATS if is_repeat else stage, some))
    return batches


def estimate(batches, workers):
    """The seconds until the last batch ends, if each goes to the first worker that is free."""
    ends = [0.0] * workers
    for batch in batches:
        seconds = IMPORT_SECONDS + sum(job.seconds for job in batch.jobs)
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)
