"""A transformer that memorizes its training items instead of reading its prompt.

The task and the model follow Nguyen and Reddy (arXiv 2412.00104), at a smaller size. A prompt lists
items with their labels, and a query repeats one of the items. Test items are new.
"""

import argparse

import torch
from common import create_parser, print_diagnosis
from torch import Tensor, nn
from torch.nn import functional as F

from mer_plugin import Diagnosis, diagnose, shared_answer_penalty, shuffle_labels

FEATURE_COUNT, LABEL_COUNT, UNIT_COUNT = 30, 2, 256
PROMPT_COUNT, PROMPT_LENGTH, QUERY_COUNT = 16, 50, 8
ITEM_COUNT, STEP_COUNT, EPISODE_COUNT = 100, 2000, 200
REGULARIZER_NAMES = ("none", "shared", "shuffle")


class Transformer(nn.Module):
    """One head of attention from the queries to the prompt, a residual, and an MLP."""

    def __init__(self, width: int = FEATURE_COUNT + LABEL_COUNT) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)
        self.mlp = nn.Sequential(
            *(nn.Linear(width, UNIT_COUNT), nn.ReLU()),
            *(nn.Linear(UNIT_COUNT, UNIT_COUNT), nn.ReLU()),
            nn.Linear(UNIT_COUNT, LABEL_COUNT),
        )

    def forward(self, x: Tensor, y: Tensor, query_x: Tensor) -> Tensor:
        prompt = self.norm(torch.cat([x, F.one_hot(y, LABEL_COUNT)], -1))
        queries = F.pad(query_x, (0, LABEL_COUNT))  # A query's label is all zeros.
        attended, _ = self.attention(self.norm(queries), prompt, prompt)
        return self.mlp(queries + attended)


def sample_items(count: int) -> Tensor:
    return torch.randn(count, FEATURE_COUNT) / FEATURE_COUNT**0.5


def sample_prompts(items: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return support and query items with labels. Item i has the label i mod LABEL_COUNT."""
    indices = torch.randint(len(items), (count, PROMPT_LENGTH))
    x, y = items[indices], indices % LABEL_COUNT
    # The model has no positional encoding, so it cannot tell that the first items are the queries.
    return x, y, x[:, :QUERY_COUNT], y[:, :QUERY_COUNT]


def train_and_test(arguments: argparse.Namespace, regularizer_name: str) -> Diagnosis:
    torch.manual_seed(arguments.seed)
    items, test_items = sample_items(arguments.item_count), sample_items(10_000)
    model = Transformer()
    optimizer = torch.optim.Adam(model.parameters(), 0.001, fused=True)
    for _ in range(arguments.step_count):
        x, y, query_x, query_y = sample_prompts(items, PROMPT_COUNT)
        if regularizer_name == "shuffle":
            y, query_y = shuffle_labels(y, query_y, LABEL_COUNT)
        loss = F.cross_entropy(model(x, y, query_x).mT, query_y)
        if regularizer_name == "shared":  # the added lines: same queries for all prompts
            same_queries = query_x[0].expand(PROMPT_COUNT, -1, -1)
            loss = loss + shared_answer_penalty(model(x, y, same_queries))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    train_tasks, test_tasks = (
        zip(*sample_prompts(split, arguments.episode_count), strict=True)
        for split in (items, test_items)
    )
    return diagnose(
        model, list(train_tasks), list(test_tasks), model=model, episodes=arguments.episode_count
    )


if __name__ == "__main__":
    parser = create_parser(__doc__, STEP_COUNT, REGULARIZER_NAMES, EPISODE_COUNT)
    parser.add_argument(
        "--items", dest="item_count", type=int, default=ITEM_COUNT, help="distinct training items"
    )
    arguments = parser.parse_args()
    for name in arguments.regularizer_names:
        print_diagnosis(name, train_and_test(arguments, name))
