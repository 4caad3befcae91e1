"""One meta-batch, as an objective sees it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mer_plugin._geometry import distributed
from mer_plugin._geometry.distances import compute_distances, compute_mean_and_scatter
from mer_plugin._geometry.pairs import PairSampler, count_pairs, get_pair_index
from mer_plugin._tasks.inputs import TaskBatch
from mer_plugin._torch.modes import get_accumulation_dtype, has_values, is_on_host, move_to_device


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return zero if all weights are zero. A NaN value propagates even at weight zero."""
    total = weights.sum()
    return (values * weights).sum() / total.masked_fill(total == 0, 1)


class Batch:
    """The distances and means of a meta-batch over all ranks, computed when first read.

    Attributes:
        start: The initial parameters, by name; empty if the call gave none.
        solver: The names of the parameters that are compared.
        figures: Put a tensor here, and its mean appears in `statistics`.
    """

    def __init__(
        self,
        tasks: TaskBatch,
        embeddings: TaskBatch | None,
        start: Mapping[str, Tensor],
        plan: Any,
        *,
        graphs: bool,
        sampler: PairSampler | None,
        group: "dist.ProcessGroup | None",
    ) -> None:
        self.tasks, self.start, self.plan = tasks, start, plan
        self.solver: tuple[str, ...] = plan.solver
        self.has_embeddings = embeddings is not None
        self.figures: dict[str, Tensor] = {}
        self._embeddings, self._needs_graphs = embeddings, graphs
        self._sampler, self.process_group = sampler, group
        self._distances: list[Tensor] = []
        self._has_distinct_embeddings = False  # True only if known without a synchronization.

    @property
    def distances(self) -> Tensor:
        """The L2 distance between the solvers of each pair of tasks, `[pairs]`, in float64."""
        return self._get_pair_distances()[0]

    @property
    def embedding_distances(self) -> Tensor:
        """The same for their embeddings."""
        return self._get_pair_distances()[1]

    @property
    def ratios(self) -> Tensor:
        """`distances` over `embedding_distances`, with 1 in place of a zero denominator."""
        numerators, denominators = self._get_pair_distances()
        if not self._has_distinct_embeddings:
            denominators = denominators.masked_fill(denominators == 0, 1)
        return numerators / denominators

    def mean_over_pairs(self, values: Tensor) -> Tensor:
        """Return the mean of `[pairs]` over pairs with distinct embeddings, or 0 if none has."""
        if self.has_embeddings and not self._has_distinct_embeddings:
            return compute_weighted_mean(values, self.embedding_distances != 0)
        return values.mean() if len(values) else values.sum()

    def mean_over_tasks(self, values: Tensor) -> Tensor:
        """Return the mean of `values`, which has one row for each local task, over all ranks."""
        group = self.process_group
        return values.mean(0) if group is None else distributed.average_over_ranks(values, group)

    def collect_newest_rows(self, new: Tensor, old: Tensor) -> Tensor:
        """Return `len(old)` rows: all ranks' `new` rows first, and rows of zeros last."""
        if self.process_group is not None:
            new = distributed.gather_first_rows(new, len(old), self.process_group)
        rows = torch.cat([new, old])
        return rows[rows.any(1).to(torch.uint8).argsort(stable=True, descending=True)[: len(old)]]

    def spread(self, names: Iterable[str] | None = None) -> tuple[Tensor, Tensor | bool]:
        """Return the pairs' mean squared distance, without gradient, and whether a pair exists."""
        count: int | Tensor = self.tasks.count
        tasks = self.tasks.select(self.solver if names is None else names)
        means, scatter = compute_mean_and_scatter(
            tasks, get_accumulation_dtype(tasks.device) if names is None else tasks.dtype
        )
        if self.process_group is not None:
            count, scatter = distributed.pool_scatter(
                self.tasks.count, means, scatter, self.process_group
            )
        mean_square = scatter * (2 / (count - 1 + (count == 1) * 1))
        if names is None:
            self.figures["parameter_distance"] = mean_square.sqrt()
        return mean_square, count > 1

    def _get_pair_distances(self) -> list[Tensor]:
        """Return the distances of the solvers and, if there are any, of the embeddings."""
        if self._distances:
            return self._distances
        device = self.tasks.device
        batches = [self.tasks.select(self.solver)] + (
            [self._embeddings] if self._embeddings else []
        )
        if not self._needs_graphs:
            batches = [tasks.detach() for tasks in batches]
        if self.process_group is not None:
            batches = [
                distributed.gather_tasks(tasks, device, self.process_group) for tasks in batches
            ]
        indices = None
        if self._sampler is not None and self._sampler.pairs < count_pairs(batches[0].count):
            pairs = self._sampler(batches[0].count)
            if self.process_group is not None:
                pairs = distributed.broadcast_from_first_rank(pairs, device, self.process_group)
            if has_values(pairs):
                task_indices, pairs = pairs.unique(return_inverse=True)
                batches = [tasks.select_tasks(task_indices) for tasks in batches]
            indices = move_to_device(get_pair_index(pairs[0], pairs[1], batches[0].count), device)
        for tasks in batches:
            values = move_to_device(compute_distances(tasks), device)
            self._distances.append(values if indices is None else values.index_select(0, indices))
        self.figures["parameter_distance"] = self.distances
        if self.has_embeddings:
            self.figures["embedding_distance"] = values = self.embedding_distances
            self._has_distinct_embeddings = is_on_host(values) and bool(values.all())
        return self._distances


def compute_statistics(figures: Mapping[str, Tensor]) -> dict[str, float]:
    means = {name: float(values.cpu().double().mean()) for name, values in figures.items()}
    if (denominators := figures.get("embedding_distance")) is None:
        return means | {"pairs_left_out": 0}
    is_excluded = denominators == 0
    ratios = figures["parameter_distance"] / denominators.masked_fill(is_excluded, 1)
    ratio = float(compute_weighted_mean(ratios, ~is_excluded))
    return means | {"ratio": ratio, "pairs_left_out": int(is_excluded.sum())}
