"""The outcome of a search: its table, its plot and its stored form."""

import csv
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tabulate import tabulate

from mer_plugin._base import Regularizer
from mer_plugin._tuning.migration import migrate_version_1
from mer_plugin._tuning.rules import compute_score
from mer_plugin._tuning.run import Run
from mer_plugin.regularizers import Composite, create_regularizer

_STATE_VERSION = 2
_COLUMNS = ("name", "score", "std", "seeds", "validations", "status", "reason")
_UNSTORED_FIELDS = ("result", "has_result")


@dataclass(repr=False)
class Trial:
    """The outcome of `tune`. Print it for a table of the candidates and the selection.

    Attributes:
        maximize: Whether a higher score is better.
        runs: The record of each run, in the order of execution.
        best_name: The name of the selected candidate, or `None` if no candidate has finished.
        candidates: The candidates by name. A trial from `from_state_dict` has none.
    """

    maximize: bool
    runs: list[Run] = field(default_factory=list)
    best_name: str | None = None
    candidates: dict[str, Any] = field(default_factory=dict)

    @property
    def best_candidate(self) -> Any:
        """The selected candidate. A stored trial creates it from `best_name`."""
        run = self._get_best_runs()[0]
        if run.name in self.candidates:
            return self.candidates[run.name]
        regularizer = create_regularizer(run.name.partition(" #")[0])
        if state := run.metadata.get("regularizer_state"):
            penalty = regularizer.parts[-1] if isinstance(regularizer, Composite) else regularizer
            penalty.load_state_dict(state)
        return regularizer

    @property
    def best_score(self) -> float:
        """The mean of the last third of the selected candidate's scores, averaged over seeds."""
        return fmean(compute_score(run.scores) for run in self._get_best_runs())

    @property
    def best_result(self) -> Any:
        """What the selected candidate's run returned, for the first seed."""
        for run in self._get_best_runs():
            if run.has_result:
                return run.result
        raise RuntimeError(
            f"The run of {self.best_name!r} was restored from a stored trial, which holds no "
            "return values. Load the checkpoint that train_fn saved, or train it again."
        )

    @property
    def code(self) -> str:
        """Python code that creates the selected candidate and sets its run's seed."""
        run = self._get_best_runs()[0]
        candidate = self.candidates.get(run.name)
        name = candidate.name if isinstance(candidate, Regularizer) else run.name
        imports, line = "torch", f"candidate = trial.candidates[{run.name!r}]"
        with suppress(TypeError, ValueError):  # `create_regularizer` knows no custom class.
            if type(create_regularizer(name)) is type(candidate) or not self.candidates:
                imports = "mer_plugin, torch"
                line = f"regularizer = mer_plugin.create_regularizer({name!r})"
        return f"import {imports}\ntorch.manual_seed({run.seed})\n{line}"

    def get_runs(self, name: str | None) -> list[Run]:
        """Return the runs of the candidate `name`, one for each seed that it has started."""
        return [run for run in self.runs if run.name == name]

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dict for each candidate, as `pandas.DataFrame` and `json.dump` accept them."""
        records = []
        for name in dict.fromkeys(run.name for run in self.runs):
            runs = self.get_runs(name)
            scores = [compute_score(run.scores) for run in runs if run.status == "finished"]
            std = stdev(scores) if len(scores) > 1 else None
            scores = scores or [compute_score(run.scores) for run in runs if run.scores]
            status = "selected" if name == self.best_name else runs[-1].status
            counts = len(scores), sum(len(run.scores) for run in runs)
            row = name, fmean(scores) if scores else None, std, *counts, status, runs[-1].reason
            records.append(dict(zip(_COLUMNS, row, strict=True)))
        return records

    def to_csv(self, path: str | Path) -> None:
        """Write `to_records()` to a CSV file."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, _COLUMNS)
            writer.writeheader()
            writer.writerows(self.to_records())

    def plot(self, path: str | Path) -> None:
        """Save the curves, with a cross where a run was stopped. This needs matplotlib."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 4), layout="constrained")
        axes, lines = figure.subplots(), {}
        for index, record in enumerate(self.to_records()):
            color, width = f"C{index}", 3 if record["status"] == "selected" else 1
            for run in filter(lambda run: run.scores, self.get_runs(record["name"])):
                counts = range(1, len(run.scores) + 1)
                label = f"{run.name} ({record['status']})".replace("$", r"\$")
                (lines[label],) = axes.plot(counts, run.scores, ".-", color=color, linewidth=width)
                if run.status != "finished":
                    axes.plot(counts[-1], run.scores[-1], "x", color=color, markersize=10)
        axes.set(xlabel="validation", ylabel="score")
        figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
        figure.savefig(path, dpi=120)

    def state_dict(self) -> dict[str, Any]:
        """Return the runs and the selection, without candidates and return values."""
        runs = [
            {
                key: deepcopy(value)
                for key, value in vars(run).items()
                if key not in _UNSTORED_FIELDS
            }
            for run in self.runs
        ]
        state = {"maximize": self.maximize, "best_name": self.best_name, "runs": runs}
        return {"version": _STATE_VERSION} | state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], *, maximize: bool = False) -> "Trial":
        """Open a stored trial of any release.

        Args:
            state: The return value of `state_dict`.
            maximize: Only for a trial of release 0.4.0, which did not store it: the value that
                was passed to `tune`.
        """
        if not state or state.get("version") == 1:
            state = migrate_version_1(state, maximize)
        if state.get("version") != _STATE_VERSION or "runs" not in state:
            raise ValueError(
                f"state has version {state.get('version')!r} and the keys {list(state)[:8]}. "
                f"Pass a trial's state_dict of version {_STATE_VERSION} or lower."
            )
        runs = [Run(**deepcopy(run), has_result=False) for run in state["runs"]]
        return cls(state["maximize"], runs, state["best_name"])

    def __repr__(self) -> str:
        records = self.to_records()
        columns = [key for key in _COLUMNS[:-1] if any(row[key] is not None for row in records)]
        rows = [[row[key] for key in columns] for row in records]
        lines = [tabulate(rows, columns, floatfmt=".4g", disable_numparse=[0] if rows else True)]
        lines += [f"{row['name']}: {row['reason']}" for row in records if row["reason"]]
        if self.best_name is not None:
            lines += [f"Selected: {self.best_name}. To repeat its run:", self.code]
        return "\n".join(lines)

    def _get_best_runs(self) -> list[Run]:
        if self.best_name is None:
            raise RuntimeError(f"No candidate has finished, so none is selected.\n{self}")
        return self.get_runs(self.best_name)
