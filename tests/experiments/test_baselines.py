"""Each baseline against its formula, written task by task with stock layers."""

import math
from itertools import pairwise

import pytest
import torch
from scipy import stats
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional as F
from torch.testing import assert_close

from mer_plugin._episodes import Episode
from mer_plugin.experiments.data.samplers import Groups, NotebookEpisodes, YinSinusoid
from mer_plugin.experiments.methods.mixup import Mixture
from mer_plugin.experiments.methods.sweep import parse_sweep
from mer_plugin.experiments.models import networks
from mer_plugin.experiments.models.learners import MAML, ForwardOptions, compute_task_losses
from mer_plugin.experiments.run.compare import predict_support_mean
from mer_plugin.experiments.run.trainer import Trainer, compute_scores
from mer_plugin.experiments.suites.benchmark import Benchmark, TrainingConfig

TASK_COUNT, WAYS, INNER_LR, INNER_STEPS, WIDTH = 4, 3, 0.3, 2, 64
BLOCKS = "encoder.0", "solver.0"


def create_episodes(is_classification=True):
    x = torch.randn(2, TASK_COUNT, 2 * WAYS, 5, dtype=torch.float64)
    labels = torch.rand(2, TASK_COUNT, 2 * WAYS).argsort(-1) % WAYS
    y = (
        labels
        if is_classification
        else torch.randn(2, TASK_COUNT, 2 * WAYS, WAYS, dtype=torch.float64)
    )
    return Episode(x[0], y[0], x[1], y[1])


def create_trainer(method, batch, head_only=False):
    def create_learner(_):
        return MAML(networks.create_mlp(5, WAYS, WIDTH).double(), INNER_LR, head_only=head_only)

    problem_type = "regression" if batch.support_y.is_floating_point() else "classification"
    config = TrainingConfig(10, TASK_COUNT, INNER_STEPS, INNER_LR, 0.01, anneal=False)
    benchmark = Benchmark("", config, create_learner, *[lambda *_: batch] * 3, problem_type)
    return Trainer(benchmark, parse_sweep(method, problem_type).methods[0], 0)


def compute_features(p, x, blocks=BLOCKS):
    for block in blocks:
        x = F.relu(F.linear(x, p[f"{block}.weight"], p[f"{block}.bias"]))
    return x


def predict(p, x, blocks=BLOCKS):
    return F.linear(compute_features(p, x, blocks), p["head.weight"], p["head.bias"])


def compute_loss(output, y):
    return (F.mse_loss if y.is_floating_point() else F.cross_entropy)(output, y)


def adapt(p, support_loss, fixed=()):
    for _ in range(INNER_STEPS):
        gradients = torch.func.grad(support_loss)(p)
        p = {n: v if n.startswith(fixed) else v - INNER_LR * gradients[n] for n, v in p.items()}
    return p


def predict_adapted(batch, start, fixed=()):
    """MAML from `start(support_x, support_y)`."""
    return torch.stack(
        [
            predict(
                adapt(start(x, y), lambda p, x=x, y=y: compute_loss(predict(p, x), y), fixed), query
            )
            for x, y, query, _ in zip(*batch, strict=True)
        ]
    )


def compute_query_loss(output, batch):
    return compute_loss(output.flatten(0, 1), batch.query_y.flatten(0, 1))


def assert_step_follows(run, objective):
    expected = torch.autograd.grad(objective, run.parameters, materialize_grads=True)
    run.step()
    assert_close([0 * p if p.grad is None else p.grad for p in run.parameters], list(expected))


def replace_head(p, weight, bias):
    return p | {"head.weight": weight, "head.bias": bias}


def zero_head(p, x, y):
    return replace_head(p, 0 * p["head.weight"], 0 * p["head.bias"])


def repeat_first_row(p, x, y):
    return replace_head(p, p["head.weight"][[0] * WAYS], p["head.bias"][[0] * WAYS])


def compute_prototypes(p, x, y):
    return torch.stack([compute_features(p, x)[y == label].mean(0) for label in range(WAYS)])


def create_prototype_head(p, x, y):
    return replace_head(
        p, 2 * compute_prototypes(p, x, y), -(compute_prototypes(p, x, y).norm(dim=1) ** 2)
    )


