"""Finds a parameter's gradient in each framework, for GradientSync and ShardedParameters."""

import sys
import weakref
from typing import Any

from orthostrat._interop import paddle_private, torch_private
from orthostrat._interop.frameworks import framework_of
from orthostrat._interop.torch_memory import memory_order, permuted, require_layout

TENSOR, PARAMETER, FROZEN, NONE = range(4)


class Source:
    """Finds one entry's tensor in each step. csrc/python/training/entries.c calls the methods."""

    name = ""
    parameter: Any = None

    def describe(self) -> tuple[int, Any, bytes]:
        """The entry's kind, a tensor of its shape and type, and the order of its dimensions."""
        return NONE, None, b""

    def current(self) -> Any:
        """The tensor, with its dimensions in memory order, or None if there is none."""
        return None

    def sample(self) -> Any:
        """Any tensor of the same framework and device, or None. It selects the current stream."""
        return self.current()

    def is_frozen(self) -> bool:
        return False

    def is_shared(self) -> bool:
        """Whether the backward pass may still read the gradient's memory."""
        return False

    def is_untouched(self) -> bool:
        """Whether the gradient is as `current` found it, as far as its framework tells."""
        return True

    def is_pending(self) -> bool:
        """Whether the gradient may hold something that has not been reduced."""
        return True

    def explain_second_ready(self, index: int) -> str:
        return (
            f"ready({index}) was called twice in one step, so the gradient may have been sent "
            "too early; call finish() after every backward pass. If one pass finishes it twice, "
            "as for a weight that reentrant checkpoints share, leave out its ready()"
        )


def values_of(parameter: Any) -> Any:
    return parameter if hasattr(parameter, "dtype") else getattr(parameter, "data", parameter)


class Gradient(Source):
    """The `.grad` of any object that has one."""

    def __init__(self, parameter: Any) -> None:
        self.parameter, self.order = parameter, memory_order(parameter)
        self.is_trained = False
        """Whether the gradient is reduced. This stays true if the parameter is frozen later."""
        self._zeros: Any = None
        self._stamp: object = None

    def read(self) -> Any:
        return self.parameter.grad

    def write(self, gradient: Any) -> None:
        self.parameter.grad = gradient

    def make_zeros(self) -> Any:
        values = values_of(self.parameter)
        return sys.modules[type(values).__module__.partition(".")[0]].zeros_like(values)

    def make_contiguous(self, gradient: Any) -> Any:
        return gradient

    def stamp(self, gradient: Any) -> object:
        """A value that changes if the gradient is replaced or written to."""
        return id(gradient)

    def has_own_type(self) -> bool:
        """Whether a missing gradient would have another type than the parameter."""
        return False

    def weights(self) -> Any:
        return permuted(values_of(self.parameter), self.order)

    def is_statistic(self) -> bool:
        """Whether the forward pass updates the parameter, as it does a torch module's buffer."""
        return False

    def unfreeze(self) -> None:
        self.is_trained = True

    def describe(self) -> tuple[int, Any, bytes]:
        sample = values_of(self.parameter)
        self.is_trained |= not self.is_frozen()
        if not self.is_trained:
            return FROZEN, permuted(sample, self.order), bytes(self.order)
        gradient = self.read()
        if gradient is None and self.has_own_type():
            sample = self.make_zeros()
        elif gradient is not None and gradient.dtype != sample.dtype:
            sample = self.make_contiguous(gradient)
        return PARAMETER, permuted(sample, self.order), bytes(self.order)

    def current(self) -> Any:
        gradient = self.read()
        if gradient is None:
            self._stamp = None
            return None
        gradient = self.make_contiguous(gradient)
        self._stamp = self.stamp(gradient)
        return permuted(gradient, self.order)

    def is_untouched(self) -> bool:
        gradient = self.read()
        return (None if gradient is None else self.stamp(gradient)) == self._stamp

    def is_missing(self) -> bool:
        return self.read() is None

    def is_pending(self) -> bool:
        return not (self.is_missing() or (self.is_frozen() and not self.is_trained))

    def zeros(self) -> Any:
        """Zeros to reduce in place of a missing gradient. `settle` then keeps or drops them."""
        self._zeros = self.make_zeros()
        return permuted(self._zeros, self.order)

    def settle(self, is_used: bool) -> None:
        if is_used and self._zeros is not None:
            self.write(self._zeros)
            self.current()
        self._zeros = None


def _counts_writes(gradient: Any) -> bool:
    # Views of one buffer share a write count, so only a whole tensor's count is reliable.
    is_whole = gradient.untyped_storage().nbytes() == gradient.nbytes
    return is_whole and not gradient.is_inference()


