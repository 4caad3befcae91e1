"""The penalty: read the tasks, select their parameters, and call the objective."""

from types import EllipsisType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mer_plugin._base import Regularizer, format_name
from mer_plugin._geometry.batch import Batch, compute_statistics
from mer_plugin._geometry.distributed import SharedProcessGroup
from mer_plugin._geometry.pairs import PairSampler
from mer_plugin._migration import migrate_state
from mer_plugin._selection import ParameterSelection, SelectionCache
from mer_plugin._tasks import checks
from mer_plugin._tasks.gradient_check import GradientCheck
from mer_plugin._tasks.inputs import (
    InitialParameters,
    Parameters,
    TaskBatch,
    TaskInputs,
    get_first_tensor,
    read_initial,
    read_tasks,
)
from mer_plugin._tasks.selection import Selection, Selector
from mer_plugin._tasks.update_buffer import UpdateBuffer
from mer_plugin._torch.modes import expects_gradient, is_traced
from mer_plugin.objectives import Absolute, Objective, _registry
from mer_plugin.objectives._base import omit_defaults

_OBJECTIVE_WITHOUT_INITIAL = Absolute()  # It has no state, so all regularizers can share it.


class MutualExclusivenessRegularizer(Regularizer):
    """A penalty that keeps a meta-learner reading its support set. In `eval()` mode it is zero.

    Example:
        ```python
        import torch
        from mer_plugin import MutualExclusivenessRegularizer

        mer = MutualExclusivenessRegularizer()
        model = torch.nn.Linear(8, 2)
        learners = [[p + 0.1 * torch.randn_like(p) for p in model.parameters()] for _ in range(4)]
        mer(learners, initial=model).backward()
        ```

    Args:
        objective: An `Objective`, or a name: `"relative"` (ours), `"head-decay"`, or the paper's
            `"distance"`, `"ratio"`, `"absolute"`, `"signed"` or `"squared"`. `None` means
            `"relative"` where a call gives `initial`, and `"absolute"` otherwise.
        weight: The factor λ on the penalty.
        solver: The parameters to compare, as one or several dotted-name prefixes or a predicate on
            the name. The default is the output layer for `"relative"` and `"head-decay"`, and
            otherwise all but the encoder.
        encoder: The parameters that serve as each task's embedding, selected like `solver`.
        pairs: The number of distinct pairs of tasks to sample in each call. The default is all.
        generator: The generator for those samples. The default is a private one, seeded with
            `torch.initial_seed()`.
        process_group: The ranks that share the meta-batch. All get the whole batch's penalty, and
            the mean of their gradients is its gradient.
        eta: The target ratio of `"absolute"`, `"signed"` and `"squared"`.
        wait: Whether `"relative"` is gated until the model memorizes; see `Relative`.
        overlap: The factor on the second term of `"relative"`; see `Relative`.
    """

    def __init__(
        self,
        objective: Objective | str | None = None,
        *,
        weight: float = 1.0,
        solver: Selector | None = None,
        encoder: Selector | None = None,
        pairs: int | None = None,
        generator: torch.Generator | None = None,
        process_group: "dist.ProcessGroup | EllipsisType | None" = ...,
        eta: float | None = None,
        wait: bool | None = None,
        overlap: float | None = None,
    ) -> None:
        super().__init__()
        checks.require_nonnegative("weight", weight)
        options = {"eta": eta, "wait": wait, "overlap": overlap}
        self._objective_arguments = {k: value for k, value in options.items() if value is not None}
        self._has_default_objective = objective is None
        self.objective = _registry.create_objective(objective, self._objective_arguments)
        self.weight, self.solver, self.encoder = weight, solver, encoder
        self.sampler = None if pairs is None else PairSampler(pairs, generator)
        self.recent, self.recent_embeddings = UpdateBuffer(), UpdateBuffer()
        self._shared_group, self._selections = SharedProcessGroup(process_group), SelectionCache()
        self._encoder_check, self._gradient_check = checks.EncoderCheck(), GradientCheck()
        self._metrics: dict[str, Tensor] = {}
        self.register_load_state_dict_pre_hook(migrate_state)  # type: ignore[no-untyped-call]

    def forward(
        self,
        tasks: TaskInputs,
        embeddings: TaskInputs | None = None,
        *,
        initial: Parameters | InitialParameters | None = None,
        selection: ParameterSelection | None = None,
    ) -> Tensor:
        """Return the weighted penalty, a float32 scalar (float64 for float64 tasks).

        Args:
            tasks: Each task's adapted parameters or summary: a sequence of modules, mappings,
                tensors or lists of tensors, or a tensor or mapping stacked on dimension 0. A
                single task is compared with those of the last few single-task calls.
            embeddings: Each task's embedding, in the same forms.
            initial: The parameters that the tasks were adapted from.
            selection: For `MERHook`, whose tasks hold only what `select_parameters` returned.
        """
        input_tasks, initial = read_tasks(tasks), read_initial(initial)
        selection = selection or self.select_parameters(input_tasks, initial)
        batch = self._create_batch(selection, input_tasks, embeddings, initial.tensors)
        penalty: Tensor = selection.objective(batch)
        penalty = (penalty if self.weight == 1 else self.weight * penalty).to(batch.tasks.dtype)
        self._metrics = {n: v.detach() for n, v in {"penalty": penalty, **batch.figures}.items()}
        is_checked = selection.objective.needs_graphs or self._gradient_check.has_passed
        if is_traced() or is_checked or not initial.tensors:
            return penalty
        adapted = get_first_tensor(input_tasks.columns[selection.matches[batch.solver[0]].task])
        return self._gradient_check(penalty, adapted, list(initial.tensors.values()))

    def select_parameters(
        self, tasks: TaskBatch, initial: InitialParameters, loss: Tensor | None = None
    ) -> ParameterSelection:
        """Return the objective and the parameters that it reads. `loss` is the first task's."""
        objective, has_initial = self.objective, len(initial.tensors) > 0
        if self._has_default_objective and objective.needs_start != has_initial:
            name = "relative" if has_initial else "absolute"
            _registry.require_arguments(name, self._objective_arguments)
            objective = _OBJECTIVE_WITHOUT_INITIAL
        if objective.needs_start and not has_initial:
            raise ValueError(
                f"The objective {objective.name!r} needs the parameters that the tasks were "
                "adapted from. Call mer(tasks, initial=model)."
            )
        return self._selections(objective, (self.solver, self.encoder), tasks, initial, loss)

    @property
    def name(self) -> str:
        # A selector such as "2", for a layer of a Sequential, would be parsed as a number.
        literals = {
            key: repr(value) if isinstance(value, str) and not value[:1].isalpha() else value
            for key, value in self.hyperparameters.items()
        }
        return format_name(self.objective.name, literals)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        pairs = self.sampler and self.sampler.pairs
        cls = MutualExclusivenessRegularizer
        selectors = omit_defaults(cls, solver=self.solver, encoder=self.encoder, pairs=pairs)
        return omit_defaults(cls, weight=self.weight) | self.objective.hyperparameters | selectors

    @property
    def has_unused_layers(self) -> bool:
        """Whether no task so far has used some layer, which may be the head of a later task."""
        return self._selections.has_unused_layers

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        return self._shared_group.group

    @property
    def selection(self) -> Selection | None:
        """The `solver` and `encoder` names in use; `None` before the first call."""
        return None if self._selections.current is None else self._selections.current.selection

    @property
    def statistics(self) -> dict[str, float]:
        """The metrics of the last call in training mode. Reading them synchronizes the device.

        Their keys depend only on the objective and on whether there are embeddings.
        """
        if not self._metrics:
            return {}
        metrics = {**self._get_objective().default_statistics, **compute_statistics(self._metrics)}
        return dict(sorted(metrics.items()))

    def __repr__(self) -> str:
        objective = self._get_objective()
        arguments = f"{objective.name}({objective.extra_repr()}), weight={self.weight}"
        return f"{type(self).__name__}({arguments}, {self.selection})"

    def _get_objective(self) -> Objective:
        """Return the objective of the last call, which by default depends on its arguments."""
        return self._selections.current.objective if self._selections.current else self.objective

    def _create_batch(
        self,
        selection: ParameterSelection,
        input_tasks: TaskBatch,
        input_embeddings: TaskInputs | None,
        all_initial: dict[str, Tensor],
    ) -> Batch:
        objective, (solver, encoder) = selection.objective, selection.selection
        names = selection.get_required_names()
        tasks = input_tasks.with_parameters(selection.read_adapted(input_tasks.columns, names))
        initial = selection.read_initial(all_initial, names)
        embeddings = (
            None if input_embeddings is None else read_tasks(input_embeddings, "embeddings")
        )
        checks.require_embeddings(
            objective.name, objective.needs_embeddings, tasks, embeddings, encoder
        )
        if self.sampler and not (objective.needs_pairs or embeddings or encoder):
            raise ValueError(
                f"pairs would be ignored: without embeddings, {objective.name!r} forms no pairs. "
                "Leave it out."
            )
        if expects_gradient():
            initial_solver = [initial[name] for name in solver if initial]
            if objective.needs_graphs:
                checks.require_task_gradient(tasks.select(solver), initial_solver, objective.name)
            else:
                checks.require_trainable(initial_solver)
        if tasks.count == 1 and self.process_group is None:
            tasks = self.recent(tasks, initial)
            embeddings = embeddings and self.recent_embeddings(embeddings, {})
        if encoder:
            self._encoder_check(embeddings := tasks.select(encoder), tasks)
        return Batch(
            tasks,
            embeddings,
            initial,
            selection.plan,
            graphs=objective.needs_graphs,
            sampler=self.sampler,
            group=self.process_group,
        )
