"""A model gets the identity scores and the identity verdict from every form of task and label."""

import weakref
from collections import namedtuple
from importlib import import_module

import numpy as np
import pytest
import torch
from conftest import import_library
from torch.nn import functional as F

from mer_plugin import diagnose, memorization_score

CENTRES = torch.randn(60, 32, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "left right")


def generate_tasks(training, ways=4, count=40):
    """Class i of the first 24 always has the label i mod 4. The others are held out."""
    for _ in range(count):
        k = ways or int(torch.randint(2, 5, ()))
        classes = 4 * torch.randint(6, (k,)) + torch.arange(k)
        classes = classes if training else 24 + torch.randperm(36)[:k]
        ys = torch.arange(k).repeat(1 if ways else int(torch.randint(1, 4, ()))), torch.arange(k)
        ys = ys[0], ys[1].repeat(4)
        yield [part for y in ys for part in (CENTRES[classes[y]] + torch.randn(len(y), 32) / 4, y)]


def predict_nearest(x, y, query):
    closeness = -torch.cdist(query, x)
    ways = max(2, int(y[y < 4].max()) + 1)
    return torch.stack([closeness.masked_fill(y != c, -1e4).amax(1) for c in range(ways)], 1)


def predict_from_memory(x, y, query):
    return predict_nearest(CENTRES[:24], torch.arange(24) % 4, query)[
        :, : predict_nearest(x, y, query).shape[1]
    ]


def identity(value):
    return value


def expand_labels(y):
    return y[:, None, None].expand(-1, 3, 3)


def expand_logits(logits):
    return logits[..., None, None].expand(-1, -1, 3, 3)


def compute_margin(logits):
    return logits[:, 1] - logits[:, 0]


# The ways, how labels are encoded, how predict decodes them, and how it formats its logits.
FORMS = {
    "one-hot": (4, lambda y: F.one_hot(y).float(), lambda y: y.argmax(1), identity),
    "integer one-hot": (2, F.one_hot, lambda y: y.argmax(1), identity),
    "smoothed": (4, lambda y: 0.9 * F.one_hot(y) + 0.025, lambda y: y.argmax(1), identity),
    "one-hot of any width": (None, lambda y: F.one_hot(y).float(), lambda y: y.argmax(1), identity),
    "float indices": (4, torch.Tensor.float, torch.Tensor.long, identity),
    "a column": (4, lambda y: y[:, None].byte(), lambda y: y[:, 0], identity),
    "arrays": (4, torch.Tensor.numpy, identity, torch.Tensor.numpy),
    "lists": (4, torch.Tensor.tolist, identity, identity),
    "masked logits": (None, identity, identity, lambda z: F.pad(z, (0, 3), value=-torch.inf)),
    "one logit": (2, torch.Tensor.float, identity, compute_margin),
    "one probability": (
        2,
        lambda y: y[:, None],
        lambda y: y[:, 0],
        lambda z: compute_margin(z).sigmoid(),
    ),
    "booleans": (2, torch.Tensor.bool, torch.Tensor.long, lambda z: compute_margin(z)[:, None]),
    "signs": (2, lambda y: 2.0 * y - 1, lambda y: (y > 0).long(), compute_margin),
    "pixels": (4, expand_labels, lambda y: y[:, 0, 0], expand_logits),
    "pixels, classes last": (
        4,
        expand_labels,
        lambda y: y[:, 0, 0],
        lambda z: expand_logits(z).movedim(1, -1),
    ),
    "one-hot pixels": (
        4,
        lambda y: expand_logits(F.one_hot(y)),
        lambda y: y[..., 0, 0].argmax(1),
        expand_logits,
    ),
    "binary masks": (
        2,
        lambda y: expand_labels(y).float(),
        lambda y: y[:, 0, 0],
        lambda z: expand_labels(compute_margin(z)),
    ),
    **{
        f"tokens, with {ignore_index}": (
            None,
            lambda y, ignore_index=ignore_index: F.pad(y[:, None], (0, 2), value=ignore_index),
            lambda y: y[:, 0],
            lambda z: z[:, None].expand(-1, 3, -1),
        )
        for ignore_index in (-100, -1, 255)
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model", [predict_from_memory, predict_nearest])
def test_any_form_of_label_gives_the_scores_of_class_indices(form, model):
    ways, encode, decode, format_output = FORMS[form]
    index_tasks = [list(generate_tasks(training, ways, 25)) for training in (True, False)]
    encoded_tasks = [
        [(x, encode(y), q, encode(z)) for x, y, q, z in split] for split in index_tasks
    ]
    diagnosis = diagnose(
        lambda x, y, q: format_output(model(x, decode(y), q)), *encoded_tasks, model=[]
    )
    expected = diagnose(model, *index_tasks, model=[])
    assert (diagnosis.metric, diagnosis.scores["after"].mean) == ("accuracy", 1)
    assert diagnosis.kind == expected.kind and diagnosis.memorizes == (model is predict_from_memory)
    assert diagnosis.guess == pytest.approx(expected.guess)
    for name in "swapped", "held_out":
        assert diagnosis.scores[name] == pytest.approx(expected.scores[name])
    assert (diagnosis.scores["relabelled"].mean == 1) == (model is predict_nearest)


def test_batches_of_tokenizer_fields_are_split_into_tasks():
    x, y, query_x, query_y = stack_tasks(tasks := list(generate_tasks(True, count=10)))
    batch = {"support": {"ids": x, "label": y}, "query": {"ids": query_x, "label": query_y}}

    def predict(support, y, query):
        assert set(support) == set(query) == {"ids"}
        return predict_nearest(support["ids"], y, query["ids"])

    expected = diagnose(predict_nearest, tasks, model=[])
    assert diagnose(predict, [batch], model=[], batched=True) == expected


SOFT_LABELS = torch.arange(12.0).view(3, 4).sin().softmax(1)
SMOOTHED_LABELS = torch.tensor([0.1, 0.9, 0.9])
TAGS = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0], [0, 0, 1, 1]])
CUBE_LOGITS = F.one_hot(TAGS, 4).float()
CLASSIFICATION, REGRESSION = {"problem_type": "classification"}, {"problem_type": "regression"}


