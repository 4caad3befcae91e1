"""The base classes of the objectives."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from mer_plugin._geometry.batch import Batch
from mer_plugin._head.context import SelectionContext
from mer_plugin._tasks.checks import require_nonnegative


class Plan(NamedTuple):
    solver: tuple[str, ...]


class TaskTerm(NamedTuple):
    """A term of a penalty that depends on one task's update of the parameter `name`."""

    name: str
    compute_gradients: Callable[[Tensor, Tensor], Tensor]  # From stacked tasks and the initial one.


def omit_defaults(constructor: type, **arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that differ from the defaults of `constructor`."""
    parameters = signature(constructor).parameters
    return {name: value for name, value in arguments.items() if value != parameters[name].default}


class Objective(nn.Module):
    """A penalty on a meta-batch. Override `forward`, and the attributes that differ.

    Hyperparameters are arguments of `__init__`, and state goes in buffers, as in any module.

    Attributes:
        needs_graphs: Its gradient goes through the tasks. If not, they arrive detached, it works in
            first order, and it must train the initial parameters.
        needs_pairs: It reads the distances of pairs, which `pairs=` samples.
        needs_embeddings: It reads the tasks' embeddings.
        needs_start: It reads the parameters that the tasks were adapted from.
        default_statistics: The values of the metrics that some calls omit from `batch.figures`.
    """

    needs_graphs = True
    needs_pairs = True
    needs_embeddings = False
    needs_start = False
    default_statistics: ClassVar[Mapping[str, float]] = {}

    def forward(self, batch: Batch) -> Tensor:
        """Return the unweighted penalty, a scalar."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The arguments of `__init__` that differ from their defaults."""
        return {}

    def create_plan(self, context: SelectionContext) -> Any:
        """Return `batch.plan`, which is cached: the names `solver`, and any other fields."""
        return Plan(context.solver)

    def get_extra_names(self, plan: Any) -> tuple[str, ...]:
        """Return the names beyond the solver that the next batch must hold."""
        return ()

    def create_task_term(
        self, initial: Mapping[str, Tensor], plan: Any, weight: float
    ) -> TaskTerm | None:
        """Return `weight` times the term, if any, whose mean over tasks `forward` adds.

        A hook adds its gradient to each task's loss, and so needs to retain no graph for it.
        """
        return None


class TargetRatioObjective(Objective):
    """An objective that aims for a ratio of the solvers' distance to the embeddings'.

    Args:
        eta: That ratio, η.
    """

    needs_embeddings = True

    def __init__(self, eta: float = 1.0) -> None:
        super().__init__()
        require_nonnegative("eta", eta)
        self.eta = eta

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return omit_defaults(TargetRatioObjective, eta=self.eta)

    def extra_repr(self) -> str:
        return f"eta={self.eta}"
