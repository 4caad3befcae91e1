"""A memory-augmented network (Santoro et al. 2016): an LSTM writes, and queries read by content.

The training loop is in few_shot.py.
"""

import torch
from common import WAYS
from few_shot import FEATURE_COUNT, FewShotModel, main
from torch import Tensor, nn
from torch.nn import functional as F


class MANN(FewShotModel):
    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count)
        self.controller = nn.LSTM(FEATURE_COUNT + WAYS, FEATURE_COUNT, batch_first=True)
        self.head = nn.Linear(2 * FEATURE_COUNT, WAYS)

    def summarize_support(self, support: Tensor, labels: Tensor) -> Tensor:
        """Return the memory, which holds a key and a value for each example."""
        values, _ = self.controller(torch.cat([support, WAYS * labels], -1))
        return torch.cat([F.normalize(support, dim=-1), values], -1)

    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        keys, values = summary.chunk(2, -1)
        read_values = (queries @ keys.mT).softmax(-1) @ values
        return self.head(torch.cat([queries, read_values], -1))


if __name__ == "__main__":
    main(MANN, __doc__)
