"""The hook for torchmeta, helpers for its data sets, and a patch that makes it import."""

import pickle
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

from torch import Tensor

import mer_plugin
from mer_plugin.adapters._data import Encoder, compute_mean_embeddings, group_classes_by_label


class MERHook(mer_plugin.MERHook):
    """`mer_plugin.MERHook` for torchmeta: call `loss = mer(loss, params)`."""

    cut_off_remedy = "Pass what gradient_update_parameters returns for the model given to the hook"


@cache
def patch() -> None:
    """Make torchmeta 1.8 work with current torch and torchvision, in DataLoader workers too.

    Call it before the first `import torchmeta`.
    """
    from torchvision.datasets import utils

    # Only torchmeta's own Google Drive download needs the two names, and torchvision's replaces it.
    with mock.patch.multiple(
        utils, create=True, _get_confirm_token=None, _save_response_content=None
    ):
        torchmeta = import_module("torchmeta")
    for name, module in list(sys.modules.items()):
        if name.startswith("torchmeta.") and hasattr(module, "download_file_from_google_drive"):
            vars(module)["download_file_from_google_drive"] = utils.download_file_from_google_drive
    data = torchmeta.utils.data
    data.SubsetTask.__getitems__ = lambda task, indices: [task[i] for i in indices]
    # A DataLoader worker is a new interpreter, which unpickles the data set before anything else.
    for dataset_class in data.MetaDataset, data.ClassDataset, data.Dataset:
        dataset_class.__reduce__ = _reduce_dataset


def _reduce_dataset(dataset: object) -> tuple[Any, ...]:
    """Pickle the class separately, so that unpickling imports torchmeta only after `patch`."""
    return _create_dataset, (pickle.dumps(type(dataset)),), dataset.__getstate__()


def _create_dataset(pickled_class: bytes) -> object:
    patch()
    return object.__new__(pickle.loads(pickled_class))


def task_embeddings(
    batch: Mapping[str, Sequence[Tensor]], encoder: Encoder | None = None
) -> Tensor:
    """One embedding a task, `[tasks, size]`, from a `BatchMetaDataLoader` batch.

    It is the mean support input, or the mean of `encoder`'s features; for regression, the mean
    target too.
    """
    support = batch.get("train", batch.get("support")) if isinstance(batch, Mapping) else None
    if support is None:
        raise ValueError("The batch has no 'train' split. Wrap the data set in ClassSplitter.")
    return compute_mean_embeddings(support[0], support[1], encoder)


def fix_labels(dataset: Any) -> Any:
    """Make class i of a `CombinationMetaDataset` always have the label i mod ways.

    Like torchmeta's own transforms, this changes `dataset` and returns it. It takes the place of
    `Categorical`, and works before or after `ClassSplitter`.
    """
    from torchvision.transforms import Compose

    if not hasattr(dataset, "num_classes_per_task"):
        raise TypeError(
            f"{type(dataset).__name__} has no classes to label. Pass a CombinationMetaDataset."
        )
    transforms = [
        _FixedLabels(dataset.dataset, dataset.num_classes_per_task),
        dataset.dataset_transform,
    ]
    dataset.dataset_transform = Compose([t for t in transforms if t is not None])
    return dataset


class _FixedLabels:
    """Swaps each class of a task for a neighbour whose label is its position."""

    def __init__(self, classes: Any, ways: int) -> None:
        self.classes = classes
        self.choices = group_classes_by_label(range(len(classes)), ways)

    def __call__(self, task: Any) -> Any:
        ways, parts = len(self.choices), []
        for label, (drawn, choices) in enumerate(zip(task.index, self.choices, strict=True)):
            parts.append(self.classes[choices[drawn // ways % len(choices)]])
            parts[-1].target_transform_append(lambda _, label=label: label)
        return type(task)(parts, ways)
