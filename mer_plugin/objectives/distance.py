"""Equation 2 of the paper."""

from torch import Tensor

from mer_plugin._geometry.batch import Batch
from mer_plugin.objectives._base import Objective


class Distance(Objective):
    """Minus the mean distance between the tasks' solvers. It has no lower bound."""

    def forward(self, batch: Batch) -> Tensor:
        return -batch.distances.sum() / max(len(batch.distances), 1)
