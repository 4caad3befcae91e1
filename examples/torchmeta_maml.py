"""MAML in torchmeta, with one backward() a batch."""

import torch
from common import FewShotData, compare_accuracies, create_layers
from torch import Tensor
from torch.nn.functional import cross_entropy

from mer_plugin.adapters.torchmeta import MERHook, patch

patch()  # torchmeta does not import on current torchvision without it

from torchmeta.modules import MetaLinear, MetaSequential  # noqa: E402
from torchmeta.utils.gradient_based import gradient_update_parameters  # noqa: E402

TASK_COUNT = 8


def adapt_model(model: MetaSequential, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return gradient_update_parameters(model, cross_entropy(model(inputs), targets), step_size=0.1)


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    model = MetaSequential(*create_layers(data.channel_count, MetaLinear))
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    hook = MERHook(model, tasks=TASK_COUNT)
    for _ in range(step_count):
        outer_loss = torch.tensor(0.0)
        for train_inputs, train_targets, test_inputs, test_targets in data.sample_tasks(TASK_COUNT):
            params = adapt_model(model, train_inputs, train_targets)
            loss = cross_entropy(model(test_inputs, params=params), test_targets)
            if is_regularized:
                loss = hook(loss, params)  # the added line
            outer_loss += loss
        optimizer.zero_grad()
        outer_loss.div_(TASK_COUNT).backward()
        optimizer.step()

    is_correct = [
        model(query_x, params=adapt_model(model, support_x, support_y)).argmax(1) == query_y
        for support_x, support_y, query_x, query_y in data.sample_tasks(300, "test")
    ]
    return torch.cat(is_correct).float().mean().item()


if __name__ == "__main__":
    compare_accuracies(train_and_test, __doc__)
