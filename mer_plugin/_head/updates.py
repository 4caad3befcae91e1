"""Recognize a head's form from its updates: each invariance of a loss constrains its gradient."""

import torch
from torch import Tensor

from mer_plugin._head.context import SelectionContext
from mer_plugin._tasks.inputs import stack_tasks

# Each tolerance bounds a squared residual, relative to its expected size without the invariance.
_SOFTMAX_TOLERANCE = 1e-3  # above the rounding error of a bfloat16 gradient
_ZERO_TOLERANCE = 1e-6  # Even a single number is this small by chance only once in 1,000.
_SYMMETRY_TOLERANCE = 1e-2  # The symmetry is exact only for the first inner step.
_MIN_EMBEDDING_WIDTH = 4  # A smaller matrix is too often symmetric by chance.
_SYMMETRY_ROW_COUNT = 16  # The test is quadratic in the rows, and a few suffice.


def is_softmax_update(updates: Tensor, squared_norms: Tensor, adapted: Tensor) -> Tensor:
    """Whether each of `[tasks, rows, columns]` sums to zero over its rows, as a softmax's gradient
    does. `squared_norms` and the result have the shape `[tasks, 1, 1]`."""
    tolerance = _SOFTMAX_TOLERANCE * squared_norms
    if adapted.dtype.itemsize < 4:
        rounding = torch.finfo(adapted.dtype).eps * adapted.to(updates).reshape(updates.shape)
        tolerance = tolerance + rounding.square().sum((1, 2), keepdim=True)
    sums = updates.sum(1, keepdim=True)
    return (sums * sums).sum(2, keepdim=True) < tolerance


def has_softmax_update(context: SelectionContext, name: str) -> bool:
    """A softmax ignores a common shift of its inputs, so its gradient sums to zero."""
    if not _is_readable_matrix(context, name, min_row_count=2):
        return False
    updates, adapted = _read_updates(context, name)[0], stack_tasks(context.tasks.columns[name])
    squared_norms = updates.square().sum((1, 2), keepdim=True)
    is_softmax = is_softmax_update(updates, squared_norms, adapted.detach())
    is_changed = squared_norms != 0
    return bool(is_changed.any() and is_softmax[is_changed].all())


def has_normalized_update(context: SelectionContext, name: str) -> bool:
    """A cosine head ignores the norm of each row, so the row's gradient is orthogonal to it."""
    if not _is_readable_matrix(context, name, min_row_count=1):
        return False
    updates, weight = _read_updates(context, name)
    residual = (updates * weight).sum(2).square().sum()
    expected = (updates.square().sum(2) * weight.square().mean(1)).sum()
    return bool(residual < _ZERO_TOLERANCE * expected)


def has_embedding_update(context: SelectionContext, name: str, members: list[str]) -> bool:
    """Distances between embeddings ignore a rotation, so `gradient @ weight.T` is symmetric.

    The same holds for a regression to zero. Unlike that, a Euclidean distance also ignores the
    bias, and a cosine distance the scale.
    """
    if not _is_readable_matrix(context, name, _MIN_EMBEDDING_WIDTH):
        return False
    shape = context.initial[name].shape[:1]
    biases = [bias for bias in members if context.tasks.shapes.get(bias) == shape]
    parts = [_read_updates(context, each) for each in (name, *biases)]
    updates, weight = (torch.cat(tensors, -1) for tensors in zip(*parts, strict=True))
    products = updates[:, :_SYMMETRY_ROW_COUNT] @ weight[:_SYMMETRY_ROW_COUNT].T
    tolerance = _SYMMETRY_TOLERANCE * products.square().sum()
    is_symmetric = (products - products.mT).square().sum() < tolerance
    bias_change = sum(update.square().sum() for update, _ in parts[1:])
    ignores_bias = bias_change < _ZERO_TOLERANCE * updates.square().sum()
    ignores_scale = (updates * weight).sum((1, 2)).square().sum() < tolerance
    is_metric = is_symmetric and (ignores_bias or ignores_scale)
    return bool(is_metric) and not has_softmax_update(context, name)


def _is_readable_matrix(context: SelectionContext, name: str, min_row_count: int) -> bool:
    shape = context.initial[name].shape
    return context.has_values and shape[1:].numel() > 1 and shape[0] >= min_row_count


def _read_updates(context: SelectionContext, name: str) -> tuple[Tensor, Tensor]:
    """The updates as `[tasks, rows, columns]`, and the initial value as `[rows, columns]`."""
    adapted = stack_tasks(context.tasks.columns[name]).detach().float()
    initial = context.initial[name].detach().to(adapted).reshape(adapted.shape[1], -1)
    return adapted.reshape(-1, *initial.shape) - initial, initial
