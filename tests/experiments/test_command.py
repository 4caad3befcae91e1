import io
import json
import math
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import ROOT

from mer_plugin import create_regularizer
from mer_plugin.experiments.methods.registry import get_method_version
from mer_plugin.experiments.methods.sweep import parse_sweep
from mer_plugin.experiments.run import command as commands
from mer_plugin.experiments.run import jobs, report, trainer
from mer_plugin.experiments.run.recommendation import format_recommendation
from mer_plugin.experiments.run.results import Results, Run
from mer_plugin.experiments.suites import TASKS, paper, standard
from mer_plugin.experiments.suites.benchmark import Data


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    pixels = np.random.default_rng(0).integers(0, 100, (80, 6, 28, 28), np.uint8)
    np.savez("many.npz", images=pixels)
    np.savez("few.npz", images=pixels[:8])


@pytest.fixture
def few_episodes(monkeypatch):
    monkeypatch.setattr(
        commands, "_configure_benchmark", partial(commands._configure_benchmark, episodes=40)
    )


def run_command(text):
    return commands.run_command(text.split())


def read_results(directory):
    with open(f"{directory}/results.json") as file:
        return json.load(file)


@pytest.mark.parametrize(("data", "expected"), [("", "Test MSE"), ("--data few.npz", "2-way")])
def test_the_demo_prints_a_table_and_saves_a_plot(
    data, expected, tmp_path, capsys, device, few_episodes
):
    assert run_command(f"demo --steps 2 --seed 3 --device {device} {data}") == 0
    output, progress = capsys.readouterr()
    assert all(text in output for text in (expected, "`plain`", "`tune`", "Recommendation: "))
    assert "seed 3: 100%" in progress
    assert (tmp_path / "mer-demo.png").stat().st_size > 5000


def test_a_sweep_selects_on_validation_tasks(tmp_path, few_episodes):
    rows = [f"{task};{x};{task + x + 0.5}" for task in range(5) for x in range(8)]
    (tmp_path / "t.csv").write_text("\n".join(["id;x;y", *rows]))
    methods = "offset:weight=2+relative absolute:weight=0.1,1:eta=1,2"
    sweep = f"--methods {methods} --steps 4 --sweep-steps 2 --seeds 2"
    assert run_command(f"compare --data t.csv --task-column ID --target y --out table {sweep}") == 0
    results = read_results("table")
    swept = [run for run in results["runs"] if run["steps"] == 2]
    assert len(swept) == 4
    assert not any(run["test"] for run in swept)
    best = min(swept, key=lambda run: run["validation"])["method"]
    assert list(results["chosen"]) == ["offset:weight=2+relative:weight=1", best]
    assert "support mean" in (tmp_path / "table/table.md").read_text(encoding="utf-8")


def test_a_killed_comparison_resumes_to_the_same_result(tmp_path):
    text = (
        "compare sinusoid-exclusive --methods relative --steps 150 --seeds 2 --inner-steps 1 --out"
    )
    code = (
        "import sys; from mer_plugin.experiments.run import command, jobs;"
        "jobs.CHECKPOINT_SECONDS = 0; command.run_command(sys.argv[1:])"
    )
    process = subprocess.Popen([sys.executable, "-c", code, *text.split(), "killed"])
    while process.poll() is None and not list(tmp_path.glob("killed/*-1-150.safetensors")):
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert run_command(f"{text} killed") == run_command(f"{text} uninterrupted") == 0
    assert read_results("killed") == read_results("uninterrupted")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("compare", "name a task"),
        ("compare sinusoid --methods dropout", "Choose from: plain"),
        ("compare sinusoid --methods shuffle", "shuffle is for classification"),
        ("compare sinusoid --methods relative:eta=2", "no hyperparameter 'eta'"),
        ("compare sinusoid --methods relative:weight=-1", "numbers from 0 up"),
        ("compare parkinsons", "pass it with --data"),
        ("compare --data t.csv", "--task-column"),
        ("compare sinusoid --methods distance:eta=2", "no hyperparameter 'eta'"),
        ("compare sinusoid --methods protonet", "is for classification"),
        ("compare sinusoid --methods zeroing+relative", "Run them apart"),
        ("compare sinusoid --data few.npz", "does not use --data"),
        ("compare sinusoid-3 --target y --ignore x", "does not use --target or --ignore"),
        ("compare --data few.npz --task-column id", "does not use --task-column"),
        ("compare sinusoid --shots 3 --decimal ,", "does not use --shots or --decimal"),
        ("compare sinusoid --problem-type classification", "is regression"),
        ("paper mr-maml --data few.npz", "does not use --data"),
        ("paper table-4 --small", "Leave out --small"),
        ("paper maml --small --data many.npz --methods taml", "Choose from: plain"),
        ("demo --plot gone/a.png", "directory that exists"),
    ],
)
def test_invalid_options_print_the_cause(text, message, capsys):
    assert run_command(text) == 2
    assert message in capsys.readouterr().err


