"""Run every method with every seed on one task. A comparison can be resumed at any point."""

import hashlib
import logging
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from mer_plugin._episodes import Episode
from mer_plugin._files import write_atomically
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.methods.registry import Method, get_method_version
from mer_plugin.experiments.methods.sweep import Sweep, parse_sweep
from mer_plugin.experiments.run import report
from mer_plugin.experiments.run.jobs import Job, get_default_worker_count, run_jobs
from mer_plugin.experiments.run.results import Results, Run, migrate_label, to_json_score
from mer_plugin.experiments.run.trainer import TEST_SEED, compute_scores, describe_hardware
from mer_plugin.experiments.suites.benchmark import Benchmark, Data, TrainingConfig

_OPTION_FIELDS = ("steps", "tasks", "inner_steps")  # of `TrainingConfig`, which options set
_OUTPUT_NAME = re.compile(r"table\.md|curves\.png|.*-\d+-\d+\.safetensors", re.IGNORECASE)
_TUNE_RUN_COUNT = 3  # `tune` starts four candidates, and prunes some.
_logger = logging.getLogger(__name__)


def compare(
    task: str,
    benchmark: Benchmark,
    methods: Sequence[str],
    seeds: Sequence[int],
    directory: Path,
    data: Data | None = None,
    *,
    sweep_steps: int | None = None,
    device: str = "cpu",
    jobs: int | None = 1,
) -> Results:
    """Run what `directory` lacks, and write results.json, table.md and curves.png there."""
    sweeps = [parse_sweep(text, benchmark.problem_type) for text in methods]
    sweeps.sort(key=lambda sweep: sweep.names != ("plain",))
    results = _create_results(task, benchmark, device)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / ".lock", timeout=0):
            results = _resume_results(results, directory)
            if data is not None:
                results.target_name, results.target_std = data.target_scale or (None, None)
                results.has_one_test_task = data.has_one_test_task
            results.save(directory / "results.json")
            recipe = {k: results.recipe.get(k, v) for k, v in asdict(benchmark.recipe).items()}
            benchmark = replace(benchmark, recipe=TrainingConfig(**recipe))
            sweep_steps = sweep_steps or benchmark.recipe.steps
            comparison = _Comparison(
                benchmark, results, directory, device, jobs, seeds, sweep_steps
            )
            start_time, run_count = time.monotonic(), len(results.runs)
            # The first method that has to be trained, usually plain, gives the speed.
            while sweeps and len(results.runs) == run_count:
                comparison.run_sweeps([sweeps.pop(0)])
            if sweeps:
                comparison.log_time_estimate(time.monotonic() - start_time, run_count, sweeps)
                comparison.run_sweeps(sweeps)
            write_atomically(directory / "curves.png", report.plot_curves(results))
    except Timeout as error:
        raise InputError(f"Another run is writing to {directory}. Choose another --out.") from error
    return results


def find_output_directory(task: str, benchmark: Benchmark, data: Data) -> Path:
    """Return `runs/TASK`, or for a user's data a directory named after the file and its content."""
    directory = Path("runs", task)
    if task not in ("table", "images") or not data.path:
        return directory
    with suppress(InputError, OSError):  # Releases up to 0.4.0 wrote all users' data there.
        stored = Results.load(directory / "results.json")
        if stored.has_data_of(_create_results(task, benchmark, "cpu")):
            return directory
    digest = hashlib.sha256(f"{benchmark.digest} {benchmark.description}".encode()).hexdigest()
    return Path("runs", f"{Path(data.path).resolve().stem}-{digest[:8]}")


def predict_support_mean(batch: Episode) -> Tensor:
    """Ignore the inputs, and predict the mean support target or the most frequent support label."""
    y = batch.support_y
    mean = (y if y.is_floating_point() else F.one_hot(y).float()).mean(1, keepdim=True)
    return mean.expand(-1, batch.query_y.shape[1], -1)


def _create_results(task: str, benchmark: Benchmark, device: str) -> Results:
    sample = benchmark.train(64, torch.Generator().manual_seed(0))
    scores = compute_scores(
        predict_support_mean, benchmark.test, benchmark.recipe.episodes, TEST_SEED
    )
    return Results(
        task,
        benchmark.description,
        "accuracy %" if benchmark.is_classification else "MSE",
        asdict(benchmark.recipe),
        sum(float(part.double().abs().sum()) for part in sample),
        describe_hardware(device),
        to_json_score(float(scores.mean())),
        benchmark.digest,
    )


