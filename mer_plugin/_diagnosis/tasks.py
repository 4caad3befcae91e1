"""Read episodes from the forms of task that data loaders yield."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from copy import copy
from itertools import count
from typing import Any

import torch
from torch import Tensor

from mer_plugin._episodes import Episode

_SPLIT_KEYS = ("train", "test"), ("support", "query")
_LABEL_KEYS = "labels", "label"  # of Hugging Face's collators and data sets


def read_episodes(
    source: Iterable[Any], name: str, batched: bool | None, shots: int | None
) -> Iterator[Episode]:
    """Yield the tasks of the argument `name`. Their inputs are whatever `predict` takes."""
    if hasattr(source, "task_transforms") and hasattr(source, "sample"):
        sample = source.sample  # An endless learn2learn Taskset stops after one task in a loop.
        source = (sample() for _ in count())
    try:
        items = iter(source)
    except TypeError:
        raise TypeError(
            f"{name} is a {type(source).__name__}. Pass a list, a loader or a generator of tasks."
        ) from None
    for item in items:
        parts = _unpack_item(item, name)
        parts[1::2] = labels = [convert_to_tensor(y) for y in parts[1::2]]
        is_stacked = all(
            isinstance(y, Tensor) and y.ndim > 1 and len(y) == len(labels[0]) for y in labels
        )
        if batched and not is_stacked:
            raise ValueError(
                f"With batched=True, the labels in {name} must be [tasks, examples, ...], with one "
                "number of tasks. Leave batched out for single tasks."
            )
        is_torchmeta = isinstance(item, Mapping) and isinstance(item.get("train"), tuple | list)
        is_batch = is_torchmeta and is_stacked if batched is None else batched
        for task in (_index_rows(parts, i) for i in range(len(labels[0]))) if is_batch else [parts]:
            yield Episode(*task) if len(task) == 4 else _split_by_class(task[0], task[1], shots)


def convert_to_tensor(value: Any) -> Any:
    """Return an array or a list of numbers as a tensor, and anything else unchanged."""
    with suppress(TypeError, ValueError, RuntimeError):
        return value if isinstance(value, Tensor) else torch.as_tensor(value)
    return value


def _unpack_item(item: Any, name: str) -> list[Any]:
    """Return `[inputs, labels]`, or the four parts of an episode."""
    if isinstance(item, Mapping):
        parts = next(([item[a], item[b]] for a, b in _SPLIT_KEYS if a in item and b in item), [])
        parts = [_separate_labels(part, name) for part in parts]
        description = f"the keys {list(item)}"
    else:
        parts = list(item) if isinstance(item, Iterable) else []
        description = f"a {type(item).__name__}"
        if isinstance(item, tuple | list):
            description += f" of {', '.join(type(part).__name__ for part in item)}"
    if len(parts) == 2 and all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        return [*parts[0], *parts[1]]
    is_pair = len(parts) == 2 and not isinstance(item, Mapping)
    if len(parts) == 4 or (is_pair and getattr(convert_to_tensor(parts[1]), "ndim", 0) > 0):
        return parts
    raise TypeError(
        f"Each task in {name} must be four tensors or collections of tensors (support_x, "
        "support_y, query_x, query_y), a dict with 'support' and 'query', a batch from torchmeta's "
        f"BatchMetaDataLoader, or a learn2learn task (inputs, labels). Got {description}."
    )


def _separate_labels(fields: Any, name: str) -> Any:
    """Split a tokenizer's fields into `(inputs, labels)`. A `BatchEncoding` stays one."""
    if not isinstance(fields, Mapping):
        return fields
    inputs = copy(fields) if isinstance(fields, MutableMapping) else dict(fields)
    for key in _LABEL_KEYS:
        if key in inputs:
            return inputs, inputs.pop(key)
    raise TypeError(
        f"A support or query set in {name} has the keys {list(fields)}. Put its labels under "
        "'labels', or give it as a pair (inputs, labels)."
    )


def _index_rows(data: Any, index: int | list[int]) -> Any:
    """Index dimension 0 of every tensor in `data`."""
    if isinstance(data, Mapping):
        return {key: _index_rows(value, index) for key, value in data.items()}
    if not isinstance(data, tuple | list):
        return data[index]
    if all(isinstance(text, str) for text in data):
        return data[index] if isinstance(index, int) else [data[i] for i in index]
    return getattr(data, "_make", type(data))([_index_rows(part, index) for part in data])


def _split_by_class(inputs: Any, labels: Tensor, shots: int | None) -> Episode:
    """Make each class's first examples the support set. Real targets count as one class."""
    rows = labels.reshape(len(labels), -1)
    classes = rows[:, 0].tolist()
    if rows.shape[1] > 1 or not all(float(label).is_integer() for label in classes):
        classes = [0] * len(rows)
    class_sizes, seen_counts = Counter(classes), Counter[float]()
    support: list[int] = []
    query: list[int] = []
    for index, label in enumerate(classes):
        seen_counts[label] += 1
        is_support = seen_counts[label] <= (shots or class_sizes[label] // 2)
        (support if is_support else query).append(index)
    if not support or not query:
        raise ValueError(
            f"A task of (inputs, labels) has at most {max(class_sizes.values())} examples a class, "
            f"which with shots={shots} leaves its support or query set empty. Draw more than shots."
        )
    return Episode(*_index_rows((inputs, labels), support), *_index_rows((inputs, labels), query))
