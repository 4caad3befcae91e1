"""Find the head in an autograd graph: the weights of the last products before the loss.

Every tensor in the graph is either a *weight*, which depends only on parameters however they were
masked, scaled or normalized, or *data*. A *product* applies weights to data. One pass in
topological order records for each tensor its last products, and the parameters of the products
that another one follows, which are *hidden*. For `cross_entropy(linear(relu(linear(x, W1, b1)),
normalize(W2)), y)`:

    operation       is_weight   last_products   hidden_parameters
    Addmm           no          {W1, b1}        none
    Relu            no          {W1, b1}        none
    Norm, Div, T    yes         none            none                (W2 is now a divisor)
    Mm              no          {W2}            W1, b1
    LogSoftmax      no          {W2}            W1, b1              (the product gives logits)

The head is W2, and it is normalized. If W2 were frozen, the last product would have no weights. If
it were tied to W1, it would be hidden. In both cases there is no head.

Sets of parameters and of products are bit masks, since a transformer's graph has 10^4 nodes.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mer_plugin._head.operations import OperationType, classify_operation
from mer_plugin._torch import graph
from mer_plugin._torch.graph import Edge

_VECTOR_PRODUCTS = ("Mv", "Addmv", "Dot", "Vdot")  # Spectral norm uses them on a weight alone.
_LOGIT_READERS = re.compile(r"(?i)softmax|logsumexp|sigmoid|entropy|margin|softplus")
_AFFINE = graph.RESHAPE_OPERATIONS | {"Add", "Mul", "Div", "T", "Transpose", "Permute", "Squeeze"}


class HeadParameter(NamedTuple):
    """How the model uses one parameter of a last product."""

    normalized_axis: int | None  # its output axis, if the model divides by the weight's norm
    gives_logits: bool
    unknown_operation: str | None  # in or after the product, where it may hide the real head


class _Value(NamedTuple):
    """What is known of one tensor."""

    is_weight: bool = False
    upstream_parameters: int = 0
    direct_parameters: int = 0  # upstream, with no product in between
    hidden_parameters: int = 0
    compared_parameters: int = 0  # Their outputs are compared between examples, as embeddings are.
    divisor_parameters: int = 0
    last_products: int = 0  # upstream, with no product in between
    affine_products: int = 0  # It is affine in these, so a weight that is added is their bias.
    logit_products: int = 0  # read by a softmax or a similar function
    uncertain_products: int = 0  # computed or read by an unknown operation


class _Product(NamedTuple):
    edge: Edge
    weights: int  # including biases
    data: int  # the parameters upstream of its data operands


def is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def _iterate_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index


def _unite(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def _merge_values(values: list[_Value]) -> _Value:
    _, *fields = zip(_Value(), *values, strict=True)
    return _Value(False, *map(_unite, fields))


def _is_broadcast_over_rows(operand: Edge, result: Edge) -> bool:
    """Whether `[examples, 1, features]` became `[examples, rows, features]`."""
    before, after = graph.get_shape(operand), graph.get_shape(result)
    has_new_rows = len(before) == len(after) > 2 and before[-2] == 1 < after[-2]
    return has_new_rows and before[-1] == after[-1] > 1 and before.numel() < after.numel()


class GraphAnalysis:
    """The graph from `sources` to `outputs`. Each source is named as in `initial`.

    A tensor may hold up to `copy_count` copies of a parameter: one per task, or one per device.
    """

    def __init__(
        self,
        outputs: Iterable[Tensor],
        sources: Mapping[str, Tensor],
        initial: Mapping[str, Tensor],
        copy_count: int,
    ) -> None:
        self.has_opaque_subgraph = False
        self._initial, self._copy_count = initial, copy_count
        self._parameters: list[Tensor] = []
        self._products: list[_Product] = []
        self._unknown_operations: dict[int, str] = {}  # by the index of a product
        bits_by_id = {id(tensor): self._add_parameter(tensor) for tensor in initial.values()}
        self._bits = {name: bits_by_id[id(initial[name])] for name in sources}
        self._frozen_bit = self._add_parameter(torch.empty(0))  # any weight outside the graph
        self._input_bit = self._add_parameter(torch.empty(0))  # any input with a gradient
        self._sources = {
            graph.get_edge(tensor): _Value(True, self._bits[name], self._bits[name])
            for name, tensor in sources.items()
            if tensor.requires_grad
        }
        self._values: dict[Edge, _Value] = {}  # in topological order
        for edge in graph.sort_topologically(graph.get_edges(outputs), self._sources):
            if edge in self._sources:
                self._values[edge] = self._sources[edge]
            elif (leaf := graph.get_leaf(edge[0])) is None:
                self._values[edge] = self._propagate(edge)
            elif isinstance(leaf, nn.Parameter) or id(leaf) in bits_by_id:
                self._values[edge] = _Value(True, bit := self._add_parameter(leaf), bit)
            else:
                self._values[edge] = _Value(False, self._input_bit)
        self._indices = {edge: index for index, edge in enumerate(self._values)}
        self._update_boundary = {edge for edge, value in self._values.items() if value.is_weight}
        self._update_boundary |= {product.edge for product in self._products}

    @property
    def used_names(self) -> set[str]:
        """The sources that enter a product. Without any, the graph holds no forward pass."""
        weights = _unite(product.weights for product in self._products)
        used = weights | _unite(product.data for product in self._products)
        has_forward_pass = any(bit & weights for bit in self._bits.values())
        return {name for name, bit in self._bits.items() if bit & used and has_forward_pass}

    def find_loss_heads(self, loss: Tensor) -> dict[str, HeadParameter]:
        """The parameters of the last products upstream of `loss`."""
        return self._find_heads(self._values[graph.get_edge(loss)], _unite(self._bits.values()))

    def find_update_heads(self, adapted: Mapping[str, Tensor]) -> dict[str, HeadParameter] | None:
        """The parameters of the last products of the support loss, whose gradients gave `adapted`.

        The gradient of a head is one weightless product of the loss's derivative with the features,
        or, for a head that is applied by broadcasting, that derivative itself. The result is None
        if the loss is linear in a layer, since its derivative then omits the end of the network.
        """
        heads: dict[str, HeadParameter] = {}
        used_names = self.used_names
        for name, tensor in adapted.items():
            if (update := self._find_first_update(name, tensor)) is None:
                continue
            is_linear = not update.upstream_parameters & self._bits[name]
            derivative = self._find_derivative(update, name)
            is_linear |= self._has_linear_successor(derivative, name)
            if is_linear and name in used_names and is_matrix(tensor):
                return None
            heads |= self._find_heads(derivative, self._bits[name])
        return heads

    def _has_linear_successor(self, derivative: _Value, name: str) -> bool:
        """Whether a matrix that fits the outputs of `name` is applied to a constant derivative."""
        weights = _unite(p.weights for p in self._get_last_products(derivative) if not p.data)
        matrices = (self._parameters[i] for i in _iterate_bits(weights & ~self._bits[name]))
        return any(matrix.shape[1:2] == self._initial[name].shape[:1] for matrix in matrices)

    def _find_heads(self, output: _Value, parameters: int) -> dict[str, HeadParameter]:
        """The last products of `output` whose largest source is among `parameters`."""
        heads = {}
        for index in _iterate_bits(output.last_products):
            edge, weights, data = self._products[index]
            gives_logits = bool(output.logit_products >> index & 1)
            excluded = data | output.hidden_parameters | self._frozen_bit
            excluded |= 0 if gives_logits else output.compared_parameters
            names = [name for name, bit in self._bits.items() if bit & weights]
            if not names or weights & excluded:
                continue
            matrix = self._bits[max(names, key=lambda name: self._initial[name].numel())]
            is_normalized = output.divisor_parameters & matrix
            is_uncertain = output.uncertain_products >> index & 1
            for name in names if matrix & parameters else ():
                heads[name] = HeadParameter(
                    self._get_output_axis(edge, name) if is_normalized else None,
                    gives_logits,
                    self._unknown_operations[index] if is_uncertain else None,
                )
        return heads

    def _get_output_axis(self, product: Edge, name: str) -> int:
        shape = self._initial[name].shape
        is_matmul = graph.get_operation_name(product[0]).lower().endswith("mm")
        return int(is_matmul and shape[1:] == graph.get_shape(product)[-1:] != shape[:1])

    def _get_last_products(self, value: _Value) -> list[_Product]:
        products = (self._products[index] for index in _iterate_bits(value.last_products))
        return [product for product in products if not product.weights & value.hidden_parameters]

    def _get_last_weights(self, value: _Value) -> int:
        return _unite(product.weights for product in self._get_last_products(value))

    def _merge_operands(self, products: list[_Product]) -> _Value:
        edges = (edge for product in products for edge in graph.get_input_edges(product.edge))
        return _merge_values([self._values[edge] for edge in edges])

    def _find_derivative(self, update: _Value, name: str) -> _Value:
        """The operands of the weightless product that is the gradient of `name`, or else `update`.

        Learned preconditioners, whose weights the forward pass does not use, may lie in between.
        """
        products, excluded = self._get_last_products(update), self._bits[name] | self._frozen_bit
        while products and all(p.weights and not p.weights & (p.data | excluded) for p in products):
            products = self._get_last_products(self._merge_operands(products))
        is_gradient = products and not any(product.weights for product in products)
        return self._merge_operands(products) if is_gradient else update

    def _find_first_update(self, name: str, adapted: Tensor) -> _Value | None:
        """The step in the earliest `p - step` upstream of `adapted`, where `p` is the parameter
        `name`, or else a constant, as from a `state_dict`."""
        updates, constant_updates = [], []
        for edge in graph.sort_topologically(graph.get_edges([adapted]), self._update_boundary):
            if edge in self._update_boundary or not self._is_sized_like(edge, adapted.numel()):
                continue
            if self._get_weight_mask(edge) & self._bits[name]:
                updates.append(edge)
            elif graph.get_operation_name(edge[0]) in ("Add", "Sub"):
                constant_updates += [edge] * ((None, 0) in graph.get_operands(edge))
        if not updates and not constant_updates:
            return None
        first = min(updates or constant_updates, key=self._indices.__getitem__)
        values = [self._values[operand] for operand in graph.get_input_edges(first)]
        return _merge_values([value for value in values if not value.is_weight])

    def _propagate(self, edge: Edge) -> _Value:
        """The value of `edge`, from those of its operands."""
        name, operands = graph.get_operation_name(edge[0]), graph.get_input_edges(edge)
        operation_type, weights = classify_operation(edge), self._get_weight_operands(edge)
        value = _merge_values(values := [self._values[operand] for operand in operands])
        value = value._replace(
            divisor_parameters=value.divisor_parameters | self._find_divisors(edge, name)
        )
        has_data = len(weights) < len(operands)
        has_only_weights = len(weights) == len(graph.get_operands(edge))

        if name in ("Mm", "Bmm") and has_only_weights:  # the factors of one weight
            return value._replace(is_weight=True)
        if operation_type is OperationType.OPAQUE:
            self.has_opaque_subgraph = True
            return self._add_product(edge, operands, self._frozen_bit)
        if operation_type is OperationType.UNKNOWN and not has_only_weights:
            value = self._add_product(edge, operands) if weights else value
            self._unknown_operations |= dict.fromkeys(_iterate_bits(value.last_products), name)
            return value._replace(uncertain_products=value.last_products)
        if operation_type is OperationType.PRODUCT or (
            name in _VECTOR_PRODUCTS and has_data and (weights or name.lower().endswith("mv"))
        ):
            derivative = self._propagate_input_derivative(edge, value)
            return derivative or self._add_product(edge, operands)
        # Logits are not features. Broadcasts after a softmax come from the loss's derivative.
        is_features = not weights and not value.logit_products & value.last_products
        if is_features and len(operands) == 1 and _is_broadcast_over_rows(operands[0], edge):
            return self._add_product(edge, operands, self._frozen_bit)
        is_binary = name in ("Sub", "Mul") and len(values) == 2
        if is_features and is_binary and self._compares_examples(edge, *values):
            compared = value.compared_parameters | self._get_last_weights(value)
            return value._replace(compared_parameters=compared, last_products=0, affine_products=0)
        if name == "Sum" and self._is_weighted_features(operands[0]):
            return self._add_product(edge, graph.get_input_edges(operands[0]))
        if weights and not has_only_weights and name not in _VECTOR_PRODUCTS:
            weight = max(weights, key=self._count_weight_elements)
            if not self._is_sized_like(edge, self._count_weight_elements(weight)):
                # A product's own normalization may follow it, and does not count as a product.
                parameters = self._values[weight].upstream_parameters
                if self._contains_matrix(weight) and not parameters & self._get_last_weights(value):
                    return self._add_product(edge, operands)
                has_data = True
        if _LOGIT_READERS.search(name):
            value = value._replace(logit_products=value.logit_products | value.last_products)
        if name == "Add":
            self._add_biases(value.affine_products, self._get_weight_mask(edge))
        affine_products = value.affine_products if name in _AFFINE else 0
        return value._replace(is_weight=not has_data, affine_products=affine_products)

    def _find_divisors(self, edge: Edge, name: str) -> int:
        if name not in ("Div", "Reciprocal", "Rsqrt", "WeightNormInterface"):
            return 0
        divisors = graph.get_operands(edge)[1 if name == "Div" else 0 :]
        return _unite(self._values[each].direct_parameters for each in divisors if each[0])

    def _propagate_input_derivative(self, edge: Edge, value: _Value) -> _Value | None:
        """If a product is a step of `autograd.grad(output, input)`, which is no layer, its value.

        Such a step applies a layer's weight again, to the derivative of that layer's activation.
        The layer is hidden if the derivative has passed through another one.
        """
        for product in (self._products[index] for index in _iterate_bits(value.last_products)):
            if product.weights & self._get_weight_mask(edge) and product.data & self._input_bit:
                is_hidden = self._get_last_weights(value) & ~product.weights
                hidden = value.hidden_parameters | (product.weights if is_hidden else 0)
                return value._replace(hidden_parameters=hidden, affine_products=0)
        return None

    def _compares_examples(self, edge: Edge, first: _Value, second: _Value) -> bool:
        """Whether it combines one layer's output vectors for different examples: all with all by
        broadcasting, or in pairs from two forward passes."""
        shape = graph.get_shape(edge)
        has_same_layer = self._get_last_weights(first) & self._get_last_weights(second)
        if not has_same_layer or shape[-1:].numel() == 1:
            return False
        products = self._get_last_products(_merge_values([first, second]))
        shapes = [graph.get_shape(product.edge) for product in products]
        if len(shape) > 2 and shape.numel() > sum(each.numel() for each in shapes):
            return True
        has_derivative = any(product.data & self._input_bit for product in products)
        is_paired = not (first.last_products & second.last_products or has_derivative)
        return is_paired and all(each[-1:] == shape[-1:] for each in shapes)

    def _is_weighted_features(self, edge: Edge) -> bool:
        """Whether it is data times a weight vector, so that its sum is a product."""
        if self._values[edge].is_weight or graph.get_operation_name(edge[0]) != "Mul":
            return False
        parameters = (p for w in self._get_weight_operands(edge) for p in self._get_parameters(w))
        return any(parameter.numel() > 1 and not is_matrix(parameter) for parameter in parameters)

    def _add_parameter(self, tensor: Tensor) -> int:
        self._parameters.append(tensor)
        return 1 << len(self._parameters) - 1

    def _add_product(self, edge: Edge, operands: list[Edge], frozen_bit: int = 0) -> _Value:
        values = [self._values[operand] for operand in operands]
        weights = _unite(each.upstream_parameters for each in values if each.is_weight)
        data = _unite(each.upstream_parameters for each in values if not each.is_weight)
        if graph.get_operation_name(edge[0]).endswith("Backward"):  # A derivative is no layer.
            weights = 0
        merged, bit = _merge_values(values), 1 << len(self._products)
        self._products.append(_Product(edge, weights | frozen_bit, data))
        return _Value(
            upstream_parameters=merged.upstream_parameters,
            hidden_parameters=merged.hidden_parameters | self._get_last_weights(merged),
            compared_parameters=merged.compared_parameters,
            divisor_parameters=merged.divisor_parameters,
            last_products=bit,
            affine_products=bit,
        )

    def _add_biases(self, products: int, biases: int) -> None:
        for index in _iterate_bits(products):
            product = self._products[index]
            # In an update `p + step`, the step depends on `p`, which is therefore not a bias.
            weights = product.weights | biases & ~product.data
            self._products[index] = product._replace(weights=weights)

    def _get_weight_operands(self, edge: Edge) -> list[Edge]:
        return [each for each in graph.get_input_edges(edge) if self._values[each].is_weight]

    def _get_weight_mask(self, edge: Edge) -> int:
        return _unite(self._values[w].upstream_parameters for w in self._get_weight_operands(edge))

    def _get_parameters(self, weight: Edge) -> list[Tensor]:
        indices = _iterate_bits(self._values[weight].upstream_parameters)
        return [self._parameters[index] for index in indices]

    def _count_weight_elements(self, weight: Edge) -> int:
        """Its number of elements, without the repetitions of a broadcast."""
        parameter_size = sum(parameter.numel() for parameter in self._get_parameters(weight))
        return min(graph.get_shape(weight).numel(), parameter_size)

    def _contains_matrix(self, weight: Edge) -> bool:
        size = self._count_weight_elements(weight)
        return any(p.numel() <= size and is_matrix(p) for p in self._get_parameters(weight))

    def _is_sized_like(self, edge: Edge, size: int) -> bool:
        """Whether `edge` has `size` elements, apart from the copies of a parameter."""
        smaller, larger = sorted([graph.get_shape(edge).numel(), size])
        return smaller == larger or (smaller > 0 and self._copy_count % (larger / smaller) == 0)
