"""The time of everything else that users call, on a small and a large input."""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from harness import Call, Table, create_conv4, time_medians
from PIL import Image
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from mer_plugin import diagnose, offset_labels, shuffle_labels, tune
from mer_plugin.experiments.data.images import read_classes
from mer_plugin.experiments.data.tables import read_tasks

Case = tuple[str, Call, str, Call]
"""The name and call of what is timed, and of a baseline that does only necessary work."""


def create_diagnosis_case(ways: int, _: Path) -> Case:
    model, y = create_conv4(ways, 32), torch.arange(ways)
    tasks = [(x, y, query, y) for x, query in torch.rand(10, 2, ways, 1, 28, 28)]

    def predict(x: Tensor, y: Tensor, query: Tensor) -> Tensor:
        initial = dict(model.named_parameters())
        gradients = torch.autograd.grad(cross_entropy(model(x), y), list(initial.values()))
        return functional_call(
            model,
            {n: p - 0.1 * g for (n, p), g in zip(initial.items(), gradients, strict=True)},
            query,
        )

    call = partial(diagnose, predict, tasks, model=model, progress=False)
    return (
        f"`diagnose`, 10 tasks, {ways}-way",
        call,
        "30 `predict` calls",
        lambda: [predict(*t[:3]) for t in 3 * tasks],
    )


def create_tune_case(score_count: int, _: Path) -> Case:
    names = ["plain", "shuffle", "relative", "head-decay"]

    def train(_: object) -> Iterator[float]:
        yield from map(float, range(score_count))

    return (
        f"`tune`, 4 runs of {score_count} scores and no training",
        partial(tune, train, maximize=True, candidates=dict.fromkeys(names), progress=False),
        "reading the scores",
        lambda: [list(train(name)) for name in names],
    )


def create_label_case(function: Callable[..., object], labels: Tensor, size: int, _: Path) -> Case:
    y = labels.expand(size, *labels.shape).clone()
    return (
        f"`{function.__name__}`, {size} tasks",
        partial(function, y, y, 20),
        "copying the labels",
        lambda: (y.clone(), y.clone()),
    )


def create_png_case(count: int, directory: Path) -> Case:
    paths = [directory / str(index // 20) / f"{index}.png" for index in range(count)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.random.rand(105, 105) > 0.05).save(path)
    return (
        f"{count} PNG files",
        partial(read_classes, str(directory)),
        "decoding them",
        lambda: [Image.open(p).load() for p in paths],
    )


def create_npz_case(count: int, directory: Path) -> Case:
    np.savez_compressed(
        directory / "a", images=(np.random.rand(count, 20, 28, 28) > 0.9) * np.uint8(255)
    )
    return (
        f".npz of {count} classes",
        partial(read_classes, str(directory / "a.npz")),
        "`np.load`",
        lambda: np.load(directory / "a.npz")["images"],
    )


def create_csv_case(row_count: int, directory: Path) -> Case:
    path, header = directory / "a.csv", ",".join(["task", *"abcdefghijklmnopqr", "y"])
    np.savetxt(
        path,
        np.c_[np.arange(row_count) % 40, np.random.rand(row_count, 19)],
        "%g",
        ",",
        header=header,
        comments="",
    )
    return (
        f"CSV of {row_count} rows",
        partial(read_tasks, path, "task", "y"),
        "`np.loadtxt`",
        partial(np.loadtxt, path, delimiter=",", skiprows=1),
    )


def measure_import_time() -> list[str]:
    command = [sys.executable, "-X", "importtime", "-c", "import torch, mer_plugin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    ours, baseline = (
        int(re.findall(rf"(\d+) \| {name}\n", log)[0]) / 1000 for name in ("mer_plugin", "torch")
    )
    return ["`import mer_plugin`, after torch", f"{ours:.2f}", "`import torch`", f"{baseline:.2f}"]


CASES = [
    (create_tune_case, (10, 1000)),
    (create_diagnosis_case, (5, 20)),
    (partial(create_label_case, shuffle_labels, torch.arange(20)), (4, 4096)),
    (partial(create_label_case, offset_labels, torch.rand(20, 1)), (4, 4096)),
    (create_png_case, (200, 4000)),
    (create_npz_case, (160, 1600)),
    (create_csv_case, (5000, 50000)),
]


def measure_tools(_: str) -> Table:
    header = "Call", "ms", "Baseline", "Baseline, ms"
    yield dict(zip(header, measure_import_time(), strict=True))
    for create_case, sizes in CASES:
        for size in sizes:
            with TemporaryDirectory() as directory:
                name, call, baseline_name, baseline = create_case(size, Path(directory))
                times = time_medians({"ours": call, "baseline": baseline}, "cpu", 0.3)
            ours, baseline_time = (f"{1000 * time:.2f}" for time in times.values())
            yield dict(zip(header, (name, ours, baseline_name, baseline_time), strict=True))
