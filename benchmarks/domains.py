"""`tune` and each single regularizer on the small tasks."""

import argparse
from collections import Counter
from statistics import geometric_mean, mean

from scores import create_parser, format_errors, get_errors, load_task, run_method
from tabulate import tabulate

from mer_plugin.experiments.suites.small import FILES

REFERENCE_COLUMNS = ["plain", "relabelling", "head-decay", "relative"]
COLUMNS = [*REFERENCE_COLUMNS, "normalized-head", "mean-swap", "tune"]


def measure_task(
    task: str, options: argparse.Namespace
) -> tuple[dict[str, object], dict[str, float]]:
    """Return the task's row, and each column's error over that of the best reference column."""
    benchmark = load_task(task, options)
    methods = {column: column for column in COLUMNS} | {
        "relabelling": "shuffle" if benchmark.is_classification else "offset:weight=2",
        "head-decay": "head-decay:weight=0.1,1,10",
    }
    # Class labels do not shift a task's mean input, so mean-swap is for the regression tasks.
    columns = [c for c in options.columns if c != "mean-swap" or not benchmark.is_classification]
    runs = {column: run_method(task, benchmark, methods[column], options) for column in columns}
    errors = {column: get_errors(runs[column], benchmark) for column in runs}
    row = {"Task": f"`{task}`"} | {column: format_errors(errors[column]) for column in errors}
    if searches := runs.get("tune"):
        counts = Counter(run.selected.split(":")[0] for run in searches)
        row["selected"] = ", ".join(f"{name} ({count})" for name, count in counts.most_common())
        row["cost"] = f"{mean(run.search_cost for run in searches):.1f}"
    best = min((mean(errors[c]) for c in errors if c in REFERENCE_COLUMNS), default=float("nan"))
    return row, {column: mean(errors[column]) / best for column in errors}


if __name__ == "__main__":
    parser = create_parser(__doc__, "domains")
    parser.add_argument("--tasks", nargs="+", choices=FILES, default=FILES)
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    options = parser.parse_args()
    rows, ratios = zip(*(measure_task(task, options) for task in options.tasks), strict=True)
    summary = {"Task": "error ratio"} | {
        column: f"{geometric_mean(each[column] for each in ratios if column in each):.2f}"
        for column in options.columns
    }
    headers = ["Task", *options.columns, "selected", "cost"]
    cells = [[row.get(header, "") for header in headers] for row in (*rows, summary)]
    print(tabulate(cells, headers, "github", disable_numparse=True))
