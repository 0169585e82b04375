"""`verify`: checks on all ranks that every call so far has finished and has matched."""

from orthostrat import _core, _job
from orthostrat._errors import Error


def _find_failure(*, waits: bool) -> Error | None:
    try:
        _core._check_issued(waits)
    except Error as error:
        return error
    return None


def verify() -> None:
    """Return once all calls that this rank has issued have finished and are known to have matched.

    Every rank calls it, and all raise if a call has failed on any. Call it before a framework's
    own save: on GPUs, a call returns before it has run or has been compared.
    """
    if _core.get_world_size() == 1 or _job.is_dry():
        _core._check_issued(True)
        return
    try:
        group = _job.verifying_group()
        # First, since a call that does not match may never finish.
        _core._compare_issued(group, _core._summarise_issued(group, False))
        own = _find_failure(waits=True)
        failures = group.all_gather_object(own)
    except Error as error:
        raise (_find_failure(waits=False) or error) from None
    if failure := own or next(filter(None, failures), None):
        raise failure
