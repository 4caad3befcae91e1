"""What the adapters' data helpers share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Encoder = Callable[[Tensor], Tensor]


def group_classes_by_label[Class](classes: Sequence[Class], ways: int) -> list[Sequence[Class]]:
    """The i-th class always has the label i mod `ways`."""
    if not 1 <= ways <= len(classes):
        raise ValueError(f"{len(classes)} classes cannot fill {ways} labels. Use fewer ways.")
    return [classes[label::ways] for label in range(ways)]


def compute_mean_embeddings(inputs: Tensor, targets: Tensor, encoder: Encoder | None) -> Tensor:
    """Each task's mean input or feature, and for regression its mean target: `[tasks, size]`."""
    features = inputs.flatten(0, 1) if encoder is None else encoder(inputs.flatten(0, 1))
    parts = [features, targets] if targets.is_floating_point() else [features]
    dtype = torch.promote_types(features.dtype, torch.float32)
    return torch.cat([part.reshape(*inputs.shape[:2], -1).to(dtype).mean(1) for part in parts], 1)
