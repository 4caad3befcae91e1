"""Networks that run a whole batch of tasks at once, each task with its own parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mer_plugin.experiments.models.kernels import batch_norm, conv3x3

Parameters = Mapping[str, Tensor]
Edit = Callable[[int, Tensor], Tensor]
"""Takes the index of a backbone block and its input, and returns the input to use."""
PARTS = ("encoder", "solver", "head")


class Dense(nn.Linear):
    """A linear layer on `[tasks, examples, features]`."""

    def __init__(self, in_size: int, out_size: int, *, relu: bool = True) -> None:
        super().__init__(in_size, out_size)
        self.relu = relu

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:  # type: ignore[override]
        y = torch.baddbmm(bias.unsqueeze(1), x, weight.mT)
        return y.relu_() if self.relu else y


class Conv(nn.Module):
    """Convolution, pooling, batch norm and ReLU on `[tasks, examples, height, width, channels]`.

    Tasks become convolution groups, so batch-norm statistics stay within a task.
    """

    def __init__(
        self,
        in_size: int,
        out_size: int,
        stride: int,
        *,
        norm: bool = True,
        pool: bool = False,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.weight = nn.Conv2d(in_size, out_size, 3).weight
        self.bias = nn.Parameter(torch.zeros(out_size))
        if norm:
            self.gain = nn.Parameter(torch.ones(out_size))
        self.stride, self.pool, self.relu = stride, pool, relu

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor | None = None
    ) -> Tensor:
        task_count, groups = len(x), x.shape[-1] // weight.shape[2]
        x = x.permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)
        x = conv3x3(x, weight.flatten(0, 1), self.stride, task_count * groups)
        if self.pool:
            x = F.max_pool2d(x, 2, ceil_mode=True)
        if gain is None:
            x = x + bias.reshape(-1, 1, 1)
        else:
            x = batch_norm(x, gain.flatten(), bias.flatten())
        x = x.relu_() if self.relu else x
        return torch.unflatten(x, 1, (task_count, -1)).permute(1, 0, 3, 4, 2)


class FrozenNorm(nn.Module):
    """Keras's batch norm outside training mode, then ReLU. It is learned, but not adapted."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.gain / 1.001**0.5).relu_()


class SpatialMean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class Network(nn.Module):
    """An encoder, a solver and a linear head. Parameters come stacked, `[tasks, ...]`."""

    def __init__(
        self, encoder: Sequence[nn.Module], solver: Sequence[nn.Module], head: Dense
    ) -> None:
        super().__init__()
        self.encoder, self.solver, self.head = nn.Sequential(*encoder), nn.Sequential(*solver), head
        self._layers: list[tuple[str, nn.Module, list[str], int | None]] = []
        self.block_count = 0
        for prefix, layer in self.named_modules():
            if isinstance(layer, Dense | Conv):
                names = [name for name, _ in layer.named_parameters(prefix)]
                block_index = None if layer is head else self.block_count
                self._layers.append((prefix, layer, names, block_index))
                self.block_count += layer is not head
            elif isinstance(layer, nn.Flatten | SpatialMean | FrozenNorm):
                self._layers.append((prefix, layer, [], None))

    def get_adaptable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: self.get_parameter(name) for _, _, names, _ in self._layers for name in names}

    def forward(
        self,
        x: Tensor,
        parameters: Parameters,
        parts: tuple[str, ...] = PARTS,
        edit: Edit | None = None,
    ) -> Tensor:
        for prefix, layer, names, block_index in self._layers:
            if prefix.startswith(parts):
                x = x if edit is None or block_index is None else edit(block_index, x)
                x = layer.forward(x, *(parameters[name] for name in names))
        return x


def expand_parameters(parameters: Parameters, task_count: int) -> dict[str, Tensor]:
    return {name: value.expand(task_count, *value.shape) for name, value in parameters.items()}


def create_mlp(in_size: int, out_size: int, width: int) -> Network:
    encoder, solver = Dense(in_size, width), Dense(width, width)
    return Network([encoder], [solver], Dense(width, out_size, relu=False))


def create_conv4(
    channels: int, out_size: int, widths: Sequence[int] = (32, 32, 32, 32), image_size: int = 28
) -> Network:
    """Four stride-2 convolutions, flattened."""
    blocks = [Conv(i, o, 2) for i, o in zip((channels, *widths), widths, strict=False)]
    head = Dense(math.ceil(image_size / 16) ** 2 * widths[-1], out_size, relu=False)
    return Network(blocks[:2], [*blocks[2:], nn.Flatten(2)], head)


def create_pooled_conv4(
    channels: int, out_size: int, widths: Sequence[int] = (16, 32, 64, 256)
) -> Network:
    """A stride-2 convolution and three with max pooling, then the spatial mean."""
    blocks = [
        Conv(channels, widths[0], 2),
        *(Conv(i, o, 1, pool=True) for i, o in pairwise(widths)),
    ]
    head = Dense(widths[-1], out_size, relu=False)
    return Network(blocks[:2], [*blocks[2:], SpatialMean()], head)


def create_encoder_solver(channels: int, out_size: int, width: int = 32) -> Network:
    """The network of the paper's Table 3, whose `width` is 32."""
    encoder = [Conv(in_size, width, 1, norm=False) for in_size in (channels, width, width)]
    shapes = (1, 1, 1), (1, 2, 2), (2, 4, 2), (4, 4, 1)
    solver = [Conv(i * width, o * width, stride) for i, o, stride in shapes]
    return Network(encoder, [*solver, SpatialMean()], Dense(4 * width, out_size, relu=False))


def _initialize_like_keras(network: Network) -> Network:
    for name, parameter in network.get_adaptable_parameters().items():
        (nn.init.xavier_uniform_ if name.endswith("weight") else nn.init.zeros_)(parameter)
    return network


def _create_frozen_norm_blocks(channels: int, width: int) -> list[nn.Module]:
    sizes = pairwise((channels, width, 2 * width, 4 * width, 4 * width))
    return [
        layer
        for (i, o), stride in zip(sizes, (1, 2, 2, 1), strict=True)
        for layer in (Conv(i, o, stride, norm=False, relu=False), FrozenNorm(o))
    ]


def create_table_4_network(channels: int, out_size: int, width: int = 32) -> Network:
    """The network in the notebook behind the paper's Table 4."""
    layers = _create_frozen_norm_blocks(channels, width)
    head = Dense(4 * width, out_size, relu=False)
    return _initialize_like_keras(Network(layers[:4], [*layers[4:], SpatialMean()], head))


def create_table_3_network(channels: int, out_size: int, width: int = 32) -> Network:
    """The network in the code behind Table 3. Each first solver kernel reads one channel."""
    encoder = [Conv(in_size, width, 1, norm=False) for in_size in (channels, width, width)]
    solver = [*_create_frozen_norm_blocks(1, width), SpatialMean()]
    return _initialize_like_keras(Network(encoder, solver, Dense(4 * width, out_size, relu=False)))


def create_bottleneck_mlp() -> Network:
    """MR-MAML's network for the sinusoid (Yin et al. 2020)."""
    encoder = [Dense(21, 100), Dense(100, 5, relu=False)]
    solver = [Dense(5, 40), Dense(40, 40)]
    return _initialize_like_keras(Network(encoder, solver, Dense(40, 1, relu=False)))
