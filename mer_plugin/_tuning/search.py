"""Run the candidates one after another, prune the ones that trail, and select the best."""

import gc
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from io import BytesIO
from itertools import product
from operator import index
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from mer_plugin._base import USAGE_LINES, Regularizer
from mer_plugin._files import write_atomically
from mer_plugin._geometry.distributed import get_rank, is_distributed
from mer_plugin._isolation import fork_seeded_rng
from mer_plugin._labels import ProblemType
from mer_plugin._tuning import rules
from mer_plugin._tuning.candidates import (
    Candidates,
    describe_missing_calls,
    is_unsupported_input_error,
    read_candidates,
)
from mer_plugin._tuning.run import Run, execute_run
from mer_plugin._tuning.shared_model import SharedModelCheck
from mer_plugin._tuning.trial import Trial

_SEED_LIMIT = 2**32  # NumPy and Lightning accept only seeds below this.
_DIVERGED_SCORE_COUNT = 3  # Fewer non-finite scores in a row may come from one validation batch.
_PROGRESS_FORMAT = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}{postfix}]"
_USAGE = """tune takes a training function, and no longer a running loop's model and optimizer:

    def train(regularizer):
        model = create_model()
        for epoch in range(epoch_count):
            ...  # Train, with loss + regularizer(learners, initial=model).
            yield validate(model)
        return model

    trial = tune(train, problem_type="classification", maximize=False)"""


