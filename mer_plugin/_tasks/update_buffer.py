"""The updates of recent single-task batches, which give the next one tasks to be compared with."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mer_plugin._tasks.inputs import BatchedParameter, TaskBatch, scale_gradient
from mer_plugin._torch.graph import has_gradient_path
from mer_plugin._torch.modes import is_transformed
from mer_plugin._torch.state import Stateful

_CAPACITY = 7  # With the new task, that makes a usual batch of 8.


class UpdateBuffer(Stateful):
    """Stores tasks as differences from the initial parameters, so that they move with the model."""

    def forward(self, task: TaskBatch, initial: Mapping[str, Tensor]) -> TaskBatch:
        """Return `task` followed by the stored tasks. It carries the gradient of them all."""
        adapted = {name: column[0] for name, column in task.columns.items()}
        stored = self.tensors
        if any(
            name not in stored or stored[name].shape[1:] != task.shapes[name] for name in adapted
        ):
            stored = {name: tensor.detach()[None][:0] for name, tensor in adapted.items()}
        columns: dict[str, BatchedParameter] = {}
        updates = {}
        for name, tensor in adapted.items():
            origin = initial[name] if name in initial else torch.zeros_like(tensor)
            if name in initial and not has_gradient_path(tensor, origin):
                tensor, origin = tensor.detach(), origin.detach()
            origin, earlier = origin.to(tensor), stored[name].to(tensor)
            update = scale_gradient(tensor - origin, len(earlier) + 1)[None]
            columns[name] = origin + torch.cat([update, earlier])
            finite_update = update.detach().nan_to_num(0, 0, 0)
            updates[name] = torch.cat([finite_update, earlier[: _CAPACITY - 1]])
        if torch.is_grad_enabled() and not self.store_tensors(updates) and is_transformed():
            raise ValueError(
                "Inside vmap the regularizer sees one task, and the penalty compares two or "
                "more. Return the adapted parameters from vmap, and call it outside."
            )
        return TaskBatch(columns, len(earlier) + 1, task.module)
