"""The two rules that weaken `relative` where a zero output layer would do harm."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mer_plugin._geometry import distributed
from mer_plugin._geometry.batch import Batch
from mer_plugin._tasks.inputs import stack_tasks
from mer_plugin._torch.scalars import HostScalar
from mer_plugin._torch.state import Stateful

_CLOSED_STRENGTH = 1e-3  # Not 0, so that the gradient exists and `statistics` shows the penalty.
_MEMORIZED_RATIO = 0.005  # Backbones that must adapt stayed above it on all small benchmarks.
_MIN_PEAK_RATIO = 3  # The ratio must fall by this factor, since it can be low before training.
_MIN_THRESHOLD = 0.25  # Below it no fall is needed: the model memorized before the first call.
_EMA_ALPHA = 0.03  # The gate then needs at least 23 calls to open.
_MAX_RATIO = 10.0  # One task that diverges must not dominate the moving average.

_TEST_CALL_COUNT = 10  # Later, a backbone that memorizes also makes the updates similar.
_SHARED_LABEL_COSINE = 0.12  # Spoken digits give about 0.2, and arbitrary labels under 0.1.
_SHARED_LABEL_STRENGTH = 0.1  # A few classes for each label also pass the test, and need this much.
_POWER_ITERATION_COUNT = 4


class _StrengthRule(Stateful):
    """A factor on the penalty that is computed on the device, and at some call becomes final."""

    def __init__(self, **defaults: float) -> None:
        super().__init__(**defaults)
        self._final_strength = HostScalar()

    def set_state(self, state: dict[str, Tensor]) -> None:
        super().set_state(state)
        self._final_strength = HostScalar()

    @property
    def final_strength(self) -> float:
        """0 until the host knows the final strength. From then on, the rule costs nothing."""
        return self._final_strength.get_value()

    def _publish_strength(self, batch: Batch, final_strength: Tensor) -> None:
        # Ranks must stop communicating at the same call, which a delayed copy cannot ensure.
        if final_strength.is_cpu or batch.process_group is None:
            self._final_strength.start_copy(final_strength)


class Gate(_StrengthRule):
    """Opens permanently once the tasks' adapted backbones are nearly equal.

    The output layer can store predictions, but it also carries the gradient that adapts the
    backbone. While the backbones differ between tasks, it is needed for that.

    `level` is a moving average of the backbones' distance over its threshold, and is below 1 once
    the gate is open. `peak` follows that distance upwards only.
    """

    def __init__(self) -> None:
        super().__init__(level=2.0, peak=0.0)

    def forward(
        self, batch: Batch, backbone: tuple[str, ...], target_count: int, squared_norm: Tensor
    ) -> Tensor | float:
        """Return the strength. `squared_norm` is that of the initial output layer."""
        if self.final_strength:
            return self.final_strength
        level, peak = (self.tensors[name].to(squared_norm.device) for name in ("level", "peak"))
        if torch.is_grad_enabled():
            spread, has_pairs = batch.spread(backbone)
            # The ratio is NaN, and is skipped, for a single task and for one that diverged.
            denominator = squared_norm * (_MEMORIZED_RATIO / target_count * has_pairs)
            ratio = (spread.to(squared_norm.device) / denominator).float()
            threshold = (peak / _MIN_PEAK_RATIO).clamp(_MIN_THRESHOLD, 1)
            is_counted = (level >= 1) & (ratio >= 0)
            level = torch.where(is_counted, _update_ema(level, ratio / threshold), level)
            peak = torch.where(is_counted, _update_ema(peak, ratio).maximum(peak), peak)
            if not self.store_tensors({"level": level, "peak": peak}):
                return 1.0  # Under vmap, a gate without state would never open.
            self._publish_strength(batch, level < 1)
        return torch.full_like(level, _CLOSED_STRENGTH).masked_fill(level < 1, 1)


def _update_ema(average: Tensor, value: Tensor) -> Tensor:
    return average.lerp(value.clamp(max=_MAX_RATIO), _EMA_ALPHA)


class SharedLabelTest(_StrengthRule):
    """Weakens the penalty if a label means the same in all tasks, so that the head holds a prior.

    The evidence is that in the first calls, different tasks move a label's row the same way.
    `distance_sum` adds up 1 minus the cosine of those updates.
    """

    def __init__(self) -> None:
        super().__init__(distance_sum=0.0, call_count=0.0)

    def get_strength(self, device: torch.device) -> Tensor | float:
        if self.final_strength:
            return self.final_strength
        return self._compute_strength(*self._get_tensors(device))

    def add_batch(self, batch: Batch, name: str) -> None:
        """Record the updates of the matrix `name`, which has a row for each class."""
        if self.final_strength or not torch.is_grad_enabled():
            return
        cosine = _compute_same_label_cosine(batch, name)
        distance_sum, call_count = self._get_tensors(cosine.device)
        is_counted = (call_count < _TEST_CALL_COUNT) & cosine.isfinite()
        distance_sum = torch.where(is_counted, distance_sum + (1 - cosine), distance_sum)
        call_count = call_count + is_counted
        self.store_tensors({"distance_sum": distance_sum, "call_count": call_count})
        strength = self._compute_strength(distance_sum, call_count)
        self._publish_strength(batch, strength * (call_count >= _TEST_CALL_COUNT))

    def _get_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.tensors["distance_sum"].to(device), self.tensors["call_count"].to(device)

    @staticmethod
    def _compute_strength(distance_sum: Tensor, call_count: Tensor) -> Tensor:
        is_shared = distance_sum < (1 - _SHARED_LABEL_COSINE) * _TEST_CALL_COUNT
        is_shared = is_shared & (call_count >= _TEST_CALL_COUNT)
        return torch.ones_like(distance_sum).masked_fill(is_shared, _SHARED_LABEL_STRENGTH)


def _compute_same_label_cosine(batch: Batch, name: str) -> Tensor:
    """Return the mean cosine between two tasks' updates of the same row. One task gives NaN.

    The updates' first principal direction is removed: it is the mean feature, whatever the labels.
    """
    adapted = stack_tasks(batch.tasks.columns[name]).detach().float()
    updates = (adapted - batch.start[name].detach().to(adapted)).flatten(2)
    direction = batch.mean_over_tasks(updates[:, 0])
    for _ in range(_POWER_ITERATION_COUNT):
        coefficients = (updates * direction).sum(2, keepdim=True)
        direction = F.normalize(batch.mean_over_tasks((coefficients * updates).sum(1)), dim=0)
    rows = F.normalize(updates - (updates * direction).sum(2, keepdim=True) * direction, dim=2)
    task_count = rows.new_full((), len(rows))
    if batch.process_group is not None:
        task_count = distributed.sum_over_ranks(task_count, batch.process_group)
    all_pairs = batch.mean_over_tasks(rows).square().sum() * task_count
    self_pairs = batch.mean_over_tasks(rows.square().sum((1, 2)))
    cosine: Tensor = (all_pairs - self_pairs) / ((task_count - 1) * rows.shape[1])
    return cosine
