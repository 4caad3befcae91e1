"""One call of the training function: its record, and how its scores arrive."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

Status = Literal["running", "finished", "pruned", "diverged", "interrupted", "not applicable"]


@dataclass
class Run:
    """The record of one candidate's training run with one seed.

    Attributes:
        name: The candidate's name.
        seed: The seed of the run.
        scores: The validation scores in order, averaged over ranks.
        status: `"running"`, `"finished"`, `"pruned"`, `"diverged"`, `"interrupted"` or
            `"not applicable"`.
        reason: Why the candidate is not applicable.
        called_methods: The regularizer's methods that the run called.
        metadata: What release 0.4.0 stored about the run apart from its scores.
        result: What the function returned. Only the best candidate's runs keep it, and it is not
            part of a trial's `state_dict`.
        has_result: Whether `result` is available.
    """

    name: str
    seed: int
    scores: list[float] = field(default_factory=list)
    status: Status = "running"
    reason: str = ""
    called_methods: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    result: Any = field(default=None, repr=False, compare=False)
    has_result: bool = field(default=True, repr=False, compare=False)


_current: ContextVar[tuple[Run, Callable[[float], None]] | None] = ContextVar("run", default=None)


def get_current_run() -> Run | None:
    """Return the run that `tune` is executing, with its `name` and `seed`, or `None` outside it."""
    current = _current.get()
    return current[0] if current else None


def report_score(score: float | Tensor) -> bool:
    """Report a validation score from code that cannot yield, such as a callback.

    Returns:
        Whether the run is pruned or has diverged, so that training should stop. Outside `tune`,
        this function does nothing and returns `False`.
    """
    if (current := _current.get()) is None:
        return False
    run, record_score = current
    if run.status == "running":
        record_score(_read_score(score))
    return run.status != "running"


def execute_run(run: Run, train: Callable[[], Any], record_score: Callable[[float], None]) -> None:
    """Call `train`, and pass its scores to `record_score` until that changes `run.status`."""
    token = _current.set((run, record_score))
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            output = train()
            run.result = _consume_scores(output) if isinstance(output, Iterator) else output
        if not run.scores:
            report_score(run.result)
    finally:
        _current.reset(token)


def _consume_scores(scores: Iterator[Any]) -> Any:
    """Report each score, and return a generator's return value. A pruned generator is closed."""

    def delegate() -> Generator[Any, None, Any]:
        return (yield from scores)

    with closing(delegate()) as generator:
        try:
            while not report_score(next(generator)):
                pass
        except StopIteration as stop:
            return stop.value
    return None


def _read_score(score: Any) -> float:
    try:
        if not isinstance(score, str | bytes | bool):
            return float(score.detach() if isinstance(score, Tensor) else score)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(
        f"train_fn gave the score {score!r:.80}, which is not one number. Yield each validation "
        "score, pass it to report_score(), or return the final score."
    )
