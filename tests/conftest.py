import re
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support.backends import backend  # noqa: E402, F401
from support.devices import join  # noqa: E402, F401
from support.jobs import no_job, pose  # noqa: E402, F401
from support.real_gpus import pytest_configure  # noqa: E402, F401

# Tests send these, which `nohup` and a shell's `&` would leave ignored in every child.
for number, handler in {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGHUP: signal.SIG_DFL,
}.items():
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, handler)


def pytest_addoption(parser):
    parser.addoption("--real-gpus", action="store_true", help="only the gpus tests; none may skip")
    parser.addoption("--quick", action="store_true", help="leave out what tests/slow.txt lists")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    is_slow = re.compile("|".join(line for line in lines if not line.startswith("#"))).search
    config.hook.pytest_deselected(items=[item for item in items if is_slow(item.nodeid)])
    items[:] = [item for item in items if not is_slow(item.nodeid)]
