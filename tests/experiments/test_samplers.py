"""Sampling: the random stream that checkpoints depend on, and data that stays on a device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mer_plugin.experiments.data import samplers
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Benchmark, Data, load_benchmark


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


IMAGES = torch.randint(256, (6, 30, 8, 8, 1), dtype=torch.uint8, generator=create_generator())
VALUES = torch.rand(6, 30, 2, generator=create_generator())
SAMPLERS = {
    "fixed labels": samplers.Classification(samplers.Groups(IMAGES), 3, 2, 1, True),
    "shuffled labels": samplers.Classification(samplers.Groups(IMAGES), 3, 2, 1, False),
    "shared labels": samplers.SharedLabels(samplers.Groups(VALUES), 2, 2, 1),
    "notebook": samplers.NotebookEpisodes(samplers.Groups(IMAGES), 3, False),
    "records": samplers.Records(samplers.Groups(VALUES), 5, 5),
    "one-hot sinusoid": samplers.OneHotSinusoid(True),
    "notebook sinusoid": samplers.YinSinusoid(False),
    "sinusoid": samplers.Sinusoid(),
    "rotations": samplers.Pose(IMAGES[:, 0], VALUES[:, 0, 0]),
    "views": samplers.ObjectViews(IMAGES, VALUES[..., :1], offset_count=4),
}
for_each_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=list(SAMPLERS))


def create_benchmark(sampler):
    return Benchmark("", None, None, sampler, sampler, sampler, "regression")


@given(st.integers(1, 30), st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(0, 99))
def test_distinct_indices_equal_sequential_floyd_algorithm(count, surpluses, seed):
    sizes = count + torch.tensor(surpluses)
    generator = create_generator(seed)
    draws, order = torch.rand(2, len(sizes), count, generator=generator, dtype=torch.float64)
    expected = []
    for size, row in zip(sizes.tolist(), draws.tolist(), strict=True):
        indices = []
        for upper_bound, draw in enumerate(row, size - count):
            candidate = int(draw * (upper_bound + 1))
            indices.append(upper_bound if candidate in indices else candidate)
        expected.append(indices)
    actual = samplers.sample_distinct_indices(sizes, count, create_generator(seed))
    assert torch.equal(actual, torch.tensor(expected).gather(-1, order.argsort(-1)))


@for_each_sampler
def test_moved_benchmark_yields_same_episodes(sampler, device):
    moved = create_benchmark(sampler).to(device)
    batch = moved.train(5, create_generator())
    assert {tensor.device.type for tensor in batch} == {device}
    tolerance = 0 if device == "cpu" else 1e-4
    expected = sampler(5, create_generator())
    assert_close(batch, expected, rtol=0, atol=tolerance, check_device=False)
    assert moved.to("cpu").test(5, create_generator()).query_x.is_cpu


@for_each_sampler
def test_sampling_reads_no_value_from_device(sampler):
    """A meta tensor has no values, so any synchronizing read raises an error."""
    moved = create_benchmark(sampler).to("meta")
    for moved_sampler in moved.train, moved.validation, moved.test:
        assert all(tensor.is_meta for tensor in moved_sampler(5, create_generator()))
    stored = [getattr(value, "rows", value) for value in vars(moved.train.sampler).values()]
    assert all(value.is_meta for value in stored if torch.is_tensor(value))
    assert all(tensor.is_cpu for tensor in sampler(5, create_generator()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@for_each_sampler
def test_sampling_does_not_synchronize_cuda(sampler):
    moved = create_benchmark(sampler).to("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert moved.train(5, create_generator()).query_x.is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_published_omniglot_has_20_groups_of_60_training_characters(real_data):
    data = Data(str(real_data / "omniglot28.npz"))
    benchmark = load_benchmark(TASKS["omniglot-published"], data)
    assert benchmark.description == "20-way 1-shot, fixed labels, 1200/100/323 classes"
    classes = benchmark.train.classes
    classes.rows = torch.arange(1200.0).repeat_interleave(20)
    batch = benchmark.train(1000, create_generator())
    characters_by_label = [batch.query_x[batch.query_y == label].unique() for label in range(20)]
    assert [len(characters) for characters in characters_by_label] == [60] * 20
    assert len(torch.cat(characters_by_label).unique()) == 1200
    parameters = benchmark.learner(benchmark.recipe).parameters()
    assert [len(kernel) for kernel in parameters if kernel.ndim == 4] == [64] * 4
