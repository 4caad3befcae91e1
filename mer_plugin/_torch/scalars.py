"""Read a scalar of the device without a synchronization."""

import torch
from torch import Tensor

from mer_plugin._torch.modes import has_values, is_capturing, is_traced


class HostScalar:
    """The last float32 scalar that has arrived from the device. On CUDA it may be out of date.

    It is 0 until one arrives, in a copy, and in code that is traced or captured for replay.
    """

    def __init__(self) -> None:
        self._buffers: dict[torch.device, Tensor] = {}  # Holds one, by the device that writes it.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HostScalar, ()

    def start_copy(self, value: Tensor) -> None:
        if not has_values(value) or is_capturing():
            return
        if value.device not in self._buffers:
            buffer = torch.zeros((), dtype=torch.float32, device="cpu", pin_memory=value.is_cuda)
            self._buffers = {value.device: buffer}
        self._buffers[value.device].copy_(value.float(), non_blocking=value.is_cuda)

    def get_value(self) -> float:
        if is_traced() or not self._buffers or is_capturing():
            return 0.0
        [buffer] = self._buffers.values()
        return float(buffer)