def test_results_with_other_settings_are_not_overwritten(capsys):
    text = "compare sinusoid-exclusive --methods plain --seeds 1 --steps"
    run_command(f"{text} 1")
    before = read_results("runs/sinusoid-exclusive")
    assert run_command(f"{text} 2") == 2
    assert "other settings: steps" in capsys.readouterr().err
    assert read_results("runs/sinusoid-exclusive") == before


def test_runs_removed_from_the_result_file_are_run_again(tmp_path):
    text = "compare sinusoid-exclusive --methods plain relative --seeds 1 --steps 1 --out here"
    run_command(text)
    expected = read_results("here")
    (tmp_path / "here/results.json").write_text(
        json.dumps(expected | {"runs": expected["runs"][:1]})
    )
    assert run_command(text) == 0
    assert read_results("here") == expected


def test_a_directory_of_release_0_1_resumes_with_its_own_recipe(tmp_path, capsys):
    """The directory holds a finished run, and a checkpoint of another from halfway."""
    shutil.copytree(ROOT / "tests/experiments/released-0.1", tmp_path / "old")
    before = read_results("old")
    text = "compare sinusoid --methods plain relative --seeds 1 --out old"
    assert run_command(text) == 2
    assert "steps (40 there)" in capsys.readouterr().err
    assert run_command(f"{text} --steps 40") == 0
    after = read_results("old")
    assert after["recipe"] == before["recipe"]
    assert after["runs"][0].items() >= (before["runs"][0] | {"version": 1}).items()
    resumed, fresh = after["runs"][1:]
    assert resumed["test"]["5"] == pytest.approx(2.776854, rel=1e-3)  # 0.1, uninterrupted
    assert resumed["version"] == 1 < fresh["version"]
    rows = capsys.readouterr().out.splitlines()
    assert sum("`relative:weight=1`" in row and "of 1" in row for row in rows) == 2
    assert sum("`relative:weight=1`, version 1" in row for row in rows) == 1


def test_a_directory_of_release_0_3_opens_completely(tmp_path):
    """It holds runs, and checkpoints from halfway, of methods since renamed or changed."""
    shutil.copytree(ROOT / "tests/experiments/released-0.3", tmp_path / "old")
    methods = "distance:weight=1 mr-maml:weight=1e-4"
    assert (
        run_command(f"compare sinusoid-exclusive --methods {methods} --seeds 2 --steps 6 --out old")
        == 0
    )
    runs = {(r["method"], r["seed"], r["version"]): r for r in read_results("old")["runs"]}
    assert sorted(runs) == [
        *(("distance:weight=1", seed, 1) for seed in (0, 1)),
        *(("mr-maml:weight=0.0001", seed, version) for seed in (0, 1) for version in (1, 2)),
    ]
    assert runs["distance:weight=1", 1, 1]["test"]["5"] == pytest.approx(4.107095, rel=1e-4)
    assert not list(tmp_path.glob("old/*.safetensors"))


def save_visits(path, changed=None):
    rows = [
        f"{task},{x},{task * x + (task == changed) + 0.5}" for task in range(5) for x in range(8)
    ]
    path.write_text("\n".join(["id,x,y", *rows]))


VISITS = "compare --data t.csv --task-column id --target y --methods plain --seeds 1 --steps 1"


def test_a_change_in_any_task_or_image_stops_a_resume(tmp_path, capsys):
    images = "compare --data few.npz --methods plain --seeds 1 --steps 1 --inner-steps 1"
    save_visits(tmp_path / "t.csv")
    table, images = f"{VISITS} --out table", f"{images} --out images"
    assert run_command(table) == run_command(images) == 0
    pixels = np.load("few.npz")["images"]
    for changed in range(5):
        save_visits(tmp_path / "t.csv", changed)
        np.savez("few.npz", images=pixels + (np.arange(8) == changed)[:, None, None, None])
        assert run_command(table) == run_command(images) == 2
        assert capsys.readouterr().err.count("other settings: task or data") == 2
    save_visits(tmp_path / "t.csv")
    assert run_command(table) == 0


@pytest.mark.parametrize("name", ["table.md", "curves.png", "plain-0-1.safetensors"])
def test_files_of_unknown_origin_are_not_overwritten_or_resumed(name, tmp_path, capsys):
    save_visits(tmp_path / "t.csv")
    (tmp_path / name).write_text("notes")
    assert run_command(f"{VISITS} --out .") == 2
    assert f"holds {name}, but no results.json" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "notes"
    assert not (tmp_path / "results.json").exists()


