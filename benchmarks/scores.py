"""Test errors of a method from `compare`, for the scripts that make tables of them."""

import argparse
import statistics
from pathlib import Path

from mer_plugin.experiments.methods.registry import get_method_version
from mer_plugin.experiments.run.compare import compare
from mer_plugin.experiments.run.results import Run
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Benchmark, Data, load_benchmark
from mer_plugin.experiments.suites.small import FILES


def create_parser(description: str | None, output_name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory with the tasks' files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, help="parallel runs (default: one a core)")
    parser.add_argument("--out", type=Path, default=Path("runs", output_name))
    return parser


def load_task(task: str, options: argparse.Namespace, split_index: int = 0) -> Benchmark:
    path = FILES[task] and str(options.data / FILES[task])
    return load_benchmark(TASKS[task], Data(path, split_index=split_index))


def run_method(
    name: str, benchmark: Benchmark, method: str, options: argparse.Namespace
) -> list[Run]:
    """Return a run for each seed, with the hyperparameters that validation selected. It resumes."""
    seeds, directory = range(options.seeds), options.out / name
    results = compare(name, benchmark, [method], seeds, directory, jobs=options.jobs)
    [*_, label] = (each for each in results.chosen if each.split(":")[0] == method.split(":")[0])
    key = label, get_method_version(label)
    return [run for run in results.runs if (run.method, run.version) == key and run.seed in seeds]


def get_errors(runs: list[Run], benchmark: Benchmark) -> list[float]:
    """Return 1 - accuracy or the MSE of each run. A run that diverged has an infinite error."""
    scores = [run.test[str(benchmark.recipe.inner_steps)] for run in runs]
    return [
        float("inf") if score is None else 1 - score / 100 if benchmark.is_classification else score
        for score in scores
    ]


def format_errors(errors: list[float]) -> str:
    if float("inf") in errors:
        return "diverged"
    spread = f" ± {statistics.stdev(errors):.3f}" if len(errors) > 1 else ""
    return f"{statistics.mean(errors):.3f}{spread}"
