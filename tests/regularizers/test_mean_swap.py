"""`mean-swap` moves what identifies a task, and nothing else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mer_plugin import create_regularizer

EXAMPLE_COUNT = 16


def swap_means(inputs, batched=True, name="mean-swap"):
    """Return `[tasks, examples, ...]` transformed in batches of 8, or task by task."""
    regularizer, outputs = create_regularizer(name), []
    for x in inputs.split(8) if batched else inputs:
        support, query = x.split([6, EXAMPLE_COUNT - 6], int(batched))
        episode = regularizer.transform_episode(support, None, query, None, batched=batched)
        outputs.append(torch.cat(episode[::2], int(batched)).view(-1, *inputs.shape[1:]))
    return torch.cat(outputs)


@settings(max_examples=10)
@given(st.integers(3, 40), st.booleans(), st.sampled_from([1e-3, 1, 1e3]), st.integers(0, 99))
def test_rotated_cue_is_swapped_and_other_directions_stay(feature_count, batched, unit, seed):
    torch.manual_seed(seed)
    latents = torch.randn(512, EXAMPLE_COUNT, feature_count)
    latents[..., 0] = torch.randn(512, 1) + 0.1 * latents[..., 0]
    rotation = torch.linalg.qr(torch.randn(feature_count, feature_count)).Q
    swapped = swap_means(unit * (latents @ rotation + 5), batched) / unit - 5
    before, after = latents[256:], (swapped @ rotation.T)[256:]
    cues = torch.stack([before[..., 0].mean(1), after[..., 0].mean(1)])
    assert torch.corrcoef(cues)[0, 1].abs() < 0.25
    assert cues[1].std() == pytest.approx(1, abs=0.25)
    assert (after - before)[..., 1:].std() < 0.2
    assert (after - before).std(1).max() < 1e-3, "all examples of a task get one shift"


def test_one_hot_cue_becomes_that_of_another_task():
    cues = torch.eye(20)[torch.randint(20, (600,))][:, None].expand(-1, EXAMPLE_COUNT, -1)
    inputs = torch.cat([5 * torch.rand(600, EXAMPLE_COUNT, 1), cues, 0 * cues], 2)
    swapped = swap_means(inputs)[300:, 0, 1:21]
    assert (swapped - swapped.round()).abs().max() < 0.02
    assert (swapped.argmax(1) == cues[300:, 0].argmax(1)).float().mean() < 0.12


def test_inputs_without_a_cue_stay_nearly_unchanged():
    inputs = torch.randn(400, EXAMPLE_COUNT, 3, 8, 8)
    assert (swap_means(inputs) - inputs)[256:].std() < 0.05


def test_one_repeated_task_stays_unchanged():
    inputs = torch.randn(EXAMPLE_COUNT, 40).expand(80, -1, -1)
    assert torch.equal(swap_means(inputs, batched=False), inputs)


def test_state_grows_linearly_with_the_feature_count():
    sizes = []
    for feature_count in 1_000, 10_000:
        regularizer, x = create_regularizer("mean-swap"), torch.randn(16, 2, feature_count)
        x[..., -1] = torch.arange(16)[:, None]
        support, *_ = regularizer.transform_episode(x, None, x, None, batched=True)
        assert not torch.allclose(support[..., -1], x[..., -1], atol=0.5)
        sizes.append(sum(tensor.numel() for tensor in regularizer.state_dict().values()))
    assert sizes[1] < 10 * sizes[0]


def test_non_finite_input_does_not_reach_other_tasks():
    inputs = torch.randn(80, EXAMPLE_COUNT, 4) + torch.randn(80, 1, 4)
    inputs[3, 0, 0], inputs[20, 0, 1] = torch.nan, torch.inf
    assert torch.equal(swap_means(inputs).isfinite(), inputs.isfinite())


def test_token_embeddings_of_varying_length_keep_their_gradient():
    regularizer = create_regularizer("mean-swap:feature_dims=1")
    for length in range(1, 30):
        support_x = (torch.randn(4, length, 8) + 5 * torch.randn(8)).requires_grad_()
        query_x = support_x.detach().repeat(1, 2, 1)
        swapped, *_ = regularizer.transform_episode(support_x, None, query_x, None)
    swapped.sum().backward()
    assert (support_x.grad == 1).all() and not torch.allclose(swapped, support_x, atol=0.5)


def test_state_that_was_created_in_inference_mode_can_be_updated():
    regularizer, x = create_regularizer("mean-swap"), torch.randn(20, 4, 3)
    with torch.inference_mode():
        regularizer.transform_episode(x, None, x, None, batched=True)
    assert regularizer.transform_episode(x, None, x, None, batched=True)[0].isfinite().all()


@pytest.mark.parametrize("inputs", [torch.ones(4, 3).long(), {"input_ids": torch.ones(4, 3)}])
def test_inputs_that_are_not_floats_raise(inputs):
    with pytest.raises(TypeError, match="Apply it to embeddings"):
        create_regularizer("mean-swap").transform_episode(inputs, None, inputs, None)


def test_changed_feature_count_raises():
    regularizer, x = create_regularizer("mean-swap"), torch.randn(4, 5, 3)
    regularizer.transform_episode(x, None, x, None, batched=True)
    with pytest.raises(ValueError, match="batched=True"):
        regularizer.transform_episode(x, None, x, None)
