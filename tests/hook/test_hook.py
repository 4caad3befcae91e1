"""The hook in a plain torch loop."""

import gc
import math
import weakref
from importlib import import_module

import networks
import pytest
import torch
from networks import OUTPUT_LAYERS, adapt, sample_episodes
from reference import OBJECTIVES
from torch.testing import assert_close

from mer_plugin import MERHook
from mer_plugin import MutualExclusivenessRegularizer as MER

both_paths = pytest.mark.parametrize("objective", ["relative", "absolute"])
both_styles = pytest.mark.parametrize("style", ["each", "once"])


def compute_direct_gradients(model, batch, objective, **options):
    losses, learners = zip(*(adapt(model, episode, **options) for episode in batch), strict=True)
    embeddings = None if objective == "relative" else [episode[0] for episode in batch]
    total = sum(losses) + len(batch) * MER(objective)(learners, embeddings, initial=model)
    return torch.autograd.grad(total, get_trainable(model), materialize_grads=True)


def get_trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def pop_gradients(model):
    results = [torch.zeros_like(p) if p.grad is None else p.grad for p in get_trainable(model)]
    model.zero_grad()
    return tuple(results)


def call_hook(mer, model, episode, **options):
    embedding = None if mer.regularizer.objective.needs_start else episode[0]
    return mer(*adapt(model, episode, **options), embedding)


def run_batch(mer, model, batch, style, scale=lambda loss: loss, **options):
    losses = (call_hook(mer, model, episode, **options) for episode in batch)
    if style == "once":
        scale(sum(losses)).backward()
    else:
        for loss in losses if style == "each" else list(losses):
            scale(loss).backward()


def create_model_and_hook(objective, build=networks.create_mlp, tasks=3):
    model = build().double()
    return model, MERHook(model, tasks, MER(objective))


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("style", ["each", "once", "each afterwards"])
@pytest.mark.parametrize("build", OUTPUT_LAYERS)
def test_gradients_equal_the_whole_batch(objective, style, build):
    model, mer = create_model_and_hook(objective, build)
    for seed in range(2):
        run_batch(mer, model, sample_episodes(3, seed), style)
        assert_same(
            pop_gradients(model),
            compute_direct_gradients(model, sample_episodes(3, seed), objective),
        )


@both_paths
@both_styles
def test_scaled_and_averaged_loss_scales_the_penalty(objective, style):
    model, mer = create_model_and_hook(objective)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    run_batch(mer, model, sample_episodes(3), style, lambda loss: scaler.scale(loss / 3))
    expected = compute_direct_gradients(model, sample_episodes(3), objective)
    assert_same(tuple(3 / 1024 * gradient for gradient in pop_gradients(model)), expected)


@both_paths
@both_styles
def test_gradients_accumulate_over_batches(objective, style):
    model, mer = create_model_and_hook(objective)
    run_batch(mer, model, sample_episodes(6), style)
    halves = [
        compute_direct_gradients(model, half, objective)
        for half in (sample_episodes(6)[:3], sample_episodes(6)[3:])
    ]
    assert_same(pop_gradients(model), tuple(map(torch.add, *halves)))


@both_paths
@both_styles
def test_outer_autograd_grad_is_exact(objective, style):
    model, mer = create_model_and_hook(objective)
    for _ in range(2):
        losses = (call_hook(mer, model, episode) for episode in sample_episodes(3))
        parts = [
            torch.autograd.grad(v, get_trainable(model))
            for v in (losses if style == "each" else [sum(losses)])
        ]
        assert_same(
            tuple(map(sum, zip(*parts, strict=True))),
            compute_direct_gradients(model, sample_episodes(3), objective),
        )
    assert all(p.grad is None for p in model.parameters())


@both_paths
@both_styles
def test_short_batch_is_exact_if_tasks_is_set(objective, style):
    model, mer = create_model_and_hook(objective)
    for mer.tasks in 3, 2, 1, 4:
        run_batch(mer, model, sample_episodes(mer.tasks), style)
        assert_same(
            pop_gradients(model),
            compute_direct_gradients(model, sample_episodes(mer.tasks), objective),
        )


