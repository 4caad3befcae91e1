"""`normalized-head` and `relative` with 1, 5 and 20 inner steps, in MAML, ANIL and first order."""

from dataclasses import replace
from functools import partial
from itertools import product

from scores import create_parser, format_errors, get_errors, load_task, run_method
from tabulate import tabulate

TASKS = ["omniglot-mlp", "clinc150"]
ALGORITHMS = ["MAML", "ANIL", "first-order"]


def create_first_order_learner(create_learner, config):
    learner = create_learner(config)
    learner.is_first_order = True
    return learner


def measure_row(algorithm, inner_steps, options):
    row = {"Algorithm": algorithm, "Inner steps": inner_steps}
    for task in TASKS:
        benchmark = load_task(task, options)
        config = replace(benchmark.recipe, inner_steps=inner_steps, head_only=algorithm == "ANIL")
        benchmark = replace(benchmark, recipe=config)
        if algorithm == "first-order":
            benchmark = replace(
                benchmark, learner=partial(create_first_order_learner, benchmark.learner)
            )
        for method in "relative", "normalized-head":
            runs = run_method(f"{task}-{algorithm}-{inner_steps}", benchmark, method, options)
            row[f"`{task}`, {method}"] = format_errors(get_errors(runs, benchmark))
    return row


if __name__ == "__main__":
    parser = create_parser(__doc__, "inner-steps")
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--inner-steps", nargs="+", type=int, default=[1, 5, 20])
    options = parser.parse_args()
    rows = [
        measure_row(*case, options) for case in product(options.algorithms, options.inner_steps)
    ]
    print(tabulate(rows, "keys", "github", disable_numparse=True))
