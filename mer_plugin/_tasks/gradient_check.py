"""Detect an outer gradient that is taken at the learners, where it would lack the penalty."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mer_plugin._torch import graph

UNREACHED_MESSAGE = (
    "The outer gradient was taken at tensors that the penalty does not reach. Call backward(), "
    "or take it at the model's own parameters(), or first call backward() on the penalty alone."
)


class GradientCheck:
    """Follows a direct call's penalties until one of them has reached the initial parameters."""

    def __init__(self) -> None:
        self.has_passed = False

    def __call__(self, penalty: Tensor, adapted: Tensor, initial: Sequence[Tensor]) -> Tensor:
        """Return `penalty`. `adapted` is one tensor of a learner."""
        if not (penalty.requires_grad and adapted.requires_grad):
            return penalty
        # autograd.grad skips the nodes that lead to none of its inputs. An edge to `adapted`
        # prevents that, but is safe only if no earlier pass can free a tensor behind it.
        if graph.find_shifted_leaves([adapted]) is None:
            adapted.register_hook(partial(self._check_pass, initial, False))
        else:
            penalty = _AddEdge.apply(penalty, adapted)
        penalty.register_hook(partial(self._check_pass, initial, True))
        return penalty

    def _check_pass(self, initial: Sequence[Tensor], has_penalty: bool, _: Tensor) -> None:
        if self.has_passed or torch.is_grad_enabled():  # With create_graph, it is no outer pass.
            return
        trainable = (tensor for tensor in initial if tensor.requires_grad)
        if not (
            graph.is_accumulating_backward() or any(map(graph.will_receive_gradient, trainable))
        ):
            raise RuntimeError(UNREACHED_MESSAGE)
        self.has_passed = has_penalty


class _AddEdge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, penalty: Tensor, adapted: Tensor) -> Tensor:
        return penalty.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None
