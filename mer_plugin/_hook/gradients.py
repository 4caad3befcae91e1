"""Add gradients to a loss without changing its value, and keep graphs for a later penalty."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mer_plugin._torch.graph import find_leaves, is_accumulating_backward, is_graph_retained

GradientFunction = Callable[..., Sequence[Tensor | None]]


def attach_gradients(loss: Tensor, compute_gradients: GradientFunction, *tensors: Tensor) -> Tensor:
    """Return `loss`, with `compute_gradients(gradient, *tensors)` added to `tensors`' gradients."""
    result: Tensor = _AttachGradients.apply(loss, compute_gradients, *tensors)
    return result


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, function: GradientFunction, *tensors: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        function, tensors = ctx.function, ctx.saved_tensors
        if not is_graph_retained():  # A loss that is kept for a log must not hold the batch.
            ctx.function = None
        return gradient, None, *function(gradient, *tensors)


class RetainedGraphs:
    """Keeps a batch's inner loops until its last loss, and traverses each only once.

    A task's own backward pass stops at its adapted tensors. The gradients that arrive there are
    pending until the last loss, which passes them on together with the penalty's.
    """

    def __init__(self) -> None:
        self.adapted: list[Tensor] = []
        self.pending: dict[int, Tensor] = {}  # By index in `adapted`.
        self.is_open = True

    def retain_graph(self, loss: Tensor, adapted: Iterable[Tensor]) -> Tensor:
        """Return `loss`, with a backward pass that stops at `adapted` and frees no inner loop."""
        first_index = len(self.adapted)
        self.adapted += [tensor for tensor in dict.fromkeys(adapted) if not tensor.is_leaf]
        indices = range(first_index, len(self.adapted))
        result: Tensor = _RetainGraph.apply([loss], self, indices, *find_leaves(loss))
        return result

    def attach_pending(self, loss: Tensor) -> Tensor:
        """Return the last `loss`, which also carries the pending gradients."""
        return attach_gradients(loss, self._pop_pending, *self.adapted) if self.adapted else loss

    def defer_gradient(
        self, index: int, gradients: tuple[Tensor | None, ...]
    ) -> tuple[Tensor | None, ...]:
        """A pre-hook for an adapted tensor's node. Without a gradient, nodes compute nothing."""
        output = self.adapted[index].output_nr
        if (gradient := gradients[output]) is not None:
            earlier = self.pending.get(index)
            self.pending[index] = gradient if earlier is None else earlier + gradient
        return (*gradients[:output], None, *gradients[output + 1 :])

    def _pop_pending(self, _: Tensor, *adapted: Tensor) -> list[Tensor | None]:
        self.is_open, self.adapted = False, []
        return [self.pending.pop(index, None) for index in range(len(adapted))]


class _RetainGraph(torch.autograd.Function):
    """Runs the backward pass of `boxed_loss[0]`, whose list hides it from autograd."""

    @staticmethod
    def forward(
        ctx: Any, boxed_loss: list[Tensor], graphs: RetainedGraphs, indices: range, *leaves: Tensor
    ) -> Tensor:
        ctx.loss, ctx.graphs, ctx.indices, ctx.leaves = boxed_loss[0], graphs, indices, leaves
        return boxed_loss[0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.loss is None:
            raise RuntimeError(
                "A loss from MERHook was backpropagated twice. Call backward() once for each task, "
                "or once on their sum."
            )
        graphs, create_graph = ctx.graphs, torch.is_grad_enabled()
        # A caller of autograd.grad gets this task's whole gradient at once.
        is_deferred = graphs.is_open and is_accumulating_backward() and not create_graph
        with ExitStack() as hooks:
            for index in ctx.indices if is_deferred else ():
                node = graphs.adapted[index].grad_fn
                hooks.enter_context(node.register_prehook(partial(graphs.defer_gradient, index)))
            gradients = torch.autograd.grad(
                ctx.loss, ctx.leaves, gradient, True, create_graph, materialize_grads=True
            )
        if not is_graph_retained():
            ctx.loss = ctx.graphs = None
        return None, None, None, *gradients
