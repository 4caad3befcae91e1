"""For a classifier, `relative` also separates the rows of each task's update."""

import copy
import weakref

import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import adapt, create_classifier, sample_class_episodes
from torch import func, nn
from torch.testing import assert_close

from mer_plugin import MERHook
from mer_plugin import MutualExclusivenessRegularizer as MER
from mer_plugin.objectives import Relative


def create_learners(model, count=3, seed=0, **options):
    return [adapt(model, episode, **options)[1] for episode in sample_class_episodes(count, seed)]


def compute_gradients(value, model):
    return torch.autograd.grad(value, model.parameters(), retain_graph=True, materialize_grads=True)


def assert_only_the_first_term_trains(tasks, model):
    both, first = (MER(solver="2", overlap=factor)(tasks, initial=model) for factor in (1, 0))
    assert_close(compute_gradients(both, model), compute_gradients(first, model))


@given(st.integers(0, 99), st.integers(4, 9), st.floats(0.1, 10), st.floats(0, 3), st.booleans())
def test_value_and_gradient_agree_with_the_reference(seed, classes, weight, factor, stacked):
    model = create_classifier(classes)
    tasks = create_learners(model, seed=seed)
    heads = [reference.flatten_tensors([task["2.weight"], task["2.bias"]]) for task in tasks]
    overlap = (
        sum(reference.compute_overlap(task["2.weight"], model[2].weight) for task in tasks) / 3
    )
    first = reference.compute_penalty(
        "relative", heads, None, reference.flatten_tensors(model[2].parameters())
    )
    expected = weight * (first + factor * overlap)
    if stacked:
        tasks = {name: torch.stack([task[name] for task in tasks]) for name in tasks[0]}
    mer = MER(weight=weight, overlap=factor)
    actual = mer(tasks, initial=model)
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, model), compute_gradients(expected, model))
    assert mer.statistics["overlap"] == (pytest.approx(overlap.item()) if factor else 0)


def perturb_parameters(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))


@pytest.mark.parametrize("memory", [0, 5, 20, 128])
def test_overlap_with_earlier_rows_equals_reference(memory):
    model, mer, earlier = create_classifier(), MER(Relative(memory=memory)), []
    for step in range(4):
        tasks, weight = create_learners(model, seed=step), model[2].weight
        overlap = (
            sum(reference.compute_overlap(task["2.weight"], weight, earlier) for task in tasks) / 3
        )
        expected = MER(overlap=0)(tasks, initial=model) + overlap
        for _ in range(2):  # A call can be repeated.
            actual = mer(tasks, initial=model)
            assert_close(actual, expected)
            assert_close(compute_gradients(actual, model), compute_gradients(expected, model))
        new = [
            row.detach()
            for t in tasks
            for row in reference.compute_directions(t["2.weight"], weight)[0]
        ]
        earlier = (new + earlier)[:memory]
        perturb_parameters(model)


def test_memory_advances_if_head_is_held_at_zero():
    model, mer = create_classifier(), MER()
    nn.init.zeros_(model[2].weight)
    first, second = (mer(create_learners(model), initial=model) for _ in range(2))
    assert second > first


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_memory_skips_nonfinite_tasks(bad):
    model, mer, clean = create_classifier(), MER(solver="2"), MER(solver="2")
    tasks = create_learners(model)
    mer([tasks[0] | {"2.weight": bad * tasks[0]["2.weight"]}, *tasks[1:]], initial=model)
    clean(tasks[1:], initial=model)
    perturb_parameters(model)
    assert_close(
        mer(create_learners(model), initial=model), clean(create_learners(model), initial=model)
    )


def test_memory_is_saved_and_unchanged_by_validation():
    model, mer, resumed = create_classifier(), MER(), MER()
    mer(create_learners(model), initial=model)
    resumed.load_state_dict(mer.state_dict())
    perturb_parameters(model)
    tasks = create_learners(model, seed=1)
    with torch.no_grad():
        mer(tasks, initial=model)
    perturb_parameters(model)
    tasks = create_learners(model, seed=2)
    assert mer(tasks, initial=model) == resumed(tasks, initial=model) != MER()(tasks, initial=model)


def test_another_output_layer_starts_with_no_memory():
    mer, wider = MER(), nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 4)).double()
    mer(create_learners(model := create_classifier()), initial=model)
    assert mer(create_learners(wider), initial=wider) == MER()(
        create_learners(wider), initial=wider
    )


def test_minimizing_overlap_separates_class_features():
    model, mer = create_classifier(), MER()
    optimizer, overlaps = torch.optim.Adam(model[0].parameters(), 0.02), []
    for _ in range(40):
        optimizer.zero_grad()
        mer(create_learners(model), initial=model).backward()
        optimizer.step()
        rows = create_learners(model)[0]["2.weight"] - model[2].weight
        overlaps.append(nn.functional.cosine_similarity(rows, rows[:, None], 2).tril(-1).max())
    assert overlaps[-1] < overlaps[0]


def test_hook_matches_direct_call_for_any_grouping_of_backward_passes():
    model, direct = create_classifier(), MER(weight=2, overlap=0.7)
    hook = MERHook(model, 4, copy.deepcopy(direct))
    for step, together in enumerate([1, 4, 4, 2, 1]):
        episodes = sample_class_episodes(4, step)
        losses, tasks = zip(*(adapt(model, episode) for episode in episodes), strict=True)
        expected = sum(losses) + 4 * direct(tasks, initial=model)
        model.zero_grad()
        for start in range(0, 4, together):
            total = sum(hook(*adapt(model, e)) for e in episodes[start : start + together])
            assert_close(total, sum(losses[start : start + together]))
            total.backward()
        assert_close(tuple(p.grad for p in model.parameters()), compute_gradients(expected, model))
        assert hook.statistics == pytest.approx(direct.statistics)
        perturb_parameters(model)


