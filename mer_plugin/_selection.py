"""Select the parameters that the penalty reads, once for each layout of the tasks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mer_plugin._head.context import GraphEvidence, SelectionContext
from mer_plugin._head.output_layer import uses_any
from mer_plugin._tasks.alignment import ParameterMatch, match_parameters
from mer_plugin._tasks.checks import is_differentiated, require_separate_tensors
from mer_plugin._tasks.inputs import BatchedParameter, InitialParameters, TaskBatch
from mer_plugin._tasks.selection import Selection, Selector, select_parameters
from mer_plugin.objectives import Objective


class ParameterSelection(NamedTuple):
    """The selected parameters, their keys in the inputs, and the objective's plan for them."""

    objective: Objective
    selection: Selection
    matches: dict[str, ParameterMatch]
    plan: Any

    def get_required_names(self) -> tuple[str, ...]:
        """The parameters that the next batch must hold."""
        return (
            self.selection.solver
            + self.selection.encoder
            + self.objective.get_extra_names(self.plan)
        )

    def read_adapted(
        self, columns: Mapping[str, BatchedParameter], names: Iterable[str]
    ) -> dict[str, BatchedParameter]:
        return {name: self.matches[name].read(columns) for name in names}

    def read_initial(
        self, initial: Mapping[str, Tensor], names: Iterable[str]
    ) -> dict[str, Tensor]:
        return {name: initial[self.matches[name].initial] for name in names} if initial else {}


class SelectionCache:
    """Keeps the last selection until the layout changes or a call brings new evidence."""

    def __init__(self) -> None:
        self.current: ParameterSelection | None = None
        self._layout: object = None
        self._has_seen_graph = False
        self._evidence = GraphEvidence()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SelectionCache, ()  # A copy starts empty.

    @property
    def has_unused_layers(self) -> bool:
        """Whether no task so far has used some layer, which may be the head of another task."""
        return bool(self._evidence.unused_names)

    def __call__(
        self,
        objective: Objective,
        selectors: tuple[Selector | None, Selector | None],
        tasks: TaskBatch,
        initial: InitialParameters,
        loss: Tensor | None,
    ) -> ParameterSelection:
        layout = (
            selectors,
            list(tasks.shapes.items()),
            [(name, each.shape, each.requires_grad) for name, each in initial.tensors.items()],
        )
        if (
            self.current is None
            or self.current.objective is not objective
            or layout != self._layout
        ):
            evidence = GraphEvidence()
        elif self._has_new_evidence(self.current, tasks, loss):
            evidence = self._evidence
        else:
            return self.current
        self._layout = None  # It stays so after an error, and after a validation call.
        self.current = _select(objective, selectors, tasks, initial, loss, evidence)
        self._evidence, self._has_seen_graph = evidence, _has_graph(tasks, loss)
        self._layout = layout if torch.is_grad_enabled() else None
        return self.current

    def _has_new_evidence(
        self, current: ParameterSelection, tasks: TaskBatch, loss: Tensor | None
    ) -> bool:
        if not self._has_seen_graph:
            solver = tasks.select(current.matches[name].task for name in current.selection.solver)
            return _has_graph(solver, loss)
        if not self.has_unused_layers or torch.compiler.is_compiling():
            return False
        unused = tasks.select(current.matches[name].task for name in self._evidence.unused_names)
        return uses_any(unused.get_tensors(), loss)


def _has_graph(tasks: TaskBatch, loss: Tensor | None) -> bool:
    return loss is not None or (not torch.compiler.is_compiling() and is_differentiated(tasks))


def _select(
    objective: Objective,
    selectors: tuple[Selector | None, Selector | None],
    tasks: TaskBatch,
    initial: InitialParameters,
    loss: Tensor | None,
    evidence: GraphEvidence,
) -> ParameterSelection:
    """This may read values and traverse the graph."""
    matches = match_parameters(tasks, *initial)
    solver, encoder = select_parameters(matches, *selectors)
    names = {match.initial: name for name, match in matches.items()}
    initial_tensors = {names.get(key, key): tensor for key, tensor in initial.tensors.items()}
    adapted = [
        {name: row[match.task] for name, match in matches.items()} for row in tasks.get_rows()
    ]
    if initial_tensors:
        require_separate_tensors(adapted, initial_tensors)
    columns = {name: match.read(tasks.columns) for name, match in matches.items()}
    module = tasks.module if initial.module is None else initial.module
    context = SelectionContext(
        TaskBatch(columns, tasks.count, module),
        adapted,
        initial_tensors,
        solver,
        selectors[0] is not None,
        loss,
        evidence,
    )
    plan = objective.create_plan(context)
    return ParameterSelection(objective, Selection(plan.solver, encoder), matches, plan)
