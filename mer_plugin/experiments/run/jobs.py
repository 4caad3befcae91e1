"""Single runs, in parallel on the available cores."""

import os
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import joblib  # type: ignore[import-untyped, unused-ignore]
import torch
from tqdm.auto import tqdm

from mer_plugin import Regularizer, tune
from mer_plugin._diagnosis import Estimate
from mer_plugin.experiments.methods.registry import Method
from mer_plugin.experiments.run.checkpoints import load_checkpoint, save_checkpoint
from mer_plugin.experiments.run.results import Run, to_json_score
from mer_plugin.experiments.run.trainer import Trainer
from mer_plugin.experiments.suites.benchmark import Benchmark

CHECKPOINT_SECONDS = 10.0
_TUNE_SCORE_COUNT = 12  # validations in the run of one candidate
_TUNE_EPISODE_DIVISOR = 6  # Each takes this part of the test's episodes.


@dataclass(frozen=True)
class Job:
    method: Method
    seed: int
    steps: int

    def get_checkpoint_path(self, directory: Path) -> Path:
        name = f"{self.method}-{self.seed}-{self.steps}.safetensors"
        return directory / name.replace(":", "_").replace("=", "_")


def get_default_worker_count(device: str) -> int:
    """Return one worker for each CPU core, or one for a GPU."""
    is_cpu = torch.device(device).type == "cpu"
    return int(joblib.cpu_count(only_physical_cores=True)) if is_cpu else 1


def run_jobs(
    benchmark: Benchmark,
    jobs: Sequence[Job],
    directory: Path,
    device: str,
    worker_count: int | None,
) -> Iterator[Run]:
    """Yield the results in the order of `jobs`."""
    worker_count = min(len(jobs), worker_count or get_default_worker_count(device))
    # Threads spin while they wait for each other, which slows a small model on a busy machine.
    has_images = benchmark.train(1, torch.Generator()).support_x.ndim > 3
    thread_count = max(1, torch.get_num_threads() // worker_count) if has_images else 1
    arguments = benchmark, directory.absolute(), device, thread_count
    if worker_count == 1:
        yield from (_run_job(job, *arguments, None) for job in jobs)
        return
    parallel = joblib.Parallel(
        worker_count,
        return_as="generator",
        batch_size=1,
        initializer=_exit_with_parent,
        initargs=(os.getpid(),),
    )
    runs = parallel(
        joblib.delayed(_run_job)(job, *arguments, 1 + index % worker_count)
        for index, job in enumerate(jobs)
    )
    yield from tqdm(runs, f"runs, {worker_count} at a time", len(jobs), unit="run")


def train_resumably(trainer: Trainer, checkpoint_path: Path, progress_bar: tqdm) -> None:
    """Train to the end. On a CPU, a resumed run ends exactly like an uninterrupted one."""
    if checkpoint_path.exists():
        load_checkpoint(trainer, checkpoint_path)
    save_time = time.monotonic()

    def finish_step() -> None:
        nonlocal save_time
        progress_bar.update(trainer.step_count - progress_bar.n)
        if time.monotonic() - save_time > CHECKPOINT_SECONDS:
            save_checkpoint(trainer, checkpoint_path)
            save_time = time.monotonic()

    trainer.train(finish_step)


def _exit_with_parent(parent_id: int) -> None:
    """End this worker when the command is killed, or it would write beside the next one."""

    def poll_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.2)
        os._exit(1)

    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a stopped worker leaks.
    if os.name == "posix":
        threading.Thread(target=poll_parent, daemon=True).start()


def _run_job(
    job: Job,
    benchmark: Benchmark,
    directory: Path,
    device: str,
    thread_count: int,
    line: int | None,
) -> Run:
    # The shortened runs of a sweep are scored on validation tasks alone.
    test_steps = benchmark.recipe.test_steps if job.steps == benchmark.recipe.steps else []
    benchmark = replace(benchmark, recipe=replace(benchmark.recipe, steps=job.steps))
    # Parallel runs each have a line of their own, and only in a terminal.
    layout = {} if line is None else {"position": line, "leave": False, "disable": None}
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with tqdm(None, f"{job.method}, seed {job.seed}", job.steps, **layout) as progress_bar:
            if job.method.names == ("tune",):
                return _run_search(job, benchmark, device, test_steps, progress_bar)
            trainer = Trainer(benchmark, job.method, job.seed, device)
            train_resumably(trainer, job.get_checkpoint_path(directory), progress_bar)
            return _score_run(trainer, job, test_steps)
    finally:
        torch.set_num_threads(previous_count)


def _run_search(
    job: Job, benchmark: Benchmark, device: str, test_steps: list[int], progress_bar: tqdm
) -> Run:
    """Run `tune` with its defaults, and score the model that it selects."""
    step_counts = []

    def train(regularizer: Regularizer) -> Generator[float, None, Trainer]:
        trainer = Trainer(benchmark, job.method, job.seed, device, regularizer)
        episode_count = max(benchmark.recipe.episodes // _TUNE_EPISODE_DIVISOR, 1)
        progress_bar.reset()
        progress_bar.set_postfix_str(regularizer.name)
        try:
            for index in range(1, _TUNE_SCORE_COUNT + 1):
                trainer.train(progress_bar.update, max(job.steps * index // _TUNE_SCORE_COUNT, 1))
                yield float(trainer.validate(episode_count).mean())
        finally:
            step_counts.append(trainer.step_count)
        return trainer

    trial = tune(
        train,
        maximize=benchmark.is_classification,
        problem_type=benchmark.problem_type,
        seeds=[job.seed],
        progress=False,
    )
    run = _score_run(trial.best_result, job, test_steps)
    return replace(
        run, selected=trial.best_name, search_cost=round(sum(step_counts) / job.steps, 2)
    )


def _score_run(trainer: Trainer, job: Job, test_steps: list[int]) -> Run:
    test = {str(count): Estimate.from_values(trainer.test(count)) for count in test_steps}
    diagnosis = None
    with suppress(FloatingPointError):  # A model that diverges has no diagnosis.
        diagnosis = trainer.diagnose() if test_steps else None
    return Run(
        str(job.method),
        job.seed,
        job.steps,
        to_json_score(float(trainer.validate(trainer.config.episodes // 2).mean())),
        {count: to_json_score(estimate.mean) for count, estimate in test.items()},
        {count: to_json_score(estimate.margin) for count, estimate in test.items()},
        [(step, to_json_score(score)) for step, score in trainer.curve],
        {name: to_json_score(s.mean) for name, s in diagnosis.scores.items()} if diagnosis else {},
        diagnosis.memorizes if diagnosis else None,
        trainer.version,
    )
