"""Measure how often `diagnose` is right, on models whose true kind is known without it.

Scores are stored in --results, so a change of rule needs no training. Delete it to train again.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from mer_plugin import Diagnosis, diagnose
from mer_plugin._episodes import Episode
from mer_plugin.experiments.methods.sweep import parse_sweep
from mer_plugin.experiments.models.learners import ForwardOutput, Learner
from mer_plugin.experiments.run.trainer import Trainer
from mer_plugin.experiments.suites import small
from mer_plugin.experiments.suites.benchmark import Benchmark, Data

Record = dict[str, Any]
KINDS = "memorizes", "prior", "overfits", "adapts", "untrained"
STAGES = 0, 0.03, 0.2, 1  # fractions of a run
SPLITS = "train", "held_out", "unadapted"  # the last has held-out tasks and no inner steps
WIDTH = 64
BATCH_SIZE, TRUTH_BATCH_COUNT = 100, 10
MIN_ERROR_RATIO = 1.05  # Between two runs, a smaller ratio is noise.
MIN_TRAINED_SCORE, MIN_GAP, MIN_PRIOR_FRACTION = 0.1, 0.1, 0.6  # definitions, as in the rules
MAX_HELD_OUT_ERROR_RATIO = 2  # A regressor's error can double well within MIN_GAP.

# How each task was made. "fixed": the input reveals the label, in training tasks only (age and sex
# identify a patient). "shared": labels mean the same in every task. "cued": both, since all tasks
# have one shape and the input reveals its amplitude. "exclusive": neither.
DESIGNS = {
    "clinc150": "fixed",
    "omniglot-mlp": "fixed",
    "cifar100": "fixed",
    "speakers": "shared",
    "tox21": "shared",
    "fsmol": "shared",
    "clinc150-shuffled": "exclusive",
    "omniglot-mlp-shuffled": "exclusive",
    "sinusoid-small": "cued",
    "sinusoid-3": "cued",
    "parkinsons-small": "fixed",
    "sinusoid-exclusive-small": "exclusive",
}


class AmortizedLearner(Learner):
    """A learner with no inner loop, on an MLP's features."""

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__()
        self.output_count = output_count
        self.body = nn.Sequential(nn.Linear(input_count, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, batch: Episode, step_count: int, options: object = None) -> ForwardOutput:
        y = batch.support_y
        y = y if y.is_floating_point() else F.one_hot(y, self.output_count).float()
        support, query = self.body(batch.support_x), self.body(batch.query_x)
        output = self.predict_query(support, y, query, step_count)
        summary = {"output": output}
        return ForwardOutput(
            output, batch.query_y, summary, output, batch.support_x, lambda: output
        )

    def predict_query(self, support: Tensor, y: Tensor, query: Tensor, step_count: int) -> Tensor:
        raise NotImplementedError


class Prototypes(AmortizedLearner):
    def predict_query(self, support: Tensor, y: Tensor, query: Tensor, step_count: int) -> Tensor:
        means = y.mT @ support / y.sum(1)[..., None]
        return -(query[:, :, None] - means[:, None]).square().sum(-1) / WIDTH**0.5


class BlackBox(AmortizedLearner):
    """Attends to the support set, and may predict from the query alone."""

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__(input_count, output_count)
        self.values = nn.Linear(output_count, WIDTH)
        self.head = nn.Sequential(
            nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, output_count)
        )

    def predict_query(self, support: Tensor, y: Tensor, query: Tensor, step_count: int) -> Tensor:
        context = F.scaled_dot_product_attention(query, support, self.values(y))
        return self.head(torch.cat([query, context], -1))


class FineTuned(AmortizedLearner):
    """Trains without support sets. In tests, it fits its output layer to one."""

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__(input_count, output_count)
        self.head = nn.Linear(WIDTH, output_count)

    def predict_query(self, support: Tensor, y: Tensor, query: Tensor, step_count: int) -> Tensor:
        support, query, weight = support.tanh(), query.tanh(), self.head.weight.mT
        for _ in range(0 if self.training or not step_count else 10):
            errors = (support @ weight + self.head.bias).softmax(-1) - y
            weight = weight - 0.5 * support.mT @ errors / y.shape[1]
        return query @ weight + self.head.bias


FAMILIES = {
    "MAML": None,
    "ANIL": None,
    "black-box": BlackBox,
    "prototypes": Prototypes,
    "fine-tuned": FineTuned,
}


def list_pairs(half: str) -> Iterator[tuple[str, str]]:
    """Yield the tasks and families of one half. The halves alternate in both."""
    for row, task in enumerate(DESIGNS):
        is_regression = task.startswith(("sinusoid", "parkinsons"))
        for column, family in enumerate(list(FAMILIES)[: 3 if is_regression else None]):
            can_learn = family != "fine-tuned" or DESIGNS[task] != "exclusive"
            if can_learn and (row + column) % 2 == (half == "report"):
                yield task, family


