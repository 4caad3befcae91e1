"""Which pairs of tasks are compared."""

from itertools import count
from random import Random
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from mer_plugin._torch.modes import disable_transforms, is_capturing
from mer_plugin._torch.state import Stateful

_MAX_PERMUTED_PAIR_COUNT = 2**13  # Up to 128 tasks, permuting all pairs takes under 0.1 ms.
_sampler_ids = count()
_samplers: "WeakValueDictionary[int, PairSampler]" = WeakValueDictionary()


def count_pairs(task_count: int) -> int:
    return task_count * (task_count - 1) // 2


def list_all_pairs(task_count: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the first and the second task index of each pair, in the order of `torch.pdist`."""
    return torch.triu_indices(task_count, task_count, 1, device=device).unbind()


def get_pair_index(first: Tensor, second: Tensor, task_count: int) -> Tensor:
    """Return the positions in `list_all_pairs` of the pairs with `first < second`."""
    return first * (2 * task_count - first - 3) // 2 + second - 1


class PairSampler(Stateful):
    """Draws distinct pairs without touching the global random state."""

    def __init__(self, pairs: int, generator: torch.Generator | None) -> None:
        super().__init__()
        if isinstance(pairs, bool) or not isinstance(pairs, int) or pairs < 1:
            raise ValueError(f"pairs is {pairs!r}. Pass a positive integer, or None for all pairs.")
        self.pairs = pairs
        self.generator = generator or torch.Generator().manual_seed(torch.initial_seed())
        self._id = next(_sampler_ids)
        _samplers[self._id] = self
        self._peeked: dict[int, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[int, torch.Generator]]:
        return PairSampler, (self.pairs, self.generator)

    def get_state(self) -> dict[str, Tensor]:
        return {"generator": self.generator.get_state()}

    def set_state(self, state: dict[str, Tensor]) -> None:
        if state:
            self.generator.set_state(state["generator"].cpu())

    def peek_task_indices(self, task_count: int) -> set[int]:
        """Return the tasks in the next draw among `task_count`, without advancing the generator."""
        state = self.generator.get_state()
        self._peeked = {task_count: self._draw_pairs(task_count)}
        self.generator.set_state(state)
        return set(self._peeked[task_count].flatten().tolist())

    def forward(self, task_count: int) -> Tensor:
        """Return `[2, pairs]` task indices, on the CPU."""
        if torch.compiler.is_compiling():
            drawn: Tensor = torch.ops.mer_plugin.draw_pairs(self._id, task_count, self.pairs)
            return drawn
        peeked, self._peeked = self._peeked, {}  # The user may have drawn since.
        return peeked.get(task_count, self._draw_pairs(task_count))

    def _draw_pairs(self, task_count: int) -> Tensor:
        if is_capturing():
            raise RuntimeError(
                "A CUDA graph cannot replay pairs that are drawn on the host. Leave pairs= out."
            )
        pair_count, device = count_pairs(task_count), self.generator.device
        with disable_transforms():  # One draw serves every member of a vmap.
            if pair_count <= _MAX_PERMUTED_PAIR_COUNT:
                indices = torch.randperm(pair_count, generator=self.generator, device=device).cpu()
            else:
                seed = torch.randint(2**62, (), generator=self.generator, device=device)
                sample = Random(int(seed)).sample(range(pair_count), min(self.pairs, pair_count))
                indices = torch.tensor(sample, device="cpu")
        indices = indices[: self.pairs].sort().values
        task_indices = torch.arange(task_count, device="cpu")
        row_starts = get_pair_index(task_indices, task_indices + 1, task_count)
        first = torch.searchsorted(row_starts, indices, right=True) - 1
        return torch.stack([first, indices - row_starts[first] + first + 1])


# A compiled graph cannot hold a generator, so it reaches the sampler by its id.
torch.library.define(
    "mer_plugin::draw_pairs",
    "(int sampler, SymInt tasks, int pairs) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe],
)
torch.library.impl("mer_plugin::draw_pairs", "default", lambda n, tasks, _: _samplers[n](tasks))
torch.library.register_fake(
    "mer_plugin::draw_pairs",
    lambda _, __, pairs: torch.empty(2, pairs, dtype=torch.long, device="cpu"),
)
