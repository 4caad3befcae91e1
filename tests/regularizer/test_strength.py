"""The gate of regressors and binary classifiers, and the test for shared labels."""

import io

import networks
import pytest
import torch
from networks import create_regressor, perturb_parameters
from torch import func
from torch.testing import assert_close

from mer_plugin import MERHook
from mer_plugin import MutualExclusivenessRegularizer as MER

LARGE_NOISE, SMALL_NOISE = 0.1, 0.001


def generate_batches(model, noise, steps, tasks=3):
    """Batches of adapted parameters, with the model moving between them as in training."""
    for _ in range(steps):
        model[-1].bias.data += 1e-3
        yield [perturb_parameters(model, noise) for _ in range(tasks)]


def measure_strengths(call, model, noise, steps):
    """Return the penalty as a fraction of one without a gate."""
    return [
        round((call(tasks, initial=model) / MER(wait=False)(tasks, initial=model)).item(), 4)
        for tasks in generate_batches(model, noise, steps)
    ]


def test_gate_opens_permanently_once_backbones_are_nearly_equal(device):
    model, mer = create_regressor().to(device), MER()
    assert measure_strengths(mer, model, LARGE_NOISE, 50) == [0.001] * 50
    assert mer.statistics["strength"] == pytest.approx(0.001)
    falling = measure_strengths(mer, model, SMALL_NOISE, 80)
    assert (falling[10], falling[-1]) == (0.001, 1)
    assert measure_strengths(mer, model, LARGE_NOISE, 20) == [1] * 20


def test_gate_opens_within_25_steps_for_memorizing_model():
    assert measure_strengths(MER(), create_regressor(), SMALL_NOISE, 25)[-1] == 1


def test_gate_stays_closed_if_tasks_differ_mostly_by_an_offset():
    model, mer = create_regressor(), MER()
    for tasks in generate_batches(model, LARGE_NOISE, 60):
        mer([task | {"2.bias": 30 * task["2.bias"]} for task in tasks], initial=model)
    assert mer.statistics["strength"] < 0.01


@pytest.mark.parametrize("scale", [0, 0.01])
@pytest.mark.parametrize("wait", [None, True])
def test_small_head_initialization_does_not_open_the_gate(scale, wait):
    model, mer = create_regressor().double(), MER(wait=wait)
    for parameter in model[-1].parameters():
        parameter.data *= scale
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for seed in range(40):
        batch = [[x, y[:, :1]] * 2 for x, y, *_ in networks.sample_episodes(3, seed)]
        losses, learners = zip(*(networks.adapt(model, e, steps=1) for e in batch), strict=True)
        optimizer.zero_grad()
        (sum(losses) / 3 + mer(learners, initial=model)).backward()
        optimizer.step()
        assert mer.statistics["strength"] < 0.01


@pytest.mark.parametrize(
    ("build", "wait", "expected"),
    [
        (networks.create_classifier, None, 1),
        (networks.create_classifier, True, 0.001),
        (create_regressor, False, 1),
    ],
)
def test_wait_overrides_the_default(build, wait, expected):
    assert measure_strengths(MER(wait=wait), build(), LARGE_NOISE, 3)[-1] == expected


def test_unadapted_backbone_has_no_gate():
    model, mer = create_regressor(), MER()
    for tasks in generate_batches(model, LARGE_NOISE, 3):
        anil = [task | dict(model[0].named_parameters("0")) for task in tasks]
        assert_close(mer(anil, initial=model), MER(wait=False)(anil, initial=model))


def test_validation_and_nan_leave_state_unchanged():
    model, mer = create_regressor(), MER()
    measure_strengths(mer, model, LARGE_NOISE, 3)
    before = {name: value.clone() for name, value in mer.state_dict().items()}
    with torch.no_grad():
        assert measure_strengths(mer, model, SMALL_NOISE, 3) == [0.001] * 3
    mer([perturb_parameters(model, torch.nan) for _ in "ab"], initial=model)
    assert_close(mer.state_dict(), before)


