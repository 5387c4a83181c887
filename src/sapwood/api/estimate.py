"""`sapwood estimate`: estimating a run's peak memory before any download, and finding settings that fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil
import torch

from sapwood.config.loading import ManifestSource, load_classic, load_plan, parse_overrides
from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError
from sapwood.engine.device_defaults import plan_memory
from sapwood.engine.memory import accelerator_memory
from sapwood.engine.memory_estimate import MemoryEstimate, episode_tokens
from sapwood.engine.model.files import choose_device
from sapwood.runs.base_model import resolve_base_model
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.training.teacher import find_teacher

# From the cheapest in time and quality. A later value of a key replaces an earlier one.
_SAVINGS = (
    "model.checkpointing=true",
    "train.micro_batch_tokens=256",
    "model.offload=[activations]",
    "model.offload=[activations,optimizer]",
    "model.dtype=bfloat16",
)
_QLORA, _STREAMED = "model.quantize=nf4", "model.offload=[activations,optimizer,parameters]"
# Ways to go further, each with its steps in order. The first step that fits is named.
_STRATEGIES: Sequence[list[list[str]]] = (
    [[]],
    [[f"parallel={{name: fsdp, ranks: {2**index}}}"] for index in range(1, 7)],
    [["model.lora={}"], ["model.lora={}", _QLORA]],
    [["model.lora={}", _STREAMED]],
)


@dataclass(frozen=True)
class MemorySaving:
    """Overrides that would make a run fit, with its peak memory under them."""

    settings: list[str]
    gb: float


@dataclass(frozen=True)
class MemoryEstimateReport:
    """The peak memory of one device. With stages, it is that of the stage that needs the most."""

    gb: float
    parts: dict[str, float]
    tokens: int
    device: str
    room_gb: float
    fits: bool
    remedies: list[MemorySaving]
    plan: str
    """The sizes that the run would choose for itself, in a sentence."""


def estimate_run(
    source: ManifestSource, overrides: Overrides, tokens: int | None, room_gb: float | None
) -> MemoryEstimateReport:
    """Estimate peak memory for episodes of `tokens`, with remedies if it exceeds a device of `room_gb`."""
    if load_classic(source, *overrides):
        raise InputError("this is a classic run, and only a language model's memory can be estimated.")

    def estimate_with(settings: Sequence[str]) -> MemoryEstimateReport:
        plan = load_plan(source, *overrides, *parse_overrides(settings))
        stages = plan.map(lambda stage: _estimate_stage(resolve_base_model(stage), tokens, room_gb))
        return max(stages, key=lambda stage: stage.gb)

    report = estimate_with(())
    for strategy in () if report.fits else _STRATEGIES:
        candidates = (_minimal_overrides([*_SAVINGS, *step], estimate_with) for step in strategy)
        needed = next(filter(None, candidates), None)
        if needed and all(needed != remedy.settings for remedy in report.remedies):
            report.remedies.append(MemorySaving(needed, estimate_with(needed).gb))
    return report


def _minimal_overrides(
    settings: list[str], estimate_with: Callable[[Sequence[str]], MemoryEstimateReport]
) -> list[str]:
    """Return a minimal subset of the overrides that fits, dropping the costliest first. It may be empty."""

    def fits(tried: Sequence[str]) -> bool:
        try:
            return estimate_with(tried).fits
        except InputError:  # they contradict the manifest
            return False

    if not fits(settings):
        return []
    for setting in settings[::-1]:
        if fits(fewer := [other for other in settings if other != setting]):
            settings = fewer
    return settings


def _estimate_stage(manifest: Manifest, tokens: int | None, room_gb: float | None) -> MemoryEstimateReport:
    model, gpus = manifest.model, torch.cuda.device_count()
    if manifest.backend.name != "builtin" or model.base_url:
        raise InputError("only the built-in engine's memory can be estimated.", "backend")
    device = choose_device("auto") if model.device == "auto" else torch.device(model.device)
    is_gpu = device.type == "cuda"
    is_here = {"cuda": (device.index or 0) < gpus, "mps": torch.backends.mps.is_available()}.get(
        device.type, True
    )
    if not (is_here or room_gb):
        raise InputError(
            "there is no GPU here. Give the size of the one that you mean with --gb.", "model.device"
        )
    ranks = 1
    if manifest.parallel:
        ranks = manifest.parallel.ranks or (gpus if is_gpu else 0)
        if not ranks:
            raise InputError("required here, where there are no GPUs to count.", "parallel.ranks")
    capacity = (
        room_gb * 1e9 if room_gb else accelerator_memory(device) or psutil.virtual_memory().total / ranks
    )
    teacher = None
    if manifest.algorithm.teacher_name:
        teacher = find_teacher(manifest.algorithm.teacher_name, model)
    tokens = tokens or episode_tokens(manifest)
    run = MemoryEstimate(manifest, tokens, device.type, capacity, ranks, teacher)
    plan = plan_memory(run, max(run.free_bytes(), 0))
    parts = run.parts(plan)
    total = sum(parts.values())
    return MemoryEstimateReport(
        gb=round(total / 1e9, 2),
        parts={name: round(part / 1e9, 2) for name, part in parts.items()},
        tokens=tokens,
        device=device.type,
        room_gb=round(capacity / 1e9, 1),
        fits=run.fits(plan),
        remedies=[],
        plan=plan.describe(),
    )