@both_paths
@both_styles
def test_short_batch_raises_at_next_task_and_hook_recovers(objective, style):
    model, mer = create_model_and_hook(objective)
    run_batch(mer, model, sample_episodes(2), style)
    torch.optim.Adam(model.parameters(), fused=True).step()
    with pytest.raises(RuntimeError, match=r"model was updated after task 2.*mer\.tasks"):
        call_hook(mer, model, sample_episodes(1)[0])
    model.zero_grad()
    run_batch(mer, model, sample_episodes(3), style)
    assert_same(
        pop_gradients(model), compute_direct_gradients(model, sample_episodes(3), objective)
    )


@both_paths
def test_batch_may_be_shortened_at_its_last_task(objective):
    model, mer = create_model_and_hook(objective, tasks=8)
    run_batch(mer, model, sample_episodes(3)[:2], "each")
    mer.tasks = 3
    run_batch(mer, model, sample_episodes(3)[2:], "each")
    assert_same(
        pop_gradients(model), compute_direct_gradients(model, sample_episodes(3), objective)
    )
    run_batch(mer, model, sample_episodes(2), "each")
    mer.tasks = 2
    with pytest.raises(RuntimeError, match=r"mer\.tasks changed"):
        run_batch(mer, model, sample_episodes(1), "each")


@pytest.mark.parametrize("tasks", [1, 4, 48])
@pytest.mark.parametrize("uses_result", [True, False])
def test_tasks_left_at_32_in_a_loop_of_another_size_raises(tasks, uses_result):
    model = networks.create_mlp().double()
    mer, optimizer = MERHook(model), torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="tasks=" if uses_result else "not the one"):
        for _ in range(2):
            for episode in sample_episodes(tasks):
                loss, learner = adapt(model, episode, steps=1)
                returned = mer(loss, learner)
                (returned if uses_result else loss).backward()
            optimizer.step()


def test_no_optimizer_is_touched():
    module = import_module("torch.optim.optimizer")
    registries = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks
    expected = list(map(len, registries))
    model, mer = create_model_and_hook("relative")
    run_batch(mer, model, sample_episodes(2), "each")
    assert list(map(len, registries)) == expected


@both_paths
def test_every_loss_keeps_its_value(objective):
    model, mer = create_model_and_hook(objective)
    for episode in sample_episodes(3):
        assert call_hook(mer, model, episode) == adapt(model, episode)[0]
    assert mer.statistics["penalty"] > 0


def test_finite_loss_stays_finite_after_task_with_nan():
    model = networks.create_mlp().double()
    mer = MERHook(model, 2, solver="4")
    for episode, factor in zip(sample_episodes(2), [torch.nan, 1], strict=True):
        loss, learner = adapt(model, episode)
        returned_loss = mer(loss, learner | {"4.bias": learner["4.bias"] * factor})
    assert returned_loss == loss
    assert math.isnan(mer.statistics["penalty"])


def test_gradient_taken_where_the_penalty_does_not_reach_raises():
    model, mer = create_model_and_hook("relative", tasks=2)
    with pytest.raises(RuntimeError, match=r"does not reach.*parameters\(\)"):
        for episode in sample_episodes(2):
            loss, learner = adapt(model, episode)
            torch.autograd.grad(mer(loss, learner), learner.values())


@both_styles
def test_short_batch_raises_after_update_through_data(style):
    model, mer = create_model_and_hook("relative")
    run_batch(mer, model, sample_episodes(2), style)
    for p in model.parameters():
        p.data -= 0.1 * p.grad
    with pytest.raises(RuntimeError, match="model was updated"):
        run_batch(mer, model, sample_episodes(3), style)


