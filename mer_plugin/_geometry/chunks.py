"""The tasks as one `[tasks, parameters]` matrix, read in chunks of columns if it is large."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mer_plugin._tasks.inputs import BatchedParameter, TaskBatch, get_first_tensor

Chunk = list[BatchedParameter]
"""Several whole parameters, or one slice of a large one."""

_SMALL_INPUT_BYTES = 2**26  # A smaller input may use this much temporary memory.
# For a larger input, temporary memory is a fraction of its size. The forward pass may use what
# the gradient will take later, and the backward pass stays within 10% above that.
FORWARD_FRACTION, BACKWARD_FRACTION = 0.9, 0.08
_CPU_CACHE_BYTES = 2**24  # A chunk of this size stays in a usual L3 cache.


def get_chunk_width(tasks: TaskBatch, bytes_per_element: int, fraction: float) -> int:
    """Return the most columns for which the caller's temporary memory is within the limit."""
    if torch.compiler.is_compiling():
        return tasks.width
    row_bytes = (
        get_first_tensor(c).dtype.itemsize * tasks.sizes[n] for n, c in tasks.columns.items()
    )
    input_bytes = tasks.count * sum(row_bytes)
    limit = _SMALL_INPUT_BYTES
    if input_bytes >= _SMALL_INPUT_BYTES:
        limit = int(input_bytes * fraction)
        limit = min(limit, _CPU_CACHE_BYTES) if tasks.device.type == "cpu" else limit
    return max(limit // (bytes_per_element * tasks.count), 1)


def split_into_chunks(tasks: TaskBatch, max_width: int) -> list[Chunk]:
    """Return chunks of about `max_width` columns at most, with the smallest tensors first."""
    chunks: list[Chunk] = []
    free_width = -1
    for name, size in _sort_by_size(tasks).items():
        if size > max_width:
            chunks += ([part] for part in _split_column(tasks.columns[name], size, max_width))
            continue
        if size > free_width:
            chunks.append([])
            free_width = max_width
        chunks[-1].append(tasks.columns[name])
        free_width -= size
    return chunks


def _sort_by_size(tasks: TaskBatch) -> dict[str, int]:
    return dict(sorted(tasks.sizes.items(), key=lambda entry: entry[1]))


def _split_column(column: BatchedParameter, size: int, limit: int) -> Iterator[BatchedParameter]:
    slice_count = size // (limit + 1) + 1
    # An odd multiple of a cache line, so that the rows do not compete for the same cache sets.
    width = (size // slice_count // 16 + 1 | 1) * 16
    if isinstance(column, Tensor):
        return iter(torch.split(column.reshape(len(column), size), width, 1))
    return zip(*(tensor.flatten().split(width) for tensor in column), strict=True)


def flatten_chunk(chunk: Chunk, output: Tensor | None = None) -> Tensor:
    """Return the chunk as a matrix with one row a task: a view, or else a copy in `output`."""
    task_count = len(chunk[0])
    if not isinstance(chunk[0], Tensor):
        tensors = [tensor.flatten() for row in zip(*chunk, strict=True) for tensor in row]
        flat = torch.cat(tensors, out=None if output is None else output.view(-1))
        return flat.view(task_count, flat.numel() // task_count)
    parts = [c.reshape(task_count, c.numel() // task_count) for c in chunk if isinstance(c, Tensor)]
    return torch.cat(parts, 1, out=output) if len(parts) > 1 else parts[0]


def flatten_tasks(tasks: TaskBatch, output: Tensor | None = None) -> Tensor:
    """Return all chunks as one matrix."""
    return flatten_chunk([tasks.columns[name] for name in _sort_by_size(tasks)], output)


def unflatten_matrix(matrix: Tensor, tasks: TaskBatch) -> list[Tensor]:
    """Return the inverse of `flatten_tasks`: views in the order of `tasks.get_tensors()`."""
    sizes = _sort_by_size(tasks)
    parts = dict(zip(sizes, matrix.split_with_sizes(list(sizes.values()), 1), strict=True))
    stacked = [
        parts[name] if len(shape) == 1 else parts[name].view(tasks.count, *shape)
        for name, shape in tasks.shapes.items()
    ]
    return stacked if tasks.is_stacked else [row for column in stacked for row in column.unbind()]
