"""Reptile. It has no outer loss, so the penalty's gradient is added to its pseudo-gradient."""

import copy

import torch
from common import FewShotData, compare_accuracies, create_layers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mer_plugin import MutualExclusivenessRegularizer

TASK_COUNT = 8
INNER_STEP_COUNT, INNER_LR = 3, 0.1


def adapt_model(model: nn.Module, support_x: Tensor, support_y: Tensor) -> nn.Module:
    learner = copy.deepcopy(model)
    optimizer = torch.optim.SGD(learner.parameters(), INNER_LR)
    for _ in range(INNER_STEP_COUNT):
        optimizer.zero_grad()
        cross_entropy(learner(support_x), support_y).backward()
        optimizer.step()
    return learner


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    model = nn.Sequential(*create_layers(data.channel_count))
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    # The pseudo-gradient is about INNER_STEP_COUNT * INNER_LR times a gradient.
    regularizer = MutualExclusivenessRegularizer(weight=INNER_STEP_COUNT * INNER_LR)
    for _ in range(step_count):
        learners = [
            adapt_model(model, support_x, support_y)
            for support_x, support_y, _, _ in data.sample_tasks(TASK_COUNT)
        ]
        for initial, *adapted in zip(*(m.parameters() for m in (model, *learners)), strict=True):
            initial.grad = (initial - torch.stack(adapted).mean(0)).detach()
        if is_regularized:
            regularizer(learners, initial=model).backward()  # the added line
        optimizer.step()

    is_correct = [
        adapt_model(model, support_x, support_y)(query_x).argmax(1) == query_y
        for support_x, support_y, query_x, query_y in data.sample_tasks(300, "test")
    ]
    return torch.cat(is_correct).float().mean().item()


if __name__ == "__main__":
    compare_accuracies(train_and_test, __doc__)