@pytest.mark.parametrize(("noise", "expected"), [(LARGE_NOISE, 0.001), (SMALL_NOISE, 1)])
def test_state_dict_restores_the_gate(noise, expected):
    model, mer, restored, file = create_regressor(), MER(), MER(), io.BytesIO()
    measure_strengths(mer, model, noise, 30)
    torch.save(mer.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file))
    assert measure_strengths(restored, model, LARGE_NOISE, 1) == [expected]


def test_gate_opens_at_the_same_step_in_hook_and_direct_call():
    model, direct = create_regressor().double(), MER()
    hook = MERHook(model, 3)
    for tasks in generate_batches(model, SMALL_NOISE, 30):
        uses_hook = sum(hook(0 * task["0.bias"].sum(), task) for task in tasks)
        assert hook.statistics["penalty"] == pytest.approx(direct(tasks, initial=model).item())
        uses_hook.backward()
    assert hook.regularizer.statistics["strength"] == 1


@pytest.mark.parametrize("how", ["compile", "grad"])
def test_gate_opens_at_the_same_step_when_traced(how):
    torch.compiler.reset()
    model, eager, traced = create_regressor(), MER(), MER(solver="2")

    def under_grad(tasks, initial):
        penalty = func.grad_and_value(lambda start: traced(tasks, initial=start))
        return penalty(dict(initial.named_parameters()))[1]

    call = under_grad
    if how == "compile":
        call = torch.compile(traced, fullgraph=True, backend="aot_eager")
    for tasks in generate_batches(model, SMALL_NOISE, 30):
        assert_close(call(tasks, initial=model), eager(tasks, initial=model))
    assert_close(traced.state_dict(), eager.state_dict())
    assert eager.statistics["strength"] == 1


def test_gate_is_open_under_vmap():
    models, mer = [create_regressor() for _ in "ab"], MER(solver="2")
    stacked, _ = func.stack_module_state(models)

    def penalty(regularizer, scale, start):
        tasks = [{name: p + shift for name, p in start.items()} for shift in (0, LARGE_NOISE)]
        return regularizer(tasks, initial={name: scale * p for name, p in start.items()})

    for scale in 1, 2, 3:
        actual, expected = (
            func.vmap(penalty, (None, None, 0))(each, scale, stacked)
            for each in (mer, MER(solver="2", wait=False))
        )
        assert_close(actual, expected)


def test_gate_reads_no_value_from_the_device():
    """A meta tensor has no values, so reading one would raise."""
    model, mer = create_regressor().to("meta"), MER()
    for tasks in generate_batches(model, LARGE_NOISE, 2):
        assert mer(tasks, initial=model).is_meta


@pytest.mark.parametrize(
    ("outputs", "is_classification", "is_gated"),
    [(2, True, True), (4, False, True), (4, True, False)],
)
@pytest.mark.parametrize("uses_hook", [False, True])
def test_only_regressors_and_binary_classifiers_are_gated(
    outputs, is_classification, is_gated, uses_hook
):
    model, mer = networks.create_classifier(outputs), MER()
    for _ in range(2):
        model[-1].bias.data += 0.1
        y = torch.arange(5) % outputs if is_classification else torch.randn(5, outputs).double()
        tasks = [networks.adapt(model, [x, y, x, y]) for x, *_ in networks.sample_episodes(3)]
        if uses_hook:
            sum(map(MERHook(model, 3, mer), *zip(*tasks, strict=True))).backward()
        else:
            mer([learner for _, learner in tasks], initial=model)
    assert (mer.statistics.get("strength", 1) < 1) == is_gated


