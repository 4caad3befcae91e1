"""A callback through which Lightning's `Trainer.fit` reports its scores to `tune`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mer_plugin import report_score

# Lightning is distributed under two names, and each Trainer accepts only its own Callback class.
_CALLBACK_CLASSES = [
    import_module(name).Callback for name in ("lightning", "pytorch_lightning") if find_spec(name)
]


class TuneCallback(*_CALLBACK_CLASSES):  # type: ignore[misc]
    """Report a metric after each validation of `fit`, and stop training if the run is pruned.

    Outside `tune`, the callback does nothing.

    Args:
        monitor: The name under which the module logs the validation score.
    """

    def __init__(self, monitor: str) -> None:
        self.monitor = monitor

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        if self.monitor not in trainer.callback_metrics:
            raise ValueError(
                f"monitor is {self.monitor!r}, but the module logged only "
                f"{list(trainer.callback_metrics)}. Log the score in validation_step."
            )
        if report_score(trainer.callback_metrics[self.monitor]):
            trainer.should_stop = True
