"""MAML in torch.func, with all tasks of a batch in one vmap."""

import torch
from common import FewShotData, compare_accuracies, create_layers
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from mer_plugin import MutualExclusivenessRegularizer

TASK_COUNT = 8


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    net = nn.Sequential(*create_layers(data.channel_count))
    params = dict(net.named_parameters())

    @vmap
    def adapt_model(
        support_x: Tensor, support_y: Tensor, query_x: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        grads = grad(lambda p: cross_entropy(functional_call(net, p, support_x), support_y))(params)
        adapted = {name: value - 0.1 * grads[name] for name, value in params.items()}
        return functional_call(net, adapted, query_x), adapted

    optimizer = torch.optim.Adam(net.parameters(), 0.005)
    regularizer = MutualExclusivenessRegularizer()
    for _ in range(step_count):
        *inputs, query_y = data.sample_batch(TASK_COUNT)
        logits, adapted = adapt_model(*inputs)
        loss = cross_entropy(logits.mT, query_y)
        if is_regularized:
            loss = loss + regularizer(adapted, initial=net)  # the added line
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    *inputs, query_y = data.sample_batch(300, "test")
    return (adapt_model(*inputs)[0].argmax(2) == query_y).float().mean().item()


if __name__ == "__main__":
    compare_accuracies(train_and_test, __doc__)