def test_hook_gives_the_second_derivative_too():
    model = create_classifier()
    hook = MERHook(model, 3)
    losses, tasks = zip(
        *(adapt(model, episode) for episode in sample_class_episodes(3)), strict=True
    )
    hooked = sum(hook(*adapt(model, episode)) for episode in sample_class_episodes(3))
    totals = sum(losses) + 3 * MER()(tasks, initial=model), hooked
    derivatives = [torch.autograd.grad(t, model[0].weight, create_graph=True)[0] for t in totals]
    assert_close(
        *(compute_gradients(derivative.square().sum(), model) for derivative in derivatives)
    )


def test_hook_keeps_no_graph_between_tasks():
    model = create_classifier()
    hook, (loss, learner) = MERHook(model, 3), adapt(model, sample_class_episodes(1)[0])
    references = weakref.ref(learner["2.weight"])
    hook(loss, learner).backward()
    del loss, learner
    assert references() is None


def test_second_backward_pass_is_torchs_usual_error():
    model = create_classifier()
    loss = MERHook(model, 3)(*adapt(model, sample_class_episodes(1)[0]))
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_overlap_applies_beside_a_critic():
    model, critic = create_classifier(), torch.randn(1, 6, dtype=torch.float64, requires_grad=True)
    initial = {"2.weight": model[2].weight, "critic": critic}
    tasks = [
        {"2.weight": task["2.weight"], "critic": critic.sin()} for task in create_learners(model)
    ]
    mer = MER(solver=list(initial))
    mer(tasks, initial=initial)
    expected = (
        sum(reference.compute_overlap(task["2.weight"], model[2].weight) for task in tasks) / 3
    )
    assert mer.statistics["overlap"] == pytest.approx(expected.item())


def test_regressor_with_several_outputs_has_no_overlap():
    model, mer = create_classifier(), MER()
    tasks = [adapt(model, torch.randn(4, 5, 4).double())[1] for _ in range(3)]
    assert_close(mer(tasks, initial=model), MER(overlap=0)(tasks, initial=model))
    assert_only_the_first_term_trains(tasks, model)


def test_first_order_updates_give_overlap_no_gradient():
    model = create_classifier()
    assert_only_the_first_term_trains(create_learners(model, second_order=False), model)


@pytest.mark.parametrize("copied", [torch.detach, lambda p: nn.Parameter(p.detach())])
def test_detached_copies_give_overlap_no_gradient(copied):
    model = create_classifier()
    tasks = [{name: copied(p) for name, p in task.items()} for task in create_learners(model)]
    assert_only_the_first_term_trains(tasks, model)


def test_call_after_the_tasks_own_backward_passes_still_works():
    model = create_classifier()
    losses, tasks = zip(
        *(adapt(model, episode) for episode in sample_class_episodes(3)), strict=True
    )
    sum(losses).backward()
    assert_only_the_first_term_trains(tasks, model)


@pytest.mark.parametrize("rate", [0, 1e-30, 1e-6])
def test_vanishing_update_has_a_vanishing_gradient(rate):
    initial = torch.zeros(4, 6, requires_grad=True)
    features = torch.randn(3, 4, 6, requires_grad=True)
    tasks = initial + rate * (features - features.mean(1, keepdim=True))
    MER()(tasks, initial=initial).backward()
    assert initial.grad.norm() + features.grad.norm() < 1e-4


def test_overlap_applies_under_autocast(device):
    model, mer = create_classifier().float().to(device), MER()
    batch = [[x.float().to(device), y.to(device)] * 2 for x, y, *_ in sample_class_episodes(3)]
    values = []
    for enabled in False, True:
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled):
            mer([adapt(model, episode)[1] for episode in batch], initial=model)
        values.append(mer.statistics["overlap"])
    assert values[0] > 0
    assert values[1] == pytest.approx(values[0], rel=0.05)


@pytest.mark.parametrize("how", ["compile", "grad"])
def test_traced_overlap_equals_eager(how):
    torch.compiler.reset()
    initial, noise = torch.randn(4, 6).requires_grad_(), torch.randn(3, 4, 6)

    def penalty(start, mer):
        update = (start * noise).sin()
        return mer(start + update - update.mean(1, keepdim=True), initial=start)

    eager, traced = MER(), MER()
    compiled = torch.compile(penalty, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        initial = (initial.detach() + 0.1).requires_grad_()
        (expected,) = torch.autograd.grad(penalty(initial, eager), initial)
        if how == "grad":
            actual = func.grad(penalty)(initial, traced)
        else:
            (actual,) = torch.autograd.grad(compiled(initial, traced), initial)
        assert_close(actual, expected)
    assert not torch.allclose(actual, func.grad(penalty)(initial, MER(overlap=0)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("steps", [1, 5])
def test_overlap_applies_with_half_precision_parameters(dtype, steps):
    model, values = create_classifier(), []
    for each in torch.float32, dtype:
        mer, model = MER().to(each), model.to(each)
        batch = [[x.to(each), y] * 2 for x, y, *_ in sample_class_episodes(3)]
        mer([adapt(model, episode, steps)[1] for episode in batch], initial=model)
        values.append(mer.statistics["overlap"])
    assert values[0] > 0
    assert values[1] == pytest.approx(values[0], rel=0.1)


def test_overlap_reads_no_value_from_the_device():
    model = create_classifier().to("meta")
    hook = MERHook(model, 2, solver="2")
    for episode in sample_class_episodes(4):
        hook(*adapt(model, [part.to("meta") for part in episode])).backward()
    assert model[0].weight.grad.is_meta
