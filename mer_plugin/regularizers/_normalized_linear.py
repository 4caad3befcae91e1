"""The output layer that `NormalizedHead` makes of an `nn.Linear`.

It is a subclass of the layer's own class, because higher drops forward hooks and torchmeta needs
its own `forward`. Its initial parameters are held at zero by discarding their outer updates. An
update is an inner one, and is kept, if the layer last ran on the very parameters that it changes,
as when a model or its deep copy is fine-tuned in place.
"""

from functools import cache, partial
from typing import Any, Self, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

_layers: "WeakSet[NormalizedLinear]" = WeakSet()


class _Usage:
    """What a layer and all of its copies have in common."""

    def __init__(self) -> None:
        self.is_called = False
        self.last_weight_id: int | None = None  # None after a call with adapted tensors
        self.is_hooked = False  # whether a hook has discarded an outer update

    def __deepcopy__(self, memo: object) -> Self:
        return self


class NormalizedLinear(nn.Linear):
    """A linear layer on `feature_scale * layer_norm(features)`."""

    feature_scale: Tensor
    usage: _Usage
    original_class: type[nn.Linear]

    def begin_outer_step(self) -> None:
        """Mark the next update as an outer one, and undo earlier ones that no hook has seen."""
        self.usage.last_weight_id = None
        if not self.usage.is_hooked and isinstance(self.weight, nn.Parameter):
            _zero_parameters(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_layer, (self.original_class,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _register_hooks(self)


def convert_linear(layer: nn.Linear, scale: float) -> NormalizedLinear:
    """Turn `layer` into a `NormalizedLinear` in place. Its parameter objects stay."""
    if not isinstance(layer, NormalizedLinear):
        layer.__class__ = _create_subclass(cast(Any, type(layer)))
        assert isinstance(layer, NormalizedLinear)
        layer.usage = _Usage()
        _register_hooks(layer)
    layer.register_buffer("feature_scale", layer.weight.new_tensor(scale))
    _zero_parameters(layer)
    return layer


@cache
def _create_subclass(original_class: type[nn.Linear]) -> type[NormalizedLinear]:
    # higher calls this function on an object of another class, which has only the attributes.
    def forward(self: NormalizedLinear, features: Tensor, *arguments: Any, **keywords: Any) -> Any:
        weight, self.usage.is_called = self.weight, True
        if torch.is_grad_enabled():
            # torchmeta passes adapted tensors as an argument, and some loops set `weight.fast`.
            fast_weights = *arguments, *keywords.values(), getattr(weight, "fast", None)
            is_own = isinstance(weight, nn.Parameter) and all(w is None for w in fast_weights)
            self.usage.last_weight_id = id(weight) if is_own else None
        features = F.layer_norm(features, features.shape[-1:]) * self.feature_scale
        return original_class.forward(self, features, *arguments, **keywords)

    attributes = {"forward": forward, "original_class": original_class}
    return type(
        f"Normalized{original_class.__name__}", (NormalizedLinear, original_class), attributes
    )


def _create_layer(original_class: Any) -> NormalizedLinear:
    return object.__new__(_create_subclass(original_class))


def _register_hooks(layer: NormalizedLinear) -> None:
    _register_step_hook()
    _layers.add(layer)
    discard_gradient = partial(_discard_outer_gradient, layer.usage, id(layer.weight))
    for parameter in layer.parameters(recurse=False):
        if parameter.is_leaf:  # peft copies the layer while it is frozen, and then unfreezes it.
            is_trainable = parameter.requires_grad
            parameter.requires_grad_().register_post_accumulate_grad_hook(discard_gradient)
            parameter.requires_grad_(is_trainable)


def _discard_outer_gradient(usage: _Usage, weight_id: int, parameter: Tensor) -> None:
    if usage.last_weight_id != weight_id and parameter.grad is not None:
        usage.is_hooked = True
        parameter.grad.detach().zero_()


@cache
def _register_step_hook() -> None:
    register_optimizer_step_post_hook(_discard_outer_steps)


def _discard_outer_steps(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Cover the loops that assign `grad` themselves, which no hook on a tensor sees."""
    for layer in list(_layers):
        weight = layer.weight
        parameters = (p for group in optimizer.param_groups for p in reversed(group["params"]))
        if layer.usage.last_weight_id != id(weight) and any(p is weight for p in parameters):
            layer.usage.is_hooked = True
            _zero_parameters(layer)


def _zero_parameters(layer: nn.Linear) -> None:
    for parameter in layer.weight, layer.bias:
        if parameter is not None:
            parameter.data.zero_()  # Through `data`, a pending backward pass stays valid.
