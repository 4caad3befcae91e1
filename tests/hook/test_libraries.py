"""The adapters in the real libraries' own loops."""

from importlib import import_module

import networks
import pytest
import reference
import torch
from conftest import import_library
from networks import compute_loss, sample_episodes
from reference import OBJECTIVES
from torch import nn
from torch.testing import assert_close

from mer_plugin import MERHook, Regularizer, create_regularizer
from mer_plugin import MutualExclusivenessRegularizer as MER
from mer_plugin.objectives import Relative


def import_hook_class(name):
    import_library(name)
    return import_module(f"mer_plugin.adapters.{name}").MERHook


class Learn2Learn:
    name = "learn2learn"

    def __init__(self, network, first_order=False):
        self.network = network
        self.model = self.wrap(import_library(self.name), network, first_order=first_order)

    def wrap(self, l2l, network, **options):
        return l2l.algorithms.MAML(network, 0.1, allow_unused=True, allow_nograd=True, **options)

    def task(self, episode, finish):
        learner = self.model.clone()
        for _ in range(2):
            learner.adapt(compute_loss(learner(episode[0]), episode[1]))
        return finish(
            compute_loss(learner(episode[2]), episode[3]),
            learner,
            learner.module.named_parameters(),
        )


class MetaSGD(Learn2Learn):
    def wrap(self, l2l, network, **options):
        return l2l.algorithms.MetaSGD(network, 0.1, **options)


class GBML(Learn2Learn):
    def wrap(self, l2l, network, **options):
        transform = l2l.optim.transforms.ModuleTransform(l2l.nn.Scale)
        return l2l.algorithms.GBML(
            network, transform, 0.1, adapt_transform=True, **options
        ).double()


class ANIL(Learn2Learn):
    def __init__(self, network):
        super().__init__(network[-1])
        self.body = network[:-1]

    def task(self, episode, finish):
        x, y, query_x, query_y = episode
        return super().task([self.body(x), y, self.body(query_x), query_y], finish)


class Higher:
    name = "higher"

    def __init__(self, network, **options):
        self.model = self.network = network
        self.options = {"copy_initial_weights": False} | options

    def task(self, episode, finish):
        inner = torch.optim.SGD(self.model.parameters(), 0.1)
        with import_library(self.name).innerloop_ctx(self.model, inner, **self.options) as (
            fnet,
            diffopt,
        ):
            for _ in range(2):
                diffopt.step(compute_loss(fnet(episode[0]), episode[1]))
            return finish(compute_loss(fnet(episode[2]), episode[3]), fnet, fnet.named_parameters())


class TorchOpt:
    name = "torchopt"

    def __init__(self, network):
        self.model = self.network = network

    def task(self, episode, finish):
        torchopt, net = import_library(self.name), self.model
        state = torchopt.extract_state_dict(net, by="reference", detach_buffers=True)
        layers = (m for m in net.modules() if any(p.requires_grad for p in m.parameters(False)))
        inner = torchopt.MetaSGD(nn.ModuleList(layers), 0.1)
        for _ in range(2):
            inner.step(compute_loss(net(episode[0]), episode[1]))
        result = finish(compute_loss(net(episode[2]), episode[3]), net, net.named_parameters())
        torchopt.recover_state_dict(net, state)
        return result


class TorchMeta:
    name = "torchmeta"

    def __init__(self, network, first_order=False):
        layers = import_library(self.name).modules
        parts = (
            nn.Linear(4, 6),
            layers.MetaLinear(6, 6),
            layers.MetaBatchNorm1d(6),
            nn.Tanh(),
            layers.MetaLinear(6, 2 if network is None else network[-1].out_features),
        )
        self.model = self.network = layers.MetaSequential(*parts).double()
        self.first_order = first_order

    def task(self, episode, finish):
        update = import_module("torchmeta.utils.gradient_based").gradient_update_parameters
        loss = compute_loss(self.model(episode[0]), episode[1])
        params = update(self.model, loss, step_size=0.1, first_order=self.first_order)
        return finish(
            compute_loss(self.model(episode[2], params=params), episode[3]), params, params.items()
        )


def compute_expected_gradients(loop, batch, objective, layer):
    """From the naive formulas, with the output layer named by the test."""
    losses, tasks = zip(
        *(loop.task(e, lambda loss, _, p: (loss, dict(p))) for e in batch), strict=True
    )
    names = [name for name in tasks[0] if objective != "relative" or name.startswith(layer)]
    start = dict(loop.network.named_parameters(remove_duplicate=False))
    penalty = reference.compute_penalty(
        objective,
        [reference.flatten_tensors(task[name] for name in names) for task in tasks],
        None if objective == "relative" else [episode[0] for episode in batch],
        reference.flatten_tensors(start[name] for name in names),
    )
    return torch.autograd.grad(
        sum(losses) + len(batch) * penalty, get_trainable(loop), materialize_grads=True
    )


def get_trainable(loop):
    modules = nn.ModuleList([loop.model, getattr(loop, "body", None)])
    return [p for p in modules.parameters() if p.requires_grad]


