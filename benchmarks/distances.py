"""Forward and backward of the paper's `absolute` objective, against flatten and `torch.pdist`."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from unittest import mock

import torch
from harness import MODELS, Call, Table, count_operators, measure_peak_bytes, time_medians
from torch import Tensor, nn

from mer_plugin import MutualExclusivenessRegularizer
from mer_plugin._geometry import gram

Rows = Sequence[Sequence[Tensor]]
TASK_COUNTS = {
    "MLP 1k": (2, 32),
    "Conv4 112k": (2, 4, 6, 12, 40, 144),
    "MLP 1M": (2, 4, 6, 12, 32, 144),
    "ResNet-12 13M": (2, 4, 10),
    "BERT 23M": (2, 4),
}
ALLOCATOR_CASES = [("MLP 1M", 12), ("MLP 1M", 32), ("ResNet-12 13M", 4)]


def flatten_rows(rows: Rows) -> Tensor:
    return torch.cat([p.flatten() for row in rows for p in row]).view(len(rows), -1)


def compute_baseline_penalty(matrix: Tensor, embeddings: Tensor) -> Tensor:
    return (1 - torch.pdist(matrix.float()) / torch.pdist(embeddings)).abs().mean()


@cache
def get_initial_parameters(model_name: str, device: str) -> list[Tensor]:
    return [p.detach().to(device) for p in MODELS[model_name]().parameters()]


class Problem:
    """Tasks that differ from the model by 1e-5 of its size, or in bfloat16 by 5%."""

    def __init__(
        self, model_name: str, task_count: int, device: str, dtype: torch.dtype = torch.float32
    ) -> None:
        scale = 0.05 if dtype == torch.bfloat16 else 1e-5
        initial = get_initial_parameters(model_name, device)
        self.rows = [
            [nn.Parameter((p + scale * p * torch.randn_like(p)).to(dtype)) for p in initial]
            for _ in range(task_count)
        ]
        self.tensors = [p for row in self.rows for p in row]
        self.embeddings = torch.randn(task_count, 64, device=device)
        self.mer = MutualExclusivenessRegularizer()
        self.calls = {"Ours": self.run_regularizer, "pdist": self.run_baseline}

    def run_regularizer(self) -> Sequence[Tensor]:
        return torch.autograd.grad(self.mer(self.rows, self.embeddings), self.tensors)

    def run_baseline(self) -> Sequence[Tensor]:
        penalty = compute_baseline_penalty(flatten_rows(self.rows), self.embeddings)
        return torch.autograd.grad(penalty, self.tensors)

    @torch.no_grad()
    def compute_error(self, gradients: Sequence[Tensor]) -> float:
        """Return the relative error of the first task's gradient, against float64."""
        first = flatten_rows(self.rows[:1])[0].double()
        expected = torch.zeros_like(first)
        for row, embedding in zip(self.rows[1:], self.embeddings[1:], strict=True):
            difference = first - flatten_rows([row])[0]
            distance, denominator = difference.norm(), embedding.dist(self.embeddings[0])
            expected += difference * ((distance - denominator).sign() / (distance * denominator))
        expected /= len(self.rows) * (len(self.rows) - 1) / 2
        actual = flatten_rows([gradients[: len(self.rows[0])]])[0]
        return float((actual - expected).norm() / expected.norm())


def format_speedup(times: dict[str, float]) -> str:
    return f"{times['pdist'] / times['Ours']:.2f}"


def measure_problem(problem: Problem, device: str) -> dict[str, object]:
    errors = {name: problem.compute_error(call()) for name, call in problem.calls.items()}
    times = time_medians(problem.calls, device, 1)
    peak_bytes = measure_peak_bytes(problem.run_regularizer, device)
    return {
        "pdist / ours": format_speedup(times),
        **{name: f"{1000 * times[name]:.1f} ms ({error:.0e})" for name, error in errors.items()},
        "Our memory / gradients": f"{peak_bytes / sum(t.nbytes for t in problem.tensors):.2f}",
        "Our operators": count_operators(problem.run_regularizer),
    }


def measure_sizes(device: str, dtype: torch.dtype = torch.float32) -> Table:
    for model_name, task_counts in TASK_COUNTS.items():
        for task_count in task_counts if dtype == torch.float32 else task_counts[-2:-1]:
            row = measure_problem(Problem(model_name, task_count, device, dtype), device)
            yield {"Model": model_name, "Tasks": task_count} | row


def measure_allocator_cases(has_huge_pages: bool) -> list[str]:
    if not has_huge_pages:
        mock.patch.object(gram, "_MIN_HUGE_PAGE_BYTES", float("inf")).start()
    problems = (Problem(*case, "cpu") for case in ALLOCATOR_CASES)
    return [format_speedup(time_medians(problem.calls, "cpu", 1)) for problem in problems]


def measure_allocators(_: str) -> Table:
    """torch reads its switch for huge pages once, so each column takes a new process."""
    columns = {}
    for name in "Ours", "Neither", "Both":
        with (
            mock.patch.dict(os.environ, THP_MEM_ALLOC_ENABLE=str(int(name == "Both"))),
            ProcessPoolExecutor(1, get_context("spawn")) as executor,
        ):
            columns[name] = executor.submit(measure_allocator_cases, name == "Ours").result()
    for index, (model_name, task_count) in enumerate(ALLOCATOR_CASES):
        yield {"Model": model_name, "Tasks": task_count} | {n: c[index] for n, c in columns.items()}


def measure_input_forms(device: str) -> Table:
    model_name = "Conv4 112k" if device == "cpu" else "MLP 1M"
    problem = Problem(model_name, 32, device)
    modules = [MODELS[model_name]() for _ in problem.rows]
    names = [name for name, _ in modules[0].named_parameters()]
    mappings = [dict(zip(names, row, strict=True)) for row in problem.rows]
    for module, mapping in zip(modules, mappings, strict=True):
        module.load_state_dict(mapping, assign=True)
    stacked = {name: nn.Parameter(torch.stack([m[name] for m in mappings])) for name in names}
    matrix = nn.Parameter(flatten_rows(problem.rows))

    def create_calls(
        tasks: object, flatten: Callable[[], Tensor], inputs: list[Tensor], pairs: int | None = None
    ) -> dict[str, Call]:
        mer, embeddings = MutualExclusivenessRegularizer(pairs=pairs), problem.embeddings
        return {
            "Ours": lambda: torch.autograd.grad(mer(tasks, embeddings), inputs, allow_unused=True),
            "pdist": lambda: torch.autograd.grad(
                compute_baseline_penalty(flatten(), embeddings), inputs
            ),
        }

    from_lists = lambda: flatten_rows(problem.rows), problem.tensors
    forms = {
        "modules": create_calls(
            modules, lambda: flatten_rows([list(m.parameters()) for m in modules]), problem.tensors
        ),
        "mappings": create_calls(mappings, *from_lists),
        "lists": problem.calls,
        "stacked mapping": create_calls(
            stacked,
            lambda: torch.cat([column.flatten(1) for column in stacked.values()], 1),
            list(stacked.values()),
        ),
        "stacked tensor": create_calls(matrix, lambda: matrix, [matrix]),
        "lists, pairs=4": create_calls(problem.rows, *from_lists, pairs=4),
    }
    for form, calls in forms.items():
        times = time_medians(calls, device, 0.7)
        row = {"Form": form, "Model": model_name, "pdist / ours": format_speedup(times)}
        yield row | {"Ours": f"{1000 * times['Ours']:.1f} ms"}
