import signal

import pytest

pytest.register_assert_rewrite("support")

from support import real_gpus  # noqa: E402
from support.backends import backend  # noqa: E402, F401
from support.devices import join  # noqa: E402, F401
from support.jobs import no_job, pose  # noqa: E402, F401

MARKS = (
    "slow: repeats a quick test at another size or with another library or launcher, or takes long "
    "and guards little code. Only `make test ALL=1` runs it",
    "unsanitized(reason): `make sanitize ALL=1` leaves it out",
)

# Tests send these, which `nohup` and a shell's `&` would leave ignored in every child.
for number, handler in {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGHUP: signal.SIG_DFL,
}.items():
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, handler)


def pytest_addoption(parser):
    parser.addoption("--real-gpus", action="store_true", help="only the gpus tests; none may skip")


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)
    if config.getoption("real_gpus"):
        real_gpus.configure(config)
