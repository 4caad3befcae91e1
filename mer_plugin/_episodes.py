"""Episodes, and the changes of labels that make them mutually exclusive."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from mer_plugin._labels import IGNORE_INDEX, LabelFormat
from mer_plugin._torch.modes import get_accumulation_dtype, move_to_device


class Episode(NamedTuple):
    """One task's data, or a batch of tasks stacked on dimension 0."""

    support_x: Tensor
    support_y: Tensor
    query_x: Tensor
    query_y: Tensor


def shuffle_labels(
    support_y: Tensor, query_y: Tensor, ways: int, *, generator: Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Apply one random permutation of the classes to each episode (Rajendran et al. 2020).

    The check of the labels' range synchronizes with their device. The regularizer `shuffle` does
    not, and takes more forms of label.

    Args:
        support_y: Class indices below `ways`, `[examples]` or `[tasks, examples]`.
        query_y: The same for the query set, which gets the same permutation.
        ways: The number of classes.
        generator: A CPU generator. The default is torch's global one.
    """
    if support_y.is_floating_point() or query_y.is_floating_point():
        raise TypeError(
            "shuffle_labels needs integer class indices, but got floating-point labels. "
            "Use offset_labels for regression, and argmax for one-hot labels."
        )
    _require_equal_shapes(support_y.shape[:-1], query_y.shape[:-1], support_y, query_y)
    labels = torch.cat([support_y, query_y], -1).long()
    is_class = labels != IGNORE_INDEX
    if (is_class & ((labels < 0) | (labels >= ways))).any():
        raise ValueError(
            f"Labels must lie between 0 and {ways - 1}. Pass the number of classes as ways."
        )
    permutations = _draw_permutations((*labels.shape[:-1], ways), labels.device, generator)
    labels = permutations.gather(-1, labels.clamp_min(0)).where(is_class, labels)
    support, query = labels.tensor_split([support_y.shape[-1]], -1)
    return _reshape_like(support, support_y), _reshape_like(query, query_y)


def permute_classes(
    support_y: Tensor,
    query_y: Tensor,
    label_format: LabelFormat,
    *,
    batched: bool,
    generator: Generator | None,
) -> tuple[Tensor, Tensor]:
    """Permute each task's own classes at random, without synchronizing with the device."""
    task_count = get_task_count(support_y, query_y, batched)
    if (class_dim := label_format.class_dim) is not None:
        class_count = support_y.shape[class_dim]
        permutations = _draw_permutations((task_count, class_count), support_y.device, generator)
        shape = [task_count] + [1] * (support_y.ndim - 1)
        shape[class_dim] = class_count
        index = permutations.view(shape)
        support, query = (y.take_along_dim(index, class_dim) for y in (support_y, query_y))
        return support, query
    rows = [y.reshape(task_count, -1) for y in (support_y, query_y)]
    labels = _permute_values(torch.cat(rows, 1), label_format, generator)
    support, query = labels.tensor_split([rows[0].shape[1]], 1)
    return _reshape_like(support, support_y), _reshape_like(query, query_y)


def offset_labels(
    support_y: Tensor,
    query_y: Tensor,
    scale: float = 2.0,
    *,
    batched: bool | None = None,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Add one offset from U(-scale, scale) an episode and output (Rajendran et al. 2020).

    Integer targets become floating-point. NaN and -100 stay as they are.

    Args:
        support_y: Targets, `[examples]` or `[examples, ..., outputs]`, with `batched` after a
            dimension of tasks. Dimensions such as a forecast's horizon share their offset.
        query_y: The same for the query set, which gets the same offset.
        scale: The largest offset, in the targets' unit.
        batched: Whether dimension 0 counts tasks. By default it does from 3 dimensions up.
        generator: A CPU generator. The default is torch's global one.
    """
    batched = support_y.ndim > 2 if batched is None else batched
    shape, query_shape = (_get_offset_shape(y, batched) for y in (support_y, query_y))
    _require_equal_shapes(shape, query_shape, support_y, query_y)
    offset = torch.empty(shape, device="cpu").uniform_(-scale, scale, generator=generator)
    offset = move_to_device(offset.to(torch.result_type(support_y, 1.0)), support_y.device)
    support, query = (torch.where(y == IGNORE_INDEX, y, y + offset) for y in (support_y, query_y))
    return support, query


def get_task_count(support: Tensor, query: Tensor, batched: bool) -> int:
    """Return the number of tasks, after checking that both sets have it."""
    if not isinstance(support, Tensor) or not isinstance(query, Tensor):
        raise TypeError(
            f"The episode has a {type(support).__name__} and a {type(query).__name__} where this "
            "regularizer needs two tensors. Convert them with torch.as_tensor."
        )
    if support.ndim != query.ndim or support.ndim <= batched:
        raise ValueError(
            f"The support set has shape {tuple(support.shape)} and the query set "
            f"{tuple(query.shape)}. Both must be [{'tasks, ' * batched}examples, ...]."
        )
    _require_equal_shapes(support.shape[:batched], query.shape[:batched], support, query)
    return len(support) if batched else 1


def _draw_permutations(
    shape: tuple[int, ...], device: torch.device, generator: Generator | None
) -> Tensor:
    return move_to_device(torch.rand(shape, generator=generator, device="cpu").argsort(-1), device)


def _permute_values(
    labels: Tensor, label_format: LabelFormat, generator: Generator | None
) -> Tensor:
    """Permute the distinct class values within each row of `[tasks, labels]`."""
    labels = labels.to(get_accumulation_dtype(labels.device))
    is_class = label_format.find_class_values(labels)
    values = labels.where(is_class, -torch.inf)
    ordered = values.sort(1).values
    # Mark each class's first occurrence. Ignored values differ by NaN, so that none is marked.
    is_first = ordered.diff(prepend=ordered.new_full((len(ordered), 1), -torch.inf)) > 0
    keys = torch.rand(labels.shape, generator=generator, device="cpu")
    order = move_to_device(keys, labels.device).sub_(is_first.to(keys.dtype)).argsort(1)
    class_ranks = is_first.cumsum(1).gather(1, torch.searchsorted(ordered, values)).sub_(1)
    return ordered.gather(1, order.gather(1, class_ranks.clamp_min_(0))).where(is_class, labels)


def _reshape_like(labels: Tensor, original: Tensor) -> Tensor:
    return labels.reshape(original.shape).to(original.dtype).contiguous()


def _get_offset_shape(targets: Tensor, batched: bool) -> tuple[int, ...]:
    has_outputs = targets.ndim > batched + 1
    kept_dims = [0] * batched + [targets.ndim - 1] * has_outputs
    return tuple(size if dim in kept_dims else 1 for dim, size in enumerate(targets.shape))


def _require_equal_shapes(
    first: tuple[int, ...], second: tuple[int, ...], support: Tensor, query: Tensor
) -> None:
    if first != second:
        raise ValueError(
            f"The support set has shape {tuple(support.shape)} and the query set "
            f"{tuple(query.shape)}. They may differ only in the number of examples."
        )
