"""The model that a hook's tasks are adapted from."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from mer_plugin._tasks.inputs import InitialParameters, Parameters, canonicalize_names, read_initial
from mer_plugin._torch.modes import substitute_parameters


class InitialModel:
    """Knows the initial parameters even while the model holds adapted ones, as it does in torchopt.

    Attributes:
        source: The model as the user passed it.
    """

    def __init__(self, source: Parameters, unwrap: Callable[[Any], Any]) -> None:
        self.source = list(source) if isinstance(source, Iterator) else source
        self.parameters = read_initial(unwrap(self.source))

    def reload_parameters(self, unwrapped: Parameters) -> None:
        """Follow the layers that the user has replaced. An adapted tensor is no `Parameter`."""
        (current, module), previous = read_initial(unwrapped), self.parameters.tensors
        tensors = {
            name: tensor if isinstance(tensor, nn.Parameter) else previous.get(name, tensor)
            for name, tensor in current.items()
        }
        self.parameters = InitialParameters(tensors, module)

    def call_regularizer(self, regularizer: nn.Module, tasks: Any, embeddings: Any) -> Tensor:
        """Pass `source` as `initial`, with the initial parameters in it."""
        tensors, module = self.parameters
        current = dict(module.named_parameters(remove_duplicate=False)) if module else {}
        replaced = {
            key: tensors[name]
            for key, name in zip(current, canonicalize_names(current), strict=True)
            if tensors.get(name, current[key]) is not current[key]
        }
        with substitute_parameters(module, replaced) if module and replaced else nullcontext():
            penalty: Tensor = regularizer(tasks, embeddings, initial=self.source)
        return penalty
