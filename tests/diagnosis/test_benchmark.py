import json
import runpy

from conftest import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/diagnosis.py"))


def test_rules_give_the_published_tables():
    runs = map(json.loads, (ROOT / "benchmarks/diagnosis.jsonl").read_text().splitlines())
    matrix, summary, _ = BENCHMARK["format_report"](list(runs)).split("\n\n")
    page = (ROOT / "docs/diagnosis.md").read_text("utf-8")
    assert matrix in page and summary in page


def test_short_run_finds_that_a_black_box_memorizes_the_cued_sinusoid():
    benchmark = BENCHMARK["create_benchmark"]("sinusoid-small", "black-box", ROOT)
    trainer = BENCHMARK["create_trainer"](benchmark, "plain", 0)
    for _ in range(200):
        trainer.step()
    record = {"task": "sinusoid-small", "family": "black-box", "method": "plain", "stage": 1}
    record |= BENCHMARK["measure_model"](trainer, benchmark, 0)
    [outcome] = BENCHMARK["list_outcomes"]([[record]])
    assert outcome.true_kind == outcome.diagnosis.kind == "memorizes"
    assert outcome.diagnosis.regularizers[0] == "mean-swap"
