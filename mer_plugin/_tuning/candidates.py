"""The candidates of a search, and whether the training function can use each one."""

from collections.abc import Collection, Mapping, Sequence
from traceback import walk_tb
from typing import Any

from mer_plugin._base import USAGE_LINES, Regularizer
from mer_plugin._labels import ProblemType, require_problem_type
from mer_plugin._tuning.rules import BASELINE_NAME
from mer_plugin.regularizers import create_regularizer

# The order matters for the cost alone: a strong candidate early on prunes the later ones sooner.
DEFAULT_CANDIDATES = {
    "classification": ("plain", "normalized-head", "relative:wait=False", "shuffle"),
    "regression": ("plain", "mean-swap", "normalized-head", "relative:wait=False"),
}

Candidates = Sequence[str | Regularizer] | Mapping[str, Any]


def read_candidates(
    candidates: Candidates | None, problem_type: ProblemType | None
) -> dict[str, Any]:
    """Return the candidates by name. The baseline comes first, so that it is never pruned."""
    if problem_type is not None or candidates is None:
        require_problem_type(problem_type)
    if candidates is None:
        candidates = DEFAULT_CANDIDATES[str(problem_type)]
    if not isinstance(candidates, Mapping):
        is_list = isinstance(candidates, Sequence) and not isinstance(candidates, str)
        if not is_list or not all(isinstance(entry, str | Regularizer) for entry in candidates):
            raise TypeError(
                f"candidates is {candidates!r:.200}. Pass a list of names or regularizers, "
                "or a dict from names to any objects."
            )
        regularizers = [
            create_regularizer(entry, problem_type=problem_type)
            if isinstance(entry, str)
            else entry
            for entry in candidates
        ]
        names = [regularizer.name for regularizer in regularizers]
        if len(set(names)) < len(names):
            raise ValueError(f"candidates has duplicate names: {names}. Pass a dict of objects.")
        candidates = dict(zip(names, regularizers, strict=True))
    if not candidates or not all(isinstance(name, str) for name in candidates):
        raise ValueError(f"candidates has the names {list(candidates)}. Pass one or more strings.")
    return dict(sorted(candidates.items(), key=lambda item: item[0] != BASELINE_NAME))


def describe_missing_calls(required_methods: Collection[str], called: Collection[str]) -> str:
    """Return the lines that a loop lacks to call all `required_methods`, or an empty string."""
    return "\n".join(
        f"train_fn never called {name}() in training mode. To use it, add: {line}"
        for name, line in USAGE_LINES.items()
        if name in required_methods and name not in called
    )


def is_unsupported_input_error(error: BaseException) -> bool:
    """Return whether this library's input validation raised `error`, and not the user's code."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    package, _, module = frame.f_globals.get("__name__", "").partition(".")
    if package != "mer_plugin" or module.startswith("_tuning"):
        return False
    # Elsewhere a RuntimeError is a fault of the loop, and its subclasses include out-of-memory.
    is_ineffective = type(error) is RuntimeError and module.startswith("regularizers")
    return is_ineffective or isinstance(error, ValueError | TypeError)
