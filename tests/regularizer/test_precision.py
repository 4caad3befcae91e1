import weakref

import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from mer_plugin import MutualExclusivenessRegularizer as MER
from mer_plugin._geometry import chunks
from mer_plugin._torch import modes


def draw_noise(task_count, size):
    return torch.randn(task_count, size, dtype=torch.float64)


def create_near_identical(task_count, size):
    return draw_noise(1, size) + 1e-5 * draw_noise(task_count, size)


def create_clusters(task_count, size):
    return draw_noise(3, size)[torch.arange(task_count) % 3] + 1e-6 * draw_noise(task_count, size)


def create_nested_clusters(task_count, size):
    return (
        create_clusters(task_count, size) + 1e-3 * draw_noise(2, size)[torch.arange(task_count) % 2]
    )


def create_outlier_first(task_count, size):
    return torch.cat([1e6 * draw_noise(1, size), create_nested_clusters(task_count - 1, size)])


def create_outlier_last(task_count, size):
    return create_outlier_first(task_count, size).flip(0)


def create_sparse_differences(task_count, size):
    tasks = draw_noise(2, size)[torch.arange(task_count) % 2]
    tasks[torch.arange(task_count), torch.randperm(size)[:task_count]] += 1e-4
    return tasks


def create_converging(task_count, size):
    return (-0.7) ** torch.arange(task_count, dtype=torch.float64)[:, None] * draw_noise(1, size)


def create_tiny(task_count, size):
    return 1e-25 * create_near_identical(task_count, size)


def create_huge(task_count, size):
    return 1e25 * create_near_identical(task_count, size)


HARD_CASES = [
    create_near_identical,
    create_clusters,
    create_nested_clusters,
    create_outlier_first,
    create_outlier_last,
]
HARD_CASES += [create_sparse_differences, create_converging, create_tiny, create_huge]


class OperatorRecorder(TorchDispatchMode):
    """Counts operators other than views, and the bytes of the storages that they allocate."""

    def __init__(self):
        super().__init__()
        self.operator_count, self.peak_bytes, self.storages = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.operator_count += 1
            if isinstance(result, torch.Tensor):
                self.storages.add(result.untyped_storage())
            self.peak_bytes = max(self.peak_bytes, sum(s.nbytes() for s in self.storages))
        return result


def assert_matches_float64(tasks, wrap=lambda function: function, tolerance=1e-4):
    """With the tasks as their own embeddings, every pair counts alike, the closest ones too."""
    embeddings = tasks.double() * (1 + 1e-9 * torch.rand(tasks.shape[1], device=tasks.device))
    for objective, form in ("distance", lambda rows: rows), ("ratio", list):
        inputs, exact = tasks.clone().requires_grad_(), tasks.double().requires_grad_()
        actual = wrap(MER(objective))(form(inputs), embeddings)
        expected = reference.compute_penalty(objective, exact, embeddings)
        assert reference.compute_relative_error(actual.detach(), expected.detach()) < 1e-4
        (gradient,), (expected_gradient,) = (
            torch.autograd.grad(actual, inputs),
            torch.autograd.grad(expected, exact),
        )
        assert reference.compute_relative_error(gradient, expected_gradient) < tolerance


@pytest.mark.parametrize("create_tasks", HARD_CASES)
@pytest.mark.parametrize("autocast", [False, True])
def test_hard_cases_are_within_1e_4_of_float64(create_tasks, autocast, device):
    with torch.autocast(device, torch.bfloat16, autocast):
        assert_matches_float64(create_tasks(28, 3000).float().to(device))


@pytest.mark.parametrize("create_tasks", [create_near_identical, create_outlier_first])
@pytest.mark.parametrize("small_input_bytes", [0, 2**26], ids=["many chunks", "one chunk"])
def test_large_inputs_match_float64(create_tasks, small_input_bytes, device, monkeypatch):
    monkeypatch.setattr(chunks, "_SMALL_INPUT_BYTES", small_input_bytes)
    assert_matches_float64(create_tasks(7, 150_001).float().to(device))


@pytest.mark.parametrize("task_count", [2, 8, 12, 40, 67])
@pytest.mark.parametrize("stacked", [False, True])
def test_wide_narrow_and_strided_tensors_together_match_float64(task_count, stacked):
    shapes = [(33_000,), (5, 3), (200, 170), ()]
    columns = [(torch.randn(shape) + 1e-5 * torch.randn(task_count, *shape)) for shape in shapes]
    columns[2] = columns[2].mT
    columns = [column.requires_grad_() for column in columns]
    rows = list(zip(*columns, strict=True))
    actual = MER("distance")({f"p{i}": c for i, c in enumerate(columns)} if stacked else rows)
    expected = -torch.pdist(
        torch.cat([c.reshape(task_count, -1) for c in columns], 1).double()
    ).mean()
    assert reference.compute_relative_error(actual.detach(), expected.detach()) < 1e-5
    for pair in zip(*(torch.autograd.grad(v, columns) for v in (actual, expected)), strict=True):
        assert reference.compute_relative_error(*pair) < 1e-4


