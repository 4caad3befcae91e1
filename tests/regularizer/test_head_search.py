"""Models on which the search for the head must give the right layer or an error."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

from mer_plugin import MERHook, create_regularizer
from mer_plugin import MutualExclusivenessRegularizer as MER

INPUT_COUNT, WIDTH, WAYS, EXAMPLE_COUNT = 6, 12, 4, 8
LABELS = torch.arange(EXAMPLE_COUNT) % WAYS
HEAD = ("head.weight", "head.bias")
CALLS = {
    "hook": ("hook", True),
    "first-order hook": ("hook", False),
    "direct": ("direct", True),
    "first-order direct": ("direct", False),
}
with_any_call = pytest.mark.parametrize("call", CALLS)
with_graph = pytest.mark.parametrize("call", list(CALLS)[:3])


class Network(nn.Module):
    def __init__(self, head=None, activation=None):
        super().__init__()
        activation = activation or nn.Tanh()
        layers = nn.Linear(INPUT_COUNT, WIDTH), activation, nn.Linear(WIDTH, WIDTH), activation
        self.backbone, self.head = nn.Sequential(*layers), head or nn.Linear(WIDTH, WAYS)

    def forward(self, x):
        return self.head(self.backbone(x))


def sample_inputs(count=EXAMPLE_COUNT):
    return torch.randn(count, INPUT_COUNT)


def compute_cross_entropy(predict):
    return F.cross_entropy(predict(sample_inputs()), LABELS)


def adapt(model, compute_loss, is_second_order, step_count=2):
    """The query loss and the adapted parameters. `compute_loss` takes the adapted model."""

    def evaluate():
        return compute_loss(lambda *inputs: functional_call(model, weights, inputs))

    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for _ in range(step_count):
        gradients = torch.autograd.grad(
            evaluate(), weights.values(), create_graph=is_second_order, materialize_grads=True
        )
        weights = {n: p - 0.1 * g for (n, p), g in zip(weights.items(), gradients, strict=True)}
    return evaluate(), weights


def run_batch(mer, model, losses, call, step_count=2):
    interface, is_second_order = CALLS[call]
    tasks = [adapt(model, each, is_second_order, step_count) for each in losses]
    if interface == "hook":
        sum(map(MERHook(model, len(tasks), mer), *zip(*tasks, strict=True))).backward()
    else:
        mer([learner for _, learner in tasks], initial=model).backward()


def find_solver(model, compute_loss, call, step_count=2):
    run_batch(mer := MER(), model, [compute_loss] * 2, call, step_count)
    return mer.selection.solver


def parse_solver(error):
    return re.findall(r"'([^']+)'", re.search(r"solver=\[.*?\]", str(error))[0])


def compute_class_means(predict):
    return predict(sample_inputs()).view(2, WAYS, -1).mean(0)


def compare_in_one_pass(predict):
    support, query = predict(sample_inputs(2 * EXAMPLE_COUNT)).chunk(2)
    return -(query[:, None] - support.view(2, WAYS, -1).mean(0)).square().sum(2)


def compare_expanded(predict):
    query, means = predict(sample_inputs()), compute_class_means(predict)
    shape = len(query), WAYS, -1
    return -(query[:, None].expand(shape) - means.expand(len(query), -1, -1)).pow(2).sum(2)


def compare_in_a_loop(predict):
    query, means = predict(sample_inputs()), compute_class_means(predict)
    return -torch.stack([(query - mean).norm(dim=1) for mean in means], 1)


COMPARISONS = {
    "broadcast": lambda f: -(f(sample_inputs())[:, None] - compute_class_means(f)).square().sum(2),
    "one pass": compare_in_one_pass,
    "expanded": compare_expanded,
    "loop": compare_in_a_loop,
    "cdist": lambda f: -torch.cdist(f(sample_inputs()), compute_class_means(f)),
    "cosine": lambda f: F.cosine_similarity(f(sample_inputs())[:, None], compute_class_means(f), 2),
    "detached": lambda f: -(f(sample_inputs())[:, None] - torch.randn(WAYS, 5)).square().sum(2),
    "dot product": lambda f: f(sample_inputs()) @ compute_class_means(f).T,
}
PAIR_LOSSES = {
    "siamese": lambda a, b, _: (a - b).abs().sum(1).mean(),
    "triplet": lambda *embeddings: F.triplet_margin_loss(*embeddings, margin=5),
    "cosine": lambda a, b, _: F.cosine_embedding_loss(a, b, torch.ones(len(a))),
}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (name, call)
        for name in COMPARISONS
        for call in CALLS
        if not (name == "cdist" and CALLS[call][1])  # It has no second derivative.
        and not (name in ("detached", "dot product") and call == "first-order direct")
    ],
)
def test_embedding_compared_with_class_means_is_rejected(name, call):
    model = nn.Sequential(*Network(nn.Linear(WIDTH, 5)).children())
    with pytest.raises(ValueError, match=r"output layer.*embeddings.*shuffle_labels"):
        find_solver(model, lambda f: F.cross_entropy(COMPARISONS[name](f), LABELS), call)


@with_graph
@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_embedding_compared_in_pairs_is_rejected(name, call):
    with pytest.raises(ValueError, match=r"output layer.*embeddings"):
        find_solver(
            Network(), lambda f: PAIR_LOSSES[name](*(f(sample_inputs()) for _ in "abc")), call
        )


def compute_mixture_loss(y):
    means, logits = y.chunk(2, 1)
    return -(logits.log_softmax(1) - (means - torch.randn(len(y), 1)).square()).logsumexp(1).mean()


def compute_gaussian_loss(y):
    covariance = torch.diag_embed(y[:, 2:].exp())
    return (
        -torch.distributions.MultivariateNormal(y[:, :2], covariance)
        .log_prob(y[:, :2].detach() + 1)
        .mean()
    )


def compute_loss_after_assignment(y):
    y = y.clone()
    y[:, 0] = y[:, 0] * 2
    y[y > 5] = 0
    return F.cross_entropy(y, LABELS)


TARGETS = torch.linspace(0.1, 0.9, EXAMPLE_COUNT * WAYS).view(EXAMPLE_COUNT, WAYS)
LOSSES = {
    "smoothing": lambda y: F.cross_entropy(y, LABELS, torch.ones(WAYS), label_smoothing=0.1),
    "explicit softmax": lambda y: (
        -(y.exp() / y.exp().sum(1, keepdim=True))[range(8), LABELS].log().mean()
    ),
    "binary": lambda y: F.binary_cross_entropy_with_logits(y, TARGETS),
    "mean logits": lambda y: F.cross_entropy(y.view(4, 2, WAYS).mean(1), LABELS[:4]),
    "sigmoid": lambda y: F.binary_cross_entropy(y.sigmoid(), TARGETS),
    "kl": lambda y: F.kl_div(y.log_softmax(1), TARGETS, reduction="batchmean"),
    "huber": lambda y: (
        F.huber_loss(y, TARGETS) + F.smooth_l1_loss(y, TARGETS) + F.l1_loss(y, TARGETS)
    ),
    "zero targets": lambda y: y.square().mean(),
    "linear": lambda y: (y * TARGETS).mean(),
    "gaussian": lambda y: F.gaussian_nll_loss(y[:, :2], TARGETS[:, :2], y[:, 2:].exp()),
    "multivariate": compute_gaussian_loss,
    "mixture": compute_mixture_loss,
    "dueling": lambda y: F.mse_loss(y - y.mean(1, keepdim=True), TARGETS),
    "gather": lambda y: F.mse_loss(y.gather(1, LABELS[:, None]), TARGETS[:, :1]),
    "ranking": lambda y: F.softplus(y[:, None, 0] - y[None, :, 0]).mean(),
    "clipped": lambda y: torch.minimum(y * TARGETS, y.clamp(-0.1, 0.1)).where(y > 0, y).mean(),
    "weighted": lambda y: F.cross_entropy(y, LABELS, reduction="none").dot(TARGETS[:, 0]),
    "assignment": compute_loss_after_assignment,
    "pooling": lambda y: F.max_pool1d(F.interpolate(y[:, None], 8), 2).sub(1).square().mean(),
    "norm": lambda y: F.mse_loss(F.group_norm(F.dropout(y, 0.1), 1), TARGETS),
}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (name, call)
        for name in LOSSES
        for call in list(CALLS)[:3]
        if (name, call) != ("multivariate", "direct")  # Its derivative has products of its own.
    ],
)
def test_common_losses_need_no_solver(name, call):
    assert find_solver(Network(), lambda f: LOSSES[name](f(sample_inputs())), call) == HEAD


@with_graph
def test_loss_on_two_forward_passes_needs_no_solver(call):
    def compute_loss(predict):
        first, second = (predict(sample_inputs()) for _ in "ab")
        consistency = F.kl_div(first.log_softmax(1), second.softmax(1), reduction="batchmean")
        return F.cross_entropy(first, LABELS) + consistency + (first - second).square().mean()

    assert find_solver(Network(), compute_loss, call) == HEAD


class MatrixProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, features, weight):
        context.save_for_backward(features, weight)
        return features @ weight.T

    @staticmethod
    def backward(context, gradient):
        features, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ features


class CustomLinear(nn.Linear):
    def forward(self, x):
        return MatrixProduct.apply(x, self.weight)


class CustomActivation(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient)


@with_graph
@pytest.mark.parametrize("is_frozen", [False, True])
def test_unknown_last_operation_is_named_in_the_error(is_frozen, call):
    model = Network(CustomLinear(WIDTH, WAYS, bias=False).requires_grad_(not is_frozen))
    with pytest.raises(ValueError, match=r"output layer.*solver=") as error:
        find_solver(model, compute_cross_entropy, call)
    if not is_frozen:
        assert "MatrixProduct" in str(error.value)
        assert parse_solver(error.value) == ["head.weight"]


@with_graph
def test_unknown_operation_before_the_head_is_accepted(call):
    model = Network()
    model.backbone[2] = CustomLinear(WIDTH, WIDTH, bias=False)
    assert find_solver(model, compute_cross_entropy, call) == HEAD


@with_graph
def test_custom_activation_and_backward_hook_after_the_head_are_accepted(call):
    model = Network()
    model.head.register_forward_hook(lambda _, __, output: CustomActivation.apply(output))
    model.head.register_full_backward_hook(lambda *_: None)
    assert find_solver(model, compute_cross_entropy, call) == HEAD


@pytest.mark.parametrize("example_count", [8, 12, 32])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_cdist_head_is_found_at_any_batch_size(is_frozen, example_count):
    class Centers(nn.Linear):
        def forward(self, x):
            return -torch.cdist(x, self.weight)

    def compute_loss(predict):
        return F.cross_entropy(
            predict(sample_inputs(example_count)), torch.arange(example_count) % WAYS
        )

    model = Network(Centers(WIDTH, WAYS, bias=False).requires_grad_(not is_frozen))
    if is_frozen:
        with pytest.raises(ValueError, match="frozen"):
            find_solver(model, compute_loss, "first-order hook")
    else:
        assert find_solver(model, compute_loss, "first-order hook") == ("head.weight",)


@pytest.mark.parametrize("cell_type", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_last_layer_is_rejected(cell_type):
    model = Network(cell_type(WIDTH, WAYS))
    with pytest.raises(ValueError, match="output layer"):
        find_solver(
            model, lambda f: F.cross_entropy(f(sample_inputs())[0], LABELS), "first-order hook"
        )


@pytest.mark.parametrize("is_second_order", [True, False])
def test_foreach_updates_are_traced_per_tensor(is_second_order):
    model = Network()
    parameters = list(model.parameters())

    def adapt_with_foreach():
        loss = compute_cross_entropy(model)
        gradients = torch.autograd.grad(loss, parameters, create_graph=is_second_order)
        return torch._foreach_add(parameters, gradients, alpha=-0.1)

    # Unknown names can be matched only through the graph.
    learners = [dict(zip("uvwxyz", adapt_with_foreach(), strict=True)) for _ in "ab"]
    (mer := MER())(learners, initial=model)
    assert mer.selection.solver == HEAD
    if not is_second_order:
        with pytest.raises(ValueError, match="first-order"):
            MER("distance")(learners, initial=model)


def differentiate(outputs, inputs):
    return torch.autograd.grad(outputs.sum(), inputs, create_graph=True)[0]


DERIVATIVE_LOSSES = {
    "ode": lambda u, x: (differentiate(u, x) + u).square().mean(),
    "force only": lambda u, x: (differentiate(u, x) - 1).square().mean(),
    "second derivative": lambda u, x: (differentiate(differentiate(u, x), x) - u).square().mean(),
    "nonlinear output": lambda u, x: (differentiate(u.sigmoid(), x) - 1).square().mean(),
    "gradient penalty": lambda u, x: (
        u.mean() + (differentiate(u, x).norm(dim=1) - 1).square().mean()
    ),
}


@with_graph
@pytest.mark.parametrize("activation", [nn.Tanh(), nn.ReLU(), nn.SiLU()], ids=str)
@pytest.mark.parametrize("name", DERIVATIVE_LOSSES)
def test_loss_with_an_input_derivative_keeps_the_head(name, activation, call):
    def compute_loss(predict):
        inputs = sample_inputs().requires_grad_()
        return DERIVATIVE_LOSSES[name](predict(inputs), inputs)

    solver = find_solver(Network(nn.Linear(WIDTH, 1), activation), compute_loss, call)
    assert solver in (HEAD[:1], HEAD)  # An input derivative does not depend on the bias.


@with_graph
@pytest.mark.parametrize("fault", ["frozen", "tied"])
def test_input_gradient_does_not_hide_a_frozen_or_tied_head(fault, call):
    model = nn.Sequential(
        *(m for _ in "abc" for m in (nn.Linear(INPUT_COUNT, INPUT_COUNT), nn.Tanh()))
    )
    if fault == "tied":
        model[4].weight = model[0].weight
    model[4].requires_grad_(fault != "frozen")

    def compute_loss(predict):
        inputs = sample_inputs().requires_grad_()
        return DERIVATIVE_LOSSES["ode"](predict(inputs), inputs)

    with pytest.raises(ValueError, match="output layer"):
        find_solver(model, compute_loss, call)


@pytest.mark.parametrize("step_count", [1, 3])
def test_fast_weights_may_start_from_a_state_dict(step_count):
    model = Network()

    def adapt_state_dict():
        weights, variables = copy.deepcopy(model.state_dict()), dict(model.named_parameters())
        for _ in range(step_count):
            loss = compute_cross_entropy(lambda x, v=variables: functional_call(model, v, x))
            gradients = torch.autograd.grad(loss, variables.values(), create_graph=True)
            pairs = zip(weights.items(), gradients, strict=True)
            weights = variables = {name: p - 0.1 * g for (name, p), g in pairs}
        return weights

    (mer := MER())([adapt_state_dict() for _ in "ab"], initial=model)
    assert mer.selection.solver == HEAD


@pytest.mark.parametrize(
    "read_learner", [lambda m: m, nn.Module.state_dict, lambda m: [p.data for p in m.parameters()]]
)
def test_model_adapted_in_place_is_rejected(read_learner):
    model = Network()
    with pytest.raises(ValueError, match=r"same tensors.*deepcopy"):
        MER()([read_learner(model)], initial=model)


@pytest.mark.parametrize("wrap", [lambda c: {"context": c}, lambda c: [c]])
def test_context_vector_error_names_the_episode_transforms(wrap):
    with pytest.raises(ValueError, match=r"context vector.*offset_labels.*mean-swap"):
        MER()([wrap(torch.randn(2)) for _ in "ab"], initial=Network())


def test_context_vector_in_a_first_order_hook_names_the_episode_transforms():
    context = torch.randn(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"context vector.*mean-swap"):
        MERHook(Network(), 2)(context.sum(), {"context": context - 1})


class Routed(Network):
    def __init__(self, output_counts):
        super().__init__(nn.ModuleList(nn.Linear(WIDTH, count) for count in output_counts))

    def forward(self, x, route):
        return self.head[route](self.backbone(x))


@with_graph
def test_mixture_of_heads_includes_every_expert(call):
    class Mixture(Routed):
        def forward(self, x):
            *experts, gate = (head(self.backbone(x)) for head in self.head)
            return (torch.stack(experts, 1) * gate.softmax(1)[..., None]).sum(1)

    solver = find_solver(Mixture([WAYS, WAYS, 2]), compute_cross_entropy, call)
    assert {name.rpartition(".")[0] for name in solver} == {"head.0", "head.1", "head.2"}


def create_routed_loss(route):
    return lambda predict: compute_cross_entropy(lambda x: predict(x, route))


@with_graph
def test_routed_head_of_another_shape_is_added_when_a_task_uses_it(call):
    model, mer = Routed([WAYS, 5, 7]), MER()
    for route in range(3):
        run_batch(mer, model, [create_routed_loss(route)] * 2, call)
    assert mer.selection.solver == tuple(n for n, _ in model.head.named_parameters("head"))


@with_any_call
def test_routed_heads_are_found_in_the_first_batch(call):
    model, mer = Routed([WAYS] * 3), MER()
    run_batch(mer, model, [create_routed_loss(route) for route in range(3)], call)
    assert mer.selection.solver == tuple(n for n, _ in model.head.named_parameters("head"))


@with_graph
def test_routed_heads_of_one_batch_may_differ_in_shape(call):
    model, mer = Routed([WAYS, 5, 7]), MER()
    run_batch(mer, model, [create_routed_loss(route) for route in (0, 2)], call)
    assert {name.split(".")[1] for name in mer.selection.solver} == {"0", "2"}


class Cosine(nn.Linear):
    def forward(self, x):
        return 5 * F.normalize(x) @ F.normalize(self.weight).T


@pytest.mark.parametrize("row_deviation", [0.01, 1])
def test_cosine_head_without_a_graph_gets_equal_rows(row_deviation):
    model = Network(Cosine(WIDTH, WAYS, bias=False))
    model.head.weight.data = torch.randn(WIDTH) + row_deviation * torch.randn(WAYS, WIDTH)
    learners = [adapt(model, compute_cross_entropy, False, step_count=1)[1] for _ in "abc"]
    with_graph = [adapt(model, compute_cross_entropy, True)[1] for _ in "abc"]
    actual, expected = (
        torch.autograd.grad(MER()(tasks, initial=model), model.head.weight)[0].flatten()
        for tasks in (learners, with_graph)
    )
    assert F.cosine_similarity(actual, expected, 0) > 0.999


@pytest.mark.parametrize("has_bias", [False, True])
def test_cosine_head_without_a_graph_is_rejected_after_several_steps(has_bias):
    model = nn.Sequential(Network().backbone, Cosine(WIDTH, WAYS, bias=has_bias))
    with pytest.raises(ValueError, match=r"no autograd graph.*solver=\['1.weight'"):
        find_solver(model, compute_cross_entropy, "first-order direct", step_count=3)


def test_bottleneck_registered_last_is_not_taken_without_a_graph():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.encoder = nn.Linear(2, INPUT_COUNT), nn.Linear(INPUT_COUNT, 2)

        def forward(self, x):
            return self.head(self.encoder(x).tanh())

    def compute_loss(predict):
        return F.mse_loss(predict(inputs := sample_inputs()), inputs)

    assert find_solver(Autoencoder(), compute_loss, "direct") == HEAD
    with pytest.raises(ValueError, match="no autograd graph"):
        find_solver(Autoencoder(), compute_loss, "first-order direct")


@with_any_call
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("problem_type", ["classification", "regression"])
def test_zero_normalized_head_is_found(problem_type, has_bias, call):
    model = Network(nn.Linear(WIDTH, WAYS, bias=has_bias))
    regularizer = create_regularizer("normalized-head+relative", problem_type=problem_type)
    regularizer.prepare_head(model.head, inner_lr=0.1)
    is_regression = problem_type == "regression"
    loss = (
        (lambda f: F.mse_loss(f(sample_inputs()), TARGETS))
        if is_regression
        else compute_cross_entropy
    )
    run_batch(penalty := regularizer.parts[1], model, [loss] * 2, call, step_count=1)
    assert penalty.selection.solver == HEAD[: 1 + has_bias]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_linear_loss_does_not_hide_a_last_layer_that_is_not_adapted(activation, is_frozen):
    model = Network(activation=activation)
    model.head.requires_grad_(not is_frozen)
    initial = dict(model.backbone.named_parameters("backbone"))

    def adapt_backbone():
        loss = (model(sample_inputs()) * torch.randn(EXAMPLE_COUNT, WAYS)).mean()
        gradients = torch.autograd.grad(loss, initial.values(), create_graph=True)
        return {n: p - 0.1 * g for (n, p), g in zip(initial.items(), gradients, strict=True)}

    with pytest.raises(ValueError, match="Cannot tell the output layer"):
        MER()([adapt_backbone(), adapt_backbone()], initial=model)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_head_is_found_behind_an_unadapted_backbone_that_fits_its_outputs(is_frozen):
    model = nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
    model[0].requires_grad_(not is_frozen)
    initial = dict(model[2].named_parameters("2"))

    def adapt_head():
        loss = F.mse_loss(model(torch.randn(EXAMPLE_COUNT, 1)), torch.randn(EXAMPLE_COUNT, 1))
        gradients = torch.autograd.grad(loss, initial.values(), create_graph=True)
        return {n: p - 0.1 * g for (n, p), g in zip(initial.items(), gradients, strict=True)}

    (mer := MER())([adapt_head(), adapt_head()], initial=model)
    assert mer.selection.solver == ("2.weight", "2.bias")
