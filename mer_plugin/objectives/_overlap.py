"""The second term of `relative`: each class must move the output layer in its own direction.

Behind a zero output layer, a class's row consists of its support features. The query loss is slow
to separate rows that point the same way. It never separates classes that share a label, since they
never meet in a task, so the features come to encode the label and little else.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mer_plugin._geometry.batch import Batch
from mer_plugin._head.updates import is_softmax_update
from mer_plugin._tasks.inputs import TaskBatch
from mer_plugin._torch.modes import disable_autocast
from mer_plugin._torch.state import Stateful

_CLASS_COUNTS = range(3, 257)  # Two rows are always opposite, and the cost is quadratic.
# The next three were chosen on validation tasks.
_WITHIN_WEIGHT, _ACROSS_WEIGHT, _INVERSE_TEMPERATURE = 3.0, 15.0, 4.0
_HALF_WEIGHT_SQUARED_NORM = 0.15  # The query loss gains little from a smaller update.
_ROW_NORM_FLOOR = 0.01  # Of the mean squared row norm. It bounds the gradient of a short row.


def find_class_matrix(solver: TaskBatch) -> str | None:
    """Return the only matrix with several rows, if they can be classes. A critic's has one row."""
    shapes = {name: shape for name, shape in solver.get_matrix_shapes().items() if shape[0] > 1}
    names = [name for name, shape in shapes.items() if shape[0] in _CLASS_COUNTS]
    return names[0] if len(names) == len(shapes) == 1 else None


class UpdateRows(NamedTuple):
    """The updates of stacked tasks, `[tasks, classes, ...]`."""

    directions: Tensor
    inverse_norms: Tensor
    task_weights: Tensor  # Without gradient, and 0 unless the update is that of a softmax.


def normalize_updates(adapted: Tensor, initial: Tensor) -> UpdateRows:
    dtype = torch.promote_types(adapted.dtype, torch.float32)
    updates = (adapted.to(dtype) - initial.to(adapted.device)).flatten(2)
    row_squares = (updates * updates).sum(2, keepdim=True)
    task_squares = row_squares.sum(1, keepdim=True)
    floored = row_squares.add(task_squares, alpha=_ROW_NORM_FLOOR / len(initial))
    inverse_norms, task_squares = floored.add_(1e-12).rsqrt(), task_squares.detach()
    is_softmax = is_softmax_update(updates.detach(), task_squares, adapted)
    task_weights = is_softmax * task_squares / (task_squares + _HALF_WEIGHT_SQUARED_NORM)
    return UpdateRows(updates * inverse_norms, inverse_norms, task_weights)


def compute_overlaps(rows: UpdateRows, earlier_rows: Tensor) -> Tensor:
    """For each task, return the cross-entropy of telling its rows apart by direction, plus their
    mean squared cosine with `earlier_rows`, which come from `scale_for_mean`."""
    directions = rows.directions
    with disable_autocast(directions.device):
        logits = _INVERSE_TEMPERATURE * torch.bmm(directions, directions.mT)
        within = logits.log_softmax(2).diagonal(0, 1, 2)
        across = (directions @ earlier_rows.T).square().sum(2)
    by_row = torch.sub(_ACROSS_WEIGHT * across, within, alpha=_WITHIN_WEIGHT)
    return by_row.mean(1) * rows.task_weights.flatten()


def compute_overlap_gradients(rows: UpdateRows, earlier_rows: Tensor, factor: Tensor) -> Tensor:
    """Return `factor` times the gradient of `compute_overlaps` at the updates.

    A hook computes this for each task, and autograd would take about twice as many operators.
    """
    directions, inverse_norms, task_weights = rows
    class_count, flat = directions.shape[1], directions.flatten(0, 1)
    within = _WITHIN_WEIGHT * _INVERSE_TEMPERATURE / class_count
    across = 2 * _ACROSS_WEIGHT / class_count
    with disable_autocast(directions.device):
        softmax = torch.bmm(directions, directions.mT).mul_(_INVERSE_TEMPERATURE).softmax(2)
        gradients = flat.addmm(flat @ earlier_rows.T, earlier_rows, beta=-2 * within, alpha=across)
        gradients = gradients.view_as(directions).baddbmm(
            softmax + softmax.mT, directions, alpha=within
        )
    gradients = gradients * inverse_norms
    # The chain rule through `inverse_norms`, in which the floor couples a task's rows.
    radial = (gradients * directions).sum(2, keepdim=True) * inverse_norms
    radial = radial.add(radial.sum(1, keepdim=True), alpha=_ROW_NORM_FLOOR / class_count)
    return gradients.addcmul(directions, radial / inverse_norms, value=-1) * (task_weights * factor)


def scale_for_mean(rows: Tensor) -> Tensor:
    """Scale unit and zero `rows` so that a sum of squared products with them is a mean."""
    norm: Tensor = torch.linalg.vector_norm(rows)
    return rows / norm.clamp_min(1)


class RowMemory(Stateful):
    """The last `size` update rows from before the model changed, so that calls can be repeated.

    `earlier` holds those. `latest` replaces them once the output matrix has a norm other than
    `length`. Rows of zeros fill the unused capacity.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        if isinstance(size, bool) or not isinstance(size, int) or size < 0:
            raise ValueError(f"memory is {size!r}. Pass a number of rows, or 0 for none.")
        self.size = size

    def set_state(self, state: dict[str, Tensor]) -> None:
        # A captured CUDA graph still reads the tensors, so they are cleared and not dropped.
        super().set_state(state or {name: torch.zeros_like(t) for name, t in self.tensors.items()})

    def get_rows(self, initial: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows for the model whose output matrix is `initial`, and its norm."""
        dtype = torch.promote_types(initial.dtype, torch.float32)
        norm = torch.linalg.vector_norm(initial.detach(), dtype=dtype)
        shape, stored = (self.size, initial.numel() // len(initial)), self.tensors
        if "latest" not in stored or stored["latest"].shape != shape:
            return norm.new_zeros(shape), norm
        last_norm, earlier, latest = (stored[n].to(norm) for n in ("length", "earlier", "latest"))
        # A layer that the loop holds at zero has the same norm at every step.
        return torch.where((norm == last_norm).logical_and(norm), earlier, latest), norm

    def add_rows(self, batch: Batch, rows: UpdateRows, earlier: Tensor, norm: Tensor) -> None:
        """`earlier` and `norm` come from `get_rows`. Without gradient mode, nothing is stored."""
        if self.size and torch.is_grad_enabled():
            valid_rows = torch.where(rows.task_weights > 0, rows.directions.detach(), 0)
            latest = batch.collect_newest_rows(valid_rows.flatten(0, 1), earlier)
            self.store_tensors({"length": norm, "earlier": earlier, "latest": latest})
