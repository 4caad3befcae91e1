"""Random models whose output layer is known by construction."""

import re
from contextlib import suppress

import pytest
import reference
import torch
from conftest import import_library
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from mer_plugin import MERHook
from mer_plugin import MutualExclusivenessRegularizer as MER

INPUT_COUNT, EXAMPLE_COUNT = 5, 7


class FunctionalLayer(nn.Module):
    """A layer whose weights are used by `function`."""

    def __init__(self, function, shape, bias=None):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(0.5 * torch.randn(shape))
        self.bias = None if bias is None else nn.Parameter(0.1 * torch.randn(bias))

    def forward(self, x):
        y = self.function(x, self.weight)
        return y if self.bias is None else y + self.bias


def create_layer_factory(function, bias=True):
    return lambda inputs, outputs: FunctionalLayer(
        function, (outputs, inputs), outputs if bias else None
    )


def create_mask(weight):
    return torch.arange(weight.numel()).view_as(weight) % 4 > 0


NORMALIZED_LAYERS = {
    "weight norm": lambda i, o: parametrizations.weight_norm(nn.Linear(i, o)),
    "spectral norm": lambda i, o: parametrizations.spectral_norm(nn.Linear(i, o)),
    "cosine": create_layer_factory(lambda x, w: 5 * F.normalize(x) @ F.normalize(w).T, bias=False),
    "divided": create_layer_factory(lambda x, w: x @ w.T / w.norm(dim=1), bias=False),
    "similarity": create_layer_factory(
        lambda x, w: F.cosine_similarity(x[:, None], w, 2), bias=False
    ),
}
LAYERS = NORMALIZED_LAYERS | {
    "linear": nn.Linear,
    "no bias": lambda i, o: nn.Linear(i, o, bias=False),
    "matmul": create_layer_factory(lambda x, w: x @ w.T),
    "einsum": create_layer_factory(lambda x, w: torch.einsum("ni,oi->no", x, w)),
    "masked": create_layer_factory(lambda x, w: F.linear(x, 2 * w * create_mask(w))),
    "prototypes": create_layer_factory(lambda x, w: -(x[:, None] - w).square().mean(2), bias=False),
    "transposed": lambda i, o: FunctionalLayer(torch.matmul, (i, o), o),
    "convolution": lambda i, o: nn.Sequential(
        nn.Unflatten(1, (i, 1)), nn.Conv1d(i, o, 1), nn.Flatten()
    ),
}
ACTIVATIONS = [
    lambda _: nn.Tanh(),
    lambda _: nn.LeakyReLU(),
    lambda width: nn.Sequential(nn.LayerNorm(width), nn.GELU()),
    lambda width: nn.Sequential(nn.BatchNorm1d(width, track_running_stats=False), nn.Tanh()),
]


class Model(nn.Module):
    """Towers of layers, registered in any order and any container."""

    def __init__(self, towers, order, container, residual, has_temperature):
        super().__init__()
        parts = [part for tower in towers for part in tower]
        parts = [parts[index] for index in order]
        named = {f"part{index}": part for index, part in enumerate(parts)}
        if container == "attributes":
            for name, part in named.items():
                self.add_module(name, part)
        else:
            self.parts = nn.ModuleDict(named) if container == "dict" else nn.ModuleList(parts)
        self.towers, self.residual = towers, residual
        self.temperature = nn.Parameter(torch.ones(1, 1)) if has_temperature else 1

    def forward(self, x):
        outputs = []
        for *backbone, head in self.towers:
            h = x
            for part in backbone:
                new = part(h)
                h = new + h if self.residual and new.shape == h.shape else new
            outputs.append(head(h) / self.temperature)
        return outputs


@st.composite
def generate_models(draw):
    """A model, the names of its output layers, and the fault that makes them invalid, if any."""
    torch.manual_seed(draw(st.integers(0, 999)))
    layer_names, towers = st.sampled_from(sorted(LAYERS)), []
    fault = draw(st.sampled_from([None, None, None, "frozen", "tied"]))
    for _ in range(1 if fault else draw(st.integers(1, 2))):
        width, tower = INPUT_COUNT, []
        for new in draw(st.lists(st.sampled_from([8, 12]), min_size=1, max_size=3)):
            tower += [
                LAYERS[draw(layer_names)](width, new),
                draw(st.sampled_from(ACTIVATIONS))(new),
            ]
            width = new
        if len(tower) > 2:
            tower[0].requires_grad_(draw(st.booleans()))
        if fault == "tied":
            tower += [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)]
            tower[-1].weight = tower[-3].weight
        else:
            tower.append(LAYERS[draw(layer_names)](width, draw(st.sampled_from([2, 3, 20]))))
            tower[-1].requires_grad_(fault != "frozen")
        towers.append(tower)
    model = Model(
        towers,
        draw(st.permutations(range(sum(map(len, towers))))),
        draw(st.sampled_from(["attributes", "list", "dict"])),
        residual=draw(st.booleans()),
        has_temperature=draw(st.booleans()),
    )
    heads = {p for tower in towers for p in tower[-1].parameters()}
    return model, {name for name, p in model.named_parameters() if p in heads}, fault


