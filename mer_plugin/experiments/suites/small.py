"""Tasks from several domains that train in seconds: second-order MAML on small MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from mer_plugin._episodes import Episode
from mer_plugin.experiments.data.samplers import Classification, Groups, Sampler, SharedLabels
from mer_plugin.experiments.models.networks import create_mlp
from mer_plugin.experiments.suites import standard, user
from mer_plugin.experiments.suites.benchmark import (
    Benchmark,
    Data,
    TrainingConfig,
    create_maml_factory,
)

FILES = {
    "clinc150": "clinc150.npz",
    "clinc150-shuffled": "clinc150.npz",
    "cifar100": "cifar100.npz",
    "tox21": "tox21.npz",
    "fsmol": "fsmol.npz",
    "speakers": "fsdd.npz",
    "parkinsons-small": "parkinsons_updrs.data",
    "omniglot-mlp": "omniglot28.npz",
    "omniglot-mlp-shuffled": "omniglot28.npz",
    "pose-mlp": "omniglot28.npz",
    "sinusoid-small": None,
    "sinusoid-3": None,
    "sinusoid-rotated": None,
    "sinusoid-exclusive-small": None,
    "sinusoid-exclusive-3": None,
}
"""The file that each task takes as --data. The sinusoids are generated."""

_create_config = partial(TrainingConfig, anneal=False, episodes=600)
_TEXT_CONFIG = _create_config(1000, 4, 2, 0.3, 0.001)
_PHOTO_CONFIG = _create_config(1500, 4, 2, 0.1, 0.002)
_OMNIGLOT_CONFIG = _create_config(1200, 4, 2, 0.3, 0.003)
_MOLECULE_CONFIG = _create_config(800, 4, 1, 0.1, 0.001)
_SPEECH_CONFIG = _create_config(1000, 4, 2, 0.02, 0.002)
_TABLE_CONFIG = _create_config(1000, 8, 3, 0.02, 0.003, clip=10)
_POSE_CONFIG = _create_config(1000, 4, 3, 0.02, 0.003, clip=10)
_SINUSOID_CONFIG = _create_config(1500, 12, 3, 0.02, 0.01, clip=1)


def _read_arrays(data: Data, task: str, *names: str) -> list[Tensor]:
    hint = f"Pass {FILES[task]} with --data. docs/data.md shows how to build it."
    return data.read_arrays(names, hint)


def _group_by(keys: Tensor, rows: Tensor) -> list[Tensor]:
    return [rows[keys == key] for key in keys.unique()]


def _standardize(splits: Sequence[Sequence[Tensor]]) -> list[Groups]:
    """Subtract each feature's training mean, and divide by one standard deviation for all."""
    train = torch.cat(list(splits[0])).float()
    mean = train.mean(0)
    std = (train - mean).std()
    return [Groups([(rows - mean) / std for rows in split]) for split in splits]


def _create_classification(
    name: str,
    splits: Sequence[Groups],
    ways: int,
    query_count: int,
    has_fixed_labels: bool,
    config: TrainingConfig,
) -> Benchmark:
    train, validation, test = splits
    return Benchmark(
        f"{name}, {ways}-way 1-shot, {'fixed' if has_fixed_labels else 'shuffled'} labels, "
        f"{len(train)}/{len(validation)}/{len(test)} classes",
        config,
        create_maml_factory(partial(create_mlp, train.rows.shape[1], ways, 64)),
        Classification(train, ways, 1, query_count, has_fixed_labels),
        Classification(validation, ways, 1, query_count, has_fixed_labels=False),
        Classification(test, ways, 1, query_count, has_fixed_labels=False),
        "classification",
    )