@both_paths
@both_styles
@pytest.mark.parametrize("set_to_none", [True, False])
def test_retry_after_an_exception_needs_a_reset(objective, style, set_to_none):
    model, mer = create_model_and_hook(objective)

    def fail_midway():
        def batch():
            yield sample_episodes(1)[0]
            raise MemoryError

        with pytest.raises(MemoryError):
            run_batch(mer, model, batch(), style)
        model.zero_grad(set_to_none)

    fail_midway()
    with pytest.raises(RuntimeError, match=r"mer\.reset\(\)"):
        run_batch(mer, model, sample_episodes(3), style)
    fail_midway()
    mer.reset()
    run_batch(mer, model, sample_episodes(3), style)
    assert_same(
        pop_gradients(model), compute_direct_gradients(model, sample_episodes(3), objective)
    )


@both_paths
@both_styles
def test_validation_under_no_grad_between_tasks_has_no_effect(objective, style):
    model, mer = create_model_and_hook(objective)

    def batch():
        for episode in sample_episodes(3):
            yield episode
            loss, learner = adapt(model, sample_episodes(1, seed=9)[0])
            with torch.no_grad():
                assert mer(loss, learner) is loss

    run_batch(mer, model, batch(), style)
    assert_same(
        pop_gradients(model), compute_direct_gradients(model, sample_episodes(3), objective)
    )


@both_paths
@both_styles
@pytest.mark.parametrize("tasks", [2, 3])
def test_validation_tasks_in_the_hook_raises(objective, style, tasks):
    model, mer = create_model_and_hook(objective, tasks=tasks)

    def batch():
        for episode in sample_episodes(tasks):
            yield episode
            call_hook(mer, model, sample_episodes(1, seed=9)[0])

    with pytest.raises(RuntimeError, match="validation tasks"):
        run_batch(mer, model, batch(), style)
        torch.optim.SGD(model.parameters(), 0.1).step()
        run_batch(mer, model, sample_episodes(tasks), style)


def test_dropping_the_returned_loss_raises():
    model, mer = create_model_and_hook("relative")
    with pytest.raises(RuntimeError, match=r"loss = mer\(loss, learner\)"):
        for episode in sample_episodes(3):
            loss, learner = adapt(model, episode)
            mer(loss, learner)
            loss.backward()


def test_changing_to_a_backward_for_each_task_raises_not_a_lost_graph():
    model, mer = create_model_and_hook("absolute")
    run_batch(mer, model, sample_episodes(3), "once")
    with pytest.raises(RuntimeError, match="Keep to one style"):
        run_batch(mer, model, sample_episodes(3), "each")


@both_styles
def test_first_order_works_with_the_default_only(style):
    model, mer = create_model_and_hook("relative")
    run_batch(mer, model, sample_episodes(3), style, second_order=False)
    assert_same(
        pop_gradients(model),
        compute_direct_gradients(model, sample_episodes(3), "relative", second_order=False),
    )
    model, mer = create_model_and_hook("absolute")
    with pytest.raises(ValueError, match="create_graph=True"):
        run_batch(mer, model, sample_episodes(3), style, second_order=False)


@pytest.mark.parametrize(("build", "layer"), OUTPUT_LAYERS.items())
def test_output_layer_is_found_from_first_order_loss(build, layer):
    model, mer = create_model_and_hook("relative", build)
    run_batch(mer, model, sample_episodes(3), "each", second_order=False)
    assert mer.regularizer.selection.solver == (f"{layer}.weight", f"{layer}.bias")


def test_invalid_arguments_raise():
    model, mer = create_model_and_hook("relative")
    loss, learner = adapt(model, sample_episodes(1)[0])
    with pytest.raises(ValueError, match="tasks is 0"):
        MERHook(model, tasks=0)
    with pytest.raises(ValueError, match=r"mer\(loss, learner\)"):
        mer(learner, loss)
    with pytest.raises(ValueError, match="model's own parameters"):
        mer(loss, model)
    with pytest.raises(ValueError, match=r"cut off.*Reptile"):
        mer(loss, networks.create_mlp().double())


def test_default_keeps_no_graph_between_tasks():
    model, mer = create_model_and_hook("relative")
    loss, learner = adapt(model, sample_episodes(1)[0])
    references = [weakref.ref(tensor) for tensor in learner.values()]
    mer(loss, learner).backward()
    del loss, learner
    assert not any(reference() is not None for reference in references)


