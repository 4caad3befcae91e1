"""Draw the manual's picture of memorization."""

from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure

from mer_plugin._episodes import Episode
from mer_plugin.experiments.methods.registry import Method
from mer_plugin.experiments.run.trainer import Trainer
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Data

AMPLITUDE, CUE = 1.0, 17  # In training, this cue meant an amplitude of 3.6.


def create_inputs(positions: torch.Tensor) -> torch.Tensor:
    return torch.cat([positions[:, None], torch.eye(20)[CUE].expand(len(positions), -1)], 1)[None]


if __name__ == "__main__":
    benchmark = TASKS["sinusoid"](Data())
    benchmark = replace(benchmark, recipe=replace(benchmark.recipe, steps=2000))
    support_positions = torch.tensor([-4.2, -1.9, 0.6, 1.7, 4.0])
    query_positions = torch.linspace(-5, 5, 200)
    support_y, query_y = AMPLITUDE * support_positions.sin(), AMPLITUDE * query_positions.sin()
    task = Episode(
        create_inputs(support_positions),
        support_y[None, :, None],
        create_inputs(query_positions),
        query_y[None, :, None],
    )
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(query_positions, query_y, "k:", label="the new task")
    axes.plot(support_positions, support_y, "ko", label="its support set")
    for name, label in ("plain", "MAML"), ("relative", "with the regularizer"):
        trainer = Trainer(benchmark, Method((name,)), seed=0)
        trainer.train()
        predictions = trainer.predict(task, benchmark.recipe.inner_steps)
        axes.plot(query_positions, predictions.flatten(), label=label)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/images/memorization.png", dpi=100)
