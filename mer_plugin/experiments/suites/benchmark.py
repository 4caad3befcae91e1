"""What a task consists of: its data, its learner and its training configuration."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from mer_plugin._labels import ProblemType
from mer_plugin.experiments.data.samplers import DeviceSampler, Sampler
from mer_plugin.experiments.data.source import Data
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.models.learners import MAML, Learner
from mer_plugin.experiments.models.networks import Network

__all__ = ["Benchmark", "Data", "TrainingConfig", "create_maml_factory", "load_benchmark"]


@dataclass(frozen=True)
class TrainingConfig:
    """How a model is trained and scored. Every method of a comparison shares it."""

    steps: int
    tasks: int
    inner_steps: int
    inner_rate: float
    outer_rate: float
    anneal: bool = True  # `outer_rate` decays linearly to zero over the second half
    clip: float | None = None  # the maximum norm of the outer gradient
    head_only: bool = False
    longer_test: int | None = None  # a second number of inner steps to score with
    episodes: int = 300

    @property
    def test_steps(self) -> list[int]:
        return sorted({self.inner_steps, self.longer_test or self.inner_steps})


@dataclass(frozen=True)
class Benchmark:
    description: str
    recipe: TrainingConfig
    learner: Callable[[TrainingConfig], Learner]
    train: Sampler
    validation: Sampler
    test: Sampler
    problem_type: ProblemType
    digest: str = ""  # SHA-256 of the source data

    @property
    def is_classification(self) -> bool:
        return self.problem_type == "classification"

    def to(self, device: torch.device | str) -> "Benchmark":
        """Return a copy whose data and batches are on `device`. Generators stay on the CPU."""
        train, validation, test = (
            DeviceSampler(sampler, torch.device(device))
            for sampler in (self.train, self.validation, self.test)
        )
        return replace(self, train=train, validation=validation, test=test)


def load_benchmark(build: Callable[[Data], Benchmark], data: Data) -> Benchmark:
    """Build a benchmark, and raise `InputError` for options in `data` that it did not read."""
    benchmark = build(data)
    if unused_options := data.get_unused_options():
        raise InputError(
            f"This task does not use {' or '.join(unused_options)}. Leave that out; or, to compare "
            "on a table of your own, name no task and give --data, --task-column and --target."
        )
    suffix = f", split {data.split_index}" if data.split_index else ""
    return replace(benchmark, description=benchmark.description + suffix, digest=data.digest)


def create_maml_factory(network: Callable[[], Network]) -> Callable[[TrainingConfig], Learner]:
    return lambda config: MAML(network(), config.inner_rate, head_only=config.head_only)
