"""A prototypical network (Snell et al. 2017): it predicts the nearest class mean.

The training loop is in few_shot.py.
"""

from few_shot import FEATURE_COUNT, FewShotModel, main
from torch import Tensor


class Prototypical(FewShotModel):
    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        return -(queries[:, :, None] - summary[:, None]).square().sum(-1) / FEATURE_COUNT**0.5


if __name__ == "__main__":
    main(Prototypical, __doc__)
