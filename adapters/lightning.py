"""learn2learn's `LightningMAML` with the regularizer."""

from typing import Any

import torch
from learn2learn.algorithms import LightningMAML
from torch import Tensor, nn

from mer_plugin import Regularizer
from mer_plugin.adapters.learn2learn import MERHook


class MERLightningMAML(LightningMAML):  # type: ignore[misc]
    """Use it in place of `LightningMAML`. A batch is the trainer's `accumulate_grad_batches` tasks.

    Like `LightningMAML`, it is a module of `pytorch_lightning`, and needs that package's `Trainer`.

    Args:
        model: As for `LightningMAML`, like all other arguments.
        regularizer: Any `Regularizer`. The default is `MutualExclusivenessRegularizer()`. Call its
            `prepare_head` yourself, before you create this module.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None = None,
        regularizer: Regularizer | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(model, loss, **arguments)
        self.mer = MERHook(self.model.module, 1, regularizer)
        self.regularizer = self.mer.regularizer

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # A callback may change the size, and a loader need not know its length.
        task_count = self.trainer.accumulate_grad_batches
        self.mer.tasks = batch_idx % task_count + 1 if self.trainer.is_last_batch else task_count
        if "transform_episode" in self.regularizer.required_methods:
            batch = self._transform_task(*batch)
        # The learner is local to meta_learn, but a clone shares its original's forward hooks.
        learners: list[nn.Module] = []
        with self.model.module.register_forward_hook(lambda clone, *_: learners.append(clone)):
            loss = super().training_step(batch, batch_idx)
        return self.mer(loss, learners[-1])

    def _transform_task(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's examples are consecutive, and its support examples come first."""
        indices = torch.arange(len(y), device="cpu")
        is_support = indices % (self.train_shots + self.train_queries) < self.train_shots
        support, query = indices[is_support], indices[~is_support]
        episode = self.regularizer.transform_episode(x[support], y[support], x[query], y[query])
        order = torch.cat([support, query]).argsort()
        return torch.cat(episode[::2])[order], torch.cat(episode[1::2])[order]
