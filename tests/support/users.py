"""Commands that run with an ordinary user's rights and limits. Only those commands are affected."""

import os
import resource
import subprocess

import pytest

from support.processes import DEADLINE, clean_environ

_NO_CAPABILITIES = ["--inh-caps=-all", "--bounding-set=-all"]
_NOBODY = ["--reuid=65534", "--regid=65534", "--clear-groups"]


def _usable(prefix, *probe):
    try:
        command = [*prefix, *probe]
        done = subprocess.run(command, env=clean_environ(), capture_output=True, timeout=DEADLINE)
    except FileNotFoundError as error:
        pytest.skip(f"needs {error.filename}, from util-linux")
    if done.returncode:
        pytest.skip(f"cannot run as an ordinary user: {done.stderr.decode()[-200:]}")
    return prefix


def with_open_files(soft, hard):
    """A prefix that sets these limits, and drops the capabilities that exempt root from them."""
    if hard > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
        pytest.skip(f"needs a hard limit of {hard} open files")
    drop = ["setpriv", *_NO_CAPABILITIES] if os.geteuid() == 0 else []
    return _usable(["prlimit", f"--nofile={soft}:{hard}", *drop], "true")


def as_nobody(*probe):
    """A prefix that runs a command as nobody. Skips the test if `probe` fails for that user."""
    if os.geteuid() != 0:
        pytest.skip("the whole suite is running as an ordinary user already")
    limit = ["prlimit", "--nofile=1024:1024"]
    return _usable([*limit, "setpriv", *_NOBODY, *_NO_CAPABILITIES], *probe)
