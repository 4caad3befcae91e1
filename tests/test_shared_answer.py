import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from mer_plugin import shared_answer_penalty


@given(st.integers(2, 5), st.integers(1, 4), st.integers(2, 5))
def test_penalty_is_divergence_of_mean_prediction_from_uniform(tasks, queries, classes):
    logits = torch.randn(tasks, queries, classes, dtype=torch.float64, requires_grad=True)
    mean = sum(Categorical(logits=task).probs for task in logits) / tasks
    expected = kl_divergence(Categorical(mean), Categorical(torch.ones_like(mean))).mean()
    assert_close(shared_answer_penalty(logits, weight=2), 2 * expected)
    assert torch.autograd.gradcheck(shared_answer_penalty, [logits])


def test_only_task_independent_predictions_are_penalized():
    certain = (1e4 * torch.eye(3)).half().requires_grad_()
    assert shared_answer_penalty(certain[:, None]).item() == pytest.approx(0, abs=1e-6)
    memorized = shared_answer_penalty(certain.expand(4, 3, 3), weight=1)
    assert memorized.item() == pytest.approx(math.log(3))
    assert torch.autograd.grad(memorized, certain)[0].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((4, 3), "tasks, queries"), ((1, 2, 3), "2 tasks"), ((2, 2, 2), "no gradient")],
)
def test_invalid_logits_raise(shape, message):
    with pytest.raises(ValueError, match=message):
        shared_answer_penalty(torch.ones(shape))
