"""Replay a training step as one CUDA graph, since small networks are bound by kernel launches."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from mer_plugin._episodes import Episode

_WARMUP_STEP_COUNT = 12  # They create the optimizer's state, and settle the penalty's strength.


class GraphedStep:
    """Calls `step` on a batch and its random tensors, and after a warm-up replays it on copies."""

    def __init__(self, step: Callable[[Episode, list[list[Tensor]]], None]) -> None:
        self._step, self._call_count = step, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, batch: Episode, samples: list[list[Tensor]]) -> None:
        self._call_count += 1
        if self._call_count <= _WARMUP_STEP_COUNT:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._step(batch, samples)
            torch.cuda.synchronize()
            return
        if self._call_count == _WARMUP_STEP_COUNT + 1:
            self._inputs = [[tensor.clone() for tensor in group] for group in (batch, *samples)]
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._step(Episode(*self._inputs[0]), self._inputs[1:])
        for target, source in zip(chain(*self._inputs), chain(batch, *samples), strict=True):
            target.copy_(source)
        self._graph.replay()
