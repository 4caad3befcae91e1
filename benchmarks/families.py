"""The examples over three seeds: test accuracy, and how often `diagnose` flags them."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import few_shot
import hypernetwork_continual
import in_context
import meta_rl
from common import REGULARIZER_NAMES, WAYS
from hypernetwork import Hypernetwork
from mann import MANN
from matching import Matching
from neuromodulation import Neuromodulated
from prototypical import Prototypical
from relation import Relation
from siamese import Siamese

from mer_plugin import Diagnosis

SEEDS = range(3)
TARGET_ACCURACY = 0.95  # More training items add nothing to a column once every seed reaches this.
BLACK_BOX_MODELS = MANN, Hypernetwork, Neuromodulated
METRIC_BASED_MODELS = Prototypical, Matching, Siamese, Relation


def format_accuracies(accuracies: list[float]) -> str:
    return f"{100 * statistics.mean(accuracies):.1f} ± {100 * statistics.stdev(accuracies):.1f}"


def get_accuracies(diagnoses: list[Diagnosis]) -> list[float]:
    return [diagnosis.scores["held_out"].mean for diagnosis in diagnoses]


def format_diagnoses(diagnoses: list[Diagnosis]) -> str:
    flagged_count = sum(diagnosis.memorizes for diagnosis in diagnoses)
    return f"{format_accuracies(get_accuracies(diagnoses))} ({flagged_count})"


def create_arguments(example: ModuleType, **options: object) -> list[argparse.Namespace]:
    """Return the example's default arguments, once for each seed."""
    options["step_count"] = example.STEP_COUNT
    options["episode_count"] = getattr(example, "EPISODE_COUNT", None)
    return [argparse.Namespace(seed=seed, **options) for seed in SEEDS]


def measure_example(example: ModuleType, variant: str | bool, **options: object) -> str:
    runs = create_arguments(example, **options)
    return format_accuracies([example.train_and_test(arguments, variant) for arguments in runs])


def measure_families(path: str) -> Iterator[dict[str, str]]:
    runs = create_arguments(few_shot, data=path)
    for model in *BLACK_BOX_MODELS, *METRIC_BASED_MODELS:
        row = {"Example": model.__module__}
        # A metric-based model treats all labels alike, so shuffling them changes nothing.
        for name in REGULARIZER_NAMES if model in BLACK_BOX_MODELS else REGULARIZER_NAMES[:2]:
            diagnoses = [few_shot.train_and_test(model, arguments, name) for arguments in runs]
            row[name] = format_diagnoses(diagnoses)
        yield row
    yield {"Example": "meta_rl"} | {
        name: measure_example(meta_rl, name) for name in REGULARIZER_NAMES
    }
    yield {"Example": "hypernetwork_continual"} | {
        name: measure_example(hypernetwork_continual, name != "none", data=path)
        for name in ("none", "absolute")
    }


def measure_in_context() -> Iterator[dict[str, str]]:
    """Double the transformer's training items until every column reaches `TARGET_ACCURACY`."""
    names = list(in_context.REGULARIZER_NAMES)
    for item_count in 50, 100, 200, 400, 800, 1600, 3200:
        row = {"Training items": str(item_count)}
        runs = create_arguments(in_context, item_count=item_count)
        for name in names.copy():
            diagnoses = [in_context.train_and_test(arguments, name) for arguments in runs]
            row[name] = format_diagnoses(diagnoses)
            if min(get_accuracies(diagnoses)) >= TARGET_ACCURACY:
                names.remove(name)
        yield row
        if not names:
            return


def measure_sentences(path: str) -> Iterator[dict[str, str]]:
    import huggingface_maml as example  # Only this table needs transformers and peft.

    for use_lora in False, True:
        yield {"Trained": "LoRA" if use_lora else "last layer"} | {
            name: measure_example(example, name, data=path, model=example.MODEL_NAME, lora=use_lora)
            for name in example.REGULARIZER_NAMES
        }

    intents = example.Intents(path, example.MODEL_NAME)
    encoder = example.load_model(example.MODEL_NAME, use_lora=False).base_model

    @torch.no_grad()
    def embed_sentences(tokens: dict[str, torch.Tensor]) -> torch.Tensor:
        total = (encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(total)

    def test_nearest_neighbor(seed: int) -> float:
        predictions = [
            (embed_sentences(query) @ embed_sentences(support).T).argmax(1)
            for support, query in intents.sample_test_tasks(example.EPISODE_COUNT, seed)
        ]
        return (torch.stack(predictions) == torch.arange(WAYS)).float().mean().item()

    yield {"Trained": "nothing", "none": format_accuracies(list(map(test_nearest_neighbor, SEEDS)))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    table = parser.add_mutually_exclusive_group(required=True)
    table.add_argument("--data", help="every family, on Omniglot: an .npz with `images`")
    table.add_argument("--in-context", action="store_true", help="the transformer")
    table.add_argument("--sentences", help="Hugging Face, on CLINC150: an .npz with `text` and `y`")
    options = parser.parse_args()
    if options.in_context:
        rows = measure_in_context()
    elif options.data:
        rows = measure_families(options.data)
    else:
        rows = measure_sentences(options.sentences)
    print(tabulate(list(rows), "keys", "github", disable_numparse=True))
