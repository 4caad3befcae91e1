"""The data options of a command, and a record of what a task read through them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mer_plugin.experiments.data import arrays, images, meshes, tables
from mer_plugin.experiments.errors import InputError


@dataclass
class Data:
    """Tasks read data and data options only through this class, which finds the unused options."""

    path: str | None = None
    task_column: str | None = None
    target: str | None = None
    ignore: Sequence[str] = ()
    split_index: int = 0
    shots: int | None = None
    decimal: str | None = None
    repeated_names: str | None = None
    problem_type: str | None = None

    def __post_init__(self) -> None:
        self.digest = ""  # of every value that was read
        self.target_scale: tuple[str, float] | None = None  # the name and the standard deviation
        self.has_one_test_task = False
        self._used_options = {"problem_type"}  # The command checks it against every task.

    def get_option(self, name: str) -> Any:
        self._used_options.add(name)
        return getattr(self, name)

    def get_unused_options(self) -> list[str]:
        names = [f.name for f in fields(self) if getattr(self, f.name)]
        flags = {"path": "data", "split_index": "split"}
        return [
            f"--{flags.get(n, n).replace('_', '-')}" for n in names if n not in self._used_options
        ]

    def get_shots(self, default: int) -> int:
        return self.get_option("shots") or default

    def read_classes(self, check_counts: images.CountCheck) -> list[Tensor]:
        source = self.get_option("path") or "omniglot"
        classes = images.read_classes(source, check_counts, self.get_option("repeated_names"))
        return self._update_digest(classes.values())

    def read_arrays(self, names: Sequence[str], hint: str) -> list[Tensor]:
        values = arrays.read_arrays(self._get_path(hint), names, hint)
        if missing_names := [name for name in names if name not in values]:
            raise InputError(f"{self.path} has no array {missing_names[0]!r}. {hint}")
        return self._update_digest(torch.from_numpy(values[name]) for name in names)

    def read_meshes(self) -> list[Tensor]:
        return self._update_digest(meshes.read_meshes(self._get_path(meshes.HINT)))

    def read_table(
        self, task_column: str, target: str, ignore: Sequence[str], problem_type: str | None
    ) -> tuple[dict[str, Tensor], list[str]]:
        path, decimal_mark = self._get_path("Pass a CSV file."), self.get_option("decimal")
        table = tables.read_tasks(path, task_column, target, ignore, problem_type, decimal_mark)
        self._update_digest(table[0].values())
        return table

    def split[T](self, items: Sequence[T], validation_count: int, test_count: int) -> list[list[T]]:
        """Return training, validation and test items, in a random order that all seeds share.

        Each `split_index` holds out items that the previous one trained on, as far as possible.
        """
        order = torch.randperm(len(items), generator=torch.Generator().manual_seed(0))
        order = order.roll(self.get_option("split_index") * (validation_count + test_count))
        sizes = [len(items) - validation_count - test_count, validation_count, test_count]
        return [[items[i] for i in part] for part in order.split_with_sizes(sizes)]

    def _get_path(self, hint: str) -> Path:
        if not self.path:
            raise InputError(f"This task needs data. {hint}")
        return Path(self.get_option("path")).expanduser()

    def _update_digest(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        digest, tensors = hashlib.sha256(self.digest.encode()), list(tensors)
        for tensor in tensors:
            digest.update(str(tuple(tensor.shape)).encode())
            digest.update(tensor.contiguous().numpy().data)
        self.digest = digest.hexdigest()
        return tensors
