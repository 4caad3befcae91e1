"""Accuracy and mean squared error, each with its chance score and its change of labels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from mer_plugin._episodes import Episode, offset_labels, permute_classes
from mer_plugin._labels import LabelFormat, copy_to_host

_SHUFFLE_COUNT = 5  # per task, which makes the chance score less noisy than any other score
_MAX_CLASS_COUNT = 1000  # of a confusion matrix; a whole vocabulary's would not fit in memory
_CHANCE_Z_SCORE = 2.8  # A random network's agreement exceeds this in about 1% of cases.
_CHANCE_FRACTION = 0.7  # of a perfect fit's z-score, which with few classes is below the above

type Baseline = Callable[[Tensor], list[Tensor]]
"""Turns a prediction into predictions of its shape that ignore the query inputs."""


def create_shape_error(output: Tensor, labels: Tensor) -> ValueError:
    return ValueError(
        f"The prediction has shape {tuple(output.shape)} and the labels {tuple(labels.shape)}. "
        "Return one logit a class for class labels (or a single logit for two classes). For "
        "targets, return one value each and pass problem_type='regression'. For anything else, "
        "pass your own score."
    )


@dataclass(frozen=True)
class Accuracy:
    """The metric of class labels: one for each example, token or pixel, or multi-hot rows."""

    label_format: LabelFormat
    logit_dim: int | None = None  # None if each label has one logit or probability
    threshold: float = 0.0  # for that one logit or probability

    name, perfect = "accuracy", 1.0

    def read_classes(self, labels: Tensor) -> Tensor:
        """Return each label's class index on the CPU, and -1 where it is ignored."""
        labels, class_dim = copy_to_host(labels), self.label_format.class_dim
        if class_dim is not None and self.logit_dim is not None:
            probabilities, classes = labels.max(class_dim)
            return classes.where(probabilities > 0, -1)
        is_binary = self.logit_dim is None or self.label_format.min_class < 0
        classes = (labels > 0.5 if is_binary else labels).long()
        return classes.where(self.label_format.find_class_values(labels), -1)

    def accepts_shape(self, output: Tensor, labels: Tensor) -> bool:
        sizes = list(output.shape)
        if self.logit_dim is not None and (len(sizes) < 2 or sizes.pop(self.logit_dim) < 2):
            return False
        return [n for n in sizes if n != 1] == list(self.read_classes(labels).squeeze().shape)

    def pair_classes(self, output: Tensor, labels: Tensor) -> Tensor:
        """Return two rows: the class of each label that is not ignored, and its prediction."""
        dim, classes = self.logit_dim, self.read_classes(labels).flatten()
        predictions = output > self.threshold if dim is None else output.argmax(dim)
        return torch.stack([classes, predictions.cpu().flatten().long()])[:, classes >= 0]

    def compute_score(self, output: Tensor, labels: Tensor) -> float:
        if not self.accepts_shape(output, labels):
            raise create_shape_error(output, labels)
        classes, predictions = self.pair_classes(output, labels)
        logit_count = 2 if self.logit_dim is None else output.shape[self.logit_dim]
        if (classes >= logit_count).any():
            raise ValueError(
                f"A query has the label {int(classes.max())}, but predict gave {logit_count} "
                "logits. Number each task's classes from 0, and mark ignored labels with -100."
            )
        return float((predictions == classes).double().mean())

    def compute_confidence(self, output: Tensor) -> float:
        """Return the mean lead of the highest logit over the second highest."""
        if self.logit_dim is None:
            return float((output.float() - self.threshold).abs().mean())
        return -float(output.float().topk(2, self.logit_dim).values.diff(dim=self.logit_dim).mean())

    def compute_chance_score(self, labels: list[Tensor]) -> float:
        """Return the accuracy of the best constant prediction, as a mean over tasks."""
        classes = [each[each >= 0] for each in map(self.read_classes, labels)]
        fractions = [each.bincount().double() / len(each) for each in classes if len(each)]
        return float(torch.nn.utils.rnn.pad_sequence(fractions).mean(1).max())

    def create_baseline(self, labels: list[Tensor], generator: Generator) -> Baseline:
        def shuffle_predictions(output: Tensor) -> list[Tensor]:
            logits = output[..., None] if self.logit_dim is None else output
            dim = self.logit_dim or -1
            rows = logits.movedim(dim, -1)
            row_count = rows.shape[:-1].numel()
            orders = torch.rand(_SHUFFLE_COUNT, row_count, generator=generator, device="cpu")
            shuffled = [rows.flatten(0, -2)[order].view(rows.shape) for order in orders.argsort()]
            return [x.movedim(-1, dim).reshape(output.shape) for x in shuffled if row_count > 1]

        return shuffle_predictions

    def relabel_episodes(self, episodes: list[Episode], generator: Generator) -> list[Episode]:
        relabelled = []
        for support_x, support_y, query_x, query_y in episodes:
            # A single query's label may have no dimension of examples.
            query_rows = query_y[None] if query_y.ndim < support_y.ndim else query_y
            support_y, query_rows = permute_classes(
                support_y, query_rows, self.label_format, batched=False, generator=generator
            )
            relabelled.append(Episode(support_x, support_y, query_x, query_rows.view_as(query_y)))
        return relabelled


