"""Several regularizers as one."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from mer_plugin._base import Regularizer
from mer_plugin._tasks.inputs import InitialParameters, Parameters, TaskInputs


class Composite(Regularizer):
    """Apply regularizers in the given order, and add their penalties.

    Attributes:
        parts: The regularizers.
    """

    def __init__(self, *parts: Regularizer) -> None:
        super().__init__()
        if not parts or not all(isinstance(part, Regularizer) for part in parts):
            raise TypeError(f"parts is {parts!r}. Pass one or more Regularizer instances.")
        self.parts: Any = nn.ModuleList(parts)

    def prepare_head(self, head: nn.Module, *, inner_lr: float, inner_steps: int = 1) -> nn.Module:
        for part in self.parts:
            head = part.prepare_head(head, inner_lr=inner_lr, inner_steps=inner_steps)
        return head

    def transform_episode(
        self, support_x: Any, support_y: Any, query_x: Any, query_y: Any, *, batched: bool = False
    ) -> tuple[Any, Any, Any, Any]:
        episode = support_x, support_y, query_x, query_y
        for part in self.parts:
            episode = part.transform_episode(*episode, batched=batched)
        return episode

    def forward(
        self,
        tasks: TaskInputs,
        embeddings: TaskInputs | None = None,
        *,
        initial: Parameters | InitialParameters | None = None,
    ) -> Tensor:
        tasks, embeddings = _materialize(tasks), _materialize(embeddings)
        first, *others = (part(tasks, embeddings, initial=initial) for part in self.parts)
        penalty: Tensor = sum(others, first)
        return penalty

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def required_methods(self) -> frozenset[str]:
        return frozenset().union(*(part.required_methods for part in self.parts))

    @property
    def called_methods(self) -> frozenset[str]:
        return frozenset().union(*(part.called_methods for part in self.parts))

    @property
    def statistics(self) -> dict[str, float]:
        """The parts' metrics. `penalty` is the sum of their penalties."""
        by_part = [part.statistics for part in self.parts]
        merged = {key: value for metrics in by_part for key, value in metrics.items()}
        penalties = [metrics["penalty"] for metrics in by_part if "penalty" in metrics]
        return merged | {"penalty": sum(penalties)} if penalties else merged


def _materialize(tasks: Any) -> Any:
    """Turn an iterator into a list, since every part reads the tasks."""
    return list(tasks) if isinstance(tasks, Iterator) else tasks
