"""Results as a Markdown table and as learning curves."""

import html
import math
import re
from io import BytesIO

import numpy as np
from matplotlib.figure import Figure
from scipy.special import stdtrit
from tabulate import tabulate

from mer_plugin.experiments.methods.registry import get_method_version
from mer_plugin.experiments.methods.sweep import parse_sweep
from mer_plugin.experiments.run.results import Results, Run, Score
from mer_plugin.experiments.suites.paper import Experiment

# An underscore between two letters or digits has no meaning in Markdown.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def group_runs(results: Results) -> dict[str, list[Run]]:
    """Return the tested runs by row name. Those of an earlier version get a row of their own."""
    rows: dict[str, list[Run]] = {}
    for method in results.chosen:
        for run in results.runs:
            if run.method == method and run.test:
                suffix = f", version {run.version}" * (run.version != get_method_version(method))
                rows.setdefault(f"`{method}`{suffix}", []).append(run)
    return rows


def compute_margin(values: np.typing.NDArray[np.float64]) -> float:
    """Return half the width of the 95% confidence interval of the mean."""
    return float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5)


def describe_intervals(results: Results) -> str:
    if results.has_one_test_task:
        return "The scores have no intervals, because the data is enough for only one test task."
    return "Intervals are 95%, over seeds, or over test episodes where there is one seed."


def format_table(results: Results) -> str:
    steps = list(next((run.test for run in results.runs if run.test), [""]))
    suffixes = [f", {count} inner steps" for count in steps] if len(steps) > 1 else [""]
    header = ["Method", "Whose", *(f"Test {results.metric}{suffix}" for suffix in suffixes)]
    if results.target_std:
        name = html.escape(" ".join(str(results.target_name).split()), quote=False)
        header.append(f"Test RMSE of {_MARKDOWN_SYNTAX.sub(r'\\\g<0>', name)}{suffixes[0]}")
    rows = []
    for name, runs in group_runs(results).items():
        selected = ", ".join(dict.fromkeys(f"`{run.selected}`" for run in runs if run.selected))
        source = results.chosen[runs[0].method] + f"; selected {selected}" * bool(selected)
        rows.append([name, source, *_format_scores(results, runs), _count_memorizing(runs)])
    if results.support_mean is not None:
        name, score, *rmse = _format_constant_predictor(results)
        rows.append([name, "no model", *[score] * len(steps), *rmse, ""])
    return str(tabulate(rows, [*header, "Seeds that memorize"], "github", disable_numparse=True))


def format_paper_table(experiment: Experiment, results: Results) -> str:
    runs_by_name, rows = group_runs(results), []
    for text, published in experiment.published.items():
        [method] = parse_sweep(text, results.problem_type).methods
        runs = runs_by_name.get(f"`{method}`")
        cells = (
            [_format_scores(results, runs)[-1], _count_memorizing(runs)] if runs else ["not run"]
        )
        rows.append([f"`{text}`", published, *cells])
    name, score = _format_constant_predictor(results)
    header = ["Method", "Paper", "Ours", "Seeds that memorize"]
    return str(tabulate([*rows, [name, "", score, ""]], header, "github", disable_numparse=True))


def plot_curves(results: Results) -> bytes:
    """Return a PNG of the validation scores in training, with their range over the seeds."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for index, (name, runs) in enumerate(group_runs(results).items()):
        curves = np.array([run.curve for run in runs], float)
        steps, scores = curves[0, :, 0], curves[..., 1]
        scores = results.target_std * scores**0.5 if results.target_std else scores
        style = ("-", "--", ":")[index // 10 % 3]  # The colours repeat after ten.
        [line] = axes.plot(steps, scores.mean(0), style, marker=".", label=name.replace("`", ""))
        axes.fill_between(steps, scores.min(0), scores.max(0), fc=line.get_color(), alpha=0.15)
    metric = f"RMSE of {results.target_name}" if results.target_std else results.metric
    axes.set_xlabel("training step (mean and range over seeds)")
    axes.set_ylabel(f"validation {metric}", parse_math=False)
    axes.set_title(results.description, fontsize="medium")
    axes.set_yscale("linear" if results.is_classification else "log")
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig(png := BytesIO(), format="png", dpi=100)
    return png.getvalue()


def _format_scores(results: Results, runs: list[Run]) -> list[str]:
    """Return the test score at each number of inner steps, then any RMSE in the target's unit."""
    columns = [([run.test[key] for run in runs], m) for key, m in runs[0].test_margin.items()]
    cells = [_format_mean(results, *column) for column in columns]
    if results.target_std:
        cells.append(_format_mean(results, *columns[0], is_rmse=True))
    return cells


def _format_mean(
    results: Results, scores: list[Score], margin: Score, is_rmse: bool = False
) -> str:
    """Format the mean with its interval over seeds, or for one seed with `margin` over episodes."""
    if None in scores:
        return f"diverged in {scores.count(None)} of {len(scores)}"
    values, digits = np.array(scores), 1 if results.is_classification else 3
    style = f".{digits}f" if values.mean() < 1000 else ".1e"
    if is_rmse and (std := results.target_std):
        style = style.replace("3", str(max(0, digits - math.floor(math.log10(std)))))
        values = std * values**0.5
        margin = margin and margin * std**2 / (2 * values[0] or 1)  # by the derivative of the root
    margin = compute_margin(values) if len(values) > 1 else margin
    if margin is None or results.has_one_test_task:
        return f"{values.mean():{style}}"
    return f"{values.mean():{style}} ± {margin:{style}}"


def _format_constant_predictor(results: Results) -> list[str]:
    name = "most frequent support label" if results.is_classification else "support mean"
    units = (False, True) if results.target_std else (False,)
    return [name, *(_format_mean(results, [results.support_mean], None, unit) for unit in units)]


def _count_memorizing(runs: list[Run]) -> str:
    return f"{sum(bool(run.memorizes) for run in runs)} of {len(runs)}"
