"""Runs `orthostrat check` on a script, as a user does."""

import json
import subprocess
import sys
import textwrap
from typing import NamedTuple

from support.processes import clean_environ

# Under a busy machine, importing torch and its compiler alone can take a minute.
DEADLINE = 240

NUMPY = """\
import os, signal, sys, threading, time
import numpy as np
import orthostrat
world = orthostrat.get_group()
rank, size, x = world.rank, world.nranks, np.ones(4, "float32")
"""


class Checked(NamedTuple):
    status: int
    text: str
    stderr: str
    report: dict

    def kinds(self):
        return [
            each["kind"] for key in ("faults", "problems", "notes") for each in self.report[key]
        ]

    def only(self, status, kind):
        """The one finding."""
        assert (self.status, self.kinds()) == (status, [kind]), self.text + self.stderr
        return [*self.report["faults"], *self.report["problems"], *self.report["notes"]][0]

    def assert_clean(self):
        assert (self.status, self.kinds()) == (0, []), self.text + self.stderr


def marks(finding):
    """For each side's ranks, the comment that ends its source line."""
    return {
        tuple(side["ranks"]): (side["source"] or "").partition("  # ")[2]
        for side in finding["sides"]
    }


def command(size, *arguments):
    return [sys.executable, "-m", "orthostrat", "check", "-n", str(size), *map(str, arguments)]


def check_file(folder, size, *arguments, environ=None):
    path = folder / "report.json"
    result = subprocess.run(
        command(size, "--json", path, *arguments),
        cwd=folder,
        env=clean_environ() | (environ or {}),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert path.exists(), result.stdout + result.stderr
    report = json.loads(path.read_text("utf-8"))
    assert report["status"] == result.returncode
    return Checked(result.returncode, result.stdout, result.stderr, report)


def check(folder, source, size, *options, arguments=(), name="train.py", environ=None):
    (folder / name).write_text(textwrap.dedent(source), "utf-8")
    return check_file(folder, size, *options, name, *arguments, environ=environ)


def check_numpy(folder, body, size, *options, **named):
    """`body` has `world`, `rank`, `size` and an array `x`."""
    return check(folder, NUMPY + textwrap.dedent(body), size, *options, **named)
