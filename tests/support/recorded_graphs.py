"""A stand-in for CUDA graphs, and the switch that puts an engine on its GPU decoding path without a GPU.

Like a graph, a recording replays the same operators on the same memory and runs none of the Python around
them. So a value that the host computed, or a tensor that was replaced and not overwritten, goes stale in it.
"""

import torch
from support.second_device import count_waits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sapwood.engine.attention.paged import gathered_attention
from sapwood.engine.inference import decode_path
from sapwood.engine.inference.paged_executor import PagedOptions


class Recording(TorchDispatchMode):
    """The operators that ran, each with its arguments and its outputs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for old, new in zip(tensors_in(outputs), tensors_in(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def record(run):
    """Capture as CUDA does: after a warm-up, and refusing a wait for the device or a copy from the host."""
    run()
    with count_waits() as waits, Recording() as recording:
        run()
    devices = {each.device for _, *parts in recording.calls for each in tensors_in(parts) if each.ndim}
    if waits or len(devices) > 1:
        raise RuntimeError(f"operation not permitted when stream is capturing: {dict(waits)}, {devices}")
    return recording.replay


def decode_as_on_a_gpu(monkeypatch, kernel=gathered_attention, capture=record):
    """Make the engines that start from now on use paged attention and graphs. A real GPU keeps its own."""
    if not torch.cuda.is_available() or (kernel, capture) != (gathered_attention, record):
        options = PagedOptions(kernel, capture and (lambda: capture))
        monkeypatch.setattr(
            decode_path,
            "fastest_options",
            lambda backbone: None if backbone.device.type == "cpu" else options,
        )
