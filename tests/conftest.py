import signal

import pytest

pytest.register_assert_rewrite("support")

from support import real_gpus  # noqa: E402
from support.backends import backend  # noqa: E402, F401
from support.devices import either_blocking_mode, join  # noqa: E402, F401
from support.jobs import no_job, simulate_hosts, world  # noqa: E402, F401

MARKS = (
    "slow: repeats a quick test at another size or with another library or launcher, or takes long "
    "and guards little code. Only `make test ALL=1` runs it",
    "unsanitized(reason): `make sanitize ALL=1` leaves it out",
)

# A later filter overrides an earlier one. Other packages' warnings stay warnings, as each of their
# releases brings new ones.
WARNING_FILTERS = (
    r"error:::orthostrat(\.|$)",
    # The C core's warnings name their caller.
    r"error::RuntimeWarning:(test_|support\.)",
    # NumPy's floating-point warnings differ between processors.
    "default:.* encountered in :RuntimeWarning",
    # It names whichever code is running when the garbage collector finds the resource.
    "default::ResourceWarning",
    # torch.distributed.optim, which has ZeroRedundancyOptimizer, scripts its classes on import.
    r"ignore:`torch\.jit\.(script|interface)` is (deprecated|not supported)::torch\.",
)

# Tests send these, which `nohup` and a shell's `&` would leave ignored in every child.
for number, handler in {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGHUP: signal.SIG_DFL,
}.items():
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, handler)


def pytest_addoption(parser):
    real_gpus.pytest_addoption(parser)


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)
    for each in WARNING_FILTERS:
        config.addinivalue_line("filterwarnings", each)
    if config.getoption("real_gpus"):
        real_gpus.configure(config)
