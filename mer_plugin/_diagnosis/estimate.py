"""A mean with its confidence interval."""

import math
from typing import NamedTuple, Self

import torch

_Z_95 = 1.96  # standard errors in half of a 95% interval


class Estimate(NamedTuple):
    """A mean over tasks, and the half-width of its 95% confidence interval."""

    mean: float
    margin: float

    @classmethod
    def from_values(cls, values: torch.Tensor | list[float]) -> Self:
        values = torch.as_tensor(values, dtype=torch.float64, device="cpu")
        return cls(float(values.mean()), _Z_95 * float(values.std()) / len(values) ** 0.5)

    def normalize(self, chance: float, perfect: float) -> "Estimate":
        """Map `chance` to 0 and `perfect` to 1. An infinite `perfect` keeps the score's unit."""
        scale = math.copysign(1, perfect) if math.isinf(perfect) else perfect - chance
        if not scale:  # The constant predictor is perfect, so there is nothing to learn.
            return Estimate(0, 0)
        return Estimate((self.mean - chance) / scale, self.margin / abs(scale))

    def subtract(self, other: "Estimate") -> "Estimate":
        return Estimate(self.mean - other.mean, math.hypot(self.margin, other.margin))

    def exceeds(self, threshold: float = 0) -> bool:
        """Whether the mean is above `threshold`, and the whole interval is above zero."""
        return self.mean > max(threshold, self.margin)
