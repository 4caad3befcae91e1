"""The meta-batch across ranks.

Every rank computes the penalty of the whole batch. The mean of the ranks' gradients, which is what
DDP takes, is its exact gradient. No backward pass communicates.
"""

from __future__ import annotations

from types import EllipsisType

import torch
import torch.distributed as dist
from torch import Tensor

from mer_plugin._geometry.chunks import flatten_tasks
from mer_plugin._tasks.inputs import TaskBatch, scale_gradient


class SharedProcessGroup:
    """A process group, or none. Copies of a regularizer share it."""

    def __init__(self, group: dist.ProcessGroup | EllipsisType | None) -> None:
        self._group = None if group is ... else group
        self._is_premature = group is None and dist.is_available() and not dist.is_initialized()

    def __deepcopy__(self, memo: object) -> SharedProcessGroup:
        return self

    @property
    def group(self) -> dist.ProcessGroup | None:
        if self._is_premature and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                "process_group was None, as dist.group.WORLD is before init_process_group. Create "
                "the regularizer after that call, or for a penalty on each rank leave it out."
            )
        return self._group


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if is_distributed() else 0


def sum_over_ranks(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    value = value.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(value, group=group)
    return value


def broadcast_from_first_rank(
    value: Tensor, device: torch.device, group: dist.ProcessGroup
) -> Tensor:
    shared = value.to(device).contiguous()
    dist.broadcast(shared, dist.get_global_rank(group, 0), group)
    return shared.to(value.device)


def pool_scatter(
    count: int, means: list[Tensor], scatter: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Return the count and scatter of all ranks' tasks, from one task's worth of traffic."""
    center = torch.cat(means)
    sums = sum_over_ranks(torch.cat([center.new_ones(1), center]) * count, group)
    between_ranks = count * (center - sums[1:] / sums[0]).square().sum()
    return sums[0], sum_over_ranks(scatter + between_ranks, group)


def average_over_ranks(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return the mean of all ranks' values."""
    local_sum = values.sum(0)
    constant = local_sum.detach()
    sums = sum_over_ranks(
        torch.cat([constant.flatten(), constant.new_full((1,), len(values))]), group
    )
    return (sums[:-1].view_as(constant) + group.size() * (local_sum - constant)) / sums[-1]


def gather_first_rows(rows: Tensor, count: int, group: dist.ProcessGroup) -> Tensor:
    """Return `count` rows of each rank, padded with zeros."""
    return torch.cat(_all_gather(_resize_rows(rows, count), group))


def gather_tasks(tasks: TaskBatch, device: torch.device, group: dist.ProcessGroup) -> TaskBatch:
    """Return every rank's tasks in rank order, on `device`, which the backend must support."""
    local = flatten_tasks(tasks).to(device, tasks.dtype)
    shapes = _all_gather(torch.tensor(local.shape, device=local.device), group)
    counts, widths = torch.stack(shapes).T.tolist()
    if len(set(widths)) > 1:
        raise ValueError(
            f"The ranks' tasks have different sizes: {widths}. "
            "Use the same model, solver and embeddings on every rank."
        )
    parts = _all_gather(_resize_rows(local.detach(), max(counts)), group)
    parts = [part[:count] for part, count in zip(parts, counts, strict=True)]
    # Only one rank can differentiate a task, so its gradient must offset the averaging.
    parts[group.rank()] = scale_gradient(local, group.size())
    return TaskBatch({"all": torch.cat(parts)}, sum(counts))


def _resize_rows(rows: Tensor, count: int) -> Tensor:
    return torch.constant_pad_nd(rows, (0, 0, 0, count - len(rows)))


def _all_gather(value: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    value = value.contiguous()  # NCCL rejects any other layout.
    parts = [torch.empty_like(value) for _ in range(group.size())]
    dist.all_gather(parts, value, group=group)
    return parts
