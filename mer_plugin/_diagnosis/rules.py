"""Classify a model from its scores. `benchmarks/diagnosis.py` measures how often this is right.

Scores here are normalized: 0 is chance, and 1 is perfect.
"""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from mer_plugin._diagnosis.estimate import Estimate

type Kind = Literal[
    "memorizes",
    "prior",
    "overfits",
    "adapts",
    "untrained",
    "memorizes or prior",
    "adapts or overfits",
]
type Scores = Mapping[str, Estimate]

MIN_TRAINED_SCORE = 0.1  # An inner loop on a random network often gets nearly this far.
MIN_CONFIDENCE_LOSS = 0.05  # on permuted labels; a symmetric learner such as prototypes has none

# Fractions of the score on training tasks.
_MIN_GAP = 0.1  # lost on held-out tasks; less can come from which tasks were held out
_MIN_RELABELLING_LOSS = 0.05  # A model that follows its support set loses nothing.
_MIN_SUPPORT_FREE_FRACTION = 0.6  # kept without the task's support set: clearly most of it
_MAX_SHARED_SHAPE_FRACTION = 0.75  # A regressor keeps this much from what all tasks share.

# Fractions of an effect on training tasks that is seen on held-out tasks too.
_MIN_CLASS_TRANSFER = 0.1  # Arbitrary labels transfer nothing, so a little proves a prior.
_MAX_FAILED_TRANSFER = 1 / 3  # A real prior keeps more than this, even on harder tasks.
_MIN_TARGET_TRANSFER = 0.8  # Even a memorizing regressor keeps the shape that all tasks share.

# One memorizer in 40 exceeds a 95% interval by chance, so a weak transfer must exceed it widely.
_WIDE_MARGIN_FACTOR = 1.5

_SCORES_WITH_ORIGINAL_LABELS = {
    "relabelled": ("after", "swapped", "before"),
    "held_out_relabelled": ("held_out", "held_out_swapped"),
}


class _Finding(NamedTuple):
    indicators: list[str]  # the probes that show a dependence on the training tasks
    is_strong: bool  # Similar tasks give any model weak indicators, so those alone prove nothing.
    transfers: bool | None  # Whether it holds on held-out tasks too; `None` if noise hides that.


def classify_model(
    scores: Scores,
    lucky: Collection[str],
    *,
    is_classification: bool,
    is_bounded: bool,
    prefers_labels: bool,
) -> tuple[Kind, list[str]]:
    """Return the kind of model, and the probes that show its dependence on training tasks."""
    corrected = _remove_chance_agreement(scores, lucky)
    if not corrected["after"].exceeds(MIN_TRAINED_SCORE if is_bounded else 0):
        return "untrained", []
    if is_classification:
        finding = _examine_classifier(scores, corrected, prefers_labels)
    else:
        finding = _examine_regressor(scores, is_bounded)
    indicators = finding.indicators if finding.is_strong else []
    if "held_out" not in scores:
        return "memorizes or prior" if finding.is_strong else "adapts or overfits", indicators
    if finding.is_strong and finding.transfers:
        return "prior", indicators
    gap = _get_loss(scores, "held_out")
    if finding.indicators and not finding.transfers and gap.exceeds():
        kind: Kind = "memorizes or prior" if finding.transfers is None else "memorizes"
        return kind, finding.indicators
    return "overfits" if gap.exceeds(_MIN_GAP * scores["after"].mean) else "adapts", indicators


def select_regularizers(
    kind: Kind, indicators: list[str], scores: Scores, is_classification: bool
) -> list[str]:
    """Return the names of the regularizers that suit a model, the most promising first."""
    if is_classification and kind == "memorizes":
        return ["normalized-head", "relative", "shuffle"]
    if is_classification:  # A normalized head also helps many classifiers that do not memorize.
        return ["normalized-head"] if kind in ("prior", "overfits") else []
    if "relabelled" not in scores:  # Only the penalty needs no labels.
        return ["relative"] if kind == "memorizes" else []
    if kind == "memorizes":
        first_name = "mean-swap" if "mean_swapped" in indicators else "normalized-head"
        return [first_name, "relative", "offset"]
    # A regressor that is at chance on offset targets takes little from its support set.
    return ["offset"] if kind in ("overfits", "adapts") and scores["relabelled"].mean < 0 else []


