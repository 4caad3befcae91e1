"""A Siamese network (Koch et al. 2015): a weighted L1 distance, here trained on episodes.

The training loop is in few_shot.py.
"""

from few_shot import FEATURE_COUNT, FewShotModel, main
from torch import Tensor, nn


class Siamese(FewShotModel):
    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count)
        self.similarity = nn.Linear(FEATURE_COUNT, 1)
        nn.init.constant_(self.similarity.weight, -0.2)

    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        return self.similarity((queries[:, :, None] - summary[:, None]).abs())[..., 0]


if __name__ == "__main__":
    main(Siamese, __doc__)
