"""Published experiments, run again: the paper's Tables 1 to 4, and MR-MAML's sinusoid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mer_plugin.experiments.data.samplers import Groups, NotebookEpisodes, YinSinusoid
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.models import networks
from mer_plugin.experiments.suites import standard, user
from mer_plugin.experiments.suites.benchmark import (
    Benchmark,
    Data,
    TrainingConfig,
    create_maml_factory,
)

Published = Mapping[str, float | None]
"""Each row's method, and its score in the paper if it has one."""


class Experiment(NamedTuple):
    full: Callable[[Data], Benchmark]
    small: Callable[[Data], Benchmark] | None
    published: Published


_FULL_CONFIG = replace(standard.PAPER_CONFIG, steps=5000)


def _create_mann_experiment(ways: int, published: Published) -> Experiment:
    full = partial(standard.create_mann_benchmark, ways=ways)
    small_config = replace(standard.MANN_CONFIG, steps=1000, tasks=16)
    return Experiment(full, lambda data: replace(full(data), recipe=small_config), published)


def _create_maml_experiment(network: standard.Architecture, published: Published) -> Experiment:
    full = partial(standard.create_image_benchmark, ways=20, config=_FULL_CONFIG, network=network)
    return Experiment(full, standard.TASKS["omniglot-small"], published)


def _name_rows(name: str, scores: dict[tuple[float, float], float]) -> dict[str, float]:
    return {f"{name}:weight={weight}:eta={eta}": score for (weight, eta), score in scores.items()}


def _create_table_4_benchmark(data: Data, has_repeated_labels: bool) -> Benchmark:
    """The notebook's network, batch and sampler, and its split in the order of the classes."""
    classes, ways = user.read_classes(data, 20, 2)
    validation_count, test_count = standard.get_published_split_sizes(len(classes), ways)
    train_count = len(classes) - validation_count - test_count
    splits = classes[:train_count], classes[train_count:-test_count], classes[-test_count:]
    train, validation, test = (
        NotebookEpisodes(Groups(split), ways, has_repeated_labels) for split in splits
    )
    return Benchmark(
        f"20-way 1-shot, {'repeating' if has_repeated_labels else 'distinct'} fixed labels, "
        f"{standard.format_split_sizes(splits)} classes",
        replace(_FULL_CONFIG, tasks=16),
        create_maml_factory(partial(networks.create_table_4_network, classes[0].shape[-1], ways)),
        train,
        validation,
        test,
        "classification",
    )


def _create_mr_maml_benchmark(_: Data) -> Benchmark:
    held_out = YinSinusoid(is_training=False)
    return Benchmark(
        "the sinusoid of MR-MAML's notebook, tested with 5 shots and 100 inner steps",
        TrainingConfig(15000, 1, 1, 0.01, 0.001, anneal=False, longer_test=100, episodes=500),
        create_maml_factory(networks.create_bottleneck_mlp),
        YinSinusoid(is_training=True),
        held_out,
        held_out,
        "regression",
    )


_TABLE_3: dict[tuple[float, float], float] = {
    (0.1, 1): 58.4, (0.1, 2): 41.9, (0.1, 3): 37.3, (0.2, 3): 34.7, (0.3, 3): 24.2, (0.4, 3): 39.5
}  # fmt: skip
_TABLE_4: dict[tuple[float, float], float] = {
    (1, 1): 14.0,
    (1, 3): 21.5,
    (1, 4): 27.9,
    (1, 5): 27.2,
}

EXPERIMENTS = {
    "mann-5way": _create_mann_experiment(
        5,
        {"shuffle": 45, "plain": 23, "distance:weight=1": 41, "ratio:weight=1": 45}
        | _name_rows("absolute", {(1, 2): 59})
        | {"shared-answer:weight=3": None},
    ),
    "mann-10way": _create_mann_experiment(
        10,
        {"shuffle": 32, "plain": 11, "distance:weight=1": 12, "ratio:weight=1": 10.6}
        | _name_rows("absolute", {(1, 2): 12.8, (1, 4): 26, (1, 6): 25, (1, 8): 24, (1, 10): 23.5})
        | {"shared-answer:weight=3": None},
    ),
    "maml": _create_maml_experiment(
        networks.create_encoder_solver, {"plain": 22.5} | _name_rows("absolute", _TABLE_3)
    ),
    "maml-simple": _create_maml_experiment(
        networks.create_conv4, {"plain": 12.0} | _name_rows("absolute-data", _TABLE_4)
    ),
    "table-3": Experiment(
        _create_maml_experiment(networks.create_table_3_network, {}).full,
        None,
        {"plain": 22.5} | _name_rows("norm-ratio", _TABLE_3) | _name_rows("absolute", _TABLE_3),
    ),
    "table-4": Experiment(
        partial(_create_table_4_benchmark, has_repeated_labels=True),
        None,
        {"plain": 12.0} | _name_rows("absolute-all-pairs", _TABLE_4),
    ),
    "table-4-distinct": Experiment(
        partial(_create_table_4_benchmark, has_repeated_labels=False),
        None,
        dict.fromkeys(["plain", "absolute-all-pairs:weight=1:eta=4"]),
    ),
    "mr-maml": Experiment(
        _create_mr_maml_benchmark,
        None,
        {"mr-maml:weight=5e-05": 0.162, "mr-maml-adam:weight=5e-05": None, "fresh-adam": None},
    ),
}


def select_rows(experiment: Experiment, methods: Sequence[str]) -> list[str]:
    """Return the rows that match `methods` by name or exactly, or all rows if it is empty."""
    selected = []
    for name in methods:
        matches = [row for row in experiment.published if name.lower() in (row, row.split(":")[0])]
        if not matches:
            raise InputError(f"No row is {name!r}. Choose from: {', '.join(experiment.published)}.")
        selected += matches
    return selected or list(experiment.published)
