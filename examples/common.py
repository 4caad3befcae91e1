"""Shared by the examples: arguments, a small network, and image tasks with fixed labels."""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mer_plugin import Diagnosis

WAYS, IMAGE_SIZE = 5, 28
REGULARIZER_NAMES = ("none", "shared", "absolute", "shuffle")


def create_parser(
    description: str | None, step_count: int, names: Sequence[str] = (), episode_count: int = 0
) -> argparse.ArgumentParser:
    """Return a parser. With regularizer `names`, it has `--regularizers` and `--episodes` too."""
    parser = argparse.ArgumentParser(description=description)
    add_argument = parser.add_argument
    add_argument("--steps", dest="step_count", type=int, default=step_count)
    add_argument("--seed", type=int, default=0)
    if names:
        flags = "--regularizers", "--remedies"
        add_argument(*flags, dest="regularizer_names", nargs="+", choices=names, default=names[:2])
        add_argument(
            "--episodes", dest="episode_count", type=int, default=episode_count, help="test tasks"
        )
    return parser


def parse_image_arguments(
    description: str | None, step_count: int, names: Sequence[str] = (), episode_count: int = 0
) -> argparse.Namespace:
    parser = create_parser(description, step_count, names, episode_count)
    parser.add_argument("--data", help="an .npz with `images`: [classes, images, height, width]")
    return parser.parse_args()


def print_diagnosis(regularizer_name: str, diagnosis: Diagnosis) -> None:
    accuracy = diagnosis.scores["held_out"].mean
    print(f"regularizer {regularizer_name}: test accuracy {accuracy:.1%}. {diagnosis.verdict}")


def print_accuracy(is_regularized: bool, accuracy: float) -> None:
    print(f"{'regularized' if is_regularized else 'unregularized'}: test accuracy {accuracy:.1%}")


def create_synthetic_images(class_count: int) -> Tensor:
    """Return classes of 20 noisy images. Each class is a mixture of the same ten basis images."""
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(1, 10, 4, 4, generator=generator)
    basis = interpolate(basis, IMAGE_SIZE, mode="bicubic").flatten(2)[0]
    weights = torch.randn(class_count, 1, 10, generator=generator)
    weights = weights + 0.3 * torch.randn(class_count, 20, 10, generator=generator)
    pixels = (255 * (weights @ basis / 3).sigmoid()).byte() / 255
    return pixels.view(class_count, 20, 1, IMAGE_SIZE, IMAGE_SIZE)


def read_images(path: str) -> Tensor:
    """Return `[classes, images, channels, height, width]` in [0, 1]. The file has channels last."""
    images = torch.from_numpy(np.load(path)["images"].astype("float32"))
    images = images[..., None] if images.ndim == 4 else images
    if images.ndim != 5 or len(images) < 4 * WAYS or images.shape[1] < 2:
        raise SystemExit(f"{path} needs {4 * WAYS} classes of 2 images or more: see --help.")
    pixels = interpolate(images.flatten(0, 1).movedim(-1, 1), IMAGE_SIZE, mode="area")
    return ((pixels - pixels.min()) / (pixels.max() - pixels.min())).unflatten(0, images.shape[:2])


class FewShotData:
    """5-way 1-shot tasks. A training class always has the same label; other classes are new."""

    def __init__(self, path: str | None, seed: int, train_class_count: int = 30) -> None:
        if path is None:
            validation_count, test_count = 50, 100
            images = create_synthetic_images(train_class_count + validation_count + test_count)
        else:  # Omniglot's proportions: 1,100 training, 100 validation and 423 test classes
            images = read_images(path)
            images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
            validation_count, test_count = (
                max(WAYS, round(len(images) * count / 1623)) for count in (100, 423)
            )
        train, validation, test = images.tensor_split([-validation_count - test_count, -test_count])
        train = train[: min(train_class_count, len(train) // WAYS * WAYS)]
        self.images = {"train": train, "validation": validation, "test": test}
        self.channel_count = train.shape[2]
        self.generator = torch.Generator().manual_seed(seed)

    def sample_indices(self, limit: int, *shape: int) -> Tensor:
        """Return indices below `limit` that differ along the last dimension (Floyd's algorithm)."""
        samples, order = torch.rand(2, *shape, generator=self.generator, dtype=torch.float64)
        indices = torch.full(shape, -1)
        for column, maximum in enumerate(range(limit - shape[-1], limit)):
            index = (samples[..., column] * (maximum + 1)).long()
            indices[..., column] = index.masked_fill((indices == index[..., None]).any(-1), maximum)
        return indices.gather(-1, order.argsort(-1))

    def sample_batch(self, task_count: int, split: str = "train") -> tuple[Tensor, ...]:
        """Return support images and labels, then query images and labels, stacked over tasks."""
        images, labels = self.images[split], torch.arange(WAYS).repeat(task_count, 1)
        if split == "train":  # Class i has the label i mod WAYS.
            rows = self.sample_indices(len(images) // WAYS, task_count, WAYS, 1)[..., 0]
            classes = labels + WAYS * rows
        else:
            classes = self.sample_indices(len(images), task_count, WAYS)
        support, query = self.sample_indices(images.shape[1], task_count, WAYS, 2).unbind(-1)
        return images[classes, support], labels, images[classes, query], labels

    def sample_tasks(self, task_count: int, split: str = "train") -> list[tuple[Tensor, ...]]:
        return list(zip(*self.sample_batch(task_count, split), strict=True))


def create_layers(channel_count: int, linear: type[nn.Linear] = nn.Linear) -> list[nn.Module]:
    """Return the layers of a classifier that is small enough to train in seconds."""
    input_size = channel_count * (IMAGE_SIZE // 2) ** 2
    normalization = nn.BatchNorm1d(input_size, affine=False, track_running_stats=False)
    preprocessing = nn.AvgPool2d(2), nn.Flatten(), normalization
    return [*preprocessing, linear(input_size, 64), nn.ReLU(), linear(64, WAYS)]


def compare_accuracies(
    train_and_test: Callable[[FewShotData, int, bool], float], description: str | None
) -> None:
    """Print the accuracy of `train_and_test(data, step_count, is_regularized)` for both values."""
    arguments = parse_image_arguments(description, step_count=300)
    for is_regularized in False, True:
        torch.manual_seed(arguments.seed)
        data = FewShotData(arguments.data, arguments.seed)
        print_accuracy(is_regularized, train_and_test(data, arguments.step_count, is_regularized))
