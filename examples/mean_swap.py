"""MAML with `mean-swap`, on regression tasks that can be recognized from their inputs.

Each task is one sensor. Its inputs have a mean of their own, and its targets have an unrelated
offset. With a small inner learning rate, MAML memorizes the offsets of the training sensors instead
of learning to adapt, which fails on new sensors.
"""

import torch
from common import create_parser
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import mse_loss

from mer_plugin import create_regularizer

FEATURE_COUNT, SENSOR_COUNT, SHOTS, TASK_COUNT, INNER_LR = 16, 50, 10, 8, 0.005


def sample_batch(sensors: Tensor, task_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a batch of episodes. A row of `sensors` is an input mean, then a target offset."""
    selected = sensors[torch.randint(len(sensors), (task_count, 1))]
    means, offsets = selected.split([FEATURE_COUNT, 1], -1)
    signal = torch.randn(2, task_count, SHOTS, 1)
    x = torch.cat([signal, means + 0.2 * torch.randn(2, task_count, SHOTS, FEATURE_COUNT)], -1)
    y = signal.sin() + offsets
    return x[0], y[0], x[1], y[1]


def compute_query_loss(model: nn.Module, *batch: Tensor) -> Tensor:
    params = dict(model.named_parameters())

    def compute_task_loss(x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        grads = grad(lambda p: mse_loss(functional_call(model, p, x), y))(params)
        adapted = {name: p - INNER_LR * grads[name] for name, p in params.items()}
        return mse_loss(functional_call(model, adapted, query_x), query_y)

    return vmap(compute_task_loss)(*batch).mean()


def train_and_test(regularizer_name: str, step_count: int) -> float:
    """Return the mean squared error on new sensors."""
    sensors = torch.randn(SENSOR_COUNT + 300, FEATURE_COUNT + 1)
    model = nn.Sequential(nn.Linear(FEATURE_COUNT + 1, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    regularizer = create_regularizer(regularizer_name)
    for _ in range(step_count):
        batch = sample_batch(sensors[:SENSOR_COUNT], TASK_COUNT)
        batch = regularizer.transform_episode(*batch, batched=True)  # the added line
        optimizer.zero_grad()
        compute_query_loss(model, *batch).backward()
        optimizer.step()
    return compute_query_loss(model, *sample_batch(sensors[SENSOR_COUNT:], 300)).item()


if __name__ == "__main__":
    arguments = create_parser(__doc__, step_count=300).parse_args()
    for name in "plain", "mean-swap":
        torch.manual_seed(arguments.seed)
        print(f"{name}: test error {train_and_test(name, arguments.step_count):.3f}")