def assert_hook_matches_reference(loop, objective, layer, backward_each, batches=2):
    instances = {
        "hinge": networks.load_documented_objective,
        "relative": lambda: Relative(wait=False),
    }
    instance = instances[objective]() if objective in instances else objective
    mer = import_hook_class(loop.name)(loop.model, tasks=3, objective=instance)
    for seed in range(batches):
        batch, total = sample_episodes(3, seed), 0
        for episode in batch:
            embedding = None if objective == "relative" else episode[0]
            loss = loop.task(episode, lambda loss, learner, _, e=embedding: mer(loss, learner, e))
            if backward_each:
                loss.backward()
            total = total + loss
        if not backward_each:
            total.backward()
        for p, expected in zip(
            get_trainable(loop),
            compute_expected_gradients(loop, batch, objective, layer),
            strict=True,
        ):
            assert_close(
                torch.zeros_like(p) if p.grad is None else p.grad, expected, rtol=0, atol=1e-9
            )
            p.grad = None


@pytest.mark.parametrize("library_loop", [Learn2Learn, MetaSGD, ANIL, Higher, TorchOpt, TorchMeta])
def test_classifier_gets_the_gradient_of_the_overlap(library_loop):
    loop, batch = library_loop(networks.create_classifier()), networks.sample_class_episodes(3)
    *_, (name, initial), _ = loop.network.named_parameters()
    for factor in 0, 1:  # The difference of the two gradients is left.
        mer = import_hook_class(loop.name)(loop.model, 3, MER(overlap=factor))
        for episode in batch:
            loss = loop.task(episode, lambda loss, learner, _, mer=mer: mer(loss, learner))
            (loss if factor else -loss).backward()
    overlap = sum(
        reference.compute_overlap(loop.task(episode, lambda _, __, p: dict(p))[name], initial)
        for episode in batch
    )
    expected = torch.autograd.grad(overlap, get_trainable(loop), materialize_grads=True)
    assert any(gradient.norm() > 1e-3 for gradient in expected)
    assert_close(tuple(p.grad for p in get_trainable(loop)), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "library_loop", [Learn2Learn, MetaSGD, GBML, ANIL, Higher, TorchOpt, TorchMeta]
)
@pytest.mark.parametrize("objective", [*OBJECTIVES, "hinge"])
@pytest.mark.parametrize("backward_each", [True, False])
def test_gradients_equal_the_naive_whole_batch(library_loop, objective, backward_each):
    layer = "" if library_loop is ANIL else "4"
    assert_hook_matches_reference(
        library_loop(networks.create_mlp().double()), objective, layer, backward_each
    )


@pytest.mark.parametrize("library_loop", [Learn2Learn, Higher, TorchOpt])
@pytest.mark.parametrize(("build", "layer"), networks.OUTPUT_LAYERS.items())
@pytest.mark.parametrize("objective", ["relative", "absolute"])
def test_gradient_is_exact_for_unusual_architectures(library_loop, build, layer, objective):
    assert_hook_matches_reference(
        library_loop(build().double()), objective, layer, backward_each=True, batches=1
    )


@pytest.mark.parametrize("library_loop", [Learn2Learn, TorchMeta])
def test_first_order_works_with_the_default_and_names_the_flag_otherwise(library_loop):
    loop = library_loop(networks.create_mlp().double(), first_order=True)
    assert_hook_matches_reference(loop, "relative", "4", backward_each=True)
    with pytest.raises(ValueError, match="first_order=False"):
        assert_hook_matches_reference(loop, "absolute", "4", backward_each=True)


@pytest.mark.parametrize("objective", ["relative", "absolute"])
@pytest.mark.parametrize(
    ("flag", "value"), [("copy_initial_weights", True), ("track_higher_grads", False)]
)
def test_higher_loop_cut_off_from_the_model_names_the_flag(objective, flag, value):
    with pytest.raises(ValueError, match=f"{flag}={not value}"):
        assert_hook_matches_reference(
            Higher(networks.create_mlp().double(), **{flag: value}), objective, "4", True
        )


@pytest.mark.parametrize("library_loop", [Learn2Learn, MetaSGD, GBML, Higher])
def test_direct_call_accepts_library_learners(library_loop):
    loop, mer = library_loop(networks.create_mlp().double()), MER()
    learners = [
        loop.task(episode, lambda _, learner, __: learner) for episode in sample_episodes(3)
    ]
    assert mer(learners, initial=loop.model) > 0
    assert mer.selection.solver == ("4.weight", "4.bias")


def test_higher_has_the_penalty_in_a_gradient_at_time_zero():
    model, batch = networks.create_classifier(), networks.sample_class_episodes(3)

    def gradient(mer, at):
        def finish(loss, fnet, _):
            return reference.flatten_tensors(torch.autograd.grad(mer(loss, fnet), list(at(fnet))))

        return sum(Higher(model).task(episode, finish) for episode in batch)

    adapter, at_zero = import_hook_class("higher"), lambda fnet: fnet.parameters(time=0)
    expected = gradient(MERHook(model, 3), lambda _: model.parameters())
    assert_close(gradient(adapter(model, 3), at_zero), expected)
    with pytest.raises(RuntimeError, match=r"parameters\(\)"):
        gradient(MERHook(model, 3), at_zero)
    with pytest.raises(RuntimeError, match="not have been used"):
        gradient(adapter(model, 3, objective="distance"), at_zero)


