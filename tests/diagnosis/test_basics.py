import copy
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mer_plugin import Diagnosis, diagnose, offset_labels, shuffle_labels

IDENTITY = nn.Identity()


def generate_class_tasks(first_class):
    """An input is its class's number; the label is that mod 4 for the first 40 classes."""
    while True:
        x = first_class + 4 * torch.randint(10, (4,)) + torch.arange(4)
        y = torch.randperm(4) if first_class else x % 4
        yield x, y, x, y


def generate_cued_tasks():
    while True:
        cue = torch.randn(1).expand(5, 1)
        yield cue, cue + 0.1 * torch.randn(5, 1), cue, cue + 0.1 * torch.randn(5, 1)


def predict_from_memory(support_x, support_y, query_x):
    return F.one_hot(query_x % 4, 4).float()


def predict_nearest(support_x, support_y, query_x):
    matches = (query_x[:, None] == support_x).float() + 0.1 * torch.rand(4, 4)
    return matches @ F.one_hot(support_y, 4).float()


def test_model_that_ignores_its_support_set_memorizes(tmp_path):
    diagnosis = diagnose(
        predict_from_memory,
        generate_class_tasks(0),
        generate_class_tasks(40),
        model=IDENTITY,
        unadapted=lambda x: predict_from_memory(0, 0, x),
    )
    assert diagnosis.memorizes
    assert [diagnosis.scores[name].mean for name in ("before", "after", "swapped")] == [1, 1, 1]
    for name in "relabelled", "held_out":
        assert abs(diagnosis.scores[name].mean - 0.25) < 2 * diagnosis.scores[name].margin < 0.15
    assert "The model memorizes" in str(diagnosis)
    diagnosis.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_model_that_reads_its_support_set_is_cleared():
    diagnosis = diagnose(
        predict_nearest, generate_class_tasks(0), generate_class_tasks(40), model=IDENTITY
    )
    assert diagnosis.verdict.startswith("No memorization")


def test_model_that_only_prefers_the_original_labels_memorizes():
    def predict_with_bias(*task):
        return (
            predict_nearest(*task)
            + 1.5 * torch.rand(4, 1) * predict_from_memory(*task) * (task[0] == task[2]).all()
        )

    assert diagnose(predict_with_bias, generate_class_tasks(0), model=IDENTITY).evidence == [
        "it does worse on training tasks once their labels are permuted"
    ]


def test_tasks_that_share_their_classes_are_no_memorization():
    one_task = 50 * [[torch.arange(4)] * 4]
    diagnosis = diagnose(predict_nearest, one_task, model=IDENTITY)
    assert diagnosis.scores["swapped"].mean == 1
    assert not diagnosis.memorizes


def test_regressors_are_distinguished():
    assert diagnose(lambda x, y, query: query, generate_cued_tasks(), model=IDENTITY).memorizes
    assert not diagnose(
        lambda x, y, query: y.mean().expand(5), generate_cued_tasks(), model=IDENTITY
    ).memorizes


def test_untrained_model_gets_no_verdict():
    diagnosis = diagnose(lambda x, y, query: torch.randn(5), generate_cued_tasks(), model=IDENTITY)
    assert diagnosis.verdict.startswith("No verdict")


@pytest.mark.parametrize("raises", [False, True])
def test_model_and_random_state_are_restored(raises):
    model = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1)).eval()
    model(torch.randn(4, 1)).sum().backward()
    expected_state, gradient = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()

    def adapt_in_place(support_x, support_y, query_x):
        assert_close(model.state_dict(), expected_state)
        F.mse_loss(model.train()(support_x), support_y).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model[3].bias = nn.Parameter(torch.tensor([random.random() + np.random.rand()]))
        return model(query_x) * (torch.nan if raises else 1)

    if raises:
        with pytest.raises(FloatingPointError, match="diverge"):
            diagnose(adapt_in_place, generate_cued_tasks(), model=model, episodes=5)
    else:
        diagnose(adapt_in_place, generate_cued_tasks(), model=model, episodes=5)
    assert_close(model.state_dict(), expected_state)
    assert_close(model[0].weight.grad, gradient)
    assert not any(layer.training for layer in model.modules())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()


