"""The formulas of docs/method.md, pair by pair in float64, sharing no code with the package."""

from itertools import combinations

import torch

PAPER = ["distance", "ratio", "absolute", "signed", "squared"]
OBJECTIVES = [*PAPER, "relative"]


def flatten_tensors(tensors):
    return torch.cat([tensor.double().flatten() for tensor in tensors])


def compute_penalty(objective, tasks, embeddings=None, initial=None, weight=1.0, eta=1.0):
    terms, weights = [], []
    for i, j in combinations(range(len(tasks)), 2):
        d = (tasks[i].double() - tasks[j].double()).norm()
        e = 1.0 if embeddings is None else (embeddings[i].double() - embeddings[j].double()).norm()
        if objective == "distance":
            terms.append(-d)
        elif objective == "hinge":
            terms.append((5 - d).relu() ** 2)
        elif objective == "relative":
            weights.append(float(torch.as_tensor(e).detach()))
            terms.append(weights[-1] * d.detach() ** 2)
        elif e > 0:
            gap = eta - d / e
            forms = {"ratio": -d / e, "absolute": gap.abs(), "signed": gap, "squared": gap**2}
            terms.append(forms[objective])
    if objective != "relative":
        return weight * sum(terms) / len(terms)
    blocks = max(1, len(initial) / 128)
    ratio = (initial.double() ** 2).sum() / (sum(terms) / sum(weights) + blocks * 0.3**2)
    return weight * blocks * ((ratio + 0.1**2 / blocks).sqrt() - 0.1 / blocks**0.5)


def compute_directions(adapted, initial):
    rows = [row.double().flatten() for row in adapted - initial]
    size = sum(row @ row for row in rows)
    return [row / (row @ row + 0.01 * size / len(rows)).sqrt() for row in rows], size


def compute_overlap(adapted, initial, earlier=()):
    """The second term of `relative` for one task of a classifier, after the `earlier` rows."""
    units, size = compute_directions(adapted, initial)
    losses = [sum((4 * a @ b).exp() for b in units).log() - 4 * a @ a for a in units]
    across = sum((a @ b) ** 2 for a in units for b in earlier) / (sum(b @ b for b in earlier) or 1)
    return (size / (size + 0.15)).detach() * (3 * sum(losses) + 15 * across) / len(units)


def compute_relative_error(got, expected):
    return float((got.double() - expected).norm() / expected.norm())
