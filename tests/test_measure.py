"""The command that writes the manual's timings."""

import importlib

import pytest
from conftest import ROOT


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("measure")


def test_run_writes_its_table_and_keeps_other_sections(measure, tmp_path):
    page = tmp_path / "cpu.md"
    page.write_text("# Old\n\n## Tests\n\n3 passed\n")
    assert measure.main(["--only", "forms", "--out", str(tmp_path)]) == 0
    text = page.read_text("utf-8")
    assert "## Tests\n\n3 passed\n\n## Input forms" in text
    assert text.splitlines()[-1].startswith("| lists, pairs=4")


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_interrupted_run_keeps_its_rows(measure, tmp_path, monkeypatch, error):
    def measure_rows(_):
        yield {"Case": "the first"}
        raise error

    monkeypatch.setitem(measure.SECTIONS, "tests", measure.Section("Tests", "", measure_rows))
    arguments = ["--only", "tests", "--out", str(tmp_path)]
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            measure.main(arguments)
    else:
        assert measure.main(arguments) == 1
    text = (tmp_path / "cpu.md").read_text("utf-8")
    assert "the first" in text
    assert ("interrupted" if error is KeyboardInterrupt else "MemoryError") in text


def test_every_regularizer_adds_operators_to_both_loops(measure, monkeypatch):
    steps = importlib.import_module("regularizer_step")
    monkeypatch.delitem(steps.PROBLEMS, "Conv4 classifier")
    rows = list(steps.measure_operator_counts("cpu"))
    assert len(rows) == 4
    for row in rows:
        assert all(int(count) > 0 for name, count in row.items() if name.startswith("`")), row
