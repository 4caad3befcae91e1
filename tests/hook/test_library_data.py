import json
from importlib import import_module

import numpy as np
import pytest
import torch
from conftest import import_library
from torch.testing import assert_close

from mer_plugin import MutualExclusivenessRegularizer as MER
from mer_plugin.adapters import torchmeta as adapter


@pytest.fixture
def omniglot(tmp_path):
    """torchmeta's own Omniglot class, on files in its format. A pixel tells the character."""
    import_library("torchmeta")
    directory = tmp_path / "omniglot"
    directory.mkdir()
    names = [["images_background", "A", f"character{i}"] for i in range(11)]
    (directory / "vinyals_train_labels.json").write_text(json.dumps(names))
    with import_library("h5py").File(directory / "data.hdf5", "w") as file:
        for i, name in enumerate(names):
            file["/".join(name)] = np.full((6, 105, 105), i, np.uint8)
    helpers = import_module("torchmeta.datasets.helpers")
    return lambda **options: helpers.omniglot(
        tmp_path, 1, 3, test_shots=2, meta_train=True, **options
    )


def load_load_first_batch(dataset, **options):
    loader = import_module("torchmeta.utils.data").BatchMetaDataLoader(dataset, 8, **options)
    return next(iter(loader))


def test_torchmeta_loads_and_its_batches_give_embeddings(omniglot):
    batch = load_load_first_batch(omniglot())
    inputs = batch["train"][0]
    assert_close(adapter.task_embeddings(batch), inputs.mean(1).flatten(1))
    encoder = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 4))
    assert_close(adapter.task_embeddings(batch, encoder), encoder(inputs.mean(1)))
    assert MER()(torch.randn(8, 5).requires_grad_(), adapter.task_embeddings(batch)).isfinite()


def test_torchmeta_splits_load_in_a_plain_loader(omniglot):
    split = omniglot().sample_task()["test"]
    assert next(iter(torch.utils.data.DataLoader(split, 6)))[0].shape == (6, 1, 28, 28)


def test_regression_embeddings_include_the_targets():
    import_library("torchmeta")
    batch = load_load_first_batch(import_module("torchmeta.toy.helpers").sinusoid(5, num_tasks=20))
    assert_close(adapter.task_embeddings(batch), torch.cat(batch["train"], -1).mean(1))


@pytest.mark.parametrize("workers", [0, 1])
def test_torchmeta_labels_can_be_fixed(omniglot, workers):
    batch = load_load_first_batch(
        adapter.fix_labels(omniglot(class_augmentations=[])), num_workers=workers
    )
    for inputs, labels in batch.values():
        characters = (255 * inputs[:, :, 0, 14, 14]).round().long()
        assert torch.equal(labels, characters % 3)
        assert all(set(task.tolist()) == {0, 1, 2} for task in labels)
        assert len(characters.unique()) > 6


def test_learn2learn_labels_can_be_fixed():
    data = import_library("learn2learn").data
    from mer_plugin.adapters.learn2learn import FixedLabels, task_embedding

    classes = torch.arange(11).repeat(4)
    rows = torch.stack([classes, torch.arange(44)], 1).float()
    dataset = data.MetaDataset(torch.utils.data.TensorDataset(rows, classes))
    tasks = data.Taskset(dataset, [FixedLabels(dataset, ways=3, examples=2)])
    seen = set()
    for _ in range(50):
        inputs, labels = tasks.sample()
        assert labels.tolist() == [0, 0, 1, 1, 2, 2] == (inputs[:, 0] % 3).tolist()
        assert len(inputs[:, 1].unique()) == 6
        assert_close(task_embedding((inputs, labels)), inputs.mean(0))
        seen |= set(inputs[:, 0].tolist())
    assert len(seen) == 11
    with pytest.raises(ValueError, match="has 4 examples"):
        FixedLabels(dataset, 3, 5)
