"""Equation 4 of the paper."""

from torch import Tensor

from mer_plugin._geometry.batch import Batch
from mer_plugin.objectives._base import TargetRatioObjective


class Absolute(TargetRatioObjective):
    """The mean of |η - ratio|. While every ratio is below η, its gradient is that of `Ratio`."""

    def forward(self, batch: Batch) -> Tensor:
        return batch.mean_over_pairs((self.eta - batch.ratios).abs())
