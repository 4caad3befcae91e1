"""`normalized-head` against its formula, and in each library's loop."""

import copy
import io
from importlib import import_module

import pytest
import torch
from conftest import import_library
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.testing import assert_close

from mer_plugin import create_regularizer

INNER_LR, LABELS = 0.1, torch.arange(5)


def prepare_head(head, problem_type="classification", inner_lr=INNER_LR, **options):
    regularizer = create_regularizer("normalized-head", problem_type=problem_type, **options)
    return regularizer.prepare_head(head, inner_lr=inner_lr)


def take_step(model, loss, inner_lr=INNER_LR):
    initial = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, initial.values(), create_graph=True)
    return {name: p - inner_lr * g for (name, p), g in zip(initial.items(), gradients, strict=True)}


def compute_correlations(query_x, support_x):
    return torch.corrcoef(torch.cat([query_x, support_x]))[: len(query_x), len(query_x) :]


@given(st.integers(2, 9), st.integers(4, 50), st.floats(1e-3, 1), st.floats(0.5, 9), st.booleans())
def test_one_step_gives_the_gain_times_the_cosine(ways, feature_count, inner_lr, gain, is_summed):
    head = nn.Linear(feature_count, ways).double()
    prepare_head(head, inner_lr=inner_lr * (ways if is_summed else 1), gain=gain)
    support_x, query_x = 30 * torch.randn(2, ways, feature_count, dtype=torch.float64)
    loss = F.cross_entropy(
        head(support_x), torch.arange(ways), reduction="sum" if is_summed else "mean"
    )
    logits = functional_call(head, take_step(head, loss, inner_lr), query_x)
    expected = gain * compute_correlations(query_x, support_x)
    assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=1e-4)


def test_single_logit_equals_the_difference_of_two():
    support_x, query_x, labels = torch.randn(4, 8), torch.randn(3, 8), torch.arange(4) % 2
    one, two = prepare_head(nn.Linear(8, 1)), prepare_head(nn.Linear(8, 2))
    loss = F.binary_cross_entropy_with_logits(one(support_x)[:, 0], labels.float())
    expected = functional_call(
        two, take_step(two, F.cross_entropy(two(support_x), labels)), query_x
    )
    assert_close(functional_call(one, take_step(one, loss), query_x), expected.diff())


@pytest.mark.parametrize("output_count", [1, 3])
def test_regression_step_is_a_kernel_average(output_count):
    head = prepare_head(nn.Linear(8, output_count, bias=False), "regression", gain=0.5)
    support_x, query_x, support_y = (
        torch.randn(6, 8),
        torch.randn(4, 8),
        torch.randn(6, output_count),
    )
    learner = take_step(head, F.mse_loss(head(support_x), support_y))
    expected = compute_correlations(query_x, support_x) @ support_y / 6
    assert_close(functional_call(head, learner, query_x), expected, atol=1e-4, rtol=1e-4)


def predict_with_torch(model, support_x, query_x):
    learner = take_step(model, F.cross_entropy(model(support_x), LABELS))
    return functional_call(model, learner, query_x)


def predict_with_vmap(model, support_x, query_x):
    def predict(support_x, query_x):
        initial = dict(model.named_parameters())
        gradients = grad(lambda p: F.cross_entropy(functional_call(model, p, support_x), LABELS))(
            initial
        )
        learner = {name: p - INNER_LR * gradients[name] for name, p in initial.items()}
        return functional_call(model, learner, query_x)

    return vmap(predict)(support_x[None], query_x[None])[0]


def predict_with_learn2learn(model, support_x, query_x):
    learner = import_library("learn2learn").algorithms.MAML(model, INNER_LR).clone()
    learner.adapt(F.cross_entropy(learner(support_x), LABELS))
    return learner(query_x)


def predict_with_higher(model, support_x, query_x):
    higher, inner = import_library("higher"), torch.optim.SGD(model.parameters(), INNER_LR)
    with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (learner, optimizer):
        optimizer.step(F.cross_entropy(learner(support_x), LABELS))
        return learner(query_x)


def predict_with_torchopt(model, support_x, query_x):
    torchopt = import_library("torchopt")
    state = torchopt.extract_state_dict(model, by="reference", detach_buffers=True)
    torchopt.MetaSGD(model, INNER_LR).step(F.cross_entropy(model(support_x), LABELS))
    logits = model(query_x)
    torchopt.recover_state_dict(model, state)
    return logits


def predict_with_torchmeta(model, support_x, query_x):
    update = import_module("torchmeta.utils.gradient_based").gradient_update_parameters
    params = update(model, F.cross_entropy(model(support_x), LABELS), step_size=INNER_LR)
    return model(query_x, params=params)


def create_model(linear=nn.Linear, sequential=nn.Sequential):
    torch.manual_seed(0)
    model = sequential(linear(16, 32), nn.ReLU(), linear(32, 5)).double()
    prepare_head(model[2])
    return model


