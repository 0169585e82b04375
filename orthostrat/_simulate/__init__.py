"""Runs a torch script that was written for GPUs on a small machine, for `orthostrat check`.

Importing this package does not import torch.
"""

from collections.abc import Callable

from orthostrat._simulate.kernels import missing_kernels

NOTES = {
    "read": "values that are read here come from fake tensors, and are made up",
    "shape": "a shape here depends on the values of fake tensors, and is made up",
    "save": "the tensors that are saved here are fake, so they were not written",
    "keep": "with fake tensors, the file that is saved here keeps what it held before the check",
    "compare": "with fake tensors, the replicas are not compared here",
    "reshard": "with fake tensors a Reshard copies nothing, so its targets keep their values here",
    "replay": "a CUDA graph is replayed here, but its calls are checked only as it is captured",
}
"""What the report says of each kind of note."""


def install(nranks: int, *, fake_tensors: bool, note: Callable[[str], None]) -> None:
    """Changes torch for good, in this process and in those that it forks.

    `note` is called with a key of `NOTES`, on the stack of the line that the note is about.
    """
    from orthostrat._simulate import cuda, devices, distributed

    devices.install()
    distributed.install()
    cuda.install(nranks, note)
    if fake_tensors:
        from orthostrat._simulate import fake_operators, made_up, saves

        made_up.install(note)
        saves.install(note)
        fake_operators.install(note)


__all__ = ["NOTES", "install", "missing_kernels"]
