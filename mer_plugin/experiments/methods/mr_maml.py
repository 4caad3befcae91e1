"""MR-MAML (W) of Yin, Tucker, Zhou, Levine and Finn 2020, after their code."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from mer_plugin._episodes import Episode
from mer_plugin.experiments.methods.components import Component
from mer_plugin.experiments.methods.penalties import sum_squares
from mer_plugin.experiments.models.learners import ForwardOptions, ForwardOutput, Learner


class FreshAdam(Component):
    """A new Adam at every step, which amounts to sign descent."""

    restarts_adam = True


class MRMAML(Component):
    """An encoder that is not adapted, with Gaussian kernels, and their summed KL to N(0, 1).

    These are the hyperparameters of their sinusoid notebook.
    """

    restarts_adam = True
    initial_raw_scale = -50.0

    def __init__(self, learner: Learner, weight: float = 5e-5) -> None:
        super().__init__(learner, weight)
        self.means = {
            name: p for name, p in self.initial.items() if name.startswith("encoder") and p.ndim > 1
        }
        self.raw_scales = nn.ParameterList(
            torch.full_like(p, self.initial_raw_scale) for p in self.means.values()
        )

    def sample_tensors(self, batch: Episode, generator: Generator, progress: float) -> list[Tensor]:
        return [torch.randn(mean.shape, generator=generator) for mean in self.means.values()]

    def configure_forward(
        self, options: ForwardOptions, batch: Episode, samples: list[Tensor]
    ) -> ForwardOptions:
        parts = zip(self.means, self._compute_scales(), samples, strict=False)
        kernels = {name: self.means[name] + scale * noise for name, scale, noise in parts}
        return options._replace(initial=options.initial | kernels, adapts_encoder=False)

    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        scales = torch.cat([scale.flatten() for scale in self._compute_scales()])
        scale_terms = (scales.square() - 1 - 2 * scales.log()).sum()
        return self.weight * (sum_squares(self.means) + scale_terms) / 2

    def _compute_scales(self) -> list[Tensor]:
        return [F.softplus(raw) + torch.finfo(torch.float32).eps for raw in self.raw_scales]


class MRMAMLWithAdam(MRMAML):
    """The hyperparameters of their code for pose prediction."""

    restarts_adam = False
    initial_raw_scale = -20.0
