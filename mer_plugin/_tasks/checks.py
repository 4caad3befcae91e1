"""Checks that the penalty can train the model, so that it never silently does nothing."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mer_plugin._tasks.inputs import TaskBatch, any_task_differs, get_first_tensor
from mer_plugin._torch import graph
from mer_plugin._torch.modes import has_values

_ENCODER_CHECK_COUNT = 2  # A zero head blocks the encoder's gradient, but only for one outer step.


def require_nonnegative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(
            f"{name} is {value}, but must be finite and not negative. "
            "Each penalty already has the right sign."
        )


def require_trainable(initial: Sequence[Tensor]) -> None:
    if not any(tensor.requires_grad for tensor in initial):
        raise ValueError(
            "The solver's initial parameters carry no gradient, so the penalty trains nothing. "
            "Pass the model itself as initial, not its state_dict or a detached copy. "
            "To only read the value, call under torch.no_grad()."
        )


def require_separate_tensors(
    tasks: Sequence[Mapping[str, Tensor]], initial: Mapping[str, Tensor]
) -> None:
    if all(_is_alias(tensor, initial[name]) for task in tasks for name, tensor in task.items()):
        raise ValueError(
            "The tasks and initial are the same tensors, so no task differs from the model. If the "
            "inner loop updates the model in place, adapt a copy.deepcopy(model) for each task, "
            "and pass the copies with initial=model."
        )


def _is_alias(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    # A tensor subclass or an empty tensor has the address 0.
    return has_values(first) and first.data_ptr() == second.data_ptr() != 0


def require_task_gradient(tasks: TaskBatch, initial: Sequence[Tensor], objective: str) -> None:
    """An objective that needs graphs trains only through the differences between tasks."""
    are_modules = all(isinstance(tensor, nn.Parameter) for tensor in tasks.get_tensors())
    if not any(tensor.requires_grad for tensor in tasks.get_tensors()):
        cause = "they are detached"
    elif are_modules and any(tensor.requires_grad for tensor in initial):
        cause = "they are independent copies of the model, as in Reptile"
    elif not torch.compiler.is_compiling() and _are_shifts_of_shared_leaves(tasks, initial):
        cause = "after first-order updates the initialization cancels in their differences"
    else:
        return
    raise ValueError(
        f"The objective {objective!r} has no gradient, because the tasks carry none: {cause}. "
        "Take the inner gradients with create_graph=True (first_order=False, or in higher "
        "track_higher_grads=True), or use the objective 'relative', which needs no such gradient."
    )


def _are_shifts_of_shared_leaves(tasks: TaskBatch, initial: Sequence[Tensor]) -> bool:
    rows = [tasks.get_tensors()] if tasks.is_stacked else zip(*tasks.columns.values(), strict=True)
    leaf_sets = (
        graph.find_shifted_leaves(row) for row in rows if any(t.requires_grad for t in row)
    )
    first = next(leaf_sets)
    if first is None:
        return False
    if tasks.count == 1:
        return any(tensor in first for tensor in initial)
    if tasks.is_stacked:
        trainable_size = sum(
            tasks.sizes[n] for n, c in tasks.columns.items() if get_first_tensor(c).requires_grad
        )
        return sum(leaf.numel() for leaf in first) <= trainable_size
    return next(leaf_sets, None) == first and all(leaves == first for leaves in leaf_sets)


def require_embeddings(
    objective: str,
    is_required: bool,
    tasks: TaskBatch,
    embeddings: TaskBatch | None,
    encoder: Sequence[str],
) -> None:
    if encoder and embeddings is not None:
        raise ValueError("Both encoder= and embeddings were given. Keep one of them.")
    if is_required and not encoder and embeddings is None:
        raise ValueError(
            f"The objective {objective!r} needs an embedding for each task. Pass embeddings, "
            "or set encoder=. For MAML, pass initial=model: 'relative' needs none."
        )
    if embeddings is not None and embeddings.count != tasks.count:
        raise ValueError(
            f"There are {tasks.count} tasks and {embeddings.count} embeddings. Pass one per task."
        )


class EncoderCheck:
    """Raises if the inner loop does not adapt the encoder. It stops once the encoder has varied."""

    def __init__(self) -> None:
        self._remaining_count: int | None = _ENCODER_CHECK_COUNT

    def __call__(self, encoder: TaskBatch, tasks: TaskBatch) -> None:
        if self._remaining_count is None or not has_values(tasks.get_tensors()[0]):
            return
        if _varies_between_tasks(encoder):
            self._remaining_count = None
        elif _varies_between_tasks(tasks):
            self._remaining_count -= 1
            if self._remaining_count < 1 or not is_differentiated(encoder):
                raise ValueError(
                    "The encoder was not adapted: its parameters are the same in every task, as "
                    "in ANIL. Drop encoder= and pass embeddings, such as mean support features."
                )


def _varies_between_tasks(tasks: TaskBatch) -> bool:
    return any(any_task_differs(column, column[0]) for column in tasks.columns.values())


def is_differentiated(tasks: TaskBatch) -> bool:
    """Whether the tasks come from updates that are part of the graph."""
    return (
        graph.find_shifted_leaves(get_first_tensor(column) for column in tasks.columns.values())
        is None
    )
