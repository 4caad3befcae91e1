"""The tasks made of a user's images or table."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mer_plugin.experiments.data.samplers import Groups, Records, Sampler, SharedLabels
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.models.networks import create_mlp
from mer_plugin.experiments.suites.benchmark import (
    Benchmark,
    Data,
    TrainingConfig,
    create_maml_factory,
)

_REGRESSION = TrainingConfig(2000, 10, 5, 0.01, 0.003, clip=10, longer_test=20, episodes=1000)
_CLASSIFICATION = TrainingConfig(1000, 4, 3, 0.1, 0.003, clip=10, episodes=600)
_MIN_TASK_COUNT = 4  # two to train on, one to validate and one to test
_logger = logging.getLogger(__name__)


def read_classes(data: Data, ways: int | None, min_image_count: int) -> tuple[list[Tensor], int]:
    """Return the classes, and `ways` or else a number of ways that suits them."""
    source = data.path or "omniglot"

    def check_counts(image_counts: dict[str, int]) -> None:
        if len(image_counts) < (min_class_count := _MIN_TASK_COUNT * (ways or 2)):
            raise InputError(
                f"{source} has {len(image_counts)} classes, and {ways or 2}-way tasks need "
                f"{min_class_count} to train, validate and test on different ones. Add classes."
            )
        for name, count in image_counts.items():
            if count < min_image_count:
                raise InputError(
                    f"Class {name} in {source} has too few images: {count}, and a task takes "
                    f"{min_image_count}. Add images, or remove the class."
                )

    classes = data.read_classes(check_counts)
    return classes, ways or min(20, max(2, len(classes) // 5))


def split_classes(
    data: Data, ways: int | None, min_image_count: int
) -> tuple[list[list[Tensor]], int]:
    """Return the classes in Omniglot's proportions, 1,100/100/423, and the ways."""
    classes, ways = read_classes(data, ways, min_image_count)
    validation_count, test_count = (max(ways, round(len(classes) * n / 1623)) for n in (100, 423))
    data.has_one_test_task = test_count == ways
    return data.split(classes, validation_count, test_count), ways


def create_table_benchmark(data: Data) -> Benchmark:
    if not (data.path and data.task_column and data.target):
        raise InputError("A table needs --data FILE, --task-column NAME and --target NAME.")
    options = map(data.get_option, ("task_column", "target", "ignore", "problem_type"))
    return _create_benchmark(data, *options)


def create_parkinsons_benchmark(data: Data) -> Benchmark:
    if not data.path:
        raise InputError(
            "Download parkinsons_updrs.data (UCI data set 189, Parkinsons Telemonitoring), "
            "and pass it with --data."
        )
    return _create_benchmark(data, "subject#", "total_UPDRS", ["motor_UPDRS"], "regression")


def _create_benchmark(
    data: Data, task_column: str, target: str, ignore: Sequence[str], problem_type: str
) -> Benchmark:
    tasks, class_names = data.read_table(task_column, target, ignore, problem_type)
    shots, ways = data.get_shots(default=1 if class_names else 5), len(class_names)
    if ways == 1:
        raise InputError(f"The target {target!r} has only one class. Choose another --target.")
    groups = _group_rows(tasks, class_names, shots)
    query_count = min(5 if ways else 10, min(len(rows) for task in groups for rows in task) - shots)
    held_out_count = max(1, len(groups) // 5)
    splits = [
        [rows for task in split for rows in task]
        for split in data.split(groups, held_out_count, held_out_count)
    ]
    median = torch.cat(splits[0]).nanmedian(0).values.nan_to_num()
    splits = [[torch.where(rows.isnan(), median, rows, out=rows) for rows in s] for s in splits]
    std, mean = torch.std_mean(torch.cat(splits[0]), 0)
    std[std == 0] = 1
    samplers: list[Sampler] = []
    for split in splits:
        values = Groups(
            [((rows - mean) / std).float()[:, : -1 if ways else None] for rows in split]
        )
        samplers.append(
            SharedLabels(values, ways, shots, query_count)
            if ways
            else Records(values, shots, query_count)
        )
    data.has_one_test_task = held_out_count == 1
    data.target_scale = None if ways else (target, float(std[-1]))
    problem = f"{ways}-way {shots}-shot classification" if ways else f"{shots}-shot regression"
    sizes = f"{len(groups) - 2 * held_out_count}/{held_out_count}/{held_out_count}"
    train, validation, test = samplers
    return Benchmark(
        f"{problem}, standardized, {sizes} tasks",
        _CLASSIFICATION if ways else _REGRESSION,
        create_maml_factory(partial(create_mlp, len(mean) - 1, ways or 1, 40)),
        train,
        validation,
        test,
        "classification" if ways else "regression",
    )


def _group_rows(tasks: dict[str, Tensor], class_names: list[str], shots: int) -> list[list[Tensor]]:
    """Return each task's rows by class, without the tasks that are too small for an episode."""
    groups, reasons = [], []
    for name, rows in tasks.items():
        counts = rows[:, -1].long().bincount(minlength=len(class_names)) if class_names else None
        row_count = len(rows) if counts is None else int(counts.min())
        if row_count <= shots:
            suffix = "" if counts is None else f" of class {class_names[counts.argmin()]!r}"
            reasons.append(f"task {name!r} has {row_count} rows{suffix} and needs {shots + 1}")
        else:
            groups.append([rows[rows[:, -1] == i] for i in range(len(class_names))] or [rows])
    if reasons:
        _logger.info(f"Left out {len(reasons)} of {len(tasks)} tasks. For example, {reasons[0]}.")
    if len(groups) < max(_MIN_TASK_COUNT, len(reasons)):
        raise InputError(
            f"The table has {len(groups)} usable tasks of {len(tasks)}"
            f"{f' ({reasons[0]})' if reasons else ''}, and at least {_MIN_TASK_COUNT} and half of "
            "all must be usable. Check --task-column, add rows, or lower --shots."
        )
    return groups
