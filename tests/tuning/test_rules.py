"""Pruning and selection on given curves."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mer_plugin import get_current_run, tune

NAN, INF = math.nan, math.inf
DECREASING = [0.6, 0.45, 0.4, 0.38, 0.36, 0.35, 0.34, 0.33, 0.32, 0.31, 0.3, 0.29]


def replay_curves(curves, **options):
    """A curve is a list of scores, or a tuple with one list for each seed."""

    def train(curve):
        yield from curve[get_current_run().seed] if isinstance(curve, tuple) else curve

    options = {"maximize": False, "progress": False} | options
    return tune(train, candidates=curves, **options)


def get_outcomes(trial):
    return [(run.name, run.status, len(run.scores)) for run in trial.runs]


def shift_curve(curve, offset):
    return [score + offset for score in curve]


def test_trailing_candidate_is_pruned_sooner_the_further_it_trails():
    curves = {f"{gap}": shift_curve(DECREASING, gap) for gap in (0, 0.5, 0.05, 0.001)}
    assert [outcome[1:] for outcome in get_outcomes(replay_curves(curves))] == [
        ("finished", 12),
        ("pruned", 2),
        ("pruned", 6),
        ("finished", 12),
    ]


def test_pruning_can_be_disabled():
    curves = {"good": DECREASING, "bad": 12 * [9.0], "diverged": 12 * [NAN]}
    trial = replay_curves(curves, prune_margin=None)
    assert [len(run.scores) for run in trial.runs] == [12, 12, 12]
    assert (trial.best_name, trial.runs[2].status) == ("good", "diverged")


def test_score_is_the_mean_of_the_last_third():
    assert replay_curves({"only": DECREASING}).best_score == pytest.approx(0.305)


@pytest.mark.parametrize("noise", [0, 1e-9])
def test_flat_baseline_does_not_prune_a_slow_start(noise):
    flat = [0.55 + noise * (index % 2) for index in range(12)]
    slow = [0.65 - 0.03 * index for index in range(12)]
    assert replay_curves({"plain": flat, "slow": slow}).best_name == "slow"


@pytest.mark.parametrize("index", range(11))
@pytest.mark.parametrize("score", [NAN, INF, -INF])
def test_single_non_finite_score_does_not_prune(index, score):
    good = shift_curve(DECREASING, -0.1)
    good[index] = score
    assert replay_curves({"plain": DECREASING, "good": good}).best_name == "good"


def test_diverged_runs_stop_and_are_not_selected():
    curves = {"plain": [0.1, *11 * [NAN]], "stable": 12 * [0.5], "late": [*11 * [0.1], NAN]}
    trial = replay_curves(curves)
    assert trial.best_name == "stable"
    assert get_outcomes(trial)[::2] == [("plain", "diverged", 4), ("late", "diverged", 12)]
    with pytest.raises(RuntimeError, match="Every candidate diverged"):
        replay_curves({"first": [NAN], "second": [INF]})


def test_curves_may_differ_in_length():
    stopped_early, slow = [0.5, 0.4, 0.41, 0.42], [0.6, 0.48, 0.43, 0.42, 0.35, 0.3, 0.2, 0.2]
    assert replay_curves({"plain": stopped_early, "slow": slow}).best_name == "slow"
    assert replay_curves({"plain": DECREASING, "short": [0.2, 0.1]}).best_name == "short"


def test_early_peak_of_the_best_run_does_not_prune():
    memorizing = [0.2, 0.2, 0.2, 0.2, 0.3, 0.4, *6 * [0.5]]
    assert replay_curves({"plain": memorizing, "steady": 12 * [0.4]}).best_name == "steady"


def test_plain_runs_first_and_is_selected_within_the_noise():
    noisy = [0.5 + 0.02 * (-1) ** index for index in range(12)]
    trial = replay_curves({"other": shift_curve(noisy, -0.01), "plain": noisy})
    assert trial.best_name == trial.runs[0].name == "plain"
    assert replay_curves({"other": shift_curve(noisy, -0.1), "plain": noisy}).best_name == "other"
    assert replay_curves({"first": noisy, "other": shift_curve(noisy, -0.01)}).best_name == "other"


def test_noise_of_several_seeds_is_that_of_their_differences():
    plain = ([0.5], [0.7], [0.9])
    assert replay_curves({"plain": plain, "b": ([0.4], [0.6], [0.81])}, seeds=3).best_name == "b"
    trial = replay_curves({"plain": plain, "b": ([0.1], [0.8], [0.9])}, seeds=3)
    assert (trial.best_name, trial.best_score) == ("plain", pytest.approx(0.7))
    assert trial.to_records()[0]["std"] == pytest.approx(0.2)


def test_one_unlucky_seed_does_not_prune_but_a_pruned_candidate_skips_its_other_seeds():
    unlucky = tuple(shift_curve(DECREASING, offset) for offset in (-0.1, 0.08, -0.1))
    trial = replay_curves({"a": DECREASING, "unlucky": unlucky, "bad": 12 * [2.0]}, seeds=3)
    assert trial.best_name == "unlucky"
    assert [run.status for run in trial.get_runs("bad")] == ["pruned"]


@given(
    st.lists(st.randoms(use_true_random=True), min_size=3, max_size=3),
    st.sampled_from([-100, -1, 1e-6, 7]),
    st.sampled_from([-3, 0, 50]),
)
def test_decisions_are_invariant_to_scale_and_shift(generators, scale, shift):
    curves = {
        name: shift_curve(
            [s + generator.gauss(0, 0.02) for s in DECREASING], generator.gauss(0, 0.1)
        )
        for name, generator in zip(["plain", "a", "b"], generators, strict=True)
    }
    transformed = {name: [scale * s + shift for s in curve] for name, curve in curves.items()}
    expected, actual = replay_curves(curves), replay_curves(transformed, maximize=scale < 0)
    assert (actual.best_name, get_outcomes(actual)) == (expected.best_name, get_outcomes(expected))
