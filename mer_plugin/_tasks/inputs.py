"""One representation for every form in which tasks, embeddings and initial parameters arrive."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mer_plugin._torch.modes import move_to_device

Parameters = nn.Module | Mapping[str, Tensor] | Tensor | Iterable[Tensor]
TaskInputs = Tensor | Mapping[str, Tensor] | Iterable[Parameters]
BatchedParameter = Tensor | Sequence[Tensor]
"""One parameter across tasks: stacked on dimension 0, or one tensor per task."""

_WRAPPER_PREFIXES = re.compile(r"^(?:(?:module|_orig_mod)\.)+")


def canonicalize_name(name: str) -> str:
    """`name` without the prefixes that learn2learn, DDP and `torch.compile` add."""
    return _WRAPPER_PREFIXES.sub("", name)


def format_names(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def get_first_tensor(column: BatchedParameter) -> Tensor:
    """A tensor with the column's dtype, device and graph."""
    return column if isinstance(column, Tensor) else column[0]


def stack_tasks(column: BatchedParameter) -> Tensor:
    return column if isinstance(column, Tensor) else torch.stack(list(column))


def get_task_shape(column: BatchedParameter) -> torch.Size:
    """The shape of one task's tensor."""
    return column.shape[1:] if isinstance(column, Tensor) else column[0].shape


def any_task_differs(column: BatchedParameter, reference: Tensor) -> bool:
    """Whether any task's tensor differs from `reference`. This synchronizes the device."""
    return not all(torch.equal(tensor, reference.to(tensor)) for tensor in column)


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """The same values, with `factor` times the gradient."""
    return tensor.add(tensor - tensor.detach(), alpha=factor - 1)


class InitialParameters(NamedTuple):
    """The parameters that tasks were adapted from, and their model if it was given."""

    tensors: dict[str, Tensor]
    module: nn.Module | None


class TaskBatch:
    """A batch of tasks, by parameter name. `module` is an instance of their model, if known."""

    def __init__(
        self, columns: dict[str, BatchedParameter], count: int, module: nn.Module | None = None
    ) -> None:
        self.columns, self.count, self.module = columns, count, module
        self.is_stacked = isinstance(next(iter(columns.values())), Tensor)
        samples: list[Any] = [c if self.is_stacked else c[0] for c in columns.values()]
        shapes = [t.shape[1:] for t in samples] if self.is_stacked else [t.shape for t in samples]
        self.shapes: dict[str, torch.Size] = dict(zip(columns, shapes, strict=True))
        self.sizes = {name: shape.numel() for name, shape in self.shapes.items()}
        self.width = sum(self.sizes.values())
        self.device: torch.device = samples[0].device
        is_double = torch.float64 in [tensor.dtype for tensor in samples]
        self.dtype = torch.float64 if is_double else torch.float32

    def get_tensors(self) -> list[Tensor]:
        columns: list[Any] = list(self.columns.values())
        return columns if self.is_stacked else [tensor for column in columns for tensor in column]

    def get_rows(self) -> list[dict[str, Tensor]]:
        """The tensors by name: one mapping per task, or a single one with the stacked tensors."""
        tensors, row_count = self.get_tensors(), 1 if self.is_stacked else self.count
        rows = (tensors[index::row_count] for index in range(row_count))
        return [dict(zip(self.columns, row, strict=True)) for row in rows]

    def get_matrix_shapes(self) -> dict[str, torch.Size]:
        """The shapes that have two dimensions or more, by name."""
        return {name: shape for name, shape in self.shapes.items() if len(shape) > 1}

    def create_builder(self) -> Callable[[Sequence[Tensor]], "TaskBatch"]:
        """The inverse of `get_tensors()`, which holds no reference to the tensors."""
        names, count, is_stacked = list(self.columns), self.count, self.is_stacked

        def build(tensors: Sequence[Tensor]) -> TaskBatch:
            columns: dict[str, BatchedParameter] = {
                name: tensors[i] if is_stacked else tensors[i * count : (i + 1) * count]
                for i, name in enumerate(names)
            }
            return TaskBatch(columns, count)

        return build

    def select(self, names: Iterable[str]) -> "TaskBatch":
        return self.with_parameters({name: self.columns[name] for name in names})

    def with_parameters(self, columns: dict[str, BatchedParameter]) -> "TaskBatch":
        is_same = not torch.compiler.is_compiling() and list(columns) == list(self.columns)
        is_same = is_same and all(column is self.columns[n] for n, column in columns.items())
        return self if is_same else TaskBatch(columns, self.count, self.module)

    def detach(self) -> "TaskBatch":
        return self.create_builder()([tensor.detach() for tensor in self.get_tensors()])

    def select_tasks(self, indices: Tensor) -> "TaskBatch":
        """The tasks at `indices`, a CPU tensor."""
        index_list = indices.tolist()
        columns: dict[str, BatchedParameter] = {
            name: column.index_select(0, move_to_device(indices, column.device))
            if isinstance(column, Tensor)
            else [column[index] for index in index_list]
            for name, column in self.columns.items()
        }
        return TaskBatch(columns, len(index_list))


