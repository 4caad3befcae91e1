from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from tqdm import tqdm

from mer_plugin.experiments.data.samplers import Classification, Groups, sample_distinct_indices
from mer_plugin.experiments.methods import registry
from mer_plugin.experiments.methods.sweep import parse_sweep
from mer_plugin.experiments.models import networks
from mer_plugin.experiments.models.learners import MAML, MANN, compute_task_losses
from mer_plugin.experiments.run import jobs
from mer_plugin.experiments.run.trainer import Trainer
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Benchmark, Data, TrainingConfig


def create_trainer(benchmark, method, device="cpu", **config):
    benchmark = replace(benchmark, recipe=replace(benchmark.recipe, **config))
    return Trainer(benchmark, parse_sweep(method, benchmark.problem_type).methods[0], 0, device)


def train_model(*args, **options):
    result = create_trainer(*args, **options)
    result.train()
    return result


def create_image_sampler(fixed=True):
    classes = Groups([torch.randint(256, (4, 28, 28, 1), dtype=torch.uint8) for _ in range(7)])
    return Classification(classes, 3, 1, 2, fixed)


def test_the_regularizer_prevents_memorization_of_the_sinusoid(device):
    benchmark = TASKS["sinusoid"](Data())
    plain, ours = (
        train_model(benchmark, name, device, steps=1000, episodes=400)
        for name in ("plain", "relative")
    )
    assert ours.test(5).mean() < 0.6 * plain.test(5).mean()
    assert plain.diagnose().memorizes
    assert not ours.diagnose().memorizes


def test_the_default_does_not_harm_the_ordinary_sinusoid():
    benchmark = TASKS["sinusoid-exclusive"](Data())
    plain, ours, at_once = (
        train_model(benchmark, name, steps=800, inner_steps=1, episodes=400).test(1).mean()
        for name in ("plain", "relative", "relative-at-once")
    )
    assert ours < 1.1 * plain
    assert at_once > 1.3 * plain


@pytest.mark.parametrize("method", ["plain", "relative"])
def test_a_batch_that_overflows_is_skipped(method):
    benchmark = TASKS["sinusoid-exclusive"](Data())
    scales = iter([1, 1e10, 1])

    def sample(tasks, generator):
        batch = benchmark.train(tasks, generator)
        return batch._replace(support_y=next(scales) * batch.support_y)

    run, states = create_trainer(replace(benchmark, train=sample), method), []
    for _ in range(3):
        run.step()
        states.append(torch.cat([p.detach().flatten() for p in run.parameters]))
    assert torch.equal(states[0], states[1])
    assert 0 < (states[2] - states[1]).norm() < torch.inf


def test_the_overlap_speeds_up_the_start_on_shuffled_omniglot(real_data):
    benchmark = TASKS["omniglot-small"](Data(str(real_data / "omniglot28.npz")))
    without, ours = (
        train_model(benchmark, f"shuffle+{name}", steps=200, tasks=4, episodes=60).test(1).mean()
        for name in ("relative-no-overlap", "relative")
    )
    assert ours > without + 8


def test_the_regularizer_trains_with_sgd():
    ours = create_trainer(
        TASKS["sinusoid"](Data()), "relative", steps=3000, inner_steps=1, outer_rate=0.01, clip=None
    )
    ours.optimizer = torch.optim.SGD(ours.parameters, 0.01, momentum=0.9)
    ours.train()
    assert ours.test(1).mean() < 0.7  # Plain MAML stays near 1.


def test_on_real_omniglot_plain_maml_memorizes_and_the_penalty_prevents_it(real_data):
    benchmark = TASKS["omniglot-small"](Data(str(real_data / "omniglot28.npz")))
    plain, ours = (
        train_model(benchmark, name, steps=400, tasks=4, outer_rate=0.01, episodes=60)
        for name in ("plain", "relative")
    )
    assert ours.test(1).mean() > plain.test(1).mean() + 20
    assert [each.diagnose().memorizes for each in (plain, ours)] == [True, False]


@pytest.mark.parametrize("head_only", [False, True])
@pytest.mark.parametrize(
    "build", [networks.create_conv4, networks.create_pooled_conv4, networks.create_encoder_solver]
)
def test_batched_maml_equals_a_loop_over_stock_layers(build, head_only):
    network = build(1, 3, 2 if build is networks.create_encoder_solver else (3, 4, 4, 5)).double()
    for p in network.parameters():
        p.data += 0.1 * torch.randn_like(p)

    def predict_with_stock_layers(p, x):
        x = x.movedim(-1, 1)
        for name, layer in network.named_modules():
            if isinstance(layer, networks.Conv):
                x = F.conv2d(x, p[f"{name}.weight"], None, layer.stride, 1)
                x = F.max_pool2d(x, 2, ceil_mode=True) if layer.pool else x
                if f"{name}.gain" in p:
                    x = F.batch_norm(x, None, None, p[f"{name}.gain"], None, training=True)
                x = F.relu(x + p[f"{name}.bias"][:, None, None])
        x = x.movedim(1, -1).flatten(1) if build is networks.create_conv4 else x.mean((2, 3))
        return F.linear(x, p["head.weight"], p["head.bias"])

    batch = create_image_sampler()(2, torch.Generator().manual_seed(0))
    batch = batch._replace(support_x=batch.support_x.double(), query_x=batch.query_x.double())
    expected = 0
    for x, y, query_x, query_y in zip(*batch, strict=True):
        p = dict(network.named_parameters())
        names = [name for name in p if name.startswith("head") or not head_only]
        for _ in range(2):
            gradients = torch.autograd.grad(
                F.cross_entropy(predict_with_stock_layers(p, x), y),
                [p[n] for n in names],
                create_graph=True,
            )
            p = p | {name: p[name] - 0.1 * g for name, g in zip(names, gradients, strict=True)}
        expected += F.cross_entropy(predict_with_stock_layers(p, query_x), query_y)
    actual = compute_task_losses(
        MAML(network, 0.1, head_only=head_only)(batch, 2).output, batch.query_y
    ).sum()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, network.parameters()) for loss in (actual, expected)))