def test_each_table_has_its_own_default_directory(tmp_path, few_episodes):
    for changed, options in (None, ""), (0, ""), (0, "--shots 3"), (None, ""):
        save_visits(tmp_path / "t.csv", changed)
        assert run_command(f"{VISITS} {options}") == 0
    descriptions = [read_results(path)["description"] for path in tmp_path.glob("runs/t-*")]
    assert sorted(text[:6] for text in descriptions) == ["3-shot", "5-shot", "5-shot"]


def test_a_table_of_release_0_4_resumes_in_its_old_directory(tmp_path):
    shutil.copytree(ROOT / "tests/experiments/released-0.4-table", tmp_path / "runs/table")
    before = read_results("runs/table")
    save_visits(tmp_path / "t.csv")
    assert run_command(f"{VISITS} --seeds 2") == 0
    old_run, new_run = read_results("runs/table")["runs"]
    assert before["runs"][0].items() <= old_run.items()
    assert new_run["seed"] == 1
    save_visits(tmp_path / "t.csv", changed=0)
    assert run_command(VISITS) == 0
    assert len(list(tmp_path.glob("runs/*"))) == 2


def test_plain_runs_first_and_an_ascii_terminal_gets_the_report(
    tmp_path, monkeypatch, few_episodes
):
    rows = [f"{task},{x},{'ab'[x % 2]},{x < 3}" for task in range(10) for x in range(8)]
    (tmp_path / "t.csv").write_text("\n".join(["id,x,y,dos\xe9", *rows]), "utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    options = "--problem-type classification --methods normalized-head plain --out out"
    assert run_command(f"{VISITS} {options}") == 0
    assert [run["method"] for run in read_results("out")["runs"]] == ["plain", "normalized-head"]
    output = terminal.buffer.getvalue().decode()
    assert re.search(r"dos\\xe9.*2-way.*total time is \d+ min.*\d\+/-\d.*Recomm", output, re.S)


def create_results(scores, metric="accuracy %", **fields):
    """`scores` has each method's validation score by seed. Test scores favour the worst method."""
    runs = []
    for method, values in scores.items():
        selected = "normalized-head" if method == "tune" else None
        for seed, score in enumerate(values):
            test, version = {"1": score and 100 - score}, get_method_version(method)
            run = Run(method, seed, 1, score, test, {"1": 0.5}, [(1, score)], {}, False, version)
            runs.append(replace(run, selected=selected))
    chosen = dict.fromkeys(scores, "ours")
    return Results("table", "", metric, {}, 0, "cpu", 1, "", chosen, runs, **fields)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"shuffle": [70, 71, 73], "normalized-head": [60, 62, 63]}, "Recommendation: shuffle,"),
        ({"shuffle": [90, 40, 99], "normalized-head": [60, 62, 63]}, "n: normalized-head,"),
        ({"shuffle": [90, 90, None]}, "Nothing helps"),
        ({"shuffle": [50.1, 51.1, 52.1]}, "Nothing helps"),
        ({"shuffle": [50.5]}, "Nothing helps"),
        ({"shuffle": [60], "plain:lr_factor=4": [70]}, "Nothing helps"),
        ({"shuffle": [40], "plain": [None]}, "Recommendation: shuffle,"),
        ({"shuffle:lr_factor=4": [60]}, r'\("shuffle",.*4 times inner_lr'),
        ({"protonet": [90], "shuffle": [60]}, "protonet beats plain.*Recommendation: shuffle,"),
        ({"tune": [90], "shuffle": [60]}, "Recommendation: normalized-head,"),
        ({}, "compare plain with at least one"),
    ],
)
def test_recommendation_needs_a_validation_gain_above_the_noise(scores, expected):
    results = create_results({"plain": [50, 51, 52]} | scores)
    assert re.search(expected, format_recommendation(results), re.S)


def test_recommended_lines_run_in_a_training_loop():
    name = "normalized-head+mean-swap+head-decay:weight=1"
    text = format_recommendation(create_results({"plain": [9], name: [2]}, "MSE"))
    model = torch.nn.Sequential()
    model.head = torch.nn.Linear(3, 1)
    x, y = torch.randn(4, 3), torch.randn(4, 1)
    learners = [{k: v + i for k, v in model.named_parameters()} for i in range(2)]
    scope = {"model": model, "learners": learners, "inner_lr": 0.1, "loss": 0}
    scope |= {"support_x": x, "support_y": y, "query_x": x, "query_y": y}
    *lines, penalty_line = re.findall(r"^    (.*)", text, re.M)
    exec("\n".join([*lines, "model(support_x)", penalty_line]), scope)
    assert scope["regularizer"].name == create_regularizer(name, problem_type="regression").name
    assert scope["regularizer"].called_methods == scope["regularizer"].required_methods
    assert scope["loss"].requires_grad


