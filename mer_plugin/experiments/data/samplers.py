"""Task samplers. Each returns a batch of episodes, stacked on dimension 0."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from mer_plugin._episodes import Episode
from mer_plugin._torch.modes import move_to_device

Sampler = Callable[[int, Generator], Episode]
"""Takes a task count and a CPU generator."""
_AMPLITUDES = torch.linspace(0.1, 4, 20)  # of the training sinusoids in Yin et al. 2020


def sample_distinct_indices(sizes: Tensor, count: int, generator: Generator) -> Tensor:
    """Return `count` distinct indices below each of `sizes`, shuffled (Floyd's algorithm)."""
    # NumPy's overhead per call is a fraction of torch's, and this runs before every step.
    draws, order = torch.rand(2, *sizes.shape, count, generator=generator, dtype=torch.float64)
    upper_bounds = sizes.numpy()[..., None] + np.arange(-count, 0)
    indices = candidates = (draws.numpy() * (upper_bounds + 1)).astype(np.int64)
    # A candidate that equals an earlier index becomes its upper bound. Applied to all positions
    # at once, that rule reaches the sequential result, usually in a few iterations.
    is_earlier = np.tri(count, k=-1, dtype=bool)
    for _ in range(count - 1):
        is_duplicate = ((candidates[..., None] == indices[..., None, :]) & is_earlier).any(-1)
        previous, indices = indices, np.where(is_duplicate, upper_bounds, candidates)
        if (indices == previous).all():
            break
    return torch.from_numpy(indices).gather(-1, order.argsort(-1))


def _select_rows(rows: Tensor, indices: Tensor) -> Tensor:
    flat_indices = move_to_device(indices.flatten(), rows.device)
    return torch.unflatten(rows.index_select(0, flat_indices), 0, indices.shape)


class Groups:
    """Groups of rows with different lengths: the images of a class, the records of a patient."""

    def __init__(self, groups: Sequence[Tensor]) -> None:
        self.rows = torch.cat(list(groups))
        self.sizes = torch.tensor([len(group) for group in groups])
        self.offsets = self.sizes.cumsum(0) - self.sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def sample_rows(self, groups: Tensor, count: int, generator: Generator) -> Tensor:
        """Return `count` distinct rows of each of `groups`, as `[*groups.shape, count, ...]`."""
        indices = sample_distinct_indices(self.sizes[groups], count, generator)
        return _select_rows(self.rows, self.offsets[groups, None] + indices)

    def to(self, device: torch.device) -> "Groups":
        """Return a copy with `rows` on `device`. The sizes stay on the CPU, for sampling."""
        moved = copy.copy(self)
        moved.rows = self.rows.to(device)
        return moved


class DeviceSampler:
    """A copy of `sampler` whose stored tensors and batches are on `device`.

    Random numbers still come from the CPU generator, so the episodes are the same on any device.
    """

    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        if isinstance(sampler, DeviceSampler):
            sampler = sampler.sampler
        self.sampler: Sampler = copy.copy(sampler)
        self.device = device
        for name, value in vars(sampler).items():
            if isinstance(value, Groups | Tensor):
                setattr(self.sampler, name, value.to(device))

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        batch = self.sampler(task_count, generator)
        return Episode(*(move_to_device(tensor, self.device) for tensor in batch))


def _split_episode(x: Tensor, y: Tensor, support_count: int) -> Episode:
    support, query = slice(support_count), slice(support_count, None)
    return Episode(x[:, support], y[:, support], x[:, query], y[:, query])


def _sample_uniform(low: float, high: float, shape: Sequence[int], generator: Generator) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)


def _sample_class_per_label(labels: Tensor, class_count: int, generator: Generator) -> Tensor:
    """For each of `labels`, `[tasks, ways]`, return a class index that equals it mod `ways`."""
    ways = labels.shape[1]
    classes_per_label = (class_count - labels + ways - 1) // ways
    return labels + ways * sample_distinct_indices(classes_per_label, 1, generator)[..., 0]


