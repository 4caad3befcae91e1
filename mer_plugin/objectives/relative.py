"""Our objective, the default."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mer_plugin._geometry.batch import Batch, compute_weighted_mean
from mer_plugin._head.context import OutputLayer, SelectionContext
from mer_plugin._head.output_layer import find_output_layer
from mer_plugin._tasks.checks import require_nonnegative
from mer_plugin._tasks.inputs import get_first_tensor, stack_tasks
from mer_plugin._torch.graph import has_gradient_path
from mer_plugin._torch.modes import get_accumulation_dtype
from mer_plugin.objectives import _overlap
from mer_plugin.objectives._base import Objective, TaskTerm, omit_defaults
from mer_plugin.objectives._strength import Gate, SharedLabelTest

_DISTANCE_FLOOR = 0.3  # It bounds the gradient where the tasks coincide.
_SMOOTHING = 0.1  # It makes the penalty differentiable at a zero output layer.
_BLOCK_SIZE = 128  # A larger layer counts as several, so that each parameter is pulled as hard.
_MAX_MONITORED_SIZE = 2**16  # It bounds the gate's cost for each backbone tensor.


class _Plan(NamedTuple):
    solver: tuple[str, ...]
    layer: OutputLayer
    backbone: tuple[str, ...] = ()  # The parameters that the gate monitors.
    target_count: int = 1  # A regressor's outputs.
    overlap_matrix: str | None = None
    label_test_matrix: str | None = None


class Relative(Objective):
    """Penalize the L2 norm of the initial head, divided by the RMS distance between adapted heads.

    Args:
        wait: With `True`, the penalty has a thousandth of its strength until the tasks' adapted
            backbones are nearly equal. With `False`, it always has its full strength. The default
            is `True` in regression and with two classes. With more classes, it lowers the strength
            to a tenth if labels appear to mean the same in all tasks.
        overlap: The factor on the term that separates a classifier's classes. With 0, the penalty
            takes no gradient through the tasks.
        memory: The number of classes of earlier tasks that this term also separates them from.
    """

    needs_graphs = False
    needs_pairs = False
    needs_start = True
    default_statistics: ClassVar[Mapping[str, float]] = {"strength": 1.0, "overlap": 0.0}

    def __init__(self, wait: bool | None = None, overlap: float = 1.0, memory: int = 128) -> None:
        super().__init__()
        require_nonnegative("overlap", overlap)
        self.wait, self.overlap = wait, overlap
        self.gate, self.label_test = Gate(), SharedLabelTest()
        self.memory = _overlap.RowMemory(memory)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return omit_defaults(
            Relative, wait=self.wait, overlap=self.overlap, memory=self.memory.size
        )

    def extra_repr(self) -> str:
        return f"wait={self.wait}, overlap={self.overlap}, memory={self.memory.size}"

    def create_plan(self, context: SelectionContext) -> _Plan:
        layer = find_output_layer(context)
        solver = context.tasks.select(layer.names)
        output_count = _count_outputs(list(solver.get_matrix_shapes().values()))
        if (layer.is_regression or output_count in (1, 2)) if self.wait is None else self.wait:
            target_count = max(output_count, 1) if layer.is_regression else 1
            return _Plan(layer.names, layer, _find_backbone(context, layer), target_count)
        has_class_rows = not layer.is_regression and not any(layer.normalized_axes)
        matrix = _overlap.find_class_matrix(solver) if has_class_rows else None
        return _Plan(
            layer.names,
            layer,
            overlap_matrix=matrix if self.overlap and not layer.normalized_axes else None,
            label_test_matrix=matrix if self.wait is None else None,
        )

    def get_extra_names(self, plan: _Plan) -> tuple[str, ...]:
        return () if not plan.backbone or self.gate.final_strength else plan.backbone

    def forward(self, batch: Batch) -> Tensor:
        plan: _Plan = batch.plan
        head = _flatten_initial_head(batch, plan.layer)
        squared_norm = head.dot(head)
        batch.figures["length"] = squared_norm.detach().sqrt()
        penalty = _compute_relative_norm(batch, squared_norm, len(head))
        if plan.overlap_matrix:
            batch.figures["overlap"] = overlap = self._compute_overlap(batch, plan.overlap_matrix)
            penalty = penalty.add(overlap, alpha=self.overlap)
        if plan.backbone:
            strength = self.gate(batch, plan.backbone, plan.target_count, squared_norm.detach())
        elif plan.label_test_matrix:
            strength = self.label_test.get_strength(penalty.device)
            self.label_test.add_batch(batch, plan.label_test_matrix)
        else:
            return penalty
        if not isinstance(strength, Tensor):
            if strength == 1:
                return penalty
            strength = torch.tensor(strength, dtype=torch.float32, device="cpu")
        batch.figures["strength"] = strength
        return penalty * batch.figures["strength"]

    def create_task_term(
        self, initial: Mapping[str, Tensor], plan: _Plan, weight: float
    ) -> TaskTerm | None:
        if plan.overlap_matrix is None:
            return None
        matrix = initial[plan.overlap_matrix]
        earlier_rows = _overlap.scale_for_mean(self.memory.get_rows(matrix)[0])
        strength = self.label_test.get_strength(matrix.device) if plan.label_test_matrix else 1
        factor = earlier_rows.new_full((), weight * self.overlap) * strength

        def compute_gradients(adapted: Tensor, initial: Tensor) -> Tensor:
            rows = _overlap.normalize_updates(adapted, initial)
            return _overlap.compute_overlap_gradients(
                rows, earlier_rows.to(rows.directions), factor
            )

        return TaskTerm(plan.overlap_matrix, compute_gradients)

    def _compute_overlap(self, batch: Batch, name: str) -> Tensor:
        column, initial = batch.tasks.columns[name], batch.start[name]
        adapted = stack_tasks(column)
        if not has_gradient_path(get_first_tensor(column), initial):
            adapted, initial = adapted.detach(), initial.detach()
        rows = _overlap.normalize_updates(adapted, initial)
        earlier_rows, norm = self.memory.get_rows(initial)
        earlier_rows = earlier_rows.to(rows.directions)
        self.memory.add_rows(batch, rows, earlier_rows, norm)
        overlaps = _overlap.compute_overlaps(rows, _overlap.scale_for_mean(earlier_rows))
        return batch.mean_over_tasks(overlaps)


def _count_outputs(matrix_shapes: list[torch.Size]) -> int:
    """Return the rows of the only matrix, 1 if it has one column, and 0 for several matrices."""
    if len(matrix_shapes) != 1:
        return 0
    return 1 if matrix_shapes[0][1] == 1 else matrix_shapes[0][0]


def _find_backbone(context: SelectionContext, layer: OutputLayer) -> tuple[str, ...]:
    """Return the names for the gate to monitor, or none if the inner loop does not adapt them."""
    sizes = context.tasks.sizes
    names = tuple(n for n in sizes if n not in layer.names and sizes[n] <= _MAX_MONITORED_SIZE)
    if not names or context.is_adapted(names):
        return names
    # A head that is initialized to zero passes no gradient to the backbone yet.
    weight = max((context.initial[name] for name in layer.names), key=Tensor.numel)
    return () if weight.any() else names


def _flatten_initial_head(batch: Batch, layer: OutputLayer) -> Tensor:
    """Return the part of the layer that all tasks share, as one vector."""
    parts = [batch.start[name] for name in layer.names]
    if layer.normalized_axes:  # It cannot shrink, but with equal rows it encodes no label.
        parts = [_center_rows(*pair) for pair in zip(parts, layer.normalized_axes, strict=True)]
    head = torch.cat([part.flatten() for part in parts])
    head = head.to(get_accumulation_dtype(batch.tasks.device))
    if layer.is_low_rank:  # Adapters start at zero, so the tasks' mean shows first where they go.
        adapted = [stack_tasks(batch.tasks.columns[n]).detach().flatten(1) for n in layer.names]
        head = head - head.detach() + batch.mean_over_tasks(torch.cat(adapted, 1).to(head))
    return head


def _center_rows(part: Tensor, axis: int) -> Tensor:
    centered = part - part.mean(axis, keepdim=True)
    if part.numel() == part.shape[axis]:
        return centered
    # Halve the gradient along the matrix: one of small norm takes inner steps that can diverge.
    norm: Tensor = part.norm()
    return centered * (norm.detach() / norm).sqrt()


def _compute_relative_norm(batch: Batch, squared_norm: Tensor, parameter_count: int) -> Tensor:
    """Return the first term of the penalty, which is 0 for a batch without a pair of tasks."""
    if batch.has_embeddings:
        pair_weights = batch.embedding_distances
        squared_distance = compute_weighted_mean(batch.distances.square(), pair_weights)
        has_pairs: Tensor | bool = (pair_weights != 0).any()
    else:
        squared_distance, has_pairs = batch.spread()
    block_count = max(1, parameter_count / _BLOCK_SIZE)
    ratio = squared_norm / (squared_distance + block_count * _DISTANCE_FLOOR**2)
    smoothing = _SMOOTHING / math.sqrt(block_count)
    # Adapters have many parameters, and the network needs them all to adapt.
    factor = 1 if batch.plan.layer.is_low_rank else block_count
    penalty = ((ratio + smoothing * smoothing).sqrt() - smoothing) * factor
    return penalty if has_pairs is True else penalty * has_pairs
