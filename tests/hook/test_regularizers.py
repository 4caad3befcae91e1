"""The hook with regularizers other than a single `MutualExclusivenessRegularizer`."""

import copy
import weakref

import networks
import pytest
import torch
from networks import adapt, sample_class_episodes
from torch import nn
from torch.testing import assert_close

from mer_plugin import MERHook, MutualExclusivenessRegularizer, Regularizer, create_regularizer
from mer_plugin.regularizers import Composite


class UpdateNorm(Regularizer):
    """A user's penalty with state, whose gradient goes through the tasks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, tasks, embeddings=None, *, initial=None):
        self.call_count += 1
        parameters = dict(initial.named_parameters())
        squares = [(task[n] - p).square().sum() for task in tasks for n, p in parameters.items()]
        return sum(squares) / len(tasks) * float(self.call_count)


class InitialNorm(Regularizer):
    needs_graphs = False

    def forward(self, tasks, embeddings=None, *, initial=None):
        return initial[0].weight.square().sum()


class Doubled(MutualExclusivenessRegularizer):
    def forward(self, tasks, embeddings=None, *, initial=None):
        return 2 * super().forward(tasks, embeddings, initial=initial)


REGULARIZERS = {
    "plain": Regularizer,
    "head-decay": lambda: create_regularizer("head-decay"),
    "through the tasks": UpdateNorm,
    "initial only": InitialNorm,
    "subclass": Doubled,
    "no penalty": lambda: create_regularizer("plain+shuffle"),
    "one penalty": lambda: create_regularizer("shuffle+relative"),
    "nested": lambda: Composite(
        UpdateNorm(), create_regularizer("distance:pairs=1+relative"), InitialNorm()
    ),
}


@pytest.mark.parametrize("name", REGULARIZERS)
@pytest.mark.parametrize("style", ["each", "once"])
def test_gradient_equals_that_of_the_direct_call(name, style):
    model, direct = networks.create_classifier(), REGULARIZERS[name]()
    hook = MERHook(model, 4, copy.deepcopy(direct))
    for seed in range(3):
        losses, learners = zip(
            *(adapt(model, e) for e in sample_class_episodes(4, seed)), strict=True
        )
        total = sum(losses) + 4 * direct(learners, initial=model)
        expected = torch.autograd.grad(total, model.parameters())
        model.zero_grad()
        returned = (hook(*adapt(model, episode)) for episode in sample_class_episodes(4, seed))
        for loss in returned if style == "each" else [sum(returned)]:
            loss.backward()
        assert_close(tuple(p.grad for p in model.parameters()), expected)
        torch.optim.SGD(model.parameters(), 0.01).step()
    assert hook.regularizer.called_methods == {"forward"}


@pytest.mark.parametrize("name", ["plain", "initial only", "one penalty"])
def test_no_graph_is_kept_unless_a_part_needs_one(name):
    model = networks.create_classifier()
    hook, (loss, learner) = (
        MERHook(model, 3, REGULARIZERS[name]()),
        adapt(model, sample_class_episodes(1)[0]),
    )
    reference = weakref.ref(learner["2.weight"])
    hook(loss, learner).backward()
    del loss, learner
    assert reference() is None


def test_regularizer_without_penalty_returns_the_loss_for_any_model():
    model = networks.create_classifier()
    hook, loss = MERHook(model, 2, Regularizer()), model[0].bias.sum()
    assert all(hook(loss, model) is loss for _ in range(5))


@pytest.mark.parametrize("name", ["shuffle", "shuffle+relative"])
def test_transform_that_the_loop_never_calls_raises(name):
    model = networks.create_classifier()
    hook = MERHook(model, 1, create_regularizer(name))
    with pytest.raises(RuntimeError, match=r"never its transform_episode\(\)"):
        for episode in sample_class_episodes(12):
            hook(*adapt(model, episode, steps=1)).backward()


def test_validation_batch_restores_penalties_and_leaves_transforms():
    model, regularizer = (
        networks.create_classifier(),
        Composite(create_regularizer("shuffle"), UpdateNorm()),
    )
    hook = MERHook(model, 1, regularizer)
    for is_training in True, False, True:
        loss = hook(*adapt(model, regularizer.transform_episode(*sample_class_episodes(1)[0])))
        if is_training:
            loss.backward()
    shuffle, update_norm = regularizer.parts
    expected = create_regularizer("shuffle")
    for _ in range(3):
        expected.transform_episode(*sample_class_episodes(1)[0])
    assert update_norm.call_count == 2
    assert_close(shuffle.state_dict(), expected.state_dict())


def test_head_replaced_after_construction_is_penalized():
    model = networks.create_classifier()
    early_hook, frozen_hook = MERHook(model, 1), MERHook(dict(model.named_parameters()), 1)
    model[2] = nn.Linear(6, 4).double()

    def compute_gradient(hook):
        losses = [hook(*adapt(model, episode)) for episode in sample_class_episodes(1)]
        return torch.autograd.grad(sum(losses), model.parameters())

    for hook in early_hook, (late_hook := MERHook(model, 1)):
        compute_gradient(hook)  # The first single task has no other to be compared with.
    assert_close(compute_gradient(early_hook), compute_gradient(late_hook))
    with pytest.raises(ValueError, match="cut off"):
        compute_gradient(frozen_hook)


def test_name_in_place_of_a_regularizer_raises():
    with pytest.raises(TypeError, match="create_regularizer"):
        MERHook(networks.create_classifier(), 2, "relative")
