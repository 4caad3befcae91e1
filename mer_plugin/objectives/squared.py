"""A smooth form of the paper's equation 4."""

from torch import Tensor

from mer_plugin._geometry.batch import Batch
from mer_plugin.objectives._base import TargetRatioObjective


class Squared(TargetRatioObjective):
    """The mean of (η - ratio)²."""

    def forward(self, batch: Batch) -> Tensor:
        return batch.mean_over_pairs((self.eta - batch.ratios).square())
