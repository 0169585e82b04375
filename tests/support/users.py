"""Commands that run with an ordinary user's rights and limits. Only those commands are affected.

They keep their user id, since another user may be unable to read the interpreter or the checkout.
"""

import os
import resource
import subprocess

import pytest

from support.processes import DEADLINE


def with_open_files(soft, hard):
    """A prefix that sets these limits, and drops all of root's capabilities."""
    if hard > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
        pytest.skip(f"needs a hard limit of {hard} open files")
    drop = ["setpriv", "--inh-caps=-all", "--bounding-set=-all"] if os.geteuid() == 0 else []
    prefix = ["prlimit", f"--nofile={soft}:{hard}", *drop]
    try:
        done = subprocess.run([*prefix, "true"], capture_output=True, text=True, timeout=DEADLINE)
    except FileNotFoundError:
        pytest.skip("needs prlimit and setpriv, from util-linux")
    if done.returncode:
        pytest.skip(f"cannot drop privileges: {done.stderr}")
    return prefix