@pytest.mark.parametrize("head_only", [False, True])
@pytest.mark.parametrize(
    ("method", "in_training", "in_tests"),
    [
        ("zeroing", zero_head, zero_head),
        ("zeroing-in-tests", lambda p, x, y: p, zero_head),
        ("unicorn", repeat_first_row, repeat_first_row),
        ("proto-maml", create_prototype_head, create_prototype_head),
    ],
)
def test_a_baseline_starts_the_output_layer_as_published(method, in_training, in_tests, head_only):
    batch, fixed = create_episodes(), BLOCKS * head_only
    run = create_trainer(method, batch, head_only)
    p = run.learner.initial
    assert_close(
        run.predict(batch, INNER_STEPS),
        predict_adapted(batch, lambda x, y: in_tests(p, x, y), fixed),
    )
    output = predict_adapted(batch, lambda x, y: in_training(p, x, y), fixed)
    assert_step_follows(run, compute_query_loss(output, batch))


def test_the_prototypical_network_goes_by_squared_distance():
    run = create_trainer("protonet", batch := create_episodes())
    p = run.learner.initial
    logits = torch.stack(
        [
            -(compute_features(p, query)[:, None] - compute_prototypes(p, x, y)).square().sum(2)
            for x, y, query, _ in zip(*batch, strict=True)
        ]
    )
    assert_close(run.predict(batch, INNER_STEPS).softmax(2), logits.softmax(2))
    assert_step_follows(run, compute_query_loss(logits, batch))


def compute_entropy(p, batch, adapted):
    return -Categorical(logits=predict(p, batch.support_x)).entropy().mean()


def compute_theil_index(p, batch, adapted):
    errors = [
        compute_loss(predict(p, x), y)
        for x, y in zip(batch.support_x, batch.support_y, strict=True)
    ]
    mean = sum(errors) / TASK_COUNT
    return sum(error / mean * torch.log(error / mean) for error in errors) / TASK_COUNT


def compute_norm(p, *parts):
    return torch.cat([v.flatten() for n, v in p.items() if n.startswith(parts)]).norm()


def compute_norm_ratio(p, batch, adapted):
    top, bottom = (
        sum(compute_norm(a, *n) ** 2 for a in adapted) for n in (("solver", "head"), ("encoder",))
    )
    return (top / bottom - 1) ** 2 / 2


def compute_all_pairs(p, batch, adapted):
    weights = torch.stack([torch.cat([v.flatten() for v in a.values()]) for a in adapted])
    return (1 - torch.pdist(weights) / torch.pdist(batch.support_x.flatten(1))).abs().mean()


def compute_shared_answer(p, batch, adapted):
    mean = torch.stack([predict(a, batch.query_x[0]).softmax(1) for a in adapted]).mean(0)
    return math.log(WAYS) - Categorical(mean).entropy().mean()


@pytest.mark.parametrize(
    ("method", "is_classification", "penalty"),
    [
        ("decay", True, lambda p, *_: compute_norm(p, "") ** 2),
        ("head-decay", False, lambda p, *_: compute_norm(p, "head") ** 2),
        ("taml", True, compute_entropy),
        ("taml", False, compute_theil_index),
        ("norm-ratio", True, compute_norm_ratio),
        ("absolute-all-pairs", True, compute_all_pairs),
        ("shared-answer", True, compute_shared_answer),
    ],
)
def test_a_penalty_is_its_formula_times_its_weight(method, is_classification, penalty):
    run = create_trainer(f"{method}:weight=0.7", batch := create_episodes(is_classification))
    p = run.learner.initial
    adapted = [
        adapt(p, lambda p, x=x, y=y: compute_loss(predict(p, x), y))
        for x, y, *_ in zip(*batch, strict=True)
    ]
    plain = compute_query_loss(predict_adapted(batch, lambda x, y: p), batch)
    assert_step_follows(run, plain + 0.7 * penalty(p, batch, adapted))


def test_joined_methods_each_keep_their_own_weight():
    decay, head_decay = create_trainer(
        "decay:weight=1e-3+head-decay:weight=1e+1", create_episodes()
    ).components
    assert (decay.weight, head_decay.mer.weight) == (0.001, 10)


@pytest.mark.parametrize("method", ["mr-maml", "mr-maml-adam"])
def test_mr_maml_samples_a_fixed_encoder_and_pays_its_kl(method):
    run = create_trainer(f"{method}:weight=0.01", batch := create_episodes(is_classification=False))
    p, [raw] = run.learner.initial, run.components[0].raw_scales
    assert_close(run.predict(batch, INNER_STEPS), predict_adapted(batch, lambda x, y: p, "encoder"))
    torch.nn.init.constant_(raw, -3)
    posterior = Normal(p["encoder.0.weight"], raw.exp().log1p() + 2**-23)
    noise = torch.randn(raw.shape, generator=run.generator.clone_state())
    sampled = p | {"encoder.0.weight": posterior.mean + posterior.stddev * noise}
    kl = kl_divergence(posterior, Normal(0, 1)).sum()
    output = predict_adapted(batch, lambda x, y: sampled, "encoder")
    assert_step_follows(run, compute_query_loss(output, batch) + 0.01 * kl)


