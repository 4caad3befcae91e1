"""Read how a tensor of class labels encodes its classes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

type ProblemType = Literal["classification", "regression"]
PROBLEM_TYPES = ("classification", "regression")

IGNORE_INDEX = -100  # torch's default in cross_entropy
VOID_INDEX = 255  # the usual label of unannotated pixels
_SUM_TOLERANCE = 0.01  # for probabilities that were rounded to half precision


class LabelFormat(NamedTuple):
    """The encoding of class labels.

    Attributes:
        class_dim: The dimension with one entry a class, counted from the end, for one-hot,
            smoothed and multi-hot labels. `None` if each value names a class.
        min_class: The lowest value that names a class: -1 for labels of -1 and 1, and otherwise 0.
        has_void: Whether 255 marks an ignored label, as opposed to naming a class.
    """

    class_dim: int | None = None
    min_class: int = 0
    has_void: bool = True

    def find_class_values(self, labels: Tensor) -> Tensor:
        """Return the mask of the values that are not ignored. NaN is ignored."""
        return (labels >= self.min_class) & ((labels != VOID_INDEX) | (not self.has_void))


def require_problem_type(problem_type: object) -> None:
    if problem_type not in PROBLEM_TYPES:
        raise ValueError(
            f"problem_type is {problem_type!r}. Pass problem_type='classification' for class "
            "labels, or problem_type='regression' for real-valued targets."
        )


def read_label_format(labels: Sequence[Tensor]) -> LabelFormat:
    """Return the format that class labels have by torch's conventions. This reads their values.

    Args:
        labels: Tensors with one example's labels at each index of dimension 0.

    Raises:
        ValueError: The labels are not classes, or two formats fit them.
    """
    values = read_values(labels)
    is_float, example_dim_count = labels[0].is_floating_point(), labels[0].ndim - 1
    if (class_dim := find_class_dim(labels)) is not None:
        return LabelFormat(class_dim)
    if len(values) > 2 and not all(value.is_integer() for value in values):
        raise ValueError(
            "The labels are neither class indices nor one probability or indicator a class. "
            "For real-valued targets, use 'offset' in place of 'shuffle'."
        )
    is_binary = len(values) <= 2 and all(0 <= value <= 1 for value in values)
    has_columns = example_dim_count > 0 and _have_equal_widths(labels, -1)
    if is_binary and has_columns and is_float and example_dim_count == 1:
        return LabelFormat(-1)  # binary_cross_entropy's multi-label targets
    is_tagged = any((y == IGNORE_INDEX).any() for y in labels)
    if is_binary and has_columns and not is_tagged and (is_float or example_dim_count == 1):
        raise ValueError(
            f"Binary labels of shape {tuple(labels[0].shape)} may be multi-hot rows, or the class "
            "index of each token or pixel. Use 'shuffle:label_format=multi-hot' or "
            "'shuffle:label_format=indices'."
        )
    return LabelFormat(min_class=-1 if values == {-1, 1} else 0)


def find_class_dim(labels: Sequence[Tensor]) -> int | None:
    """Return the dimension along which the labels are class probabilities, if there is one."""
    dims = (-1, 1 - labels[0].ndim) if labels[0].ndim > 1 else ()
    fractions = {dim: _measure_distributions(labels, dim) for dim in dims}
    return max((dim for dim in dims if fractions[dim]), key=fractions.__getitem__, default=None)


def count_classes(labels: object) -> int:
    """Return the number of classes that occur in one set's labels, and 0 for other labels."""
    if not isinstance(labels, Tensor):
        return 0
    if (class_dim := find_class_dim([labels])) is not None:
        return len(copy_to_host(labels).argmax(class_dim).unique())
    values = read_values([labels])
    return sum(value >= 0 for value in values) if all(v.is_integer() for v in values) else 0


def copy_to_host(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64 on the CPU. It is moved first, since MPS has no float64."""
    return tensor.detach().cpu().double()


def read_values(labels: Sequence[Tensor]) -> set[float]:
    """Return the distinct values, without NaN and the two indices that are always ignored."""
    values = torch.cat([copy_to_host(y).flatten() for y in labels])
    return set(values[~values.isnan()].unique().tolist()) - {IGNORE_INDEX, VOID_INDEX}


def _have_equal_widths(labels: Sequence[Tensor], dim: int) -> bool:
    return all(y.shape[dim] == labels[0].shape[dim] > 1 for y in labels)


def _measure_distributions(labels: Sequence[Tensor], class_dim: int) -> float:
    """Return the fraction of sums along `class_dim` that are 1, or 0 unless the rest is padding."""
    if not _have_equal_widths(labels, class_dim) or any((y < 0).any() for y in labels):
        return 0
    sums = torch.cat([copy_to_host(y).sum(class_dim).flatten() for y in labels])
    is_one = (sums - 1).abs() < _SUM_TOLERANCE
    is_padding = (sums == 0) & labels[0].is_floating_point()
    return float(is_one.double().mean() * (is_one | is_padding).all())
