"""Collect a batch's tasks one by one, and pass them to the regularizer."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from mer_plugin._base import Regularizer
from mer_plugin._geometry import distributed
from mer_plugin._hook import accumulators
from mer_plugin._hook.accumulators import Accumulator, Task
from mer_plugin._hook.backward_tracker import BackwardTracker
from mer_plugin._hook.gradients import RetainedGraphs, attach_gradients
from mer_plugin._hook.initial_model import InitialModel
from mer_plugin._isolation import clone_state
from mer_plugin._regularizer import MutualExclusivenessRegularizer
from mer_plugin._tasks.checks import require_trainable
from mer_plugin._tasks.inputs import InitialParameters, Parameters, read_named, read_tasks
from mer_plugin._torch.graph import depends_on
from mer_plugin._torch.modes import is_transformed
from mer_plugin.regularizers import Composite


class MERHook:
    """Adds a regularizer's penalty to the losses of a loop that handles one task at a time.

    Each returned loss has the value of the given one. Over a batch, they give the gradient of
    `sum(losses) + tasks * penalty`. Calls in `eval()` mode or under `torch.no_grad()` return the
    loss and do not count, and a batch that is never backpropagated has no side effects.

    Args:
        model: The model that every task is adapted from, or its parameters.
        tasks: The number of tasks in a batch, on this rank. Assign to `tasks` for a shorter batch.
        regularizer: Any `Regularizer`. The default is a `MutualExclusivenessRegularizer`.
        arguments: The arguments of that default.

    Raises:
        RuntimeError: A batch was cut short, or a returned loss was not backpropagated with the
            others. The hook then begins a new batch.
    """

    cut_off_remedy = (
        "Compute them from the model's parameters, with no detach or deepcopy. Where they must be "
        "copies, as in Reptile, call regularizer(learners, initial=model).backward() instead"
    )

    def __init__(
        self,
        model: Parameters,
        tasks: int = 32,
        regularizer: Regularizer | None = None,
        **arguments: Any,
    ) -> None:
        if regularizer is not None and arguments:
            raise ValueError(
                f"{', '.join(arguments)} would be ignored beside a regularizer. Pass it there."
            )
        if not isinstance(tasks, int) or tasks < 1:
            raise ValueError(f"tasks is {tasks!r}. Pass the number of tasks in an optimizer step.")
        if not isinstance(regularizer, Regularizer | None):
            raise TypeError(
                f"regularizer is {regularizer!r}. Pass a Regularizer, as from create_regularizer."
            )
        self.regularizer = regularizer or MutualExclusivenessRegularizer(**arguments)
        self.tasks = tasks
        self._model = InitialModel(model, self.unwrap)
        self._tracker = BackwardTracker()
        self._saved_states: dict[str, dict[str, Any]] = {}  # From before the last penalty, by part.
        self.reset()

    def __call__(
        self, loss: Tensor, learner: Parameters, embedding: Parameters | None = None
    ) -> Tensor:
        """Return the loss to backpropagate in place of `loss`.

        Args:
            loss: This task's query loss, a scalar.
            learner: This task's adapted module or parameters.
            embedding: This task's embedding, if the objective needs one.
        """
        if not (torch.is_grad_enabled() and self.training):
            return loss
        if self._tracker.batch is None and not _has_penalty(self.regularizer):
            return self._count_task(loss)
        if is_transformed():
            raise RuntimeError(
                "MERHook cannot count tasks inside torch.func transforms. Return the adapted "
                "parameters from vmap and pass them to MutualExclusivenessRegularizer."
            )
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                "The hook's first argument must be one task's loss, a scalar with a gradient. "
                "Call mer(loss, learner), and for validation tasks mer.eval() first."
            )
        try:
            return self._add_task(loss, learner, embedding)
        except BaseException:
            self.reset()
            raise

    @property
    def training(self) -> bool:
        return self.regularizer.training

    @property
    def statistics(self) -> dict[str, float]:
        """The regularizer's metrics for the last full batch."""
        return self.regularizer.statistics

    def train(self, mode: bool = True) -> Self:
        """Count tasks, or with `False` return their losses unchanged."""
        self.regularizer.train(mode)
        return self

    def eval(self) -> Self:
        """Return losses unchanged, as for validation."""
        return self.train(False)

    def state_dict(self) -> dict[str, Any]:
        """Return the regularizer's state after the last batch that was backpropagated."""
        state = self.regularizer.state_dict()
        for prefix, saved in (
            self._saved_states.items() if self._tracker.is_last_batch_unused else ()
        ):
            state = {
                key: value for key, value in state.items() if not key.startswith(prefix)
            } | saved
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load the state of a hook or a regularizer, and discard an incomplete batch."""
        self.reset()
        return self.regularizer.load_state_dict(state_dict, strict)

    def reset(self) -> None:
        """Discard an incomplete batch."""
        self._tracker.reset()
        self._accumulators: dict[str, Accumulator] = {}  # By the part's prefix in `state_dict`.
        self._graphs, self._task_index = RetainedGraphs(), 0

    def unwrap(self, model: Any) -> Any:
        """For adapters: the part of a library's model or learner that is adapted."""
        return model

    def copies(self, learner: Any) -> Mapping[str, Tensor]:
        """For adapters: the learner's own differentiable copies of the initial parameters."""
        return {}

    def __repr__(self) -> str:
        return f"MERHook(tasks={self.tasks}, {self.regularizer})"

    def _count_task(self, loss: Tensor) -> Tensor:
        """Without a penalty, `forward` only checks that the loop calls the other methods."""
        self._task_index += 1
        if self._task_index >= self.tasks:
            self._task_index = 0
            self.regularizer([loss], initial=self._model.source)
        return loss

    def _add_task(self, loss: Tensor, learner: Parameters, embedding: Parameters | None) -> Tensor:
        tracker, adapted = self._tracker, self.unwrap(learner)
        tracker.check_next_task(self.tasks)
        if tracker.batch is None:
            self._begin_batch(loss, adapted)
        initial = self._model.parameters
        if copies := self.copies(learner):
            initial = InitialParameters(initial.tensors | dict(copies), initial.module)
        task = Task(learner, adapted, embedding, initial, self._task_index, self.tasks)
        self._task_index += 1

        result, parts = loss, list(self._accumulators.values())
        penalized: list[Tensor] = []
        for part in parts:
            result = part.add_task(result, task)
        if self._task_index == self.tasks:
            result = self._end_batch(result, task)
            penalized = [t for part in parts for t in part.penalized if t.requires_grad]
        elif not tracker.has_single_backward and any(
            task.task_index in p.retained_indices for p in parts
        ):
            is_deferred = tracker.can_defer_gradients
            stops = read_named(adapted, "The learner").values() if is_deferred else ()
            result = self._graphs.retain_graph(result, stops)
        result = loss.clone() if result is loss else result
        tracker.add_loss(loss, result, penalized)
        return result

    def _begin_batch(self, loss: Tensor, adapted: Parameters) -> None:
        if self._tracker.is_last_batch_unused:
            self.regularizer.load_state_dict(self.state_dict())
        self._model.reload_parameters(self.unwrap(self._model.source))
        trainable = [t for t in self._model.parameters.tensors.values() if t.requires_grad]
        require_trainable(trainable)
        self._graphs, self._task_index = RetainedGraphs(), 0
        self._accumulators = {
            prefix: self._create_accumulator(part, loss, adapted)
            for prefix, part in _get_parts(self.regularizer).items()
        }
        parts = self._accumulators.values()
        # The optimizer must train what a penalty reads. Without one, the head may be held at zero.
        candidates = [t for part in parts for t in part.penalized if t.requires_grad][-2:]
        monitored = min(candidates or trainable[:2], key=Tensor.numel)
        self._tracker.begin_batch(self.tasks, any(part.needs_graphs for part in parts), monitored)

    def _create_accumulator(
        self, part: Regularizer, loss: Tensor, adapted: Parameters
    ) -> Accumulator:
        if not (part.needs_graphs and _has_penalty(part)):
            return Accumulator(part, self._model, needs_graphs=False)
        learner, initial = read_named(adapted, "The learner"), self._model.parameters
        if set(learner.values()) <= set(initial.tensors.values()):
            raise ValueError(
                "The learner holds the model's own parameters. Pass the adapted learner, "
                "after its inner loop and before the model is restored."
            )
        if type(part).forward is not MutualExclusivenessRegularizer.forward:
            self._require_connected(learner.values(), initial.tensors.values())
            return Accumulator(part, self._model, needs_graphs=True)
        part = cast(MutualExclusivenessRegularizer, part)
        selection = part.select_parameters(read_tasks([learner], "learners"), initial, loss)
        is_graph_path = selection.objective.needs_graphs
        path = accumulators.GraphAccumulator if is_graph_path else accumulators.ValueAccumulator
        accumulator = path(part, self._model, selection, learner)
        require_trainable(accumulator.penalized)
        self._require_connected(reversed(learner.values()), accumulator.penalized)
        return accumulator

    def _require_connected(self, adapted: Iterable[Tensor], initial: Iterable[Tensor]) -> None:
        if not depends_on(adapted, initial):
            raise ValueError(
                "The adapted parameters are cut off from the model, which would get no gradient "
                f"from the tasks. {self.cut_off_remedy}."
            )

    def _end_batch(self, loss: Tensor, last_task: Task) -> Tensor:
        """Attach each penalty times the number of tasks, since the loop sums or averages those."""
        parts, self._accumulators = self._accumulators, {}
        self._saved_states = {
            prefix: _save_state(part.regularizer, prefix)
            for prefix, part in parts.items()
            if _has_penalty(part.regularizer)
        }
        for part in parts.values():
            penalty = part.compute_penalty(last_task)
            factor: Tensor | float = self.tasks
            if (group := getattr(part.regularizer, "process_group", None)) is not None:
                factor = (
                    distributed.sum_over_ranks(penalty.new_full((), self.tasks), group)
                    / group.size()
                )
            loss = attach_gradients(loss, partial(_scale_gradient, factor), penalty)
        graphs, self._graphs = self._graphs, RetainedGraphs()
        return graphs.attach_pending(loss)


def _get_parts(regularizer: Regularizer, prefix: str = "") -> dict[str, Regularizer]:
    """Return the regularizers in a nested `Composite`, by their prefix in `state_dict`."""
    if type(regularizer).forward is not Composite.forward:
        return {prefix: regularizer}
    return {
        key: leaf
        for index, part in enumerate(cast(Composite, regularizer).parts)
        for key, leaf in _get_parts(part, f"{prefix}parts.{index}.").items()
    }


def _has_penalty(regularizer: Regularizer) -> bool:
    parts = _get_parts(regularizer).values()
    return any(part.training and type(part).forward is not Regularizer.forward for part in parts)


def _save_state(part: Regularizer, prefix: str) -> dict[str, Any]:
    """Copy what a call of `forward` may change. Parameters belong to the optimizer."""
    state = part.state_dict(prefix=prefix, keep_vars=True)
    return {
        k: v.detach() if isinstance(v, nn.Parameter) else clone_state(v) for k, v in state.items()
    }


def _scale_gradient(factor: Tensor | float, gradient: Tensor, penalty: Tensor) -> list[Tensor]:
    return [gradient.to(penalty).reshape(penalty.shape) * factor]