class TorchGradient(Gradient):
    def __init__(self, parameter: Any) -> None:
        super().__init__(parameter)
        self._torch = sys.modules["torch"]
        self._known: weakref.ref[Any] | None = None

    def _dtype(self) -> Any:
        return getattr(self.parameter, "grad_dtype", None) or self.parameter.dtype

    def sample(self) -> Any:
        return self.parameter

    def is_frozen(self) -> bool:
        return not self.parameter.requires_grad

    def has_own_type(self) -> bool:
        return bool(self._dtype() != self.parameter.dtype)

    def make_zeros(self) -> Any:
        require_layout(self.parameter, self.order)
        return self._torch.zeros_like(self.parameter, dtype=self._dtype())

    def make_contiguous(self, gradient: Any) -> Any:
        if gradient.layout != self._torch.strided:
            raise ValueError("its gradient is sparse")
        if not permuted(gradient, self.order).is_contiguous():
            gradient = self.parameter.grad = self.make_zeros().copy_(gradient)
        return gradient

    def current(self) -> Any:
        gradient = super().current()
        if gradient is not None:
            self._known = weakref.ref(self.parameter.grad)
        elif self._known is None and getattr(self.parameter, "main_grad", None) is not None:
            raise ValueError("its gradient is in main_grad, not in grad; list the main_grad itself")
        return gradient

    def stamp(self, gradient: Any) -> object:
        writes = torch_private.write_count(gradient) if _counts_writes(gradient) else None
        return gradient.data_ptr(), writes

    def is_known(self) -> bool:
        """Whether the gradient is the tensor that the last reduction took."""
        gradient = self.parameter.grad
        return gradient is not None and self._known is not None and self._known() is gradient

    def is_as_reduced(self) -> bool:
        """Whether the gradient is known, and torch's write count shows it unchanged since."""
        return self.is_known() and _counts_writes(self.parameter.grad) and self.is_untouched()

    def is_pending(self) -> bool:
        return super().is_pending() and not self.is_as_reduced()

    def is_shared(self) -> bool:
        gradient = self.parameter.grad
        if gradient is None or gradient.layout != self._torch.strided:
            return False
        # A gradient that is left from an earlier step is not part of this backward pass.
        return not self.is_known() and torch_private.shares_storage(gradient)


class PaddleGradient(Gradient):
    """Paddle's mixed precision collects the gradient in a float32 `main_grad`."""

    def _attribute(self) -> str:
        return "main_grad" if hasattr(self.parameter, "main_grad") else "grad"

    def read(self) -> Any:
        gradient = getattr(self.parameter, self._attribute())
        if gradient is None and self.parameter.grad is not None:
            raise ValueError("it has a main_grad that is None, and a gradient in grad")
        return gradient

    def write(self, gradient: Any) -> None:
        setattr(self.parameter, self._attribute(), gradient)

    def is_frozen(self) -> bool:
        return bool(self.parameter.stop_gradient)

    def is_statistic(self) -> bool:
        return paddle_private.is_batch_norm_statistic(self.parameter) and not self.is_trained

    def has_own_type(self) -> bool:
        return self._attribute() == "main_grad"

    def make_zeros(self) -> Any:
        dtype = "float32" if self.has_own_type() else None
        return sys.modules["paddle"].zeros_like(self.parameter.detach(), dtype=dtype)

    def make_contiguous(self, gradient: Any) -> Any:
        # Paddle gives a weight that is used through its transpose a transposed gradient.
        if gradient.is_dense() and not gradient.is_contiguous():
            self.write(gradient.contiguous())
            return self.read()
        return gradient

    def stamp(self, gradient: Any) -> object:
        return gradient.data_ptr() if gradient.is_dense() else None


def is_parameter(entry: Any) -> bool:
    framework = framework_of(entry)
    if framework == "torch":
        is_learnt = entry.requires_grad and entry.is_leaf
        return is_learnt or isinstance(entry, sys.modules["torch"].nn.Parameter)
    if framework == "paddle":
        return hasattr(entry, "trainable") or (not entry.stop_gradient and entry.is_leaf)
    return hasattr(entry, "grad")


def gradient_of(entry: Any) -> Gradient | None:
    """The source of an entry's gradient, if the entry is a parameter."""
    kind = {"torch": TorchGradient, "paddle": PaddleGradient}.get(framework_of(entry), Gradient)
    return kind(entry) if is_parameter(entry) else None
