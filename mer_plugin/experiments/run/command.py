"""`mer-plugin demo`, `compare` and `paper`."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mer_plugin._files import write_atomically
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.methods import registry
from mer_plugin.experiments.run import report
from mer_plugin.experiments.run.compare import compare, find_output_directory
from mer_plugin.experiments.run.recommendation import format_recommendation
from mer_plugin.experiments.suites import TASKS, paper
from mer_plugin.experiments.suites.benchmark import Benchmark, Data, load_benchmark

_DEMO_METHODS = {
    "regression": ["plain", "tune", "mean-swap", "relative"],
    "classification": ["plain", "tune", "normalized-head", "relative"],
}
_logger = logging.getLogger("mer_plugin.experiments")


class _OutputHandler(logging.Handler):
    """Prints messages on any terminal, escaping the characters that its encoding lacks."""

    def emit(self, record: logging.LogRecord) -> None:
        text, encoding = record.getMessage(), sys.stdout.encoding or "utf-8"
        text = text if "±".encode(encoding, "ignore") else text.replace(" ± ", "+/-")
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def run_command(arguments: Sequence[str]) -> int:
    """Return the exit status."""
    options = _create_parser().parse_args(arguments)
    options.compare = partial(compare, device=options.device, jobs=options.jobs)
    _logger.setLevel(logging.INFO)
    _logger.addHandler(handler := _OutputHandler())
    try:
        options.run(options)
    except (InputError, OSError) as error:
        print(f"mer-plugin: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        _logger.removeHandler(handler)
    return 0


def _run_demo(options: argparse.Namespace) -> None:
    if not options.plot.parent.is_dir() or options.plot.suffix.lower() != ".png":
        raise InputError(f"Cannot save {options.plot}. Give a .png in a directory that exists.")
    task, data = "omniglot-maml" if options.path else "sinusoid-small", Data(options.path)
    benchmark = _configure_benchmark(load_benchmark(TASKS[task], data), steps=options.steps)
    methods = _DEMO_METHODS[benchmark.problem_type]
    with TemporaryDirectory() as directory:
        results = options.compare(task, benchmark, methods, [options.seed], Path(directory), data)
    write_atomically(options.plot, report.plot_curves(results))
    _logger.info(f"{report.format_table(results)}\n\n{report.describe_intervals(results)}")
    _logger.info(f"The learning curves are in {options.plot}.\n\n{format_recommendation(results)}")


def _run_comparison(options: argparse.Namespace) -> None:
    if not options.task and not options.path:
        raise InputError(f"Give --data, or name a task: {', '.join(TASKS)}.")
    is_table = options.target or str(options.path).lower().endswith((".csv", ".tsv"))
    task = options.task or ("table" if is_table else "images")
    data = Data(**{field.name: getattr(options, field.name) for field in fields(Data)})
    benchmark = load_benchmark(TASKS[task], data)
    if data.problem_type not in (None, benchmark.problem_type):
        raise InputError(
            f"The task {task!r} is {benchmark.problem_type}. Leave out --problem-type."
        )
    benchmark = _configure_benchmark(
        benchmark, steps=options.steps, tasks=options.batch, inner_steps=options.inner_steps
    )
    directory = options.out or find_output_directory(task, benchmark, data)
    methods = options.methods or registry.DEFAULT_METHODS[benchmark.problem_type]
    seeds, steps = range(options.seeds), options.sweep_steps
    results = options.compare(task, benchmark, methods, seeds, directory, data, sweep_steps=steps)
    _logger.info(f"{report.format_table(results)}\n\n{report.describe_intervals(results)}")
    _logger.info(f"The results are in {directory}.\n\n{format_recommendation(results)}")


def _run_paper_experiment(options: argparse.Namespace) -> None:
    experiment = paper.EXPERIMENTS[options.experiment]
    factory = experiment.small if options.small else experiment.full
    if factory is None:
        raise InputError(f"{options.experiment} has one size. Leave out --small, or pass --steps.")
    task, data = f"paper-{options.experiment}{'-small' * options.small}", Data(options.path)
    benchmark = _configure_benchmark(load_benchmark(factory, data), steps=options.steps)
    methods, directory = (
        paper.select_rows(experiment, options.methods),
        options.out or Path("runs", task),
    )
    results = options.compare(task, benchmark, methods, range(options.seeds), directory, data)
    _logger.info(report.format_paper_table(experiment, results))


def _configure_benchmark(benchmark: Benchmark, **options: int | None) -> Benchmark:
    changes = {name: value for name, value in options.items() if value is not None}
    if changes.get("tasks") == 1:
        raise InputError("Regularizers compare the tasks of a batch. Use --batch 2 or more.")
    _logger.info(benchmark.description)
    return replace(benchmark, recipe=replace(benchmark.recipe, **changes))  # type: ignore[arg-type]


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_device(text: str) -> str:
    try:
        torch.zeros(1, device=text).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r} here; try 'cpu'") from error
    return text


def _create_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("--data", dest="path", help="a directory, .zip or .npz of images, 'omniglot', or a CSV")
    add("--steps", type=_parse_count, help="outer steps (default: the task's own)")
    add("--device", type=_parse_device, default="cpu", help="cpu or cuda")
    add("--jobs", type=_parse_count, help="parallel runs (default: one a core, or one on a GPU)")
    resumable = argparse.ArgumentParser(add_help=False, parents=[common])
    add = resumable.add_argument
    add("--seeds", type=_parse_count, default=3, help="the number of seeds (default: 3)")
    add("--out", type=Path, help="the directory to write to and resume from (default: in runs/)")

    parser = argparse.ArgumentParser("mer-plugin", description="Compare regularizers on MAML.")
    parser.add_argument("--version", action="version", version=version("mer-plugin"))
    add_command = parser.add_subparsers(required=True, metavar="{demo,compare,paper}").add_parser

    command = add_command("demo", parents=[common], help="train without and with regularizers")
    command.set_defaults(run=_run_demo)
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--plot", type=Path, default="mer-demo.png", help="the file to save")

    command = add_command("compare", parents=[resumable], help="run methods and seeds on a task")
    command.set_defaults(run=_run_comparison)
    add = command.add_argument
    add("task", nargs="?", choices=TASKS, metavar="TASK", help="%(choices)s; or only give --data")
    syntax = "join with +; sweep as in absolute:weight=0.1,1:eta=1,2"
    add("--methods", nargs="+", metavar="METHOD", help=f"{', '.join(registry.METHODS)}; {syntax}")
    add("--sweep-steps", type=_parse_count, help="outer steps of a sweep's runs")
    add("--split", dest="split_index", type=_parse_count, default=0, help="another split: 1, 2...")
    add("--batch", type=_parse_count, help="tasks in a batch")
    add("--inner-steps", type=_parse_count, help="inner steps in training")
    add = command.add_argument_group("your own data").add_argument
    add("--shots", type=_parse_count, help="support rows (default: 5), or for each class (1)")
    add("--task-column", help="the column that names the task")
    add("--target", help="the column to predict")
    add("--problem-type", choices=("classification", "regression"), help="what the target holds")
    add("--ignore", nargs="+", default=[], metavar="COLUMN", help="columns that are not inputs")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the table's decimal mark: . or ,")
    add("--repeated-names", choices=("same", "different"), help="whether train/0 and val/0 match")

    command = add_command("paper", parents=[resumable], help="run one of the paper's experiments")
    command.set_defaults(run=_run_paper_experiment)
    add = command.add_argument
    add("experiment", choices=paper.EXPERIMENTS)
    add("--small", action="store_true", help="a size that a CPU can run")
    add("--methods", nargs="+", default=[], metavar="METHOD", help="only these rows")
    return parser
