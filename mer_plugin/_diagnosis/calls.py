"""The two public functions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn

from mer_plugin._diagnosis.probes import MIN_EPISODE_COUNT, ProbeRunner, swap_support_sets
from mer_plugin._diagnosis.result import Diagnosis, find_borderline_scores, normalize_scores
from mer_plugin._diagnosis.tasks import read_episodes
from mer_plugin._episodes import Episode
from mer_plugin._isolation import ModuleSnapshot, fork_seeded_rng, preserve_module_state
from mer_plugin._labels import ProblemType

_ROUND_SIZE = 100  # episodes, which give a margin of about 0.03 in accuracy
_MAX_EXTRA_ROUND_COUNT = 7  # Eight rounds in all cut that margin to about 0.01.


def diagnose(
    predict: Callable[[Any, Any, Any], Any],
    train: Iterable[Any],
    held_out: Iterable[Any] | None = None,
    *,
    model: nn.Module | Iterable[nn.Module],
    problem_type: ProblemType | None = None,
    unadapted: Callable[[Any], Any] | None = None,
    episodes: int | None = None,
    seed: int = 0,
    score: Callable[[Any, Any], Any] | None = None,
    maximize: bool = True,
    guess: float | None = None,
    batched: bool | None = None,
    shots: int | None = None,
    class_dim: int | None = None,
    progress: bool = True,
) -> Diagnosis:
    """Test whether a meta-learner memorizes its training tasks, and name a regularizer for it.

    The model's parameters, buffers, gradients and mode, and the global random state, are restored.

    Args:
        predict: `predict(support_x, support_y, query_x)` adapts to one task and returns logits or
            predicted targets for its query set. It runs with gradients enabled.
        train: An iterable of training tasks, which may be endless. Each is `(support_x, support_y,
            query_x, query_y)`, a dict with `"support"` and `"query"`, a batch of torchmeta or a
            task of learn2learn. Inputs may be of any type.
        held_out: New tasks, in the same form. Only they tell memorization from a useful prior.
        model: The module, or modules, that `predict` uses.
        problem_type: `"classification"` is scored by accuracy, and `"regression"` by mean squared
            error. It may be left out where the labels and the prediction show which it is.
        unadapted: `unadapted(query_x)` predicts without a support set. For MAML, pass the model.
        episodes: The most tasks to take from `train` and from `held_out`. By default 100 are taken,
            and up to 800 for a score whose confidence interval leaves the verdict open.
        seed: Seeds the probes, and the global generators for the duration of the call.
        score: `score(prediction, query_y)` returns your own metric for one task, such as ROC AUC
            or a return. A task for which it returns NaN is left out.
        maximize: Whether a higher `score` is better.
        guess: The chance score. It is needed only where it cannot be computed from the labels, as
            for a return.
        batched: Whether each item is a batch of tasks, stacked on dimension 0. By default only
            torchmeta's are.
        shots: For a task of `(inputs, labels)`, how many examples of each class are its support
            set. The default is half.
        class_dim: The prediction's dimension of classes. It is needed only where two would fit.
        progress: Whether to show a progress bar.
    """
    sources = _open_sources(train, held_out, batched, shots)
    with _isolate_model(model, seed) as snapshot:
        runner = ProbeRunner(predict, snapshot, problem_type, class_dim, score, maximize, guess)
        runner.unadapted, runner.progress = unadapted, progress
        first_round_size = _ROUND_SIZE if episodes is None else episodes
        for split, first_episodes in _take_episodes(sources, first_round_size).items():
            runner.run_probes(first_episodes, split)
        for _ in range(_MAX_EXTRA_ROUND_COUNT if episodes is None else 0):
            borderline_scores = find_borderline_scores(runner.create_diagnosis())
            for split, names in borderline_scores.items():
                further_episodes = list(islice(sources[split], _ROUND_SIZE))
                if len(further_episodes) >= MIN_EPISODE_COUNT:
                    runner.run_probes(further_episodes, split, names)
            if not borderline_scores:
                break
        return runner.create_diagnosis()


def memorization_score(
    predict: Callable[[Any, Any, Any], Any],
    train: Iterable[Any],
    held_out: Iterable[Any] | None = None,
    *,
    model: nn.Module | Iterable[nn.Module],
    problem_type: ProblemType | None = None,
    episodes: int = 20,
    seed: int = 0,
    score: Callable[[Any, Any], Any] | None = None,
    maximize: bool = True,
    guess: float | None = None,
    batched: bool | None = None,
    shots: int | None = None,
    class_dim: int | None = None,
) -> float:
    """Return one number to log during training: near 0 at first, and near 1 for a memorizer.

    It is the normalized score on training tasks with another task's support set, less the same on
    held-out tasks. So a prior that transfers does not count, unless `held_out` is left out. With
    your own `score`, it is in that score's unit.

    It calls `predict` once a task. The arguments are those of `diagnose`.
    """
    sources = _open_sources(train, held_out, batched, shots)
    with _isolate_model(model, seed) as snapshot:
        runner = ProbeRunner(predict, snapshot, problem_type, class_dim, score, maximize, guess)
        for split, originals in _take_episodes(sources, episodes).items():
            swapped = swap_support_sets(originals, runner.generator)
            runner.run_probes(swapped, split, ["after", "held_out"])
        scores = normalize_scores(runner.create_diagnosis())
    train_score, *held_out_scores = (max(0, estimate.mean) for estimate in scores.values())
    return float(train_score - sum(held_out_scores))


def _open_sources(
    train: Iterable[Any], held_out: Iterable[Any] | None, batched: bool | None, shots: int | None
) -> dict[str, Iterator[Episode]]:
    sources = {"train": train} if held_out is None else {"train": train, "held_out": held_out}
    return {name: read_episodes(source, name, batched, shots) for name, source in sources.items()}


def _take_episodes(sources: dict[str, Iterator[Episode]], count: int) -> dict[str, list[Episode]]:
    hint = f"at least {MIN_EPISODE_COUNT}; {_ROUND_SIZE} are better."
    if count < MIN_EPISODE_COUNT:
        raise ValueError(f"episodes is {count}. Ask for {hint}")
    episodes = {name: list(islice(source, count)) for name, source in sources.items()}
    for name in episodes:
        if len(episodes[name]) < MIN_EPISODE_COUNT:
            raise ValueError(f"{name} gave {len(episodes[name])} tasks. Pass {hint}")
    return episodes


@contextmanager
def _isolate_model(model: Any, seed: int) -> Iterator[ModuleSnapshot]:
    """Seed the global random state, and restore it and the model after the block."""
    is_collection = isinstance(model, Iterable) and not isinstance(model, nn.Module)
    modules = list(model) if is_collection else [model]
    if invalid_types := [type(x).__name__ for x in modules if not isinstance(x, nn.Module)]:
        raise TypeError(
            f"model holds a {invalid_types[0]}. Pass the modules that predict uses, or [] for none."
        )
    with fork_seeded_rng(seed), torch.inference_mode(False), preserve_module_state(modules) as copy:
        yield copy
