"""From text like `decay+relative` or `absolute:weight=0.1,1:eta=2` to the methods to try."""

import math
from dataclasses import dataclass
from itertools import product

from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.methods.registry import METHODS, Method
from mer_plugin.regularizers._registry import split_name

_MAX_GRID_SIZE = 8  # A default grid stops growing at this many values.
_LR_FACTORS = (0.25, 1, 4)  # the grid of `lr_factor=auto`


@dataclass
class Sweep:
    """A grid over hyperparameters, each keyed by the index of its entry and by its name."""

    names: tuple[str, ...]
    grid: dict[tuple[int, str], list[float]]
    default_keys: set[tuple[int, str]]  # Only their grids grow.

    @property
    def methods(self) -> list[Method]:
        return [
            Method(self.names, tuple(zip(self.grid, values, strict=True)))
            for values in product(*self.grid.values())
        ]

    def extend_grid(self, best: Method) -> bool:
        """Add a value beyond each edge that `best` lies on, and return whether there was one."""
        method_count = len(self.methods)
        for key, value in best.values:
            values = sorted(self.grid[key])
            if key in self.default_keys and 1 < len(values) < _MAX_GRID_SIZE:
                for edge, inner in (values[0], values[1]), (values[-1], values[-2]):
                    if value == edge:
                        self.grid[key].append(float(f"{edge * edge / inner:g}"))
        return len(self.methods) > method_count


def parse_sweep(text: str, problem_type: str) -> Sweep:
    parts = split_name(text)
    sweep = Sweep(tuple(name for name, _ in parts), {}, set())
    _check_names(sweep.names, problem_type)
    for index, (name, assignments) in enumerate(parts):
        defaults = METHODS[name].grid
        if assignments.get("lr_factor") == "auto":
            defaults["lr_factor"] = _LR_FACTORS
            del assignments["lr_factor"]
        listed = {key: _parse_values(name, key, text) for key, text in assignments.items()}
        sweep.grid |= {(index, key): list(values) for key, values in (defaults | listed).items()}
        sweep.default_keys |= {(index, key) for key in defaults if key not in listed}
    if sum(key == "lr_factor" for _, key in sweep.grid) > 1:
        raise InputError(f"{text!r} has lr_factor twice. Give it once, for the whole method.")
    return sweep


def _check_names(names: tuple[str, ...], problem_type: str) -> None:
    for name in names:
        if name not in METHODS:
            raise InputError(f"Unknown method {name!r}. Choose from: {', '.join(METHODS)}.")
        if METHODS[name].problem_type not in (None, problem_type):
            raise InputError(
                f"{name} is for {METHODS[name].problem_type}, and this task is {problem_type}. "
                "Leave it out. To relabel, use 'shuffle' for classes and 'offset' for targets."
            )
    if "tune" in names and len(names) > 1:
        raise InputError(
            "tune selects the regularizer itself, so it cannot be joined. Run it alone."
        )
    head_users = [name for name in names if METHODS[name].head_use]
    if len(head_users) > 1 and any(METHODS[name].head_use == "sets" for name in head_users):
        raise InputError(
            f"{' and '.join(head_users)} each decide where the output layer starts. Run them apart."
        )


def _parse_values(name: str, key: str, text: str) -> tuple[float, ...]:
    keys = [*METHODS[name].grid, *METHODS[name].other_keys, "lr_factor"]
    if key not in keys:
        raise InputError(f"{name} has no hyperparameter {key!r}. It has: {', '.join(keys)}.")
    try:
        values = tuple(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        values = (math.nan,)
    if not all(0 <= value < math.inf for value in values):
        raise InputError(f"Cannot read '{key}={text}'. Give numbers from 0 up, like {key}=0.1,1.")
    return values
