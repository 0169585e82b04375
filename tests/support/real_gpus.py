"""`pytest --real-gpus`: only the `gpus` tests, none of which may skip."""

import subprocess
import sys

import pytest

# More ranks than this take too long on a GPU that they must share.
MOST_RANKS_SHARING = 4


def configure(config):
    import torch  # noqa: F401  Ranks are forked with it loaded.

    if not config.pluginmanager.has_plugin("orthostrat-fork-server"):
        config.pluginmanager.register(RealGpus(config))


class RealGpus:
    def __init__(self, config):
        count = "import torch; print(torch.cuda.device_count())"
        self.gpus = int(subprocess.check_output([sys.executable, "-c", count], timeout=120))
        if not self.gpus:
            raise pytest.UsageError("--real-gpus: torch finds no GPU")
        config.option.share_gpu |= self.gpus < MOST_RANKS_SHARING

    def is_chosen(self, item):
        mark = item.get_closest_marker("gpus")
        return mark and mark.args[0] <= max(self.gpus, MOST_RANKS_SHARING)

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not self.is_chosen(item)])
        items[:] = filter(self.is_chosen, items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        report = yield
        if report.skipped:
            report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
        return report
