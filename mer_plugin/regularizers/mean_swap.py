"""Remove from the inputs what identifies their task."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mer_plugin._base import Regularizer
from mer_plugin._episodes import get_task_count
from mer_plugin._torch.modes import disable_autocast, get_accumulation_dtype, move_to_device
from mer_plugin._torch.state import Stateful
from mer_plugin.regularizers._random_state import RandomState

_BLOCK_SIZE = 64  # Covariances span this many consecutive features, so that the cost is linear.
_BUFFER_SIZE = 256  # task means: four times the block size, so that their covariance is usable
_FIRST_FIT_TASK_COUNT = 16  # Fewer tasks cannot tell a difference between tasks from noise.
_FIT_GROWTH = 4  # The next fit follows after this many times the tasks, up to the interval.
_FIT_INTERVAL = 2048  # tasks between later fits, which follow inputs that change in training
_MIN_TASK_FRACTION = 0.3  # of a direction's variance; below it, a swap mostly adds noise
_RIDGE = 1e-4  # above float32's rounding of a covariance, which one-hot features make singular


class MeanSwap(Regularizer):
    """Move each task's inputs to the mean input of another recent task. Labels stay.

    The move is limited to the directions in which the tasks' means differ by more than sampling
    noise. It starts after 16 tasks.

    Args:
        feature_dims: How many trailing dimensions of the inputs are features. The default is all
            after the examples. Pass 1 for `[examples, tokens, features]` of varying length.
    """

    registered_name = "mean-swap"

    def __init__(self, feature_dims: int | None = None) -> None:
        super().__init__()
        if feature_dims is not None and not (isinstance(feature_dims, int) and feature_dims > 0):
            raise ValueError(f"feature_dims is {feature_dims!r}. Pass a positive integer.")
        self.feature_dims = feature_dims
        self.random_state = RandomState(self.registered_name)
        self.history = _TaskHistory()

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"feature_dims": self.feature_dims}

    def transform_episode(
        self, support_x: Any, support_y: Any, query_x: Any, query_y: Any, *, batched: bool = False
    ) -> tuple[Tensor, Any, Tensor, Any]:
        if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (support_x, query_x)):
            raise TypeError(
                "mean-swap needs floating-point tensors as inputs, but support_x is "
                f"{getattr(support_x, 'dtype', type(support_x).__name__)}. Apply it to embeddings "
                "of token ids or categories, and to images after their conversion to float."
            )
        task_count = get_task_count(support_x, query_x, batched)
        first_dim = max(batched + 1, support_x.ndim - (self.feature_dims or support_x.ndim))
        feature_shape = support_x.shape[first_dim:]
        if query_x.shape[first_dim:] != feature_shape:
            raise _create_shape_error(query_x.shape[first_dim:].numel(), feature_shape.numel())
        rows = [
            x.detach().reshape(task_count, -1, feature_shape.numel()) for x in (support_x, query_x)
        ]
        with disable_autocast(support_x.device):
            shifts = self.history.draw_shifts(torch.cat(rows, 1), self.random_state.generator)
        shape = *support_x.shape[:batched], *[1] * (first_dim - batched), *feature_shape
        shifts = shifts.to(support_x.dtype).reshape(shape)
        return support_x + shifts, support_y, query_x + shifts, query_y


class _TaskHistory(Stateful):
    """The recent tasks' means, and the projection onto the directions in which they differ.

    Attributes:
        task_count: The number of tasks so far.
        means: `[_BUFFER_SIZE, features]`, a ring buffer.
        noise: `[blocks, size, size]`, the covariance that sampling gives a task's mean, summed
            over `noise_count` tasks since the last fit.
        projection: `[blocks, size, size]`, which multiplies row vectors. It is zero before a fit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_state({})

    def get_state(self) -> dict[str, Tensor]:
        counts = [self.task_count, self.noise_count, self.next_fit]
        return self.tensors | {"counts": torch.tensor(counts, device="cpu")}

    def set_state(self, state: dict[str, Tensor]) -> None:
        counts: Sequence[int] = (
            state.pop("counts").tolist() if state else (0, 0, _FIRST_FIT_TASK_COUNT)
        )
        self.task_count, self.noise_count, self.next_fit = counts
        self.tensors = state

    def draw_shifts(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """Record `[tasks, examples, features]`, and return the tasks' shifts in that order."""
        inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        task_count, _, feature_count = inputs.shape
        buffer, noise, projection = self._get_tensors(inputs)
        means = inputs.mean(1).nan_to_num_(0, 0, 0)  # One bad value must not reach other tasks.
        self._append_means(buffer, means)
        if self.task_count + _BUFFER_SIZE > self.next_fit:
            noise += _sum_sampling_covariances(inputs - means[:, None])
            self.noise_count += task_count
        stored_count = min(self.task_count, _BUFFER_SIZE)
        if self.task_count >= self.next_fit:
            projection.copy_(_fit_projection(buffer[:stored_count], noise / self.noise_count))
            noise.zero_()
            self.noise_count = 0
            self.next_fit = min(_FIT_GROWTH * self.task_count, self.task_count + _FIT_INTERVAL)
        partners = torch.randint(stored_count, (task_count,), generator=generator, device="cpu")
        differences = buffer.index_select(0, move_to_device(partners, buffer.device)).sub_(means)
        shifts = torch.bmm(_split_blocks(differences), projection)
        return shifts if len(shifts) == 1 else shifts.transpose(0, 1).flatten(1)[:, :feature_count]

    def _append_means(self, buffer: Tensor, means: Tensor) -> None:
        start = self.task_count % _BUFFER_SIZE
        if len(means) > _BUFFER_SIZE - start:
            self._append_means(buffer, means[: _BUFFER_SIZE - start])
            self._append_means(buffer, means[_BUFFER_SIZE - start :])
        else:
            buffer[start : start + len(means)] = means
            self.task_count += len(means)

    def _get_tensors(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `means`, `noise` and `projection`, with the device and dtype of `inputs`."""
        feature_count = inputs.shape[2]
        if not self.tensors:
            block_count, _, size = _split_blocks(inputs[0, :1]).shape
            self.tensors = {
                "means": inputs.new_zeros(_BUFFER_SIZE, feature_count),
                "noise": inputs.new_zeros(block_count, size, size),
                "projection": inputs.new_zeros(block_count, size, size),
            }
        means = self.tensors["means"]
        if means.shape[1] != feature_count:
            raise _create_shape_error(feature_count, means.shape[1])
        if (means.device, means.dtype) != (inputs.device, inputs.dtype) or means.is_inference():
            self.tensors = {
                name: tensor.to(inputs, copy=True) for name, tensor in self.tensors.items()
            }
        return self.tensors["means"], self.tensors["noise"], self.tensors["projection"]


def _create_shape_error(feature_count: int, expected_count: int) -> ValueError:
    return ValueError(
        f"mean-swap got inputs with {feature_count} features after inputs with {expected_count}. "
        "Pass batched=True for a batch of tasks, and use 'mean-swap:feature_dims=1' for sequences "
        "of varying length."
    )


def _split_blocks(rows: Tensor) -> Tensor:
    """Return `[rows, features]` as `[blocks, rows, size]`, padded with zeros."""
    if rows.shape[1] <= _BLOCK_SIZE:
        return rows[None]
    padded = F.pad(rows, (0, -rows.shape[1] % _BLOCK_SIZE))
    return padded.view(len(rows), -1, _BLOCK_SIZE).transpose(0, 1)


def _sum_sampling_covariances(centered_inputs: Tensor) -> Tensor:
    """Return each task's covariance divided by its number of examples, summed over the tasks."""
    example_count = centered_inputs.shape[1]
    blocks = _split_blocks(centered_inputs.flatten(0, 1).nan_to_num_(0, 0, 0))
    return blocks.mT @ blocks / (example_count * (example_count - 1))


def _fit_projection(means: Tensor, noise: Tensor) -> Tensor:
    """Keep of each generalized eigenvector the fraction of its variance that is not noise."""
    dtype = get_accumulation_dtype(means.device)
    blocks, noise = _split_blocks((means - means.mean(0)).to(dtype)), noise.to(dtype)
    total = blocks.mT @ blocks / (len(means) - 1) + noise
    variances = total.diagonal(dim1=1, dim2=2)
    factor = torch.linalg.cholesky(total + (_RIDGE * variances + (variances == 0)).diag_embed())
    inverse = factor.inverse()
    noise_fractions, directions = torch.linalg.eigh(inverse @ noise @ inverse.mT)
    task_fractions = 1 - noise_fractions / (1 - noise_fractions)
    # Pure noise reaches this multiple of its variance in some direction (Marchenko and Pastur).
    chance_ratio = (1 + math.sqrt(blocks.shape[2] / len(means))) ** 2
    minimum = max(_MIN_TASK_FRACTION, 1 - 1 / chance_ratio)
    gains = task_fractions.where((task_fractions > minimum) & (noise_fractions < 1), 0)
    projection: Tensor = inverse.mT @ directions * gains[:, None] @ (factor @ directions).mT
    return projection