def test_errors_are_in_the_unit_of_a_target_whose_name_stays_text():
    fields = {"target_name": "<b>$\\x$|\n*a_b*", "target_std": 20}
    results = create_results({"plain": [96, 84], "mean-swap": [91]}, "MSE", **fields)
    table = report.format_table(results)
    assert r"RMSE of &lt;b&gt;\$\\x\$\| \*a_b\* " in table
    assert all(f"| {cell} " in table for cell in ("60.00 ± 254.12", "60.00 ± 1.67", "20.00"))
    assert report.plot_curves(results).startswith(b"\x89PNG")
    assert "±" not in report.format_table(replace(results, has_one_test_task=True))


def test_a_full_disk_prints_the_cause_and_loses_nothing(tmp_path, capsys, monkeypatch):
    resource = pytest.importorskip("resource")
    text = "compare sinusoid-exclusive --methods plain --steps 2 --out kept --seeds"
    run_command(f"{text} 1")
    before = read_results("kept")
    monkeypatch.setattr(jobs, "CHECKPOINT_SECONDS", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        status = run_command(f"{text} 2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "kept/plain-1-2.safetensors: File too large" in capsys.readouterr().err
    assert read_results("kept") == before
    assert not list(tmp_path.glob("kept/.*.partial"))


def test_a_small_model_trains_on_one_thread(monkeypatch):
    thread_counts, step = [], trainer.Trainer.step
    monkeypatch.setattr(
        trainer.Trainer,
        "step",
        lambda self: (thread_counts.append(torch.get_num_threads()), step(self)),
    )
    torch.set_num_threads(2)
    try:
        run_command("compare sinusoid-small --methods plain --seeds 1 --steps 1")
        assert (thread_counts, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(1)


def test_parallel_runs_equal_sequential_runs():
    text = "compare sinusoid-small --methods plain --seeds 3 --steps 3"
    assert (
        run_command(f"{text} --jobs 2 --out two") == run_command(f"{text} --jobs 1 --out one") == 0
    )
    assert read_results("two") == read_results("one")


def test_a_default_grid_grows_until_the_best_value_is_inside(tmp_path, monkeypatch):
    def validate(self, episodes):
        return torch.tensor([abs(math.log10(self.components[0].weight))])

    monkeypatch.setattr(trainer.Trainer, "validate", validate)
    methods = "decay+relative taml:weight=0.01,0.1"
    run_command(f"compare sinusoid-small --methods {methods} --seeds 1 --steps 2 --sweep-steps 1")
    results = read_results("runs/sinusoid-small")
    assert list(results["chosen"]) == ["decay:weight=1+relative:weight=1", "taml:weight=0.1"]
    weights = [
        run["method"].split("=")[1].split("+")[0] for run in results["runs"] if not run["test"]
    ]
    assert weights == ["0.0001", "0.001", "0.01", "0.1", "1", "10", "0.01", "0.1"]


@pytest.mark.parametrize(
    "task", [name for name in standard.TASKS if name.startswith(("omniglot", "pose"))]
)
def test_every_image_task_samples_episodes(task):
    benchmark = TASKS[task](Data("many.npz"))
    for sampler in benchmark.train, benchmark.validation, benchmark.test:
        batch = sampler(2, None)
        assert batch.support_x.shape == (*batch.support_y.shape[:2], 28, 28, 1)
        assert 0.3 < batch.query_x.max() <= 99 / 255 + 1e-6


def test_a_paper_experiment_prints_both_scores(capsys, few_episodes):
    text = "paper mann-5way --data many.npz --steps 1 --seeds 1"
    assert run_command(f"{text} --methods absolute") == 0
    assert capsys.readouterr().out.count("not run") == 5
    assert run_command(text) == 0
    output = capsys.readouterr().out
    assert re.search(r"`absolute:weight=1:eta=2` +\| 59", output)
    assert "not run" not in output


@pytest.mark.parametrize("name", paper.EXPERIMENTS)
def test_the_paper_experiments_take_a_step_with_their_own_networks(name):
    experiment = paper.EXPERIMENTS[name]
    benchmark = experiment.full(Data("many.npz"))
    benchmark = replace(benchmark, recipe=replace(benchmark.recipe, tasks=2))
    row = [row for row in experiment.published if row.startswith(("absolute", "mr-maml"))][-1]
    run = trainer.Trainer(benchmark, *parse_sweep(row, benchmark.problem_type).methods, 0)
    run.step()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in run.parameters)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("docs/results/*.json")), ids=lambda path: path.stem
)
def test_published_results_open(path):
    assert "±" in report.format_table(Results.load(path))
