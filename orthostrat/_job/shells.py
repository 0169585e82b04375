"""Tells whether a person started this process at a shell's prompt."""

import os

_SHELLS = (b"sh", b"ash", b"bash", b"csh", b"dash", b"fish", b"ksh", b"mksh", b"tcsh", b"zsh")
_OPTIONS_WITH_A_VALUE = (b"--rcfile", b"--init-file", b"-o", b"-O")


def is_interactive_shell(command: list[bytes]) -> bool:
    """Whether the command line is that of a shell with neither a script nor `-c`."""
    if not command or os.path.basename(command[0]).lstrip(b"-") not in _SHELLS:
        return False
    arguments = iter(command[1:])
    for argument in arguments:
        if argument in _OPTIONS_WITH_A_VALUE:
            next(arguments, None)
        elif not argument.startswith(b"-") or (argument[1:2] != b"-" and b"c" in argument):
            return False
    return True


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:  # It has ended, or is hidden from this user.
        return b""


def is_under_interactive_shell(task: int) -> bool:
    """Whether the process `task`, or an ancestor of this process below it, is such a shell."""
    candidates, pid = [task], os.getpid()
    while pid not in (0, task):
        candidates.append(pid)
        fields = _read(pid, "stat").rpartition(b")")[2].split()
        pid = int(fields[1]) if fields else 0
    return any(is_interactive_shell(_read(pid, "cmdline").split(b"\0")[:-1]) for pid in candidates)