def _examine_classifier(scores: Scores, corrected: Scores, prefers_labels: bool) -> _Finding:
    indicators = _find_support_free_probes(corrected)
    if _get_loss(corrected, "relabelled").exceeds(_MIN_RELABELLING_LOSS * corrected["after"].mean):
        indicators.insert(0, "relabelled")
    is_strong = any(name != "swapped" for name in indicators)
    if not is_strong and not prefers_labels:  # Its tasks merely have classes in common.
        indicators = []
    transfers = (
        _test_label_transfer(scores, corrected, indicators) if "held_out" in scores else None
    )
    return _Finding(indicators, is_strong, transfers)


def _examine_regressor(scores: Scores, is_bounded: bool) -> _Finding:
    indicators, after = _find_support_free_probes(scores), scores["after"].mean
    is_strong = any(scores[name].mean > _MAX_SHARED_SHAPE_FRACTION * after for name in indicators)
    transfers = "held_out" in scores and _is_retained(scores["swapped"], scores["held_out_swapped"])
    # A good regressor's error is small, so a loss also counts if it doubles that error.
    min_loss = min(_MIN_GAP * after, 1 - after if is_bounded else after)
    if "mean_swapped" not in scores or not _get_loss(scores, "mean_swapped").exceeds(min_loss):
        return _Finding(indicators, is_strong, transfers)
    # Its inputs reveal the task. That is memorization only where it costs on held-out tasks.
    is_memorized = False
    if "held_out_mean_swapped" in scores and _get_loss(scores, "held_out").exceeds(min_loss):
        train, held_out = (_get_loss(scores, n) for n in ("mean_swapped", "held_out_mean_swapped"))
        is_memorized = held_out.mean < _MIN_TARGET_TRANSFER * train.mean
    if is_memorized or "held_out" not in scores:
        return _Finding([*indicators, "mean_swapped"], is_strong=True, transfers=False)
    return _Finding(indicators, is_strong, transfers)


def _get_loss(scores: Scores, name: str) -> Estimate:
    """Return how far the score `name` is below that of the same split's unchanged episodes."""
    return scores["held_out" if name.startswith("held_out_") else "after"].subtract(scores[name])


def _find_support_free_probes(scores: Scores) -> list[str]:
    if not scores["swapped"].exceeds():  # The support set overrules whatever the model knew.
        return []
    threshold = _MIN_SUPPORT_FREE_FRACTION * scores["after"].mean
    return [n for n in ("swapped", "before") if n in scores and scores[n].exceeds(threshold)]


def _test_label_transfer(scores: Scores, corrected: Scores, indicators: list[str]) -> bool | None:
    """Whether the labels that it prefers are right on new tasks too."""
    loss, held_out_loss = (
        _get_loss(scores, name) for name in ("relabelled", "held_out_relabelled")
    )
    if "relabelled" in indicators and _test_effect_transfer(loss, held_out_loss) is False:
        return False
    if not corrected["swapped"].exceeds():  # It depends only on how common each label is.
        return held_out_loss.exceeds(loss.mean / 2)
    # Chance agreement on held-out tasks is no prior, but neither does it make a loss.
    if not scores["swapped"].subtract(scores["held_out_swapped"]).exceeds():
        corrected = scores
    train, held_out = corrected["swapped"], corrected["held_out_swapped"]
    # A prior must also give half of the score on held-out tasks, or half of what it gave before.
    return _test_effect_transfer(train, held_out, min(train.mean, corrected["held_out"].mean) / 2)


def _test_effect_transfer(train: Estimate, held_out: Estimate, minimum: float = 0) -> bool | None:
    min_effect = _MIN_CLASS_TRANSFER * train.mean
    wide_margin = min(_WIDE_MARGIN_FACTOR * held_out.margin, 2 * min_effect)
    if held_out.exceeds(max(min_effect, wide_margin, minimum)):
        return True
    return False if held_out.mean + held_out.margin < _MAX_FAILED_TRANSFER * train.mean else None


def _is_retained(train: Estimate, held_out: Estimate) -> bool:
    return not train.subtract(held_out).exceeds((1 - _MIN_TARGET_TRANSFER) * train.mean)


def _remove_chance_agreement(scores: Scores, lucky: Collection[str]) -> Scores:
    """Subtract what the original labels gain over permuted ones, where that gain is by chance."""
    corrected = dict(scores)
    for relabelled_name in lucky:
        gain = max(0, _get_loss(scores, relabelled_name).mean)
        for name in scores.keys() & _SCORES_WITH_ORIGINAL_LABELS[relabelled_name]:
            corrected[name] = Estimate(scores[name].mean - gain, scores[name].margin)
    return corrected
