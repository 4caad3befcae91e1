"""A relation network (Sung et al. 2018): a learned comparison, here trained by cross-entropy.

The training loop is in few_shot.py.
"""

import torch
from few_shot import FEATURE_COUNT, FewShotModel, main
from torch import Tensor, nn


class Relation(FewShotModel):
    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count)
        self.relation = nn.Sequential(nn.Linear(2 * FEATURE_COUNT, 64), nn.ReLU(), nn.Linear(64, 1))

    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        pairs = torch.broadcast_tensors(queries[:, :, None], summary[:, None])
        return self.relation(torch.cat(pairs, -1))[..., 0]


if __name__ == "__main__":
    main(Relation, __doc__)
