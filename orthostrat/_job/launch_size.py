"""Finds the job's size where a launcher puts only the rank in the environment."""

import functools
import socket
import struct
from collections.abc import Mapping

_PMI_SECONDS = 30
# The start of PALS's application file, alike in versions 1 to 5: the version and the file's size,
# and then a record's size, an offset and a count for each of three tables. The third is of ranks.
_PALS_HEADER = struct.Struct("iN" + "NNi" * 3)


def _read_pals_file(path: str) -> int | None:
    with open(path, "rb") as file:
        version, total, *_, record, offset, ranks = _PALS_HEADER.unpack(
            file.read(_PALS_HEADER.size)
        )
    is_valid = 1 <= version <= 5 and 0 < record * ranks <= total - offset
    return ranks if is_valid else None


@functools.cache
def _ask_pmi_server(address: str, rank: int) -> int | None:
    """A whole PMI-1 session, since MPICH's mpiexec takes an unfinished one for a crash."""
    host, port = address.rsplit(":", 1)
    requests = f"initack pmiid={rank}", "init pmi_version=1 pmi_subversion=1", "finalize"
    last_replies = b"cmd=set debug", b"cmd=response_to_init", b"cmd=finalize_ack"
    size = None
    server = socket.create_connection((host, int(port)), _PMI_SECONDS)
    with server, server.makefile("rb") as replies:
        for request, last in zip(requests, last_replies, strict=True):
            server.sendall(f"cmd={request}\n".encode())
            while (line := replies.readline(1024)) and not line.startswith(last):
                if line.startswith(b"cmd=set size="):
                    size = int(line.partition(b"size=")[2])
    return size


def ask_launcher(environ: Mapping[str, str], variable: str, is_mpi_running: bool) -> int | None:
    """Asks the launcher that set this rank variable for the job's size, without starting MPI."""
    try:
        if variable == "PALS_RANKID":
            return _read_pals_file(environ["PALS_APINFO"])
        # A running MPI holds this rank's PMI session.
        if variable == "PMI_ID" and not is_mpi_running:
            return _ask_pmi_server(environ["PMI_PORT"], int(environ["PMI_ID"]))
    except (KeyError, OSError, OverflowError, ValueError, struct.error):
        pass
    return None