@dataclass
class Classification:
    """Episodes of `ways` classes. With `has_fixed_labels`, class i has the label i mod `ways`."""

    classes: Groups
    ways: int
    shots: int
    query_count: int
    has_fixed_labels: bool

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        class_count = len(self.classes)
        if self.has_fixed_labels:
            labels = torch.arange(self.ways).expand(task_count, -1)
            indices = _sample_class_per_label(labels, class_count, generator)
        else:
            sizes = torch.full((task_count,), class_count)
            indices = sample_distinct_indices(sizes, self.ways, generator)
        return self._sample_episode(indices, generator)

    def _sample_episode(self, indices: Tensor, generator: Generator) -> Episode:
        rows_per_class = self.shots + self.query_count
        rows = self.classes.sample_rows(indices, rows_per_class, generator)
        x = rows.transpose(1, 2).flatten(1, 2)
        x = x / 255 if x.dtype == torch.uint8 else x.float()
        labels = torch.arange(self.ways, device=x.device).repeat(len(indices), rows_per_class)
        return _split_episode(x, labels, self.ways * self.shots)


@dataclass
class SharedLabels(Classification):
    """Every `ways` consecutive classes form one task, such as one speaker's ten digits."""

    has_fixed_labels: bool = True

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        indices = torch.randint(
            len(self.classes) // self.ways, (task_count, 1), generator=generator
        )
        return self._sample_episode(self.ways * indices + torch.arange(self.ways), generator)


@dataclass
class NotebookEpisodes:
    """One-shot episodes as in the paper's notebooks: class i has the label i mod `ways`.

    With `has_repeated_labels`, classes are sampled regardless of their labels, as the notebooks
    do. Otherwise each label occurs once. The examples are in random order in both cases.
    """

    classes: Groups
    ways: int
    has_repeated_labels: bool

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        class_count = len(self.classes)
        sizes = torch.full((task_count,), class_count if self.has_repeated_labels else self.ways)
        indices = sample_distinct_indices(sizes, self.ways, generator)
        if not self.has_repeated_labels:
            indices = _sample_class_per_label(indices, class_count, generator)
        x = self.classes.sample_rows(indices, 2, generator).transpose(1, 2).flatten(1, 2) / 255
        return _split_episode(x, (indices % self.ways).repeat(1, 2), self.ways)


@dataclass
class Records:
    """Regression on table rows whose last column is the target."""

    groups: Groups
    shots: int
    query_count: int

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        indices = torch.randint(len(self.groups), (task_count,), generator=generator)
        rows = self.groups.sample_rows(indices, self.shots + self.query_count, generator)
        return _split_episode(rows[..., :-1], rows[..., -1:], self.shots)


@dataclass
class OneHotSinusoid:
    """y = A sin(u) + noise, from u and a one-hot that reveals A in training (Yin et al. 2020).

    Further outputs are A sin(u + 1), A sin(u + 2) and so on.
    """

    reveals_amplitude: bool
    shots: int = 5
    query_count: int = 10
    output_count: int = 1

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        shape = task_count, self.shots + self.query_count, 1
        one_hot_index = torch.randint(20, (task_count, 1), generator=generator)
        if self.reveals_amplitude:
            amplitude = _AMPLITUDES[one_hot_index, None]
        else:
            amplitude = _sample_uniform(0.1, 4, (task_count, 1, 1), generator)
        u = _sample_uniform(-5, 5, shape, generator)
        y = amplitude * (u + torch.arange(self.output_count)).sin()
        y += 0.1 * torch.randn(y.shape, generator=generator)
        x = torch.cat([u, F.one_hot(one_hot_index, 20).expand(-1, shape[1], -1)], -1)
        return _split_episode(x, y, self.shots)


