"""A run's checkpoint, as a safetensors file of format version 1."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from mer_plugin._files import write_atomically
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.run.trainer import Trainer


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    state = {f"model.{name}": value for name, value in trainer.modules.state_dict().items()}
    for index, moments in trainer.optimizer.state_dict()["state"].items():
        state |= {f"adam.{index}.{name}": value for name, value in moments.items()}
    state["generator"] = trainer.generator.get_state()
    state["steps"] = torch.tensor(trainer.step_count)
    state["curve"] = torch.tensor(trainer.curve, dtype=torch.float64)
    state["method_version"] = torch.tensor(trainer.version)
    tensors = {name: value.contiguous() for name, value in state.items()}
    write_atomically(path, save(tensors, {"version": "1"}))


def load_checkpoint(trainer: Trainer, path: Path) -> None:
    try:
        state = load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged. Delete it to start that run again.") from error
    is_current = trainer.version == (version := int(state.get("method_version", 1)))
    if version == 1 and not is_current:  # Release 0.1 stored no gate, which was always open.
        for index in range(len(trainer.modules)):
            state.setdefault(f"model.{index}.mer.gate.level", torch.tensor(0.0))
    trainer.modules.load_state_dict(
        {key.removeprefix("model."): state[key] for key in state if key.startswith("model.")},
        strict=is_current,
    )
    # An earlier version of a method may have had other parameters, which follow the learner's.
    parameters = trainer.parameters if is_current else list(trainer.learner.parameters())
    adam = trainer.optimizer.state_dict()
    for key in (key for key in state if key.startswith("adam.")):
        _, index_text, name = key.split(".")
        if (index := int(index_text)) < len(parameters):
            # The fused step needs each moment laid out in memory like its parameter.
            moment = torch.empty_like(state[key] if name == "step" else parameters[index])
            adam["state"].setdefault(index, {})[name] = moment.copy_(state[key])
    trainer.optimizer.load_state_dict(adam)
    trainer.generator.set_state(state["generator"])
    trainer.version, trainer.step_count = version, int(state["steps"])
    trainer.curve = [(int(step), score) for step, score in state["curve"].tolist()]