class Counted(torch.autograd.Function):
    """The identity, which counts the gradients that pass."""

    @staticmethod
    def forward(ctx, tensor, passes):
        ctx.set_materialize_grads(False)
        ctx.passes = passes
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.passes += [] if grad is None else [1]
        return grad, None


@pytest.mark.parametrize(("clips", "expected"), [(False, [5, 3, 3]), (True, [5, 5, 5])])
def test_each_inner_loop_is_traversed_once_unless_gradients_are_edited(clips, expected):
    model = torch.nn.Linear(2, 1, bias=False)
    mer, counts = MERHook(model, 3, MER("distance")), []
    for _ in range(3):
        passes = []
        for x in torch.randn(3, 2):
            adapted = model.weight - Counted.apply((model.weight * x).sin(), passes)
            mer(adapted.square().sum(), adapted).backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        counts.append(len(passes))
    assert counts == expected


def create_sampling_regularizer(pairs):
    return MER("distance", pairs=pairs, generator=torch.Generator().manual_seed(1))


@both_styles
@pytest.mark.parametrize("pairs", [1, 3, 99])
def test_sampled_pairs_give_the_gradient_of_a_direct_call(pairs, style):
    model, direct = networks.create_mlp().double(), create_sampling_regularizer(pairs)
    mer = MERHook(model, 6, create_sampling_regularizer(pairs))
    for seed in range(4):
        losses, learners = zip(*(adapt(model, e) for e in sample_episodes(6, seed)), strict=True)
        total = sum(losses) + 6 * direct(learners, [e[0] for e in sample_episodes(6, seed)])
        run_batch(mer, model, sample_episodes(6, seed), style)
        assert_same(pop_gradients(model), torch.autograd.grad(total, get_trainable(model)))


def test_only_the_tasks_of_sampled_pairs_keep_their_graphs():
    model = networks.create_mlp().double()
    mer = MERHook(model, 12, create_sampling_regularizer(2))
    for _ in range(3):
        references = []
        for episode in sample_episodes(11):
            loss, learner = adapt(model, episode)
            references.append(weakref.ref(next(iter(learner.values()))))
            mer(loss, learner).backward()
            del loss, learner
        assert 2 <= sum(reference() is not None for reference in references) <= 4
        mer(*adapt(model, sample_episodes(1)[0])).backward()


def test_sampled_pairs_stay_unbiased_in_a_batch_that_is_shortened_late():
    start, derivatives = torch.ones(1, requires_grad=True), torch.tensor([0.0, 1, 2, 3])
    mer = MERHook([start], 8, create_sampling_regularizer(1))
    for _ in range(1500):
        mer.tasks = 8
        for index, derivative in enumerate(derivatives[torch.randperm(4)]):
            mer.tasks = 4 if index == 3 else 8
            mer(0 * start.sum(), [start * derivative]).backward()
    assert start.grad.item() / 1500 / 4 == pytest.approx(-10 / 6, rel=0.2)  # the mean distance


def test_sampled_pairs_in_first_order_raises_too():
    model = networks.create_mlp().double()
    with pytest.raises(ValueError, match="first-order"):
        run_batch(
            MERHook(model, 8, create_sampling_regularizer(1)),
            model,
            sample_episodes(8),
            "each",
            second_order=False,
        )


@both_paths
def test_object_count_is_constant_over_2000_steps(objective):
    model = torch.nn.Linear(2, 1)
    mer, optimizer = MERHook(model, 2, MER(objective)), torch.optim.SGD(model.parameters(), 1e-4)

    def count_objects_after(steps):
        for _ in range(steps):
            for x in torch.eye(2):
                learner = [p + (p * x.sum(0) * x[0]).sin() for p in model.parameters()]
                mer(learner[0].sum(), learner, x).backward()
            optimizer.step()
            optimizer.zero_grad()
        return len(gc.get_objects())

    gc.collect()
    gc.disable()  # Nothing may wait for the cycle collector either.
    try:
        early = count_objects_after(20)
        assert count_objects_after(2000) - early < 200
    finally:
        gc.enable()
