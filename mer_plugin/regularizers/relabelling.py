"""The label augmentations of Rajendran, Irpan and Jang (2020)."""

from typing import Any, Literal

from torch import Tensor

from mer_plugin._base import Regularizer
from mer_plugin._episodes import get_task_count, offset_labels, permute_classes
from mer_plugin._labels import LabelFormat, read_label_format
from mer_plugin._tasks.checks import require_nonnegative
from mer_plugin.regularizers._random_state import RandomState

_LABEL_FORMATS = {"indices": LabelFormat(), "multi-hot": LabelFormat(class_dim=-1)}


class Shuffle(Regularizer):
    """Apply one random permutation to the classes of each task, in its support and query set.

    Negative indices such as -100, the index 255 and NaN stay as they are.

    Args:
        label_format: `"indices"` if each value names a class, or `"multi-hot"` if the last
            dimension has one entry a class. By default the first episode shows which.
    """

    registered_name = "shuffle"

    def __init__(self, label_format: Literal["indices", "multi-hot"] | None = None) -> None:
        super().__init__()
        if label_format not in (None, *_LABEL_FORMATS):
            raise ValueError(f"label_format is {label_format!r}. Pass 'indices' or 'multi-hot'.")
        self.label_format = label_format
        self.random_state = RandomState(self.registered_name)
        self._format = None if label_format is None else _LABEL_FORMATS[label_format]

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"label_format": self.label_format}

    def transform_episode(
        self, support_x: Any, support_y: Any, query_x: Any, query_y: Any, *, batched: bool = False
    ) -> tuple[Any, Tensor, Any, Tensor]:
        if self._format is None:
            get_task_count(support_y, query_y, batched)
            examples = [labels.flatten(0, int(batched)) for labels in (support_y, query_y)]
            self._format = read_label_format(examples)
        support_y, query_y = permute_classes(
            support_y, query_y, self._format, batched=batched, generator=self.random_state.generator
        )
        return support_x, support_y, query_x, query_y


class Offset(Regularizer):
    """Add one random offset to the targets of each task and output, as `offset_labels` does.

    Args:
        weight: The largest offset, in the targets' unit. The default suits standardized targets.
    """

    registered_name = "offset"

    def __init__(self, weight: float = 2.0) -> None:
        super().__init__()
        require_nonnegative("weight", weight)
        self.weight = weight
        self.random_state = RandomState(self.registered_name)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"weight": self.weight}

    def transform_episode(
        self, support_x: Any, support_y: Any, query_x: Any, query_y: Any, *, batched: bool = False
    ) -> tuple[Any, Tensor, Any, Tensor]:
        get_task_count(support_y, query_y, batched)
        support_y, query_y = offset_labels(
            support_y, query_y, self.weight, batched=batched, generator=self.random_state.generator
        )
        return support_x, support_y, query_x, query_y
