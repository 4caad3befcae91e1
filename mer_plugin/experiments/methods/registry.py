"""The methods by name, and the hyperparameters that each is tuned over."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from mer_plugin._base import format_name
from mer_plugin._labels import ProblemType
from mer_plugin.experiments.methods import heads, mixup, mr_maml, penalties
from mer_plugin.experiments.methods.components import Component


class Entry(NamedTuple):
    # The name of a public regularizer, or else a function of the learner and the hyperparameters.
    factory: str | Callable[..., Component]
    source: str
    weights: tuple[float, ...] = ()
    other_keys: tuple[str, ...] = ()  # hyperparameters that are searched only on request
    has_eta: bool = False
    problem_type: ProblemType | None = None  # if it suits only one
    head_use: Literal["sets", "trains"] | None = None  # what it does to the initial output layer
    change_count: int = 0  # Add 1 when the same run would end differently.

    @property
    def grid(self) -> dict[str, tuple[float, ...]]:
        grid = {"weight": self.weights, "eta": (1,) * self.has_eta}
        return {key: values for key, values in grid.items() if values}


_relative = partial(Entry, source="ours", weights=(1,), head_use="trains", change_count=3)
_baseline = partial(Entry, source="baseline")
_class_baseline = partial(_baseline, problem_type="classification")
_paper = partial(Entry, source="the paper", weights=(0.01, 0.1, 1))
_KL_WEIGHTS = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1)  # MR-MAML's score can peak at either end.

METHODS = {
    "plain": Entry("plain", "no regularizer"),
    "tune": Entry("plain", "ours", change_count=2),
    "normalized-head": Entry("normalized-head", "ours", other_keys=("gain",), head_use="trains"),
    "mean-swap": Entry("mean-swap", "ours"),
    "relative": _relative("relative"),
    "relative-at-once": _relative("relative:wait=False"),
    "relative-no-overlap": _relative("relative:overlap=0", change_count=2),
    "relative-no-memory": _relative("relative:memory=0", change_count=1),
    "shared-answer": Entry(penalties.SharedAnswer, "ours", (3,), problem_type="classification"),
    "shuffle": _class_baseline("shuffle", change_count=1),
    "offset": _baseline("offset", weights=(0.5, 2, 8), problem_type="regression", change_count=1),
    "decay": _baseline(penalties.WeightDecay, weights=(1e-4, 1e-3, 1e-2)),
    "head-decay": _baseline("head-decay", weights=(1, 10, 100), head_use="trains"),
    "taml": _baseline(penalties.TAML, weights=(0.1, 1, 10)),
    "mr-maml": _baseline(mr_maml.MRMAML, weights=_KL_WEIGHTS, change_count=1),
    "mr-maml-adam": _baseline(mr_maml.MRMAMLWithAdam, weights=_KL_WEIGHTS),
    "fresh-adam": _baseline(mr_maml.FreshAdam),
    "metamix": _baseline(mixup.MetaMix, change_count=1),
    "metamix-no-shuffle": _baseline(partial(mixup.MetaMix, shuffles_channels=False)),
    "mlti": _baseline(mixup.MLTI),
    "zeroing": _baseline(heads.Zeroing, head_use="sets"),
    "zeroing-in-tests": _baseline(heads.ZeroingInTests),
    "unicorn": _class_baseline(heads.Unicorn, head_use="sets"),
    "proto-maml": _class_baseline(heads.ProtoMAML, head_use="sets"),
    "protonet": _class_baseline(heads.Prototypical, head_use="sets"),
    "norm-ratio": _paper(penalties.NormRatio, source="the paper's code", has_eta=True),
    **{
        name + suffix: _paper(
            partial(penalties.PaperObjective, name=name, uses_encoder=not suffix),
            has_eta=name not in ("distance", "ratio"),
        )
        for name in ("distance", "ratio", "absolute", "signed", "squared")
        for suffix in ("", "-data")
    },
    "absolute-all-pairs": _paper(
        partial(penalties.PaperObjective, name="absolute", uses_encoder=False, pairs=None),
        has_eta=True,
    ),
}


_COMMON_METHODS = ["plain", "tune", "normalized-head", "relative"]
_COMMON_BASELINES = ["head-decay", "zeroing", "taml", "metamix", "mlti", "mr-maml-adam", "absolute"]
DEFAULT_METHODS = {
    "classification": [*_COMMON_METHODS, "shuffle", "proto-maml", "protonet", *_COMMON_BASELINES],
    "regression": [*_COMMON_METHODS, "mean-swap", "offset", *_COMMON_BASELINES],
}


def get_method_version(label: str) -> int:
    """Return the present version of the method with this label."""
    names = (word for word in re.split("[+:]", label) if word in METHODS)
    return 1 + sum(METHODS[name].change_count for name in names)


@dataclass(frozen=True)
class Method:
    """Entries of `METHODS` used together. A value is keyed by its entry's index and its name."""

    names: tuple[str, ...]
    values: tuple[tuple[tuple[int, str], float], ...] = ()

    def __str__(self) -> str:
        return "+".join(
            format_name(name, {key: f"{value:g}" for (i, key), value in self.values if i == index})
            for index, name in enumerate(self.names)
        )

    @property
    def source(self) -> str:
        return METHODS[self.names[-1]].source

    @property
    def lr_factor(self) -> float:
        """The factor on the task's inner learning rate, and on the logits of prototypes."""
        return next((value for (_, key), value in self.values if key == "lr_factor"), 1.0)

    @property
    def parts(self) -> list[tuple[str | Callable[..., Component], dict[str, float]]]:
        """Each entry's factory with its hyperparameters."""
        return [
            (
                METHODS[name].factory,
                {key: v for (i, key), v in self.values if i == index and key != "lr_factor"},
            )
            for index, name in enumerate(self.names)
        ]

    @property
    def regularizer_name(self) -> str | None:
        """The name for `create_regularizer`, or `None` if a part is no public regularizer."""
        names = [format_name(f, values) for f, values in self.parts if isinstance(f, str)]
        return "+".join(names) if len(names) == len(self.names) else None
