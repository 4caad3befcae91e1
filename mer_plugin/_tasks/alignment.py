"""Match each of a task's tensors to the initial parameter that it was adapted from."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mer_plugin._tasks.inputs import (
    BatchedParameter,
    TaskBatch,
    any_task_differs,
    canonicalize_names,
    format_names,
    get_first_tensor,
    get_task_shape,
)
from mer_plugin._torch import graph
from mer_plugin._torch.modes import has_values

EPISODE_HINT = (
    "Transform the episodes instead, with shuffle_labels or offset_labels, or with the regularizer "
    "'shuffle', 'offset' or 'mean-swap'."
)
_MODEL_HINT = "Pass the model that the tasks were adapted from."
_CONTEXT_HINT = f"If only a context vector adapts, there is no head to penalize. {EPISODE_HINT}"


class ParameterMatch(NamedTuple):
    """One parameter's key in a task and in `initial`."""

    task: str
    initial: str = ""
    is_replicated: bool = False  # whether a task holds one copy per device, on a leading dimension

    def read(self, columns: Mapping[str, BatchedParameter]) -> BatchedParameter:
        column = columns[self.task]
        if not self.is_replicated:
            return column
        return column.mean(1) if isinstance(column, Tensor) else [t.mean(0) for t in column]


def match_parameters(
    tasks: TaskBatch, initial: Mapping[str, Tensor], module: nn.Module | None
) -> dict[str, ParameterMatch]:
    """The matches, by the names in `initial` unless that is a list. It may hold more parameters."""
    if not initial:
        return {name: ParameterMatch(name) for name in tasks.columns}
    buffers = canonicalize_names(name for name, _ in module.named_buffers()) if module else []
    keys = [key for key in tasks.columns if key in initial or key not in buffers]
    if _is_positional(keys) or _is_positional(initial):
        sources = _match_by_position(keys, initial) or _match_by_graph(keys, tasks, initial)
        if sources is None:
            raise ValueError(
                f"A task has {len(keys)} tensors and initial has {len(initial)}. "
                "Pass the same tensors in the same order, or name both with mappings. "
                + _CONTEXT_HINT
            )
    else:
        sources = _match_by_name(keys, initial) or _match_by_graph(keys, tasks, initial)
        if sources is None:
            key = next((key for key in keys if not _match_by_name([key], initial)), keys[0])
            raise ValueError(
                f"The tasks have {key!r}, but initial has only {format_names(initial)}. "
                f"{_MODEL_HINT} {_CONTEXT_HINT}"
            )
    names = keys if _is_positional(initial) else sources
    return {
        name: ParameterMatch(key, source, _is_replicated(name, tasks.columns[key], initial[source]))
        for name, key, source in zip(names, keys, sources, strict=True)
    }


def _is_positional(names: Iterable[str]) -> bool:
    return all(name == str(index) for index, name in enumerate(names))


def _match_by_position(keys: list[str], initial: Mapping[str, Tensor]) -> list[str] | None:
    """A list holds every parameter, or each tied parameter once, or the trainable ones."""
    if len(keys) == len(initial):
        return list(initial)
    first_names = {id(tensor): name for name, tensor in reversed(list(initial.items()))}
    unique = [name for name, tensor in initial.items() if first_names[id(tensor)] == name]
    trainable = [name for name in unique if initial[name].requires_grad]
    return next((names for names in (unique, trainable) if len(names) == len(keys)), None)


def _match_by_name(keys: list[str], initial: Mapping[str, Tensor]) -> list[str] | None:
    """Equal names, or else names that differ only in a prefix, `module` parts and separators."""
    if all(key in initial for key in keys):
        return keys
    normalized = {name: _normalize_separators(name) for name in initial}
    candidates = [
        [name for name in normalized if normalized[name] == key]
        or [
            name
            for name in normalized
            if normalized[name].endswith(key) or key.endswith(normalized[name])
        ]
        for key in map(_normalize_separators, keys)
    ]
    return _get_unique_matches(candidates)


def _normalize_separators(name: str) -> str:
    return "".join(f".{part}" for part in re.split(r"[\W_]+", name) if part != "module")


def _match_by_graph(
    keys: list[str], tasks: TaskBatch, initial: Mapping[str, Tensor]
) -> list[str] | None:
    if torch.compiler.is_compiling():
        return None
    names = {
        graph.get_edge(t): name for name, t in reversed(list(initial.items())) if t.requires_grad
    }
    paths = (graph.trace_first_operands(get_first_tensor(tasks.columns[key])) for key in keys)
    return _get_unique_matches([[names[edge] for edge in path if edge in names] for path in paths])


def _get_unique_matches(candidates: list[list[str]]) -> list[str] | None:
    names = [options[0] for options in candidates if len(options) == 1]
    return names if len(set(names)) == len(candidates) else None


def _is_replicated(name: str, column: BatchedParameter, initial: Tensor) -> bool:
    shape = get_task_shape(column)
    if shape == initial.shape:
        return False
    copies = column[0]
    if shape[1:] == initial.shape and not (
        has_values(copies) and any_task_differs(copies, copies[0])
    ):
        return True
    raise ValueError(
        f"Entry {name!r} has shape {tuple(initial.shape)} in initial and {tuple(shape)} in a task. "
        f"{_MODEL_HINT}"
    )
