"""Run every timing and the CUDA tests, and write the results as a page of the manual.

The page is written again after each row, so an interrupted run keeps its rows.
"""

import argparse
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from harness import Table
from joblib import cpu_count
from tabulate import tabulate

ROOT = Path(__file__).parents[1]


class Section(NamedTuple):
    title: str
    description: str
    measure_rows: Callable[[str], Table]
    devices: tuple[str, ...] = ("cpu", "cuda")


def run_tests(device: str) -> Table:
    command = [sys.executable, "-m", "pytest", "tests", "-k", device, "--numprocesses=auto"]
    command += ["--quiet", "--tb=no", "-rfE", "--disable-warnings"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    lines = (result.stdout or result.stderr).strip().splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    yield from ({"Result": f"`{line}`"} for line in [lines[-1], *failures])


def import_lazily(name: str, **arguments: object) -> Callable[[str], Table]:
    """Return `module.function`, imported on its call, so that a missing library fails only it."""
    module, function = name.split(".")
    return lambda device: getattr(import_module(module), function)(device, **arguments)


SECTIONS = {
    "tests": Section("Tests", "The tests that need a GPU.", run_tests, ("cuda",)),
    "regularizers": Section(
        "Regularizers in a step",
        "The time that each regularizer adds to a step of second-order MAML with one inner step. "
        "The batched loop uses `vmap` and a direct call. The other loop calls `backward()` for "
        "each task and uses `MERHook`. The classifiers have 10 tasks that are 5-way 1-shot, and "
        "the regressor has 25 tasks of 10 points.",
        import_lazily("regularizer_step.measure_overheads"),
    ),
    "operators": Section(
        "Operators in a step",
        "The operators that the same steps dispatch, without views.",
        import_lazily("regularizer_step.measure_operator_counts"),
    ),
    "libraries": Section(
        "A Conv4 step",
        "The time and the peak tensor memory that the hook adds to second-order MAML with 10 tasks "
        "that are 5-way 1-shot. `pairs=2` is `absolute` with that argument.",
        import_lazily("training_step.measure_libraries"),
    ),
    "large": Section(
        "Larger models",
        "The same with 2 tasks, in plain torch.",
        import_lazily("training_step.measure_large_models"),
    ),
    "distances": Section(
        "Pairwise distances",
        "Forward and backward of `absolute` through the public call, on lists of float32 tensors "
        "that differ by 10⁻⁵ of their size. The gradient's error against float64 is in brackets.",
        import_lazily("distances.measure_sizes"),
    ),
    "bfloat16": Section(
        "Distances in bfloat16",
        "The same for tasks that differ by 5%.",
        import_lazily("distances.measure_sizes", dtype=torch.bfloat16),
        ("cuda",),
    ),
    "forms": Section(
        "Input forms",
        "The distances of 32 tasks, in each form that a call accepts.",
        import_lazily("distances.measure_input_forms"),
    ),
    "allocators": Section(
        "Huge pages",
        "The ratio pdist / ours, by which side has huge pages. `THP_MEM_ALLOC_ENABLE=1` gives them "
        "to both.",
        import_lazily("distances.measure_allocators"),
        ("cpu",),
    ),
    "trainer": Section(
        "The command's trainer",
        "A step of `omniglot-maml`, against a loop that adapts one task at a time.",
        import_lazily("training_step.measure_trainer"),
    ),
    "tools": Section(
        "Everything else",
        "Each call, beside a baseline that does only the necessary work.",
        import_lazily("tools.measure_tools"),
        ("cpu",),
    ),
}


class Page:
    """A Markdown file in which the sections that this run does not write stay unchanged."""

    def __init__(self, path: Path, device: str) -> None:
        self.path = path
        self.header = (
            f"# Measured on {'a CPU' if device == 'cpu' else 'CUDA'}\n\n"
            f"Written by `python benchmarks/measure.py --device {device}`. "
            "[Performance](../performance.md) has the method.\n"
        )
        parts = path.read_text("utf-8").split("\n## ")[1:] if path.exists() else []
        self.sections = dict(part.split("\n", 1) for part in parts)

    def write_section(self, title: str, *paragraphs: str) -> None:
        self.sections[title] = "".join(f"\n{text}\n" for text in paragraphs if text)
        titles = (each.title for each in SECTIONS.values() if each.title in self.sections)
        text = "".join(f"\n## {title}\n{self.sections[title]}" for title in titles)
        temporary_path = self.path.with_suffix(".partial")
        temporary_path.write_text(self.header + text, "utf-8")
        temporary_path.replace(self.path)


def measure_section(page: Page, section: Section, device: str, deadline: float) -> bool:
    """Write the section after each row, and return whether it is complete."""
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{cpu_count()} cores"
    description = f"{section.description} ({hardware}, torch {torch.__version__})"
    rows: list[dict[str, object]] = []

    def write_rows(note: str) -> None:
        table = tabulate(rows, "keys", "github", disable_numparse=True)
        page.write_section(section.title, description, table, note)

    try:
        for row in section.measure_rows(device):
            rows.append(row)
            write_rows("The run was interrupted here.")
            print(*row.values(), sep=" | ", flush=True)
            if time.monotonic() > deadline:
                return False
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).partition("\n")[0][:200]
        write_rows(f"Stopped by `{type(error).__name__}`: {first_line}")
        return False
    write_rows("")
    return True


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--minutes", type=float, default=9, help="start no row after this")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/measured")
    options = parser.parse_args(arguments)
    device, deadline = options.device, time.monotonic() + 60 * options.minutes
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Leave --device out to measure the CPU.")
    options.out.mkdir(parents=True, exist_ok=True)
    page = Page(options.out / f"{device}.md", device)
    torch.manual_seed(0)
    selected_names = [name for name in options.only if device in SECTIONS[name].devices]
    unfinished_names = [
        name
        for name in selected_names
        if time.monotonic() > deadline
        or not measure_section(page, SECTIONS[name], device, deadline)
    ]
    print(
        f"Wrote {page.path}."
        + f" Unfinished: --only {' '.join(unfinished_names)}" * bool(unfinished_names)
    )
    return int(bool(unfinished_names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
