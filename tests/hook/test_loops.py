"""Loops that use no library, in the shapes of three well-known ones."""

import pytest
import reference
import torch
from networks import sample_class_episodes
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from mer_plugin import MERHook
from mer_plugin import MutualExclusivenessRegularizer as MER


def run_network(x, hidden, hidden_bias, gain, shift, head, head_bias):
    x = F.batch_norm(F.linear(x, hidden, hidden_bias), None, None, gain, shift, training=True)
    return F.linear(x.tanh(), head, head_bias)


def create_layers():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4)).double()


class Lists(nn.Module):
    """Fast weights in a list, and statistics as frozen parameters that `parameters()` hides."""

    def __init__(self):
        super().__init__()
        self.vars = nn.ParameterList(create_layers().parameters())
        self.vars_bn = nn.ParameterList(nn.Parameter(torch.ones(6), False) for _ in "ab")

    def parameters(self):
        return self.vars

    def task(self, x, y, query_x, query_y, graph):
        fast = list(self.vars)
        for _ in range(2):
            results = torch.autograd.grad(
                F.cross_entropy(run_network(x, *fast), y), fast, None, graph, graph
            )
            fast = [p - 0.1 * g for p, g in zip(fast, results, strict=True)]
        return F.cross_entropy(run_network(query_x, *fast), query_y), fast, fast[-2:]

    head = property(lambda self: self.vars[-2:])


class Renamed(nn.Module):
    """A renamed dict with a dimension for devices, learned rates, and a loss after each step."""

    devices = 2

    def __init__(self):
        super().__init__()
        self.classifier = nn.ModuleDict({"module": create_layers()})
        self.rates = nn.ParameterList(torch.full((2,), 0.1).double() for _ in range(4))

    def task(self, x, y, query_x, query_y, graph):
        def loss(x, y):
            first, bias, *head = (value.mean(0) for value in fast.values())
            norm = self.classifier["module"][1].parameters()
            return F.cross_entropy(run_network(x, first, bias, *norm, *head), y)

        fast = {
            name.replace("module.", "").replace(".", "-"): p.expand(self.devices, *p.shape)
            for name, p in self.classifier.named_parameters()
            if ".1." not in name
        }
        total = 0
        for step in range(2):
            results = torch.autograd.grad(loss(x, y), fast.values(), None, True, graph)
            fast = {
                name: p - rate[step] * g.sum(0)
                for (name, p), g, rate in zip(fast.items(), results, self.rates, strict=True)
            }
            total = total + (step + 1) / 3 * loss(query_x, query_y)
        return total, fast, [fast["2-weight"].mean(0), fast["2-bias"].mean(0)]

    head = property(lambda self: list(self.classifier["module"][2].parameters()))


class Attributes(nn.Module):
    """Each parameter carries its adapted value, which the next task overwrites."""

    def __init__(self):
        super().__init__()
        self.layers = create_layers()

    def task(self, x, y, query_x, query_y, graph):
        fast = list(self.parameters())
        results = torch.autograd.grad(
            F.cross_entropy(run_network(x, *fast), y), fast, None, graph, graph
        )
        for p, g in zip(fast, results, strict=True):
            p.fast = p - 0.1 * g
        fast = [p.fast for p in fast]
        return F.cross_entropy(run_network(query_x, *fast), query_y), self, fast[-2:]

    head = property(lambda self: list(self.layers[2].parameters()))


@pytest.mark.parametrize("build", [Lists, Renamed, Attributes])
@pytest.mark.parametrize("call", ["hook", "direct"])
@pytest.mark.parametrize("second_order", [True, False])
def test_gradient_equals_reference(build, call, second_order):
    model = build()
    hook, total, learners, heads, unregularized = MERHook(model, 3), 0, [], [], 0
    for episode in sample_class_episodes(3):
        loss, learner, head = model.task(*episode, second_order)
        total, unregularized = (
            total + (hook(loss, learner) if call == "hook" else loss),
            unregularized + loss,
        )
        learners.append([p.fast for p in model.parameters()] if learner is model else learner)
        heads.append(head)
    if call == "direct":
        total = total + 3 * MER()(learners, initial=model)
    first = reference.compute_penalty(
        "relative",
        list(map(reference.flatten_tensors, heads)),
        None,
        reference.flatten_tensors(model.head),
    )
    expected = (
        unregularized
        + 3 * first
        + sum(reference.compute_overlap(h[0], model.head[0]) for h in heads)
    )
    trained = list(model.parameters())
    assert_close(*(torch.autograd.grad(v, trained, retain_graph=True) for v in (total, expected)))


def test_names_of_any_kind_and_part_of_a_list_are_matched_by_their_graph():
    model = Attributes()
    heads = [model.task(*episode, True)[2] for episode in sample_class_episodes(3)]
    for learners in heads, [{"w": weight, "b": bias} for weight, bias in heads]:
        (mer := MER())(learners, initial=model)
        assert mer.selection.solver == ("layers.2.weight", "layers.2.bias")


def test_stacked_tasks_in_a_list_raise():
    head = nn.Linear(3, 2)
    stacked = {name: p + torch.randn(4, *p.shape) for name, p in head.named_parameters()}
    with pytest.raises(ValueError, match=r"\(4, 2, 3\) in a task"):
        MER()([stacked], initial=head)


def test_list_of_detached_copies_may_hold_the_trainable_parameters_alone():
    model, mer = Lists(), MER()
    mer([[p.detach() + torch.rand(()) for p in model.vars] for _ in "ab"], initial=model)
    assert mer.selection.solver == ("vars.4", "vars.5")


def test_stacked_tasks_may_be_replicated_per_device():
    head, mer = nn.Linear(3, 2), MER()
    stacked = {name: p + torch.randn(4, *p.shape) for name, p in head.named_parameters()}
    copied = {name: torch.stack([value, value], 1) for name, value in stacked.items()}
    assert_close(mer(copied, initial=head), mer(stacked, initial=head))
