"""Resolve the arguments `solver` and `encoder` to parameter names."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mer_plugin._tasks.inputs import canonicalize_name, format_names

Selector = str | Sequence[str] | Callable[[str], bool]


class Selection(NamedTuple):
    """The names of the parameters that the regularizer uses."""

    solver: tuple[str, ...]
    encoder: tuple[str, ...]


def select_parameters(
    parameter_names: Iterable[str], solver: Selector | None, encoder: Selector | None
) -> Selection:
    """By default, the solver is every parameter outside the encoder."""
    names = list(parameter_names)
    encoder_names = () if encoder is None else _match_selector(encoder, names, "encoder")
    other_names = tuple(name for name in names if name not in encoder_names)
    solver_names = other_names if solver is None else _match_selector(solver, names, "solver")
    if not solver_names or any(name in encoder_names for name in solver_names):
        raise ValueError(
            f"The encoder takes {format_names(encoder_names)}, which leaves the solver no "
            "parameters of its own. Select parts that do not overlap."
        )
    return Selection(solver_names, encoder_names)


def _match_selector(selector: Selector, names: list[str], argument_name: str) -> tuple[str, ...]:
    if callable(selector):
        matches = {"the predicate": [name for name in names if selector(name)]}
    else:
        prefixes = [selector] if isinstance(selector, str) else selector
        matches = {repr(each): [n for n in names if _has_prefix(n, each)] for each in prefixes}
    for label, matched_names in (matches or {"an empty list": []}).items():
        if not matched_names:
            raise ValueError(
                f"{argument_name}: {label} matches no parameter. "
                f"Choose from: {format_names(names)}."
            )
    return tuple(name for name in names if any(name in each for each in matches.values()))


def _has_prefix(name: str, prefix: str) -> bool:
    """A prefix matches whole dotted parts."""
    return f"{name}.".startswith(canonicalize_name(prefix.rstrip(".") + ".") if prefix else "")
