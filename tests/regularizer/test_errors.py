import copy
import subprocess
import sys

import networks
import pytest
import torch
from networks import adapt, sample_episodes

from mer_plugin import MutualExclusivenessRegularizer as MER

MODEL = networks.create_mlp().double()
INITIAL = dict(MODEL.named_parameters())
TASKS = [adapt(MODEL, episode)[1] for episode in sample_episodes(3)]
FIRST_ORDER = [adapt(MODEL, episode, second_order=False)[1] for episode in sample_episodes(3)]
EMBEDDINGS = torch.eye(3)


def replace_entries(**entries):
    return [*TASKS[:2], TASKS[2] | entries]


def stack_tasks(tasks):
    return {name: torch.stack([task[name] for task in tasks]) for name in INITIAL}


CASES = {
    "Unknown objective.*relative": lambda: MER("absolut"),
    "weight is -1.*not negative": lambda: MER(weight=-1),
    "weight is nan": lambda: MER(weight=float("nan")),
    "pairs is 0": lambda: MER(pairs=0),
    "tasks is empty": lambda: MER()([], initial=MODEL),
    "single Sequential": lambda: MER()(MODEL, initial=MODEL),
    "same module": lambda: MER()([MODEL] * 3, initial=MODEL),
    "holds a float at 'x'": lambda: MER()(replace_entries(x=1.0), initial=MODEL),
    r"tasks\[2\].*entries: extra": lambda: MER()(
        replace_entries(extra=torch.ones(1)), initial=MODEL
    ),
    r"'4.bias' has shape \(3,\) in tasks\[2\]": lambda: MER()(
        replace_entries(**{"4.bias": torch.ones(3)}), initial=MODEL
    ),
    "must count the tasks": lambda: MER()(TASKS[0], initial=MODEL),
    "3 tasks and 2 embeddings": lambda: MER()(TASKS, EMBEDDINGS[:2]),
    "initial has only 0.weight": lambda: MER()(TASKS, initial=MODEL[:1]),
    r"\(1,\) in initial": lambda: MER()(TASKS, initial=INITIAL | {"4.bias": torch.ones(1)}),
    "6 tensors and initial has 1": lambda: MER()(TASKS, initial=[torch.ones(1)]),
    "solver: 'head' matches no.*4.weight, 4.bias": lambda: MER(solver=["4", "head"])(
        TASKS, initial=MODEL
    ),
    "encoder: the predicate matches no": lambda: MER(encoder=lambda name: False)(TASKS),
    "do not overlap": lambda: MER(solver="0", encoder="0")(TASKS),
    "Both encoder= and embeddings": lambda: MER(encoder="0")(TASKS, EMBEDDINGS),
    "'absolute' needs an embedding": lambda: MER()(TASKS),
    "initial=model": lambda: MER("relative")(TASKS),
    "not its state_dict": lambda: MER()(TASKS, initial=MODEL.state_dict()),
    "encoder was not adapted": lambda: MER(encoder="0")(
        [t | dict(MODEL[0].named_parameters("0")) for t in TASKS]
    ),
    "detached.*create_graph=True": lambda: MER()(torch.eye(3), EMBEDDINGS),
    "first-order.*create_graph=True": lambda: MER()(FIRST_ORDER, EMBEDDINGS),
    "'distance' has no gradient.*first-order": lambda: MER("distance")(stack_tasks(FIRST_ORDER)),
    "Reptile": lambda: MER("distance")([copy.deepcopy(MODEL) for _ in "ab"], initial=MODEL),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input_names_the_problem(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()


def test_values_can_be_read_without_gradients():
    with torch.no_grad():
        assert MER("distance")(torch.eye(3)).item() == pytest.approx(-(2**0.5))


def test_importing_needs_only_the_core_dependencies():
    code = (
        "import sys, tabulate, torch, tqdm.auto; before = set(sys.modules); import mer_plugin;"
        "print({n.split('.')[0] for n in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'mer_plugin'}\n"
