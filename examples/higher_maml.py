"""MAML in higher, with a backward() for each task."""

import higher
import torch
from common import FewShotData, compare_accuracies, create_layers
from torch import nn
from torch.nn.functional import cross_entropy

from mer_plugin.adapters.higher import MERHook

TASK_COUNT = 8


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    net = nn.Sequential(*create_layers(data.channel_count))
    inner, outer = torch.optim.SGD(net.parameters(), 0.1), torch.optim.Adam(net.parameters(), 0.005)
    hook = MERHook(net, tasks=TASK_COUNT)
    for _ in range(step_count):
        outer.zero_grad()
        for support_x, support_y, query_x, query_y in data.sample_tasks(TASK_COUNT):
            with higher.innerloop_ctx(net, inner, copy_initial_weights=False) as (fnet, diffopt):
                diffopt.step(cross_entropy(fnet(support_x), support_y))
                loss = cross_entropy(fnet(query_x), query_y)
                if is_regularized:
                    loss = hook(loss, fnet)  # the added line
                loss.backward()
        outer.step()

    is_correct = []
    for support_x, support_y, query_x, query_y in data.sample_tasks(300, "test"):
        with higher.innerloop_ctx(net, inner, track_higher_grads=False) as (fnet, diffopt):
            diffopt.step(cross_entropy(fnet(support_x), support_y))
            is_correct.append(fnet(query_x).argmax(1) == query_y)
    return torch.cat(is_correct).float().mean().item()


if __name__ == "__main__":
    compare_accuracies(train_and_test, __doc__)