def _resume_results(new: Results, directory: Path) -> Results:
    """Return the stored results if there are any. They keep their recipe when a task's changes."""
    path = directory / "results.json"
    if not path.exists():
        if names := [p.name for p in directory.iterdir() if _OUTPUT_NAME.fullmatch(p.name)]:
            raise InputError(
                f"{directory} holds {', '.join(names)}, but no results.json to show that they "
                "belong to this data. Move or delete them, or choose another --out."
            )
        return new
    stored = Results.load(path)
    differences = [
        f"{name} ({stored.recipe.get(name)} there)"
        for name in _OPTION_FIELDS
        if stored.recipe.get(name) != new.recipe[name]
    ]
    if not stored.has_data_of(new):
        differences.append("task or data")
    if differences:
        raise InputError(
            f"{path} holds a comparison with other settings: {', '.join(differences)}. "
            "Pass the same settings, choose another --out, or delete that directory."
        )
    stored.data_digest = stored.data_digest or new.data_digest
    stored.support_mean = new.support_mean if stored.support_mean is None else stored.support_mean
    for checkpoint in directory.glob("*.safetensors"):
        checkpoint.rename(checkpoint.with_name(migrate_label(checkpoint.name)))
    return stored


@dataclass
class _Comparison:
    benchmark: Benchmark
    results: Results
    directory: Path
    device: str
    worker_count: int | None
    seeds: Sequence[int]
    sweep_steps: int

    def run_sweeps(self, sweeps: list[Sweep]) -> None:
        methods, steps = list(map(self._select_method, sweeps)), self.benchmark.recipe.steps
        self.results.chosen |= {str(method): method.source for method in methods}
        self._run_jobs([Job(method, seed, steps) for method in methods for seed in self.seeds])
        self._save_results()

    def log_time_estimate(self, seconds: float, stored_count: int, sweeps: list[Sweep]) -> None:
        """Extrapolate to `sweeps` from the `seconds` that the runs after `stored_count` took."""
        worker_count = self.worker_count or get_default_worker_count(self.device)
        steps = self.benchmark.recipe.steps

        def count_serial_steps(jobs: Sequence[Job | Run]) -> float:
            costs = [j.steps * (_TUNE_RUN_COUNT if str(j.method) == "tune" else 1) for j in jobs]
            return sum(sorted(costs, reverse=True)[::worker_count])

        batches = [[Job(m, self.seeds[0], self.sweep_steps) for m in s.methods[1:]] for s in sweeps]
        batches.append([Job(s.methods[0], seed, steps) for s in sweeps for seed in self.seeds])
        remaining = sum(count_serial_steps(self._find_missing(jobs)) for jobs in batches)
        total = seconds * (1 + remaining / count_serial_steps(self.results.runs[stored_count:]))
        _logger.info(
            f"{self.results.runs[-1].method} took {tqdm.format_interval(seconds)}. The estimated "
            f"total time is {math.ceil(total / 60)} min, or more with slower methods."
        )

    def _select_method(self, sweep: Sweep) -> Method:
        """Return the best method on validation tasks, extending the grid until that is inside."""
        while len(sweep.methods) > 1:
            runs = self._run_jobs([Job(m, self.seeds[0], self.sweep_steps) for m in sweep.methods])
            pairs = zip(sweep.methods, runs, strict=True)
            scores = {method: run.validation for method, run in pairs if run.validation is not None}
            if not scores:  # All diverged, which the table will show.
                break
            select_best = max if self.benchmark.is_classification else min
            best = select_best(scores, key=scores.__getitem__)
            if not sweep.extend_grid(best):
                return best
        return sweep.methods[0]

    def _run_jobs(self, jobs: list[Job]) -> list[Run]:
        # A run that resumes from an older version's checkpoint counts as that version's.
        while missing := self._find_missing(jobs):
            runs = run_jobs(self.benchmark, missing, self.directory, self.device, self.worker_count)
            for job, run in zip(missing, runs, strict=True):
                self.results.runs.append(run)
                self._save_results()
                job.get_checkpoint_path(self.directory).unlink(missing_ok=True)
        return [self._find_runs(job)[0] for job in jobs]

    def _find_missing(self, jobs: list[Job]) -> list[Job]:
        return [job for job in dict.fromkeys(jobs) if not self._find_runs(job)]

    def _find_runs(self, job: Job) -> list[Run]:
        key = str(job.method), job.seed, job.steps, get_method_version(str(job.method))
        return [r for r in self.results.runs if (r.method, r.seed, r.steps, r.version) == key]

    def _save_results(self) -> None:
        self.results.save(self.directory / "results.json")
        table = report.format_table(self.results)
        write_atomically(self.directory / "table.md", f"{table}\n".encode())
