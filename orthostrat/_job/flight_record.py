"""`write_record`: writes this rank's flight record on request."""

import os

from orthostrat import _core
from orthostrat._job.settings import make_record_folder


def write_record(folder: str | os.PathLike[str] | None = None) -> str:
    """Write this rank's flight record, by default into ORTHOSTRAT_RECORD_DIR. Returns its path."""
    made = make_record_folder(folder)
    if not made:
        raise ValueError("give a folder, or set ORTHOSTRAT_RECORD_DIR")
    return _core._write_record(made)
