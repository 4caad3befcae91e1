"""What each regularizer adds to a step of second-order MAML in plain torch, with one inner step."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from harness import (
    Call,
    Table,
    count_operators,
    create_conv4,
    create_mlp,
    format_overhead,
    time_rounds,
)
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy, mse_loss

from mer_plugin import MERHook, create_regularizer

INNER_LR = 0.01
WAYS = 5
WARMUP_STEP_COUNT = 11  # In its first 10 steps, `relative` also tests what the labels mean.
NAMES = ["relative", "head-decay", "normalized-head", "mean-swap"]
LABEL_AUGMENTATIONS = {"classification": "shuffle", "regression": "offset"}


class Problem(NamedTuple):
    create_model: Callable[[], nn.Sequential]
    problem_type: str
    input_shape: tuple[int, ...]  # tasks, examples and features
    seconds: float


PROBLEMS = {
    "Conv4 classifier": Problem(create_conv4, "classification", (10, WAYS, 1, 28, 28), 16),
    "MLP classifier": Problem(
        partial(create_mlp, 384, 64, 64, WAYS), "classification", (10, WAYS, 384), 4
    ),
    "MLP regressor": Problem(partial(create_mlp, 1, 40, 40, 1), "regression", (25, 10, 1), 4),
}


def create_step(problem: Problem, name: str, is_batched: bool, device: str) -> Call:
    """Return a step that calls the regularizer's required methods, which for `plain` are none."""
    torch.manual_seed(0)
    model, (task_count, example_count, *_) = problem.create_model().to(device), problem.input_shape
    regularizer = create_regularizer(name, problem_type=problem.problem_type)
    model[-1] = regularizer.prepare_head(model[-1], inner_lr=INNER_LR)
    optimizer, initial = torch.optim.Adam(model.parameters(), 1e-4), dict(model.named_parameters())
    has_penalty = "forward" in regularizer.required_methods
    has_transform = "transform_episode" in regularizer.required_methods
    hook = MERHook(model, task_count, regularizer) if has_penalty and not is_batched else None
    x = torch.randn(2, *problem.input_shape, device=device)
    if problem.problem_type == "regression":
        y, loss_fn = torch.randn(2, task_count, example_count, 1, device=device), mse_loss
    else:
        y, loss_fn = torch.arange(WAYS, device=device).repeat(2, task_count, 1), cross_entropy
    batch = x[0], y[0], x[1], y[1]

    def compute_loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss_fn(functional_call(model, parameters, x), y)

    def adapt_task(*episode: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if is_batched:
            gradients = grad(compute_loss)(initial, *episode[:2]).values()
        else:
            loss = compute_loss(initial, *episode[:2])
            gradients = torch.autograd.grad(loss, list(initial.values()), create_graph=True)
        pairs = zip(initial.items(), gradients, strict=True)
        learner = {key: parameter - INNER_LR * gradient for (key, parameter), gradient in pairs}
        return compute_loss(learner, *episode[2:]), learner

    def run_step() -> None:
        for episode in [batch] if is_batched else zip(*batch, strict=True):
            if has_transform:
                episode = regularizer.transform_episode(*episode, batched=is_batched)
            if is_batched:
                losses, learners = vmap(adapt_task)(*episode)
                loss = losses.mean()
                loss = loss + regularizer(learners, initial=model) if has_penalty else loss
            else:
                loss, learner = adapt_task(*episode)
                loss = loss if hook is None else hook(loss, learner)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def create_cases(device: str) -> Iterator[tuple[dict[str, object], dict[str, Call], float]]:
    """Yield each row's labels, its steps by column with `Alone` first, and its seconds."""
    for model_name, problem in PROBLEMS.items():
        names = {"Alone": "plain"} | {f"`{name}`": name for name in NAMES}
        names["`shuffle` or `offset`"] = LABEL_AUGMENTATIONS[problem.problem_type]
        for loop_name, is_batched in ("batched", True), ("task by task", False):
            steps = {key: create_step(problem, n, is_batched, device) for key, n in names.items()}
            for _ in range(WARMUP_STEP_COUNT):
                steps["`relative`"]()
            yield {"Model": model_name, "Loop": loop_name}, steps, problem.seconds


def measure_overheads(device: str) -> Table:
    for labels, steps, seconds in create_cases(device):
        times = time_rounds(steps, device, seconds)
        baseline_times = times.pop("Alone")
        row = labels | {"Alone": f"{1000 * median(baseline_times):.1f} ms"}
        yield row | {name: format_overhead(each, baseline_times) for name, each in times.items()}


def measure_operator_counts(device: str) -> Table:
    for labels, steps, _ in create_cases(device):
        for step in 2 * list(steps.values()):  # The first steps initialize state.
            step()
        counts = {name: count_operators(step) for name, step in steps.items()}
        baseline = counts.pop("Alone")
        yield labels | {"Alone": baseline} | {n: f"{c - baseline:+}" for n, c in counts.items()}
