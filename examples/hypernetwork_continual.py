"""A continual hypernetwork (von Oswald et al. 2020): one embedding per task, in sequence.

A penalty preserves the weights generated for earlier tasks. --steps counts steps per task.
"""

import argparse

import torch
from common import WAYS, FewShotData, parse_image_arguments, print_accuracy
from torch import Tensor, nn
from torch.nn import functional as F

from mer_plugin import MutualExclusivenessRegularizer

TASK_COUNT, EMBEDDING_SIZE, UNIT_COUNT, STEP_COUNT = 6, 8, 32, 150


def compute_logits(weights: Tensor, x: Tensor) -> Tensor:
    hidden_weight, output_weight = weights.view(UNIT_COUNT, -1).split([x.shape[1], WAYS], 1)
    return (x @ hidden_weight.T).relu() @ output_weight


def train_and_test(arguments: argparse.Namespace, is_regularized: bool) -> float:
    """Return the accuracy on every task's held-out images, after the last task."""
    torch.manual_seed(arguments.seed)
    images = FewShotData(arguments.data, arguments.seed, TASK_COUNT * WAYS).images["train"]
    pixels = F.avg_pool3d(images, (1, 4, 4)).movedim(2, -1).flatten(2)
    pixels = (pixels - pixels.mean((0, 1))) / pixels.std()
    train_images, test_images = pixels.unflatten(0, (-1, WAYS)).tensor_split(
        [pixels.shape[1] * 3 // 4], 2
    )

    weight_count = UNIT_COUNT * (pixels.shape[2] + WAYS)
    hypernetwork = nn.Sequential(
        nn.Linear(EMBEDDING_SIZE, 64), nn.ReLU(), nn.Linear(64, weight_count)
    )
    regularizer, past_embeddings = MutualExclusivenessRegularizer(), torch.empty(0, EMBEDDING_SIZE)
    for task in train_images:
        embedding = nn.Parameter(torch.randn(1, EMBEDDING_SIZE))
        optimizer = torch.optim.Adam([embedding, *hypernetwork.parameters()], 0.002)
        target_weights = hypernetwork(past_embeddings).detach()
        labels = torch.arange(WAYS).repeat_interleave(task.shape[1])
        for _ in range(arguments.step_count):
            embeddings = torch.cat([past_embeddings, embedding])
            weights = hypernetwork(embeddings)
            loss = F.cross_entropy(compute_logits(weights[-1], task.flatten(0, 1)), labels)
            loss = loss + 0.1 * (weights[:-1] - target_weights).square().sum()
            if is_regularized:
                loss = loss + regularizer(weights, embeddings)  # the added line
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        past_embeddings = torch.cat([past_embeddings, embedding.detach()])

    labels = torch.arange(WAYS).repeat_interleave(test_images.shape[2])
    logits = torch.stack(
        list(map(compute_logits, hypernetwork(past_embeddings), test_images.flatten(1, 2)))
    )
    return (logits.argmax(-1) == labels).float().mean().item()


if __name__ == "__main__":
    arguments = parse_image_arguments(__doc__, STEP_COUNT)
    for is_regularized in False, True:
        print_accuracy(is_regularized, train_and_test(arguments, is_regularized))
