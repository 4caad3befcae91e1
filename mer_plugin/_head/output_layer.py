"""Find the head: the parameters that produce the prediction and are used for nothing else."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from mer_plugin._head.context import OutputLayer, SelectionContext
from mer_plugin._head.graph_analysis import GraphAnalysis, HeadParameter, is_matrix
from mer_plugin._head.operations import OperationType, classify_operation
from mer_plugin._head.shapes import Layers
from mer_plugin._head.updates import has_embedding_update, has_normalized_update, has_softmax_update
from mer_plugin._tasks.alignment import EPISODE_HINT
from mer_plugin._tasks.inputs import format_names
from mer_plugin._torch import graph

_NO_HEAD = (
    "the last layer is frozen, is not adapted, shares its weights with an earlier one, or gives "
    "embeddings that are compared with each other. A penalty on a hidden layer would harm such a "
    f"model. {EPISODE_HINT} If an adapted layer does give the prediction"
)
_NO_GRAPH = (
    "no autograd graph shows the last layer, and the shapes and updates do not show that one is "
    f"last and linear. If the last layer is frozen or tied: {EPISODE_HINT} Otherwise use MERHook, "
    "which reads the graph of the loss. Alternatively"
)


def find_output_layer(context: SelectionContext) -> OutputLayer:
    """The explicit solver, or else the head that the graph shows, or else the one that shapes do.

    Raises:
        ValueError: The evidence does not identify a head. The message has a `solver=` to paste.
    """
    layers, heads = Layers(context), _find_graph_heads(context)
    if context.has_explicit_solver:
        layer = _describe_layer(context, layers, context.solver, heads or {})
        return layer._replace(normalized_axes=()) if _is_single_direction(context, layer) else layer

    names = layers.find_head() if heads is None else _list_graph_heads(context, layers, heads)
    if not names or not _is_valid_head(context, layers, names):
        context.evidence.unused_names = []
        if up_projections := layers.find_up_projections():
            return OutputLayer(up_projections, is_low_rank=True)
        candidates = [repr(layers.members[name]) for name in reversed(layers.list_adapted())]
        cause = _NO_GRAPH if heads is None and not names else _NO_HEAD
        raise ValueError(
            f"Cannot tell the output layer: {cause}, name it: "
            f"solver={(candidates or [repr(list(context.solver))])[0]}. "
            f"The candidates are: {format_names(candidates)}."
        )
    layer = _describe_layer(context, layers, names, heads or {})
    if _is_single_direction(context, layer):
        raise ValueError(
            "The output layer has one output and is normalized, so the penalty can neither shrink "
            "it nor make its rows equal. Use offset_labels, or to pull it to zero regardless, "
            f"solver={list(names)}."
        )
    return layer


def uses_any(tensors: Iterable[Tensor], loss: Tensor | None) -> bool:
    """Whether `loss`, or without it an inner gradient, uses any of the adapted `tensors`."""
    edges = graph.get_edges(tensors)
    if loss is not None:
        return not set(edges).isdisjoint(graph.sort_topologically([graph.get_edge(loss)]))
    return OperationType.PRODUCT in map(classify_operation, graph.sort_topologically(edges))


def _list_graph_heads(
    context: SelectionContext, layers: Layers, heads: Mapping[str, HeadParameter]
) -> tuple[str, ...]:
    """The names of `heads`, and of the alternatives that other tasks may be routed to."""
    if unknown := {head.unknown_operation for head in heads.values() if head.unknown_operation}:
        raise ValueError(
            f"Cannot tell the output layer: the operation {format_names(sorted(unknown))} is not "
            "known, and may itself apply the last weights. If these parameters give the "
            f"prediction, name them: solver={[name for name in context.solver if name in heads]}."
        )
    evidence = context.evidence
    unused = (name for name in layers.list_trainable() if name not in evidence.used_names)
    evidence.unused_names = [name for name in unused if is_matrix(context.initial[name])]
    alternatives = layers.find_alternative_heads(heads, evidence.unused_names)
    return tuple(name for name in context.solver if name in heads or name in alternatives)


def _is_valid_head(context: SelectionContext, layers: Layers, names: tuple[str, ...]) -> bool:
    """Whether the inner loop adapts it, and it is neither hidden nor tied nor gives embeddings."""
    if not context.is_adapted(names) and context.is_adapted(context.solver):
        return False
    # Under a linear loss, a frozen last layer enters the inner gradients only as a constant.
    if context.loss is None and any(
        layers.precedes_frozen_layer(n) and not has_softmax_update(context, n) for n in names
    ):
        return False
    return not any(
        layers.is_tied(name) or has_embedding_update(context, name, layers.members.get(name, []))
        for name in names
    )


def _describe_layer(
    context: SelectionContext,
    layers: Layers,
    names: tuple[str, ...],
    heads: Mapping[str, HeadParameter],
) -> OutputLayer:
    axes = {name: heads[name].normalized_axis for name in names if name in heads}
    is_normalized = (
        any(axis is not None for axis in axes.values())
        or any(map(layers.has_norm_parametrization, names))
        or (not axes and any(has_normalized_update(context, name) for name in names))
    )
    is_regression = bool(axes) and not any(
        heads[name].gives_logits or has_softmax_update(context, name) for name in axes
    )
    normalized_axes = tuple(axes.get(name) or 0 for name in names) if is_normalized else ()
    return OutputLayer(names, normalized_axes, is_regression)


def _is_single_direction(context: SelectionContext, layer: OutputLayer) -> bool:
    """Whether the head is normalized and has one output."""
    shapes = (context.initial[name].shape for name in layer.names)
    sizes = [
        shape[axis] for shape, axis in zip(shapes, layer.normalized_axes, strict=False) if shape
    ]
    return set(sizes) == {1}


def _find_graph_heads(context: SelectionContext) -> dict[str, HeadParameter] | None:
    """The heads in the graphs of these tasks and earlier ones, or None if there is no graph."""
    if torch.compiler.is_compiling():
        return None
    evidence = context.evidence
    for index, adapted in enumerate(context.adapted):
        unused = (t for n, t in adapted.items() if n not in evidence.used_names and is_matrix(t))
        if index > 0 and not uses_any(unused, None):
            continue
        analysis, heads = _analyze_task(adapted, context.initial, None if index else context.loss)
        if heads is None or (analysis.has_opaque_subgraph and not heads):
            return None
        # A parameter is a head only if it is one in every task that uses it.
        hidden = (evidence.used_names - evidence.heads.keys()) | (
            analysis.used_names - heads.keys()
        )
        evidence.heads = {
            n: head for n, head in (heads | evidence.heads).items() if n not in hidden
        }
        evidence.used_names |= analysis.used_names
    if not evidence.used_names:
        return None
    return {name: head for name, head in evidence.heads.items() if name in context.solver}


def _analyze_task(
    adapted: dict[str, Tensor], initial: dict[str, Tensor], loss: Tensor | None
) -> tuple[GraphAnalysis, dict[str, HeadParameter] | None]:
    """Read the graph of the query loss, or else that of the inner gradients."""
    copy_count = max(adapted[name].numel() // max(initial[name].numel(), 1) for name in adapted)
    if loss is not None:
        analysis = GraphAnalysis([loss], adapted, initial, copy_count)
        if analysis.used_names:
            return analysis, analysis.find_loss_heads(loss)
    sources = {name: initial[name] for name in adapted}
    analysis = GraphAnalysis(adapted.values(), sources, initial, copy_count)
    return analysis, analysis.find_update_heads(adapted)
