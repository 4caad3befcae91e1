import copy

import networks
import pytest
import reference
import torch
from networks import OUTPUT_LAYERS, adapt, sample_episodes
from torch import func, nn
from torch.testing import assert_close

from mer_plugin import MutualExclusivenessRegularizer as MER


def adapt_learners(model, **arguments):
    return [adapt(model, episode, **arguments)[1] for episode in sample_episodes(3)]


def find_solver(model, tasks=None, **arguments):
    mer = MER(**arguments)
    mer(adapt_learners(model) if tasks is None else tasks, initial=model)
    return mer.selection.solver


@pytest.mark.parametrize(("build", "layer"), OUTPUT_LAYERS.items())
def test_relative_finds_the_output_layer(build, layer):
    assert find_solver(build().double()) == (f"{layer}.weight", f"{layer}.bias")


@pytest.mark.parametrize("build", [networks.create_mlp, networks.HeadFirst, networks.Unused])
def test_stacked_vmap_output_equals_a_list_of_tasks(build):
    model = build().double()
    initial = dict(model.named_parameters())

    def adapt_task(x, y):
        gradients = func.grad(
            lambda p: networks.compute_loss(func.functional_call(model, p, x), y)
        )(initial)
        return {name: initial[name] - 0.1 * gradients[name] for name in initial}

    x, y, *_ = map(torch.stack, zip(*sample_episodes(3), strict=True))
    stacked, looped = func.vmap(adapt_task)(x, y), adapt_learners(model, steps=1)
    assert find_solver(model, stacked) == find_solver(model, looped)
    for objective in reference.OBJECTIVES:
        values = [MER(objective)(tasks, x, initial=model) for tasks in (stacked, looped)]
        keywords = {"retain_graph": True, "materialize_grads": True}
        assert_close(*(torch.autograd.grad(v, initial.values(), **keywords) for v in values))


def test_without_a_graph_an_ambiguous_last_layer_is_an_error():
    model = networks.HeadFirst().double()
    tasks = adapt_learners(model, second_order=False)
    with pytest.raises(ValueError, match=r"Cannot tell the output layer.*solver=.*head\.weight"):
        find_solver(model, tasks)
    assert find_solver(model, tasks, solver="head") == ("head.weight", "head.bias")


def test_without_a_graph_a_sequential_gives_the_order():
    model = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 2)).double()
    assert find_solver(model, adapt_learners(model, second_order=False)) == ("1.weight", "1.bias")


def test_no_hidden_layer_replaces_a_head_that_was_not_adapted():
    model = networks.create_mlp().double()
    head = dict(model[4].named_parameters("4"))
    tasks = [task | {name: p.clone() for name, p in head.items()} for task in adapt_learners(model)]
    with pytest.raises(ValueError, match=r"not adapted.*shuffle_labels"):
        find_solver(model, tasks)


def test_final_norm_is_not_the_output_layer():
    model = nn.Sequential(*networks.create_mlp(), nn.LayerNorm(2)).double()
    assert find_solver(model) == ("4.weight", "4.bias")


def test_output_layer_tied_to_the_first_is_rejected():
    layers = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False)]
    model = nn.Sequential(*layers, nn.AvgPool1d(2)).double()
    model[4].weight = model[0].weight
    with pytest.raises(ValueError, match="shares its weights"):
        find_solver(model)


@pytest.mark.parametrize(
    "solver", ["2", "2.", "module.2", ["2.weight", "2.bias"], lambda name: name.startswith("2.")]
)
def test_selectors_are_prefixes_or_predicates(solver):
    assert find_solver(networks.create_mlp().double(), solver=solver) == ("2.weight", "2.bias")


def test_prefix_matches_whole_parts():
    model = nn.Sequential(nn.Linear(4, 2), *(nn.Linear(2, 2) for _ in range(10))).double()
    assert find_solver(model, solver="1") == ("1.weight", "1.bias")


@pytest.mark.parametrize("objective", reference.OBJECTIVES)
def test_encoder_is_the_embedding_and_no_part_of_the_solver(objective):
    model = networks.create_mlp().double()
    tasks = adapt_learners(model)
    rows = [list(task.values()) for task in tasks]
    solvers = [
        reference.flatten_tensors(row[4 if objective == "relative" else 2 :]) for row in rows
    ]
    encoders = [reference.flatten_tensors(row[:2]) for row in rows]
    expected = reference.compute_penalty(
        objective, solvers, encoders, reference.flatten_tensors(model[4].parameters())
    )
    arguments = {"wait": False} if objective == "relative" else {}
    assert_close(MER(objective, encoder="0", **arguments)(tasks, initial=model), expected)


def test_buffers_in_a_state_dict_are_not_parameters():
    model = networks.create_batch_norm_mlp().double()
    tasks = adapt_learners(model)
    with_buffers = [task | dict(copy.deepcopy(model).named_buffers()) for task in tasks]
    assert MER("distance")(with_buffers, initial=model) == MER("distance")(tasks)


def test_zero_output_layer_is_finite_and_may_block_the_encoder_gradient_for_one_step():
    model = networks.create_mlp().double()
    nn.init.zeros_(model[4].weight), nn.init.zeros_(model[4].bias)
    mer = MER(encoder="0")
    penalty = mer(adapt_learners(model, steps=1), initial=model) + MER()(
        adapt_learners(model), initial=model
    )
    penalty.backward()
    assert penalty == 0
    assert not model[4].weight.grad.any()
    with pytest.raises(ValueError, match="encoder was not adapted"):
        mer(adapt_learners(model, steps=1), initial=model)
