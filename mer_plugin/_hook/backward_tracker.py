"""Bookkeeping that turns every way to lose a batch's penalty into an error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from mer_plugin._tasks.gradient_check import UNREACHED_MESSAGE
from mer_plugin._torch import graph
from mer_plugin._torch.modes import has_values, is_capturing
from mer_plugin._torch.scalars import HostScalar

_INCOMPLETE_MESSAGE = (
    "{event} in the middle of a batch of {task_count} tasks, so its penalty is lost. Pass the "
    "loop's number of tasks as tasks=, and for a short batch set mer.tasks. After an exception, "
    "call mer.reset(). Before validation tasks, call mer.eval()."
)


@dataclass(eq=False)
class _Batch:
    """The losses of one batch that were returned, and those that await their backward pass."""

    task_count: int
    needs_graphs: bool
    size: int = 0
    pending: set[int] = field(default_factory=set)
    unreached: Sequence[Tensor] = ()  # The penalty trains these, and one must get a gradient.

    @property
    def is_full(self) -> bool:
        return self.size == self.task_count

    @property
    def has_backward(self) -> bool:
        return len(self.pending) < self.size


class _ParameterMonitor:
    """Detects an optimizer step or `zero_grad` from one small parameter."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self._parameter_version = parameter, graph.get_version(parameter)
        self._values, self._has_values = parameter.detach().clone(), has_values(parameter)
        self.record_gradient()

    @property
    def is_free_to_read(self) -> bool:
        return self._values.is_cpu

    def record_gradient(self) -> None:
        self._gradient = self.get_gradient()
        self._gradient_version = -1 if self._gradient is None else graph.get_version(self._gradient)

    def get_gradient(self) -> Tensor | None:
        return self.parameter.grad if self.parameter.is_leaf else None

    def is_gradient_edited(self) -> bool:
        if (gradient := self.get_gradient()) is None:
            return self._gradient is not None
        version = graph.get_version(gradient)
        return gradient is not self._gradient or version != self._gradient_version

    def is_gradient_cleared(self) -> bool:
        gradient = self.get_gradient()
        return self._gradient is not None and (gradient is None or not gradient.any())

    def compute_change(self) -> Tensor:
        return torch.dist(self.parameter.detach(), self._values, math.inf)

    def is_updated(self, is_suspected: bool) -> bool:
        """Compare the values, on a device only with cause, since that synchronizes it.

        The version is not enough: fused optimizers and updates through `.data` leave it unchanged.
        """
        is_suspected = is_suspected or self._parameter_version != graph.get_version(self.parameter)
        if not (self.is_free_to_read or (is_suspected and not is_capturing())):
            return False
        if not self._has_values or torch.equal(self.parameter, self._values):
            return False
        return bool(self.compute_change() > 0)  # NaN is no change.


