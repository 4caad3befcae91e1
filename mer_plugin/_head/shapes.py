"""A model's layers, and what their shapes and containers show of their order without a graph."""

import re
from collections.abc import Collection, Iterable

from torch import Tensor, nn

from mer_plugin._head.context import SelectionContext
from mer_plugin._head.updates import has_normalized_update, has_softmax_update
from mer_plugin._tasks.inputs import canonicalize_name

_MIN_RANK_REDUCTION = 2  # An adapter's rank is at most half of its layer's width.

_PARAMETRIZATION = re.compile(r"\.?parametrizations\..*")
_INDICES = re.compile(r"\d+")
_NORM_SUFFIXES = ("original1", "weight_v", "weight_u", "._u")  # of weight norm and spectral norm
_HIDDEN_MODULES = (nn.Embedding, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_COLLECTIONS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_LINEAR_MODULES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Layers:
    """A model's layers, each under the name of its weight matrix. Norms and scalars are omitted."""

    def __init__(self, context: SelectionContext) -> None:
        self._context, self._initial = context, context.initial
        modules = () if context.tasks.module is None else context.tasks.module.named_modules()
        self._modules = {canonicalize_name(f"{name}.").strip("."): each for name, each in modules}
        layers = _group_parameters(context.initial)
        self.members = {name: layers[name] for name in layers if not self._is_token(name)}
        self._indices = {name: index for index, name in enumerate(self.members)}
        self._widths = {name: self._read_widths(name) for name in self.members}

    def list_trainable(self) -> list[str]:
        names = [name for name in self.members if name in self._context.solver]
        return [name for name in names if self._initial[name].requires_grad] or names

    def list_adapted(self) -> list[str]:
        trainable = self.list_trainable()
        return [n for n in trainable if self._context.is_adapted(self.members[n])] or trainable

    def find_head(self) -> tuple[str, ...]:
        """The parameters of the last layers, or none if their position or form is uncertain."""
        solver, adapted = self._context.solver, self.list_adapted()
        if not self.members:
            return solver if len(solver) == 1 else ()  # a flat vector
        if not adapted or not self._can_be_last(last := adapted[-1]):
            return ()
        is_sequential = all(self._is_before(name, last) for name in self.members if name != last)
        heads = [last] if is_sequential else self._find_terminal_layers(adapted)
        if not all(self._has_known_form(name, is_sequential) for name in heads if name in adapted):
            return ()
        return tuple(name for head in heads for name in self.members[head] if name in solver)

    def find_up_projections(self) -> tuple[str, ...]:
        """If only the low-rank adapters of a larger network train, the second matrix of each."""
        trainable, up_projections = self.list_trainable(), []
        frozen = [name for name in self.members if name not in trainable]
        frozen_widths = {self._widths[name] for name in frozen}
        for pair in zip(trainable[:-1:2], trainable[1::2], strict=True):
            for down, up in pair, pair[::-1]:
                (rank, inputs), (outputs, up_rank) = self._widths[down], self._widths[up]
                fits_network = outputs == inputs or (outputs, inputs) in frozen_widths
                if fits_network and rank == up_rank <= min(inputs, outputs) / _MIN_RANK_REDUCTION:
                    up_projections.append(up)
        sizes = [sum(self._initial[n].numel() for n in names) for names in (trainable, frozen)]
        if 2 * len(up_projections) != len(trainable) or sizes[0] > sizes[1]:
            return ()
        return tuple(name for up in up_projections for name in self.members[up])

    def find_alternative_heads(self, heads: Collection[str], unused: Iterable[str]) -> set[str]:
        """The `unused` layers that have the shape of a head and are in one list or dict with it."""
        return {
            member
            for name in unused
            for head in heads
            if name in self.members and self._initial[name].shape == self._initial[head].shape
            if isinstance(self._find_container(name, head), _COLLECTIONS)
            for member in self.members[name]
        }

    def is_tied(self, name: str) -> bool:
        parameters = [
            p for m in self._modules.values() for _, p in m.named_parameters(recurse=False)
        ]
        return sum(p is self._initial[name] for p in parameters or self._initial.values()) > 1

    def precedes_frozen_layer(self, name: str) -> bool:
        """Whether a frozen layer that is registered later may take this one's outputs."""
        later = list(self.members)[self._indices[name] + 1 :] if name in self.members else []
        return any(not self._initial[n].requires_grad and self._fits(name, n) for n in later)

    def has_norm_parametrization(self, name: str) -> bool:
        module = self._context.tasks.module
        buffers = [canonicalize_name(key) for key, _ in module.named_buffers()] if module else []
        keys = (key for key in [*self._initial, *buffers] if key.endswith(_NORM_SUFFIXES))
        return _get_module_name(name) in {_get_module_name(key) for key in keys}

    def _find_terminal_layers(self, adapted: list[str]) -> list[str]:
        """The layers whose outputs no other layer can take, if they have a single shape.

        A hidden layer can look terminal too, when its outputs are split, as in fused attention.
        Such a layer is wider than the head, and if it widens its input, or the head is a softmax's,
        it is ignored.
        """
        layers = [name for name in self.members if self._can_be_last(name)]
        terminal = [name for name in layers if not self._has_successor(name)]
        classifiers = [
            name for name in adapted if name in terminal and has_softmax_update(self._context, name)
        ]
        last = (classifiers or adapted)[-1]
        outputs, inputs = widths = self._widths[last]
        if last not in terminal:
            # Its outputs fit the model's first layer, so the shapes form a cycle.
            is_narrowest = all(self._widths[name][0] > outputs for name in layers if name != last)
            is_numbered = _INDICES.sub("", layers[0]) == _INDICES.sub("", last)
            is_plausible = is_numbered or outputs == 1 or has_softmax_update(self._context, last)
            is_last = last == layers[-1] and outputs < inputs and not terminal
            return [last] if is_last and is_narrowest and is_plausible else []
        for other_outputs, other_inputs in {self._widths[name] for name in terminal} - {widths}:
            is_ignored = classifiers or (outputs < inputs and other_outputs > other_inputs)
            if other_outputs <= outputs or not is_ignored:
                return []
        return [
            name
            for name in self.list_trainable()
            if name in terminal and self._widths[name] == widths
        ]

    def _has_known_form(self, name: str, is_sequential: bool) -> bool:
        """Whether anything shows that the layer is normalized, or that it is not."""
        weight, biases = self._initial[name], [n for n in self.members[name] if n != name]
        return (
            len(self._initial) == 1
            or self._widths[name][0] == 1
            or (is_sequential and type(self._find_container(name)) in _LINEAR_MODULES)
            or self._context.is_adapted(biases)
            or (self._context.has_values and not weight.any())
            or self.has_norm_parametrization(name)
            or has_softmax_update(self._context, name)
            or has_normalized_update(self._context, name)
        )

    def _read_widths(self, name: str) -> tuple[int, int]:
        """The numbers of outputs and inputs. The bias shows if the matrix is stored transposed."""
        rows, columns = self._initial[name].shape[:2]
        shapes = [self._initial[member].shape for member in self.members[name]]
        is_transposed = (columns,) in shapes and (rows,) not in shapes
        return (columns, rows) if is_transposed else (rows, columns)

    def _has_successor(self, name: str) -> bool:
        others = (each for each in self.members if each != name and not self._is_before(each, name))
        return any(self._is_before(name, other) or self._fits(name, other) for other in others)

    def _fits(self, first: str, second: str) -> bool:
        """Whether `second` may take the outputs of `first`, flattened after a convolution."""
        outputs, inputs = self._widths[first][0], self._widths[second][1]
        is_flattened = self._initial[first].ndim > 2 and self._initial[second].ndim == 2
        return inputs % outputs == 0 if is_flattened else inputs == outputs

    def _is_before(self, first: str, second: str) -> bool:
        """Whether an `nn.Sequential` runs `first` before `second`."""
        is_ordered = self._indices[first] < self._indices[second]
        return is_ordered and isinstance(self._find_container(first, second), nn.Sequential)

    def _find_container(self, *names: str) -> nn.Module | None:
        """The innermost module that contains the first and the last of `names`."""
        prefix = names[0].rpartition(".")[0]
        while prefix and not names[-1].startswith(f"{prefix}."):
            prefix = prefix.rpartition(".")[0]
        return self._modules.get(prefix)

    def _can_be_last(self, name: str) -> bool:
        return not isinstance(self._find_container(name), _HIDDEN_MODULES)

    def _is_token(self, name: str) -> bool:
        """Whether it is a class token or position table, `[1, tokens, width]`, beside layers."""
        shape, container = self._initial[name].shape, self._find_container(name)
        has_layers = container is not None and len(list(container.children())) > 0
        return len(shape) == 3 and shape[0] == 1 and has_layers


def _get_module_name(name: str) -> str:
    module_name, match_count = _PARAMETRIZATION.subn("", name)
    return module_name if match_count else name.rpartition(".")[0]


def _group_parameters(parameters: dict[str, Tensor]) -> dict[str, list[str]]:
    """Each matrix with its module's vectors, or with the next vector if the module has several."""
    names_by_module: dict[str, list[str]] = {}
    for name in parameters:
        names_by_module.setdefault(_get_module_name(name), []).append(name)
    layers = {}
    for names in names_by_module.values():
        matrices = [n for n in names if parameters[n].ndim > 1 and parameters[n].numel() > 1]
        if matrices and matrices[-1].endswith(_NORM_SUFFIXES):  # The others are its gains.
            matrices = matrices[-1:]
        for matrix in matrices:
            is_only = len(matrices) == 1
            neighbors = names if is_only else names[names.index(matrix) :][:2]
            vectors = [n for n in neighbors if is_only or parameters[n].ndim == 1]
            biases = [n for n in vectors if parameters[n].numel() in parameters[matrix].shape[:2]]
            layers[matrix] = [n for n in names if n == matrix or n in biases]
    return layers
