"""The device: what it is, its memory bandwidth and matrix product rate, and the peak of its memory."""

import gc
import math
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from sapwood.api.selftest.trial import GB, Trial
from sapwood.engine.compute_thread import COMPUTE_THREAD
from sapwood.engine.memory import available_memory
from sapwood.engine.model.files import half_dtype

_POLL_SECONDS = 0.02


def measure_device(trial: Trial) -> None:
    """Describe the device, and measure the two rates that limit sampling and learning."""
    device, is_cpu = trial.device, trial.device.type == "cpu"
    free = available_memory(device)
    trial.report(f"{_describe(device)}, {free / GB:.1f} GB free", free_gb=free / GB, is_cpu=is_cpu)

    # Far more than any cache holds. Decoding only reads, which can be faster or slower than a copy.
    source = torch.ones(min(GB // 4 if is_cpu else 2 * GB, free // 4) // 4, device=device)
    target = torch.empty_like(source)
    bandwidth = source.nbytes / min(_seconds(trial, source.sum), _seconds(trial, target.copy_, source) / 2)
    dtype, size = half_dtype(device) or torch.float32, 1024 if is_cpu else 8192
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    rate = 2 * size**3 / _seconds(trial, torch.nn.functional.linear, matrix, matrix)
    trial.report(
        f"memory bandwidth {bandwidth / 1e9:,.0f} GB/s, "
        f"matrix products {rate / 1e12:.3g} TFLOP/s in {dtype_name(dtype)}",
        bytes_per_second=bandwidth,
        flops=rate,
    )


def dtype_name(dtype: torch.dtype) -> str:
    """Return what a manifest calls the dtype."""
    return str(dtype).removeprefix("torch.")


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {build}, 1 of {torch.cuda.device_count()})"
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{device.type} ({platform.machine()}, {instructions}, threads: {torch.get_num_threads()})"


def _seconds(trial: Trial, job: Callable[..., object], *inputs: torch.Tensor, repeats: int = 4) -> float:
    """Return the time of one call, in the fastest of a few rounds. The first round warms up."""
    best = math.inf
    for _ in range(4):
        started = trial.clock()
        for _ in range(repeats):
            job(*inputs)
        best = min(best, trial.clock() - started)
    return best / repeats


@dataclass
class PeakMemory:
    """The most memory that was in use during a block: a GPU's tensors, or on a CPU the whole process."""

    gb: float = 0.0


@contextmanager
def peak_memory(device: torch.device) -> Iterator[PeakMemory]:
    """Measure the peak of the device's memory. It is set when the block ends."""
    peak = PeakMemory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield peak
        peak.gb = torch.cuda.max_memory_allocated(device) / GB
        return

    def poll() -> None:
        size = torch.mps.driver_allocated_memory() if device.type == "mps" else process.memory_info().rss
        peak.gb = max(peak.gb, size / GB)

    def watch() -> None:
        while not is_done.wait(_POLL_SECONDS):
            poll()

    process, is_done = psutil.Process(), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
        poll()
    finally:
        is_done.set()


def release_memory() -> None:
    """Free what a finished engine or model held, whose modules refer to each other."""
    COMPUTE_THREAD.submit(gc.collect).result()  # after any pass that is still running
    torch.cuda.empty_cache()
