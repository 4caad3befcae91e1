"""A trial's table, plot and stored forms."""

import csv
import io
from pathlib import Path
from unittest import mock

import pytest
import torch
from matplotlib.figure import Figure
from torch.testing import assert_close

from mer_plugin import Trial, tune


@pytest.fixture
def trial():
    candidates = {"1e3": 9 * [2.0], "_best $^$": 9 * [3.0], "007": 9 * [0.0]}
    return tune(iter, maximize=True, candidates=candidates, seeds=2, progress=False)


def load_released_state(name):
    return torch.load(Path(__file__).parent / "released-0.4" / f"{name}.pt", weights_only=True)


def save_and_load(trial):
    torch.save(trial.state_dict(), buffer := io.BytesIO())
    return Trial.from_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))


def test_table_prints_and_exports_names_unchanged(trial, tmp_path):
    trial.to_csv(tmp_path / "trial.csv")
    rows = list(csv.reader((tmp_path / "trial.csv").read_text("utf-8").splitlines()))
    assert rows == [
        ["name", "score", "std", "seeds", "validations", "status", "reason"],
        ["1e3", "2.0", "0.0", "2", "18", "finished", ""],
        ["_best $^$", "3.0", "0.0", "2", "18", "selected", ""],
        ["007", "0.0", "", "1", "2", "pruned", ""],
    ]
    assert all(f"\n{name} " in str(trial) for name in trial.candidates)


def test_plot_names_each_candidate_and_marks_the_pruned_run(trial, tmp_path):
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        trial.plot(tmp_path / "trial.png")
    figure = save.call_args.args[0]
    crosses = [line for line in figure.axes[0].lines if line.get_marker() == "x"]
    assert [line.get_xydata().tolist() for line in crosses] == [[[2, 0]]]
    assert len(figure.legends[0].get_texts()) == 3 and (tmp_path / "trial.png").stat().st_size


def test_state_dict_round_trip(trial):
    restored = save_and_load(trial)
    assert (restored.runs, restored.best_score) == (trial.runs, 3)
    assert str(restored) == str(trial)


@pytest.mark.parametrize("state", [{"version": 3, "runs": []}, {"weight": torch.ones(1)}])
def test_unknown_state_raises(state):
    with pytest.raises(ValueError, match="state_dict of version 2 or lower"):
        Trial.from_state_dict(state)


@pytest.mark.parametrize(
    ("name", "maximize", "best_name", "last_score"),
    [
        ("finished", False, "relative:weight=1:wait=False", 0.1637),
        ("regression-maximized", True, "offset:weight=1.91+relative:weight=1", -0.1199),
    ],
)
def test_finished_trial_of_release_0_4_opens(name, maximize, best_name, last_score):
    state = load_released_state(name)
    trial = save_and_load(Trial.from_state_dict(state, maximize=maximize))
    assert trial.best_name == best_name and best_name in trial.code
    assert trial.get_runs(best_name)[0].scores[-1] == pytest.approx(last_score, abs=1e-4)
    assert len(trial.to_records()) == len(state["names"])
    penalty = getattr(trial.best_candidate, "parts", [trial.best_candidate])[-1]
    expected = state["regularizers"][state["race"]["current"]]
    assert_close({key: penalty.state_dict()[key] for key in expected}, expected)


def test_unfinished_trial_of_release_0_4_keeps_its_curves_and_states():
    state = load_released_state("unfinished")
    trial = save_and_load(Trial.from_state_dict(state))
    curves = [list(zip(run.metadata["steps"], run.scores, strict=True)) for run in trial.runs]
    assert curves == [run["curve"] for run in state["race"]["runners"]]
    assert_close([run.metadata["regularizer_state"] for run in trial.runs], state["regularizers"])
    assert_close(
        trial.runs[4].metadata["snapshot"]["parameters"], state["snapshots"][4]["parameters"]
    )
    assert (trial.runs[4].name, trial.runs[4].status) == ("shuffle", "interrupted")
    with pytest.raises(RuntimeError, match="No candidate has finished"):
        _ = trial.best_candidate
    with pytest.raises(ValueError, match="cannot be resumed"):
        tune(float, maximize=False, candidates=["plain"], resume=trial)


def test_trial_of_release_0_4_from_before_the_first_step_opens_empty():
    trial = Trial.from_state_dict({})
    assert (trial.runs, trial.best_name, str(trial).strip()) == ([], None, "")
