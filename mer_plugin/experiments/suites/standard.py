"""The full-size tasks."""

import math
from collections.abc import Callable, Iterable, Sized
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mer_plugin.experiments.data import meshes, samplers
from mer_plugin.experiments.data.samplers import Classification, Groups, Sampler
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.models import networks
from mer_plugin.experiments.models.learners import MANN, compute_task_losses
from mer_plugin.experiments.models.networks import Network, expand_parameters
from mer_plugin.experiments.suites import user
from mer_plugin.experiments.suites.benchmark import (
    Benchmark,
    Data,
    TrainingConfig,
    create_maml_factory,
)

Architecture = Callable[[int, int], Network]
ClassSplitter = Callable[[Data, int | None, int], tuple[list[list[Tensor]], int]]

PAPER_CONFIG = TrainingConfig(3000, 10, 1, 0.04, 0.0025, anneal=False, episodes=600)
MANN_CONFIG = TrainingConfig(20000, 32, 1, 0, 0.001, anneal=False, episodes=600)
_IMAGE_CONFIG = TrainingConfig(1500, 2, 20, 0.04, 0.005, head_only=True, episodes=400)
_SINUSOID_CONFIG = TrainingConfig(5000, 25, 5, 0.01, 0.003, clip=1, longer_test=100, episodes=2000)
_ROTATION_CONFIG = TrainingConfig(
    1000, 4, 20, 0.005, 0.003, head_only=True, longer_test=50, episodes=400
)
_PASCAL3D_CONFIG = TrainingConfig(2000, 2, 3, 0.005, 0.003, clip=10, longer_test=20, episodes=200)
_PUBLISHED_CONFIG = TrainingConfig(50000, 8, 5, 0.1, 0.001, longer_test=10, episodes=600)
_VIEW_COUNT = 100  # images of each object, as in Yin et al. 2020


def format_split_sizes(splits: Iterable[Sized]) -> str:
    return "/".join(str(len(split)) for split in splits)


def get_published_split_sizes(class_count: int, ways: int) -> tuple[int, int]:
    """Return the validation and test class counts, in the proportions 1,200/100/323."""
    return max(ways, round(class_count * 100 / 1623)), max(ways, round(class_count * 323 / 1623))


def _split_published(
    data: Data, ways: int | None, min_image_count: int
) -> tuple[list[list[Tensor]], int]:
    classes, ways = user.read_classes(data, ways, min_image_count)
    return data.split(classes, *get_published_split_sizes(len(classes), ways)), ways


def create_image_benchmark(
    data: Data,
    ways: int | None = None,
    shots: int = 1,
    *,
    config: TrainingConfig = _IMAGE_CONFIG,
    network: Architecture = networks.create_pooled_conv4,
    has_fixed_labels: bool = True,
    training_class_count: int | None = None,
    split_classes: ClassSplitter = user.split_classes,
) -> Benchmark:
    (train, validation, test), ways = split_classes(data, ways, shots + 1)
    train = train[:training_class_count]
    return Benchmark(
        f"{ways}-way {shots}-shot, {'fixed' if has_fixed_labels else 'shuffled'} labels, "
        f"{len(train)}/{len(validation)}/{len(test)} classes",
        config,
        create_maml_factory(partial(network, train[0].shape[-1], ways)),
        Classification(Groups(train), ways, shots, 1, has_fixed_labels),
        Classification(Groups(validation), ways, shots, 1, has_fixed_labels=False),
        Classification(Groups(test), ways, shots, 1, has_fixed_labels=False),
        "classification",
    )


_create_published_benchmark = partial(
    create_image_benchmark,
    ways=20,
    network=partial(networks.create_pooled_conv4, widths=(64, 64, 64, 64)),
    split_classes=_split_published,
)


def create_pretrained_benchmark(data: Data) -> Benchmark:
    """Shuffled labels, with a backbone pretrained to classify all training classes."""
    benchmark = create_image_benchmark(data, 20, has_fixed_labels=False)
    assert isinstance(benchmark.train, Classification)
    classes = benchmark.train.classes
    channels = classes.rows.shape[-1]

    def pretrain_network() -> Network:
        classifier = networks.create_pooled_conv4(channels, len(classes))
        head = networks.create_pooled_conv4(channels, 20).head
        optimizer = torch.optim.Adam(classifier.parameters(), 0.005)
        for _ in range(500):
            labels = torch.randint(len(classes), (1, 128))
            x = classes.sample_rows(labels, 1, torch.default_generator)[:, :, 0] / 255
            output = classifier(x, expand_parameters(dict(classifier.named_parameters()), 1))
            optimizer.zero_grad()
            compute_task_losses(output, labels).sum().backward()
            optimizer.step()
        return Network(list(classifier.encoder), list(classifier.solver), head)

    return replace(
        benchmark,
        description=f"{benchmark.description}, pretrained body",
        learner=create_maml_factory(pretrain_network),
    )