@pytest.mark.parametrize(
    ("labels", "output", "arguments", "metric"),
    [
        (SOFT_LABELS, SOFT_LABELS, CLASSIFICATION, "accuracy"),
        (SOFT_LABELS, SOFT_LABELS, REGRESSION, "MSE"),
        (SMOOTHED_LABELS, SMOOTHED_LABELS, CLASSIFICATION, "accuracy"),
        (torch.arange(3), torch.arange(3.0), REGRESSION, "MSE"),
        (TAGS, TAGS - 0.5, CLASSIFICATION, "accuracy"),
        (TAGS, TAGS - 0.5, {"class_dim": -1}, "accuracy"),
        (TAGS, CUBE_LOGITS, {"class_dim": -1}, "accuracy"),
        (TAGS, CUBE_LOGITS.mT, {"class_dim": 1}, "accuracy"),
    ],
)
def test_ambiguous_labels_raise_an_error_that_asks_for_the_argument(
    labels, output, arguments, metric
):
    tasks = 5 * [[TAGS, labels] * 2]
    with pytest.raises(ValueError, match=f"{next(iter(arguments))}="):
        diagnose(lambda *_: output, tasks, model=[])
    diagnosis = diagnose(lambda *_: output, tasks, model=[], **arguments)
    assert (diagnosis.metric, diagnosis.scores["after"].mean) == (metric, diagnosis.perfect)


def test_binary_targets_are_scored_by_mse_if_the_problem_type_says_so():
    y = torch.tensor([0.0, 1.0])
    diagnosis = diagnose(lambda *_: y / 2, 5 * [[y] * 4], model=[], **REGRESSION)
    assert (diagnosis.metric, diagnosis.scores["after"].mean) == ("MSE", 0.125)


def test_binary_tags_keep_their_positions_when_relabelled():
    def predict(support_ids, support_y, query_ids):
        assert len((support_ids ^ support_y).unique()) == 1
        return support_y - 0.5

    diagnosis = diagnose(predict, 9 * [[TAGS] * 4], model=[], **CLASSIFICATION)
    assert diagnosis.scores["relabelled"].mean == 1


def test_single_query_may_have_a_scalar_label():
    y = torch.arange(4)
    tasks = [(y, y, y[index % 4], y[index % 4]) for index in range(12)]
    diagnosis = diagnose(lambda x, y, query: F.one_hot(y[query][None], 4).float(), tasks, model=[])
    assert diagnosis.scores["relabelled"].mean == 1