def _create_shared_labels(
    name: str,
    splits: Sequence[Groups],
    ways: int,
    shots: int,
    query_count: int,
    config: TrainingConfig,
) -> Benchmark:
    train, validation, test = (SharedLabels(split, ways, shots, query_count) for split in splits)
    sizes = "/".join(str(len(split) // ways) for split in splits)
    learner = create_maml_factory(partial(create_mlp, splits[0].rows.shape[1], ways, 32))
    description = f"{ways}-way {shots}-shot, labels that all tasks share, {sizes} {name}"
    return Benchmark(description, config, learner, train, validation, test, "classification")


def _split_tasks(
    data: Data, tasks: Sequence[list[Tensor]], validation_count: int, test_count: int
) -> list[list[Tensor]]:
    """Split the tasks, and return each split's classes, ordered by task."""
    splits = data.split(tasks, validation_count, test_count)
    return [[rows for task in split for rows in task] for split in splits]


def _create_clinc150(data: Data, has_fixed_labels: bool) -> Benchmark:
    x, y = _read_arrays(data, "clinc150", "x", "y")
    splits = [Groups(split) for split in data.split(_group_by(y, 4 * x.float()), 25, 45)]
    return _create_classification("CLINC150", splits, 5, 3, has_fixed_labels, _TEXT_CONFIG)


def _create_cifar100(data: Data) -> Benchmark:
    x, y = _read_arrays(data, "cifar100", "x", "y")
    x = F.adaptive_avg_pool2d(x.movedim(-1, 1).float(), 4).flatten(1)
    splits = _standardize(data.split(_group_by(y, x), 16, 20))
    return _create_classification("CIFAR-100", splits, 5, 3, True, _PHOTO_CONFIG)


def _create_omniglot(data: Data, has_fixed_labels: bool) -> Benchmark:
    splits, _ = user.split_classes(data, 10, 2)
    pooled = [[F.avg_pool2d(x.movedim(-1, 1).float(), 2).flatten(1) for x in p] for p in splits]
    pooled[0] = pooled[0][:300]
    return _create_classification(
        "Omniglot at 14x14", _standardize(pooled), 10, 1, has_fixed_labels, _OMNIGLOT_CONFIG
    )


def _create_tox21(data: Data) -> Benchmark:
    x, y = _read_arrays(data, "tox21", "x", "y")
    assays = [[x[outcomes == label].bool() for label in (0, 1)] for outcomes in y.T]
    splits = [Groups(split) for split in _split_tasks(data, assays, 3, 3)]
    return _create_shared_labels("Tox21 assays", splits, 2, 5, 5, _MOLECULE_CONFIG)


def _create_fsmol(data: Data) -> Benchmark:
    x, y, group = _read_arrays(data, "fsmol", "x", "y", "group")
    assays = list(map(_group_by, _group_by(group, y), _group_by(group, x.bool())))
    splits = [Groups(split) for split in _split_tasks(data, assays, 25, 40)]
    return _create_shared_labels("FS-Mol assays", splits, 2, 5, 5, _MOLECULE_CONFIG)


def _create_speakers(data: Data) -> Benchmark:
    x, y, group = _read_arrays(data, "speakers", "x", "y", "group")
    speakers = list(map(_group_by, _group_by(group, y), _group_by(group, x)))
    splits = _standardize(_split_tasks(data, speakers, 1, 2))
    return _create_shared_labels("speakers", splits, 10, 1, 1, _SPEECH_CONFIG)


def _create_parkinsons(data: Data) -> Benchmark:
    return replace(user.create_parkinsons_benchmark(data), recipe=_TABLE_CONFIG)


def _create_sinusoid(data: Data, output_count: int = 1, is_exclusive: bool = False) -> Benchmark:
    benchmark = standard.create_sinusoid_benchmark(data, output_count, is_exclusive)
    return replace(benchmark, recipe=_SINUSOID_CONFIG)


def _create_rotated_sinusoid(data: Data) -> Benchmark:
    """Add noise to the one-hot, and mix all inputs by a fixed rotation."""
    matrix = torch.randn(21, 21, generator=torch.Generator().manual_seed(0))
    rotation: Tensor = torch.linalg.qr(matrix).Q
    noise_std = F.pad(torch.full((20,), 0.1), (1, 0))

    def rotate(x: Tensor, generator: Generator) -> Tensor:
        return (x + noise_std * torch.randn(x.shape, generator=generator)) @ rotation

    return _map_inputs(_create_sinusoid(data), rotate, "with noise, rotated")


def _create_pose(data: Data) -> Benchmark:
    def flatten_images(x: Tensor, _: Generator) -> Tensor:
        return F.avg_pool2d(x.mean(-1), 2).flatten(2)

    benchmark = _map_inputs(standard.create_rotation_benchmark(data), flatten_images, "at 14x14")
    learner = create_maml_factory(partial(create_mlp, 14 * 14, 1, 64))
    return replace(benchmark, recipe=_POSE_CONFIG, learner=learner)


def _map_inputs(
    benchmark: Benchmark, transform: Callable[[Tensor, Generator], Tensor], suffix: str
) -> Benchmark:
    def sample(sampler: Sampler, task_count: int, generator: Generator) -> Episode:
        batch = sampler(task_count, generator)
        support_x, query_x = (transform(x, generator) for x in batch[::2])
        return batch._replace(support_x=support_x, query_x=query_x)

    splits = {
        name: partial(sample, getattr(benchmark, name)) for name in ("train", "validation", "test")
    }
    return replace(benchmark, description=f"{benchmark.description}, {suffix}", **splits)  # type: ignore[arg-type]


TASKS: dict[str, Callable[[Data], Benchmark]] = {
    "clinc150": partial(_create_clinc150, has_fixed_labels=True),
    "clinc150-shuffled": partial(_create_clinc150, has_fixed_labels=False),
    "cifar100": _create_cifar100,
    "tox21": _create_tox21,
    "fsmol": _create_fsmol,
    "speakers": _create_speakers,
    "parkinsons-small": _create_parkinsons,
    "omniglot-mlp": partial(_create_omniglot, has_fixed_labels=True),
    "omniglot-mlp-shuffled": partial(_create_omniglot, has_fixed_labels=False),
    "pose-mlp": _create_pose,
    "sinusoid-small": _create_sinusoid,
    "sinusoid-rotated": _create_rotated_sinusoid,
    "sinusoid-3": partial(_create_sinusoid, output_count=3),
    "sinusoid-exclusive-small": partial(_create_sinusoid, is_exclusive=True),
    "sinusoid-exclusive-3": partial(_create_sinusoid, output_count=3, is_exclusive=True),
}
