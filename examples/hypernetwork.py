"""A few-shot hypernetwork: it generates a classifier's weights from the support set.

The training loop is in few_shot.py.
"""

import torch
from common import WAYS
from few_shot import FEATURE_COUNT, FewShotModel, main
from torch import Tensor, nn


class Hypernetwork(FewShotModel):
    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count)
        self.generator = nn.Sequential(
            nn.Linear(FEATURE_COUNT + WAYS, 128), nn.ReLU(), nn.Linear(128, FEATURE_COUNT + 1)
        )
        self.base = nn.Parameter(torch.randn(WAYS, FEATURE_COUNT + 1) / FEATURE_COUNT**0.5)

    def summarize_support(self, support: Tensor, labels: Tensor) -> Tensor:
        """Return each class's weight and bias, which are the task parameters."""
        class_means = super().summarize_support(torch.cat([support, labels], -1), labels)
        return self.base + self.generator(class_means) / FEATURE_COUNT**0.5

    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        return queries @ summary[..., :-1].mT + summary[:, None, :, -1]


if __name__ == "__main__":
    main(Hypernetwork, __doc__)
