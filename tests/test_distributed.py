"""Real gloo processes on loopback. Run as a script, this file is one rank."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from itertools import product
from unittest import mock

import networks
import pytest
import torch
import torch.distributed as dist
from networks import adapt, sample_episodes
from reference import OBJECTIVES
from torch.testing import assert_close

from mer_plugin import MERHook
from mer_plugin import MutualExclusivenessRegularizer as MER

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}


class MetaLearner(torch.nn.Module):
    """DDP averages the gradients of whatever its module's forward returns."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = networks.create_mlp().double()

    def forward(self, batch, mer, has_embeddings, uses_hook, scale):
        embeddings = [episode[0] if has_embeddings else None for episode in batch]
        losses, learners = zip(*(adapt(self.model, e, steps=1) for e in batch), strict=True)
        if uses_hook:
            return scale * sum(
                map(MERHook(self.model, len(batch), mer), losses, learners, embeddings)
            )
        return scale * sum(losses) + mer(
            learners, embeddings if has_embeddings else None, initial=self.model
        )


def check_gradients_match_one_process(splits):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    single_process_model, manually_averaged = MetaLearner(), MetaLearner()
    ddp = torch.nn.parallel.DistributedDataParallel(MetaLearner())
    configurations = [("relative", False, None), ("absolute", True, 2), ("relative", True, 2)]
    configurations += [(objective, True, None) for objective in OBJECTIVES]
    configurations += [(networks.load_documented_objective(), False, pairs) for pairs in (None, 2)]
    for sizes, (objective, has_embeddings, pairs), hooked, model in product(
        splits, configurations, [False, True], [ddp, manually_averaged]
    ):
        batch = sample_episodes(sum(sizes))
        local_batch = batch[sum(sizes[:rank]) :][: sizes[rank]]
        single_process_mer, distributed_mer = (
            MER(
                objective,
                pairs=pairs,
                generator=torch.Generator().manual_seed(seed),
                process_group=group,
            )
            for seed, group in ((0, None), (rank, dist.group.WORLD))
        )
        single_process_model.zero_grad(), model.zero_grad()
        expected = single_process_model(
            batch, single_process_mer, has_embeddings, hooked, 1 / len(batch)
        )
        loss = model(local_batch, distributed_mer, has_embeddings, hooked, world_size / len(batch))
        expected.backward(), loss.backward()
        averaged = [loss.detach()] + ([] if model is ddp else [p.grad for p in model.parameters()])
        for tensor in averaged:
            dist.all_reduce(tensor)
            tensor /= world_size
        actual, expected_tensors = (
            [v, *(p.grad for p in m.parameters())]
            for v, m in ((loss, model), (expected, single_process_model))
        )
        assert_close(actual, expected_tensors, rtol=0, atol=1e-10)
        assert distributed_mer.statistics == pytest.approx(single_process_mer.statistics)


def check_gate_opens_on_all_ranks():
    model = networks.create_regressor().double()
    single_process_mer, distributed_mer = MER(), MER(process_group=dist.group.WORLD)
    for step in range(40):
        generator = torch.Generator().manual_seed(step)
        tasks = [
            networks.perturb_parameters(model, 1e-4, generator)
            for _ in range(dist.get_world_size())
        ]
        assert_close(
            distributed_mer([tasks[dist.get_rank()]], initial=model),
            single_process_mer(tasks, initial=model),
        )
    assert distributed_mer.statistics["strength"] == 1


def check_overlap_matches_one_process():
    torch.manual_seed(0)
    rank, world_size, model = dist.get_rank(), dist.get_world_size(), networks.create_classifier()
    batch = networks.sample_class_episodes(world_size + 1)
    local_batch = batch[:2] if rank == 0 else [batch[rank + 1]]
    single_process_mer, direct, hooked = (
        MER(),
        *(MER(process_group=dist.group.WORLD) for _ in range(2)),
    )
    for _ in range(3):  # Later steps have every rank's earlier tasks in their memory.
        model[0].weight.data += 0.1
        model[2].weight.data *= 0.9
        expected = single_process_mer(
            [adapt(model, episode)[1] for episode in batch], initial=model
        )
        expected_tensors = list(torch.autograd.grad(expected, model.parameters()))
        for mer in direct, hooked:
            losses, learners = zip(*(adapt(model, episode) for episode in local_batch), strict=True)
            if mer is hooked:
                hook = MERHook(model, len(local_batch), mer)
                actual = (
                    sum(map(hook, [0 * loss for loss in losses], learners))
                    * world_size
                    / len(batch)
                )
            else:
                actual = mer(learners, initial=model)
            assert mer.statistics["penalty"] == pytest.approx(expected.item())
            gradients = [g / world_size for g in torch.autograd.grad(actual, model.parameters())]
            for gradient in gradients:
                dist.all_reduce(gradient)
            assert_close(gradients, expected_tensors)


def check_traffic_is_independent_of_task_count():
    mer, initial = MER(process_group=dist.group.WORLD), torch.ones(100, requires_grad=True)
    for task_count in 1, 50:
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
            mock.patch.object(dist, "all_gather") as gather,
        ):
            mer(torch.randn(task_count, 100), initial=initial).backward()
        assert sum(call.args[0].numel() for call in reduce.call_args_list) == 102
        gather.assert_not_called()


def check_rank_exit_raises_within_timeout():
    dist.barrier()
    if dist.get_rank() == 0:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        MER(process_group=dist.group.WORLD)(
            torch.randn(2, 3), initial=torch.ones(3, requires_grad=True)
        )
    assert time.monotonic() - start < 90


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_match_one_process_and_detect_an_exit(world_size, tmp_path):
    command = [sys.executable, __file__, str(tmp_path / "store_path"), str(world_size)]
    environment = os.environ | LOOPBACK_VARIABLES
    processes = [
        subprocess.Popen([*command, str(rank)], env=environment) for rank in range(world_size)
    ]
    try:
        assert [process.wait(240) for process in processes] == [0] * world_size
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("layout", ["transposed", "on the CPU"])
def test_collectives_get_contiguous_tensors_on_the_device_of_the_tasks(layout, device, tmp_path):
    """NCCL rejects any other tensor, and gloo does not."""
    tasks, embeddings = torch.randn(4, 32).to(device).requires_grad_(), torch.randn(6, 4).T
    embeddings = embeddings.to(device) if layout == "transposed" else embeddings.contiguous()
    backend = "nccl" if device == "cuda" else "gloo"
    with mock.patch.dict(os.environ, LOOPBACK_VARIABLES):
        dist.init_process_group(backend, (tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
        try:
            with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
                penalty = MER("absolute", process_group=dist.group.WORLD)(tasks, embeddings)
            assert_close(penalty, MER("absolute")(tasks, embeddings))
        finally:
            dist.destroy_process_group()
    sent = [call.args[1] for call in gather.call_args_list]
    assert sent and all(t.is_contiguous() and t.device == tasks.device for t in sent)


if __name__ == "__main__":
    store_path, world_size, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    mer_before_init = MER(process_group=dist.group.WORLD)
    dist.init_process_group("gloo", f"file://{store_path}", timedelta(seconds=60), world_size, rank)
    with pytest.raises(RuntimeError, match="before init_process_group"):
        mer_before_init(torch.eye(3), initial=torch.ones(3, requires_grad=True))
    check_gradients_match_one_process([[1] * world_size, [3, 1, 2][:world_size]])
    check_gate_opens_on_all_ranks()
    check_overlap_matches_one_process()
    check_traffic_is_independent_of_task_count()
    check_rank_exit_raises_within_timeout()
    os._exit(0)
