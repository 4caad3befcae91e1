"""Small float64 models with the quirks that real ones have, and a plain inner loop."""

from pathlib import Path

import torch
from torch import nn
from torch.func import functional_call


def create_mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


def create_classifier(classes=4):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, classes)).double()


def create_regressor():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def perturb_parameters(model, noise, generator=None):
    """One task's parameters, a random step from the model's."""
    return {
        name: p + noise * torch.randn(p.shape, generator=generator).to(p)
        for name, p in model.named_parameters()
    }


def create_batch_norm_mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def create_partly_frozen_mlp():
    model = create_mlp()
    model[0].requires_grad_(False)
    return model


def create_tied_mlp():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    return model


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 2)
        self.body = create_mlp()[:-1]

    def forward(self, x):
        return self.head(self.body(x))


class Unused(HeadFirst):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(6, 2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 5, batch_first=True)
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 2, 2))[0][:, -1])


OUTPUT_LAYERS = {
    create_mlp: "4",
    create_batch_norm_mlp: "3",
    create_partly_frozen_mlp: "4",
    create_tied_mlp: "4",
}
OUTPUT_LAYERS |= dict.fromkeys([HeadFirst, Unused, Recurrent], "head")


def sample_episodes(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        [torch.randn(5, size, generator=generator, dtype=torch.float64) for size in (4, 2, 4, 2)]
        for _ in range(count)
    ]


def sample_class_episodes(count, seed=0):
    """Episodes with 4 classes."""
    labels = torch.arange(5) % 4
    return [
        [support, labels, query, labels] for support, _, query, _ in sample_episodes(count, seed)
    ]


def compute_loss(output, target):
    if not target.is_floating_point():
        return nn.functional.cross_entropy(output, target)
    return (output - target).square().mean()


def adapt(model, episode, steps=2, second_order=True):
    """The query loss and the adapted parameters."""
    support_x, support_y, query_x, query_y = episode
    adapted = dict(model.named_parameters())
    for _ in range(steps):
        trained = {name: p for name, p in adapted.items() if p.requires_grad}
        loss = compute_loss(functional_call(model, adapted, support_x), support_y)
        gradients = torch.autograd.grad(
            loss, trained.values(), create_graph=second_order, allow_unused=True
        )
        for (name, p), gradient in zip(trained.items(), gradients, strict=True):
            adapted[name] = p if gradient is None else p - 0.1 * gradient
    return compute_loss(functional_call(model, adapted, query_x), query_y), adapted


def load_documented_objective():
    """The user's own objective that the manual shows."""
    page = (Path(__file__).parents[1] / "docs/objectives.md").read_text("utf-8")
    scope = {}
    exec(page.split("```python")[1].split("mer = ")[0], scope)
    return scope["Hinge"](margin=5)
