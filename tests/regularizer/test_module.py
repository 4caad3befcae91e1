"""The regularizer and the hook follow torch's customs for modes and state."""

import copy

import networks
import pytest
import reference
import torch
from networks import adapt, create_regressor, sample_episodes
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

from mer_plugin import MERHook
from mer_plugin import MutualExclusivenessRegularizer as MER
from mer_plugin.objectives import Absolute, Objective, Relative

both_calls = pytest.mark.parametrize("uses_hook", [False, True])


class Counting(Objective):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch):
        self.calls += 1
        return batch.mean_over_pairs(batch.distances) / self.calls


class Run:
    """A regressor in training, whose regularizer has state."""

    def __init__(self, uses_hook=False, tasks=4, **options):
        torch.manual_seed(0)
        self.model, self.tasks, self.uses_hook = create_regressor().double(), tasks, uses_hook
        self.mer = MERHook(self.model, tasks, **options) if uses_hook else MER(**options)

    def loss(self, seed):
        batch = [[x, y[:, :1]] * 2 for x, y, *_ in sample_episodes(self.tasks, seed)]
        losses, learners = zip(*(adapt(self.model, e, steps=1) for e in batch), strict=True)
        if self.uses_hook:
            return sum(map(self.mer, losses, learners)) / self.tasks
        return sum(losses) / self.tasks + self.mer(learners, initial=self.model)

    def train(self, seeds, between=lambda: None):
        for seed in seeds:
            self.model.zero_grad()
            self.loss(seed).backward()
            torch.optim.SGD(self.model.parameters(), 0.01).step()
            between()
        return self.model.state_dict(), self.mer.state_dict()


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


STATEFUL = {
    "gate": dict,
    "pairs": lambda: {"objective": "distance", "pairs": 2},
    "single tasks": lambda: {"tasks": 1},
    "single tasks in pairs": lambda: {"objective": "distance", "tasks": 1, "pairs": 2},
    "a user's": lambda: {"objective": Counting()},
}
every_state = pytest.mark.parametrize("kind", STATEFUL)


@both_calls
@every_state
def test_run_resumes_bit_for_bit(kind, uses_hook):
    whole, first, second = (Run(uses_hook, **STATEFUL[kind]()) for _ in range(3))
    model, state = first.train(range(4))
    second.model.load_state_dict(model)
    second.mer.load_state_dict(load(save(state)))
    assert_identical(second.train(range(4, 8)), whole.train(range(8)))


@both_calls
@every_state
def test_eval_mode_adds_nothing_and_changes_nothing(kind, uses_hook):
    run, undisturbed, plain = (Run(uses_hook, **STATEFUL[kind]()) for _ in range(3))

    def validate():
        statistics = run.mer.statistics
        plain.model.load_state_dict(run.model.state_dict())
        assert run.mer.eval() is run.mer
        actual = torch.autograd.grad(run.loss(99), run.model.parameters())
        batch = [[x, y[:, :1]] * 2 for x, y, *_ in sample_episodes(run.tasks, 99)]
        unregularized = (
            sum(adapt(plain.model, episode, steps=1)[0] for episode in batch) / run.tasks
        )
        assert_close(actual, torch.autograd.grad(unregularized, plain.model.parameters()))
        assert run.mer.train().statistics == pytest.approx(statistics, nan_ok=True)

    assert_identical(run.train(range(4), validate), undisturbed.train(range(4)))


@every_state
@pytest.mark.parametrize("tasks", ["a batch", "fewer"])
def test_validation_through_a_hook_in_training_mode_changes_nothing(kind, tasks):
    run, undisturbed = (Run(True, **STATEFUL[kind]()) for _ in "ab")
    if tasks == "a batch":
        assert_identical(run.train(range(4), lambda: run.loss(99)), undisturbed.train(range(4)))
    elif run.tasks > 1:
        run.mer(*adapt(run.model, [torch.ones(2, size).double() for size in (4, 1, 4, 1)]))
        for each in run, undisturbed:
            each.model[2].bias.data += 0.1
        assert_identical(run.train(range(2)), undisturbed.train(range(2)))


