"""What a penalty keeps of a batch's tasks until the last one: their values, or their graphs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mer_plugin._base import Regularizer
from mer_plugin._hook.gradients import attach_gradients
from mer_plugin._hook.initial_model import InitialModel
from mer_plugin._regularizer import MutualExclusivenessRegularizer
from mer_plugin._selection import ParameterSelection
from mer_plugin._tasks.inputs import (
    InitialParameters,
    Parameters,
    canonicalize_names,
    read_named,
    read_subset,
    read_tasks,
    scale_gradient,
)
from mer_plugin._torch.graph import depends_on
from mer_plugin._torch.modes import copy_values

NamedTensors = dict[str, Tensor]


class Task(NamedTuple):
    """One call of the hook."""

    learner: Parameters  # As the user passed it.
    adapted: Parameters  # Without a library's wrapper.
    embedding: Parameters | None
    initial: InitialParameters  # With the learner's own copies, if it has any.
    task_index: int
    task_count: int


class Accumulator:
    """For any regularizer's `forward`: keeps each whole task with its graph, or else nothing.

    Attributes:
        retained_indices: The tasks whose graphs the penalty needs.
        penalized: The initial tensors that the penalty trains. It is final after `compute_penalty`.
    """

    def __init__(self, regularizer: Regularizer, model: InitialModel, needs_graphs: bool) -> None:
        self.regularizer, self.model, self.needs_graphs = regularizer, model, needs_graphs
        self.retained_indices: set[int] = set()
        self.penalized: list[Tensor] = []
        self.tasks: list[NamedTensors] = []
        self.embeddings: list[NamedTensors] = []

    def add_task(self, loss: Tensor, task: Task) -> Tensor:
        """Return the loss to backpropagate for `task`."""
        if self.needs_graphs:
            self.retained_indices.add(task.task_index)
            self._store_task(read_named(task.learner, "The learner"), task)
        return loss

    def compute_penalty(self, last_task: Task) -> Tensor:
        last = read_named(last_task.learner, "The learner")
        tasks = self.tasks or [{name: tensor.detach() for name, tensor in last.items()}]
        penalty = self.model.call_regularizer(self.regularizer, tasks, self.embeddings or None)
        initial = list(self.model.parameters.tensors.values())
        self.penalized = initial if depends_on([penalty], initial) else []
        return penalty

    def _store_task(self, adapted: NamedTensors, task: Task) -> None:
        is_retained = task.task_index in self.retained_indices
        self.tasks.append(adapted if is_retained else copy_values(adapted))
        if task.embedding is not None:
            embedding = read_named(task.embedding, "The embedding")
            self.embeddings.append(embedding if is_retained else copy_values(embedding))


class _SelectedAccumulator(Accumulator):
    """Keeps only the parameters that an objective reads."""

    regularizer: MutualExclusivenessRegularizer

    def __init__(
        self,
        regularizer: MutualExclusivenessRegularizer,
        model: InitialModel,
        selection: ParameterSelection,
        first_task: NamedTensors,
    ) -> None:
        super().__init__(regularizer, model, selection.objective.needs_graphs)
        self.selection = selection
        learner_keys = dict(zip(canonicalize_names(first_task), first_task, strict=True))
        keys = (selection.matches[name].task for name in selection.get_required_names())
        self._learner_keys = {key: learner_keys[key] for key in keys}
        self.penalized = list(self._get_initial_solver(model.parameters).values())

    def _get_initial_solver(self, initial: InitialParameters) -> NamedTensors:
        return self.selection.read_initial(initial.tensors, self.selection.selection.solver)

    def _read_selected(self, task: Task) -> NamedTensors:
        learner = read_subset(task.adapted, self._learner_keys.values(), "The learner")
        try:
            return {key: learner[learner_key] for key, learner_key in self._learner_keys.items()}
        except KeyError as error:
            raise ValueError(
                f"The learner of task {task.task_index} lacks the first task's parameter {error}. "
                "Adapt all tasks from one model."
            ) from None

    def _call_objective(self, initial: InitialParameters) -> Tensor:
        self.penalized = list(self._get_initial_solver(initial).values())
        penalty: Tensor = self.regularizer(
            self.tasks, self.embeddings or None, initial=initial, selection=self.selection
        )
        return penalty


class ValueAccumulator(_SelectedAccumulator):
    """The path without graphs. Each task's loss carries the objective's term for that task."""

    def add_task(self, loss: Tensor, task: Task) -> Tensor:
        selection, adapted = self.selection, self._read_selected(task)
        if task.task_index == 0:
            initial, weight = self._get_initial_solver(task.initial), self.regularizer.weight
            self._term = selection.objective.create_task_term(initial, selection.plan, weight)
            self._term_inputs: list[Tensor] = []
            self._term_gradients: list[Tensor] = []
        elif self.regularizer.has_unused_layers:  # This task may be routed to another head.
            learners = read_tasks([task.adapted], "learners")
            self.regularizer.select_parameters(learners, self.model.parameters, loss)
        self._store_task(adapted, task)
        if self._term is None:
            return loss
        match = selection.matches[self._term.name]
        tensor, values = match.read({match.task: [adapted[match.task], self.tasks[-1][match.task]]})
        self._term_inputs.append(values)
        origin = task.initial.tensors[match.initial].to(tensor.device)
        return attach_gradients(
            loss, partial(self._get_term_gradients, task.task_index), tensor, origin
        )

    def compute_penalty(self, last_task: Task) -> Tensor:
        return self._call_objective(last_task.initial)

    def _get_term_gradients(
        self, index: int, gradient: Tensor, adapted: Tensor, initial: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self._term is not None
        if torch.is_grad_enabled():  # The second derivative needs the graph.
            result = self._term.compute_gradients(adapted[None], initial)
        else:
            if index >= len(self._term_gradients):  # Compute all pending tasks at once.
                pending = self._term_inputs[len(self._term_gradients) :]
                stacked = pending[0][None] if len(pending) == 1 else torch.stack(pending)
                self._term_gradients += self._term.compute_gradients(stacked, initial).unbind()
            result = self._term_gradients[index]
        result = result.view(initial.shape) * gradient.to(result)
        return result, -result


class GraphAccumulator(_SelectedAccumulator):
    """The path with graphs. With `pairs`, only the tasks of the sampled pairs keep theirs."""

    def add_task(self, loss: Tensor, task: Task) -> Tensor:
        if task.task_index == 0:
            self._planned_count = task.task_count
            self.retained_indices = set(range(task.task_count))
            sampler, group = self.regularizer.sampler, self.regularizer.process_group
            if sampler is not None and task.task_count > 2 and group is None:
                self.retained_indices = sampler.peek_task_indices(task.task_count)
        if task.task_index + 1 == task.task_count or task.task_count != self._planned_count:
            self.retained_indices.add(task.task_index)
        self._store_task(self._read_selected(task), task)
        return loss

    def compute_penalty(self, last_task: Task) -> Tensor:
        task_count = last_task.task_count
        retained_count = sum(index < task_count for index in self.retained_indices)
        if self._planned_count != task_count != retained_count:
            # Other pairs are drawn now, so the retained tasks carry the gradient of the rest.
            factor = task_count / retained_count
            for row in self.tasks + self.embeddings:
                row.update({name: scale_gradient(tensor, factor) for name, tensor in row.items()})
        return self._call_objective(self.model.parameters)
