"""The CPU quotas of cgroups, which set the ranks' default number of threads."""

import os
import sys
import uuid
from pathlib import Path

import pytest
from support.processes import clean_environ, started

from orthostrat._launch.limits import limit_cores

V1 = "30 25 0:27 {root} {mount}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "31 25 0:28 {root} {mount}/unified rw - cgroup2 cgroup2 rw,nsdelegate\n"
OTHERS = (
    "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "29 25 0:26 {root} {mount}/cpuset rw - cgroup cgroup rw,cpuset\n"
)


def v1(folder, quota, period=100_000, controller="cpu,cpuacct"):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": period}
    return {f"{controller}/{folder}/{name}": text for name, text in files.items()}


def v2(folder, text):
    return {f"unified/{folder}/cpu.max": text}


CASES = {
    "v1 in Docker": ("4:cpu,cpuacct:/docker/a", "/docker/a", v1("", 350_000), 3),
    "v1 in a namespace": ("4:cpu,cpuacct:/", "/", v1("", 100_000, 50_000), 2),
    "v1 by another path": ("4:cpu,cpuacct:/a", "/docker/b", v1("", 500_000), 5),
    "v1 on a parent": ("4:cpu,cpuacct:/a/b:c", "/", v1("a", 400_000) | v1("a/b:c", -1), 4),
    "v1 on both": ("4:cpu,cpuacct:/a/b", "/", v1("a", 400_000) | v1("a/b", 200_000), 2),
    "v1 on a sibling": ("4:cpu,cpuacct:/a", "/", v1("a", -1) | v1("b", 100_000), 64),
    "v1 below one core": ("4:cpu,cpuacct:/", "/", v1("", 10_000), 1),
    "v1 above all cores": ("4:cpu,cpuacct:/", "/", v1("", 10**7), 64),
    "v1 beside v2": ("4:cpu,cpuacct:/a\n3:cpuset:/b\n0::/b", "/", v1("a", 600_000), 6),
    "another controller": ("4:cpu,cpuacct:/", "/", v1("", 100_000, controller="cpuset"), 64),
    "v2 in Docker": ("0::/", "/", v2("", "250000 100000"), 2),
    "v2 on a parent": ("0::/a/b", "/", v2("a", "800000 100000") | v2("a/b", "max 100000"), 8),
    "v2 without a quota": ("0::/", "/", v2("", "max 100000"), 64),
    "nonsense": ("4:cpu,cpuacct:/\n0::/", "/", v1("", 1, 0) | v2("", "1 2 3"), 64),
    "no cgroup": ("", "/", {}, 64),
}


@pytest.mark.parametrize(("member", "root", "files", "cores"), CASES.values(), ids=CASES)
def test_the_tightest_quota_in_simulated_files_counts(tmp_path, member, root, files, cores):
    mount = tmp_path / "sys fs"
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{text}\n")
    escaped = str(mount).replace(" ", r"\040")
    (tmp_path / "mountinfo").write_text((OTHERS + V1 + V2).format(root=root, mount=escaped))
    (tmp_path / "cgroup").write_text(f"{member}\n")
    assert limit_cores(64, str(tmp_path)) == cores


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert limit_cores(64, str(tmp_path)) == 64


@pytest.mark.slow
def test_a_real_quota_of_version_1_sets_the_threads_of_a_rank(tmp_path):
    def threads_within(quota):
        (cgroup / "cpu.cfs_quota_us").write_text(str(quota))
        enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup]
        run = [sys.executable, "-m", "orthostrat", "run", "-n", 1, script]
        with started([*enter, *run], clean_environ()) as finish:
            return int(finish().stdout.split()[-1])

    (script := tmp_path / "threads.py").write_text(
        "import os; print(os.environ['OMP_NUM_THREADS'])"
    )
    rows = [row.split(":", 2) for row in Path("/proc/self/cgroup").read_text().splitlines()]
    own = [path for _, controllers, path in rows if "cpu" in controllers.split(",")]
    if not own or limit_cores(len(os.sched_getaffinity(0))) < 2:
        pytest.skip("it needs two cores, and the CPU controller of cgroup v1")
    cgroup = Path(f"/sys/fs/cgroup/cpu{own[0]}/orthostrat-test-{uuid.uuid4().hex}")
    try:
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"it cannot make a cgroup below its own: {error}")
    try:
        assert [threads_within(quota) for quota in (100_000, 200_000)] == [1, 2]
    finally:
        cgroup.rmdir()
