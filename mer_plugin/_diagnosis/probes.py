"""Run and score a model on episodes, both unchanged and with one of their parts changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain, islice, pairwise
from typing import Any

import torch
from torch import Generator, Tensor
from tqdm.auto import tqdm

from mer_plugin._diagnosis.estimate import Estimate
from mer_plugin._diagnosis.metric_selection import select_metric
from mer_plugin._diagnosis.metrics import (
    Accuracy,
    MeanSquaredError,
    create_shape_error,
    is_chance_agreement,
)
from mer_plugin._diagnosis.result import Diagnosis
from mer_plugin._diagnosis.rules import MIN_CONFIDENCE_LOSS
from mer_plugin._diagnosis.tasks import convert_to_tensor
from mer_plugin._episodes import Episode
from mer_plugin._isolation import ModuleSnapshot
from mer_plugin._labels import ProblemType, count_classes, require_problem_type
from mer_plugin.regularizers import MeanSwap

MIN_EPISODE_COUNT = 5  # Fewer give no usable confidence interval.
_CALL_NOTE = (
    "This is from your function. It gets one task at a time: if each item is a batch of tasks, "
    "pass batched=True. Its support set may be that of another task."
)


@dataclass
class ProbeRunner:
    """Accumulates the scores of each probe. Most attributes are the arguments of `diagnose`."""

    predict: Callable[[Any, Any, Any], Any]
    snapshot: ModuleSnapshot
    problem_type: ProblemType | None
    class_dim: int | None
    score: Callable[[Any, Any], Any] | None
    maximize: bool
    guess: float | None
    unadapted: Callable[[Any], Any] | None = None
    progress: bool = False
    metric: Accuracy | MeanSquaredError | None = None

    def __post_init__(self) -> None:
        if self.problem_type is not None:
            require_problem_type(self.problem_type)
        # The user's code draws from the global generator, so the probes need another stream.
        self.generator = Generator("cpu").manual_seed(torch.initial_seed() + 1)
        self._scores = defaultdict[str, list[float]](list)
        self._baseline_scores = defaultdict[str, list[float]](list)
        self._confidences = defaultdict[str, list[float]](list)
        self._labels = defaultdict[str, list[Any]](list)
        self._class_pairs = defaultdict[str, list[Tensor]](list)

    def run_probes(
        self, episodes: list[Episode], split: str, names: Collection[str] | None = None
    ) -> None:
        """Run the probes in `names`, or all that apply, on `"train"` or `"held_out"` episodes."""
        prefix = "" if split == "train" else "held_out_"
        probes: dict[str, Callable[[], list[Episode] | None]] = {
            prefix.rstrip("_") or "after": lambda: episodes,
            "before": lambda: episodes if self.unadapted and not prefix else None,
            prefix + "swapped": lambda: swap_support_sets(episodes, self.generator),
            prefix + "relabelled": lambda: self._relabel_episodes(episodes),
            prefix + "mean_swapped": lambda: self._swap_input_means(episodes),
        }
        for name, create_episodes in probes.items():
            if (names is None or name in names) and (changed := create_episodes()):
                self._run_probe(name, changed, episodes)

    def create_diagnosis(self) -> Diagnosis:
        if self.score is None and self.metric is not None:
            metric_name, perfect = self.metric.name, self.metric.perfect
        else:
            metric_name = getattr(self.score, "__name__", "score").replace("<lambda>", "score")
            perfect = math.inf if self.maximize else -math.inf
        confidence, relabelled_confidence = (
            Estimate.from_values(self._confidences.get(name) or [0, 0])
            for name in ("after", "relabelled")
        )
        confidence_loss = confidence.subtract(relabelled_confidence)
        return Diagnosis(
            metric=metric_name,
            guess=self._compute_chance_score("after"),
            scores={name: Estimate.from_values(values) for name, values in self._scores.items()},
            held_out_guess=(
                self._compute_chance_score("held_out") if "held_out" in self._scores else None
            ),
            perfect=perfect,
            classifies=isinstance(self.metric, Accuracy),
            lucky=[name for name, pairs in self._class_pairs.items() if is_chance_agreement(pairs)],
            prefers_labels=confidence_loss.exceeds(MIN_CONFIDENCE_LOSS * confidence.mean),
            episode_counts={name: len(values) for name, values in self._scores.items()},
        )

    def _relabel_episodes(self, episodes: list[Episode]) -> list[Episode] | None:
        return self.metric.relabel_episodes(episodes, self.generator) if self.metric else None

    def _swap_input_means(self, episodes: list[Episode]) -> list[Episode] | None:
        """Apply `mean-swap` to a regressor's inputs, if they are floats of one shape."""
        inputs = [x for episode in episodes for x in episode[::2]]
        are_floats = all(isinstance(x, Tensor) and x.is_floating_point() for x in inputs)
        if not isinstance(self.metric, MeanSquaredError) or not are_floats:
            return None
        if len({x.shape[1:] for x in inputs}) > 1 or not all(x.ndim for x in inputs):
            return None
        mean_swap = MeanSwap()
        for episode in episodes:  # The first pass fits the directions in which tasks differ.
            mean_swap.transform_episode(*episode)
        # Outside its observed range, a feature may be an invalid index or have no logarithm.
        low = reduce(torch.fmin, (x.detach().amin(0) for x in inputs)).nan_to_num(-math.inf)
        high = reduce(torch.fmax, (x.detach().amax(0) for x in inputs)).nan_to_num(math.inf)
        swapped = (mean_swap.transform_episode(*episode) for episode in episodes)
        return [Episode(x.clamp(low, high), y, q.clamp(low, high), z) for x, y, q, z in swapped]

    def _run_probe(self, name: str, episodes: list[Episode], originals: list[Episode]) -> None:
        outputs = self._predict_episodes(name, episodes)
        if not self._scores:
            first_outputs = list(islice(outputs, MIN_EPISODE_COUNT))
            self.metric = self._select_metric(episodes, first_outputs)
            outputs = chain(first_outputs, outputs)
        metric, baseline = self.metric, None
        if name in ("after", "held_out"):
            self._labels[name] += [episode.query_y for episode in episodes]
            if metric and self.score is not None and self.guess is None:
                baseline = metric.create_baseline(self._labels[name], self.generator)
        # Outputs are scored one at a time, since all of a language model's would not fit in memory.
        for index, output in enumerate(outputs):
            labels = episodes[index].query_y
            self._scores[name] += self._compute_scores(name, [output], labels)
            if baseline:
                self._baseline_scores[name] += self._compute_scores(name, baseline(output), labels)
            if isinstance(metric, Accuracy) and name in ("after", "relabelled"):
                self._confidences[name] += filter(
                    math.isfinite, [metric.compute_confidence(output)]
                )
            if isinstance(metric, Accuracy) and name.endswith("relabelled"):
                # Agreement with the original labels can come only from the model itself.
                self._class_pairs[name].append(
                    metric.pair_classes(output, originals[index].query_y)
                )
        if len(self._scores[name]) < MIN_EPISODE_COUNT:
            raise ValueError(
                f"Only {len(self._scores[name])} of the {name!r} episodes have a score: in the "
                f"others it is NaN, or every query label is ignored. Pass at least "
                f"{MIN_EPISODE_COUNT} that have one."
            )

    def _predict_episodes(self, name: str, episodes: list[Episode]) -> Iterator[Any]:
        """Yield each episode's prediction, and restore the model after each."""
        bar = tqdm(episodes, f"diagnose: {name}", leave=False, disable=not self.progress)
        for index, episode in enumerate(bar):
            try:
                with torch.enable_grad():
                    if name == "before" and self.unadapted is not None:
                        output = self.unadapted(episode.query_x)
                    else:
                        output = self.predict(*episode[:3])
            except Exception as error:
                error.add_note(_CALL_NOTE)
                raise
            output = convert_to_tensor(getattr(output, "logits", output))
            output = output.detach().clone() if isinstance(output, Tensor) else output
            self.snapshot.restore(compare_frozen=index == 0)
            yield output

    def _select_metric(
        self, episodes: list[Episode], outputs: list[Any]
    ) -> Accuracy | MeanSquaredError | None:
        """Return the labels' metric. With the user's own score, they need not have one."""
        labels = [y for episode in episodes for y in episode[1::2]]
        for description, items in ("The labels are of type", labels), ("predict returned", outputs):
            if invalid_types := [type(x).__name__ for x in items if not isinstance(x, Tensor)]:
                if self.score is not None:
                    return None
                raise TypeError(
                    f"{description} {invalid_types[0]}. Give tensors, or pass your own score."
                )
        if self.score is not None and not outputs[0].ndim:  # such as the return of an episode
            return None
        metric = select_metric(episodes, outputs, self.problem_type, self.class_dim)
        if metric is None and self.score is None:
            raise create_shape_error(outputs[0], labels[1])
        return metric

    def _compute_scores(self, name: str, outputs: list[Any], labels: Any) -> list[float]:
        """Return the scores that are defined. ROC AUC, for one, is NaN on a single class."""
        score = self.metric.compute_score if self.score is None and self.metric else self.score
        assert score is not None
        values = []
        for output in outputs:
            # Minus infinity is a common mask for a class that a task lacks.
            is_invalid = isinstance(output, Tensor) and not (output.float() < math.inf).all()
            value = math.inf if is_invalid else score(output, labels)
            try:
                values.append(float(value))
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(
                    f"score returned a {type(value).__name__} that is not one number. "
                    "Return one number a task, such as the mean over its queries."
                ) from None
        # Shifted inputs can make a sound inner loop diverge, so those episodes are left out.
        if any(map(math.isinf, values)) and not name.endswith("mean_swapped"):
            raise FloatingPointError(
                f"predict gave NaN or infinity in the {name!r} episodes. The inner loop may "
                "diverge: use the number of steps and the learning rate of training."
            )
        return [value for value in values if math.isfinite(value)]

    def _compute_chance_score(self, name: str) -> float:
        if self.guess is not None:
            return float(self.guess)
        if self.metric and self.score is None:
            return self.metric.compute_chance_score(self._labels[name])
        if not (values := self._baseline_scores[name]):
            raise ValueError(
                "The chance score cannot be computed for this score and these labels. Pass it as "
                "guess: 0 for a correlation, or the return of a random policy."
            )
        return sum(values) / len(values)


def swap_support_sets(episodes: list[Episode], generator: Generator) -> list[Episode]:
    """Give each episode the support set of another with as many ways, or leave it out."""
    order = torch.randperm(len(episodes), generator=generator, device="cpu").tolist()
    groups = defaultdict(list)
    for index in order:
        groups[count_classes(episodes[index].support_y)].append(episodes[index])
    cycles = [[*group, group[0]] for group in groups.values() if len(group) > 1]
    pairs = [pair for cycle in cycles for pair in pairwise(cycle)]
    if len(pairs) < MIN_EPISODE_COUNT:  # Too few match, so take one with the next most ways.
        pairs = list(pairwise(episode for ways in sorted(groups) for episode in groups[ways]))
    return [Episode(*other[:2], *episode[2:]) for episode, other in pairs]
