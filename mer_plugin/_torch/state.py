"""A module's state, apart from its buffers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mer_plugin._torch.modes import disable_transforms, unwrap_for_storage


class Stateful(nn.Module):
    """Tensors that are in `state_dict`, but that `to()` cannot round and DDP does not broadcast.

    They are overwritten in place where possible, so that a captured CUDA graph stays valid.
    A subclass with another kind of state overrides `get_state` and `set_state`.

    Args:
        defaults: The scalars that the module starts with.
    """

    def __init__(self, **defaults: float) -> None:
        super().__init__()
        self._defaults = defaults
        self.tensors = self._create_defaults()

    def get_state(self) -> Mapping[str, Tensor]:
        return self.tensors

    def set_state(self, state: dict[str, Tensor]) -> None:
        """`state` is empty where the checkpoint has nothing of this module."""
        values = self._create_defaults() | state
        self.tensors = {name: _assign(self.tensors.get(name), values[name]) for name in values}

    def store_tensors(self, values: Mapping[str, Tensor]) -> bool:
        """Update `tensors`, or else return False if a value cannot outlive the call."""
        unwrapped = {name: unwrap_for_storage(value.detach()) for name, value in values.items()}
        storable = {name: value for name, value in unwrapped.items() if value is not None}
        if len(storable) < len(values):
            return False
        with disable_transforms():
            for name, value in storable.items():
                target = self.tensors.get(name)
                is_colocated = target is not None and target.device == value.device
                self.tensors[name] = _assign(target if is_colocated else None, value)
        return True

    def _create_defaults(self) -> dict[str, Tensor]:
        return {
            name: torch.tensor(value, dtype=torch.float32, device="cpu")
            for name, value in self._defaults.items()
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, value in self.get_state().items():
            destination[prefix + name] = value if keep_vars else value.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        keys = (key for key in state_dict if key.startswith(prefix))
        self.set_state({key.removeprefix(prefix): state_dict[key].clone() for key in keys})


def _assign(target: Tensor | None, value: Tensor) -> Tensor:
    """Return `target` with `value` copied into it, or a new tensor if `value` does not fit."""
    is_compiling = torch.compiler.is_compiling()
    if (
        target is not None
        and (target.shape, target.dtype) == (value.shape, value.dtype)
        and (is_compiling or not target.is_inference())
    ):
        return target.copy_(value)
    allocated: Tensor = (torch.ops.mer_plugin.allocate_state if is_compiling else _allocate)(value)
    return allocated


def _allocate(value: Tensor) -> Tensor:
    tensor: Any = value.clone(memory_format=torch.contiguous_format)
    # This lets mode="reduce-overhead" mutate it. mark_static_address would import all of dynamo.
    tensor._dynamo_static_input_type = "unguarded"
    return tensor  # type: ignore[no-any-return]


# A replay overwrites the outputs of a CUDA graph, so compiled code allocates state outside of it.
torch.library.define(
    "mer_plugin::allocate_state", "(Tensor value) -> Tensor", tags=[torch.Tag.cudagraph_unsafe]
)
torch.library.impl("mer_plugin::allocate_state", "default", _allocate)
torch.library.register_fake("mer_plugin::allocate_state", lambda v: v.new_empty(v.shape))