class BackwardTracker:
    """Follows a loop's batches from the returned losses, their backward passes and the model.

    Attributes:
        has_single_backward: Whether the last batch was backpropagated in one pass.
    """

    def __init__(self) -> None:
        self.has_single_backward = False
        self._has_full_batch = self._has_early_backward = self._has_edited_gradient = False
        self.reset()

    def reset(self) -> None:
        self.batch: _Batch | None = None
        self._last_batch: _Batch | None = None
        self._started_batches: list[_Batch] = []
        self._missed_change = HostScalar()

    @property
    def is_last_batch_unused(self) -> bool:
        """Whether the last full batch has had no backward pass, as in validation."""
        return self._last_batch is not None and not self._last_batch.has_backward

    @property
    def can_defer_gradients(self) -> bool:
        """Whether the loop has shown that it fills batches, and does not edit `grad` meanwhile."""
        return self._has_full_batch and not self._has_edited_gradient

    def check_next_task(self, task_count: int) -> None:
        """Raise unless another task may be added, and drop an incomplete validation batch."""
        self._require_all_backpropagated()
        if self._missed_change.get_value() > 0:
            self._fail_incomplete("The model was recently updated", task_count)
        if (batch := self.batch) is None:
            return
        is_edited = self._monitor.is_gradient_edited()
        is_unusual = is_edited or (batch.has_backward and not self._has_early_backward)
        if self._monitor.is_updated(is_suspected=is_unusual):
            if batch.has_backward:
                event = f"The model was updated after task {batch.size},"
                self._fail_incomplete(event, batch.task_count)
            self.batch = None
            return
        if task_count <= batch.size:
            self._fail_incomplete(f"mer.tasks changed after task {batch.size},", batch.task_count)
        if is_edited and batch.has_backward:
            if not is_capturing() and self._monitor.is_gradient_cleared():
                event = f"The gradients were cleared after task {batch.size},"
                self._fail_incomplete(event, batch.task_count)
            self._has_edited_gradient = True
        batch.task_count = task_count

    def begin_batch(self, task_count: int, needs_graphs: bool, monitored: Tensor) -> None:
        """`monitored` is a small parameter that the outer optimizer trains."""
        self.batch, self._last_batch = _Batch(task_count, needs_graphs), None
        self._monitor = _ParameterMonitor(monitored)

    def add_loss(self, loss: Tensor, returned_loss: Tensor, penalized: Sequence[Tensor]) -> None:
        batch = self.batch
        assert batch is not None
        index, batch.size, batch.unreached = batch.size, batch.size + 1, penalized
        batch.pending.add(index)
        returned_loss.register_hook(partial(self._record_backward, batch, index))
        if index == 0 or batch.is_full:
            loss.register_hook(partial(self._require_returned_loss, batch, index))
        if batch.is_full:
            if index and not self._monitor.is_free_to_read:  # A later task raises the error.
                self._missed_change.start_copy(self._monitor.compute_change())
            self.batch, self._last_batch = None, batch
            self._has_full_batch, self._has_early_backward = True, batch.has_backward

    def _fail(self, message: str) -> NoReturn:
        self.reset()
        raise RuntimeError(message)

    def _fail_incomplete(self, event: str, task_count: int) -> NoReturn:
        self._fail(_INCOMPLETE_MESSAGE.format(event=event, task_count=task_count))

    def _require_returned_loss(self, batch: _Batch, index: int, _: Tensor) -> None:
        if index in batch.pending:
            self._fail(
                "The loss given to the hook was backpropagated, not the one that it returned, "
                "which holds the penalty. Write loss = mer(loss, learner)."
            )

    def _record_backward(self, batch: _Batch, index: int, _: Tensor) -> None:
        is_last = index == batch.task_count - 1
        if not batch.has_backward and batch.task_count > 1:
            # A single backward pass reaches the newest loss first.
            had_single_backward, self.has_single_backward = self.has_single_backward, is_last
            if batch.needs_graphs and had_single_backward and not is_last:
                self._fail(
                    "backward() ran before the batch was full, but earlier batches had a single "
                    "backward(). Keep to one style, and for a short batch set mer.tasks first."
                )
            self._started_batches.append(batch)
        batch.pending.discard(index)
        if is_last:
            self._require_reached(batch)
            graph.queue_after_backward(self._require_all_backpropagated)
        elif not batch.is_full:
            graph.queue_after_backward(self._monitor.record_gradient)

    def _require_reached(self, batch: _Batch) -> None:
        if not batch.unreached or any(map(graph.will_receive_gradient, batch.unreached)):
            batch.unreached = ()
        elif not graph.is_graph_retained():
            self._fail(UNREACHED_MESSAGE)

    def _require_all_backpropagated(self) -> None:
        for batch in self._started_batches:
            if batch.is_full and batch.pending:
                self._fail(
                    f"{len(batch.pending)} of a batch's {batch.task_count} losses were never "
                    "backpropagated, so its penalty is wrong. Use the loss that the hook returns, "
                    "call mer.eval() before validation tasks, and mer.reset() after an exception."
                )
        self._started_batches = [batch for batch in self._started_batches if not batch.is_full]