def create_mann_benchmark(data: Data, ways: int) -> Benchmark:
    benchmark = create_image_benchmark(data, ways, config=MANN_CONFIG)
    assert isinstance(benchmark.train, Classification)
    channels = benchmark.train.classes.rows.shape[-1]
    return replace(benchmark, learner=lambda _: MANN(channels, ways))


def create_sinusoid_benchmark(
    _: Data, output_count: int = 1, is_exclusive: bool = False
) -> Benchmark:
    train: Sampler = samplers.OneHotSinusoid(reveals_amplitude=True, output_count=output_count)
    held_out: Sampler = samplers.OneHotSinusoid(reveals_amplitude=False, output_count=output_count)
    description, config = "whose input reveals the amplitude in training", _SINUSOID_CONFIG
    if is_exclusive:
        train = held_out = samplers.Sinusoid(output_count=output_count)
        description, config = "of any phase", replace(config, steps=3000, clip=10, longer_test=None)
    suffix = f", {output_count} outputs" if output_count > 1 else ""
    network = partial(networks.create_mlp, 1 if is_exclusive else 21, output_count, 40)
    return Benchmark(
        f"5-shot sinusoid {description}{suffix}",
        config,
        create_maml_factory(network),
        train,
        held_out,
        held_out,
        "regression",
    )


def create_rotation_benchmark(data: Data) -> Benchmark:
    """Predict the angle of one rotated image per class, with 50 images to train on."""
    splits, _ = user.split_classes(data, 2, 1)
    splits[0] = splits[0][:50]
    generator = torch.Generator().manual_seed(0)
    train, validation, test = (
        samplers.Pose(
            torch.stack([rows[0] for rows in split]),
            2 * torch.rand(len(split), generator=generator) - 1,
        )
        for split in splits
    )
    network = partial(networks.create_conv4, train.objects.shape[-1], 1, (16, 16, 32, 32))
    return Benchmark(
        f"10-shot pose, {format_split_sizes(splits)} objects",
        _ROTATION_CONFIG,
        create_maml_factory(network),
        train,
        validation,
        test,
        "regression",
    )


def create_pascal3d_benchmark(data: Data, offset_count: int = 1) -> Benchmark:
    """Predict a rendered object's azimuth. Validation and test each get a fifth of the objects."""
    objects = data.read_meshes()
    held_out_count = len(objects) // 5
    if not held_out_count:
        raise InputError(f"{data.path} has {len(objects)} meshes. The task needs at least 5.")
    generator = torch.Generator().manual_seed(0)
    revolutions = torch.rand(len(objects), _VIEW_COUNT, generator=generator)
    render = partial(meshes.render_mesh, generator=generator)
    views = torch.stack(list(map(render, objects, math.tau * revolutions)))
    splits = data.split(range(len(objects)), held_out_count, held_out_count)
    train, validation, test = (
        samplers.ObjectViews(views[indices], revolutions[indices, :, None]) for indices in splits
    )
    network = partial(networks.create_conv4, 1, 1, (16, 16, 32, 32), meshes.IMAGE_SIZE)
    suffix = f", {offset_count} offsets in training" if offset_count > 1 else ""
    return Benchmark(
        f"15-shot Pascal3D+ azimuth, {format_split_sizes(splits)} objects{suffix}",
        _PASCAL3D_CONFIG,
        create_maml_factory(network),
        replace(train, offset_count=offset_count),
        validation,
        test,
        "regression",
    )


TASKS: dict[str, Callable[[Data], Benchmark]] = {
    **{
        f"omniglot-{ways}way-{shots}shot": partial(create_image_benchmark, ways=ways, shots=shots)
        for ways in (5, 20)
        for shots in (1, 5)
    },
    "omniglot-maml": partial(
        create_image_benchmark, config=PAPER_CONFIG, network=networks.create_conv4
    ),
    "omniglot-small": partial(
        create_image_benchmark,
        config=replace(PAPER_CONFIG, steps=1200, inner_rate=0.1),
        network=partial(networks.create_conv4, widths=(16, 16, 16, 16)),
        training_class_count=300,
    ),
    "omniglot-published": partial(_create_published_benchmark, config=_PUBLISHED_CONFIG),
    "omniglot-published-anil": partial(
        _create_published_benchmark, config=replace(_IMAGE_CONFIG, steps=6000, episodes=600)
    ),
    "omniglot-shuffled": partial(create_image_benchmark, ways=20, has_fixed_labels=False),
    "omniglot-pretrained": create_pretrained_benchmark,
    "sinusoid": create_sinusoid_benchmark,
    "sinusoid-exclusive": partial(create_sinusoid_benchmark, is_exclusive=True),
    "parkinsons": user.create_parkinsons_benchmark,
    "pose": create_rotation_benchmark,
    "pascal3d": create_pascal3d_benchmark,
    "pascal3d-offsets": partial(create_pascal3d_benchmark, offset_count=4),
    "images": lambda data: create_image_benchmark(data, shots=data.get_shots(default=1)),
    "table": user.create_table_benchmark,
}
