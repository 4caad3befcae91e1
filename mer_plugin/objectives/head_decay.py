"""Weight decay on the initial output layer."""

import torch
from torch import Tensor

from mer_plugin._geometry.batch import Batch
from mer_plugin._head.context import SelectionContext
from mer_plugin._head.output_layer import find_output_layer
from mer_plugin.objectives._base import Objective, Plan


class HeadDecay(Objective):
    """The squared L2 norm of the initial output layer's weight and bias."""

    needs_graphs = False
    needs_pairs = False
    needs_start = True

    @property
    def name(self) -> str:
        return "head-decay"

    def create_plan(self, context: SelectionContext) -> Plan:
        return Plan(find_output_layer(context).names)

    def forward(self, batch: Batch) -> Tensor:
        head = torch.cat([batch.start[name].flatten() for name in batch.solver])
        head = head.to(batch.tasks.dtype)
        batch.figures["length"] = torch.linalg.vector_norm(head.detach())
        return head.dot(head)
