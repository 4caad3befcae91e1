"""MetaMix with Channel Shuffle (Yao et al. 2021) and MLTI (Yao, Zhang and Finn 2022)."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from mer_plugin._episodes import Episode
from mer_plugin.experiments.methods.components import Component
from mer_plugin.experiments.models.learners import MAML, AdaptedModel, ForwardOptions, Learner

_WARMUP_FRACTION = 2000 / 50000  # The first part of MetaMix's published run has no Channel Shuffle.
_BAND_EDGES = torch.tensor([0, 12, 22, 32, 44, 54, 64]) / 64


def _gather_examples(x: Tensor, indices: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], indices]


def _broadcast_by_task(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _find_donors(labels: Tensor, donor_classes: Tensor) -> Tensor:
    """Return for a class's k-th example the index of its donor class's k-th."""
    by_class = labels.argsort(dim=1, stable=True)
    donors = _gather_examples(by_class.view(*donor_classes.shape, -1), donor_classes).flatten(1)
    return torch.empty_like(by_class).scatter_(1, by_class, donors)


def _to_targets(labels: Tensor, output: Tensor) -> Tensor:
    return labels if labels.is_floating_point() else F.one_hot(labels, output.shape[-1]).to(output)


def _sample_beta_2_2(count: int, generator: Generator) -> Tensor:
    return torch.rand(3, count, generator=generator).median(0).values


class Mixture(NamedTuple):
    """MetaMix's random choices for one batch, with one entry a task."""

    block: Tensor  # whose input is mixed
    support_weight: Tensor
    partners: Tensor  # each query's support example
    band: Tensor  # the two edges of the shuffled channels, as fractions; equal for no shuffle
    donor_classes: Tensor

    def shuffle_channels(self, labels: Tensor, block: int, x: Tensor) -> Tensor:
        if labels.is_floating_point() or block == 0:
            return x
        channels = torch.arange(x.shape[-1], device=x.device)
        low, high = (_broadcast_by_task((edge * x.shape[-1]).round(), x) for edge in self.band.T)
        mask = (low <= channels) & (channels < high) & _broadcast_by_task(self.block == block, x)
        return torch.where(mask, _gather_examples(x, _find_donors(labels, self.donor_classes)), x)

    def predict_queries(self, batch: Episode, model: AdaptedModel) -> tuple[Tensor, Tensor]:
        support_inputs = []

        def record_input(block: int, x: Tensor) -> Tensor:
            support_inputs.append(self.shuffle_channels(batch.support_y, block, x))
            return support_inputs[-1]

        def mix_input(block: int, x: Tensor) -> Tensor:
            x = self.shuffle_channels(batch.query_y, block, x)
            return self._mix(x, support_inputs[block], self.support_weight * (self.block == block))

        model(batch.support_x, record_input)
        output = model(batch.query_x, mix_input)
        query_y, support_y = (_to_targets(y, output) for y in (batch.query_y, batch.support_y))
        return output, self._mix(query_y, support_y, self.support_weight)

    def _mix(self, query: Tensor, support: Tensor, weight: Tensor) -> Tensor:
        partners = _gather_examples(support, self.partners)
        return query.lerp(partners, _broadcast_by_task(weight.to(query), query))


