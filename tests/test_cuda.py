"""The penalty and the hook on a GPU. What needs no GPU also runs on the CPU."""

import copy

import networks
import pytest
import torch
from torch.testing import assert_close

from mer_plugin import MERHook, MutualExclusivenessRegularizer
from mer_plugin._hook import backward_tracker

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
both_styles = pytest.mark.parametrize("style", ["each", "once"])
every_problem = pytest.mark.parametrize(
    ("output_count", "task_count"), [(4, 3), (1, 3), (4, 1)], ids=["classes", "targets", "single"]
)
WARMUP_SEEDS = range(100, 108)  # They fill the buffer of single tasks.


class Run:
    """MAML in float64. `style` is "direct", or a hook's backward for "each" task or "once"."""

    def __init__(self, device, style, output_count=4, task_count=3, optimizer=torch.optim.SGD):
        torch.manual_seed(0)
        self.device, self.style, self.task_count = device, style, task_count
        self.model = networks.create_classifier(output_count).to(device)
        self.optimizer = optimizer(self.model.parameters(), 0.02, fused=True)
        self.regularizer = MutualExclusivenessRegularizer()
        self.hook = MERHook(self.model, task_count, self.regularizer)

    def create_batch(self, seed, task_count=None):
        count = task_count or self.task_count
        episodes = networks.sample_class_episodes(count, seed)
        if self.model[-1].out_features == 1:
            episodes = [[x, y[:, :1]] * 2 for x, y, *_ in networks.sample_episodes(count, seed)]
        return [[part.to(self.device) for part in episode] for episode in episodes]

    def compute_losses(self, batch):
        return (self.hook(*networks.adapt(self.model, episode, steps=1)) for episode in batch)

    def backpropagate(self, batch):
        if self.style == "direct":
            losses, learners = zip(*(networks.adapt(self.model, e, 1) for e in batch), strict=True)
            (sum(losses) + self.regularizer(learners, initial=self.model)).backward()
        else:
            losses = self.compute_losses(batch)
            for loss in losses if self.style == "each" else [sum(losses)]:
                loss.backward()

    def run_step(self, batch):
        self.optimizer.zero_grad()
        self.backpropagate(batch)
        self.optimizer.step()

    def train(self, seeds, run_step=None):
        """Return the final parameters and state, on the CPU."""
        for seed in seeds:
            (run_step or self.run_step)(self.create_batch(seed))
        state = self.model.state_dict() | self.hook.state_dict()
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def capture_step(self):
        """Warm up, and return a function that replays `run_step` as a CUDA graph."""
        stream, graph, inputs = torch.cuda.Stream(), torch.cuda.CUDAGraph(), self.create_batch(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self.train(WARMUP_SEEDS)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            self.run_step(inputs)

        def replay_step(batch):
            for targets, sources in zip(inputs, batch, strict=True):
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source)
            graph.replay()

        return replay_step


def assert_same_result(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def asynchronous_device(device, monkeypatch):
    """`device`, which the hook treats like a GPU even if it is the CPU."""
    monkeypatch.setattr(backward_tracker._ParameterMonitor, "is_free_to_read", False)
    return device


@both_styles
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("full_batch_count", [0, 2])
def test_short_batch_with_fused_optimizer_raises_recoverable_error(
    asynchronous_device, style, optimizer, full_batch_count
):
    run = Run(asynchronous_device, style, optimizer=optimizer)
    run.train(range(full_batch_count))
    run.run_step(run.create_batch(5, task_count=2))
    with pytest.raises(RuntimeError, match=r"updated after task 2.*mer\.tasks"):
        run.run_step(run.create_batch(6))
    assert all(tensor.isfinite().all() for tensor in run.train(range(2)).values())


@both_styles
def test_validation_tasks_before_fused_step_have_no_effect(asynchronous_device, style):
    run = Run(asynchronous_device, style, optimizer=torch.optim.Adam)

    def run_step(batch):
        run.optimizer.zero_grad()
        run.backpropagate(batch)
        list(run.compute_losses(run.create_batch(9, task_count=2)))
        run.optimizer.step()

    expected = Run("cpu", style, optimizer=torch.optim.Adam).train(range(3))
    assert_same_result(run.train(range(3), run_step), expected)


def test_update_that_changes_no_version_or_gradient_raises_at_a_later_task(asynchronous_device):
    run = Run(asynchronous_device, "each")

    def add_tasks(task_count):
        for loss in run.compute_losses(run.create_batch(0, task_count)):
            torch.autograd.grad(loss, run.model.parameters())
            loss.item()

    add_tasks(5)
    run.model[-1].bias.data += 0.1
    with pytest.raises(RuntimeError, match=r"recently updated.*mer\.tasks"):
        add_tasks(2)
    add_tasks(6)


@every_problem
def test_state_keeps_its_addresses_through_training_and_loading(device, output_count, task_count):
    run = Run(device, "each", output_count, task_count)

    def get_addresses():
        return {k: v.data_ptr() for k, v in run.regularizer.state_dict(keep_vars=True).items()}

    state = {key: value for key, value in run.train(WARMUP_SEEDS).items() if key in get_addresses()}
    expected = get_addresses()
    run.train(range(2))
    run.regularizer.load_state_dict(state)
    assert get_addresses() == expected
    assert_close(run.regularizer.state_dict(), state, check_device=False)


def test_hook_stops_reading_the_backbone_once_the_gate_is_open(device):
    model = networks.create_regressor().to(device)
    hook = MERHook(model, 2, solver="2")
    for step in range(30):
        first, second = (networks.perturb_parameters(model, 1e-4) for _ in range(2))
        if step == 29:
            del second["0.weight"]
        sum(hook(task["2.bias"].sum(), task) for task in (first, second)).backward()
        strength = hook.statistics["strength"]
    assert strength == 1


@needs_cuda
@every_problem
@pytest.mark.parametrize("style", ["direct", "each", "once"])
def test_step_matches_cpu_and_does_not_synchronize(style, output_count, task_count):
    run = Run("cuda", style, output_count, task_count)
    run.train(range(2))
    batches = [run.create_batch(seed) for seed in range(2, 13)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            run.run_step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_result(run.train([]), Run("cpu", style, output_count, task_count).train(range(13)))


@needs_cuda
@every_problem
@pytest.mark.parametrize("style", ["direct", "each", "once"])
def test_cuda_graph_replays_steps_and_uses_loaded_state(style, output_count, task_count):
    run = Run("cuda", style, output_count, task_count)
    replay_step, modules = run.capture_step(), torch.nn.ModuleList([run.model, run.regularizer])
    state = copy.deepcopy(modules.state_dict())
    run.train([50, 51], replay_step)
    modules.load_state_dict(state)
    run.hook.reset()
    expected = Run("cpu", style, output_count, task_count).train([*WARMUP_SEEDS, *range(4)])
    assert_same_result(run.train(range(4), replay_step), expected)


@needs_cuda
@pytest.mark.parametrize("output_count", [4, 1])
def test_reduce_overhead_keeps_state_that_it_created(output_count):
    run, reference = (Run(device, "direct", output_count) for device in ("cuda", "cpu"))
    run.regularizer.solver = reference.regularizer.solver = "2"
    run.regularizer.compile(mode="reduce-overhead")

    def run_step(batch):
        torch.compiler.cudagraph_mark_step_begin()
        run.run_step(batch)

    assert_same_result(run.train(range(6), run_step), reference.train(range(6)))
