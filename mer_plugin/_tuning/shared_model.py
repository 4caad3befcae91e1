"""Detect a model that several runs train, which would make their scores incomparable."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from mer_plugin._base import Regularizer


class SharedModelCheck:
    """Raise `ValueError` if a run trains a parameter that an earlier run trained."""

    def __init__(self) -> None:
        self._run_indices = WeakIdKeyDictionary()  # by parameter; it keeps no model alive
        self._run_index = 0
        self._checked_optimizers: WeakSet[Optimizer] = WeakSet()

    @contextmanager
    def monitor_run(self, candidate: Any) -> Iterator[None]:
        """Check each optimizer's parameters, and the `initial` model of loops without one."""
        self._run_index += 1
        self._checked_optimizers.clear()
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._check_optimizer))
            if isinstance(candidate, Regularizer):
                stack.enter_context(candidate.register_forward_pre_hook(self, with_kwargs=True))
            yield

    def __call__(self, regularizer: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and isinstance(keywords.get("initial"), nn.Module):
            self._check_parameters(keywords["initial"].parameters())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the regularizer includes this hook, but not its weak references."""
        return type(self), ()

    def _check_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer not in self._checked_optimizers:
            self._checked_optimizers.add(optimizer)
            self._check_parameters(p for group in optimizer.param_groups for p in group["params"])

    def _check_parameters(self, parameters: Iterable[Tensor]) -> None:
        for parameter in filter(lambda p: p.requires_grad, parameters):
            if self._run_indices.setdefault(parameter, self._run_index) != self._run_index:
                raise ValueError(
                    "train_fn trains a model that an earlier run has trained. Create or deepcopy "
                    "the model inside train_fn, and freeze a part that the runs share with "
                    "requires_grad_(False)."
                )
