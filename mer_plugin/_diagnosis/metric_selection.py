"""Select the metric that the labels and predictions prove, or ask for what they leave open."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mer_plugin._diagnosis.metrics import Accuracy, MeanSquaredError
from mer_plugin._episodes import Episode
from mer_plugin._labels import VOID_INDEX, LabelFormat, ProblemType, find_class_dim, read_values


def select_metric(
    episodes: list[Episode],
    outputs: list[Tensor],
    problem_type: ProblemType | None,
    class_dim: int | None,
) -> Accuracy | MeanSquaredError | None:
    """Return the metric, or `None` if none fits. `outputs` are those of the first episodes."""
    labels = [y for episode in episodes for y in episode[1::2]]
    pairs = list(zip(outputs, labels[1::2], strict=False))
    values = read_values(labels)
    label_format = LabelFormat(min_class=-1 if values == {-1, 1} else 0)
    if any(output.numel() != y.numel() for output, y in pairs):
        if problem_type == "regression" or not all(value.is_integer() for value in values):
            return None
        return _select_logit_dim(pairs, label_format, class_dim)

    if problem_type == "regression":
        return MeanSquaredError()
    # One-hot rows may have a different width in each task, and a row of zeros is padding.
    class_dims = {find_class_dim([y.float() for y in episode[1::2]]) for episode in episodes}
    if len(class_dims) == 1 and (dim := class_dims.pop()) is not None:
        if len(values - {0}) > 2 and not problem_type:  # Label smoothing gives two values.
            raise _create_problem_type_error("Each row of labels sums to 1")
        return Accuracy(LabelFormat(dim), dim)
    is_smoothed = len(values) == 2 and all(0 < value < 1 for value in values)
    if is_smoothed and not problem_type:
        raise _create_problem_type_error(f"The labels are all in {sorted(values)}")
    if is_smoothed or values <= {-1, 0, 1}:
        if _is_multi_label(episodes, problem_type, class_dim):
            label_format = label_format._replace(class_dim=-1)
        are_probabilities = all(((output >= 0) & (output <= 1)).all() for output in outputs)
        return Accuracy(label_format, threshold=0.5 * are_probabilities)
    return MeanSquaredError() if labels[0].is_floating_point() and not problem_type else None


def _select_logit_dim(
    pairs: list[tuple[Tensor, Tensor]], label_format: LabelFormat, class_dim: int | None
) -> Accuracy | None:
    shape, metrics = pairs[0][0].shape, []
    for dim in range(1, len(shape)):
        if dim in ((1, len(shape) - 1) if class_dim is None else (class_dim % len(shape),)):
            metric = Accuracy(label_format._replace(has_void=shape[dim] <= VOID_INDEX), dim)
            metrics += [metric] if all(metric.accepts_shape(*pair) for pair in pairs) else []
    if len(metrics) > 1:
        raise ValueError(
            f"The prediction has shape {tuple(shape)}, so its classes may be on dimension 1 or on "
            "the last. Pass class_dim=1 or class_dim=-1."
        )
    return metrics[0] if metrics else None


def _is_multi_label(
    episodes: list[Episode], problem_type: ProblemType | None, class_dim: int | None
) -> bool:
    """Whether binary labels have one column a class, as opposed to one column a token."""
    shape, *other_shapes = {y.shape[1:] for episode in episodes for y in episode[1::2]}
    if other_shapes or len(shape) != 1 or shape[0] == 1:
        return False
    if class_dim is not None or not _has_token_dim(episodes[0].query_x, shape[0]):
        return True
    if not problem_type:
        raise ValueError(
            f"The {shape[0]} binary labels of an example may belong to its tokens, or to classes. "
            "Pass problem_type='classification', and for multi-label rows also class_dim=-1."
        )
    return False


def _has_token_dim(inputs: Any, size: int) -> bool:
    """Whether `inputs` has token ids or a sequence of features with a dimension of this size."""
    if isinstance(inputs, Mapping | tuple | list):
        parts = inputs.values() if isinstance(inputs, Mapping) else inputs
        return any(_has_token_dim(part, size) for part in parts)
    if not isinstance(inputs, Tensor) or size not in inputs.shape[1:]:
        return False
    return inputs.ndim > 2 or not inputs.is_floating_point()


def _create_problem_type_error(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, so they may be class probabilities or targets. Pass "
        "problem_type='classification' or problem_type='regression'."
    )
