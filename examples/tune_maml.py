"""Select a regularizer for MAML on validation classes, and test the selected model."""

from collections.abc import Generator

import torch
from common import FewShotData, create_layers, parse_image_arguments
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from mer_plugin import Regularizer, tune

TASK_COUNT, INNER_LR, VALIDATION_COUNT = 8, 0.1, 10


def adapt_batch(model: nn.Module, *batch: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Return query logits and adapted parameters for `support_x`, `support_y` and `query_x`."""
    params = dict(model.named_parameters())

    def adapt_task(x: Tensor, y: Tensor, query_x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        grads = grad(lambda p: cross_entropy(functional_call(model, p, x), y))(params)
        adapted = {name: p - INNER_LR * grads[name] for name, p in params.items()}
        return functional_call(model, adapted, query_x), adapted

    return vmap(adapt_task)(*batch)


def compute_accuracy(model: nn.Module, batch: tuple[Tensor, ...]) -> float:
    return (adapt_batch(model, *batch[:3])[0].argmax(2) == batch[3]).float().mean().item()


def train_model(regularizer: Regularizer) -> Generator[float, None, nn.Module]:
    data = FewShotData(arguments.data, arguments.seed)
    validation_batch = data.sample_batch(100, "validation")
    model = nn.Sequential(*create_layers(data.channel_count))
    model[-1] = regularizer.prepare_head(model[-1], inner_lr=INNER_LR)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(VALIDATION_COUNT):
        for _ in range(max(1, arguments.step_count // VALIDATION_COUNT)):
            batch = data.sample_batch(TASK_COUNT)
            *inputs, query_y = regularizer.transform_episode(*batch, batched=True)
            logits, adapted = adapt_batch(model, *inputs)
            loss = cross_entropy(logits.mT, query_y) + regularizer(adapted, initial=model)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield compute_accuracy(model, validation_batch)
    return model


if __name__ == "__main__":
    arguments = parse_image_arguments(__doc__, step_count=300)
    trial = tune(train_model, problem_type="classification", maximize=True, seeds=[arguments.seed])
    print(trial)
    test_batch = FewShotData(arguments.data, arguments.seed).sample_batch(300, "test")
    print(f"{trial.best_name}: test accuracy {compute_accuracy(trial.best_result, test_batch):.1%}")
