"""Classify autograd operations by whether they can apply a weight matrix to data."""

import re
from enum import Enum, auto
from functools import cache

import torch

from mer_plugin._torch import graph
from mer_plugin._torch.graph import Edge

_PRODUCTS = re.compile(r"(?i)mm$|matmul|conv|linear$|embedding|cdist|euclideandist|attention")
_OPAQUE = re.compile(r"CompiledFunction|CheckpointFunction|DifferentiableGraph")
# With several operands and no pointwise tag: losses, norms, indexing, derivatives and the like.
_WEIGHTLESS = re.compile(
    r"Loss|Entropy|Norm|Index|Scatter|Put|Masked|Cat$|Stack|Copy|Prelu|Triangular|Backward"
    r"|GridSampler|FakeQuantize|^(Fill|Dist|Complex|Polar|LinalgCross|Mv|Addmv|Dot|Vdot)$"
)


class OperationType(Enum):
    PRODUCT = auto()  # a matrix multiplication, convolution, embedding or pairwise distance
    WEIGHTLESS = auto()  # It can apply weights only by broadcasting, which the shapes show.
    OPAQUE = auto()  # a compiled or checkpointed subgraph
    UNKNOWN = auto()


def classify_operation(edge: Edge) -> OperationType:
    """The type of the operation that computed `edge`.

    An operation on a single tensor has no operand that could hold weights. That covers activations,
    pooling, reductions and views. A custom function could hold them in a closure, so it must also
    preserve the shape.
    """
    name, operands = graph.get_operation_name(edge[0]), graph.get_operands(edge)
    if _OPAQUE.search(name):
        return OperationType.OPAQUE
    if graph.is_builtin(edge[0]):
        if _PRODUCTS.search(name):
            return OperationType.PRODUCT
        is_known = len(operands) <= 1 or bool(_WEIGHTLESS.search(name)) or _is_pointwise(name)
    else:
        shapes = [graph.get_shape(operand) for operand in graph.get_input_edges(edge)]
        is_known = len(operands) <= 1 and shapes in ([], [graph.get_shape(edge)])
    return OperationType.WEIGHTLESS if is_known else OperationType.UNKNOWN


@cache
def _is_pointwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, re.sub(r"\B([A-Z])", r"_\1", name).lower(), None)
    overloads = [getattr(operator, each) for each in operator.overloads()] if operator else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