def test_frozen_parameters_are_not_copied_for_each_call():
    model = nn.Linear(1, 999).requires_grad_(False)

    def count_operations(episode_count):
        sizes = []

        class RecordSizes(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if not function.is_view:
                    sizes.extend(x.numel() for x in args if isinstance(x, torch.Tensor))
                return function(*args, **kwargs or {})

        with RecordSizes():
            diagnose(lambda *t: t[2], generate_cued_tasks(), model=model, episodes=episode_count)
        return sizes.count(999)

    assert count_operations(5) == count_operations(10)


@pytest.mark.parametrize("unfreezes", [False, True])
def test_frozen_parameter_that_predict_modifies_is_restored(unfreezes):
    model = nn.Linear(1, 1).requires_grad_(False).eval()
    expected_state = copy.deepcopy(model.state_dict())

    def predict(support_x, support_y, query_x):
        assert_close(model.state_dict(), expected_state)
        assert not model.training and not model.weight.requires_grad
        model.train().requires_grad_(unfreezes).weight.data += 1
        return model(query_x)

    diagnose(predict, generate_cued_tasks(), model=model, episodes=5)
    assert_close(model.state_dict(), expected_state)


@pytest.mark.parametrize("score", [None, F.l1_loss, F.cross_entropy])
def test_default_device_does_not_change_the_diagnosis(score):
    if score is F.cross_entropy:
        tasks = [[torch.randn(4, 4), torch.arange(4)] * 2 for _ in range(20)]
    else:
        tasks = [[torch.randn(1) + torch.randn(4, 1) / 9] * 4 for _ in range(20)]
    arguments = {"model": [], "score": score, "maximize": False}
    expected = diagnose(lambda *task: task[2], tasks, tasks, **arguments)
    with torch.device("meta"):
        assert diagnose(lambda *task: task[2], tasks, tasks, **arguments) == expected


@pytest.mark.parametrize("progress", [False, True])
def test_progress_is_shown_on_request(progress, capsys):
    diagnose(predict_nearest, generate_class_tasks(0), model=[], episodes=5, progress=progress)
    assert ("diagnose: swapped" in capsys.readouterr().err) == progress


@pytest.mark.parametrize("score", [None, F.l1_loss])
def test_diagnosis_round_trips_through_strict_json(score):
    arguments = {"model": [], "episodes": 20, "score": score, "maximize": False}
    diagnosis = diagnose(lambda *task: task[2], generate_cued_tasks(), **arguments)
    values = json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))
    assert values == diagnosis.to_dict() and values["kind"] == "memorizes or prior"
    assert Diagnosis.from_dict(values) == diagnosis


def test_bad_episodes_and_predictions_raise_errors():
    with pytest.raises(TypeError, match="four tensors"):
        diagnose(predict_from_memory, [(1, 2)], model=IDENTITY)
    with pytest.raises(ValueError, match="gave 0 tasks"):
        diagnose(predict_from_memory, [], model=IDENTITY)
    with pytest.raises(ValueError, match="one logit a class"):
        diagnose(lambda x, y, query: y, generate_class_tasks(0), model=IDENTITY)


@given(st.integers(2, 9), st.sampled_from([(), (50,)]))
def test_shuffling_permutes_support_and_query_alike(ways, tasks):
    support, query = torch.arange(ways).expand(*tasks, -1), torch.randint(ways, (*tasks, 7))
    new_support, new_query = shuffle_labels(support, query, ways)
    assert torch.equal(new_support.sort().values, support)
    assert torch.equal(new_support.gather(-1, query), new_query)
    assert not tasks or len(new_support.unique(dim=0)) > 1


@pytest.mark.parametrize(
    ("shape", "batched", "offsets"),
    [((5,), None, 1), ((5, 2), None, 2), ((3, 5, 2), None, 6), ((3, 5), True, 3)],
)
def test_offsets_are_one_for_each_episode_and_output(shape, batched, offsets):
    support, query = offset_labels(torch.zeros(shape), torch.zeros(shape), 0.5, batched=batched)
    assert torch.equal(support, query)
    assert len(support.unique()) == offsets
    assert support.abs().max() <= 0.5


def test_transforms_reject_invalid_labels():
    with pytest.raises(TypeError, match="offset_labels"):
        shuffle_labels(torch.ones(2), torch.ones(2), 2)
    with pytest.raises(ValueError, match="between 0 and 1"):
        shuffle_labels(torch.arange(3), torch.arange(3), 2)
    with pytest.raises(ValueError, match="differ only in the number of examples"):
        offset_labels(torch.ones(2, 5, 1), torch.ones(3, 5, 1))
