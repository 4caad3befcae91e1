"""Convert the `state_dict` of a trial of release 0.4.0 (version 1) to version 2."""

import math
import re
from collections.abc import Mapping
from typing import Any

_STATUSES = {"lost": "pruned", "diverged": "diverged"}
_OFFSET_STANDARD_DEVIATIONS = 2  # the largest offset of `trial.relabel` in 0.4.0


def migrate_version_1(state: Mapping[str, Any], maximize: bool) -> dict[str, Any]:
    """Return version 2 of `state`. Version 1 negated maximized scores without recording it."""
    if not state:  # The optimizer had not stepped yet.
        return {"version": 2, "maximize": maximize, "best_name": None, "runs": []}
    search, runs = state["race"], list[dict[str, Any]]()
    for index, stored_run in enumerate(search["runners"]):
        name = _convert_name(state["names"][index], state)
        if any(run["name"] == name for run in runs):
            name = f"{name} #{index}"
        status = _STATUSES.get(
            stored_run["out"], "finished" if search["finished"] else "interrupted"
        )
        metadata = {
            "name": state["names"][index],
            "steps": [step for step, _ in stored_run["curve"]],
            "regularizer_state": state["regularizers"][index],
            "snapshot": state["snapshots"].get(index),
        }
        scores = [-cost if maximize else cost for _, cost in stored_run["curve"]]
        runs.append(
            {"name": name, "seed": 0, "scores": scores, "status": status, "metadata": metadata}
        )
    best_name = runs[search["current"]]["name"] if search["finished"] else None
    return {"version": 2, "maximize": maximize, "best_name": best_name, "runs": runs}


def _convert_name(name: str, state: Mapping[str, Any]) -> str:
    """Convert a name such as `relabel + relative, weight 5` to `create_regularizer`'s syntax."""
    labels = state["labels"]
    variance = max(labels["mean_square"] - labels["mean"] ** 2, 0)
    offset_name = f"offset:weight={_OFFSET_STANDARD_DEVIATIONS * math.sqrt(variance):.3g}"
    name = re.sub("^relabel", "shuffle" if labels["ways"] else offset_name, name)
    name = name.replace("no remedy", "plain").replace(", weight ", ":weight=").replace(" + ", "+")
    # Only the default candidates had a favoured one, and they did not wait.
    is_default = any(run["favoured"] for run in state["race"]["runners"])
    return f"{name}:wait=False" if is_default and "relative:" in name else name
