"""The hook for higher."""

from typing import Any

from torch import Tensor

import mer_plugin


class MERHook(mer_plugin.MERHook):
    """`mer_plugin.MERHook` for higher: call `loss = mer(loss, fnet)` inside `innerloop_ctx`."""

    cut_off_remedy = (
        "Pass copy_initial_weights=False and track_higher_grads=True to higher.innerloop_ctx"
    )

    def copies(self, learner: Any) -> dict[str, Tensor]:
        # A gradient may be taken at these, and one at the model passes through them.
        if not hasattr(learner, "fast_params"):
            return {}
        return dict(zip(dict(learner.named_parameters()), learner.parameters(time=0), strict=True))