def list_methods(family: str, is_classification: bool) -> list[str]:
    methods = ["plain"]
    if family not in ("prototypes", "fine-tuned"):  # Changed labels mean nothing to these.
        methods += ["shuffle"] if is_classification else ["offset:weight=2", "mean-swap"]
    if FAMILIES[family] is None:
        methods += ["relative", "normalized-head"]
    return methods


def create_benchmark(task: str, family: str, data_directory: Path) -> Benchmark:
    file_name = small.FILES[task]
    benchmark = small.TASKS[task](Data(file_name and str(data_directory / file_name)))
    step_count = min(benchmark.recipe.steps, 1000)
    config = replace(benchmark.recipe, steps=step_count, head_only=family == "ANIL")
    if learner_class := FAMILIES[family]:
        x, y, _, _ = benchmark.train(1, Generator())
        output_count = int(y.max()) + 1 if benchmark.is_classification else y.shape[-1]
        benchmark = replace(benchmark, learner=lambda _: learner_class(x.shape[-1], output_count))
    return replace(benchmark, recipe=config)


def create_trainer(benchmark: Benchmark, method: str, seed: int) -> Trainer:
    return Trainer(benchmark, parse_sweep(method, benchmark.problem_type).methods[0], seed)


def measure_model(trainer: Trainer, benchmark: Benchmark, seed: int) -> Record:
    """Return the model's errors on 1,000 episodes of each split, and its diagnosis on others."""
    generator, record = Generator().manual_seed(10_000 + seed), {}
    step_count, is_classification = benchmark.recipe.inner_steps, benchmark.is_classification
    splits = {"train": (benchmark.train, step_count), "held_out": (benchmark.test, step_count)}
    for name, (sampler, steps) in (splits | {"unadapted": (benchmark.test, 0)}).items():
        errors, targets = [], []
        for batch in (sampler(BATCH_SIZE, generator) for _ in range(TRUTH_BATCH_COUNT)):
            output, y = trainer.predict(batch, steps), batch.query_y
            errors.append(
                (output.argmax(-1) != y).float() if is_classification else (output - y) ** 2
            )
            targets.append(y.flatten(0, 1))
        y = torch.cat(targets)
        chance_error = 1 - 1 / len(y.unique()) if is_classification else float(y.var(0).mean())
        record[name] = {"error": float(torch.cat(errors).mean()), "chance_error": chance_error}

    def predict(*task: Tensor, step_count: int = step_count) -> Tensor:
        batch = Episode(*(part[None] for part in task), torch.empty(0))
        return trainer.predict(batch, step_count)[0]

    support = [part[0] for part in benchmark.train(1, generator)[:2]]  # unused without inner steps
    has_unadapted_form = not isinstance(trainer.learner, BlackBox | Prototypes)
    diagnosis = diagnose(
        predict,
        iter(partial(benchmark.train, BATCH_SIZE, generator), None),
        iter(partial(benchmark.test, BATCH_SIZE, generator), None),
        model=[],  # `predict` changes no module
        problem_type=benchmark.problem_type,
        unadapted=partial(predict, *support, step_count=0) if has_unadapted_form else None,
        seed=seed,
        batched=True,
        progress=False,
    ).to_dict()
    return record | {"diagnosis": {each.name: diagnosis[each.name] for each in fields(Diagnosis)}}


def train_models(task: str, family: str, seed: int, data_directory: Path) -> Iterator[Record]:
    """Yield unregularized training at each stage, then the end of a run with each regularizer."""
    benchmark = create_benchmark(task, family, data_directory)
    for method in list_methods(family, benchmark.is_classification):
        trainer = create_trainer(benchmark, method, seed)
        for stage in STAGES if method == "plain" else STAGES[-1:]:
            while trainer.step_count < stage * benchmark.recipe.steps:
                trainer.step()
            key = {"task": task, "family": family, "seed": seed, "method": method, "stage": stage}
            yield key | measure_model(trainer, benchmark, seed)


def get_true_kind(record: Record, final_errors: dict[str, float]) -> str:
    """Return the kind from how the model was made, and from each method's held-out error."""
    errors = [record[k]["error"] / record[k]["chance_error"] for k in SPLITS]
    train_score, held_out_score, unadapted_score = (1 - error for error in errors)
    if train_score < MIN_TRAINED_SCORE:
        return "untrained"
    design, method = DESIGNS[record["task"]], record["method"].partition(":")[0]
    has_gap = held_out_score < (1 - MIN_GAP) * train_score
    # A regularizer of the head has worked if it gains half as much as exclusive tasks do.
    plain_error = final_errors["plain"]
    exclusive_error = final_errors.get("shuffle", final_errors.get("mean-swap", plain_error))
    max_error = max(MIN_ERROR_RATIO * exclusive_error, (plain_error + exclusive_error) / 2)
    is_cured = record["held_out"]["error"] < max_error
    # A soft penalty may keep a prior, which then gives most of the score without adaptation.
    keeps_prior = method == "relative" and unadapted_score > MIN_PRIOR_FRACTION * held_out_score
    can_have_prior = record["family"] != "prototypes" and record["stage"] > 0
    is_prior_valid = design == "shared" or (design == "cued" and not has_gap)
    if (method == "plain" or keeps_prior) and can_have_prior and is_prior_valid:
        return "prior"
    if (
        (method in ("relative", "normalized-head") and is_cured)
        or method in ("shuffle", "mean-swap")
        or not can_have_prior
    ):
        design = "exclusive"
    is_regression = not record["diagnosis"]["classifies"]
    has_doubled_error = is_regression and errors[1] > MAX_HELD_OUT_ERROR_RATIO * errors[0]
    if design in ("fixed", "cued") and (has_gap or has_doubled_error):
        return "memorizes"
    return "overfits" if has_gap else "adapts"


