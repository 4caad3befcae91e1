"""MAML in torchopt, with one backward() a batch."""

import torch
import torchopt
from common import FewShotData, compare_accuracies, create_layers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mer_plugin.adapters.torchopt import MERHook

TASK_COUNT = 8


def adapt_model(net: nn.Module, support_x: Tensor, support_y: Tensor) -> None:
    torchopt.MetaSGD(net, lr=0.1).step(cross_entropy(net(support_x), support_y))


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    net = nn.Sequential(*create_layers(data.channel_count))
    optimizer = torch.optim.Adam(net.parameters(), 0.005)
    state = torchopt.extract_state_dict(net, by="reference", detach_buffers=True)
    hook = MERHook(net, tasks=TASK_COUNT)
    for _ in range(step_count):
        losses = []
        for support_x, support_y, query_x, query_y in data.sample_tasks(TASK_COUNT):
            adapt_model(net, support_x, support_y)
            loss = cross_entropy(net(query_x), query_y)
            if is_regularized:
                loss = hook(loss, net)  # the added line
            losses.append(loss)
            torchopt.recover_state_dict(net, state)
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()

    is_correct = []
    for support_x, support_y, query_x, query_y in data.sample_tasks(300, "test"):
        adapt_model(net, support_x, support_y)
        is_correct.append(net(query_x).argmax(1) == query_y)
        torchopt.recover_state_dict(net, state)
    return torch.cat(is_correct).float().mean().item()


if __name__ == "__main__":
    compare_accuracies(train_and_test, __doc__)
