"""Regularizers by name."""

import re
from ast import literal_eval
from collections.abc import Callable
from contextlib import suppress
from inspect import signature
from typing import Any

from mer_plugin._base import Regularizer
from mer_plugin._labels import ProblemType, require_problem_type
from mer_plugin._regularizer import MutualExclusivenessRegularizer
from mer_plugin.objectives._registry import OBJECTIVE_TYPES
from mer_plugin.regularizers._composite import Composite
from mer_plugin.regularizers.mean_swap import MeanSwap
from mer_plugin.regularizers.normalized_head import NormalizedHead
from mer_plugin.regularizers.relabelling import Offset, Shuffle

_CLASSES: dict[str, Callable[..., Regularizer]] = {
    each.registered_name: each for each in (Regularizer, NormalizedHead, MeanSwap, Shuffle, Offset)
}
_PENALTY_KEYS = ("weight", "solver", "encoder", "pairs", "generator", "process_group")
_TEXT_KEYS = ("solver", "encoder", "problem_type", "label_format")
_PROBLEM_TYPES = {"shuffle": "classification", "offset": "regression"}  # The others suit both.


def create_regularizer(
    name: str, *, problem_type: ProblemType | None = None, **hyperparameters: Any
) -> Regularizer:
    """Build a regularizer from its name, such as `"mean-swap+relative:weight=0.5"`.

    Args:
        name: `plain`, `normalized-head`, `mean-swap`, `shuffle`, `offset`, `head-decay`,
            `relative`, or one of the paper's `distance`, `ratio`, `absolute`, `signed` and
            `squared`. Each may be followed by `:key=value`, and several are joined by `+`.
        problem_type: `"classification"` or `"regression"`. `normalized-head` needs it.
        hyperparameters: The same as `:key=value`, for the one part of `name` that has `key`.
    """
    if problem_type is not None:
        require_problem_type(problem_type)
    parts = [
        (part_name, {key: _parse_value(key, text) for key, text in assignments.items()})
        for part_name, assignments in split_name(name)
    ]
    for key, value in hyperparameters.items():
        owners = [arguments for part_name, arguments in parts if key in _get_keys(part_name)]
        if len(owners) > 1:
            raise ValueError(f"Several parts of {name!r} have {key}. Write it as `:{key}={value}`.")
        (owners[0] if owners else parts[0][1])[key] = value
    regularizers = [_create_part(*part, problem_type) for part in parts]
    return regularizers[0] if len(regularizers) == 1 else Composite(*regularizers)


def split_name(name: str) -> list[tuple[str, dict[str, str]]]:
    """Split `a:key=value+b` into each part's name and assignments. `1e+3` stays whole."""
    if not isinstance(name, str):
        raise TypeError(f"name is a {type(name).__name__}. Pass a string such as 'relative'.")
    parts = []
    for part in re.split(r"\+(?!\d)", name):
        part_name, *assignments = part.split(":")
        pairs = (assignment.partition("=") for assignment in assignments)
        values = {key.strip().lower(): value.strip() for key, _, value in pairs}
        parts.append((part_name.strip().lower(), values))
    return parts


def _parse_value(key: str, text: str) -> Any:
    value: Any = text
    with suppress(ValueError, SyntaxError):
        value = literal_eval(text.capitalize() if text in ("true", "false") else text)
    is_scalar = value is None or isinstance(value, int | float)
    if key in _TEXT_KEYS:
        return text if is_scalar else value  # `solver=2` names a layer of a Sequential.
    if not is_scalar:
        raise ValueError(f"Cannot read '{key}={text}'. Give one number, True or False.")
    return value


def _get_keys(name: str) -> list[str]:
    """Return the hyperparameters that the regularizer with this name takes."""
    if name not in _CLASSES | OBJECTIVE_TYPES:
        names = ", ".join(_CLASSES | OBJECTIVE_TYPES)
        raise ValueError(f"Unknown regularizer {name!r}. Choose from: {names}.")
    parameters = signature(_CLASSES.get(name) or OBJECTIVE_TYPES[name]).parameters.values()
    keys = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return keys if name in _CLASSES else [*keys, *_PENALTY_KEYS]


def _create_part(name: str, arguments: dict[str, Any], problem_type: str | None) -> Regularizer:
    keys = _get_keys(name)
    for key in arguments.keys() - set(keys):
        raise ValueError(
            f"{name} has no hyperparameter {key!r}. It has: {', '.join(keys) or 'none'}."
        )
    expected_type = arguments.get("problem_type") or _PROBLEM_TYPES.get(name, problem_type)
    if problem_type not in (None, expected_type):
        raise ValueError(f"{name} is for {expected_type}, but problem_type is {problem_type!r}.")
    if "problem_type" in keys:
        arguments["problem_type"] = expected_type
    if name in _CLASSES:
        return _CLASSES[name](**arguments)
    penalty_arguments = {key: arguments.pop(key) for key in _PENALTY_KEYS if key in arguments}
    return MutualExclusivenessRegularizer(OBJECTIVE_TYPES[name](**arguments), **penalty_arguments)
