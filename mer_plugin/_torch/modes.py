"""Tracing, transforms and devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn.utils.stateless import _reparametrize_module


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_transformed()


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def expects_gradient() -> bool:
    return torch.is_grad_enabled() and not is_transformed()


def disable_transforms() -> AbstractContextManager[Any]:
    return nullcontext() if torch.compiler.is_compiling() else torch._C._DisableFuncTorch()


def _is_shape_only(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def has_values(tensor: Tensor) -> bool:
    """Whether `tensor` can be read, which a traced, fake, meta or batched one cannot."""
    if is_traced() or _is_shape_only(tensor):
        return False
    return not torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_on_host(tensor: Tensor) -> bool:
    """Whether `tensor` can be read without a synchronization."""
    return tensor.is_cpu and has_values(tensor)


def unwrap_for_storage(tensor: Tensor) -> Tensor | None:
    """`tensor` as it can outlive the call; None if it has no value, or under `vmap` several."""
    if torch.compiler.is_compiling():
        return tensor
    unwrapped = tensor
    while torch._C._functorch.is_functorch_wrapped_tensor(unwrapped):
        unwrapped = torch._C._functorch.get_unwrapped(unwrapped)
    return None if unwrapped.ndim > tensor.ndim or _is_shape_only(unwrapped) else unwrapped


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def get_accumulation_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def has_ieee_float32_matmul(device: torch.device) -> bool:
    """Whether float32 matrix products are really float32, not TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`. Only CUDA copies it safely without blocking; MPS does not."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def copy_values(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return copies without graphs, on a GPU with one kernel."""
    with torch.no_grad():
        if next(iter(tensors.values())).is_cpu:  # There, separate clones take a third of the time.
            return {name: tensor.clone() for name, tensor in tensors.items()}
        return dict(zip(tensors, torch._foreach_mul(list(tensors.values()), 1), strict=True))


def substitute_parameters(
    module: nn.Module, tensors: dict[str, Tensor]
) -> AbstractContextManager[Any]:
    """Put `tensors` into `module` for the duration of a block, as `functional_call` does."""
    return _reparametrize_module(module, tensors)
