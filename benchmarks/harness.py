"""Timers, counters and models for the benchmarks."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

Call = Callable[[], object]
Table = Iterator[dict[str, object]]
"""Rows, yielded as they are measured."""

MIN_ROUND_COUNT = 3
CUDA_DURATION_FACTOR = 0.2  # A GPU completes many more rounds in a second than a CPU.


def time_call(call: Call, device: str) -> float:
    """Return the seconds that `call` takes, including the work that it queues on `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def time_rounds(calls: Mapping[str, Call], device: str, seconds: float) -> dict[str, list[float]]:
    """After a warm-up, time every call once a round, in random order, for about `seconds`."""
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.monotonic() + seconds * (CUDA_DURATION_FACTOR if device == "cuda" else 1)
    while time.monotonic() < deadline or min(map(len, times.values())) < MIN_ROUND_COUNT:
        for name in random.sample(list(calls), len(calls)):
            times[name].append(time_call(calls[name], device))
    return times


def time_medians(calls: Mapping[str, Call], device: str, seconds: float) -> dict[str, float]:
    """Return the median seconds of each call."""
    rounds = time_rounds(calls, device, seconds)
    return {name: statistics.median(times) for name, times in rounds.items()}


def format_overhead(times: list[float], baseline_times: list[float]) -> str:
    """Return the median overhead of the rounds, with about one standard error of that median."""
    overheads = [100 * (a / b - 1) for a, b in zip(times, baseline_times, strict=True)]
    lower, median, upper = statistics.quantiles(overheads)
    return f"{median:+.1f} ± {(upper - lower) / len(overheads) ** 0.5:.1f}%"


def measure_peak_bytes(call: Call, device: str) -> int:
    """Return the most tensor memory that `call` adds at any moment."""
    if device != "cpu":
        baseline = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - baseline
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        call()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


class _OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view and operator.namespace != "profiler"
        return operator(*args, **(kwargs or {}))


def count_operators(call: Call) -> int:
    """Return the number of operators that `call` dispatches, without views."""
    with _OperatorCounter() as counter:
        call()
    return counter.count


def create_conv4(ways: int = 5, width: int = 64) -> nn.Sequential:
    """Return the usual Omniglot network."""
    blocks = [
        layer
        for channel_count in (1, width, width, width)
        for layer in (
            nn.Conv2d(channel_count, width, 3, 1, 1),
            nn.BatchNorm2d(width, track_running_stats=False),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(width, ways))


def create_mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class _ResidualBlock(nn.Module):
    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__()

        def create_layer(channel_count: int, size: int = 3) -> nn.Module:
            convolution = nn.Conv2d(channel_count, output_count, size, padding="same", bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(output_count))

        self.skip = create_layer(input_count, 1)
        first, second, third = map(create_layer, (input_count, output_count, output_count))
        self.path = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.max_pool2d((self.path(x) + self.skip(x)).relu(), 2)


def create_resnet12() -> nn.Module:
    """Return a ResNet-12 with a 1,000-way head."""
    blocks = (_ResidualBlock(*pair) for pair in pairwise((3, 64, 160, 320, 640)))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(640, 1000))


def create_bert() -> nn.Module:
    """Return an untrained transformer with the shapes of MiniLM-L6 and a 5-way head."""
    transformers = import_module("transformers")
    config = transformers.BertConfig(
        hidden_size=384,
        num_hidden_layers=6,
        intermediate_size=1536,
        num_labels=5,
        attn_implementation="eager",
    )
    return transformers.BertForSequenceClassification(config).eval()


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP 1k": lambda: create_mlp(1, 30, 30, 1),
    "Conv4 112k": create_conv4,
    "MLP 1M": lambda: create_mlp(784, 700, 640, 10),
    "ResNet-12 13M": create_resnet12,
    "BERT 23M": create_bert,
}