@pytest.fixture
def device_path(monkeypatch):
    """Make CPU tensors take the branches of a GPU."""
    monkeypatch.setattr(modes, "is_on_host", lambda _: False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)


@pytest.mark.parametrize("create_tasks", HARD_CASES)
def test_device_path_matches_float64_on_hard_cases(create_tasks, device_path):
    assert_matches_float64(create_tasks(12, 3000).float())


@pytest.mark.parametrize("shapes", [[(2**22,)], [(2**19,)] * 6 + [(2**17, 3)] * 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_peak_memory_is_within_ten_percent_of_the_gradients(shapes, dtype, device):
    """A meta tensor takes the branches of a GPU, and has a size without using memory."""
    device, task_count = "meta" if device == "cpu" else device, 32 // dtype.itemsize
    tasks = [
        [torch.randn(s, dtype=dtype, device=device) for s in shapes] for _ in range(task_count)
    ]
    tensors = [tensor.requires_grad_() for task in tasks for tensor in task]
    with OperatorRecorder() as recorder:
        torch.autograd.grad(MER("distance")(tasks), tensors)
    assert 1 <= recorder.peak_bytes / sum(tensor.nbytes for tensor in tensors) <= 1.1


@pytest.mark.parametrize("task_count", [2, 10, 32])
def test_device_path_of_absolute_dispatches_at_most_60_operators(task_count):
    shapes = [(64, 64, 3, 3)] * 3 + [(64,)] * 11
    tasks = [[torch.empty(s, device="meta") for s in shapes] for _ in range(task_count)]
    tensors = [tensor.requires_grad_() for task in tasks for tensor in task]
    embeddings = torch.empty(task_count, 64, device="meta")
    with OperatorRecorder() as recorder:
        torch.autograd.grad(MER("absolute")(tasks, embeddings), tensors)
    assert recorder.operator_count <= 60


def test_a_large_input_is_not_copied():
    tasks, saved = torch.randn(4, 2**22, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        MER("distance")(tasks)
    assert sum(t.numel() for t in saved if t.data_ptr() != tasks.data_ptr()) < 100


@pytest.mark.parametrize("create_tasks", HARD_CASES)
def test_relative_matches_float64_on_hard_cases(create_tasks, device):
    tasks = create_tasks(28, 3000).float().to(device)
    initial, exact = tasks[1].clone().requires_grad_(), tasks[1].double().requires_grad_()
    mer = MER()
    with torch.autocast(device, torch.bfloat16):
        actual = mer(tasks, initial=initial)
    rms_distance = torch.pdist(tasks.double()).square().mean().sqrt()
    assert mer.statistics["parameter_distance"] == pytest.approx(float(rms_distance), 1e-6, 0)
    expected = reference.compute_penalty("relative", tasks, None, exact)
    assert actual.item() == pytest.approx(expected.item(), 1e-4)
    assert (
        reference.compute_relative_error(
            *torch.autograd.grad(actual, initial), *torch.autograd.grad(expected, exact)
        )
        < 1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_accurate_to_its_own_rounding(dtype, device):
    tasks = (draw_noise(1, 3000) + 0.05 * draw_noise(6, 3000)).to(device, dtype)
    assert_matches_float64(tasks, tolerance=4 * torch.finfo(dtype).eps)


def test_reduced_matmul_precision_does_not_affect_the_distances(device):
    torch.set_float32_matmul_precision("medium")
    try:
        assert_matches_float64(create_clusters(9, 3000).float().to(device))
    finally:
        torch.set_float32_matmul_precision("highest")


@given(st.lists(st.lists(st.integers(0, 300), max_size=2), min_size=1, max_size=5), st.booleans())
def test_any_mix_of_shapes_gets_each_tensor_its_own_gradient(shapes, stacked):
    columns = [torch.randn(6, *shape).requires_grad_() for shape in [*shapes, [2]]]
    rows = list(zip(*columns, strict=True))
    actual = MER("distance")({f"p{i}": c for i, c in enumerate(columns)} if stacked else rows)
    expected = reference.compute_penalty(
        "distance", [reference.flatten_tensors(row) for row in rows]
    )
    torch.testing.assert_close(*(torch.autograd.grad(v, columns) for v in (actual, expected)))


def test_identical_tasks_have_distance_and_gradient_zero():
    tasks = torch.randn(1, 3000).repeat(4, 1).requires_grad_()
    penalty = MER("distance")(tasks)
    assert penalty == 0
    assert not torch.autograd.grad(penalty, tasks)[0].any()


@pytest.mark.parametrize("create_tasks", [create_clusters, create_outlier_first, create_huge])
def test_compiled_call_matches_float64(create_tasks):
    def compile_regularizer(mer):
        torch.compiler.reset()
        return torch.compile(mer, fullgraph=True, backend="aot_eager")

    assert_matches_float64(create_tasks(9, 3000).float(), compile_regularizer)
