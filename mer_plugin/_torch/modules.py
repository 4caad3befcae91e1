"""State of modules and devices that torch has no public accessor for."""

from types import ModuleType
from typing import Any

import torch
from torch import nn


def get_registries(layer: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the mutable dictionaries of a layer's own parameters, buffers and children."""
    return layer._parameters, layer._buffers, layer._modules


def get_accelerator_backends() -> list[ModuleType]:
    """Return the backends that this process can use. A fork cannot use its parent's."""
    backends = torch.cuda, torch.xpu, torch.mps
    return [each for each in backends if not each._is_in_bad_fork() and each.is_available()]
