"""Queries on the autograd graph and engine. None of them reads a tensor's values."""

import re
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from mer_plugin._torch.modes import is_transformed

Node = Any
Edge = tuple[Node, int]
"""One output of an operation."""

RESHAPE_OPERATIONS = frozenset(
    {"Clone", "ToCopy", "Alias", "Expand", "Repeat", "Stack", "Cat"}
    | {"View", "UnsafeView", "ReshapeAlias", "Unsqueeze"}
)
_SHIFT_OPERATIONS = RESHAPE_OPERATIONS | {"Add", "Sub"}  # Their Jacobian is constant.
# These map over lists of tensors: output i depends only on item i of each list.
_LIST_OPERATIONS = re.compile(r"Foreach|_DDPSink|BackwardHookFunction")


def get_edge(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.inference_mode(False):
        return get_gradient_edge(tensor).node, 0


def get_edges(tensors: Iterable[Tensor]) -> list[Edge]:
    """The edges of those `tensors` that require a gradient."""
    return [get_edge(tensor) for tensor in tensors if tensor.requires_grad]


def get_operation_name(node: Node) -> str:
    """`"Addmm"` for `AddmmBackward0`, and `"MseLossBackward"` for the derivative of `"MseLoss"`."""
    name: str = node.name().removeprefix("Foreach")
    return name.rpartition("Backward")[0] or name


def is_builtin(node: Node) -> bool:
    """Whether torch defines the operation, as opposed to a custom `autograd.Function`."""
    return not isinstance(node, torch._C._FunctionBase) and "CppNode" not in node.name()


def get_operands(edge: Edge) -> tuple[Edge, ...]:
    """The tensors that `edge` was computed from. One without a gradient has `None` as its node."""
    node, index = edge
    operands: tuple[Edge, ...] = node.next_functions
    if _LIST_OPERATIONS.match(node.name()) and len(operands) % len(node._input_metadata) == 0:
        return operands[index :: len(node._input_metadata)]
    return operands


def get_input_edges(edge: Edge) -> list[Edge]:
    """The operands that require a gradient."""
    return [operand for operand in get_operands(edge) if operand[0] is not None]


def get_shape(edge: Edge) -> torch.Size:
    return torch.Size(edge[0]._input_metadata[edge[1]].shape)


def get_leaf(node: Node) -> Tensor | None:
    return getattr(node, "variable", None)


def sort_topologically(outputs: Iterable[Edge], sources: Container[Edge] = ()) -> list[Edge]:
    """Every edge from `sources` and the leaves to `outputs`, each after its operands."""
    ordered: dict[Edge, None] = {}
    stack = list(outputs)
    while stack:
        if (edge := stack.pop()) in ordered:
            continue
        operands = [] if edge in sources else get_input_edges(edge)
        if pending := [operand for operand in operands if operand not in ordered]:
            stack += [edge, *pending]
        else:
            ordered[edge] = None
    return list(ordered)


def _iterate_ancestors(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Every node upstream of `tensors`, in breadth-first order."""
    queue = deque(node for node, _ in get_edges(tensors))
    visited = set(queue)
    while queue:
        yield (node := queue.popleft())
        for source, _ in node.next_functions:
            if source is not None and source not in visited:
                visited.add(source)
                queue.append(source)


def find_leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors that `tensor.backward()` would give a gradient."""
    return [leaf for leaf in map(get_leaf, _iterate_ancestors([tensor])) if leaf is not None]


def depends_on(tensors: Iterable[Tensor], sources: Iterable[Tensor]) -> bool:
    targets = {s if s.is_leaf else s.grad_fn for s in sources if s.requires_grad}
    return any(getattr(node, "variable", node) in targets for node in _iterate_ancestors(tensors))


def has_gradient_path(adapted: Tensor, initial: Tensor) -> bool:
    """Whether a gradient can still pass from `adapted` to `initial`.

    `torch.compile` shows no graph, so there any tensor counts that is not itself a parameter.
    """
    if torch.compiler.is_compiling():
        return adapted.requires_grad and not isinstance(adapted, torch.nn.Parameter)
    return is_transformed() or (depends_on([adapted], [initial]) and not _is_graph_freed(adapted))


def _is_graph_freed(tensor: Tensor) -> bool:
    """Whether a backward pass has released the nearest saved tensor upstream of `tensor`."""
    for node in _iterate_ancestors([tensor]):
        try:
            if any(isinstance(getattr(node, n), Tensor) for n in _list_saved_names(node.__class__)):
                break
        except RuntimeError:
            return True
    return False


@cache
def _list_saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith(("_saved_", "saved_tensors"))]


def find_shifted_leaves(tensors: Iterable[Tensor]) -> set[Tensor] | None:
    """The leaves upstream of `tensors` if those are only leaves plus constants, else None."""
    trainable = [tensor for tensor in tensors if tensor.requires_grad]
    leaves = {tensor for tensor in trainable if tensor.is_leaf}
    for node in _iterate_ancestors(tensor for tensor in trainable if not tensor.is_leaf):
        if (leaf := get_leaf(node)) is not None:
            leaves.add(leaf)
        elif get_operation_name(node) not in _SHIFT_OPERATIONS:
            return None
    return leaves


def trace_first_operands(tensor: Tensor) -> Iterator[Edge]:
    """`tensor`, its first operand, that one's, and so on: from `p - lr * g` to `p`."""
    edges = get_edges([tensor])
    while edges:
        yield edges[0]
        edges = get_input_edges(edges[0])


def get_version(tensor: Tensor) -> int:
    """The number of in-place modifications."""
    return tensor._version


def queue_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_graph_retained() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_accumulating_backward() -> bool:
    """Whether the running pass is a `backward()` without `inputs`, which adds to every `grad`."""
    return bool(torch.autograd._is_checkpoint_valid())


def will_receive_gradient(tensor: Tensor) -> bool:
    """Whether the running backward pass computes a gradient for `tensor`."""
    try:
        return bool(torch._C._will_engine_execute_node(get_edge(tensor)[0]))
    except RuntimeError:  # It raises for a leaf among the `inputs` of `autograd.grad`.
        return True