def test_mann_predictions_each_query_from_the_support_set_alone():
    mann, batch = MANN(1, 3), create_image_sampler()(2, torch.Generator().manual_seed(0))
    flipped = batch._replace(query_x=batch.query_x.flip(1))
    assert_close(mann(flipped, 1).output.flip(1), mann(batch, 1).output)


@pytest.mark.parametrize("channels", [1, 3])
def test_mann_has_the_gradients_of_float64_on_a_full_batch_of_drawings(channels):
    torch.manual_seed(0)
    drawings = Groups([(torch.rand(2, 28, 28, channels) < 0.02).float() for _ in range(20)])
    batch = Classification(drawings, 5, 1, 1, True)(32, torch.Generator().manual_seed(0))
    mann, gradients = MANN(channels, 5), []
    for dtype in (torch.float32, torch.float64):
        cast = batch._replace(support_x=batch.support_x.to(dtype), query_x=batch.query_x.to(dtype))
        loss = compute_task_losses(mann.to(dtype)(cast, 1).output, batch.query_y).mean()
        gradients += torch.autograd.grad(loss, mann.encoder[0].weight)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


METHOD_NAMES = [
    name for name in registry.METHODS if name not in ("plain", "tune", "offset", "mean-swap")
]


def create_tiny_benchmark():
    def create_learner(config):
        return MAML(networks.create_conv4(1, 3, (2, 2, 2, 2)), 0.1)

    tasks = create_image_sampler()
    return Benchmark(
        "",
        TrainingConfig(3, 4, 1, 0.1, 0.01, episodes=20),
        create_learner,
        tasks,
        tasks,
        tasks,
        "classification",
    )


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_every_method_changes_the_model_on_the_same_batches(name, device):
    """The batch is fixed, so a method that only uses up random numbers changes nothing."""
    benchmark = create_tiny_benchmark()
    batch = benchmark.train(4, torch.Generator().manual_seed(0))
    benchmark = replace(benchmark, train=lambda tasks, generator: batch)
    plain, again, changed = (
        create_trainer(benchmark, each, device) for each in ("plain", "plain", name)
    )
    for run in 2 * [plain, again, changed]:
        run.step()
    predictions = [run.predict(batch, 1) for run in (plain, again, changed)]
    assert torch.allclose(predictions[0], predictions[1], atol=1e-6)
    assert not torch.allclose(predictions[0], predictions[2], atol=1e-6)


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_every_method_resumes_exactly(name, tmp_path, monkeypatch, device):
    benchmark = create_tiny_benchmark()
    uninterrupted = train_model(benchmark, name, device)
    monkeypatch.setattr(jobs, "CHECKPOINT_SECONDS", 0)
    interrupted, resumed = (create_trainer(benchmark, name, device) for _ in "ab")
    step = interrupted.step
    interrupted.step = lambda: 1 / 0 if interrupted.step_count == 2 else step()
    with pytest.raises(ZeroDivisionError):
        jobs.train_resumably(interrupted, tmp_path / "state", tqdm(disable=True))
    jobs.train_resumably(resumed, tmp_path / "state", tqdm(disable=True))
    assert_close(
        resumed.parameters,
        uninterrupted.parameters,
        **({"rtol": 0, "atol": 0} if device == "cpu" else {}),
    )
    assert resumed.curve == uninterrupted.curve


def test_distinct_indices_are_uniform():
    drawn = sample_distinct_indices(torch.full((6000,), 4), 2, torch.Generator().manual_seed(0))
    pairs, counts = drawn.unique(dim=0, return_counts=True)
    assert len(pairs) == 12
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert (counts - 500).abs().max() < 80


@pytest.mark.parametrize("fixed", [True, False])
def test_episodes_have_distinct_labels_and_images(fixed):
    numbered = (10 * torch.arange(7)[:, None] + torch.arange(4)).byte()[..., None]
    batch = Classification(Groups(numbered), 3, 1, 2, fixed)(100, torch.Generator().manual_seed(0))
    images = (255 * torch.cat([batch.support_x, batch.query_x], 1)).round().long()[..., 0]
    labels = torch.cat([batch.support_y, batch.query_y], 1)
    assert all(len(task.unique()) == 9 and len((task // 10).unique()) == 3 for task in images)
    assert torch.equal(images[:, :3].repeat(1, 3) // 10, images // 10)
    assert torch.equal(images // 10 % 3, labels) == fixed