@dataclass
class YinSinusoid:
    """`OneHotSinusoid` as in MR-MAML's notebook, which samples only 16 of the 20 amplitudes.

    Its tests have 5 support points with the noise added twice, and 200 evenly spaced queries.
    """

    is_training: bool

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        one_hot_index = torch.randint(16, (task_count, 1), generator=generator)
        u = _sample_uniform(-5, 5, (task_count, 20 if self.is_training else 5, 1), generator)
        amplitude, noise_std = _AMPLITUDES[one_hot_index, None], torch.full_like(u, 0.1)
        if not self.is_training:
            amplitude = _sample_uniform(0.1, 4, (task_count, 1, 1), generator)
            query_u = torch.linspace(-4.5, 4.5, 200)[:, None].expand(task_count, -1, -1)
            u = torch.cat([u, query_u], 1)
            noise_std = F.pad(2**0.5 * noise_std, (0, 0, 0, 200), value=0.1)
        y = torch.normal(amplitude * u.sin(), noise_std, generator=generator)
        x = torch.cat([u, F.one_hot(one_hot_index, 20).expand(-1, u.shape[1], -1)], -1)
        return _split_episode(x, y, 10 if self.is_training else 5)


@dataclass
class Sinusoid:
    """y = A sin(u - phase), whose tasks are mutually exclusive (Finn et al. 2017).

    Each output has its own amplitude and phase.
    """

    shots: int = 5
    query_count: int = 10
    output_count: int = 1

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        amplitude = _sample_uniform(0.1, 5, (task_count, 1, self.output_count), generator)
        phase = _sample_uniform(0, math.pi, (task_count, 1, self.output_count), generator)
        u = _sample_uniform(-5, 5, (task_count, self.shots + self.query_count, 1), generator)
        return _split_episode(u, amplitude * (u - phase).sin(), self.shots)


@dataclass
class Pose:
    """One image per task, rotated by up to 1 radian. y is 2 * (angle - its reference angle)."""

    objects: Tensor
    reference_angles: Tensor
    shots: int = 10
    query_count: int = 10

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        view_count = self.shots + self.query_count
        indices = torch.randint(len(self.objects), (task_count,), generator=generator)
        angle = _sample_uniform(-1, 1, (task_count, view_count, 1), generator)
        angle = move_to_device(angle, self.objects.device)
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        rotations = torch.cat([cos, -sin, zero, sin, cos, zero], -1).view(-1, 2, 3)
        images = _select_rows(self.objects, indices.repeat_interleave(view_count)) / 255
        images = images.movedim(-1, 1)
        grid = F.affine_grid(rotations, list(images.shape), align_corners=False)
        x = F.grid_sample(images, grid, align_corners=False).movedim(1, -1)
        y = 2 * (angle - _select_rows(self.reference_angles, indices[:, None, None]))
        return _split_episode(x.unflatten(0, (task_count, view_count)), y, self.shots)


@dataclass
class ObjectViews:
    """One object per task: uint8 `images`, and `azimuths` in revolutions, `[objects, views, ...]`.

    The target is the azimuth, scaled to [0, 10) as in Yin et al. 2020. Each task first shifts it
    by one of `offset_count` evenly spaced offsets, modulo a revolution (Rajendran et al. 2020).
    """

    images: Tensor
    azimuths: Tensor
    offset_count: int = 1
    shots: int = 15
    query_count: int = 15

    def __call__(self, task_count: int, generator: Generator) -> Episode:
        object_count, view_count = self.images.shape[:2]
        objects = torch.randint(object_count, (task_count, 1), generator=generator)
        views = torch.rand(task_count, view_count, generator=generator).argsort(-1)
        indices = objects * view_count + views[:, : self.shots + self.query_count]
        x, y = (_select_rows(rows.flatten(0, 1), indices) for rows in (self.images, self.azimuths))
        if self.offset_count > 1:
            offsets = torch.randint(self.offset_count, (task_count, 1, 1), generator=generator)
            y = (y + move_to_device(offsets / self.offset_count, y.device)) % 1
        return _split_episode(x / 255, 10 * y, self.shots)
