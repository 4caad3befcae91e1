"""The training loop of the black-box and metric-based examples, with the added lines marked."""

import argparse
from collections.abc import Callable

import torch
from common import REGULARIZER_NAMES, WAYS, FewShotData, parse_image_arguments, print_diagnosis
from torch import Tensor, nn
from torch.nn import functional as F

from mer_plugin import (
    Diagnosis,
    MutualExclusivenessRegularizer,
    diagnose,
    shared_answer_penalty,
    shuffle_labels,
)

FEATURE_COUNT, TASK_COUNT, TRAIN_CLASS_COUNT, STEP_COUNT, EPISODE_COUNT = 32, 8, 40, 500, 400


class FewShotModel(nn.Module):
    """Encode images, summarize the support set, and classify the queries from that summary."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(channel_count, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 1, 1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 1, 1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 3 * 3, FEATURE_COUNT), nn.BatchNorm1d(FEATURE_COUNT)),
        )

    def summarize_support(self, support: Tensor, labels: Tensor) -> Tensor:
        """Summarize `[tasks, examples, features]` and one-hot labels, by default as class means."""
        return labels.mT @ support / labels.sum(1)[..., None]

    def compute_logits(self, summary: Tensor, queries: Tensor) -> Tensor:
        """Return logits of shape `[tasks, queries, WAYS]`."""
        raise NotImplementedError

    def forward(
        self, support_x: Tensor, support_y: Tensor, query_x: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the summaries, the support features and the query features."""
        # In the channels-last layout, the CPU's batch norm gives gradients with errors of percents.
        images = torch.cat([support_x, query_x], 1).clone(memory_format=torch.contiguous_format)
        features = self.encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        support, queries = features.split([support_x.shape[1], query_x.shape[1]], 1)
        return self.summarize_support(support, F.one_hot(support_y, WAYS).float()), support, queries


def train_model(
    model: FewShotModel, data: FewShotData, step_count: int, regularizer_name: str
) -> None:
    regularizer = MutualExclusivenessRegularizer()
    optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
    for _ in range(step_count):
        support_x, support_y, query_x, query_y = data.sample_batch(TASK_COUNT)
        if regularizer_name == "shuffle":
            support_y, query_y = shuffle_labels(support_y, query_y, WAYS)
        summaries, support, queries = model(support_x, support_y, query_x)
        loss = F.cross_entropy(model.compute_logits(summaries, queries).mT, query_y)
        if regularizer_name == "shared":  # the added lines: same queries for all tasks
            same_queries = queries.flatten(0, 1).expand(TASK_COUNT, -1, -1)
            loss = loss + shared_answer_penalty(model.compute_logits(summaries, same_queries))
        if regularizer_name == "absolute":
            loss = loss + regularizer(summaries, support.mean(1))  # the paper's penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def train_and_test(
    create_model: Callable[[int], FewShotModel],
    arguments: argparse.Namespace,
    regularizer_name: str,
) -> Diagnosis:
    torch.manual_seed(arguments.seed)
    data = FewShotData(arguments.data, arguments.seed, TRAIN_CLASS_COUNT)
    model = create_model(data.channel_count)
    train_model(model, data, arguments.step_count, regularizer_name)
    model.eval()

    def predict(support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
        summary, _, queries = model(support_x[None], support_y[None], query_x[None])
        return model.compute_logits(summary, queries)[0]

    train_tasks = data.sample_tasks(100)
    test_tasks = data.sample_tasks(arguments.episode_count, "test")
    return diagnose(predict, train_tasks, test_tasks, model=model, episodes=arguments.episode_count)


def main(create_model: Callable[[int], FewShotModel], description: str | None) -> None:
    arguments = parse_image_arguments(description, STEP_COUNT, REGULARIZER_NAMES, EPISODE_COUNT)
    for regularizer_name in arguments.regularizer_names:
        print_diagnosis(regularizer_name, train_and_test(create_model, arguments, regularizer_name))