@pytest.mark.parametrize(("method", "signs"), [("mr-maml", True), ("mr-maml-adam", False)])
def test_mr_maml_of_the_notebook_steps_by_the_sign_of_the_gradient(method, signs):
    run = create_trainer(method, create_episodes())
    bias = run.learner.initial["head.bias"]
    run.step()
    before = bias.detach().clone()
    run.step()
    assert torch.allclose(bias, before - 0.01 * bias.grad.sign(), atol=1e-6) == signs


@pytest.mark.parametrize(
    ("is_classification", "shuffles", "head_only"),
    [(False, False, False), (True, False, False), (True, True, False), (True, True, True)],
)
def test_metamix_mixes_and_shuffles_at_one_block(is_classification, shuffles, head_only):
    run = create_trainer("metamix", batch := create_episodes(is_classification), head_only)
    component, generator = run.components[0], torch.Generator().manual_seed(0)
    draws = (Mixture(*component.sample_tensors(batch, generator, 0.5)) for _ in range(100))
    mixture = next(m for m in draws if (bool(m.band.any())) == shuffles and m.block.any())
    component.sample_tensors = lambda *_: list(mixture)
    total = 0
    for task, (x, y, query_x, query_y) in enumerate(zip(*batch, strict=True)):
        below, above = BLOCKS[: mixture.block[task]], BLOCKS[mixture.block[task] :]

        def hidden(p, x, y, task=task, below=below):
            h = compute_features(p, x, below)
            if not shuffles:
                return h
            low, high = (64 * mixture.band[task]).long().tolist()
            assert (low, high) in pairwise([0, 12, 22, 32, 44, 54, 64])
            shuffled = h.clone()
            for label, donor in enumerate(mixture.donor_classes[task]):
                shuffled[y == label, low:high] = h[y == donor, low:high]
            return shuffled

        def support_loss(p, x=x, y=y, hidden=hidden, above=above):
            return compute_loss(predict(p, hidden(p, x, y), above), y)

        p = adapt(run.learner.initial, support_loss, BLOCKS * head_only)
        weight, partners = mixture.support_weight[task].double(), mixture.partners[task]
        mixed = weight * hidden(p, x, y)[partners] + (1 - weight) * hidden(p, query_x, query_y)
        output = predict(p, mixed, above)
        if is_classification:
            total += weight * compute_loss(output, y[partners]) + (1 - weight) * compute_loss(
                output, query_y
            )
        else:
            total += compute_loss(output, weight * y[partners] + (1 - weight) * query_y)
    assert_step_follows(run, total / TASK_COUNT)


@pytest.mark.parametrize(("is_classification", "shape"), [(True, 2), (False, 0.5)])
def test_metamix_draws_as_published(is_classification, shape):
    batch, generator = create_episodes(is_classification), torch.Generator().manual_seed(0)
    [component] = create_trainer("metamix", batch).components
    assert all(not component.sample_tensors(batch, generator, 0.03)[3].any() for _ in range(20))
    draws = [Mixture(*component.sample_tensors(batch, generator, 0.05)) for _ in range(300)]
    assert (
        stats.kstest(
            torch.cat([m.support_weight for m in draws]), stats.beta(shape, shape).cdf
        ).pvalue
        > 0.01
    )
    assert all((m.partners.sort().values == torch.arange(2 * WAYS)).all() for m in draws)
    shuffled = [m for m in draws if bool(m.band.any())]
    assert len(shuffled) == pytest.approx(150 * is_classification, rel=0.2)
    assert all(m.block.all() and (m.donor_classes != torch.arange(WAYS)).all() for m in shuffled)
    assert {int(block) for m in draws for block in m.block} == {0, 1}


@pytest.mark.parametrize(
    ("ways", "repeats", "score"), [(5, True, 45.5), (20, True, 15.6), (20, False, 5)]
)
def test_repeated_labels_lift_the_score_of_guessing(ways, repeats, score):
    classes = Groups(torch.arange(323.0).view(-1, 1, 1).expand(-1, 2, 1))
    sampler = NotebookEpisodes(classes, ways, repeats)
    assert compute_scores(predict_support_mean, sampler, 2000, 0).mean() == pytest.approx(
        score, rel=0.03
    )
    batch = sampler(20, torch.Generator().manual_seed(0))
    assert torch.equal((255 * batch.query_x[..., 0]).round() % ways, batch.query_y)
    assert len(batch.support_y[:, 0].unique()) > 1