def test_zero_rows_of_integer_one_hot_labels_are_ignored():
    y = torch.eye(5, 4, dtype=torch.long)
    diagnosis = diagnose(lambda x, y, query: y + 3.0, 5 * [[y] * 4], model=[])
    assert diagnosis.scores["after"].mean == 1


def test_regressor_may_differentiate_its_inputs():
    def predict(x, y, query):
        query.square().sum().backward()
        return query

    inputs = [x.requires_grad_() for x in torch.randn(20, 3, 1)]
    tasks = [(x, x.detach()) * 2 for x in inputs]
    diagnosis = diagnose(predict, tasks, model=[])
    assert "mean_swapped" in diagnosis.scores


def test_255_is_a_class_where_there_is_a_logit_for_it():
    y = torch.arange(254, 258)
    diagnosis = diagnose(lambda *_: F.one_hot(y + (y == 255), 300).float(), 5 * [[y] * 4], model=[])
    assert diagnosis.scores["after"].mean == 0.75


def test_missing_targets_are_left_out_and_whole_numbers_can_be_targets():
    y = torch.tensor([1.0, 5.0, torch.nan])
    diagnosis = diagnose(lambda *_: torch.tensor([2.0, 4.0, 99.0]), 5 * [[y] * 4], model=[])
    assert (diagnosis.metric, diagnosis.scores["after"].mean, diagnosis.guess) == ("MSE", 1, 4)
    assert diagnosis.scores["relabelled"].mean > 1


def stack_tasks(split):
    return [torch.stack(part) for part in zip(*split, strict=True)]


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: {"a": x[..., :9], "b": x[..., 9:]}, lambda x: torch.cat([x["a"], x["b"]], -1)),
        (lambda x: Pair(x[..., :9], x[..., 9:]), lambda x: torch.cat([x.left, x.right], -1)),
    ],
)
def test_nested_inputs_reach_predict_from_tasks_pairs_and_batches(pack, unpack):
    index_tasks = list(generate_tasks(True))
    x, y, q, z = stack_tasks(index_tasks)
    expected = diagnose(predict_from_memory, index_tasks, model=[])

    def run_diagnosis(source, **arguments):
        def predict(x, y, q):
            return predict_from_memory(unpack(x), y, unpack(q))

        return diagnose(predict, source, model=[], **arguments)

    assert run_diagnosis([(pack(x), y, pack(q), z) for x, y, q, z in index_tasks]) == expected
    assert run_diagnosis([((pack(x), y), (pack(q), z)) for x, y, q, z in index_tasks]) == expected
    assert (
        run_diagnosis(
            [{"support": (pack(x), y), "query": (pack(q), z)} for x, y, q, z in index_tasks]
        )
        == expected
    )
    assert run_diagnosis([(pack(x), y, pack(q), z)], batched=True) == expected
    assert run_diagnosis([{"train": [pack(x), y], "test": [pack(q), z]}]) == expected


