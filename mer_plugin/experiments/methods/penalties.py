"""The penalties that need more of a forward pass than the adapted parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Generator, Tensor

from mer_plugin import create_regularizer, shared_answer_penalty
from mer_plugin._episodes import Episode
from mer_plugin.experiments.methods.components import Component
from mer_plugin.experiments.models.learners import MAML, ForwardOutput, Learner, compute_task_losses


def sum_squares(parameters: Mapping[str, Tensor], prefixes: str | tuple[str, ...] = "") -> Tensor:
    sums = [p.square().sum() for name, p in parameters.items() if name.startswith(prefixes)]
    return torch.stack(sums).sum()


class SharedAnswer(Component):
    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        return shared_answer_penalty(result.predict_shared_queries(), weight=self.weight)


class PaperObjective(Component):
    """One of the paper's objectives, on the adapted encoder or else the learner's embeddings."""

    def __init__(
        self, learner: Learner, name: str, uses_encoder: bool, pairs: int | None = 4, **options: Any
    ) -> None:
        super().__init__(learner)
        self.uses_encoder = uses_encoder and isinstance(learner, MAML) and not learner.head_only
        self.generator = Generator()
        if isinstance(learner, MAML) and pairs:
            options |= {"pairs": pairs, "generator": self.generator}
            self.is_capturable = False
        encoder = "encoder" if self.uses_encoder else None
        self.mer = create_regularizer(name, encoder=encoder, **options)

    def sample_tensors(self, batch: Episode, generator: Generator, progress: float) -> list[Tensor]:
        self.generator.manual_seed(int(torch.randint(2**31, (), generator=generator)))
        return []

    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        penalty: Tensor = self.mer(result.adapted, None if self.uses_encoder else result.embeddings)
        return penalty


class NormRatio(Component):
    """What the paper's published MAML code computes, by our reading. It compares no tasks."""

    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        solver, encoder = (sum_squares(result.adapted, p) for p in (("solver", "head"), "encoder"))
        return self.weight / 2 * (solver / encoder - self.eta).square()


class WeightDecay(Component):
    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        return self.weight * sum_squares(self.initial)


class TAML(Component):
    """Jamal and Qi 2019: raise the unadapted entropy, or in regression lower Theil's index."""

    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        if batch.support_y.is_floating_point():
            losses = compute_task_losses(result.support_output, batch.support_y)
            ratios = losses / losses.mean()
            return self.weight * (ratios * ratios.log()).mean()
        log_p = result.support_output.log_softmax(-1)
        return self.weight * (log_p.exp() * log_p).sum(-1).mean()
