"""torch.func, torch.compile, and what a GPU needs."""

from collections import Counter

import pytest
import reference
import torch
from reference import OBJECTIVES
from torch import func, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mer_plugin import MutualExclusivenessRegularizer as MER

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def create_penalty_functions(objective):
    """Ours and the reference, as functions of the initialization."""
    updates, embeddings = torch.randn(4, 5).double(), torch.randn(4, 2).double()
    mer = MER(objective)

    def tasks(initial):
        return updates if objective == "relative" else (initial * updates).sin()

    return (
        lambda initial: mer(tasks(initial), embeddings, initial=initial),
        lambda initial: reference.compute_penalty(objective, tasks(initial), embeddings, initial),
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_func_transforms_agree_with_the_reference(objective):
    ours, expected = create_penalty_functions(objective)
    points = torch.randn(3, 5).double()
    gradients = torch.stack([func.grad(expected)(point) for point in points])
    assert_close(func.vmap(func.grad(ours))(points), gradients)
    assert_close(func.jvp(ours, (points[0],), (points[1],))[1], gradients[0] @ points[1])
    assert_close(
        func.hessian(ours)(points[0]), torch.autograd.functional.hessian(expected, points[0])
    )


@pytest.mark.parametrize(
    ("objective", "backend"),
    [
        *((name, "aot_eager") for name in OBJECTIVES),
        ("absolute", "inductor"),
        ("relative", "inductor"),
    ],
)
def test_penalty_compiles_as_one_graph(objective, backend):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    tasks = [{n: p * torch.rand_like(p) for n, p in model.named_parameters()} for _ in range(3)]
    embeddings = None if objective == "relative" else torch.randn(3, 2)
    mers = MER(objective), MER(objective)
    compiled = torch.compile(
        lambda: mers[1](tasks, embeddings, initial=model), fullgraph=True, backend=backend
    )
    values = mers[0](tasks, embeddings, initial=model), compiled()
    assert_close(*values)
    assert_close(
        *(torch.autograd.grad(v, model[1].weight, retain_graph=v is values[0]) for v in values)
    )
    assert mers[1].statistics == pytest.approx(mers[0].statistics)


def test_sampled_pairs_compile_and_use_their_generator():
    torch.compiler.reset()
    tasks = torch.randn(6, 4).requires_grad_()
    eager, other = (
        MER("distance", pairs=2, generator=torch.Generator().manual_seed(1)) for _ in "ab"
    )
    compiled = torch.compile(other, fullgraph=True, backend="aot_eager")
    assert_close([compiled(tasks) for _ in range(4)], [eager(tasks) for _ in range(4)])


def test_sampled_pairs_work_under_func_grad():
    tasks = torch.randn(6, 4).requires_grad_()
    eager, other = (
        MER("distance", pairs=2, generator=torch.Generator().manual_seed(1)) for _ in "ab"
    )
    assert_close(func.grad(other)(tasks), torch.autograd.grad(eager(tasks), tasks)[0])


class Kernels(TorchDispatchMode):
    """Counts the operators that would launch a kernel or wait for one."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator.namespace == "aten":
            self.counts[operator.__name__.partition(".")[0]] += 1
        return operator(*args, **(kwargs or {}))


def create_training_call(objective, count, sizes, device, **options):
    initial = [torch.ones(size, device=device, requires_grad=True) for size in sizes]
    tasks = [[torch.randn_like(p).requires_grad_() for p in initial] for _ in range(count)]
    embeddings = (
        None
        if objective == "relative" and not options.get("pairs")
        else torch.randn(count, 8, device=device)
    )
    inputs = initial if objective == "relative" else [p for task in tasks for p in task]
    mer = MER(objective, **options)
    return lambda: torch.autograd.grad(
        mer(tasks, embeddings, initial=initial), inputs, allow_unused=True
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("pairs", [None, 3])
def test_call_reads_no_value_from_the_device(objective, pairs):
    """A meta tensor has no values, so reading one would raise."""
    gradients = create_training_call(objective, 6, [(50, 40), (50,)], "meta", pairs=pairs)()
    assert gradients[0].shape == (50, 40)


def test_penalty_traces_with_fake_tensors():
    with FakeTensorMode():
        assert create_training_call("absolute", 6, [(50, 40)], "cpu")()[0].shape == (50, 40)


def test_past_2_to_the_31_elements_every_gradient_has_its_shape():
    assert create_training_call("absolute", 3, [(2**30,)], "meta")()[2].shape == (2**30,)


@pytest.mark.parametrize("objective", ["absolute", "relative"])
def test_kernels_do_not_grow_as_tasks_times_tensors(objective):
    def count_kernels(count, tensors):
        solver = str(tensors - 1) if objective == "relative" else None
        call = create_training_call(
            objective, count, [(1000, 1000)] * tensors, "meta", solver=solver
        )
        with Kernels() as counted:
            call()
        return counted.counts.total()

    assert count_kernels(256, 40) < 1.25 * count_kernels(64, 40)


@needs_cuda
@pytest.mark.parametrize("objective", ["absolute", "relative"])
def test_cuda_needs_no_sync_and_can_be_captured(objective):
    call = create_training_call(objective, 6, [(50, 40), (50,)], "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = call()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = call()
    graph.replay()
    assert_close(captured, expected)


@needs_cuda
def test_cuda_is_right_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of GPU memory")
    tasks = torch.zeros(2, 2**30 + 64, device="cuda", dtype=torch.bfloat16)
    tasks[1, -1], tasks[0, 0] = 3, 4
    penalty = MER("distance")(tasks.requires_grad_())
    (gradient,) = torch.autograd.grad(penalty, tasks)
    assert penalty.item() == pytest.approx(-5)
    assert gradient[1, -1].item() == pytest.approx(-0.6, abs=0.01)