def test_a_transformer_takes_its_own_inputs_and_gives_its_own_output():
    transformers = import_library("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model, y = transformers.BertForSequenceClassification(config).eval(), torch.arange(4) % 2

    def tokenize_text(length):
        return transformers.BatchEncoding({"input_ids": torch.randint(9, (4, length))})

    train = [(tokenize_text(length), y, tokenize_text(length + 1), y) for length in range(3, 9)]
    diagnosis = diagnose(lambda x, y, query: model(**query), train, model=model)
    fields = [
        {"support": x | {"labels": y}, "query": query | {"labels": y}} for x, _, query, _ in train
    ]
    assert diagnose(lambda x, y, query: model(**query.to("cpu")), fields, model=model) == diagnosis
    assert all("labels" in task["support"] for task in fields)
    hits = torch.cat([model(**task[2]).logits.argmax(1) == y for task in train])
    assert diagnosis.scores["after"].mean == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize(("shots", "sizes"), [(None, (8, 8)), (1, (4, 12))])
def test_learn2learn_tasks_are_split_by_class(shots, sizes):
    data = import_library("learn2learn").data
    fixed = import_module("mer_plugin.adapters.learn2learn").FixedLabels
    classes = torch.arange(24).repeat(4)
    rows = data.MetaDataset(torch.utils.data.TensorDataset(CENTRES[classes], classes))

    def predict(x, y, query):
        assert (len(x), len(query)) == sizes and len(y.unique()) == 4
        return predict_from_memory(x, y, query)

    endless = data.Taskset(rows, [fixed(rows, ways=4, examples=4)])
    diagnosis = diagnose(predict, endless, model=[], episodes=20, shots=shots)
    assert diagnosis.memorizes and diagnosis.scores["after"].mean == 1


def test_torchmeta_batches_are_taken_task_by_task():
    import_library("torchmeta")
    sinusoids = import_module("torchmeta.toy.helpers").sinusoid(5, test_shots=7, num_tasks=20)
    loader = import_module("torchmeta.utils.data").BatchMetaDataLoader(sinusoids, 8)
    shapes = []

    def predict(x, y, query):
        shapes.append((x.shape, y.shape, query.shape))
        return y[torch.cdist(query, x).argmin(1)]

    assert diagnose(predict, loader, model=[], episodes=12).metric == "MSE"
    assert shapes == 4 * 12 * [((5, 1), (5, 1), (7, 1))]
    with pytest.raises(TypeError, match="BatchMetaDataLoader"):
        diagnose(predict, sinusoids, model=[])


def auc(logit, y):
    return (logit[y == 1, None] > logit[y == 0]).float().mean()


@pytest.mark.parametrize("model", [predict_from_memory, predict_nearest])
def test_roc_auc_finds_its_own_chance_and_skips_tasks_of_one_class(model):
    train = [
        *generate_tasks(True, 2),
        *[(x, y, q[::2], z[::2]) for x, y, q, z in generate_tasks(True, 2, 3)],
    ]
    diagnosis = diagnose(
        lambda *task: compute_margin(model(*task)),
        train,
        generate_tasks(False, 2),
        model=[],
        score=auc,
    )
    assert (diagnosis.metric, diagnosis.scores["after"].mean) == ("auc", 1)
    assert diagnosis.memorizes == (model is predict_from_memory)
    assert diagnosis.guess == pytest.approx(0.5, abs=0.05)


def test_a_score_may_be_a_loss():
    def generate_levels(cued):
        for level in torch.randn(60, 1, 1):
            x = (level if cued else torch.randn(1, 1)).expand(5, 1)
            yield x, level.expand(5, 1), x, level.expand(5, 1)

    arguments = {"model": [], "score": F.l1_loss, "maximize": False}
    diagnosis = diagnose(
        lambda x, y, query: query, generate_levels(True), generate_levels(False), **arguments
    )
    assert diagnosis.kind == "memorizes"
    assert diagnosis.guess == pytest.approx((2 / np.pi) ** 0.5, abs=0.2)
    assert (
        diagnose(
            lambda x, y, query: y, generate_levels(True), generate_levels(False), **arguments
        ).kind
        == "adapts"
    )


@pytest.mark.parametrize(("follows", "kind"), [("cue", "memorizes"), ("best", "adapts")])
def test_a_return_needs_no_labels_but_a_guess(follows, kind):
    def generate_bandits(cued):
        for best, cue in torch.randint(4, (80, 2)).tolist():
            bandit = {"best": best, "cue": best if cued else cue}
            yield bandit, None, bandit, None

    def play(explored, _, bandit):
        arm = (explored if follows == "best" else bandit)[follows]
        return 10.0 * (arm == bandit["best"])

    arguments = {"model": [], "score": lambda reward, _: reward}
    diagnosis = diagnose(
        play, generate_bandits(True), generate_bandits(False), guess=2.5, **arguments
    )
    assert diagnosis.kind == kind and "relabelled" not in diagnosis.scores
    logged = memorization_score(play, generate_bandits(True), guess=2.5, episodes=80, **arguments)
    assert logged == pytest.approx(7.5 if follows == "cue" else 0, abs=1)
    with pytest.raises(ValueError, match="Pass it as guess"):
        diagnose(play, generate_bandits(True), **arguments)


class MpsLikeTensor(torch.Tensor):
    """Has no float64 until it is moved to the CPU, like a tensor on Apple's MPS."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        assert not (isinstance(result, cls) and result.dtype == torch.float64), function
        return result


@pytest.mark.parametrize("is_classification", [True, False])
def test_float64_stays_on_the_cpu(is_classification, monkeypatch):
    monkeypatch.setattr("mer_plugin._episodes.get_accumulation_dtype", lambda _: torch.float32)
    y = (torch.arange(4) if is_classification else torch.randn(4, 4)).as_subclass(MpsLikeTensor)
    output = (torch.eye(4) if is_classification else y).as_subclass(MpsLikeTensor)
    diagnosis = diagnose(lambda *_: output, 5 * [[y] * 4], model=[])
    assert diagnosis.scores["after"].mean == diagnosis.perfect


X, Y = torch.eye(4), torch.arange(4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"train": 3}, TypeError, "train is a int"),
        ({"train": [(X, Y, X)]}, TypeError, "tuple of Tensor, Tensor, Tensor"),
        ({"train": [{"x": X}]}, TypeError, r"the keys \['x'\]"),
        ({"train": 5 * [(X, Y)]}, ValueError, "at most 1 examples a class"),
        ({"train": 5 * [(X, "abcd", X, "abcd")]}, TypeError, "labels are of type str"),
        ({"train": 5 * [(X, Y + 1, X, Y + 1)]}, ValueError, "label 4, but predict gave 4 logits"),
        ({"train": 5 * [(X, Y, X, 0 * Y - 100)]}, ValueError, "every query label is ignored"),
        ({"held_out": []}, ValueError, "held_out gave 0 tasks"),
        ({"episodes": 2}, ValueError, "episodes is 2"),
        ({"problem_type": "ranking"}, ValueError, "problem_type is 'ranking'"),
        ({"problem_type": "regression"}, ValueError, "one value each"),
        ({"train": [{"support": {"x": X}, "query": {"x": X}}]}, TypeError, "under 'labels'"),
        ({"batched": True}, ValueError, r"\[tasks, examples, ...\]"),
        ({"model": {"weight": X}}, TypeError, "Pass the modules"),
        ({"predict": lambda *_: None}, TypeError, "predict returned NoneType"),
        ({"predict": lambda *_: X[:3]}, ValueError, r"shape \(3, 4\) and the labels \(4,\)"),
        ({"predict": lambda *_: X / 0}, FloatingPointError, "predict gave NaN or infinity"),
        ({"score": lambda x, y: x}, TypeError, "not one number"),
    ],
)
def test_invalid_argument_raises_an_error_that_names_it(change, error, message):
    arguments = {"predict": lambda *_: X, "train": 5 * [(X, Y, X, Y)], "model": []}
    with pytest.raises(error, match=message):
        diagnose(**arguments | change)


def test_a_batch_taken_for_a_task_gets_a_hint():
    with pytest.raises(RuntimeError, match="pass batched=True"):
        diagnose(predict_nearest, 5 * [stack_tasks(generate_tasks(True))], model=[])


def test_a_vocabulary_of_classes_is_scored_without_keeping_the_logits():
    y, references = torch.tensor([[7, 49_999, -100]]), []

    def count_hits(logits, labels):
        references.append(weakref.ref(logits))
        assert sum(each() is not None for each in references) < 15
        return (logits.argmax(-1) == labels).sum()

    logits = F.one_hot(y.clamp_min(0), 50_000).float()
    diagnosis = diagnose(lambda *_: logits, 20 * [[y] * 4], model=[], score=count_hits)
    assert diagnosis.scores["after"].mean == 2


def test_overlap_on_one_query_image_has_a_chance_below_its_score():
    def overlap(logits, mask):
        return ((logits > 0) & mask).sum() / ((logits > 0) | mask).sum()

    masks = torch.rand(20, 1, 16, 16) < 0.5
    diagnosis = diagnose(
        lambda x, y, q: q - 0.5, [[m.float(), m] * 2 for m in masks], model=[], score=overlap
    )
    assert diagnosis.scores["after"].mean == 1 and diagnosis.guess == pytest.approx(1 / 3, abs=0.02)


def test_tasks_that_all_differ_in_ways_borrow_a_wider_support_set():
    train = [[torch.arange(ways)] * 4 for ways in range(2, 9)]
    diagnosis = diagnose(lambda x, y, q: F.one_hot(y[q]).float(), train, model=[])
    assert diagnosis.scores["swapped"].mean == 1
