"""Objectives by name."""

from collections.abc import Iterable
from inspect import signature
from typing import Any

from mer_plugin import objectives
from mer_plugin.objectives import Objective

OBJECTIVE_TYPES: dict[str, type[Objective]] = {
    "relative": objectives.Relative,
    "head-decay": objectives.HeadDecay,
    "distance": objectives.Distance,
    "ratio": objectives.Ratio,
    "absolute": objectives.Absolute,
    "signed": objectives.Signed,
    "squared": objectives.Squared,
}


def create_objective(objective: Objective | str | None, arguments: dict[str, Any]) -> Objective:
    """Return the objective. For `None` that is `relative`, or `absolute` if `eta` is given."""
    if isinstance(objective, Objective):
        if arguments:
            raise ValueError(
                f"{', '.join(arguments)} would be ignored beside an Objective instance. "
                f"Pass them to {type(objective).__name__}(...)."
            )
        return objective
    name = objective or ("absolute" if "eta" in arguments else "relative")
    if name not in OBJECTIVE_TYPES:
        raise ValueError(
            f"Unknown objective {name!r}. "
            f"Choose from {tuple(OBJECTIVE_TYPES)}, or pass an Objective()."
        )
    require_arguments(name, arguments)
    return OBJECTIVE_TYPES[name](**arguments)


def require_arguments(name: str, argument_names: Iterable[str]) -> None:
    """Raise if the objective `name` would ignore one of `argument_names`."""
    for argument in argument_names:
        owners = tuple(
            key for key, cls in OBJECTIVE_TYPES.items() if argument in signature(cls).parameters
        )
        if name not in owners:
            raise ValueError(
                f"{argument} would be ignored by the objective {name!r}. "
                f"Leave it out, or name an objective that has it: {owners}."
            )
