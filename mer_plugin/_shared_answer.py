"""The penalty for black-box models, which have no initialization to measure against."""

import torch
from torch import Tensor

from mer_plugin._tasks.checks import require_nonnegative
from mer_plugin._torch.modes import expects_gradient


def shared_answer_penalty(logits: Tensor, *, weight: float = 3.0) -> Tensor:
    """Penalize what a classifier or policy predicts whichever support set it has read.

    The value is `weight` times the KL divergence from the uniform distribution of the prediction
    averaged over tasks, in the mean over queries. It assumes that no class is likelier than
    another before the support set is seen.

    Args:
        logits: `[tasks, queries, classes]`: every task's predictions for the *same* queries.
        weight: The factor on the penalty.
    """
    if logits.ndim != 3 or len(logits) < 2 or logits.shape[2] < 2:
        raise ValueError(
            f"logits has shape {tuple(logits.shape)}. Pass [tasks, queries, classes], with at "
            "least 2 tasks and 2 classes, where every task answers the same queries."
        )
    require_nonnegative("weight", weight)
    if expects_gradient() and not logits.requires_grad:
        raise ValueError("logits carry no gradient, so the penalty trains nothing. Do not detach.")
    mean_prediction = logits.softmax(2, torch.promote_types(logits.dtype, torch.float32)).mean(0)
    log_ratio = (
        (logits.shape[2] * mean_prediction).clamp_min(torch.finfo(mean_prediction.dtype).tiny).log()
    )
    return weight * (mean_prediction * log_ratio).sum(1).mean()
