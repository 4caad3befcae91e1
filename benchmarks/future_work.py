"""The paper's future work, a learned η and a learned embedding, on `omniglot-small`."""

import argparse

import torch
from torch import Tensor, nn

from mer_plugin import MutualExclusivenessRegularizer
from mer_plugin._episodes import Episode
from mer_plugin.experiments.methods.components import Component
from mer_plugin.experiments.methods.registry import Method
from mer_plugin.experiments.models.learners import ForwardOutput, Learner
from mer_plugin.experiments.run.trainer import Trainer
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Data


class LearnedPenalty(Component):
    """`absolute` on the mean support image, in forms that cannot collapse.

    η stays within [0.5, 2], and the embedding is a projection on 16 orthonormal directions.
    """

    def __init__(self, learner: Learner, learns_eta: bool, learns_embedding: bool) -> None:
        super().__init__(learner)
        self.regularizer = MutualExclusivenessRegularizer("absolute")
        self.exponent = nn.Parameter(torch.zeros(()), requires_grad=learns_eta)
        self.directions = nn.Parameter(torch.randn(28 * 28, 16) / 28) if learns_embedding else None

    def compute_penalty(self, result: ForwardOutput, batch: Episode) -> Tensor:
        embeddings = batch.support_x.mean(1).flatten(1)
        if self.directions is not None:
            embeddings = embeddings @ torch.linalg.qr(self.directions).Q
        # Scaling the embeddings by η makes η the target of the ratio.
        return self.regularizer(result.adapted, 2 ** self.exponent.tanh() * embeddings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    benchmark = TASKS["omniglot-small"](Data(parser.parse_args().data))
    for learns_eta, learns_embedding in (False, False), (True, False), (False, True):
        trainer = Trainer(benchmark, Method(("plain",)), seed=0)
        trainer.components.append(LearnedPenalty(trainer.learner, learns_eta, learns_embedding))
        trainer.optimizer.add_param_group({"params": trainer.components[-1].parameters()})
        trainer.train()
        accuracy = trainer.test(1).mean()
        print(f"learned η: {learns_eta}, learned embedding: {learns_embedding}: {accuracy:.1f}%")
