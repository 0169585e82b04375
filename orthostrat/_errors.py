"""The exception classes. The extension raises them by name."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from orthostrat._planner import Plan


class Error(Exception):
    """Base of every exception that orthostrat defines."""

    __module__ = "orthostrat"


class StrategyError(Error, ValueError, AssertionError):
    """A bad layout, strategy or name. Paddle raises AssertionError for these."""

    __module__ = "orthostrat"


class NothingFitsError(StrategyError):
    """No plan fits a device's memory."""

    __module__ = "orthostrat"

    closest: "Plan"
    """The plan that needs the least memory."""


class CheckpointError(Error, ValueError):
    """A checkpoint is damaged, or the tensors do not fit it or each other."""

    __module__ = "orthostrat"


class BackendError(Error, RuntimeError):
    """A library is missing or failed, or there is no job to communicate in."""

    __module__ = "orthostrat"


class CollectiveError(Error, RuntimeError):
    """An operation failed among the members. Its group repeats the error from then on."""

    __module__ = "orthostrat"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.culprits: list[int] = []
        """The global ranks at fault."""


class MismatchError(CollectiveError):
    """Members disagree on operation, size, type, root, reduction or counts."""

    __module__ = "orthostrat"


class PeerLostError(CollectiveError):
    """A member died or left."""

    __module__ = "orthostrat"


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """A member did not make the call in time."""

    __module__ = "orthostrat"
