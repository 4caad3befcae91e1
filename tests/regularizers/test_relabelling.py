"""`shuffle` and `offset` on every form of label."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from mer_plugin import create_regularizer, offset_labels, shuffle_labels

FIVE = torch.arange(5)
TAGS = torch.tensor([[0, 1, 2, -100], [0, 1, -100, -100]])
INDICES = {
    "one task": (FIVE, FIVE.repeat(3)),
    "column": (FIVE[:, None], FIVE[:, None]),
    "int32": (FIVE.int(), FIVE.int()),
    "uint8 with void": (F.pad(FIVE, (0, 2), value=255).byte(), FIVE.byte()),
    "floats for one logit": (FIVE.float() % 2, FIVE.float().repeat(2) % 2),
    "smoothed floats for one logit": (0.1 + 0.8 * (FIVE % 2), 0.1 + 0.8 * (FIVE % 2)),
    "signs": (FIVE % 2 * 2 - 1, FIVE % 2 * 2 - 1),
    "booleans": (FIVE > 2, FIVE > 0),
    "token tags": (TAGS, TAGS.repeat(1, 2)),
    "binary token tags": (TAGS.clamp_max(1), TAGS.clamp_max(1)),
    "pixels": (torch.arange(36).view(4, 3, 3) % 3, torch.arange(36).view(4, 3, 3) % 2),
}


def sample_labels(name, support_y, query_y, count=60, **options):
    regularizer, tokens = create_regularizer(name), {"input_ids": FIVE}
    episodes = [
        regularizer.transform_episode(tokens, support_y, tokens, query_y, **options)
        for _ in range(count)
    ]
    for support_x, support, _, query in episodes:
        assert support_x is tokens
        assert (support.shape, query.shape) == (support_y.shape, query_y.shape)
    return [episode[1::2] for episode in episodes]


def get_mapping(original, transformed):
    """Return the permutation, after checking that one permutation explains all labels."""
    before, after = (
        torch.cat([y.flatten() for y in ys]).tolist() for ys in (original, transformed)
    )
    mapping = dict(zip(before, after, strict=True))
    assert [mapping[label] for label in before] == after and set(before) == set(after)
    assert all(mapping[label] == label for label in {-100, 255} & set(before))
    return mapping


@pytest.mark.parametrize("form", INDICES)
def test_shuffle_reaches_each_class_of_the_task(form):
    samples = sample_labels("shuffle", *INDICES[form])
    mappings = [get_mapping(INDICES[form], sample) for sample in samples]
    classes = mappings[0].keys() - {-100, 255}
    assert {mapping[min(classes)] for mapping in mappings} == classes
    assert samples[0][0].dtype == INDICES[form][0].dtype


@given(st.integers(1, 4), st.integers(3, 9), st.integers(0, 2**16))
def test_shuffle_permutes_each_task_of_a_batch_among_its_own_classes(task_count, ways, seed):
    labels = torch.randint(-1, ways, (2, task_count, 5, 3), generator=torch.manual_seed(seed))
    labels = labels.masked_fill(labels < 0, -100)
    for sample in sample_labels("shuffle", *labels, count=3, batched=True):
        for task in range(task_count):
            get_mapping(labels[:, task], [y[task] for y in sample])


def test_shuffle_is_uniform_and_independent_between_tasks():
    labels = torch.tensor([0, 0, 0, 0, 1, 2]).expand(6000, -1)
    [(support, _)] = sample_labels("shuffle", labels, labels, count=1, batched=True)
    counts = support.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6 and (counts - 1000).abs().max() < 100


@pytest.mark.parametrize(
    ("name", "labels", "class_dim"),
    [
        ("shuffle", F.one_hot(FIVE), 1),
        ("shuffle", 0.9 * torch.eye(5) + 0.02, 1),
        ("shuffle", torch.randn(7, 5).softmax(1), 1),
        ("shuffle", torch.ones(7, 5).tril(), 1),
        ("shuffle:label_format=multi-hot", torch.ones(7, 5).tril().bool(), 1),
        ("shuffle", F.one_hot(torch.arange(24).view(2, 3, 4) % 5).float(), 3),
        ("shuffle", F.one_hot(torch.arange(24).view(2, 3, 4) % 5).float().movedim(3, 1), 1),
    ],
    ids=["one-hot", "smoothed", "soft", "multi-hot", "boolean", "last dim", "channels first"],
)
def test_shuffle_permutes_the_class_dimension(name, labels, class_dim):
    columns, first_indices = labels.movedim(class_dim, 0).flatten(1).tolist(), set()
    for support, query in sample_labels(name, labels, labels.flip(0)):
        permuted = support.movedim(class_dim, 0).flatten(1).tolist()
        assert sorted(permuted) == sorted(columns) and torch.equal(query, support.flip(0))
        first_indices.add(columns.index(permuted[0]))
    assert len(first_indices) == 5


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        (torch.ones(7, 5).tril().long(), ValueError, "label_format=multi-hot"),
        (torch.ones(2, 4, 4).tril(), ValueError, "label_format=indices"),
        (torch.linspace(0, 1, 5), ValueError, "use 'offset'"),
        (torch.linspace(-1, 1, 6).view(3, 2), ValueError, "use 'offset'"),
        ([0, 1], TypeError, "torch.as_tensor"),
    ],
)
def test_shuffle_raises_where_the_labels_leave_their_format_open(labels, error, message):
    with pytest.raises(error, match=message):
        sample_labels("shuffle", labels, labels)


@given(st.booleans(), st.lists(st.integers(1, 4), max_size=3), st.sampled_from([0.5, 100]))
def test_offset_is_one_for_each_task_and_output(batched, example_shape, weight):
    support_y, query_y = (torch.randn(*[3] * batched, n, *example_shape).double() for n in (5, 7))
    samples = sample_labels(f"offset:weight={weight}", support_y, query_y, batched=batched)
    expected_count = (3 if batched else 1) * (example_shape[-1] if example_shape else 1)
    for support, query in samples[:3]:
        offsets = [d.round(decimals=6).unique() for d in (support - support_y, query - query_y)]
        assert torch.equal(*offsets) and len(offsets[0]) == expected_count
    assert 0.8 * weight < max((support - support_y).abs().max() for support, _ in samples) <= weight


def test_offset_takes_integer_targets_and_keeps_the_ignored_ones():
    ages = torch.tensor([23, -100, 45])
    [(support, _)] = sample_labels("offset", ages, ages, count=1)
    assert support[1] == -100 and support[0] != 23
    assert_close(support[2] - support[0], torch.tensor(22.0))


def test_shuffle_labels_checks_the_range_on_any_device(device):
    labels = torch.tensor([0, 1, 2, -100], device=device)
    with torch.device(device):
        support, _ = shuffle_labels(labels, labels, 3, generator=torch.Generator("cpu"))
        offset_labels(labels, labels, generator=torch.Generator("cpu"))
    assert sorted(support.tolist()) == [-100, 0, 1, 2]
    with pytest.raises(ValueError, match="between 0 and 1"):
        shuffle_labels(labels, labels, 2)
