"""MAML on a pretrained sequence classifier, with or without LoRA, on intents with fixed labels."""

import argparse

import numpy as np
import torch
from common import WAYS, create_parser
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from mer_plugin import MutualExclusivenessRegularizer, shuffle_labels

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
TASK_COUNT, TRAIN_INTENT_COUNT, STEP_COUNT, EPISODE_COUNT = 4, 30, 60, 200
INNER_LR, NEW_LAYER_LR, PRETRAINED_LR = 4.0, 1e-3, 1e-4
REGULARIZER_NAMES = ("none", "relative", "shuffle")


class Intents:
    """5-way 1-shot tasks. A training intent always has the same label; test intents are new."""

    def __init__(self, path: str, model_name: str) -> None:
        with np.load(path) as data:
            text, y = data["text"], data["y"]
        intents = [text[y == label] for label in np.random.default_rng(0).permutation(np.unique(y))]
        if len(intents) < 2 * TRAIN_INTENT_COUNT or min(map(len, intents)) < 2:
            raise SystemExit(
                f"{path} needs {2 * TRAIN_INTENT_COUNT} intents of 2 sentences or more."
            )
        # The intents between these two are reserved for validation.
        self.train_intents = intents[:TRAIN_INTENT_COUNT]
        self.test_intents = intents[len(intents) // 2 :]
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)

    def sample_task(self, rng: np.random.Generator, is_test: bool = False) -> list[BatchEncoding]:
        """Return the support and the query sentences, each in the order of their labels."""
        if is_test:
            indices = rng.choice(len(self.test_intents), WAYS, replace=False)
            intents = [self.test_intents[index] for index in indices]
        else:  # intent i has the label i mod WAYS
            rows = rng.integers(TRAIN_INTENT_COUNT // WAYS, size=WAYS)
            intents = [self.train_intents[row * WAYS + label] for label, row in enumerate(rows)]
        sentences = np.stack([rng.choice(texts, 2, replace=False) for texts in intents], 1).tolist()
        return [self.tokenizer(part, padding=True, return_tensors="pt") for part in sentences]

    def sample_test_tasks(self, count: int, seed: int) -> list[list[BatchEncoding]]:
        rng = np.random.default_rng(seed)
        return [self.sample_task(rng, is_test=True) for _ in range(count)]


def load_model(name: str, use_lora: bool) -> nn.Module:
    """Return a model whose classifier and last layer, or LoRA on it, train. Dropout is off."""
    eager = {"attn_implementation": "eager"}  # fused attention has no second derivative
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=WAYS, **eager)
    last_index = model.config.num_hidden_layers - 1
    if use_lora:
        config = LoraConfig(task_type="SEQ_CLS", layers_to_transform=[last_index])
        return get_peft_model(model, config)
    for key, parameter in model.base_model.named_parameters():
        parameter.requires_grad_(f".{last_index}." in key)
    return model


def adapt_model(
    model: nn.Module, x: BatchEncoding, y: Tensor, is_training: bool
) -> dict[str, Tensor]:
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    loss = cross_entropy(model(**x).logits, y)
    grads = torch.autograd.grad(loss, list(params.values()), create_graph=is_training)
    return {name: p - INNER_LR * g for (name, p), g in zip(params.items(), grads, strict=True)}


def compute_logits(model: nn.Module, adapted: dict[str, Tensor], x: BatchEncoding) -> Tensor:
    return functional_call(model, adapted, kwargs=dict(x)).logits


def train_and_test(arguments: argparse.Namespace, regularizer_name: str) -> float:
    torch.manual_seed(arguments.seed)
    data, rng = Intents(arguments.data, arguments.model), np.random.default_rng(arguments.seed)
    model, labels = load_model(arguments.model, arguments.lora), torch.arange(WAYS)
    pretrained = set() if arguments.lora else set(model.base_model.parameters())
    optimizer = torch.optim.Adam(
        {"params": p, "lr": PRETRAINED_LR if p in pretrained else NEW_LAYER_LR}
        for p in model.parameters()
    )
    regularizer = MutualExclusivenessRegularizer()
    for _ in range(arguments.step_count):
        losses, learners = [], []
        for _ in range(TASK_COUNT):
            x, query_x = data.sample_task(rng)
            y, query_y = labels, labels
            if regularizer_name == "shuffle":
                y, query_y = shuffle_labels(y, query_y, WAYS)
            learners.append(adapt_model(model, x, y, is_training=True))
            losses.append(cross_entropy(compute_logits(model, learners[-1], query_x), query_y))
        loss = torch.stack(losses).mean()
        if regularizer_name == "relative":
            loss = loss + regularizer(learners, initial=model)  # the added line
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    is_correct = []
    for x, query_x in data.sample_test_tasks(arguments.episode_count, arguments.seed):
        adapted = adapt_model(model, x, labels, is_training=False)
        is_correct.append(compute_logits(model, adapted, query_x).argmax(1) == labels)
    return torch.cat(is_correct).float().mean().item()


if __name__ == "__main__":
    parser = create_parser(__doc__, STEP_COUNT, REGULARIZER_NAMES, EPISODE_COUNT)
    parser.add_argument("--data", required=True, help="an .npz of sentences `text`, intents `y`")
    parser.add_argument("--model", default=MODEL_NAME)
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.regularizer_names:
        print(f"regularizer {name}: test accuracy {train_and_test(arguments, name):.1%}")
