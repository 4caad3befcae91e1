"""The one trainer behind the demo, the comparisons and the accuracy tests."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from mer_plugin import Diagnosis, Regularizer, create_regularizer, diagnose
from mer_plugin._episodes import Episode
from mer_plugin._isolation import fork_seeded_rng
from mer_plugin._torch.modes import move_to_device
from mer_plugin.experiments.data.samplers import Sampler
from mer_plugin.experiments.methods.components import Component, RegularizerComponent
from mer_plugin.experiments.methods.registry import Method, get_method_version
from mer_plugin.experiments.models.learners import (
    ForwardOptions,
    ForwardOutput,
    compute_task_losses,
)
from mer_plugin.experiments.run.cuda_graph import GraphedStep
from mer_plugin.experiments.suites.benchmark import Benchmark
from mer_plugin.regularizers._random_state import RandomState

VALIDATION_SEED, TEST_SEED = 1_000_001, 1_000_002
_CURVE_POINT_COUNT = 8
_CURVE_EPISODE_DIVISOR = 20  # A point of the plotted curve takes this part of the test's episodes.
_SCORED_ELEMENT_COUNT = 2**17  # query inputs in one batch of scored episodes


class Trainer:
    """One method and seed. The same seed gives every method the same initialization.

    Args:
        regularizer: Replaces the method's components, for a candidate of `tune`.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        method: Method,
        seed: int,
        device: str = "cpu",
        regularizer: Regularizer | None = None,
    ) -> None:
        self.benchmark, self.config = benchmark.to(device), benchmark.recipe
        self.method, self.device = method, torch.device(device)
        with fork_seeded_rng(seed):
            self.learner = benchmark.learner(self.config).to(device)
            parts = [(regularizer, {})] if regularizer else method.parts
            self.components = [self._create_component(*part) for part in parts]
            self.modules = nn.ModuleList([self.learner, *self.components]).to(device)
            for module in self.modules.modules():
                if isinstance(module, RandomState):
                    module.generator.initial_seed()  # Its first use seeds it.
        self.parameters = list(self.modules.parameters())
        is_cuda, lr = self.device.type == "cuda", self.config.outer_rate
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(
            self.parameters,
            torch.tensor(lr, device=device) if is_cuda else lr,
            fused=True,
            capturable=is_cuda,
        )
        is_graphed = is_cuda and all(component.is_capturable for component in self.components)
        self._run_update = GraphedStep(self._update_model) if is_graphed else self._update_model
        self.generator = Generator().manual_seed(seed)
        self.version, self.step_count = get_method_version(str(method)), 0
        self.curve: list[tuple[int, float]] = []

    def step(self) -> None:
        """Take one outer step. On a GPU, it does not synchronize after the warm-up."""
        batch = self.benchmark.train(self.config.tasks, self.generator)
        progress, samples = self.step_count / self.config.steps, []
        for component in self.components:
            batch = component.transform_batch(batch, self.generator)
        for component in self.components:
            tensors = component.sample_tensors(batch, self.generator, progress)
            samples.append([move_to_device(tensor, self.device) for tensor in tensors])
        if self.config.anneal:
            self._set_lr(self.config.outer_rate * min(1, 2 * (1 - progress)))
        self._run_update(batch, samples)
        self.step_count += 1

    def train(
        self, after_step: Callable[[], object] = lambda: None, until: int | None = None
    ) -> None:
        """Train up to the step `until`, by default the last, and record the validation curve."""
        steps, count = self.config.steps, _CURVE_POINT_COUNT
        curve_steps = {steps * (index + 1) // count for index in range(count)}
        while self.step_count < (steps if until is None else until):
            self.step()
            if self.step_count in curve_steps:
                scores = self.validate(self.config.episodes // _CURVE_EPISODE_DIVISOR)
                self.curve.append((self.step_count, float(scores.mean())))
            after_step()

    @torch.no_grad()
    def predict(self, batch: Episode, steps: int) -> Tensor:
        self.modules.eval()
        on_device = Episode(*(tensor.to(self.device) for tensor in batch))
        output = self._run_learner(on_device, steps, [[] for _ in self.components]).output
        self.modules.train()
        return output.to(batch.query_x.device)

    def validate(self, episode_count: int) -> Tensor:
        predict = partial(self.predict, steps=self.config.inner_steps)
        return compute_scores(predict, self.benchmark.validation, episode_count, VALIDATION_SEED)

    def test(self, steps: int) -> Tensor:
        predict = partial(self.predict, steps=steps)
        return compute_scores(predict, self.benchmark.test, self.config.episodes, TEST_SEED)

    def diagnose(self, episode_count: int = 50) -> Diagnosis:
        generator = Generator().manual_seed(VALIDATION_SEED)
        samplers = self.benchmark.train, self.benchmark.validation
        batch, held_out = (sample(episode_count, generator) for sample in samplers)

        def predict(support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
            task = Episode(support_x[None], support_y[None], query_x[None], batch.query_y[:1])
            return self.predict(task, self.config.inner_steps)[0]

        # `predict` changes no module, so there is nothing for `diagnose` to restore.
        return diagnose(
            predict,
            [batch],
            [held_out],
            model=[],
            episodes=episode_count,
            batched=True,
            progress=False,
        )

    def _create_component(
        self, factory: Regularizer | str | Callable[..., Component], values: dict[str, float]
    ) -> Component:
        if isinstance(factory, str):
            factory = create_regularizer(
                factory, problem_type=self.benchmark.problem_type, **values
            )
        if not isinstance(factory, Regularizer):
            return factory(self.learner, **values)
        inner_lr, inner_steps = self.config.inner_rate, self.config.inner_steps
        return RegularizerComponent(
            self.learner, factory, inner_lr=inner_lr, inner_steps=inner_steps
        )

    def _set_lr(self, lr: float) -> None:
        [group] = self.optimizer.param_groups
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def _run_learner(
        self, batch: Episode, steps: int, samples: list[list[Tensor]]
    ) -> ForwardOutput:
        options = ForwardOptions({}, self.method.lr_factor)
        for component, tensors in zip(self.components, samples, strict=True):
            options = component.configure_forward(options, batch, tensors)
        result: ForwardOutput = self.learner(batch, steps, options)
        return result

    def _update_model(self, batch: Episode, samples: list[list[Tensor]]) -> None:
        result = self._run_learner(batch, self.config.inner_steps, samples)
        is_classification = self.benchmark.is_classification
        loss = compute_task_losses(result.output, result.targets, is_classification).mean()
        for component in self.components:
            loss = loss + component.compute_penalty(result, batch)
        self.optimizer.zero_grad()
        loss.backward()
        if self.config.clip:
            norm = nn.utils.clip_grad_norm_(self.parameters, self.config.clip, foreach=True)
            # As under a GradScaler, fused Adam skips the step if an inner loop overflowed.
            vars(self.optimizer)["found_inf"] = (~norm.isfinite()).float()
        if any(component.restarts_adam for component in self.components):
            self.optimizer.state.clear()
        self.optimizer.step()


def describe_hardware(device: str) -> str:
    """Return the device, the version of torch, and on a GPU the operations that use TF32."""
    if torch.device(device).type != "cuda":
        return f"{device}, torch {torch.__version__}"
    cudnn: Any = torch.backends.cudnn
    backends = {"convolutions": cudnn.conv, "products": torch.backends.cuda.matmul}
    names = [name for name, backend in backends.items() if backend.fp32_precision == "tf32"]
    tf32 = f"TF32 {' and '.join(names)}" if names else "no TF32"
    return f"{torch.cuda.get_device_name(device)}, {tf32}, torch {torch.__version__}"


def compute_scores(
    predict: Callable[[Episode], Tensor], sampler: Sampler, episode_count: int, seed: int
) -> Tensor:
    """Return each episode's accuracy in percent, or its MSE. The seed fixes the episodes."""
    generator = Generator().manual_seed(seed)
    batch_size = max(1, _SCORED_ELEMENT_COUNT // sampler(1, generator).query_x.numel())
    scores = []
    for start in range(0, episode_count, batch_size):
        batch = sampler(min(batch_size, episode_count - start), generator)
        output = predict(batch)
        if batch.query_y.is_floating_point():
            scores.append(compute_task_losses(output, batch.query_y))
        else:
            accuracy = 100 * (output.argmax(-1) == batch.query_y).float().mean(1)
            scores.append(accuracy.masked_fill(output.isnan().any((1, 2)), torch.nan))
    return torch.cat(scores).cpu()
