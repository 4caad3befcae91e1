import copy
import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mer_plugin._isolation import fork_seeded_rng, preserve_module_state


@pytest.mark.parametrize("raises", [False, True])
def test_module_state_is_restored_after_any_modification(raises):
    model = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).eval()
    model.register_buffer("expanded", torch.ones(1).expand(3))
    model(torch.randn(4, 1)).sum().backward()
    state, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    gradients, addresses = [p.grad.clone() for p in parameters], [p.data_ptr() for p in parameters]

    with suppress(ZeroDivisionError), preserve_module_state(model):
        assert all(p.grad is None for p in parameters)
        model.train()(torch.randn(4, 1)).square().sum().backward()
        torch.optim.SGD(parameters, 0.1).step()
        model[0].weight.data = model[0].weight.data + 1
        model[0].bias = nn.Parameter(torch.ones(3))
        model[1].requires_grad_(False).register_buffer("new", torch.ones(1))
        model[2] = nn.Linear(3, 7)
        if raises:
            raise ZeroDivisionError

    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert_close([p.grad for p in model.parameters()], gradients)
    assert all(p.requires_grad for p in parameters)
    assert not any(layer.training for layer in model.modules())


def test_graph_from_before_the_block_still_runs_backward():
    model = nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 1))
    loss = model(torch.randn(4, 1)).sum()
    with preserve_module_state([model, nn.LazyLinear(2)]):
        model(torch.randn(4, 1))
    loss.backward()
    assert model[0].weight.grad.any()


def test_seeded_block_is_reproducible_and_restores_the_callers_state():
    def draw_numbers():
        return torch.rand(()).item(), random.random(), np.random.rand()

    with fork_seeded_rng(1):
        first, second = draw_numbers(), draw_numbers()
    with fork_seeded_rng(1):
        assert draw_numbers() == first
        with fork_seeded_rng(2):
            assert not set(draw_numbers()) & {*first, *second}
        assert draw_numbers() == second


@pytest.mark.parametrize("backend", [torch.cuda, torch.xpu], ids=["cuda", "xpu"])
def test_generators_of_an_uninitialized_accelerator_are_seeded_and_restored(backend, monkeypatch):
    generators = [torch.Generator().manual_seed(100 + index) for index in range(2)]
    expected_states = [generator.get_state() for generator in generators]
    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: False,
        "device_count": lambda: len(generators),
        "get_rng_state": lambda index: generators[index].get_state(),
        "set_rng_state": lambda state, index: generators[index].set_state(state),
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in generators],
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(backend, name, replacement)

    with fork_seeded_rng(7):
        assert [generator.initial_seed() for generator in generators] == [7, 7]
        for generator in generators:
            torch.rand(3, generator=generator)
    assert_close([generator.get_state() for generator in generators], expected_states)


def test_accelerator_of_a_parent_process_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with fork_seeded_rng(7):
        assert torch.initial_seed() == 7
