"""What holds for every regularizer: names, modes, state, and errors for missing calls."""

import copy

import networks
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mer_plugin import MutualExclusivenessRegularizer, Regularizer, create_regularizer
from mer_plugin.regularizers import Composite

PART_NAMES = [
    "plain",
    "shuffle:label_format=indices",
    "offset:weight=1e+3",
    "mean-swap:feature_dims=1",
    "normalized-head:problem_type=regression:gain=0.5",
    "head-decay:weight=10",
    "relative:weight=0.5:wait=False:memory=0",
    "absolute:eta=2:pairs=4:encoder=0",
]


class InputNoise(Regularizer):
    def transform_episode(self, support_x, support_y, query_x, query_y, *, batched=False):
        return support_x, support_y, query_x + 1, query_y


def sample_batch(is_classification=False):
    x = torch.randn(4, 12, 3) + torch.randn(4, 1, 3)
    y = torch.randint(4, (4, 12)) if is_classification else torch.randn(4, 12, 1)
    return x[:, :6], y[:, :6], x[:, 6:], y[:, 6:]


@given(st.lists(st.sampled_from(PART_NAMES), min_size=1, max_size=3))
def test_name_rebuilds_the_regularizer(part_names):
    regularizer = create_regularizer("+".join(part_names))
    rebuilt = create_regularizer(regularizer.name)
    assert [type(m) for m in rebuilt.modules()] == [type(m) for m in regularizer.modules()]
    assert rebuilt.name == regularizer.name
    assert rebuilt.name.count("=") == "".join(part_names).count("=")


def test_keyword_arguments_go_to_the_part_that_has_them():
    regularizer = create_regularizer(" Mean-Swap + relative", weight=0.5, wait=False)
    assert regularizer.name == create_regularizer("mean-swap+relative:weight=0.5:wait=false").name
    assert isinstance(regularizer.parts[1], MutualExclusivenessRegularizer)
    assert regularizer.parts[1].weight == 0.5


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("relativ", {}, "Choose from: plain"),
        ("shuffle:weight=1", {}, "no hyperparameter 'weight'"),
        ("plain", {"weight": 1}, "It has: none"),
        ("offset+relative", {"weight": 1}, "Several parts"),
        ("shuffle", {"problem_type": "regression"}, "is for classification"),
        ("normalized-head", {}, "problem_type='classification'"),
        ("relative", {"problem_type": "classes"}, "problem_type='classification'"),
        ("offset:weight=-1", {}, "weight"),
        ("offset:weight=high", {}, "weight"),
        ("relative:weight=0.1,1", {}, "weight"),
        ("relative:wait=no", {}, "wait"),
    ],
)
def test_invalid_name_raises(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        create_regularizer(name, **arguments)


def test_subclass_is_the_identity_in_eval_mode():
    regularizer, batch = InputNoise(), sample_batch()
    assert_close(regularizer.transform_episode(*batch)[2], batch[2] + 1)
    assert regularizer.eval().transform_episode(*batch)[2] is batch[2]
    assert regularizer.required_methods == {"transform_episode"}
    assert regularizer.name == "InputNoise"


def test_composite_adds_the_penalties_of_its_parts():
    model = networks.create_classifier()
    learners = [networks.adapt(model, episode)[1] for episode in networks.sample_class_episodes(3)]
    names = "head-decay:weight=2", "relative"
    expected = sum(create_regularizer(name)(learners, initial=model) for name in names)
    composite = Composite(InputNoise(), *map(create_regularizer, names))
    assert_close(composite(iter(learners), initial=model), expected)
    assert composite.statistics["penalty"] == pytest.approx(expected.item())
    assert composite.eval()(learners, initial=model) == 0


def test_regularizer_without_a_penalty_accepts_tasks_of_different_shapes():
    assert create_regularizer("shuffle")([torch.nn.Linear(4, ways) for ways in (2, 3)]) == 0


@pytest.mark.parametrize("name", ["shuffle", "mean-swap", "offset+head-decay"])
def test_missing_transform_call_raises(name):
    model, regularizer = networks.create_classifier(), create_regularizer(name)
    learners = [networks.adapt(model, episode)[1] for episode in networks.sample_class_episodes(2)]
    with pytest.raises(RuntimeError, match=r"never its transform_episode.*support_x, support_y"):
        for _ in range(20):
            regularizer(learners, initial=model)


@pytest.mark.parametrize(
    ("name", "method_name"), [("relative", "forward"), ("normalized-head", "prepare_head")]
)
def test_loop_that_only_transforms_episodes_raises(name, method_name):
    regularizer, batch = create_regularizer(name, problem_type="regression"), sample_batch()
    with pytest.raises(RuntimeError, match=f"never its {method_name}"):
        for _ in range(600):
            regularizer.transform_episode(*batch, batched=True)


@pytest.mark.parametrize("name", ["shuffle", "offset", "mean-swap", "mean-swap+shuffle"])
@given(st.integers(0, 40))
def test_state_dict_resumes_exactly(name, step_count):
    regularizer, restored = create_regularizer(name), create_regularizer(name)
    batches = [sample_batch("shuffle" in name) for _ in range(step_count + 20)]
    for batch in batches[:step_count]:
        regularizer.transform_episode(*batch, batched=True)
    restored.load_state_dict(copy.deepcopy(regularizer.state_dict()))
    global_state = torch.get_rng_state()
    for batch in batches[step_count:]:
        expected, actual = (
            r.transform_episode(*batch, batched=True) for r in (regularizer, restored)
        )
        assert all(map(torch.equal, expected, actual))
    assert torch.equal(global_state, torch.get_rng_state())


def test_manual_seed_fixes_the_generator_before_or_after_construction():
    batch, offsets = sample_batch(), []
    for seed_before, seed_after in (1, 1), (2, 1), (1, 2):
        torch.manual_seed(seed_before)
        regularizer = create_regularizer("offset")
        torch.manual_seed(seed_after)
        offsets.append(regularizer.transform_episode(*batch)[1])
    assert torch.equal(offsets[0], offsets[1]) and not torch.equal(offsets[0], offsets[2])


@pytest.mark.parametrize("name", ["shuffle", "offset", "mean-swap"])
def test_transform_under_a_default_device_matches_the_cpu(name, device):
    batches = [sample_batch(name == "shuffle") for _ in range(20)]
    reference, regularizer = create_regularizer(name), create_regularizer(name)
    for batch in batches:
        expected = reference.transform_episode(*batch, batched=True)
        with torch.device(device):
            actual = regularizer.transform_episode(*(t.to(device) for t in batch), batched=True)
        assert_close(actual, expected, check_device=False, atol=1e-3, rtol=1e-3)
