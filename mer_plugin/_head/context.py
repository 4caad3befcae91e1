"""The input and the result of the search for the head."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from mer_plugin._head.graph_analysis import HeadParameter
from mer_plugin._tasks.inputs import TaskBatch, any_task_differs
from mer_plugin._torch.modes import has_values


@dataclass
class GraphEvidence:
    """What the tasks' graphs have shown so far. Tasks may be routed to different heads."""

    heads: dict[str, HeadParameter] = field(default_factory=dict)
    used_names: set[str] = field(default_factory=set)
    unused_names: list[str] = field(default_factory=list)  # trainable matrices that may be heads


@dataclass
class SelectionContext:
    """What is known of the tasks and their model when the parameters are selected, by name."""

    tasks: TaskBatch
    adapted: list[dict[str, Tensor]]  # as the loop made them: per task, or one stacked item
    initial: dict[str, Tensor]  # including the parameters that the tasks lack
    solver: tuple[str, ...]
    has_explicit_solver: bool
    loss: Tensor | None  # the first task's query loss
    evidence: GraphEvidence

    @property
    def has_values(self) -> bool:
        return has_values(next(iter(self.adapted[0].values())))

    def is_adapted(self, names: Iterable[str]) -> bool:
        """Whether any task changed one of `names`, or may have. This synchronizes the device."""
        columns = self.tasks.columns
        return any(
            not self.has_values or any_task_differs(columns[name], self.initial[name])
            for name in names
            if name in columns
        )


class OutputLayer(NamedTuple):
    """The parameters that determine what a model predicts before it adapts."""

    names: tuple[str, ...]
    normalized_axes: tuple[int, ...] = ()  # each one's output axis, if the head is normalized
    is_regression: bool = False  # whether a graph shows that its outputs are not logits
    is_low_rank: bool = False  # whether they are the up-projections of a frozen network's adapters
