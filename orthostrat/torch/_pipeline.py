"""`Pipeline`: runs torch modules as the stages of a pipeline, on `PPGroup.run`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orthostrat import PPGroup, Schedule
from orthostrat._interop import step_guard, torch_private
from orthostrat.torch._gradient_sync import DeferredReductions

Items = tuple[Tensor | None, ...]


class _Received(torch.autograd.Function):
    """Starts a chunk's graph. Unlike a leaf, its result may be changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, slots: list[Tensor | None], index: int) -> Tensor | None:
        """Takes the tensor out of `slots[index]`, where backward will leave its gradient."""
        ctx.set_materialize_grads(False)
        ctx.slots, ctx.index = slots, index
        tensor, slots[index] = slots[index], None
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Items:
        earlier, gradient = ctx.slots[ctx.index], gradients[0]
        if gradient is not None:
            ctx.slots[ctx.index] = gradient if earlier is None else earlier + gradient
        return None, None, None


class _Sent(torch.autograd.Function):
    """Ends a chunk's graph in an empty tensor, so that the output is freed once it is sent."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, slots: list[Tensor | None], index: int) -> Tensor:
        ctx.slots, ctx.index = slots, index
        return output.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Items:
        return ctx.slots[ctx.index], None, None


_receive: Callable[..., Tensor] = _Received.apply
_send: Callable[..., Tensor] = _Sent.apply


def _sendable(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    ready: Tensor = torch_private.with_memory(torch_private.wait_if_pending(tensor.detach()))
    return ready.resolve_conj().resolve_neg().contiguous()


class _Passes:
    """The forward and the backward pass of one micro-batch through one chunk.

    Between chunks, n items travel as 2n: those that need a gradient in the first half, and the
    others in the second. One more None follows if the value is no tuple.
    """

    def __init__(self) -> None:
        self._input_gradients: list[Tensor | None] = []
        self._output_gradients: list[Tensor | None] = []
        self._roots: dict[int, Tensor] = {}
        self.loss: Tensor | None = None

    def unpack(self, message: Items) -> Tensor | Items | None:
        count, anchor = len(message) // 2, torch.empty(0, device="cpu", requires_grad=True)
        slots = self._input_gradients = list(message[:count])
        items = tuple(
            constant if slots[index] is None else _receive(anchor, slots, index)
            for index, constant in enumerate(message[count : 2 * count])
        )
        return items[0] if len(message) % 2 else items

    def pack(self, output: Any) -> Items:
        items = output if isinstance(output, tuple) else (output,)
        message: list[Tensor | None] = [None] * (2 * len(items) + (items is not output))
        for index, item in enumerate(items):
            if not isinstance(item, Tensor | None):
                raise TypeError(
                    "a chunk must return a tensor, or a flat tuple of tensors and None, but it "
                    f"returned {'a tuple with ' * (items is output)}a {type(item).__name__}"
                )
            if item is not None and item.requires_grad and torch.is_grad_enabled():
                self._roots[index] = _send(item, self._output_gradients, index)
            message[index if index in self._roots else len(items) + index] = _sendable(item)
        return tuple(message)

    def backward(self, gradients: Items | None) -> Items:
        if self.loss is not None and self.loss.requires_grad:
            torch.autograd.backward(self.loss)
        elif gradients is not None:
            self._output_gradients[:] = gradients
            roots = [root for index, root in self._roots.items() if gradients[index] is not None]
            if roots:
                torch.autograd.backward(roots, [root.detach() for root in roots])
            self._output_gradients.clear()
        return tuple(map(_sendable, self._input_gradients))


def _takes_one_argument(module: nn.Module) -> bool:
    inner = torch_private.module_inside_compiled(module)
    try:
        inspect.signature((module if inner is None else inner).forward).bind_partial(None, None)
    except TypeError:
        return True
    except ValueError:  # A builtin or a TorchScript method has no signature.
        pass
    return False


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    """A backward pass is to use the types of its forward pass, as it does outside the block."""
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _count_micro_batches(inputs: object, targets: object) -> int:
    lengths = []
    for name, given in (("inputs", inputs), ("targets", targets)):
        if not isinstance(given, list | tuple):
            raise TypeError(
                f"{name} must be a list of micro-batches, such as batch.chunk(n) or [None] * n, "
                f"not a {type(given).__name__}"
            )
        lengths.append(len(given))
    if lengths[0] != lengths[1] or not lengths[0]:
        raise ValueError(
            "inputs and targets must have the same number of micro-batches, and at least one, "
            "but have {} and {}".format(*lengths)
        )
    return lengths[0]


def _list_chunks(modules: object) -> list[nn.Module]:
    chunks: list[Any] = [modules]
    # A ModuleList that has a forward pass of its own is one chunk.
    if isinstance(modules, list | tuple) or (
        isinstance(modules, nn.ModuleList) and type(modules).forward is nn.Module.forward
    ):
        chunks = list(modules)
    if not chunks:
        raise ValueError("modules is empty; every stage needs at least one chunk")
    for chunk in chunks:
        if not isinstance(chunk, nn.Module):
            raise TypeError(
                f"modules must be a torch.nn.Module or a list of them, not a {type(chunk).__name__}"
            )
        # After several forward passes, it would silently reduce only the first backward pass.
        if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in chunk.modules()):
            raise TypeError(
                "DistributedDataParallel cannot follow a pipeline's order of passes; pass the "
                "module itself, and use sync_gradients or ShardedOptimizer"
            )
    return chunks


class Pipeline:
    """This rank's stage of a model. Chunk `c` of stage `s` is piece `c * stages + s`.

    `modules` is the stage's module, or a list of its chunks. The last stage calls
    `loss(output, target)` for each micro-batch.
    """

    def __init__(
        self,
        modules: nn.Module | Sequence[nn.Module],
        pp: PPGroup,
        loss: Callable[[Any, Any], Tensor],
        *,
        schedule: str = "1f1b",
    ) -> None:
        if not isinstance(pp, PPGroup):
            raise TypeError(
                "pp must be a PPGroup, such as strategy.strategy_group('pp'), not a "
                f"{type(pp).__name__}"
            )
        if pp.is_last_stage and not callable(loss):
            raise TypeError(f"loss must be a function, not a {type(loss).__name__}")
        given: object = loss
        if isinstance(given, type) and issubclass(given, nn.Module):
            raise TypeError(f"loss is the class {given.__name__}; pass {given.__name__}() instead")
        self._chunks, self._pp = _list_chunks(modules), pp
        self._loss = loss
        self._schedule = Schedule(schedule, 1, 1).kind
        self._takes_one_argument = list(map(_takes_one_argument, self._chunks))
        self._guard = step_guard.Stage(self._chunks) if pp.world_size > 1 else None

    def step(self, inputs: Sequence[Any], targets: Sequence[Any]) -> Tensor:
        """Add the gradients of the micro-batches' mean loss to `.grad`, and return that mean.

        Every stage calls it, with lists of the same length. Only the first stage reads `inputs`,
        and only the last reads `targets`.
        """
        others = [self._loss] if isinstance(self._loss, nn.Module) else []
        with torch.enable_grad(), DeferredReductions(self._chunks + others) as reductions:
            return self._run(inputs, targets, reductions)

    def evaluate(self, inputs: Sequence[Any], targets: Sequence[Any]) -> Tensor:
        """Return the micro-batches' mean loss, with no backward passes. Every stage calls it."""
        with torch.no_grad():
            return self._run(inputs, targets, None)

    def _call_chunk(self, chunk: int, x: Any) -> Any:
        if isinstance(x, tuple) and not (self._takes_one_argument[chunk] and len(x) > 1):
            return self._chunks[chunk](*x)
        return self._chunks[chunk](x)

    def _call_loss(self, output: Any, target: Any) -> Tensor:
        loss: object = self._loss(output, target)
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must return a tensor, not a {type(loss).__name__}")
        if loss.numel() != 1 or not loss.is_floating_point():
            raise ValueError(
                "loss must return one floating-point number, not "
                f"{loss.dtype} of shape {tuple(loss.shape)}"
            )
        return loss.reshape(())

    def _run(
        self, inputs: Sequence[Any], targets: Sequence[Any], reductions: DeferredReductions | None
    ) -> Tensor:
        try:
            count = _count_micro_batches(inputs, targets)
            if reductions and torch.is_inference_mode_enabled():
                raise RuntimeError("step computes gradients; under inference_mode, call evaluate")
        except Exception as refusal:
            self._pp._refuse(refusal)
        # An autocast block keeps its casts of the weights. They may be out of date or, after
        # `evaluate`, have no gradient.
        torch.clear_autocast_cache()
        held: dict[tuple[int, int], _Passes] = {}
        losses: list[tuple[Tensor, bool]] = []
        parameters = (each for chunk in self._chunks for each in chunk.parameters())
        gpu = next((each.device for each in parameters if each.is_cuda), "cuda")

        def forward(message: Items | None, micro_batch: int, chunk: int) -> Items | Tensor | None:
            passes = _Passes()
            if reductions:
                held[micro_batch, chunk] = passes
            x = inputs[micro_batch] if message is None else passes.unpack(message)
            output = self._call_chunk(chunk, x)
            if not self._pp.is_last_stage or chunk < len(self._chunks) - 1:
                return passes.pack(output)
            loss = self._call_loss(output, targets[micro_batch])
            passes.loss = loss / count
            losses.append((loss.detach(), loss.requires_grad))
            if len(losses) < count:
                return None
            values, have_gradients = zip(*losses, strict=True)
            if reductions and not any(have_gradients):
                raise RuntimeError("no micro-batch's loss depends on a tensor that requires grad")
            return torch.stack(values).mean()

        def backward(gradients: Items | None, micro_batch: int, chunk: int) -> Items:
            if reductions and (micro_batch, chunk) == (count - 1, 0):
                reductions.begin_last_pass(finished=self._chunks[1:], unfinished=self._chunks[0])
            with _without_autocast():
                return held.pop((micro_batch, chunk)).backward(gradients)

        def empty(shape: tuple[int, ...], dtype: str, on_gpu: bool) -> Tensor:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=gpu if on_gpu else "cpu")

        mean: Tensor = self._pp._run(
            forward,
            backward if reductions else None,
            count,
            empty=empty,
            chunks=len(self._chunks),
            schedule=self._schedule,
        )
        return mean
