"""Recommend a regularizer from a comparison's validation scores."""

import numpy as np

from mer_plugin import create_regularizer
from mer_plugin._base import USAGE_LINES
from mer_plugin._labels import ProblemType
from mer_plugin.experiments.methods.registry import get_method_version
from mer_plugin.experiments.methods.sweep import parse_sweep
from mer_plugin.experiments.run.report import compute_margin, group_runs
from mer_plugin.experiments.run.results import Results, Run


def format_recommendation(results: Results) -> str:
    rows = [
        r for r in group_runs(results).values() if r[0].version == get_method_version(r[0].method)
    ]
    rows.sort(key=lambda runs: -_get_scores(results, runs).mean())
    methods = [parse_sweep(r[0].method, results.problem_type).methods[0] for r in rows]
    plain_rows = [runs for runs, m in zip(rows, methods, strict=True) if m.names == ("plain",)]
    if not 0 < len(plain_rows) < len(rows):
        return "To get a recommendation, compare plain with at least one regularizer."
    lines = ["The data is enough for only one validation task, so the following is uncertain."]
    lines *= results.has_one_test_task
    for runs, method in zip(rows, methods, strict=True):
        if method.names == ("plain",) or not _exceeds_noise(results, runs, plain_rows[0]):
            continue
        # `tune` stands for a regularizer if it selected the same one with every seed.
        names = {run.selected or method.regularizer_name for run in runs}
        if len(names) > 1 or not (name := names.pop()):
            lines.append(f"{method} beats plain, but is not one regularizer of this library.")
        elif name != "plain":
            lines.append(f"Recommendation: {name}, the best regularizer on the validation tasks.")
            lines += ["Add these lines to your training code:", ""]
            lines += [f"    {line}" for line in _format_usage(name, results.problem_type)]
            if method.lr_factor != 1:
                lines += ["", f"Take inner steps of {method.lr_factor:g} times inner_lr."]
            return "\n".join(lines)
    lines.append(
        "Recommendation: keep plain training. Nothing helps here: on the validation tasks, no "
        "regularizer beats it by more than the noise. More --seeds can show a smaller gain."
    )
    return "\n".join(lines)


def _get_scores(results: Results, runs: list[Run]) -> np.typing.NDArray[np.float64]:
    """Return validation scores for which higher is better, with -inf for a diverged run."""
    scores = np.array([run.validation for run in runs], float)
    return np.where(np.isnan(scores), -np.inf, scores if results.is_classification else -scores)


def _exceeds_noise(results: Results, runs: list[Run], plain_runs: list[Run]) -> bool:
    """Return whether the gain exceeds the 95% margins both over seeds and over episodes."""
    pairs = [(run, plain) for run in runs for plain in plain_runs if run.seed == plain.seed]
    if not pairs or any(run.validation is None for run in runs):
        return False
    gains = np.array([np.subtract(*_get_scores(results, list(pair))) for pair in pairs])
    # Only the test's margin is stored, and validation has half as many episodes.
    margins = [next(iter(run.test_margin.values())) or 0 for pair in pairs for run in pair]
    if np.isinf(gains).any():
        return True
    seed_margin = compute_margin(gains) if len(gains) > 1 else 0
    return bool(gains.mean() > max(seed_margin, 2**0.5 * np.mean(margins)))


def _format_usage(name: str, problem_type: ProblemType) -> list[str]:
    required_methods = create_regularizer(name, problem_type=problem_type).required_methods
    return [
        "from mer_plugin import create_regularizer",
        f'regularizer = create_regularizer("{name}", problem_type="{problem_type}")',
        *(line for method_name, line in USAGE_LINES.items() if method_name in required_methods),
    ]
