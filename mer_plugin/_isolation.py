"""Run a user's code without side effects on their model or on the global random state."""

import random
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mer_plugin._torch.modules import get_accelerator_backends, get_registries


def clone_state(state: Any, device: str | None = None) -> Any:
    """Return a copy of nested containers, with every tensor detached."""
    if isinstance(state, Tensor):
        return state.detach().to(device, copy=True)
    if type(state) in (dict, OrderedDict):
        return {key: clone_state(value, device) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(clone_state(value, device) for value in state)
    return deepcopy(state)


class ModuleSnapshot:
    """One copy of a module's tensors, layers and modes, which can be restored many times.

    A frozen parameter is copied to host memory, and is restored only if it was seen to change.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modes = {layer: layer.training for layer in root.modules()}
        self._registries = [(each, dict(each)) for x in self._modes for each in get_registries(x)]
        tensors = [t for t in (*root.parameters(), *root.buffers()) if not nn.parameter.is_lazy(t)]
        self._requires_grad = {t: t.requires_grad for t in tensors if t.is_leaf}
        self.gradients = {t: t.grad for t in self._requires_grad}
        self._unchanged = {t for t in tensors if _is_frozen_parameter(t)}
        self._values = {
            t: (t.data, clone_state(t.data, "cpu" if t in self._unchanged else None))
            for t in tensors
            if not _is_expanded(t)
        }

    def restore(self, *, compare_frozen: bool) -> None:
        """Restore the copy, and clear the gradients.

        Args:
            compare_frozen: Whether to read the frozen parameters. Only that detects a write
                to one that stays frozen, since a write through `.data` is recorded nowhere.
        """
        for registry, entries in self._registries:
            registry.clear()
            registry.update(entries)
        for layer, training in self._modes.items():
            layer.training = training
        for tensor, (storage, value) in self._values.items():
            if tensor in self._unchanged and (
                tensor.requires_grad
                or tensor.grad is not None
                or (compare_frozen and not torch.equal(storage.cpu(), value))
            ):
                self._unchanged.remove(tensor)
            # Writing through `data` does not invalidate a graph whose backward pass is pending.
            tensor.data = storage if tensor in self._unchanged else storage.copy_(value)
        for tensor, requires_grad in self._requires_grad.items():
            tensor.requires_grad, tensor.grad = requires_grad, None


@contextmanager
def preserve_module_state(modules: nn.Module | Iterable[nn.Module]) -> Iterator[ModuleSnapshot]:
    """Restore the modules' parameters, buffers, gradients, layers and modes after the block.

    The block starts without gradients. It may update tensors in place, freeze or replace them, or
    raise. It gets the snapshot, so that it can restore the modules between calls of its own.
    """
    root = nn.ModuleList([modules] if isinstance(modules, nn.Module) else modules)
    snapshot = ModuleSnapshot(root)
    for tensor in snapshot.gradients:
        tensor.grad = None
    try:
        yield snapshot
    finally:
        snapshot.restore(compare_frozen=True)
        for tensor, gradient in snapshot.gradients.items():
            tensor.grad = gradient


def _is_frozen_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is a frozen, dense parameter whose values can be read."""
    is_dense = tensor.layout == torch.strided and not tensor.is_meta
    return type(tensor) is nn.Parameter and not tensor.requires_grad and is_dense


def _is_expanded(tensor: Tensor) -> bool:
    """Whether elements share memory, in which case torch rejects a write to the tensor."""
    return tensor.layout == torch.strided and any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, `random` and NumPy, and restore them afterwards.

    Like `torch.random.fork_rng`, this initializes the accelerators, since the block may use one.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for backend in get_accelerator_backends():
            for index in range(backend.device_count()):
                stack.callback(backend.set_rng_state, backend.get_rng_state(index), index)
            getattr(backend, "manual_seed_all", backend.manual_seed)(seed)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % 2**32)
        yield