def test_learned_preconditioners_do_not_hide_the_output_layer():
    l2l, model, mer = import_library("learn2learn"), networks.create_mlp().double(), MER()
    loop = Learn2Learn(model)
    transform = l2l.optim.transforms.MetaCurvatureTransform
    loop.model = l2l.algorithms.GBML(model, transform, 0.1).double()
    mer(
        [loop.task(e, lambda _, learner, __: learner) for e in sample_episodes(3)],
        initial=loop.model,
    )
    assert mer.selection.solver == ("4.weight", "4.bias")


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, tasks):
        self.tasks = tasks

    def __iter__(self):
        return iter(self.tasks)


@pytest.mark.parametrize("objective", ["relative", "distance"])
@pytest.mark.parametrize("form", ["plain", "scheduled", "without a length"])
def test_lightning_maml_matches_explicit_loop(objective, form, tmp_path):
    lightning, l2l = import_library("pytorch_lightning"), import_library("learn2learn")
    from mer_plugin.adapters.lightning import MERLightningMAML

    tasks = [(torch.randn(4, 4).double(), torch.tensor([0, 0, 1, 1])) for _ in range(5)]
    network, by_hand = (
        networks.create_mlp().double(),
        l2l.algorithms.MAML(networks.create_mlp().double(), 0.1),
    )
    by_hand.module.load_state_dict(network.state_dict())
    module = MERLightningMAML(network, regularizer=MER(objective), train_ways=2, test_ways=2)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(
        Stream(tasks) if "length" in form else tasks, batch_size=None
    )
    sizes = {"accumulate_grad_batches": 3}
    if form == "scheduled":
        sizes = {"callbacks": lightning.callbacks.GradientAccumulationScheduler({0: 3})}
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
    lightning.Trainer(accelerator="cpu", max_epochs=2, **sizes, **quiet).fit(module, loader, loader)

    optimizer, mer = torch.optim.SGD(by_hand.parameters(), 0.1), MER(objective)
    for batch in 2 * [tasks[:3], tasks[3:]]:
        learners, total = [by_hand.clone() for _ in batch], 0
        for learner, (x, y) in zip(learners, batch, strict=True):
            learner.adapt(nn.functional.cross_entropy(learner(x[::2]), y[::2]))
            total += nn.functional.cross_entropy(learner(x[1::2]), y[1::2])
        optimizer.zero_grad()
        ((total + len(batch) * mer(learners, initial=by_hand)) / 3).backward()
        optimizer.step()
    assert_close(network.state_dict(), by_hand.module.state_dict(), rtol=0, atol=1e-9)


class UpdateNorm(Regularizer):
    def forward(self, tasks, embeddings=None, *, initial=None):
        parameters = dict(initial.named_parameters())
        return sum((p - parameters[n]).square().sum() for task in tasks for n, p in task.items())


@pytest.mark.parametrize("library_loop", [Learn2Learn, MetaSGD, Higher, TorchOpt, TorchMeta])
def test_custom_regularizer_gets_the_initial_model_and_matching_names(library_loop):
    loop, batch = library_loop(networks.create_mlp().double()), sample_episodes(2)
    mer = import_hook_class(loop.name)(loop.model, 2, UpdateNorm())
    actual = sum(loop.task(e, lambda loss, learner, _: mer(loss, learner)) for e in batch)
    initial, expected = dict(loop.network.named_parameters()), 0
    for loss, task in (loop.task(e, lambda loss, _, p: (loss, dict(p))) for e in batch):
        expected = (
            expected + loss + 2 * sum((p - initial[n]).square().sum() for n, p in task.items())
        )
    assert_close(*(torch.autograd.grad(total, get_trainable(loop)) for total in (actual, expected)))


def test_lightning_maml_transforms_each_training_task(tmp_path):
    lightning = import_library("pytorch_lightning")
    from mer_plugin.adapters.lightning import MERLightningMAML

    x, y, labels = torch.randn(6, 4).double(), torch.tensor([0, 0, 0, 1, 1, 1]), []

    def record_labels(logits, targets):
        labels.append(tuple(targets.tolist()))
        return nn.functional.cross_entropy(logits, targets)

    sizes = {"train_ways": 2, "test_ways": 2, "train_queries": 2}
    regularizer = create_regularizer("shuffle")
    module = MERLightningMAML(networks.create_mlp().double(), record_labels, regularizer, **sizes)
    loader = torch.utils.data.DataLoader(12 * [(x, y)], batch_size=None)
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
    lightning.Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, **quiet).fit(
        module, loader
    )
    tasks = set(zip(labels[::2], labels[1::2], strict=True))
    assert tasks == {((0, 1), (0, 0, 1, 1)), ((1, 0), (1, 1, 0, 0))}
