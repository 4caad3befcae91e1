"""Meta-learners: from a batch of episodes to query predictions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mer_plugin._episodes import Episode
from mer_plugin.experiments.models.networks import PARTS, Edit, Network, expand_parameters

AdaptedModel = Callable[[Tensor, Edit | None], Tensor]
"""The adapted models of a batch, as a function of their inputs."""


class ForwardOptions(NamedTuple):
    """How a method changes one forward pass of MAML."""

    initial: dict[str, Tensor]  # replaces these initial parameters
    lr_factor: float = 1.0
    adapts: bool = True
    adapts_encoder: bool = True
    create_head: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None  # from support features
    edit_support: Edit | None = None
    predict_queries: Callable[[AdaptedModel], tuple[Tensor, Tensor]] | None = None  # with targets


class ForwardOutput(NamedTuple):
    """What the loss and the penalties need of one forward pass over a batch."""

    output: Tensor
    targets: Tensor
    adapted: dict[str, Tensor]  # stacked on dimension 0: parameters, or a summary
    support_output: Tensor  # before adaptation
    embeddings: Tensor
    predict_shared_queries: Callable[[], Tensor]  # every task's output for the first task's queries


def compute_task_losses(output: Tensor, targets: Tensor, has_soft_labels: bool = False) -> Tensor:
    """Return each task's cross-entropy for class indices or soft labels, or else its MSE."""
    if targets.is_floating_point() and not has_soft_labels:
        return (output - targets).square().mean((1, 2))
    losses = F.cross_entropy(output.flatten(0, 1), targets.flatten(0, 1), reduction="none")
    return losses.view(len(output), -1).mean(1)


class Learner(nn.Module):
    def forward(
        self, batch: Episode, steps: int, options: ForwardOptions | None = None
    ) -> ForwardOutput:
        raise NotImplementedError


class MAML(Learner):
    """Second-order MAML (Finn et al. 2017); with `head_only`, ANIL (Raghu et al. 2020)."""

    def __init__(self, network: Network, inner_lr: float, *, head_only: bool = False) -> None:
        super().__init__()
        self.network, self.inner_lr, self.head_only = network, inner_lr, head_only
        self.is_first_order = False
        self.initial = network.get_adaptable_parameters()

    def forward(
        self, batch: Episode, steps: int, options: ForwardOptions | None = None
    ) -> ForwardOutput:
        options = options or ForwardOptions({})
        fixed_count = 2 if self.head_only else 0 if options.adapts_encoder else 1
        fixed_parts, adapted_parts = PARTS[:fixed_count], PARTS[fixed_count:]
        parameters = expand_parameters({**self.initial, **options.initial}, len(batch.support_x))
        support = self.network(batch.support_x, parameters, fixed_parts, options.edit_support)
        if options.create_head:
            head = options.create_head(
                self.network(support, parameters, adapted_parts[:-1], options.edit_support)
            )
            # Through these views, an inner gradient stops short of how the head was made.
            parameters = {name: value.view_as(value) for name, value in parameters.items()}
            parameters["head.weight"], parameters["head.bias"] = head
        names = [name for name in parameters if name.startswith(adapted_parts)]
        is_training = torch.is_grad_enabled()
        inner_lr, outputs = self.inner_lr * options.lr_factor, []
        for _ in range(steps * options.adapts):
            if not is_training:
                parameters |= {name: parameters[name].detach().requires_grad_() for name in names}
            with torch.enable_grad():
                outputs.append(
                    self.network(support, parameters, adapted_parts, options.edit_support)
                )
                loss = compute_task_losses(outputs[-1], batch.support_y).sum()
            inputs = [parameters[name] for name in names]
            create_graph = is_training and not self.is_first_order
            gradients = torch.autograd.grad(loss, inputs, create_graph=create_graph)
            for name, gradient in zip(names, gradients, strict=True):
                parameters[name] = parameters[name].add(gradient, alpha=-inner_lr)

        def predict(x: Tensor, edit: Edit | None = None) -> Tensor:
            output: Tensor = self.network(x, parameters, PARTS, edit)
            return output

        output, targets = (
            options.predict_queries(predict)
            if options.predict_queries
            else (predict(batch.query_x), batch.query_y)
        )
        return ForwardOutput(
            output,
            targets,
            parameters,
            outputs[0] if outputs else output,
            batch.support_x,
            lambda: predict(batch.query_x[:1].expand_as(batch.query_x)),
        )


class MANN(Learner):
    """The paper's black-box model: two convolutions, then LSTMs of 128 and of `ways` units."""

    def __init__(self, channels: int, ways: int) -> None:
        super().__init__()
        blocks = [
            layer
            for inputs, outputs in ((channels, 8), (8, 16))
            for layer in (
                nn.Conv2d(inputs, outputs, 3, padding=1),
                nn.BatchNorm2d(outputs, track_running_stats=False),
                nn.MaxPool2d(2),
                nn.ReLU(),
            )
        ]
        self.encoder = nn.Sequential(*blocks, nn.Flatten())
        self.memory = nn.LSTM(16 * 7 * 7 + ways, 128, batch_first=True)
        self.head = nn.LSTM(128, ways, batch_first=True)

    def forward(
        self, batch: Episode, steps: int, options: ForwardOptions | None = None
    ) -> ForwardOutput:
        ways, shots, queries = (
            self.head.hidden_size,
            batch.support_x.shape[1],
            batch.query_x.shape[1],
        )
        images = torch.cat([batch.support_x, batch.query_x], 1).movedim(-1, 2)
        # With channels last, the CPU's batch norm rounds its sums: gradients are off by percents.
        images = images.clone(memory_format=torch.contiguous_format)
        latents = self.encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        support, query = latents[:, :shots], latents[:, shots:]
        hidden, state = self.memory(torch.cat([support, F.one_hot(batch.support_y, ways)], -1))
        support_output, head_state = self.head(hidden)

        # Each query continues from the support set alone, so that their order tells nothing.
        def repeat_for_queries(parts: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
            return tuple(part.repeat_interleave(queries, 1) for part in parts)

        def predict(query: Tensor) -> Tensor:
            tokens = F.pad(query, (0, ways)).flatten(0, 1)[:, None]
            hidden, _ = self.memory(tokens, repeat_for_queries(state))
            output: Tensor = self.head(hidden, repeat_for_queries(head_state))[0]
            return output.view(-1, queries, ways)

        return ForwardOutput(
            predict(query),
            batch.query_y,
            {"summary": state[0][0]},
            support_output,
            support.mean(1),
            lambda: predict(query[:1].expand_as(query)),
        )
