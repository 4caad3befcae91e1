"""A regularizer's own random number generator."""

import zlib

import torch
from torch import Generator, Tensor

from mer_plugin._geometry.distributed import get_rank
from mer_plugin._torch.state import Stateful


class RandomState(Stateful):
    """A CPU generator that is saved in `state_dict`.

    It is seeded at its first use from `torch.initial_seed()`, so `torch.manual_seed` fixes it
    whether that is called before or after the regularizer is created.

    Args:
        stream_name: Keeps its numbers apart from those of other generators with the same seed.
    """

    def __init__(self, stream_name: str) -> None:
        super().__init__()
        self.stream_name = stream_name
        self._generator: Generator | None = None

    @property
    def generator(self) -> Generator:
        if self._generator is None:
            seed = zlib.crc32(f"{self.stream_name} {torch.initial_seed()} {get_rank()}".encode())
            self._generator = Generator("cpu").manual_seed(seed)
        return self._generator

    def get_state(self) -> dict[str, Tensor]:
        return {} if self._generator is None else {"generator": self._generator.get_state()}

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._generator = Generator("cpu").set_state(state["generator"].cpu()) if state else None