def test_classifier_whose_updates_do_not_sum_to_zero_has_no_gate():
    model, mer = networks.create_classifier(), MER()
    start = dict(model.named_parameters())
    tasks = [networks.adapt(model, episode)[1] for episode in networks.sample_class_episodes(3)]
    mer(
        [{n: p + (task[n] - p).tanh().sin() * p for n, p in start.items()} for task in tasks],
        initial=model,
    )
    assert mer.statistics["strength"] == 1


def test_gate_needs_backbone_distance_to_fall_from_its_peak():
    """A small inner learning rate or an untrained model must not open the gate."""
    model, mer = create_regressor(), MER()
    noise = (
        (0.005 * model[-1].weight.square().sum() / 2 / 30 / 2).sqrt().item()
    )  # half the threshold
    assert measure_strengths(mer, model, noise, 100)[-1] == 0.001
    measure_strengths(mer, model, 5 * noise, 20)
    assert measure_strengths(mer, model, noise, 120)[-1] == 1


def test_gate_threshold_scales_with_target_count():
    """A backbone distance that four targets need does not open the gate."""
    model, mer = networks.create_classifier(), MER()
    mer.load_state_dict({"gate.level": torch.tensor(2.0)})
    batch = [[x, y.repeat(1, 2)] * 2 for x, y, *_ in networks.sample_episodes(3)]
    mer([networks.adapt(model, episode)[1] for episode in batch], initial=model)
    noise = (0.005 * mer.statistics["length"] ** 2 / 2 / 30 / 2) ** 0.5  # half the bound for one
    for tasks in generate_batches(model, noise, 60):
        mer(tasks, initial=model)
    assert mer.statistics["strength"] < 1


def create_class_learners(model, class_means):
    """Adapt `model` to 4 tasks. `class_means` is `[choices, labels, features]`."""
    y = torch.arange(class_means.shape[1])
    means = class_means[torch.randint(len(class_means), (4, len(y))), y]
    inputs = means + 0.3 * torch.randn_like(means)
    return [networks.adapt(model, [x, y, x, y], steps=1) for x in inputs]


def create_wide_classifier():
    layers = torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 5)
    return torch.nn.Sequential(*layers).double()


@pytest.mark.parametrize(
    ("classes_per_label", "wait", "expected"), [(1, None, 0.1), (50, None, 1), (1, False, 1)]
)
def test_shared_labels_weaken_the_penalty_in_hook_and_direct_call(
    classes_per_label, wait, expected
):
    model, class_means = create_wide_classifier(), torch.randn(classes_per_label, 5, 16).double()
    direct, full, hook = MER(wait=wait), MER(wait=False), MERHook(model, 4, wait=wait)
    for step in range(13):
        if step == 11:  # The decision is part of the state.
            direct.load_state_dict(direct.state_dict())
            hook.load_state_dict(hook.state_dict())
        losses, learners = zip(*create_class_learners(model, class_means), strict=True)
        totals = [
            sum(losses) + 4 * direct(learners, initial=model),
            sum(losses) + 4 * (expected if step >= 10 else 1) * full(learners, initial=model),
            sum(map(hook, [loss.clone() for loss in losses], learners)),
        ]
        gradients = [torch.autograd.grad(t, model.parameters(), retain_graph=True) for t in totals]
        assert_close(gradients[0], gradients[1], rtol=1e-6, atol=1e-6)
        assert_close(gradients[0], gradients[2])
    assert direct.statistics["strength"] == pytest.approx(expected)


def test_state_of_release_0_4_keeps_a_classifier_at_full_strength():
    model, class_means, mer = create_wide_classifier(), torch.randn(1, 5, 16).double(), MER()
    gate = {"level": 2.0, "first_length": -1.0, "peak": 0.0, "calls": 0.0}
    mer.load_state_dict({f"objective.gate.{name}": torch.tensor(v) for name, v in gate.items()})
    for _ in range(12):
        mer([learner for _, learner in create_class_learners(model, class_means)], initial=model)
    assert mer.statistics["strength"] == 1