@every_state
def test_checkpoint_from_before_the_regularizer_loads(kind):
    run, new = (Run(**STATEFUL[kind]()) for _ in "ab")
    saved = nn.ModuleDict({"model": run.model}).state_dict()
    nn.ModuleDict({"model": run.model, "mer": run.mer}).load_state_dict(saved)
    assert_identical(run.train(range(3)), new.train(range(3)))


def test_empty_state_resets_the_regularizer():
    run = Run()
    run.train(range(3))
    run.mer.load_state_dict({})
    assert_identical(run.mer.state_dict(), MER().state_dict())


@pytest.mark.parametrize(("level", "strength"), [(0.9, 1), (3.0, 0.001)])
def test_state_of_releases_0_2_and_0_3_loads(level, strength):
    state = {"gate.level": torch.tensor(level), "gate.first_length": torch.tensor(0.5)}
    MER("distance", pairs=2).load_state_dict(state)
    run = Run()
    nn.ModuleDict({"mer": run.mer}).load_state_dict({f"mer.{k}": v for k, v in state.items()})
    assert run.mer.state_dict()["objective.gate.level"] == level
    run.loss(0)
    assert run.mer.statistics["strength"] == pytest.approx(strength)


def test_state_of_release_0_1_loads_with_open_gate():
    run = Run()
    saved = nn.ModuleDict({"model": run.model, "mer": nn.Module()}).state_dict()
    nn.ModuleDict({"model": run.model, "mer": run.mer}).load_state_dict(saved)
    run.train(range(3))
    assert run.mer.statistics["strength"] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_change_of_dtype_does_not_round_the_state(dtype):
    run = Run()
    assert_identical(run.train(range(4), lambda: run.mer.to(dtype)), Run().train(range(4)))


def test_ddp_finds_no_buffer_to_broadcast():
    with torch.device("meta"):
        assert not list(MER(pairs=2).buffers())


@pytest.mark.parametrize("kind", ["gate", "single tasks"])
def test_first_call_under_inference_mode_changes_nothing(kind):
    run = Run(**STATEFUL[kind]())
    learners = [networks.perturb_parameters(run.model, 0.1) for _ in range(run.tasks)]
    with torch.inference_mode():
        run.mer = copy.deepcopy(run.mer)
        run.mer(learners, initial=run.model)
    assert_identical(run.train(range(3)), Run(**STATEFUL[kind]()).train(range(3)))


@pytest.mark.parametrize("objective", ["relative", "distance"])
def test_single_task_is_compared_with_the_last_seven(objective):
    mer, start = MER(objective), torch.randn(5).double().requires_grad_()
    noise, updates = torch.randn(10, 5).double(), []
    for each in noise:
        start.data += 0.3
        task = start + (start * each).sin()
        actual = mer([task], initial=start)
        tasks = [task, *(start.detach() + update for update in updates[-7:])]
        updates.append((task - start).detach())
    expected = reference.compute_penalty(objective, tasks, None, start)
    assert_close(actual, expected)
    (gradient,), (true,) = (torch.autograd.grad(v, start, None, True) for v in (actual, expected))
    if objective == "distance":  # The one live task stands for all eight; a shift cancels.
        (task_gradient,) = torch.autograd.grad(expected, task, retain_graph=True)
        (true,) = torch.autograd.grad(task - start, start, 8 * task_gradient)
    assert_close(gradient, true)


IGNORED = {
    "eta.*'relative'": lambda call: MER("relative", eta=2),
    "eta.*'relative'.*absolute": lambda call: call(MER(eta=2)),
    "eta.*'ratio'": lambda call: MER("ratio", eta=2),
    "wait.*'distance'": lambda call: MER("distance", wait=True),
    "overlap.*'absolute'": lambda call: MER(overlap=0)(torch.eye(3), torch.eye(3)),
    "pairs.*'relative'": lambda call: call(MER(pairs=2)),
    "eta.*Absolute": lambda call: MER(Absolute(), eta=2),
    "weight.*beside a regularizer": lambda call: MERHook(create_regressor(), 2, MER(), weight=2),
}


@pytest.mark.parametrize("message", IGNORED)
def test_ignored_argument_raises(message):
    model = create_regressor()
    with pytest.raises(ValueError, match=message):
        IGNORED[message](
            lambda mer: mer([networks.perturb_parameters(model, 1) for _ in "abc"], initial=model)
        )


