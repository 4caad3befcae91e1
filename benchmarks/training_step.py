"""What the hook adds to a step of second-order MAML, 5-way 1-shot."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median

import torch
from harness import (
    Call,
    Table,
    create_bert,
    create_conv4,
    create_resnet12,
    format_overhead,
    measure_peak_bytes,
    time_medians,
    time_rounds,
)
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from mer_plugin import MutualExclusivenessRegularizer
from mer_plugin.adapters.torchmeta import patch
from mer_plugin.experiments.data.samplers import Classification, Groups
from mer_plugin.experiments.methods.registry import Method
from mer_plugin.experiments.models.learners import MAML
from mer_plugin.experiments.models.networks import create_conv4 as batched_conv4
from mer_plugin.experiments.run.trainer import Trainer
from mer_plugin.experiments.suites.benchmark import Benchmark, TrainingConfig

TASK_COUNT = 10
ROW_SECONDS = 9
Adapted = Iterator[tuple[Tensor, object]]
"""Each task's query loss and learner, from `[tasks, 2, ways, ...]` support and query images."""


def adapt_with_torch(model: nn.Module, images: Tensor, y: Tensor) -> Adapted:
    def compute_loss(parameters: dict[str, Tensor], x: Tensor) -> Tensor:
        output = functional_call(model, parameters, x)
        return cross_entropy(getattr(output, "logits", output), y)

    initial = dict(model.named_parameters())
    for support, query in images:
        gradients = torch.autograd.grad(
            compute_loss(initial, support), list(initial.values()), create_graph=True
        )
        learner = {
            name: p - 0.1 * g for (name, p), g in zip(initial.items(), gradients, strict=True)
        }
        yield compute_loss(learner, query), learner


def adapt_with_learn2learn(model: nn.Module, images: Tensor, y: Tensor) -> Adapted:
    maml = import_module("learn2learn").algorithms.MAML(model, 0.1)
    for support, query in images:
        learner = maml.clone()
        learner.adapt(cross_entropy(learner(support), y))
        yield cross_entropy(learner(query), y), learner


def adapt_with_higher(model: nn.Module, images: Tensor, y: Tensor) -> Adapted:
    higher, inner = import_module("higher"), torch.optim.SGD(model.parameters(), 0.1)
    for support, query in images:
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (fnet, diffopt):
            diffopt.step(cross_entropy(fnet(support), y))
            yield cross_entropy(fnet(query), y), fnet


def adapt_with_torchopt(model: nn.Module, images: Tensor, y: Tensor) -> Adapted:
    torchopt = import_module("torchopt")
    state = torchopt.extract_state_dict(model, by="reference", detach_buffers=True)
    for support, query in images:
        torchopt.MetaSGD(model, 0.1).step(cross_entropy(model(support), y))
        yield cross_entropy(model(query), y), model
        torchopt.recover_state_dict(model, state)


def adapt_with_torchmeta(model: nn.Module, images: Tensor, y: Tensor) -> Adapted:
    update = import_module("torchmeta.utils.gradient_based").gradient_update_parameters
    for support, query in images:
        params = update(model, cross_entropy(model(support), y), step_size=0.1)
        yield cross_entropy(model(query, params=params), y), params


def create_torchmeta_conv4() -> nn.Module:
    patch()
    modules, model = import_module("torchmeta.modules"), create_conv4()
    for layer in model:
        layer.__class__ = getattr(modules, f"Meta{type(layer).__name__}", type(layer))
    return modules.MetaSequential(*model)


LIBRARIES = {
    "torch": (create_conv4, adapt_with_torch),
    "learn2learn": (create_conv4, adapt_with_learn2learn),
    "higher": (create_conv4, adapt_with_higher),
    "torchopt": (create_conv4, adapt_with_torchopt),
    "torchmeta": (create_torchmeta_conv4, adapt_with_torchmeta),
}