@pytest.mark.parametrize(
    "build", [networks.create_table_4_network, networks.create_table_3_network]
)
def test_the_authors_networks_neither_normalize_nor_adapt_their_batch_norm(build):
    network, x = (
        build(1, WAYS, 4).double(),
        torch.rand(TASK_COUNT, 3, 28, 28, 1, dtype=torch.float64),
    )
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.rand_like(parameter)
    h = x.flatten(0, 1).movedim(-1, 1)
    for layer in (*network.encoder, *network.solver[:-1]):
        if isinstance(layer, networks.Conv):
            groups = h.shape[1] // layer.weight.shape[1]
            h = F.conv2d(h, layer.weight, layer.bias, layer.stride, 1, groups=groups)
            h = h.relu() if layer.relu else h
        else:
            zeros = 0 * layer.gain.detach()
            h = F.batch_norm(h, zeros, zeros + 1, layer.gain, layer.shift, eps=1e-3).relu()
    y = torch.arange(WAYS).expand(TASK_COUNT, -1)
    result = MAML(network, INNER_LR)(Episode(x, y, x, y), 1)
    expected = F.linear(h.mean((2, 3)), network.head.weight, network.head.bias)
    assert_close(result.support_output.flatten(0, 1), expected)
    assert not [name for name in result.adapted if name.endswith(("gain", "shift"))]
    compute_task_losses(result.output, y).sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_the_cue_of_mr_mamls_sinusoid_tells_the_amplitude_only_in_training():
    for training, low, high in (True, 0.009, 0.011), (False, 0.5, 5):
        batch = YinSinusoid(training)(500, torch.Generator().manual_seed(0))
        u, cue = batch.query_x[..., :1], batch.query_x[..., 1:]
        prediction = cue @ torch.linspace(0.1, 4, 20)[:, None] * u.sin()
        assert low < F.mse_loss(prediction, batch.query_y) < high
        assert not cue[..., 16:].any()


@pytest.mark.parametrize("method", ["plain", "protonet"])
def test_lr_factor_scales_the_inner_step_or_the_logits(method):
    run = create_trainer(f"{method}:lr_factor=2", batch := create_episodes())
    reference = create_trainer(method, batch)
    reference.learner.inner_lr *= 2
    logit_factor = 2 if method == "protonet" else 1
    assert_close(run.predict(batch, 1), logit_factor * reference.predict(batch, 1))


@pytest.mark.parametrize("shape", [(5,), (12, 12, 1)], ids=["vectors", "images"])
def test_mlti_pairs_each_class_with_one_class_of_the_next_task(shape):
    labels = torch.arange(WAYS).repeat(TASK_COUNT, 2)
    class_ids = (labels + WAYS * torch.arange(TASK_COUNT)[:, None]).double()
    x = class_ids.view(*labels.shape, *[1] * len(shape)).expand(-1, -1, *shape)
    [component] = create_trainer("mlti", create_episodes()).components
    generator, is_mixed = torch.Generator().manual_seed(0), []
    for _ in range(100):
        mixed = component.transform_batch(Episode(x, labels, x, labels), generator)
        assert torch.equal(mixed.support_x, mixed.query_x) and torch.equal(mixed.query_y, labels)
        assert torch.equal(mixed.support_x[:, :WAYS], mixed.support_x[:, WAYS:])
        first_task = mixed.support_x[0, :WAYS].flatten(1)
        is_mixed.append(not torch.equal(first_task, x[0, :WAYS].flatten(1)))
        if is_mixed[-1] and len(shape) > 1:  # CutMix pastes the pixels unchanged.
            assert sorted(first_task.amax(1).tolist()) == [3, 4, 5]
    assert 35 < sum(is_mixed) < 65


def test_mlti_interpolates_inputs_and_targets_alike():
    x = torch.randn(TASK_COUNT, 6, 5, dtype=torch.float64)
    run = create_trainer("mlti", batch := Episode(x, x[..., :WAYS], x, x[..., :WAYS]))
    [component] = run.components
    for _ in range(5):
        mixed = component.transform_batch(batch, run.generator)
        assert_close(mixed.support_y, mixed.support_x[..., :WAYS])
        options = component.configure_forward(
            ForwardOptions({}), mixed, component.sample_tensors(mixed, None, 0)
        )
        output, targets = options.predict_queries(lambda x, _: x[..., :WAYS])
        assert_close(output, targets)
        assert not torch.allclose(targets, batch.query_y)
