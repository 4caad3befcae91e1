"""MAML with `normalized-head`, which changes the model once and adds nothing to the loss."""

import torch
from common import FewShotData, compare_accuracies, create_layers
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from mer_plugin import create_regularizer

TASK_COUNT, INNER_LR = 8, 0.1


def predict_queries(model: nn.Module, *batch: Tensor) -> Tensor:
    """Return the query logits for a batch of `support_x`, `support_y` and `query_x`."""
    params = dict(model.named_parameters())

    def predict_task(support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
        compute_grads = grad(
            lambda p: cross_entropy(functional_call(model, p, support_x), support_y)
        )
        adapted = {name: params[name] - INNER_LR * g for name, g in compute_grads(params).items()}
        return functional_call(model, adapted, query_x)

    return vmap(predict_task)(*batch)


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    model = nn.Sequential(*create_layers(data.channel_count))
    if is_regularized:  # the added lines
        regularizer = create_regularizer("normalized-head", problem_type="classification")
        model[-1] = regularizer.prepare_head(model[-1], inner_lr=INNER_LR)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(step_count):
        *inputs, query_y = data.sample_batch(TASK_COUNT)
        optimizer.zero_grad()
        cross_entropy(predict_queries(model, *inputs).mT, query_y).backward()
        optimizer.step()

    *inputs, query_y = data.sample_batch(300, "test")
    return (predict_queries(model, *inputs).argmax(2) == query_y).float().mean().item()


if __name__ == "__main__":
    compare_accuracies(train_and_test, __doc__)
