"""One meta-batch across ranks: torchrun --nproc-per-node 2 examples/distributed_maml.py"""

import torch
import torch.distributed as dist
from common import FewShotData, create_layers, parse_image_arguments, print_accuracy
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from mer_plugin import MutualExclusivenessRegularizer

TASKS_PER_RANK = 4


class MAML(nn.Module):
    """The whole outer loss is in `forward`, where DDP can see it."""

    def __init__(self, net: nn.Module, is_regularized: bool) -> None:
        super().__init__()
        self.net, self.is_regularized = net, is_regularized
        self.regularizer = MutualExclusivenessRegularizer(process_group=dist.group.WORLD)

    def adapt_model(
        self, support_x: Tensor, support_y: Tensor, query_x: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        params = dict(self.net.named_parameters())
        loss = cross_entropy(self.net(support_x), support_y)
        grads = torch.autograd.grad(loss, list(params.values()), create_graph=True)
        adapted = {name: p - 0.1 * g for (name, p), g in zip(params.items(), grads, strict=True)}
        return functional_call(self.net, adapted, query_x), adapted

    def forward(
        self, support_x: Tensor, support_y: Tensor, query_x: Tensor, query_y: Tensor
    ) -> Tensor:
        logits, learners = zip(*map(self.adapt_model, support_x, support_y, query_x), strict=True)
        loss = cross_entropy(torch.cat(logits), query_y.flatten())
        if self.is_regularized:
            loss = loss + self.regularizer(learners, initial=self.net)  # the added line
        return loss


def train_and_test(data: FewShotData, step_count: int, is_regularized: bool) -> float:
    maml = MAML(nn.Sequential(*create_layers(data.channel_count)), is_regularized)
    model = nn.parallel.DistributedDataParallel(maml)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(step_count):
        optimizer.zero_grad()
        model(*data.sample_batch(TASKS_PER_RANK)).backward()
        optimizer.step()
    is_correct = [
        maml.adapt_model(*task[:3])[0].argmax(1) == task[3]
        for task in data.sample_tasks(300, "test")
    ]
    return torch.cat(is_correct).float().mean().item()


if __name__ == "__main__":
    arguments = parse_image_arguments(__doc__, step_count=300)
    dist.init_process_group("gloo")
    for is_regularized in False, True:
        torch.manual_seed(arguments.seed)
        data = FewShotData(arguments.data, arguments.seed + dist.get_rank())
        accuracy = train_and_test(data, arguments.step_count, is_regularized)
        if dist.get_rank() == 0:
            print_accuracy(is_regularized, accuracy)
    dist.destroy_process_group()
