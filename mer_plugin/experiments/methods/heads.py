"""Baselines that keep the labels out of the output layer, by choosing its initial value."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mer_plugin._episodes import Episode
from mer_plugin.experiments.methods.components import Component
from mer_plugin.experiments.models.learners import ForwardOptions

_HEAD_NAMES = ("head.weight", "head.bias")


class Zeroing(Component):
    """Kao, Chiu and Chen 2022: the output layer starts every task at zero."""

    applies_in_training = True

    def configure_forward(
        self, options: ForwardOptions, batch: Episode, samples: list[Tensor]
    ) -> ForwardOptions:
        if self.training and not self.applies_in_training:
            return options
        zeros = {n: torch.zeros_like(self.initial[n], requires_grad=True) for n in _HEAD_NAMES}
        return options._replace(initial=options.initial | zeros)


class ZeroingInTests(Zeroing):
    applies_in_training = False


class Unicorn(Component):
    """Ye and Chao 2022: every class starts from one learned vector, here the layer's first row."""

    def configure_forward(
        self, options: ForwardOptions, batch: Episode, samples: list[Tensor]
    ) -> ForwardOptions:
        head = {name: self.initial[name][:1].expand_as(self.initial[name]) for name in _HEAD_NAMES}
        return options._replace(initial=options.initial | head)


class ProtoMAML(Component):
    """Triantafillou et al. 2020: it starts at weight 2c and bias -|c|², for class means c.

    `lr_factor` multiplies both, as an inverse temperature.
    """

    adapts = True

    def configure_forward(
        self, options: ForwardOptions, batch: Episode, samples: list[Tensor]
    ) -> ForwardOptions:
        def create_head(features: Tensor) -> tuple[Tensor, Tensor]:
            members = F.one_hot(batch.support_y, len(self.initial["head.bias"])).to(features).mT
            means = members @ features / members.sum(2, keepdim=True).clamp_min(1)
            return 2 * options.lr_factor * means, -options.lr_factor * means.square().sum(2)

        return options._replace(create_head=create_head, adapts=self.adapts)


class Prototypical(ProtoMAML):
    """Snell et al. 2017: with no inner step, that layer ranks classes by squared distance."""

    adapts = False
