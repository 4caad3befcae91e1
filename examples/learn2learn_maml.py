"""MAML in learn2learn, with a backward() for each task."""

import learn2learn as l2l
import torch
from common import FewShotData, compare_accuracies, create_layers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mer_plugin.adapters.learn2learn import MERHook

TASK_COUNT = 8


def fast_adapt(learner: l2l.algorithms.MAML, task: tuple[Tensor, ...]) -> tuple[Tensor, float]:
    support_x, support_y, query_x, query_y = task
    learner.adapt(cross_entropy(learner(support_x), support_y))
    logits = learner(query_x)
    return cross_entropy(logits, query_y), (logits.argmax(1) == query_y).float().mean().item()


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    maml = l2l.algorithms.MAML(nn.Sequential(*create_layers(data.channel_count)), lr=0.1)
    optimizer = torch.optim.Adam(maml.parameters(), 0.005)
    hook = MERHook(maml, tasks=TASK_COUNT)
    for _ in range(step_count):
        optimizer.zero_grad()
        for task in data.sample_tasks(TASK_COUNT):
            learner = maml.clone()
            loss, _ = fast_adapt(learner, task)
            if is_regularized:
                loss = hook(loss, learner)  # the added line
            (loss / TASK_COUNT).backward()
        optimizer.step()
    return sum(fast_adapt(maml.clone(), task)[1] for task in data.sample_tasks(300, "test")) / 300


if __name__ == "__main__":
    compare_accuracies(train_and_test, __doc__)