def run_task(model, step_count, second_order, is_classification=True):
    def compute_loss(weights):
        outputs = func.functional_call(model, weights, torch.randn(EXAMPLE_COUNT, INPUT_COUNT))
        if is_classification:
            return sum(
                F.cross_entropy(y, torch.arange(EXAMPLE_COUNT) % y.shape[1]) for y in outputs
            )
        return sum((y - torch.randn_like(y)).square().mean() for y in outputs)

    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for _ in range(step_count):
        gradients = torch.autograd.grad(
            compute_loss(weights), weights.values(), create_graph=second_order
        )
        weights = {
            name: p - 0.1 * g for (name, p), g in zip(weights.items(), gradients, strict=True)
        }
    return compute_loss(weights), weights


def find_solver(model, call, *arguments):
    mer, tasks = MER(), [run_task(model, *arguments) for _ in "ab"]
    if call == "hook":
        sum(map(MERHook(model, 2, mer), *zip(*tasks, strict=True)))
    else:
        mer([learner for _, learner in tasks], initial=model)
    return set(mer.selection.solver)


@pytest.mark.parametrize(
    ("call", "second_order"), [("hook", True), ("hook", False), ("direct", True)]
)
@settings(max_examples=120)
@given(generate_models(), st.integers(1, 2), st.booleans())
def test_graph_identifies_exactly_the_output_layers(
    call, second_order, case, step_count, is_classification
):
    model, heads, fault = case
    if fault:
        with pytest.raises(ValueError, match=r"shuffle_labels.*solver="):
            find_solver(model, call, step_count, second_order, is_classification)
    else:
        assert find_solver(model, call, step_count, second_order, is_classification) == heads


@settings(max_examples=300)
@given(generate_models(), st.booleans())
def test_without_a_graph_no_hidden_layer_is_taken(case, is_classification):
    model, heads, fault = case
    try:
        solver = find_solver(model, "direct", 1, False, is_classification)
    except ValueError as error:
        assert "solver=" in str(error)
    else:
        assert not fault
        assert solver <= heads


class SingleHeadModel(nn.Module):
    def __init__(self, backbone, width, outputs):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(width, outputs)

    def forward(self, x):
        return [self.head(self.backbone(x))]


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[..., None])[0][:, -1]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.read = nn.Parameter(torch.randn(1, 1, 8)), nn.Linear(1, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.read(x[..., None])], 1)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return self.block(tokens)[:, 0]


BACKBONES = {
    "mlp": lambda: (
        nn.Sequential(nn.Linear(INPUT_COUNT, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh()),
        8,
    ),
    "conv": lambda: (nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 4, 3), nn.Flatten()), 12),
    "lstm": lambda: (Recurrent(1, 8, batch_first=True), 8),
    "transformer": lambda: (Transformer(), 8),
    "linear": lambda: (nn.Identity(), INPUT_COUNT),
}


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("outputs", [1, 2, INPUT_COUNT])
@pytest.mark.parametrize("call", ["hook", "direct"])
@pytest.mark.parametrize("second_order", [True, False])
def test_ordinary_models_need_no_solver(name, outputs, call, second_order):
    model = SingleHeadModel(*BACKBONES[name](), outputs)
    assert find_solver(model, call, 2, second_order, outputs > 1) == {"head.weight", "head.bias"}


def test_head_that_sums_weighted_features_is_found():
    model = SingleHeadModel(*BACKBONES["mlp"](), 1)
    model.head = FunctionalLayer(lambda x, w: (x * w).sum(1, keepdim=True), (8,), 1)
    for call in "hook", "direct":
        assert find_solver(model, call, 1, True, False) == {"head.weight", "head.bias"}


