"""The parts of a method, and the adapter that makes one of a public regularizer."""

from typing import Any

from torch import Generator, Tensor, nn

from mer_plugin import Regularizer
from mer_plugin._episodes import Episode
from mer_plugin.experiments.models.learners import MAML, ForwardOptions, ForwardOutput, Learner


class Component(nn.Module):
    """A subclass changes the episodes, the forward pass, the loss or the optimizer.

    `transform_batch` and `sample_tensors` run on the host. The other methods draw no random
    numbers and do not synchronize, so that a CUDA graph can replay them.
    """

    restarts_adam = False
    is_capturable = True

    def __init__(self, learner: Learner, weight: float = 1.0, eta: float = 1.0) -> None:
        super().__init__()
        self.weight, self.eta = weight, eta
        self.initial = learner.initial if isinstance(learner, MAML) else {}

    def transform_batch(self, batch: Episode, generator: Generator) -> Episode:
        return batch

    def sample_tensors(self, batch: Episode, generator: Generator, progress: float) -> list[Tensor]:
        """Return a training step's random tensors. `progress` is the finished fraction."""
        return []

    def configure_forward(
        self, options: ForwardOptions, batch: Episode, samples: list[Tensor]
    ) -> ForwardOptions:
        """Change the forward pass. In tests, `samples` is empty."""
        return options

    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor | float:
        return 0.0


class RegularizerComponent(Component):
    """Calls the three methods of a public regularizer, as a user's loop does."""

    def __init__(self, learner: Learner, regularizer: Regularizer, **inner_loop: Any) -> None:
        super().__init__(learner)
        self.mer = regularizer  # Stored checkpoints have this attribute's name in their keys.
        if isinstance(learner, MAML):
            regularizer.prepare_head(learner.network.head, **inner_loop)

    def transform_batch(self, batch: Episode, generator: Generator) -> Episode:
        return Episode(*self.mer.transform_episode(*batch, batched=True))

    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        penalty: Tensor = self.mer(result.adapted, initial=self.initial)
        return penalty