def test_objective_is_the_same_by_name_and_as_an_object():
    named, built = (
        Run(True, weight=0.3, wait=False),
        Run(objective=Relative(wait=False), weight=0.3),
    )
    assert_close(named.train(range(3)), built.train(range(3)))
    assert not torch.allclose(named.model[2].weight, Run().train(range(3))[0]["2.weight"])


@pytest.mark.parametrize("second_order", [True, False])
def test_single_task_gets_the_same_gradient_through_the_hook(second_order):
    model, direct = networks.create_classifier(), MER()
    hook = MERHook(model, tasks=1)
    for episode in networks.sample_class_episodes(4):
        loss, learner = adapt(model, episode, second_order=second_order)
        both = hook(loss, learner), loss + direct([learner], initial=model)
        assert_close(*(torch.autograd.grad(v, model.parameters(), retain_graph=True) for v in both))
    assert direct.statistics["penalty"] > 1


def test_penalty_is_finite_after_single_task_batch_with_nan():
    mer, start = MER(), torch.ones(3, requires_grad=True)
    values = [mer([start + step], initial=start) for step in (0.1, torch.nan, 0.2)]
    assert [bool(value.isfinite()) for value in values] == [True, False, True]


def test_saved_state_is_a_copy():
    run = Run()
    _, saved = run.train(range(2))
    copied = copy.deepcopy(saved)
    assert run.train(range(2))[1]["objective.gate.level"] != copied["objective.gate.level"]
    assert_identical(saved, copied)


@pytest.mark.parametrize("output_count", [1, 4])
@pytest.mark.parametrize("second_order", [True, False])
@pytest.mark.parametrize("is_detached", [True, False])
def test_outer_gradient_at_copies_of_the_model_raises(output_count, second_order, is_detached):
    model = networks.create_classifier(output_count)
    y = torch.arange(5) % 4 if output_count == 4 else torch.randn(5, 1).double()

    def compute_total():
        losses, learners, copies = [], [], []
        for x, *_ in sample_episodes(2):
            parameters = {
                name: p.detach().requires_grad_() if is_detached else p.clone()
                for name, p in model.named_parameters()
            }
            clone = copy.deepcopy(model)
            for name, tensor in parameters.items():
                clone[int(name[0])]._parameters[name[2:]] = tensor
            loss, learner = adapt(clone, [x, y, x, y], second_order=second_order)
            losses.append(loss), learners.append(learner), copies.extend(parameters.values())
        return sum(losses) + MER(solver="2")(learners, initial=model), copies

    with pytest.raises(RuntimeError, match="penalty does not reach"):
        torch.autograd.grad(*compute_total())
    assert torch.autograd.grad(compute_total()[0], model[2].weight)[0].any()
    compute_total()[0].backward()
    assert model[2].weight.grad.any()


@both_calls
@pytest.mark.parametrize("task_count", [1, 3])
@pytest.mark.parametrize("output_count", [2, 4])
def test_statistics_have_the_same_keys_on_every_step(uses_hook, task_count, output_count):
    model, mer = networks.create_classifier(output_count), MER()
    hook, y = MERHook(model, task_count, mer), torch.arange(5) % output_count
    for seed in range(12):
        tasks = [adapt(model, [x, y, x, y], steps=1) for x, *_ in sample_episodes(task_count, seed)]
        losses, learners = zip(*tasks, strict=True)
        (sum(map(hook, losses, learners)) if uses_hook else mer(learners, initial=model)).backward()
        assert " ".join(mer.statistics) == (
            "length overlap pairs_left_out parameter_distance penalty strength"
        )


def test_head_decay_is_the_weighted_squared_norm_of_the_output_layer():
    model = networks.create_classifier()
    learners = [adapt(model, episode)[1] for episode in networks.sample_class_episodes(2)]
    expected = 3 * reference.flatten_tensors(model[2].parameters()).square().sum()
    assert_close(MER("head-decay", weight=3)(learners, initial=model), expected)


def test_name_has_the_arguments_that_differ_from_their_defaults():
    assert MER().name == "relative"
    assert MER(weight=0.5, wait=False).name == "relative:weight=0.5:wait=False"
    assert MER("absolute", eta=2, pairs=4).name == "absolute:eta=2:pairs=4"
    assert MER(Relative(memory=0), solver="2").name == "relative:memory=0:solver='2'"