def test_solver_in_an_error_can_be_pasted():
    model = SingleHeadModel(*BACKBONES["mlp"](), 3)
    model.head.requires_grad_(False)
    learners = [run_task(model, 1, True)[1] for _ in "ab"]
    with pytest.raises(ValueError, match="frozen") as error:
        MER()(learners, initial=model)
    mer = MER(solver=eval(re.search(r"solver=(\[.*?\])", str(error.value))[1]))
    mer(learners, initial=model)
    assert "solver=('backbone.2.weight', 'backbone.2.bias')" in str(mer)


@pytest.mark.parametrize("gradients", [True, False])
def test_first_order_validation_call_does_not_fix_the_selection(gradients):
    towers = [[nn.Linear(INPUT_COUNT, 8), nn.Tanh(), nn.Linear(8, ways)] for ways in (4, 3)]
    model, mer = Model(towers, range(6), "list", False, False), MER()
    validation = [run_task(model, 1, False, False)[1] for _ in "ab"]
    with torch.set_grad_enabled(gradients), suppress(ValueError):
        mer(validation, initial=model)
    mer([run_task(model, 1, True)[1] for _ in "ab"], initial=model)
    assert {name.split(".")[1] for name in mer.selection.solver} == {"2", "5"}


@pytest.mark.parametrize("name", NORMALIZED_LAYERS)
@pytest.mark.parametrize("named", [None, "head"])
def test_normalized_head_is_pulled_to_equal_rows_and_not_to_zero(name, named):
    model = SingleHeadModel(*BACKBONES["mlp"](), 3)
    model.head = NORMALIZED_LAYERS[name](8, 3)
    assert_rows_become_equal(model, 0, solver=named)


def assert_rows_become_equal(model, axis, **arguments):
    mer, learners = MER(wait=False, **arguments), [run_task(model, 1, True)[1] for _ in "ab"]
    weight = max(model.head.parameters(), key=torch.numel)
    optimizer, mean = torch.optim.SGD([weight], 0.01), weight.mean(axis).norm().item()
    for _ in range(150):
        optimizer.zero_grad()
        mer(learners, initial=model).backward()
        optimizer.step()
    assert weight.std(axis).norm() < 0.1 * mean < 0.2 * weight.mean(axis).norm()


def create_transformer(name, lora, **arguments):
    transformers, peft = import_library("transformers"), import_library("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=20, num_attention_heads=2, pad_token_id=0, num_labels=3, **sizes
    )
    auto = getattr(
        transformers, f"AutoModelFor{arguments.pop('model_type', 'SequenceClassification')}"
    )
    model = auto.from_config(config, attn_implementation="eager")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **arguments)) if lora else model


def run_on_tokens(model, labels, call, second_order):
    def adapt():
        def compute_loss(weights):
            tokens = torch.randint(1, 20, (3, 4))
            inputs = {"input_ids": tokens, "labels": labels(tokens)}
            return func.functional_call(model, weights, (), inputs).loss

        initial = {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(
            compute_loss(initial), initial.values(), create_graph=second_order
        )
        weights = {
            name: p - 0.1 * g for (name, p), g in zip(initial.items(), gradients, strict=True)
        }
        return compute_loss(weights), weights

    mer, tasks = MER(), [adapt() for _ in "ab"]
    if call == "hook":
        sum(map(MERHook(model, 2, mer), *zip(*tasks, strict=True)))
    else:
        mer([learner for _, learner in tasks], initial=model)
    return mer


with_each_call = pytest.mark.parametrize(
    ("call", "second_order"), [("hook", False), ("direct", True), ("direct", False)]
)


@with_each_call
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["bert", "roberta", "llama", "gpt2"])
def test_hugging_face_classifiers_need_no_solver(name, lora, call, second_order):
    model = create_transformer(name, lora, task_type="SEQ_CLS")
    solver = run_on_tokens(model, lambda _: torch.arange(3), call, second_order).selection.solver
    heads = {n for n, p in model.named_parameters() if len(p) == 3 and p.requires_grad}
    assert set(solver) == heads


@with_each_call
@pytest.mark.parametrize("trained", [False, True])
def test_with_adapters_only_every_up_projection_is_penalized(trained, call, second_order):
    model = create_transformer("llama", True, model_type="CausalLM", init_lora_weights=not trained)
    mer = run_on_tokens(model, lambda tokens: tokens, call, second_order)
    assert set(mer.selection.solver) == {n for n, _ in model.named_parameters() if "lora_B" in n}
    assert 0 < mer.statistics["penalty"] < 20


