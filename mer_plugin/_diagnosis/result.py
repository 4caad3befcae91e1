"""The result of a diagnosis."""

import math
import textwrap
from dataclasses import asdict, dataclass, replace
from html import escape
from itertools import product
from pathlib import Path
from typing import Any, Self

from mer_plugin._diagnosis import messages
from mer_plugin._diagnosis.estimate import Estimate
from mer_plugin._diagnosis.rules import Kind, classify_model, select_regularizers


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. Print it, or show it in a notebook, for a table and the verdict.

    Attributes:
        metric: `"accuracy"`, `"MSE"`, or the name of your own score.
        guess: The chance score on the training tasks: that of the best constant prediction.
        scores: An `Estimate`, with `mean` and `margin`, for each probe that applies: `"before"`,
            `"after"`, `"swapped"`, `"relabelled"` and `"mean_swapped"` on training tasks;
            `"held_out"`, and the last three with the prefix `"held_out_"`, on held-out tasks.
        held_out_guess: The chance score on the held-out tasks.
        perfect: The best possible score. For your own score it is infinity or minus infinity.
        classifies: Whether the labels are classes.
        lucky: The relabelled scores that show no more agreement with the original labels than a
            random network has by chance.
        prefers_labels: Whether a classifier's logits lose confidence when labels are permuted.
        episode_counts: The number of episodes behind each of `scores`.
    """

    metric: str
    guess: float
    scores: dict[str, Estimate]
    held_out_guess: float | None
    perfect: float
    classifies: bool
    lucky: list[str]
    prefers_labels: bool
    episode_counts: dict[str, int]

    @property
    def kind(self) -> Kind:
        """`"memorizes"`, `"prior"`, `"overfits"`, `"adapts"` or `"untrained"`.

        Where held-out tasks are missing or too few: `"memorizes or prior"`, `"adapts or overfits"`.
        """
        return self._classify()[0]

    @property
    def learned(self) -> bool:
        """Whether the model clearly beats the chance score on its training tasks."""
        return self.kind != "untrained"

    @property
    def memorizes(self) -> bool:
        """Whether there are indicators of memorization that no held-out tasks have cleared."""
        return self.kind in ("memorizes", "memorizes or prior")

    @property
    def evidence(self) -> list[str]:
        """Those indicators, in words."""
        return [messages.INDICATORS[name] for name in self._classify()[1] if self.memorizes]

    @property
    def verdict(self) -> str:
        """The finding and its evidence, in words."""
        means = {name: estimate.mean for name, estimate in self.scores.items()}
        return messages.format_verdict(*self._classify(), means, self.guess)

    @property
    def regularizers(self) -> list[str]:
        """The names of the regularizers to try, the most promising first."""
        return select_regularizers(*self._classify(), normalize_scores(self), self.classifies)

    @property
    def next_step(self) -> str:
        """What to do about the finding, as code to paste."""
        problem_type = "classification" if self.classifies else "regression"
        return messages.format_next_step(
            self.kind, self.regularizers, problem_type, maximize=self.perfect > 0
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes and the findings as plain JSON values."""
        findings = "kind", "memorizes", "evidence", "verdict", "regularizers", "next_step"
        return {
            **{name: getattr(self, name) for name in findings},
            **asdict(self),
            "scores": {name: estimate._asdict() for name, estimate in self.scores.items()},
            "perfect": self.perfect if math.isfinite(self.perfect) else str(self.perfect),
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Read what `to_dict` returned. The findings are derived from the scores again."""
        fields = {name: values[name] for name in cls.__dataclass_fields__}
        fields["scores"] = {name: Estimate(**each) for name, each in values["scores"].items()}
        fields["perfect"] = float(values["perfect"])
        return cls(**fields)

    def plot(self, path: str | Path) -> None:
        """Save the scores as a bar chart. This needs matplotlib."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 3.5), layout="constrained")
        axes = figure.subplots()
        names = [name for name in messages.ROW_LABELS if name in self.scores]
        labels = [messages.ROW_LABELS[name].replace("  ", "held out, ") for name in names]
        means, margins = zip(*(self.scores[name] for name in names), strict=True)
        axes.barh(labels, means, xerr=margins)
        chance_scores = [_get_chance_score(self, name) for name in names]
        axes.plot(chance_scores, labels, "k|", markersize=20, label="chance")
        axes.set_xlabel(self.metric, parse_math=False)
        axes.set_title(self.verdict.partition(":")[0])
        axes.invert_yaxis()
        figure.legend(loc="outside lower left", frameon=False, markerscale=0.5)
        figure.savefig(path, dpi=120)

    def __str__(self) -> str:
        rows = [("", f"{self.metric:>8}"), *self._format_rows()]
        table = [f"{label:<30}{value}" for label, value in rows]
        return "\n".join([*table, self.verdict, "Next:", textwrap.indent(self.next_step, "    ")])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left; white-space: pre">{}</td>'.format
        rows = [f"<tr>{cell(escape(a))}{cell(b.strip())}</tr>" for a, b in self._format_rows()]
        return (
            f"<table><tr><th></th><th>{escape(self.metric)}</th></tr>{''.join(rows)}</table>"
            f"<p>{escape(self.verdict)}</p><pre>{escape(self.next_step)}</pre>"
        )

    def _classify(self) -> tuple[Kind, list[str]]:
        return classify_model(
            normalize_scores(self),
            self.lucky,
            is_classification=self.classifies,
            is_bounded=math.isfinite(self.perfect),
            prefers_labels=self.prefers_labels,
        )

    def _format_rows(self) -> list[tuple[str, str]]:
        cells = {name: "{:8.3f} ± {:.3f}".format(*each) for name, each in self.scores.items()}
        chance_scores = {"guess": self.guess, "held_out_guess": self.held_out_guess}
        cells |= {name: f"{each:8.3f}" for name, each in chance_scores.items() if each is not None}
        return [(label, cells[n]) for n, label in messages.ROW_LABELS.items() if n in cells]


def normalize_scores(diagnosis: Diagnosis) -> dict[str, Estimate]:
    return {
        name: estimate.normalize(_get_chance_score(diagnosis, name), diagnosis.perfect)
        for name, estimate in diagnosis.scores.items()
    }


def find_borderline_scores(diagnosis: Diagnosis) -> dict[str, set[str]]:
    """Return, by split, the scores that would give another kind at an end of their interval."""
    names: dict[str, set[str]] = {}
    # The correction for chance agreement takes the lower of two scores, so those also move jointly.
    groups = [{name} for name in diagnosis.scores] + [
        {"after", "relabelled"} & set(diagnosis.scores)
    ]
    for group, sign in product(groups, (-1, 1)):
        scores = {
            name: Estimate(mean + sign * margin * (name in group), margin)
            for name, (mean, margin) in diagnosis.scores.items()
        }
        if replace(diagnosis, scores=scores).kind != diagnosis.kind:
            split = "held_out" if min(group).startswith("held_out") else "train"
            names.setdefault(split, set()).update(group)
    return names


def _get_chance_score(diagnosis: Diagnosis, name: str) -> float:
    chance_score = diagnosis.held_out_guess if name.startswith("held_out") else None
    return diagnosis.guess if chance_score is None else chance_score
