"""`tune` in two real gloo processes on loopback. Run as a script, this file is one rank."""

import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mer_plugin import tune

run_search = partial(tune, maximize=False, progress=False)


def gather(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def check_ranks_prune_and_resume_together(rank, directory):
    def train(scores):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for _ in range(12):
            model(torch.ones(1)).backward()  # This hangs unless both ranks stop together.
            yield scores[rank]

    # Each rank alone would select another candidate. Only rank 0 can see the checkpoint.
    options = {"candidates": {"mean": (2, 2), "first": (0, 8), "second": (6, 0)}}
    options["checkpoint_path"] = path = directory / f"{rank}.pt"
    trial = run_search(train, **options)
    assert [run.status for run in trial.runs] == ["finished", "pruned", "pruned"]
    assert gather(trial.state_dict()) == 2 * [trial.state_dict()] and path.exists() == (rank == 0)
    assert run_search(pytest.fail, **options).runs == trial.runs


def check_ranks_keep_the_relation_of_their_seeds(rank):
    def train(_):
        yield 0
        return torch.rand(()).item()

    for seed, distinct_count in (5, 1), (5 + rank, 2):
        torch.manual_seed(seed)
        trial = run_search(train, candidates={"a": 0}, seeds=[3])
        assert len(set(gather(trial.best_result))) == distinct_count


def test_ranks_take_the_same_decisions(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, __file__, str(tmp_path)]
    processes = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{directory}/store", timedelta(seconds=120), 2, rank)
    torch.manual_seed(rank)
    check_ranks_prune_and_resume_together(rank, directory)
    check_ranks_keep_the_relation_of_their_seeds(rank)
    with pytest.raises(RuntimeError, match="same number of scores on every rank"):
        run_search(iter, candidates={"a": range(2 + rank)})
    dist.destroy_process_group()
