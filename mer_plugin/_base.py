"""The base class of all regularizers."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mer_plugin._tasks.inputs import InitialParameters, Parameters, TaskInputs, read_tasks
from mer_plugin._torch.modes import expects_gradient

USAGE_LINES = {
    "prepare_head": "model.head = regularizer.prepare_head(model.head, inner_lr=inner_lr)",
    "transform_episode": (
        "support_x, support_y, query_x, query_y = "
        "regularizer.transform_episode(support_x, support_y, query_x, query_y)"
    ),
    "forward": "loss = loss + regularizer(learners, initial=model)",
}
"""The three methods of a regularizer, each with the line of a training loop that calls it."""

# After this many training calls of a method, a required method that was never called is an error.
# A loop calls `forward` once a batch, but may call `transform_episode` for each task of the batch.
_MAX_CALL_COUNTS = {"forward": 10, "transform_episode": 512}


class Regularizer(nn.Module):
    """A change to meta-training that keeps the learner dependent on its support set.

    A subclass overrides one or more of `prepare_head`, `transform_episode` and `forward`. The
    others do nothing, so one loop that calls all three works with every regularizer, and
    `Regularizer()` itself is unregularized training. In `eval()` mode, `transform_episode` returns
    its arguments and `forward` returns zero, whether or not they are overridden.

    Attributes:
        needs_graphs: Whether `forward` reads the tasks. If not, `MERHook` keeps neither their
            graphs nor copies of them, and passes only the last task, detached.

    Raises:
        RuntimeError: The loop keeps calling other methods, and never one that is overridden.
    """

    registered_name: ClassVar[str] = "plain"
    needs_graphs: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.registered_name = vars(cls).get("registered_name", cls.__name__)
        for method_name in USAGE_LINES.keys() & vars(cls).keys():
            setattr(cls, method_name, _wrap_override(method_name, vars(cls)[method_name]))

    def __init__(self) -> None:
        super().__init__()
        self._is_called = dict.fromkeys(USAGE_LINES, False)
        self._call_counts = dict.fromkeys(_MAX_CALL_COUNTS, 0)

    def prepare_head(self, head: nn.Module, *, inner_lr: float, inner_steps: int = 1) -> nn.Module:
        """Return the output layer to use in place of `head`. Its parameters keep their names.

        Args:
            head: The model's output layer.
            inner_lr: The learning rate of the inner loop.
            inner_steps: The number of inner steps in training.
        """
        self._is_called["prepare_head"] = True
        return head

    def transform_episode(
        self, support_x: Any, support_y: Any, query_x: Any, query_y: Any, *, batched: bool = False
    ) -> tuple[Any, Any, Any, Any]:
        """Return the episode to train on. Arguments that are not read may be of any type.

        Args:
            support_x: The support inputs.
            support_y: The support labels.
            query_x: The query inputs.
            query_y: The query labels.
            batched: Whether dimension 0 counts tasks. Otherwise it counts one task's examples.
        """
        self._record_inherited_call("transform_episode")
        return support_x, support_y, query_x, query_y

    def forward(
        self,
        tasks: TaskInputs,
        embeddings: TaskInputs | None = None,
        *,
        initial: Parameters | InitialParameters | None = None,
    ) -> Tensor:
        """Return the penalty, a scalar to add to the mean query loss.

        Args:
            tasks: Each task's adapted model or parameters.
            embeddings: Each task's embedding, for a penalty that needs one.
            initial: The model that the tasks were adapted from.
        """
        self._record_inherited_call("forward")
        # The zero takes its dtype and device from the first task, and the others may be anything.
        batch = read_tasks(tasks[:1] if isinstance(tasks, Sequence) else tasks)
        zero = torch.zeros((), dtype=batch.dtype, device=batch.device)
        return zero.requires_grad_() if self.training and expects_gradient() else zero

    @property
    def name(self) -> str:
        """The name with its hyperparameters, from which `create_regularizer` builds it again."""
        return format_name(self.registered_name, self.hyperparameters)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The constructor's arguments that `name` includes. `None` stands for a default."""
        return {}

    @property
    def required_methods(self) -> frozenset[str]:
        """The names of the methods that a loop must call for this regularizer to take effect."""
        overrides = (n for n in USAGE_LINES if getattr(type(self), n) is not vars(Regularizer)[n])
        return frozenset(overrides)

    @property
    def called_methods(self) -> frozenset[str]:
        """The names of the methods that were called so far, apart from calls in `eval()` mode."""
        return frozenset(name for name, is_called in self._is_called.items() if is_called)

    @property
    def statistics(self) -> dict[str, float]:
        """Metrics of the last penalty, to log."""
        return {}

    def extra_repr(self) -> str:
        return self.name

    def _record_inherited_call(self, method_name: str) -> None:
        if not self.training:
            return
        self._is_called[method_name] = True
        # The count stops at its limit, so that later calls cost one comparison.
        limit = _MAX_CALL_COUNTS[method_name]
        if torch.compiler.is_compiling() or self._call_counts[method_name] > limit:
            return
        if self._call_counts[method_name] == limit:
            for missing_name in sorted(self.required_methods - self.called_methods):
                raise RuntimeError(
                    f"The regularizer {self.name!r} has no effect, because the loop called its "
                    f"{method_name}() {limit} times and never its {missing_name}(). "
                    f"Add this line: {USAGE_LINES[missing_name]}"
                )
        self._call_counts[method_name] += 1


def format_name(name: str, hyperparameters: Mapping[str, Any]) -> str:
    """Return `name:key=value:key=value`, without the values that are `None`."""
    assignments = (f"{key}={value}" for key, value in hyperparameters.items() if value is not None)
    return ":".join([name, *assignments])


def _wrap_override(method_name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Record the calls of `method`, and in `eval()` mode call the base class's method instead."""

    @wraps(method)
    def call_override(self: Regularizer, *arguments: Any, **keywords: Any) -> Any:
        if not self.training and method_name != "prepare_head":
            return getattr(Regularizer, method_name)(self, *arguments, **keywords)
        self._is_called[method_name] = True
        return method(self, *arguments, **keywords)

    return call_override
