"""The hook for learn2learn, and helpers for its task sets."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from learn2learn.algorithms import GBML, MAML, MetaSGD
from learn2learn.data import DataDescription
from torch import Tensor

import mer_plugin
from mer_plugin.adapters._data import Encoder, compute_mean_embeddings, group_classes_by_label


class MERHook(mer_plugin.MERHook):
    """`mer_plugin.MERHook` for `MAML`, `MetaSGD` and `GBML`: call `loss = mer(loss, learner)`.

    For ANIL, pass the wrapped head as the model.
    """

    cut_off_remedy = "Make each learner with clone() on the model given to the hook"

    def unwrap(self, model: Any) -> Any:
        # The wrappers also hold learned rates and transforms, which are no part of a task.
        return model.module if isinstance(model, MAML | MetaSGD | GBML) else model


class FixedLabels:
    """A task transform under which the i-th class always has the label i mod `ways`.

    It draws, loads and labels the examples, in label order, so it takes the place of `NWays`,
    `KShots`, `LoadData` and `RemapLabels`: `Taskset(data, [FixedLabels(data, 5, 2)])`.

    Args:
        dataset: A `learn2learn.data.MetaDataset`.
        ways: The classes in a task.
        examples: The examples of each class, support and query together.
    """

    def __init__(self, dataset: Any, ways: int, examples: int) -> None:
        self.dataset, self.examples = dataset, examples
        self._choices = group_classes_by_label(sorted(dataset.labels), ways)
        for name in dataset.labels:
            if (size := len(dataset.labels_to_indices[name])) < examples:
                raise ValueError(f"Class {name!r} has {size} examples. Ask for at most that many.")

    def __call__(self, description: list[Any] | None) -> list[Any]:
        if description is not None:
            raise ValueError("FixedLabels chooses the classes, so it must be the first transform.")
        task = []
        for label, classes in enumerate(self._choices):
            indices = self.dataset.labels_to_indices[random.choice(classes)]
            for index in random.sample(indices, self.examples):
                task.append(DataDescription(index))
                task[-1].transforms.append(partial(self._load, label))
        return task

    def _load(self, label: int, index: int) -> tuple[Any, int]:
        return self.dataset[index][0], label


def task_embedding(support: Sequence[Tensor], encoder: Encoder | None = None) -> Tensor:
    """The embedding of one task, from its support set `(inputs, labels)`.

    It is the mean input, or the mean of `encoder`'s features; for regression, the mean target too.
    """
    inputs, targets = support
    return compute_mean_embeddings(inputs[None], targets[None], encoder)[0]
