"""The decisions of a search, as pure functions of validation curves.

A curve is one run's scores, signed so that lower is better. A candidate has one curve per seed.
No decision depends on the scale or the shift of the scores.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

Curve = Sequence[float]

BASELINE_NAME = "plain"
# A run's score is the mean of the last third of its curve, which averages out validation noise.
_TAIL_DIVISOR = 3
# A candidate replaces the baseline only if it leads by more than this many standard errors.
_MIN_STANDARD_ERRORS = 2


def compute_score(curve: Curve) -> float:
    """Return the mean of the last third of the finite scores, or NaN if there are none."""
    return fmean(_get_tail(curve) or [math.nan])


def should_prune(curves: Sequence[Curve], best_curves: Sequence[Curve], margin: float) -> bool:
    """Return whether a running candidate trails the best finished one too far to catch up.

    It may trail by `margin * range of the scores * work left / work done`, and by more while it
    closes the gap fast enough to lead at the end.

    Args:
        curves: The running candidate's curves so far. The last one is incomplete.
        best_curves: The best finished candidate's curves for all seeds, in the same order.
        margin: The fraction of the range by which a candidate may trail halfway through.
    """
    curve, best_curve = curves[-1], best_curves[len(curves) - 1]
    done_count = len(curve)
    done_fraction = (len(curves) - 1 + done_count / len(best_curve)) / len(best_curves)
    # Pruning saves little in the last third, and early stopping may have shortened `best_curve`.
    if done_fraction > 1 - 1 / _TAIL_DIVISOR or done_count >= len(best_curve):
        return False

    def compute_gap(score_count: int) -> float:
        # An early peak that the best run lost again is nothing that a candidate must match.
        target = max(compute_score(best_curve[:score_count]), compute_score(best_curve))
        return compute_score(curve[:score_count]) - target

    gap, halfway_count = compute_gap(done_count), done_count // 2
    closing_rate = (compute_gap(halfway_count) - gap) / (done_count - halfway_count)
    if math.isnan(closing_rate):  # A trend needs two finite scores.
        return False
    final_gap = gap - max(closing_rate, 0) * (len(best_curve) - done_count)
    earlier_gaps = _compute_gaps(curves[:-1], best_curves)
    # The range includes both curves, so that a flat `best_curve` does not make it zero.
    scores = list(filter(math.isfinite, [*curve, *best_curve]))
    allowed_gap = margin * (max(scores) - min(scores)) * (1 - done_fraction) / done_fraction
    return fmean([*earlier_gaps, gap]) > allowed_gap and fmean([*earlier_gaps, final_gap]) > 0


def is_significantly_better(curves: Sequence[Curve], baseline_curves: Sequence[Curve]) -> bool:
    """Return whether a finished candidate leads the baseline by more than the noise.

    The noise is estimated across seeds, or with one seed from the last third of both curves.
    """
    gaps = _compute_gaps(curves, baseline_curves)
    samples = [gaps] if len(gaps) > 1 else [_get_tail(curves[0]), _get_tail(baseline_curves[0])]
    errors = [stdev(sample) / math.sqrt(len(sample)) for sample in samples if len(sample) > 1]
    return -fmean(gaps) > _MIN_STANDARD_ERRORS * math.hypot(*errors)


def find_lowest(finished: Mapping[str, Sequence[Curve]]) -> str | None:
    """Return the name with the lowest mean score, and the first such name in a tie."""
    return min(finished, key=lambda name: fmean(map(compute_score, finished[name])), default=None)


def select_best(finished: Mapping[str, Sequence[Curve]]) -> str | None:
    """Return the best of the baseline and the candidates that are significantly better than it."""
    baseline = finished.get(BASELINE_NAME)
    eligible = {
        name: curves
        for name, curves in finished.items()
        if not baseline or name == BASELINE_NAME or is_significantly_better(curves, baseline)
    }
    return find_lowest(eligible)


def _get_tail(curve: Curve) -> list[float]:
    scores = list(filter(math.isfinite, curve))
    return scores[-math.ceil(len(scores) / _TAIL_DIVISOR) :]


def _compute_gaps(curves: Sequence[Curve], references: Sequence[Curve]) -> list[float]:
    pairs = zip(curves, references, strict=False)
    return [compute_score(curve) - compute_score(reference) for curve, reference in pairs]
