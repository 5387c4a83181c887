"""The recurrent layers of transformers' hybrids, restated for a flat batch.

Each calls the module's own projections and norm, so LoRA, quantization and FSDP work as on any other layer.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from sapwood.engine.recurrent.scan import ScanInputs


class RecurrentBatch(Protocol):
    """The two operations that cross tokens, done along the sequences of one forward pass."""

    def convolve(self, conv: nn.Conv1d, inputs: Tensor, has_silu: bool) -> Tensor:
        """Apply a causal depthwise convolution to inputs [T, C]."""

    def scan(self, mixer: nn.Module, inputs: ScanInputs) -> Tensor:
        """Run a layer's recurrence, and return its outputs [T, H, V]."""


Mixer = Callable[[Any, Tensor, RecurrentBatch], Tensor]
"""Computes a module's outputs [T, hidden] from its inputs [T, hidden]."""


def _gated_delta_net(module: Any, hidden: Tensor, batch: RecurrentBatch) -> Tensor:
    """Compute Qwen3.5's layer."""
    projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
    return _gated_delta_rule(module, batch, *(projection(hidden) for projection in projections))


def _interleaved_gated_delta_net(module: Any, hidden: Tensor, batch: RecurrentBatch) -> Tensor:
    """Compute Qwen3-Next's layer, whose two projections are laid out key head by key head."""
    groups = module.num_k_heads
    sizes = [module.head_k_dim] * 2 + [module.value_dim // groups] * 2
    *qkv, gate = module.in_proj_qkvz(hidden).unflatten(1, (groups, -1)).split(sizes, 2)
    b, a = module.in_proj_ba(hidden).unflatten(1, (groups, -1)).chunk(2, 2)
    joined = torch.cat([part.flatten(1) for part in qkv], 1)
    return _gated_delta_rule(module, batch, joined, gate, b.flatten(1), a.flatten(1))


def _gated_delta_rule(
    module: Any, batch: RecurrentBatch, qkv: Tensor, gate: Tensor, b: Tensor, a: Tensor
) -> Tensor:
    key_dim, head_dim = module.key_dim, module.head_v_dim
    query, key, value = batch.convolve(module.conv1d, qkv, True).split(
        [key_dim, key_dim, module.value_dim], 1
    )
    inputs = ScanInputs(
        query.unflatten(1, (module.num_k_heads, -1)),
        key.unflatten(1, (module.num_k_heads, -1)),
        value.unflatten(1, (-1, head_dim)),
        dt=softplus(a.float() + module.dt_bias),
        A=-module.A_log.float().exp(),
        beta=b.sigmoid(),
    )
    output = module.norm(batch.scan(module, inputs).reshape(-1, head_dim), gate.reshape(-1, head_dim))
    return module.out_proj(output.view(len(qkv), -1))  # type: ignore[no-any-return]


def _mamba2(module: Any, hidden: Tensor, batch: RecurrentBatch) -> Tensor:
    """Compute a Mamba-2 layer, whose B and C are the recurrence's key and query."""
    width, group_width = module.intermediate_size, module.n_groups * module.ssm_state_size
    gate, xbc, dt = module.in_proj(hidden).split([width, module.conv_dim, module.num_heads], 1)
    x, b, c = batch.convolve(module.conv1d, xbc, True).split([width, group_width, group_width], 1)
    inputs = ScanInputs(
        query=c.unflatten(1, (module.n_groups, -1)),
        key=b.unflatten(1, (module.n_groups, -1)),
        value=x.unflatten(1, (module.num_heads, -1)),
        dt=softplus(dt.float() + module.dt_bias).clamp(*module.time_step_limit or (0, None)),
        A=-module.A_log.float().exp(),
    )
    output = torch.addcmul(batch.scan(module, inputs), inputs.value, module.D[:, None]).flatten(1)
    return module.out_proj(module.norm(output[None], gate[None])[0].to(hidden.dtype))  # type: ignore[no-any-return]


def _short_convolution(module: Any, hidden: Tensor, batch: RecurrentBatch) -> Tensor:
    """Compute LFM2's gated short convolution."""
    input_gate, output_gate, x = module.in_proj(hidden).chunk(3, 1)
    return module.out_proj(output_gate * batch.convolve(module.conv, input_gate * x, False))  # type: ignore[no-any-return]


_SHARED_PARTS = "conv1d dt_bias A_log norm out_proj"
_MIXERS: dict[frozenset[str], Mixer] = {
    frozenset(f"in_proj_qkv in_proj_z in_proj_b in_proj_a {_SHARED_PARTS}".split()): _gated_delta_net,
    frozenset(f"in_proj_qkvz in_proj_ba {_SHARED_PARTS}".split()): _interleaved_gated_delta_net,
    frozenset(f"in_proj D {_SHARED_PARTS}".split()): _mamba2,
    frozenset(["in_proj", "conv", "out_proj"]): _short_convolution,
}


def find_mixers(decoder: nn.Module) -> dict[nn.Module, Mixer]:
    """Return the decoder's recurrent layers that are known, each with the function that computes it.

    A layer is known by the names of its weights, since every family has its own copy of the class.
    """
    mixers = {}
    for module in decoder.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            parts = frozenset(name.partition(".")[0] for name, _ in module.named_parameters())
            is_silu = getattr(module, "activation", "silu") in ("silu", "swish")
            if parts in _MIXERS and is_silu and not [*module.buffers(recurse=False)]:
                with suppress(AttributeError):  # it has other names for its sizes
                    mixer_shape(module)
                    mixers[module] = _MIXERS[parts]
    return mixers


@dataclass(frozen=True)
class MixerShape:
    """The sizes of a layer's convolution and recurrence. A short convolution has no heads."""

    channels: int
    width: int
    groups: int = 0
    heads: int = 0
    key_size: int = 0
    value_size: int = 0
    is_delta_rule: bool = False

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's float32 state, with the convolution's last inputs."""
        return 4 * (self.channels * (self.width - 1) + self.heads * self.key_size * self.value_size)

    @property
    def scan_bytes_per_token(self) -> int:
        """About how much the plain scan's float32 intermediates and their gradients take, at their peak."""
        return 4 * 10 * self.heads * (self.key_size + self.value_size)


def mixer_shape(module: Any) -> MixerShape:
    """Return the shape of a layer that `find_mixers` found."""
    [conv] = (child for child in module.children() if isinstance(child, nn.Conv1d))
    shape = partial(MixerShape, conv.in_channels, conv.kernel_size[0])
    if hasattr(module, "D"):
        return shape(module.n_groups, module.num_heads, module.ssm_state_size, module.head_dim)
    if hasattr(module, "A_log"):
        return shape(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim, True)
    return shape()