@with_each_call
def test_head_tied_to_the_embedding_is_rejected(call, second_order):
    with pytest.raises(ValueError, match=r"shuffle_labels.*solver="):
        run_on_tokens(
            create_transformer("gpt2", False, model_type="CausalLM"),
            lambda t: t,
            call,
            second_order,
        )


def test_normalized_head_with_one_output_is_rejected():
    model = SingleHeadModel(*BACKBONES["mlp"](), 1)
    model.head = NORMALIZED_LAYERS["weight norm"](8, 1)
    with pytest.raises(ValueError, match=r"offset_labels.*solver="):
        find_solver(model, "hook", 1, True, False)


def test_normalized_head_that_is_stored_transposed_gets_equal_columns():
    model = SingleHeadModel(*BACKBONES["mlp"](), 3)
    model.head = FunctionalLayer(lambda x, w: x @ F.normalize(w, dim=0), (8, 3))
    assert_rows_become_equal(model, 1)


def test_user_penalty_on_hidden_weights_is_not_a_head():
    model, mer = SingleHeadModel(*BACKBONES["mlp"](), 3), MER()
    loss, learner = run_task(model, 1, True)
    hidden = learner["backbone.2.weight"]
    MERHook(model, 2, mer)(loss + (hidden @ hidden.T - torch.eye(8)).norm(), learner)
    assert mer.selection.solver == ("head.weight", "head.bias")


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_opaque_subgraph_falls_back_to_shapes(wrapper):
    def run_last_layers(x, *weights):
        return F.linear(F.linear(x, *weights[:2]).tanh(), *weights[2:])

    model, mer = nn.Sequential(nn.Linear(INPUT_COUNT, 8), nn.Linear(8, 8), nn.Linear(8, 3)), MER()
    fast = [p - 0.1 * torch.randn_like(p) for p in model.parameters()]
    x = F.linear(torch.randn(EXAMPLE_COUNT, INPUT_COUNT), *fast[:2])
    if wrapper == "compile":
        y = torch.compile(run_last_layers, backend="aot_eager")(x, *fast[2:])
    else:
        y = checkpoint(lambda x: run_last_layers(x, *fast[2:]), x, use_reentrant=True)
    MERHook(model, 2, mer)(y.sum(), fast)
    assert mer.selection.solver == ("2.weight", "2.bias")


def test_head_that_is_hidden_in_another_tower_is_not_penalized():
    shared_layer = nn.Linear(INPUT_COUNT, 8)
    model = Model(
        [[shared_layer], [shared_layer, nn.Tanh(), nn.Linear(8, 3)]], range(4), "list", False, False
    )
    assert find_solver(model, "hook", 1, True) == {"parts.3.weight", "parts.3.bias"}


def test_validation_call_does_not_decide_whether_the_backbone_adapts():
    model, mer = SingleHeadModel(*BACKBONES["mlp"](), 1), MER()
    learners = [run_task(model, 1, False, False)[1] for _ in "ab"]
    backbone = dict(model.backbone.named_parameters("backbone"))
    with torch.no_grad():
        mer([learner | backbone for learner in learners], initial=model)
    mer(learners, initial=model)
    assert "strength" in mer.statistics


def test_penalty_on_adapters_is_that_of_their_mean_up_projection_for_one_block():
    parts = (
        nn.Linear(64, 64).requires_grad_(False),
        nn.Linear(64, 4, False),
        nn.Linear(4, 64, False),
    )
    model = nn.Sequential(*parts, nn.Linear(64, 3).requires_grad_(False))
    learners = [{"1.weight": model[1].weight + 1, "2.weight": torch.randn(64, 4)} for _ in "abc"]
    up_projections = [learner["2.weight"].flatten() for learner in learners]
    expected = reference.compute_penalty(
        "relative", up_projections, None, sum(up_projections) / 3
    ) / (256 / 128)
    assert MER()(learners, initial=model).item() == pytest.approx(expected.item())


def test_head_that_adapts_alone_may_still_be_tied():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Tanh(), nn.Linear(8, 9, bias=False))
    model[2].weight = model[0].weight
    learner = {"2.weight": model[2].weight + 0.1}
    loss = F.linear(model[:2](torch.arange(9)), learner["2.weight"]).sum()
    with pytest.raises(ValueError, match="shares its weights"):
        MERHook(model, 2)(loss, learner)
