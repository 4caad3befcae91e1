"""Equation 3 of the paper."""

from torch import Tensor

from mer_plugin._geometry.batch import Batch
from mer_plugin.objectives._base import Objective


class Ratio(Objective):
    """Minus the mean ratio of the solvers' distance to the embeddings'. It has no lower bound."""

    needs_embeddings = True

    def forward(self, batch: Batch) -> Tensor:
        return -batch.mean_over_pairs(batch.ratios)
