"""Distances between all pairs of tasks, accurate even where tasks nearly coincide.

A Gram matrix of the tasks themselves cancels catastrophically. The general method therefore sums
squared differences in float64. A CPU first tries a Gram matrix of the differences from task 0,
which is faster, and checks the result. A device cannot check it without a synchronization.

The gradient is a weighted graph Laplacian times the tasks. That product cancels only in proportion
to the ratio of a norm to a distance, not to its square, so float64 is enough for it.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mer_plugin._geometry import chunks, gram
from mer_plugin._geometry.pairs import list_all_pairs
from mer_plugin._tasks.inputs import TaskBatch
from mer_plugin._torch import modes

_BLOCK_WIDTH = 1024  # Blocks of columns give a GPU enough parallel work, even with few tasks.
_SCRATCH_BYTES = 16  # for each element: two float64 copies


def compute_distances(tasks: TaskBatch) -> Tensor:
    """Return the L2 distances of all pairs, in float64 and in the order of `torch.pdist`."""
    tensors = tasks.get_tensors()
    if modes.get_accumulation_dtype(tasks.device) != torch.float64:
        on_host = tasks.create_builder()([tensor.cpu() for tensor in tensors])
        return compute_distances(on_host).float().to(tasks.device)
    if modes.is_traced():
        return _compute_traceable_distances(tasks)
    if not any(tensor.requires_grad for tensor in tensors):  # as most embeddings
        return _compute_distance_values(tasks)[0]
    distances: Tensor = _Distances.apply(tasks, *tensors)
    return distances


def compute_mean_and_scatter(tasks: TaskBatch, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
    """Return the mean task in chunks and the summed squared distance to it, without gradient."""
    means, scatters = [], []
    with torch.no_grad():
        for rows in _read_chunks(tasks):
            rows = rows.detach().to(dtype)
            first_row = rows[0]
            centered = rows - first_row
            shift = centered.mean(0)
            means.append(first_row + shift)
            scatters.append(centered.sub_(shift).square_().sum())
    return means, reduce(torch.add, scatters)


def _read_chunks(tasks: TaskBatch) -> Iterator[Tensor]:
    width = chunks.get_chunk_width(tasks, _SCRATCH_BYTES, chunks.FORWARD_FRACTION)
    return map(chunks.flatten_chunk, chunks.split_into_chunks(tasks, width))


def _compute_direct_distances(rows: Tensor) -> Tensor:
    """The general method, for a matrix with one row a task."""
    if (rows.is_cpu or rows.shape[1] <= _BLOCK_WIDTH) and not modes.is_transformed():
        return torch.pdist(rows.double())  # It has no rule for vmap.
    rows = torch.constant_pad_nd(rows, (0, -rows.shape[1] % _BLOCK_WIDTH))
    blocks = rows.unflatten(1, (-1, _BLOCK_WIDTH)).transpose(0, 1)
    blocks = blocks.to(torch.float64, memory_format=torch.contiguous_format)
    matrices = torch.cdist(blocks, blocks, compute_mode="donot_use_mm_for_euclid_dist")
    distances: Tensor = torch.linalg.vector_norm(matrices, dim=0)
    return distances[list_all_pairs(len(rows), rows.device)]


def _compute_traceable_distances(tasks: TaskBatch) -> Tensor:
    """Take the value from the general method, and all derivatives from a term that is zero."""
    rows = chunks.flatten_tasks(tasks).double()
    constant = rows.detach()
    products = (rows - constant) @ (rows + constant).T
    half = products.diagonal() - products
    pairs = list_all_pairs(tasks.count, tasks.device)
    squared = _compute_direct_distances(constant).square() + (half + half.T)[pairs]
    is_zero = squared == 0  # There `sqrt` has a NaN gradient.
    return squared.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _compute_distance_values(tasks: TaskBatch) -> tuple[Tensor, torch.dtype | None, Tensor | None]:
    if result := gram.compute_distances(tasks):
        return result
    distances = reduce(torch.hypot, map(_compute_direct_distances, _read_chunks(tasks)))
    return distances.nan_to_num(torch.nan, torch.nan), None, None  # A ratio would hide an infinity.


def _multiply_in_float64(laplacian: Tensor, tasks: TaskBatch, dtype: torch.dtype) -> Tensor:
    """Return `laplacian` times the tasks. It overwrites a copy of them, to save memory."""
    result = laplacian.new_empty(tasks.count, tasks.width, dtype=dtype)
    rows = chunks.flatten_tasks(tasks, result)
    width = chunks.get_chunk_width(tasks, _SCRATCH_BYTES, chunks.BACKWARD_FRACTION)
    for source, target in zip(rows.split(width, 1), result.split(width, 1), strict=True):
        target.copy_(laplacian @ source.double())
    return result


class _Distances(torch.autograd.Function):
    """The backward pass reads a large input again, so that no copy of it is stored."""

    @staticmethod
    def forward(ctx: Any, tasks: TaskBatch, *tensors: Tensor) -> Tensor:
        distances, ctx.gram_dtype, differences = _compute_distance_values(tasks)
        ctx.build_tasks = tasks.create_builder()
        ctx.save_for_backward(distances, differences, *tensors)
        return distances

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        distances, differences, *tensors = ctx.saved_tensors
        tasks, dtypes = ctx.build_tasks(tensors), {tensor.dtype for tensor in tensors}
        dtype = dtypes.pop() if len(dtypes) == 1 else tasks.dtype
        # Identical tasks get no gradient.
        coefficients = gradient / distances.masked_fill(distances == 0, torch.inf)
        pairs = list_all_pairs(tasks.count, tasks.device)
        weights = gradient.new_zeros(tasks.count, tasks.count).index_put(pairs, coefficients)
        weights = weights + weights.T
        laplacian = weights.sum(1).diag() - weights
        if torch.is_grad_enabled() or not (modes.has_values(gradient) or gradient.is_meta):
            # A second derivative and a batched gradient allow no operation in place.
            result = (laplacian @ chunks.flatten_tasks(tasks).double()).to(dtype)
        elif ctx.gram_dtype:
            result = gram.multiply_tasks(laplacian.to(ctx.gram_dtype), tasks, differences, dtype)
        else:
            result = _multiply_in_float64(laplacian, tasks, dtype)
        return None, *chunks.unflatten_matrix(result, tasks)
