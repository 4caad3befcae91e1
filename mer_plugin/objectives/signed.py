"""Equation 5 and Algorithm 1 of the paper."""

from torch import Tensor

from mer_plugin._geometry.batch import Batch
from mer_plugin.objectives._base import TargetRatioObjective


class Signed(TargetRatioObjective):
    """The mean of η - ratio. η moves its value, and not its gradient."""

    def forward(self, batch: Batch) -> Tensor:
        return batch.mean_over_pairs(self.eta - batch.ratios)