def _get_fast_weight(parameter: Tensor) -> Tensor:
    """Some loops keep each adapted tensor on its parameter, as `fast`."""
    fast: Tensor | None = getattr(parameter, "fast", None)
    return parameter if fast is None else fast


def read_subset(item: Parameters, names: Iterable[str], argument_name: str) -> dict[str, Tensor]:
    """`read_named`, or at least `names` of it, without traversing a whole module."""
    if isinstance(item, nn.Module):
        with suppress(AttributeError):
            return {name: _get_fast_weight(attrgetter(name)(item)) for name in names}
    return read_named(item, argument_name)


def read_named(item: Parameters, argument_name: str) -> dict[str, Tensor]:
    if isinstance(item, Tensor):
        return {"0": item}
    named: dict[str, Tensor]
    if isinstance(item, nn.Module):
        named = {name: _get_fast_weight(parameter) for name, parameter in item.named_parameters()}
    elif isinstance(item, Mapping):
        named = {str(name): value for name, value in item.items()}
    elif isinstance(item, Iterable):
        named = {str(index): value for index, value in enumerate(item)}
    else:
        raise TypeError(
            f"{argument_name} is a {type(item).__name__}. "
            "Pass a module, a mapping of names to tensors, a tensor or a list of tensors."
        )
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{argument_name} holds a {type(value).__name__} at {name!r}. "
                "Pass torch tensors only."
            )
    if not named:
        raise ValueError(f"{argument_name} holds no tensors. Pass its parameters or its summary.")
    return named


def canonicalize_names(names: Iterable[str]) -> list[str]:
    """The canonical names, or the original ones if two would collide."""
    original = list(names)
    canonical = [canonicalize_name(name) for name in original]
    return canonical if len(set(canonical)) == len(canonical) else original


def read_tasks(batch: TaskInputs, argument_name: str = "tasks") -> TaskBatch:
    if isinstance(batch, (Tensor, Mapping)):
        return _read_stacked(read_named(batch, argument_name), argument_name)
    if not isinstance(batch, Iterable) or isinstance(batch, nn.Sequential):
        raise TypeError(
            f"{argument_name} is a single {type(batch).__name__}. "
            "Pass a list with one item per task, or a tensor or mapping stacked on dimension 0."
        )
    items = list(batch)
    if not items:
        raise ValueError(f"{argument_name} is empty. Pass one item per task.")
    module = items[0] if isinstance(items[0], nn.Module) else None
    if module is not None and len(items) > 1 and all(item is module for item in items):
        raise ValueError(
            f"Every item of {argument_name} is the same module, so it holds the last task at most. "
            "After each task's inner loop, collect its adapted tensors in a list or a dict, "
            "or pass the module to a MERHook."
        )
    return _join_tasks(
        [read_named(item, f"{argument_name}[{i}]") for i, item in enumerate(items)],
        argument_name,
        module,
    )


def _join_tasks(
    rows: Sequence[dict[str, Tensor]], argument_name: str, module: nn.Module | None = None
) -> TaskBatch:
    """One column per name, from one mapping per task."""
    first = rows[0]
    for i, row in enumerate(rows):
        if row.keys() != first.keys():
            raise ValueError(
                f"{argument_name}[{i}] and {argument_name}[0] differ in these entries: "
                f"{format_names(sorted(row.keys() ^ first.keys()))}. Use the same names."
            )
    columns: dict[str, BatchedParameter] = {}
    for name, canonical in zip(first, canonicalize_names(first), strict=True):
        columns[canonical] = column = [row[name] for row in rows]
        shape = column[0].shape
        for i, tensor in enumerate(column):
            if tensor.shape != shape:
                raise ValueError(
                    f"Entry {canonical!r} has shape {tuple(tensor.shape)} in {argument_name}[{i}] "
                    f"and {tuple(shape)} in {argument_name}[0]. Give every task the same shapes; "
                    "tensors already stacked over tasks go in a mapping, not a list."
                )
    return TaskBatch(columns, len(rows), module)


def _read_stacked(named: dict[str, Tensor], argument_name: str) -> TaskBatch:
    counts = [tensor.shape[0] if tensor.ndim else 0 for tensor in named.values()]
    if not counts[0] or any(count != counts[0] for count in counts):
        shapes = format_names(f"{name}: {tuple(tensor.shape)}" for name, tensor in named.items())
        raise ValueError(
            f"Dimension 0 of stacked {argument_name} must count the tasks, but the shapes are "
            f"{shapes}. Stack every tensor over the same tasks, or pass a list with one item each."
        )
    return TaskBatch(dict(zip(canonicalize_names(named), named.values(), strict=True)), counts[0])


def read_initial(initial: Parameters | InitialParameters | None) -> InitialParameters:
    if initial is None or isinstance(initial, InitialParameters):
        return initial or InitialParameters({}, None)
    module = initial if isinstance(initial, nn.Module) else None
    if module is not None:
        initial = dict(module.named_parameters(remove_duplicate=False))
    named = read_named(initial, "initial")
    return InitialParameters(
        dict(zip(canonicalize_names(named), named.values(), strict=True)), module
    )