class Outcome(NamedTuple):
    """One model. `error_ratios` has each regularizer's final error over that of its plain run."""

    record: Record
    true_kind: str
    diagnosis: Diagnosis
    error_ratios: dict[str, float]

    @property
    def name(self) -> str:
        return "{task}, {family}, {method}, stage {stage}, seed {seed}".format(**self.record)

    @property
    def helpful_regularizers(self) -> set[str]:
        return {name for name, ratio in self.error_ratios.items() if ratio < 1 / MIN_ERROR_RATIO}

    @property
    def is_harmed(self) -> bool:
        """Whether every regularizer harms it; if none applies, whether its labels are shared."""
        if not self.error_ratios:
            return DESIGNS[self.record["task"]] == "shared"
        return min(self.error_ratios.values()) > MIN_ERROR_RATIO


def list_outcomes(runs: list[list[Record]]) -> Iterator[Outcome]:
    for records in runs:
        final_records = (record for record in records if record["stage"] == 1)
        errors = {r["method"].partition(":")[0]: r["held_out"]["error"] for r in final_records}
        ratios = {name: errors[name] / errors["plain"] for name in errors if name != "plain"}
        for record in records:
            diagnosis = Diagnosis.from_dict(record["diagnosis"])
            yield Outcome(record, get_true_kind(record, errors), diagnosis, ratios)


def format_report(runs: list[list[Record]]) -> str:
    """Return the confusion matrix, the summary table and the list of errors."""
    outcomes = list(list_outcomes(runs))
    counts = Counter((each.true_kind, each.diagnosis.kind) for each in outcomes)
    verdicts = *KINDS, "memorizes or prior"
    matrix = [[kind, *(counts[kind, verdict] for verdict in verdicts)] for kind in KINDS]
    final = [x for x in outcomes if x.record["method"] == "plain" and x.record["stage"] == 1]
    improvable = [each for each in final if each.helpful_regularizers]
    checks = {
        "`kind` is right": [x.true_kind == x.diagnosis.kind for x in outcomes],
        "`memorizes` is right": [
            (x.true_kind == "memorizes") == x.diagnosis.memorizes for x in outcomes
        ],
        "A regularizer helps, and `regularizers` names one that does": [
            bool(x.helpful_regularizers & set(x.diagnosis.regularizers)) for x in improvable
        ],
        "No regularizer helps, and `regularizers` is empty": [
            not x.diagnosis.regularizers
            for x in final
            if x.error_ratios and not x.helpful_regularizers
        ],
        "Every regularizer harms, and `kind` is not `memorizes`": [
            x.diagnosis.kind != "memorizes" for x in outcomes if x.is_harmed
        ],
    }
    summary = [[name, f"{sum(values)} of {len(values)}"] for name, values in checks.items()]
    call_count = mean(sum(each.diagnosis.episode_counts.values()) for each in outcomes)
    errors = [
        f"{each.name}: {each.true_kind}, diagnosed as {each.diagnosis.kind}"
        for each in outcomes
        if each.true_kind != each.diagnosis.kind
    ]
    sections = [
        tabulate(matrix, ["Truth, and verdict", *verdicts], "github"),
        tabulate(summary, ["Check", "Models"], "github"),
        "\n".join([f"Mean calls of predict: {call_count:.0f}", *errors]),
    ]
    return "\n\n".join(sections)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=("rules", "report"), default="report")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3])
    parser.add_argument("--data", type=Path, default=".", help="the directory of the tasks' files")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    runs = {(r[0]["task"], r[0]["family"], r[0]["seed"]): r for r in map(json.loads, lines)}
    keys = [(*pair, seed) for seed in args.seeds for pair in list_pairs(args.half)]
    for key in keys:
        if key not in runs:
            text = json.dumps(list(train_models(*key, args.data)))
            runs[key] = json.loads(text, parse_float=lambda number: round(float(number), 4))
            with args.results.open("a") as file:
                print(json.dumps(runs[key]), file=file)
    print(format_report([runs[key] for key in keys]))
