import copy
import pickle
from itertools import combinations

import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import OBJECTIVES, PAPER
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from mer_plugin import MutualExclusivenessRegularizer as MER
from mer_plugin._geometry.pairs import PairSampler

parametrize_objectives = pytest.mark.parametrize("objective", OBJECTIVES)


@st.composite
def draw_problem(draw, max_task_count=9, max_parameter_count=400):
    """Tasks, embeddings and an initialization."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    task_count, size = (
        draw(st.integers(2, max_task_count)),
        draw(st.integers(1, max_parameter_count)),
    )
    shapes = (task_count, size), (task_count, draw(st.integers(1, 4))), (size,)
    return [
        torch.randn(s, generator=generator, dtype=torch.float64).requires_grad_() for s in shapes
    ]


def compute_penalty(objective, tasks, embeddings, initial, **arguments):
    arguments |= {"wait": False} if objective == "relative" else {}
    return MER(objective, **arguments)(tasks, embeddings, initial=initial)


@parametrize_objectives
@given(draw_problem(), st.floats(0.1, 10), st.floats(0, 3))
def test_value_and_gradient_agree_with_the_naive_reference(objective, problem, weight, eta):
    eta_argument = {"eta": eta} if objective in ("absolute", "signed", "squared") else {}
    actual = compute_penalty(objective, *problem, weight=weight, **eta_argument)
    expected = reference.compute_penalty(objective, *problem, weight=weight, eta=eta)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(v, problem, materialize_grads=True) for v in (actual, expected))
    )


@given(draw_problem())
def test_relative_without_embeddings_is_the_mean_over_pairs(problem):
    tasks, _, initial = problem
    assert_close(
        MER()(tasks, initial=initial), reference.compute_penalty("relative", tasks, None, initial)
    )


@given(draw_problem())
def test_the_default_without_initial_is_absolute(problem):
    assert_close(MER()(*problem[:2]), reference.compute_penalty("absolute", *problem[:2]))


@parametrize_objectives
@given(draw_problem(4, 3))
def test_first_and_second_derivatives_match_finite_differences(objective, problem):
    tasks, embeddings, initial = problem
    if objective == "relative":
        function, inputs = lambda x: compute_penalty(objective, tasks, embeddings, x), [initial]
    else:
        function, inputs = (
            lambda *both: compute_penalty(objective, *both, None),
            [tasks, embeddings],
        )
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs)


@parametrize_objectives
@given(draw_problem(), st.randoms())
def test_task_order_does_not_matter(objective, problem, random):
    tasks, embeddings, initial = problem
    order = random.sample(range(len(tasks)), len(tasks))
    assert_close(
        compute_penalty(objective, tasks[order], embeddings[order], initial),
        compute_penalty(objective, *problem),
    )


@parametrize_objectives
@given(draw_problem(), st.floats(-50, 50))
def test_shifting_tasks_and_embeddings_changes_nothing(objective, problem, shift):
    tasks, embeddings, initial = problem
    assert_close(
        compute_penalty(objective, tasks + shift, embeddings - shift, initial),
        compute_penalty(objective, *problem),
    )


@pytest.mark.parametrize("objective", PAPER)
@given(draw_problem(), st.floats(1e-3, 1e3))
def test_a_common_scale_changes_only_the_distance_objective(objective, problem, scale):
    tasks, embeddings, _ = problem
    factor = scale if objective == "distance" else 1
    scaled = compute_penalty(objective, scale * tasks, scale * embeddings, None)
    assert_close(scaled, factor * compute_penalty(objective, tasks, embeddings, None))


@given(draw_problem(), st.floats(1, 1e3))
def test_relative_is_scale_invariant_for_distant_tasks(problem, scale):
    tasks, embeddings, initial = (1e6 * tensor for tensor in problem)
    scaled = compute_penalty("relative", scale * tasks, embeddings / scale, scale * initial)
    assert_close(scaled, compute_penalty("relative", tasks, embeddings, initial))


@given(
    draw_problem(), st.sampled_from([0, 1e-30, 1e-4, 1, 1e20]), st.sampled_from([0, 1e-30, 1e-4, 1])
)
def test_the_gradient_of_relative_is_bounded(problem, size, deviation):
    initial = (size * problem[2]).detach().float().requires_grad_()
    penalty = MER()(initial + deviation * problem[0].float(), initial=initial)
    (gradient,) = torch.autograd.grad(penalty, initial)
    assert penalty.isfinite()
    assert gradient.norm() <= 1.0001 * max(1, len(initial) / 128) ** 0.5 / 0.3


@parametrize_objectives
@given(st.integers(2, 5), st.integers(1, 5))
def test_all_input_forms_agree(objective, task_count, width):
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, width)).double()
    parameters = dict(model.named_parameters())
    mappings = [
        {n: p * torch.rand_like(p) for n, p in parameters.items()} for _ in range(task_count)
    ]
    modules = [copy.deepcopy(model) for _ in mappings]
    for module, mapping in zip(modules, mappings, strict=True):
        module.load_state_dict(mapping)
    lists = [list(mapping.values()) for mapping in mappings]
    stacked = {name: torch.stack([mapping[name] for mapping in mappings]) for name in parameters}
    shuffled = [mappings[0], *(dict(reversed(mapping.items())) for mapping in mappings[1:])]
    solvers = [
        reference.flatten_tensors(row[2:] if objective == "relative" else row) for row in lists
    ]
    embeddings = torch.randn(task_count, 2, 2, dtype=torch.float64)
    expected = reference.compute_penalty(
        objective, solvers, embeddings, reference.flatten_tensors(model[2].parameters())
    )

    embedding_forms = embeddings, list(embeddings), {"e": embeddings}, [list(e) for e in embeddings]
    with torch.no_grad():
        for tasks in mappings, modules, lists, stacked, shuffled, tuple(lists):
            for initial in model, parameters, list(parameters.values()):
                for form in embedding_forms:
                    assert_close(compute_penalty(objective, tasks, form, initial), expected)


@pytest.mark.parametrize("objective", PAPER)
def test_sampled_pairs_are_unbiased(objective):
    tasks, embeddings = torch.randn(5, 6).requires_grad_(), torch.randn(5, 4)
    mer = MER(objective, pairs=3)
    draws = torch.stack([mer(tasks, embeddings).detach() for _ in range(400)])
    exact = reference.compute_penalty(objective, tasks.detach(), embeddings)
    assert draws.std() > 0
    assert abs(draws.mean() - exact) < 4 * draws.std() / 20


@given(st.integers(0, 1000), st.booleans())
def test_a_sample_is_the_exact_mean_of_distinct_pairs(seed, stacked):
    tasks = torch.randn(5, 3, dtype=torch.float64).requires_grad_()
    mer = MER("distance", pairs=2, generator=torch.Generator().manual_seed(seed))
    actual = mer(tasks if stacked else list(tasks))
    means = [-(a + b) / 2 for a, b in combinations(torch.pdist(tasks), 2)]
    expected = min(means, key=lambda mean: abs(mean - actual))
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, tasks), torch.autograd.grad(expected, tasks))


def test_sampling_preserves_the_global_generator_and_is_equal_in_copies():
    tasks, mer = torch.randn(8, 3).requires_grad_(), MER("distance", pairs=2)
    copies = copy.deepcopy(mer), pickle.loads(pickle.dumps(mer))
    state = torch.get_rng_state()
    draws = [[float(each(tasks).detach()) for _ in range(3)] for each in (mer, *copies)]
    assert torch.equal(state, torch.get_rng_state())
    assert draws[0] == draws[1] == draws[2]


@pytest.mark.parametrize(("task_count", "pair_count"), [(129, 8255), (200, 500), (10**6, 4)])
def test_pairs_drawn_from_many_tasks_are_distinct_and_in_range(task_count, pair_count):
    first, second = PairSampler(pair_count, None)(task_count)
    assert len(set(zip(first.tolist(), second.tolist(), strict=True))) == pair_count
    assert ((first >= 0) & (first < second) & (second < task_count)).all()


@pytest.mark.parametrize("task_count", [8, 300])
def test_sampled_pairs_resume_from_a_state_dict(task_count):
    tasks = torch.randn(task_count, 3).requires_grad_()
    saved, restored = MER("distance", pairs=3), MER("distance", pairs=3)
    first_penalty = saved(tasks).item()
    restored.load_state_dict(saved.state_dict())
    assert restored(tasks).item() == saved(tasks).item() != first_penalty


def test_generator_state_of_release_0_4_continues_its_sequence_of_pairs():
    """That release took the first entries of a permutation of all pairs."""
    tasks, generator = torch.randn(20, 3).requires_grad_(), torch.Generator().manual_seed(7)
    mer = MER("distance", pairs=3)
    mer.load_state_dict({"sampler.generator": generator.get_state()})
    for _ in range(3):
        indices = torch.randperm(190, generator=generator)[:3]
        assert_close(mer(tasks), -torch.pdist(tasks)[indices].mean())


def test_more_pairs_than_there_are_means_all():
    tasks = torch.randn(3, 4).requires_grad_()
    assert MER("distance", pairs=10)(tasks) == MER("distance")(tasks)


@parametrize_objectives
def test_one_task_gives_a_zero_that_can_be_backpropagated(objective):
    initial = torch.ones(3, requires_grad=True)
    penalty = compute_penalty(objective, [initial.sin()], torch.ones(1, 2), initial)
    penalty.backward()
    assert penalty == 0
    assert not initial.grad.any()


@pytest.mark.parametrize("objective", OBJECTIVES[1:])
def test_pairs_with_identical_embeddings_are_excluded(objective):
    tasks, initial = torch.randn(4, 5).requires_grad_(), torch.randn(5).requires_grad_()
    embeddings = torch.randn(3, 2)[[0, 1, 1, 2]].requires_grad_()
    mer = MER(objective)
    actual = mer(tasks, embeddings, initial=initial)
    assert_close(actual, reference.compute_penalty(objective, tasks, embeddings, initial).float())
    assert mer.statistics["pairs_left_out"] == 1
    gradients = torch.autograd.grad(actual, [tasks, embeddings, initial], materialize_grads=True)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert mer(tasks, torch.ones(4, 2), initial=initial) == 0


@parametrize_objectives
@pytest.mark.parametrize("invalid_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("task", [0, 2])
@pytest.mark.parametrize("embeddings", [torch.eye(3), torch.ones(3, 1), None])
def test_a_nan_in_one_task_propagates_to_the_penalty(objective, invalid_value, task, embeddings):
    if embeddings is None and objective not in ("relative", "distance"):
        embeddings = torch.eye(3)[[0, 0, 1]]
    tasks = torch.randn(3, 3000)
    tasks[task, 7] = invalid_value
    initial = torch.ones(3000, requires_grad=True)
    assert not compute_penalty(objective, tasks.requires_grad_(), embeddings, initial).isfinite()


def test_statistics_describe_the_last_call():
    tasks, embeddings = torch.randn(5, 6).requires_grad_(), torch.randn(5, 2)
    mer = MER(weight=2)
    assert mer.statistics == {}
    penalty = mer(tasks, embeddings).item()
    d, e = torch.pdist(tasks.detach()), torch.pdist(embeddings)
    expected = {
        "parameter_distance": d.mean(),
        "embedding_distance": e.mean(),
        "ratio": (d / e).mean(),
    }
    expected = {name: value.item() for name, value in expected.items()}
    assert mer.statistics == pytest.approx(
        expected | {"penalty": penalty, "pairs_left_out": 0}, 1e-5
    )
    mer(tasks, initial=torch.ones(6, requires_grad=True))
    assert mer.statistics["parameter_distance"] == pytest.approx(d.square().mean().sqrt().item())
