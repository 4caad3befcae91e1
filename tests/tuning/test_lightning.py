"""`tune` around a real `Trainer.fit`, under both of Lightning's package names."""

import networks
import pytest
import torch
from conftest import import_library

from mer_plugin import create_regularizer, tune

EPOCH_COUNT = 9


@pytest.fixture(params=["lightning", "pytorch_lightning"])
def train(request):
    lightning = import_library(request.param)
    callback_class = import_library("mer_plugin.adapters.lightning_tune").TuneCallback

    class MAML(lightning.LightningModule):
        def __init__(self, regularizer):
            super().__init__()
            self.model, self.regularizer = networks.create_classifier(), regularizer

        def training_step(self, episodes):
            losses, learners = zip(*(networks.adapt(self.model, e) for e in episodes), strict=True)
            return sum(losses) / 2 + self.regularizer(learners, initial=self.model)

        def validation_step(self, _):
            self.log("head_norm", self.model[2].weight.norm(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    def fit_module(regularizer, monitor="head_norm"):
        module = MAML(regularizer)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCH_COUNT,
            callbacks=[callback_class(monitor)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = torch.utils.data.DataLoader([networks.sample_class_episodes(2)], batch_size=None)
        trainer.fit(module, loader, loader)
        fit_module.step_counts.append(trainer.global_step)
        trainer.validate(module, loader, verbose=False)
        return module

    fit_module.step_counts = []
    return fit_module


def test_fit_reports_scores_is_pruned_and_returns_its_module(train):
    candidates = ["relative", "relative:weight=0"]
    trial = tune(train, maximize=False, candidates=candidates, progress=False)
    assert [run.status for run in trial.runs] == ["finished", "pruned"]
    assert [len(run.scores) for run in trial.runs] == train.step_counts
    assert train.step_counts[0] == EPOCH_COUNT > train.step_counts[1]
    assert trial.best_result.model[2].weight.norm().item() == pytest.approx(
        trial.runs[0].scores[-1]
    )


def test_callback_does_nothing_outside_tune_but_checks_its_metric(train):
    train(create_regularizer("plain"))
    assert train.step_counts == [EPOCH_COUNT]
    with pytest.raises(ValueError, match=r"logged only \['head_norm'\]"):
        train(create_regularizer("plain"), monitor="val_loss")