def train(model, predict, update="backward"):
    episodes = torch.randn(3, 2, 5, 16, dtype=torch.float64, generator=torch.manual_seed(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for episode in episodes:
        loss = F.cross_entropy(predict(model, *episode), LABELS)
        optimizer.zero_grad()
        if update == "assigned gradients":
            gradients = torch.autograd.grad(loss, model.parameters())
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
        else:
            loss.backward()
        if update == "no optimizer":
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
        else:
            optimizer.step()
    assert not model[2].weight.any() and not model[2].bias.any()
    return model[0].weight


@pytest.mark.parametrize("update", ["backward", "assigned gradients", "no optimizer"])
@pytest.mark.parametrize("library", ["vmap", "learn2learn", "higher", "torchopt", "torchmeta"])
def test_each_library_trains_the_features_behind_a_zero_head(library, update):
    expected = train(create_model(), predict_with_torch)
    model = create_model()
    assert not torch.allclose(model[0].weight, expected, atol=1e-4)
    if library == "torchmeta":
        modules = import_library("torchmeta").modules
        model = create_model(modules.MetaLinear, modules.MetaSequential)
    assert_close(train(model, globals()[f"predict_with_{library}"], update), expected)


def save_and_load(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("update", ["assigned gradients", "no optimizer"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load])
def test_copy_continues_meta_training(duplicate, update):
    expected = train(create_model(), predict_with_torch)
    assert_close(train(duplicate(create_model()), predict_with_torch, update), expected)


@pytest.mark.parametrize("is_copy", [False, True])
def test_fine_tuning_in_place_adapts_the_head(is_copy):
    train(model := create_model(), predict_with_torch)
    support_x, query_x = torch.randn(2, 5, 16, dtype=torch.float64)
    expected = predict_with_torch(model, support_x, query_x)
    learner = copy.deepcopy(model) if is_copy else model
    learner.zero_grad()
    F.cross_entropy(learner(support_x), LABELS).backward()
    torch.optim.SGD(learner.parameters(), INNER_LR).step()
    assert_close(learner(query_x), expected)


def test_prepared_head_compiles_as_one_graph():
    head, features = prepare_head(nn.Linear(8, 4)), torch.randn(3, 8)
    nn.init.normal_(head.weight)
    assert_close(torch.compile(head, fullgraph=True, backend="eager")(features), head(features))


def test_penalty_call_resets_a_head_that_was_updated_by_hand():
    regularizer = create_regularizer("normalized-head", problem_type="classification")
    head = regularizer.prepare_head(nn.Linear(16, 5), inner_lr=INNER_LR)
    learner = take_step(head, F.cross_entropy(head(torch.randn(5, 16)), LABELS))
    head.weight.data += 0.01
    assert regularizer([learner], initial=head) == 0 and not head.weight.any()


def test_checkpoint_restores_the_scale_and_fails_in_an_unprepared_model():
    saved, restored = prepare_head(nn.Linear(8, 4)), prepare_head(nn.Linear(8, 4), inner_lr=0.5)
    restored.load_state_dict(saved.state_dict())
    assert restored.feature_scale == saved.feature_scale
    with pytest.raises(RuntimeError, match=r"Unexpected key.*feature_scale"):
        nn.Linear(8, 4).load_state_dict(saved.state_dict())


def test_several_heads_each_get_their_own_scale():
    heads = prepare_head(nn.ModuleDict({"small": nn.Linear(8, 2), "large": nn.Linear(8, 8)}))
    assert_close(heads.large.feature_scale, 2 * heads.small.feature_scale)


@pytest.mark.parametrize("has_lora", [False, True])
def test_hugging_face_classifier_trains_behind_a_zero_head(has_lora):
    peft, transformers = import_library("peft"), import_library("transformers")
    config = transformers.BertConfig(
        hidden_size=24, intermediate_size=8, num_hidden_layers=1, num_labels=5
    )
    classifiers = transformers.AutoModelForSequenceClassification
    model = classifiers.from_config(config, attn_implementation="eager").eval()
    regularizer = create_regularizer("normalized-head", problem_type="classification")
    model.classifier = regularizer.prepare_head(model.classifier, inner_lr=INNER_LR)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")) if has_lora else model
    initial = {name: p for name, p in model.named_parameters() if p.requires_grad}
    tokens = torch.randint(100, (5, 6))
    gradients = torch.autograd.grad(
        model(tokens, labels=LABELS).loss, initial.values(), create_graph=True
    )
    learner = {n: p - INNER_LR * g for (n, p), g in zip(initial.items(), gradients, strict=True)}
    output = functional_call(model, learner, tokens, {"labels": LABELS})
    (output.loss + regularizer([learner], initial=model)).backward()
    assert torch.equal(output.logits.argmax(1), LABELS)
    trained_names = [name for name, p in initial.items() if p.grad.any()]
    assert trained_names and not any("classifier" in name for name in trained_names)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), r"\['0', '1'\]"),
        (nn.Linear(4, 2).requires_grad_(False), "frozen"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), "parametrized"),
        (nn.Linear(1, 2), "1 feature"),
    ],
)
def test_unsupported_head_raises(head, message):
    with pytest.raises((TypeError, ValueError), match=message):
        prepare_head(head)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_loop_that_bypasses_the_head_raises(is_prepared):
    regularizer, head = (
        create_regularizer("normalized-head:problem_type=regression"),
        nn.Linear(4, 1),
    )
    if is_prepared:
        regularizer.prepare_head(head, inner_lr=INNER_LR)
    learner = take_step(head, F.linear(torch.randn(3, 4), head.weight, head.bias).sum())
    with pytest.raises(RuntimeError, match="prepare_head"):
        regularizer([learner], initial=head)
