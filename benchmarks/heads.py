"""Compare `relative` with label shuffling on models with unusual heads, on CLINC150."""

import argparse
import statistics
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from mer_plugin import MutualExclusivenessRegularizer, shuffle_labels
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Benchmark, Data

INPUT_COUNT, WIDTH, WAYS, RANK = 384, 64, 5, 8
INNER_LR, OUTER_LR, BATCH_SIZE = 0.5, 0.003, 4
STEP_COUNT, LORA_STEP_COUNT = 300, 1000  # LoRA takes longer to memorize.
SEED_COUNT, TEST_TASK_COUNT = 3, 300
METHODS = ("plain", "relative", "shuffle")


def create_network(
    head: nn.Module, linear: Callable[[int, int], nn.Module] = nn.Linear
) -> nn.Sequential:
    return nn.Sequential(
        linear(INPUT_COUNT, WIDTH), nn.ReLU(), linear(WIDTH, WIDTH), nn.ReLU(), head
    )


class ParameterListNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(create_network(nn.Linear(WIDTH, WAYS)).parameters())

    def forward(self, x: Tensor) -> Tensor:
        w = list(self.weights)
        return F.linear(F.linear(F.linear(x, *w[:2]).relu(), *w[2:4]).relu(), *w[4:])


class CosineHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return 5 * F.linear(F.normalize(x, dim=-1), F.normalize(self.weight, dim=-1))


class WeightNormHead(nn.Linear):
    """Weight norm, written out: torch's fused form does not run under vmap."""

    def __init__(self) -> None:
        super().__init__(WIDTH, WAYS)
        self.gain = nn.Parameter(self.weight.detach().norm(dim=1, keepdim=True))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.gain * F.normalize(self.weight), self.bias)


class MaskedHead(nn.Linear):
    def __init__(self) -> None:
        super().__init__(WIDTH, WAYS)
        self.mask = torch.rand(WAYS, WIDTH) < 0.8

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.mask, self.bias)


class TemperatureHead(nn.Linear):
    def __init__(self) -> None:
        super().__init__(WIDTH, WAYS)
        self.temperature = nn.Parameter(torch.zeros(1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) / self.temperature.exp()


class TiedNetwork(nn.Module):
    """Label embeddings that are read as a memory, and then give the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.mix = nn.Linear(INPUT_COUNT, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.labels = nn.Parameter(0.2 * torch.randn(WAYS, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x).relu()
        x = x + F.linear(x, self.labels).softmax(-1) @ self.labels
        return F.linear(self.mix(x).relu(), self.labels)


class LoRA(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, RANK, False), nn.Linear(RANK, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


class ActorCritic(nn.Module):
    """The last output is the critic's."""

    def __init__(self) -> None:
        super().__init__()
        self.actor = create_network(nn.Linear(WIDTH, WAYS))
        self.critic = nn.Sequential(nn.Linear(INPUT_COUNT, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.actor(x), self.critic(x)], -1)


def create_frozen_head() -> nn.Module:
    return nn.Linear(WIDTH, WAYS).requires_grad_(False)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "one `ParameterList`": ParameterListNetwork,
    "cosine": lambda: create_network(CosineHead(WIDTH, WAYS, bias=False)),
    "weight norm": lambda: create_network(WeightNormHead()),
    "spectral norm": lambda: create_network(parametrizations.spectral_norm(nn.Linear(WIDTH, WAYS))),
    "masked": lambda: create_network(MaskedHead()),
    "temperature": lambda: create_network(TemperatureHead()),
    "actor and critic": ActorCritic,
    "LoRA only": lambda: create_network(create_frozen_head(), LoRA),
    "frozen head": lambda: create_network(create_frozen_head()),
    "tied": TiedNetwork,
}


def compute_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    logits, values = outputs[..., :WAYS], outputs[..., WAYS:]
    reward = logits.softmax(-1).gather(-1, labels[..., None]).detach()
    return F.cross_entropy(logits, labels) + (values - reward).square().sum(-1).mean()


def measure_accuracy(
    benchmark: Benchmark, model_name: str, method: str, seed: int, is_validation: bool
) -> float:
    torch.manual_seed(seed)
    model, generator = MODELS[model_name]().eval(), torch.Generator().manual_seed(seed)
    initial = {name: p for name, p in model.named_parameters() if p.requires_grad}

    @vmap
    def adapt(x: Tensor, y: Tensor, query_x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        gradients = grad(lambda w: compute_loss(functional_call(model, w, x), y))(initial)
        weights = {name: initial[name] - INNER_LR * gradients[name] for name in initial}
        return functional_call(model, weights, query_x), weights

    mer = MutualExclusivenessRegularizer()
    optimizer = torch.optim.Adam(initial.values(), OUTER_LR, fused=True)
    for _ in range(LORA_STEP_COUNT if model_name == "LoRA only" else STEP_COUNT):
        x, y, query_x, query_y = benchmark.train(BATCH_SIZE, generator)
        if method == "shuffle":
            y, query_y = shuffle_labels(y, query_y, WAYS, generator=generator)
        with torch.no_grad():  # Spectral norm's power iteration cannot run under vmap.
            model.train()(x[0])
            model.eval()
        outputs, adapted = adapt(x, y, query_x)
        loss = compute_loss(outputs.flatten(0, 1), query_y.flatten())
        if method == "relative":
            loss = loss + mer(adapted, initial=model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    sample_tasks = benchmark.validation if is_validation else benchmark.test
    *inputs, labels = sample_tasks(TEST_TASK_COUNT, generator.manual_seed(0))
    return 100 * (adapt(*inputs)[0][..., :WAYS].argmax(-1) == labels).float().mean().item()


def format_cell(benchmark: Benchmark, model_name: str, method: str, is_validation: bool) -> str:
    try:
        scores = [
            measure_accuracy(benchmark, model_name, method, seed, is_validation)
            for seed in range(SEED_COUNT)
        ]
    except ValueError as error:
        if "solver=" not in str(error):
            raise
        return "error"
    return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="clinc150.npz")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--validation", action="store_true", help="score on validation intents")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    benchmark = TASKS["clinc150"](Data(args.data))
    rows = [
        [name, *(format_cell(benchmark, name, method, args.validation) for method in args.methods)]
        for name in args.models
    ]
    print(tabulate(rows, ["Head", *args.methods], "github"))
