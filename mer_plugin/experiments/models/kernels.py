"""Convolution and batch norm with explicit second derivatives.

MAML differentiates through a gradient. torch does that for these two layers with slow generic
formulas; here each second derivative reuses the fast first-order kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

EPS = 1e-5


def conv3x3(x: Tensor, weight: Tensor, stride: int, groups: int) -> Tensor:
    """`conv2d` with padding 1 and no bias."""
    y: Tensor = _Conv.apply(x, weight, stride, groups)
    return y


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`batch_norm` on the statistics of `x` alone."""
    y: Tensor = _BatchNorm.apply(x, weight, bias)
    return y


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, groups: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layout = stride, groups
        return F.conv2d(x, weight, None, stride, 1, 1, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs_gradient = list(ctx.needs_input_grad[:2])
        gradients = _ConvGradient.apply(grad, *ctx.saved_tensors, ctx.layout, needs_gradient)
        return *gradients, None, None


def _conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, layout: tuple[int, int], needs_gradient: list[bool]
) -> Any:
    stride, groups = layout
    geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], groups
    output_mask = [*needs_gradient, False]
    gradients = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, output_mask)
    return tuple(gradients[i] if needs_gradient[i] else None for i in range(2))


class _ConvGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, layout: Any, needs_gradient: list[bool]
    ) -> Any:
        ctx.save_for_backward(grad, x, weight)
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        return _conv_backward(grad, x, weight, layout, needs_gradient)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream_x: Tensor | None, upstream_weight: Tensor | None) -> Any:
        grad, x, weight = ctx.saved_tensors
        stride, groups = ctx.layout
        terms = [
            F.conv2d(left, right, None, stride, 1, 1, groups)
            for left, right in ((x, upstream_weight), (upstream_x, weight))
            if left is not None and right is not None
        ]
        needs_d_x = upstream_weight is not None and ctx.needs_input_grad[1]
        d_x, d_weight = _conv_backward(
            grad,
            x if upstream_x is None else upstream_x,
            weight if upstream_weight is None else upstream_weight,
            ctx.layout,
            [needs_d_x, upstream_x is not None],
        )
        return sum(terms[1:], terms[0]) if terms else None, d_x, d_weight, None, None


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y, mean, inverse_std = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, EPS)
        ctx.save_for_backward(x, weight, mean, inverse_std)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        compute_gradients = _BatchNormGradient.apply if torch.is_grad_enabled() else _norm_backward
        return compute_gradients(grad, *ctx.saved_tensors)


def _norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor
) -> Any:
    return torch.ops.aten.native_batch_norm_backward(
        grad, x, weight, None, None, mean, inverse_std, True, EPS, [True] * 3
    )


def _broadcast_channels(values: Tensor) -> Tensor:
    return values[:, None, None]


class _BatchNormGradient(torch.autograd.Function):
    """With J the symmetric Jacobian of the normalization, d_x = weight * J grad."""

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor
    ) -> Any:
        ones = torch.ones_like(weight)
        j_grad, d_weight, d_bias = _norm_backward(grad, x, ones, mean, inverse_std)
        ctx.save_for_backward(grad, x, weight, mean, inverse_std, j_grad, d_weight)
        return j_grad * _broadcast_channels(weight), d_weight, d_bias

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, upstream_x: Tensor, upstream_weight: Tensor, upstream_bias: Tensor
    ) -> Any:
        grad, x, weight, mean, inverse_std, j_grad, grad_dot = ctx.saved_tensors
        ones = torch.ones_like(weight)
        j_upstream, upstream_dot, _ = _norm_backward(upstream_x, x, ones, mean, inverse_std)
        d_weight = (j_upstream * grad).sum((0, 2, 3))
        factor = -weight * inverse_std * len(weight) / x.numel()

        def scale_normalized(scale: Tensor, shift: Tensor | None = None) -> Tensor:
            variance = inverse_std.pow(-2) - EPS
            return F.batch_norm(x, mean, variance, scale, shift, eps=EPS)

        d_grad = scale_normalized(upstream_weight, upstream_bias)
        d_grad.addcmul_(j_upstream, _broadcast_channels(weight))
        d_x = scale_normalized(factor * d_weight)
        d_x.addcmul_(j_upstream, _broadcast_channels(factor * grad_dot))
        d_x.addcmul_(j_grad, _broadcast_channels(upstream_weight + factor * upstream_dot))
        return d_grad, d_x, d_weight, None, None