def create_step(
    model: nn.Module,
    adapt_tasks: Callable[..., Adapted],
    images: Tensor,
    is_per_task: bool,
    hook: Callable[..., Tensor] | None,
) -> Call:
    """Return a step that calls `backward()` for each task if `is_per_task`, and otherwise once."""
    y = torch.arange(images.shape[2], device=images.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def run_step() -> None:
        losses = []
        for index, (loss, learner) in enumerate(adapt_tasks(model, images, y)):
            losses.append(loss if hook is None else hook(loss, learner, images[index, 0].float()))
            if is_per_task:
                losses.pop().backward()
        if losses:
            sum(losses).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_hooks(
    model: nn.Module, library: str, images: Tensor, is_per_task: bool, variants: dict[str, dict]
) -> dict[str, object]:
    """Measure the default, and the `absolute` objective with the arguments of each variant."""
    package = "mer_plugin" if library == "torch" else f"mer_plugin.adapters.{library}"
    create_hook = partial(import_module(package).MERHook, model.to(images.device), len(images))
    default_hook, device = create_hook(), images.device.type
    hooks = {"alone": None, "relative": lambda loss, learner, _: default_hook(loss, learner)}
    for name, arguments in variants.items():
        hooks[name] = create_hook(MutualExclusivenessRegularizer("absolute", **arguments))
    adapt_tasks = LIBRARIES[library][1]
    steps = {n: create_step(model, adapt_tasks, images, is_per_task, h) for n, h in hooks.items()}
    times = time_rounds(steps, device, ROW_SECONDS)
    peaks = {name: measure_peak_bytes(step, device) for name, step in steps.items()}
    baseline_times, baseline_peak = times.pop("alone"), peaks["alone"]
    row = {"`backward()`": "each task" if is_per_task else "once"}
    row["Alone"] = f"{1000 * median(baseline_times):.0f} ms, {baseline_peak / 2**20:.0f} MB"
    for name in times:
        overhead = format_overhead(times[name], baseline_times)
        row[f"`{name}`"] = f"{overhead}, {peaks[name] / baseline_peak - 1:+.0%}"
    return row


def measure_libraries(device: str) -> Table:
    """Libraries that are not installed are omitted."""
    images = torch.rand(TASK_COUNT, 2, 5, 1, 28, 28, device=device)
    for library in filter(find_spec, LIBRARIES):
        variants = {"absolute": {}} | ({"pairs=2": {"pairs": 2}} if library == "torch" else {})
        for is_per_task in (False, True) if library == "torch" else (True,):
            row = measure_hooks(LIBRARIES[library][0](), library, images, is_per_task, variants)
            yield {"Library": library} | row


def measure_large_models(device: str) -> Table:
    cases = {
        "ResNet-12, 1,000-way head, 16 pixels": (create_resnet12, torch.rand(2, 2, 5, 3, 16, 16)),
        "BERT 23M, 12 tokens": (create_bert, torch.randint(1000, 9000, (2, 2, 5, 12))),
    }
    for name, (create_model, inputs) in cases.items():
        row = measure_hooks(create_model(), "torch", inputs.to(device), False, {"absolute": {}})
        yield {"Model": name} | row


def measure_trainer(device: str) -> Table:
    """Time the `omniglot-maml` network, 20-way, with one query a class."""
    layers = [
        layer
        for count in (1, 32, 32, 32)
        for layer in (nn.Conv2d(count, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 20)).to(device)
    groups = Groups(torch.randint(256, (100, 20, 28, 28, 1)).byte())
    samplers = 3 * [Classification(groups, 20, 1, 1, True)]
    config = TrainingConfig(10**6, TASK_COUNT, 1, 0.1, 1e-4)
    benchmark = Benchmark(
        "", config, lambda _: MAML(batched_conv4(1, 20), 0.1), *samplers, "classification"
    )
    trainer = Trainer(benchmark, Method(("plain",)), 0, device)
    images = torch.rand(TASK_COUNT, 2, 20, 1, 28, 28, device=device)
    for library in filter(find_spec, ["torch", "learn2learn"]):
        loop = create_step(model, LIBRARIES[library][1], images, True, None)
        ours, baseline = time_medians({"ours": trainer.step, "loop": loop}, device, 3).values()
        speedup = f"{baseline / ours:.2f}"
        yield {"Loop": library, "Loop / ours": speedup, "Ours": f"{1000 * ours:.1f} ms"}
