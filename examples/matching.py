"""A matching network (Vinyals et al. 2016): attention over the support set's labels.

The training loop is in few_shot.py.
"""

import torch
from few_shot import FEATURE_COUNT, FewShotModel, main
from torch import Tensor
from torch.nn import functional as F


class Matching(FewShotModel):
    def summarize_support(self, support: Tensor, labels: Tensor) -> Tensor:
        return torch.cat([F.normalize(support, dim=-1), labels], -1)

    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        keys, labels = summary[..., :FEATURE_COUNT], summary[..., FEATURE_COUNT:]
        return ((10 * F.normalize(queries, dim=-1) @ keys.mT).softmax(-1) @ labels).log()


if __name__ == "__main__":
    main(Matching, __doc__)
