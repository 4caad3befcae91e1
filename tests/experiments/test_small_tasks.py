import pytest
import torch
from torch.testing import assert_close

from mer_plugin.experiments.data.samplers import Groups, SharedLabels
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.methods.registry import Method
from mer_plugin.experiments.models.learners import compute_task_losses
from mer_plugin.experiments.run.trainer import Trainer
from mer_plugin.experiments.suites import TASKS, small
from mer_plugin.experiments.suites.benchmark import Data, load_benchmark


@pytest.mark.parametrize(("name", "file"), small.FILES.items())
def test_training_lowers_loss_on_training_tasks(name, file, real_data):
    benchmark = small.TASKS[name](Data(file and str(real_data / file)))
    trainer = Trainer(benchmark, Method(("plain",)), 0)
    batch = benchmark.train(50, torch.Generator().manual_seed(1))
    initial_loss = compute_task_losses(trainer.predict(batch, 1), batch.query_y).mean()
    for _ in range(30):
        trainer.step()
    assert compute_task_losses(trainer.predict(batch, 1), batch.query_y).mean() < initial_loss
    assert trainer.optimizer.param_groups[0]["lr"] == benchmark.recipe.outer_rate


@pytest.mark.parametrize("name", ["clinc150", "speakers"])
def test_splits_share_no_example(name, real_data):
    benchmark = small.TASKS[name](Data(str(real_data / small.FILES[name])))
    splits = [
        split.classes.rows for split in (benchmark.train, benchmark.validation, benchmark.test)
    ]
    assert len(torch.cat(splits).unique(dim=0)) == sum(len(split.unique(dim=0)) for split in splits)


def test_shared_label_episode_has_classes_of_one_task():
    class_indices = torch.arange(12.0).view(12, 1, 1).expand(-1, 4, 1)
    batch = SharedLabels(Groups(class_indices), 3, 2, 1)(50, torch.Generator().manual_seed(0))
    classes = torch.cat([batch.support_x, batch.query_x], 1).long()[..., 0]
    assert torch.equal(classes % 3, torch.cat([batch.support_y, batch.query_y], 1))
    assert (classes // 3 == classes[:, :1] // 3).all()
    assert len((classes // 3).unique()) == 4


def test_loss_of_multiple_outputs_is_mean_squared_error():
    output, targets = torch.randn(2, 4, 5, 3)
    assert_close(compute_task_losses(output, targets), ((output - targets) ** 2).flatten(1).mean(1))


def test_error_names_expected_file_if_data_is_missing_or_wrong(real_data):
    for data in Data(), Data(str(real_data / "omniglot28.npz")):
        with pytest.raises(InputError, match=r"Pass tox21\.npz with --data"):
            small.TASKS["tox21"](data)


def test_second_split_holds_out_training_classes_of_first():
    first, second = (Data(split_index=turn).split(range(150), 25, 45) for turn in (0, 1))
    assert [len(split) for split in second] == [80, 25, 45]
    assert sorted(item for split in second for item in split) == list(range(150))
    assert {*second[1], *second[2]} <= set(first[0])


def test_split_option_raises_for_generated_task():
    with pytest.raises(InputError, match="does not use --split"):
        load_benchmark(TASKS["sinusoid"], Data(split_index=1))