class MeanSquaredError:
    """The metric of real-valued targets. NaN marks a missing target."""

    name, perfect = "MSE", 0.0

    def compute_score(self, output: Tensor, labels: Tensor) -> float:
        if output.numel() != labels.numel():
            raise create_shape_error(output, labels)
        errors = copy_to_host(output).reshape(labels.shape) - copy_to_host(labels)
        return float(errors.square().nanmean())

    def compute_chance_score(self, labels: list[Tensor]) -> float:
        mean = _pool_targets(labels).nanmean(0)
        errors = [(copy_to_host(y) - mean).square().nanmean() for y in labels]
        return float(torch.stack(errors).nanmean())

    def create_baseline(self, labels: list[Tensor], generator: Generator) -> Baseline:
        mean = _pool_targets(labels).nanmean(0).flatten()
        return lambda x: [mean.to(x.dtype).to(x.device).repeat(x.numel() // len(mean)).view_as(x)]

    def relabel_episodes(self, episodes: list[Episode], generator: Generator) -> list[Episode]:
        """Add to each task and output an offset with the variance of the targets."""
        targets = _pool_targets([episode.support_y for episode in episodes])
        scale = (3 * (targets - targets.nanmean(0)).square().nanmean(0)).sqrt().float()
        zeros = scale.new_zeros(len(episodes), 1, *scale.shape)
        offsets = scale * offset_labels(zeros, zeros, 1, batched=True, generator=generator)[0][:, 0]
        relabelled = []
        for episode, offset in zip(episodes, offsets, strict=True):
            labels = [y + offset.to(y.device, torch.result_type(y, 1.0)) for y in episode[1::2]]
            relabelled.append(episode._replace(support_y=labels[0], query_y=labels[1]))
        return relabelled


def _pool_targets(targets: list[Tensor]) -> Tensor:
    """Return all examples on dimension 0, or all values if the examples differ in shape."""
    has_one_shape = len({y.shape[1:] for y in targets}) == 1
    targets = [torch.atleast_1d(copy_to_host(y)) for y in targets]
    return torch.cat(targets if has_one_shape else [y.ravel() for y in targets])


def is_chance_agreement(class_pairs: list[Tensor]) -> bool:
    """Whether predictions fit the labels no better than they fit a permutation of the labels.

    A random network maps each class to some label, and some of those are right. This is a
    permutation test of the confusion matrix's trace, by its exact mean and variance.
    """
    classes, counts = torch.cat(class_pairs, 1)[0].unique(return_counts=True)
    classes = classes[counts.argsort(descending=True)[:_MAX_CLASS_COUNT]].sort().values
    first, second = (_compute_confusion(torch.cat(class_pairs[i::2], 1), classes) for i in (0, 1))
    norm = (first * second).sum().clamp_min(0).sqrt()  # The halves' sampling noise cancels.
    max_z_score = len(classes) - 1
    threshold = min(_CHANCE_Z_SCORE, _CHANCE_FRACTION * max_z_score)
    return bool((first + second).trace() / 2 * max_z_score**0.5 < threshold * norm)


def _compute_confusion(class_pairs: Tensor, classes: Tensor) -> Tensor:
    """Return the confusion matrix of `classes`, less the means of its rows and columns."""
    size = len(classes)
    indices = torch.searchsorted(classes, class_pairs.contiguous())
    row, column = indices.where(torch.isin(class_pairs, classes), size)  # `size` is any other class
    counts = (row * (size + 1) + column).bincount(minlength=(size + 1) ** 2).view(size + 1, -1)
    matrix: Tensor = (counts / counts.sum(1, keepdim=True).clamp_min(1))[:size, :size]
    return matrix - matrix.mean(0) - matrix.mean(1, keepdim=True) + matrix.mean()
