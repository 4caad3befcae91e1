"""Load every released form of the regularizer's `state_dict`."""

from typing import Any

import torch
from torch import nn

# What a run of an earlier release implies for the keys that it lacks: its gate is past the start of
# training, and its classifier's penalty stays at full strength.
_IMPLIED_STATE = {"gate.peak": 3.0, "label_test.call_count": 10, "label_test.distance_sum": 10}


def migrate_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """A pre-hook for `load_state_dict`. Submodules without an entry in `state` are reset."""
    if not any(key.startswith(prefix) for key in state):
        tensors = [*module.named_parameters(), *module.named_buffers()]
        state.update({prefix + name: tensor for name, tensor in tensors})
        if "version" in metadata:  # There was a regularizer, of release 0.1, which had no gate.
            state[f"{prefix}gate.level"] = torch.tensor(0.0)
    # Releases 0.2 and 0.3 stored these keys with any objective.
    level = state.pop(f"{prefix}gate.level", None)
    state.pop(f"{prefix}gate.first_length", None)
    level_key = f"{prefix}objective.gate.level"
    if level is not None and level_key in module.state_dict(prefix=prefix):
        state[level_key] = level.float()
    if level_key in state:
        for name, value in _IMPLIED_STATE.items():
            state.setdefault(f"{prefix}objective.{name}", torch.tensor(value).float())
