"""Neuromodulation: a controller reads the support set and gates a base network's units.

The training loop is in few_shot.py.
"""

from common import WAYS
from few_shot import FEATURE_COUNT, FewShotModel, main
from torch import Tensor, nn


class Neuromodulated(FewShotModel):
    def __init__(self, channel_count: int, unit_count: int = 256) -> None:
        super().__init__(channel_count)
        self.controller = nn.Sequential(
            nn.Flatten(), nn.Linear(WAYS * FEATURE_COUNT, unit_count), nn.Sigmoid()
        )
        self.hidden, self.head = nn.Linear(FEATURE_COUNT, unit_count), nn.Linear(unit_count, WAYS)

    def summarize_support(self, support: Tensor, labels: Tensor) -> Tensor:
        """Return one gate for each hidden unit."""
        return self.controller(super().summarize_support(support, labels))

    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        return self.head(summary[:, None] * self.hidden(queries).tanh())


if __name__ == "__main__":
    main(Neuromodulated, __doc__)