class MetaMix(Component):
    """The outer loss is on query examples mixed with support examples, at one block's input."""

    def __init__(self, learner: Learner, shuffles_channels: bool = True) -> None:
        super().__init__(learner)
        assert isinstance(learner, MAML)
        self.block_count, self.shuffles_channels = learner.network.block_count, shuffles_channels

    def sample_tensors(self, batch: Episode, generator: Generator, progress: float) -> list[Tensor]:
        rand = partial(torch.rand, generator=generator)
        (task_count, support_size), query_size = batch.support_y.shape[:2], batch.query_y.shape[1]
        shuffles = False
        if batch.support_y.is_floating_point():
            weights = (math.pi * rand(task_count)).sin() ** 2  # Beta(0.5, 0.5)
        else:
            shuffles = self.shuffles_channels and progress >= _WARMUP_FRACTION
            shuffles = shuffles and float(rand(())) < 0.5
            weights = _sample_beta_2_2(task_count, generator)
        block = torch.randint(int(shuffles), self.block_count, (task_count,), generator=generator)
        order = rand(task_count, max(support_size, query_size)).argsort(1)
        band = torch.zeros(task_count, 2)
        donors = torch.zeros(task_count, len(self.initial["head.bias"]), dtype=torch.long)
        if shuffles:
            cycle = rand(donors.shape).argsort(1)
            donors.scatter_(1, cycle, cycle.roll(1, 1))
            index = torch.randint(len(_BAND_EDGES) - 1, (task_count,), generator=generator)
            band = _BAND_EDGES.unfold(0, 2, 1)[index]
        return [block, weights, order[:, :query_size] % support_size, band, donors]

    def configure_forward(
        self, options: ForwardOptions, batch: Episode, samples: list[Tensor]
    ) -> ForwardOptions:
        if not samples:
            return options
        mixture = Mixture(*samples)
        return options._replace(
            edit_support=partial(mixture.shuffle_channels, batch.support_y),
            predict_queries=partial(mixture.predict_queries, batch),
        )


class MLTI(Component):
    """Interpolate half of the tasks with the next task, and the queries within the others.

    Images are interpolated by CutMix, and vectors linearly. Across tasks, two classes that are
    paired at random form a new class, and regression targets are interpolated.
    """

    def transform_batch(self, batch: Episode, generator: Generator) -> Episode:
        rand = partial(torch.rand, generator=generator)
        task_count, query_size = batch.query_y.shape[:2]
        is_across = rand(task_count) < 0.5
        mask = _sample_mask(batch.query_x.shape, generator)
        donor_classes = rand(task_count, len(self.initial["head.bias"])).argsort(1)
        across, within = (mask * _broadcast_by_task(m, mask) for m in (is_across, ~is_across))
        self._samples = [within, rand(task_count, query_size).argsort(1)]
        across, donor_classes = (
            t.to(batch.query_x.device, non_blocking=True) for t in (across, donor_classes)
        )
        parts = []
        for x, y in batch[:2], batch[2:]:
            other = x.roll(-1, 0)
            if y.is_floating_point():
                y = _interpolate_targets(y, y.roll(-1, 0), across)
            else:  # Every task of a batch has its labels in the same order.
                other = _gather_examples(other, _find_donors(y, donor_classes))
            parts += [x.lerp(other, across.to(x)), y]
        return Episode(*parts)

    def sample_tensors(self, batch: Episode, generator: Generator, progress: float) -> list[Tensor]:
        return self._samples

    def configure_forward(
        self, options: ForwardOptions, batch: Episode, samples: list[Tensor]
    ) -> ForwardOptions:
        def predict_queries(model: AdaptedModel) -> tuple[Tensor, Tensor]:
            (mask, partners), x = samples, batch.query_x
            output = model(x.lerp(_gather_examples(x, partners), mask.to(x)), None)
            y = _to_targets(batch.query_y, output)
            return output, _interpolate_targets(y, _gather_examples(y, partners), mask)

        return options._replace(predict_queries=predict_queries) if samples else options


def _interpolate_targets(targets: Tensor, others: Tensor, mask: Tensor) -> Tensor:
    return targets.lerp(others, _broadcast_by_task(mask.flatten(1).mean(1).to(targets), targets))


def _sample_mask(shape: torch.Size, generator: Generator) -> Tensor:
    """Return the other input's weight: a box for `[tasks, examples, height, width, channels]`."""
    fractions = _sample_beta_2_2(shape[0], generator)[:, None, None]
    if len(shape) < 5:
        return fractions
    centers = torch.rand(2, shape[0], 1, 1, generator=generator)
    rows, columns = (
        (torch.linspace(0, 1, size) - center).abs() < fractions.sqrt() / 2
        for size, center in zip(shape[2:4], centers, strict=True)
    )
    return torch.logical_and(rows[..., None], columns[..., None, :])[..., None].float()