def _reject_in_loop_form[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        train_fn = arguments[0] if arguments else keywords.get("train_fn")
        if len(arguments) > 1 or isinstance(train_fn, torch.nn.Module) or not callable(train_fn):
            raise TypeError(_USAGE)
        return function(*arguments, **keywords)

    return call


@_reject_in_loop_form
def tune(
    train_fn: Callable[[Any], Any],
    *,
    maximize: bool,
    problem_type: ProblemType | None = None,
    candidates: Candidates | None = None,
    seeds: int | Sequence[int] | None = None,
    prune_margin: float | None = 0.1,
    checkpoint_path: str | Path | None = None,
    resume: Trial | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    progress: bool = True,
) -> Trial:
    """Train once with each candidate regularizer, and select the best on validation scores.

    An exception propagates with the runs so far as its attribute `trial`.

    Args:
        train_fn: Takes a candidate, creates a model and trains it. It yields validation scores or
            passes them to `report_score`, and may return its model. Or it returns one score.
        maximize: Whether a higher score is better.
        problem_type: `"classification"` or `"regression"`. It determines the default candidates,
            and is passed to `create_regularizer`.
        candidates: A list of names or regularizers, or a dict from names to any objects. The one
            named `"plain"` is selected unless another leads it by more than the noise.
        seeds: The seeds that each candidate runs with, or their number. The default is one run
            with `torch.initial_seed()`.
        prune_margin: The fraction of the scores' range by which a candidate may trail the best
            finished one halfway through. `None` runs every candidate to its end.
        checkpoint_path: A file that stores the trial after each run. If it exists, its runs are
            not repeated.
        resume: A trial whose runs are not repeated, in place of those in `checkpoint_path`.
        process_group: The ranks whose scores are averaged. The default is all ranks.
        progress: Whether to show a progress bar.
    """
    if not isinstance(maximize, bool):
        raise TypeError(f"maximize is {maximize!r}. Pass True if higher scores are better.")
    if prune_margin is not None and not prune_margin >= 0:
        raise ValueError(f"prune_margin is {prune_margin}. Pass a number from 0 up, or None.")
    trial = Trial(maximize, candidates=read_candidates(candidates, problem_type))
    path = None if checkpoint_path is None else Path(checkpoint_path)
    search = _Search(train_fn, trial, prune_margin, path, process_group)
    search.restore_runs(resume)
    search.set_seeds(seeds)
    search.has_default_candidates = candidates is None
    search.copies_regularizers = not isinstance(candidates, Mapping) or len(search.seeds) > 1
    search.save_checkpoint()  # An unwritable path fails before any training.
    try:
        search.run_candidates(progress)
    except BaseException as error:
        trial.runs = [
            replace(run, status="interrupted") if run.status == "running" else run
            for run in trial.runs
        ]
        vars(error)["trial"] = trial
        if trial.best_name is not None:
            BaseException.add_note(error, f"To continue, pass resume=error.trial to tune.\n{trial}")
        raise
    return trial


@dataclass
class _Search:
    train_fn: Callable[[Any], Any]
    trial: Trial
    prune_margin: float | None
    checkpoint_path: Path | None
    process_group: "dist.ProcessGroup | None"
    has_default_candidates: bool = False
    copies_regularizers: bool = True
    seeds: list[int] = field(default_factory=list)
    seed_offset: int = 0
    completed_count: int = 0
    shared_model_check: SharedModelCheck = field(default_factory=SharedModelCheck)

    def restore_runs(self, stored: Trial | None) -> None:
        if stored is None and self.checkpoint_path:
            is_readable = self._is_first_rank() and self.checkpoint_path.exists()
            state = torch.load(self.checkpoint_path, weights_only=True) if is_readable else None
            state = self._gather(state)[0]
            stored = None if state is None else Trial.from_state_dict(state)
        if stored is None:
            return
        names = list(dict.fromkeys(run.name for run in stored.runs))
        if any(run.metadata for run in stored.runs):
            raise ValueError("A trial of release 0.4.0 cannot be resumed. Start a new search.")
        if stored.maximize != self.trial.maximize or set(names) - self.trial.candidates.keys():
            raise ValueError(
                f"The trial to resume has maximize={stored.maximize} and the candidates {names}. "
                "Pass those, or start a new search with another checkpoint_path."
            )
        self.trial.runs = [replace(run) for run in stored.runs if run.status != "interrupted"]

    def set_seeds(self, seeds: int | Sequence[int] | None) -> None:
        stored_seeds = list(dict.fromkeys(run.seed for run in self.trial.runs))
        first_rank_seed = self._gather(torch.initial_seed())[0]
        # Ranks that were seeded differently keep sampling different tasks, and others stay equal.
        self.seed_offset = torch.initial_seed() - first_rank_seed
        if seeds is None:
            seeds = stored_seeds or [first_rank_seed % _SEED_LIMIT]
        self.seeds = list(range(seeds)) if isinstance(seeds, int) else list(map(index, seeds))
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds is {seeds}. Pass a positive count or distinct integers.")
        if self.seeds[: len(stored_seeds)] != stored_seeds:
            raise ValueError(f"The trial to resume has the seeds {stored_seeds}. Start with those.")

    def run_candidates(self, progress: bool) -> None:
        trial, is_hidden = self.trial, not (progress and self._is_first_rank())
        total = len(trial.candidates) * len(self.seeds)
        self._select_best()
        with tqdm(total=total, bar_format=_PROGRESS_FORMAT, smoothing=0, disable=is_hidden) as bar:
            for name, seed in product(trial.candidates, self.seeds):
                if any(
                    run.seed == seed or run.status != "finished" for run in trial.get_runs(name)
                ):
                    bar.total -= 1
                    continue
                trial.runs.append(run := Run(name, seed))
                bar.set_description(f"{name}, seed {seed}")
                self._train_candidate(run, bar)
                self.completed_count += 1
                bar.update(self.completed_count - bar.n)
                self._select_best()
                self.save_checkpoint()
        if trial.best_name is None:
            raise RuntimeError(f"Every candidate diverged. Check the validation score.\n{trial}")

    def save_checkpoint(self) -> None:
        if self.checkpoint_path and self._is_first_rank():
            self.checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self.trial.state_dict(), content := BytesIO())
            write_atomically(self.checkpoint_path, content.getvalue())

    def _train_candidate(self, run: Run, bar: Any) -> None:
        candidate = self.trial.candidates[run.name]
        is_optional = self.has_default_candidates and run.name != rules.BASELINE_NAME
        if is_optional:
            called_methods = self.trial.get_runs(rules.BASELINE_NAME)[0].called_methods
            if reason := describe_missing_calls(candidate.required_methods, called_methods):
                run.status, run.reason = "not applicable", reason
                return
        if isinstance(candidate, Regularizer) and self.copies_regularizers:
            candidate = deepcopy(candidate)
        try:
            with (
                fork_seeded_rng((run.seed + self.seed_offset) % _SEED_LIMIT),
                self.shared_model_check.monitor_run(candidate),
            ):
                record_score = partial(self._record_score, run, bar)
                execute_run(run, partial(self.train_fn, candidate), record_score)
        except Exception as error:
            if not (is_optional and is_unsupported_input_error(error)):
                raise
            run.status, run.reason = "not applicable", str(error)
            warnings.warn(f"tune left out {run.name!r}: {error}", stacklevel=5)
        self._gather_scores(None)
        if isinstance(candidate, Regularizer):
            self._check_calls(run, candidate)
        if run.status == "running":
            run.status = "finished" if math.isfinite(run.scores[-1]) else "diverged"

    def _check_calls(self, run: Run, regularizer: Regularizer) -> None:
        """Raise if a complete run lacks a call, without which it equals the baseline's run."""
        run.called_methods = sorted(regularizer.called_methods)
        is_unused = self.has_default_candidates and not run.called_methods
        required_methods = USAGE_LINES.keys() if is_unused else regularizer.required_methods
        missing_calls = describe_missing_calls(required_methods, run.called_methods)
        if missing_calls and run.status == "running":
            raise RuntimeError(f"train_fn does not use its regularizer.\n{missing_calls}")
        baseline_runs = self.trial.get_runs(rules.BASELINE_NAME)
        curves = (
            other.scores for other in baseline_runs if other is not run and other.seed == run.seed
        )
        if run.scores and any(curve[: len(run.scores)] == run.scores for curve in curves):
            run.reason = (
                "Its scores equal those of plain. Check that train_fn uses what the regularizer "
                "returns, and that a subclass spells its methods correctly."
            )

    def _record_score(self, run: Run, bar: Any, score: float) -> None:
        scores = self._gather_scores(score)
        run.scores.append(sum(scores) / len(scores))
        expected_count = max(len(other.scores) + (other is run) for other in self.trial.runs)
        bar.set_postfix(score=f"{run.scores[-1]:.4g}", refresh=False)
        is_first_run = run is self.trial.runs[0]  # Its length is unknown, so there is no estimate.
        fraction = 0 if is_first_run else len(run.scores) / expected_count
        bar.update(self.completed_count + fraction - bar.n)
        if self.prune_margin is None:
            return
        finished = self._get_finished_curves()
        best_name, latest_scores = rules.find_lowest(finished), run.scores[-_DIVERGED_SCORE_COUNT:]
        if sum(not math.isfinite(score) for score in latest_scores) == _DIVERGED_SCORE_COUNT:
            run.status = "diverged"
        elif best_name is not None and run.name != rules.BASELINE_NAME:
            curves = self._get_curves(run.name)
            if rules.should_prune(curves, finished[best_name], self.prune_margin):
                run.status = "pruned"

    def _select_best(self) -> None:
        """Update the selection, and free the results of the candidates that it rules out."""
        finished = self._get_finished_curves()
        self.trial.best_name = rules.select_best(finished)
        stopped_names = {run.name for run in self.trial.runs if run.status != "finished"}
        for run in self.trial.runs:
            if run.name != self.trial.best_name and run.name in {*finished, *stopped_names}:
                run.result, run.has_result = None, False
        if torch.cuda.is_initialized():
            gc.collect()  # Device memory in reference cycles does not trigger a collection.

    def _get_curves(self, name: str) -> list[list[float]]:
        sign = -1 if self.trial.maximize else 1
        return [[sign * score for score in run.scores] for run in self.trial.get_runs(name)]

    def _get_finished_curves(self) -> dict[str, list[list[float]]]:
        """Return the curves of the candidates that have finished all seeds."""
        counts = Counter(run.name for run in self.trial.runs if run.status == "finished")
        return {name: self._get_curves(name) for name in counts if counts[name] == len(self.seeds)}

    def _gather_scores(self, score: float | None) -> list[Any]:
        """Return each rank's score. `None` marks the end of a run."""
        scores = self._gather(score)
        if 0 < scores.count(None) < len(scores):
            raise RuntimeError("train_fn must report the same number of scores on every rank.")
        return scores

    def _gather(self, value: Any) -> list[Any]:
        if not is_distributed():
            return [value]
        values = [None] * dist.get_world_size(self.process_group)
        dist.all_gather_object(values, value, self.process_group)
        return values

    def _is_first_rank(self) -> bool:
        return get_rank(self.process_group) == 0
