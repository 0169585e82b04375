"""The report of a run on real GPUs. It is complete at every moment, as the run may be killed."""

import os
from collections import Counter
from pathlib import Path

PASSED, FAILED, UNFINISHED, LEFT_OUT = "passed", "FAILED", "unfinished", "left out"


def replace(path, text):
    draft = path.with_name(f".draft-{os.getpid()}")
    draft.write_text(text, errors="backslashreplace")
    draft.replace(path)


class Report:
    """`folder` gets NAME.txt, and NAME-rest.txt with the tests that have not passed."""

    def __init__(self, folder, name):
        queues = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")
        name += f"-connections-{queues}" if queues else ""
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.path, self.rest = Path(folder, f"{name}.txt"), Path(folder, f"{name}-rest.txt")
        self.facts = {"CUDA_DEVICE_MAX_CONNECTIONS": queues or "unset"}
        self.ending = "The run has not ended, or was killed."
        self.stages, self.states, self.seconds, self.failures = {}, {}, Counter(), {}

    @property
    def is_complete(self):
        return not {UNFINISHED, LEFT_OUT} & set(self.states.values())

    def _line(self, test):
        seconds = f"{self.seconds[test]:.1f} s" if self.states[test] in (PASSED, FAILED) else ""
        return f"{self.states[test]:11}{seconds:>8}  {test}"

    def summary(self):
        """The counts of each stage, and every test that has not passed."""
        lines = [f"{name}: {value}" for name, value in self.facts.items()]
        for stage in dict.fromkeys(self.stages.values()):
            counts = Counter(self.states[test] for test, its in self.stages.items() if its == stage)
            lines.append(f"{stage}: " + ", ".join(f"{n} {state}" for state, n in counts.items()))
        lines += [self._line(test) for test, state in self.states.items() if state != PASSED]
        return "\n".join([*lines, self.ending])

    def write(self):
        passed = [self._line(test) for test, state in self.states.items() if state == PASSED]
        failures = [f"==== {test}\n{text}" for test, text in self.failures.items()]
        replace(self.path, "\n\n".join([self.summary(), *failures, "\n".join(passed)]) + "\n")
        if self.states:
            rest = (f"{test}\n" for test, state in self.states.items() if state != PASSED)
            replace(self.rest, "".join(rest))
