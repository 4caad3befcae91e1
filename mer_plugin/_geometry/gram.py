"""The fast method on a CPU: a Gram matrix of the differences from task 0, if it is accurate."""

import mmap
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p, pythonapi
from functools import reduce

import torch
from torch import Tensor

from mer_plugin._geometry import chunks
from mer_plugin._geometry.pairs import count_pairs, list_all_pairs
from mer_plugin._tasks.inputs import TaskBatch, get_task_shape
from mer_plugin._torch import modes

_MIN_PRODUCT_COUNT = 2**16  # Below this, the general method is faster, as it makes fewer calls.
_BLOCK_WIDTH = 1024  # Summing products by block bounds the rounding error in float32.
_MAX_CANCELLATION = {torch.float32: 16, torch.float64: 1e4}  # Each leaves five correct digits.
_MIN_SQUARED_DISTANCE = 1e-24  # Below this, float32 products underflow.
_BLAS_ROW_MULTIPLE = 8  # A Gram matrix of any other number of rows takes up to twice as long.
_MIN_UNCOPIED_MEAN_SIZE = 2**15  # From this size on, a call a tensor costs less than a copy.
_MIN_HUGE_PAGE_BYTES = 2**22  # This size contains at least one aligned page of 2 MB.


def compute_distances(tasks: TaskBatch) -> tuple[Tensor, torch.dtype, Tensor | None] | None:
    """Return the distances, the dtype that was enough, and the differences if they are one chunk.

    Return `None` where the general method is needed or faster.
    """
    count, is_on_host = tasks.count, modes.is_on_host(tasks.get_tensors()[0])
    if not is_on_host or count_pairs(count) * tasks.width < _MIN_PRODUCT_COUNT:
        return None
    is_float32 = tasks.dtype == torch.float32 and modes.has_ieee_float32_matmul(tasks.device)
    padding = -(count - 1) % _BLAS_ROW_MULTIPLE if count > _BLAS_ROW_MULTIPLE else 0
    for dtype in (torch.float32, torch.float64) if is_float32 else (torch.float64,):
        grams = []
        with modes.disable_autocast(tasks.device):
            for differences in _subtract_first_task(tasks, dtype, padding):
                grams.append(_compute_gram(differences))
        gram = torch.constant_pad_nd(reduce(torch.add, grams), (1, -padding) * 2)
        sums = gram.diagonal() + gram.diagonal()[:, None]
        squared = sums.sub(gram, alpha=2)
        margins = sums.sub_(squared, alpha=_MAX_CANCELLATION[dtype]).fill_diagonal_(-1)
        if margins.max().item() < -_MIN_SQUARED_DISTANCE:
            distances = squared[list_all_pairs(count, tasks.device)].sqrt_()
            return distances, dtype, differences[: count - 1] if len(grams) == 1 else None
    return None


def multiply_tasks(
    laplacian: Tensor, tasks: TaskBatch, differences: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `laplacian` times the tasks. Its rows sum to zero, so the differences suffice."""
    result, start = _allocate_matrix(tasks.count, tasks.width, dtype), 0
    parts = (
        _subtract_first_task(tasks, laplacian.dtype, 0) if differences is None else [differences]
    )
    for part in parts:
        target = result.narrow(1, start, part.shape[1])
        start += part.shape[1]
        if dtype == part.dtype:
            torch.mm(laplacian[:, 1:], part, out=target)
        else:
            target.copy_(laplacian[:, 1:] @ part)
    return result


def _subtract_first_task(tasks: TaskBatch, dtype: torch.dtype, padding: int) -> Iterator[Tensor]:
    """Yield each chunk of the other tasks minus the first, followed by `padding` uninitialized
    rows. Each chunk overwrites the previous one."""
    width = chunks.get_chunk_width(tasks, dtype.itemsize, chunks.BACKWARD_FRACTION)
    parts = chunks.split_into_chunks(tasks, width)
    chunk_sizes = [[get_task_shape(column).numel() for column in chunk] for chunk in parts]
    buffer = _allocate_matrix(tasks.count + padding, max(map(sum, chunk_sizes)), dtype)
    for chunk, sizes in zip(parts, chunk_sizes, strict=True):
        matrix = buffer.as_strided((len(buffer), sum(sizes)), (sum(sizes), 1))
        output = matrix[1 : tasks.count]
        if tasks.is_stacked or sum(sizes) < _MIN_UNCOPIED_MEAN_SIZE * len(sizes):
            rows = chunks.flatten_chunk(chunk, matrix[: tasks.count]).to(dtype)
            torch.sub(rows[1:], rows[0], out=output)
        else:
            for column, target in zip(chunk, output.split_with_sizes(sizes, 1), strict=True):
                first = column[0].flatten().to(dtype)
                for tensor, row in zip(column[1:], target.unbind(), strict=True):
                    torch.sub(tensor.flatten(), first, out=row)
        yield matrix[1:]


def _compute_gram(rows: Tensor) -> Tensor:
    blocked_width = rows.shape[1] // _BLOCK_WIDTH * _BLOCK_WIDTH
    blocks, remainder = rows.split_with_sizes([blocked_width, rows.shape[1] - blocked_width], 1)
    gram = _sum_block_grams(blocks.unflatten(1, (-1, _BLOCK_WIDTH)).transpose(0, 1))
    return gram.addmm_(remainder, remainder.T).double()


def _sum_block_grams(blocks: Tensor) -> Tensor:
    """With many rows, compute only the upper right of the symmetric result."""
    half = blocks.shape[1] // (2 * _BLAS_ROW_MULTIPLE) * _BLAS_ROW_MULTIPLE
    if half < 2 * _BLAS_ROW_MULTIPLE:
        return torch.bmm(blocks, blocks.mT).sum(0)
    top = torch.bmm(blocks[:, :half], blocks.mT).sum(0)
    corner = _sum_block_grams(blocks[:, half:])
    return torch.cat([top, torch.cat([top[:, half:].T, corner], 1)])


def _allocate_matrix(row_count: int, column_count: int, dtype: torch.dtype) -> Tensor:
    """On Linux, ask for huge pages as NumPy does. Page faults can cost more than the arithmetic."""
    matrix = torch.empty(row_count, column_count, dtype=dtype, device="cpu")
    if matrix.nbytes >= _MIN_HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        offset = -matrix.data_ptr() % mmap.PAGESIZE
        address, length = c_void_p(matrix.data_ptr() + offset), c_size_t(matrix.nbytes - offset)
        pythonapi.madvise(address, length, mmap.MADV_HUGEPAGE)  # A failure changes nothing.
    return matrix
