"""Measuring the engine's sampling, learning and peak memory, beside their limits on this device."""

import asyncio
from typing import Any

import torch

from sapwood.api.selftest.device import dtype_name, peak_memory
from sapwood.api.selftest.episodes import (
    examples_of,
    policy_gradient_loss,
    random_prompts,
    random_tokens,
    sample_replies,
    trace_of,
)
from sapwood.api.selftest.limits import Limits
from sapwood.api.selftest.plan import DEVICE_PART, LORA
from sapwood.api.selftest.random_model import (
    count_parameters,
    learner_attention,
    make_config,
    start_random_engine,
)
from sapwood.api.selftest.trial import GB, CheckFailed, Skipped, Trial
from sapwood.core.learning import AdamStep
from sapwood.core.sampling import SampleRequest, Token
from sapwood.engine.builder import Engine
from sapwood.engine.memory import available_memory
from sapwood.engine.model.files import half_dtype

WARM_UP_TOKENS = 4
_MAX_WEIGHTS_FRACTION = 0.75
_MIN_SECONDS = 3.0


def model_to_time(trial: Trial) -> tuple[Any, torch.dtype]:
    """Return the shape's config and the device's default precision, or skip the part if they do not fit."""
    config, dtype = make_config(trial.shape), half_dtype(trial.device) or torch.float32
    size, free = count_parameters(config) * dtype.itemsize, available_memory(trial.device)
    if size > _MAX_WEIGHTS_FRACTION * free:
        raise Skipped(f"Its weights take {size / GB:.0f} GB, and {free / GB:.0f} GB are free.")
    return config, dtype


def sampling_seconds(trial: Trial) -> float:
    """Return how long sampling may go on, so that learning has as much time."""
    return max(trial.seconds_left / 2, _MIN_SECONDS)


def groups_that_fit(trial: Trial, seconds_per_group: float) -> int:
    """Return how many of the workload's groups there is time to learn on."""
    return max(min(int(max(trial.seconds_left, _MIN_SECONDS) / seconds_per_group), trial.workload.prompts), 1)


def measure_speed(trial: Trial) -> None:
    """Time one step of the workload at the engine's default settings, or as much as the time allows."""
    config, dtype = model_to_time(trial)
    if not (device := trial.earlier[DEVICE_PART.name]).get("flops"):
        raise Skipped("The device's own rates are unknown.")
    limits = Limits(config, trial.workload, dtype.itemsize, device["bytes_per_second"], device["flops"])
    trial.report(f"{trial.workload}, in {dtype_name(dtype)}, with LoRA of rank {LORA['rank']}")

    async def step() -> None:
        engine = await start_random_engine(trial, config, dtype)
        await _time_sampling(trial, engine, limits)
        trial.report(f"  with {engine.sampler.decode_path}")
        engine.sampler.free_kv_cache()
        await _time_learning(trial, engine, limits)
        trial.report(f"  with {learner_attention()}")

    asyncio.run(step())


async def _time_sampling(trial: Trial, engine: Engine, limits: Limits) -> None:
    workload = trial.workload

    def requests(length: int, seed: int) -> list[SampleRequest]:
        prompts = random_prompts(workload, limits.config.vocab_size, seed)
        return [SampleRequest(prompt, length, seed=number) for number, prompt in enumerate(prompts)]

    with peak_memory(trial.device) as peak:
        began = trial.clock()
        await sample_replies(engine.sampler, requests(WARM_UP_TOKENS, 0))
        timed, started = requests(workload.reply_tokens, 1), trial.clock()
        lengths = [*map(len, await sample_replies(engine.sampler, timed, sampling_seconds(trial)))]
        seconds = trial.clock() - started
    if not (tokens := sum(lengths)):
        raise CheckFailed(f"No token was sampled in {seconds:.0f} s.")
    rate, limit = tokens / seconds, tokens / limits.sampling_seconds(lengths)
    trial.report(
        f"sampling {rate:,.0f} tokens/s, {rate / limit:.0%} of the limit of {limit:,.0f} "
        f"({tokens:,} of {workload.requests * workload.reply_tokens:,} tokens; "
        f"warm-up {started - began:.1f} s)",
        sampling_tokens_per_second=rate,
        sampling_limit=limit,
        sampled_tokens=tokens,
    )
    trial.report(
        f"  peak memory {peak.gb:.1f} GB, where weights and KV cache need {limits.sampling_bytes / GB:.1f}",
        sampling_peak_gb=peak.gb,
        sampling_floor_gb=limits.sampling_bytes / GB,
    )


async def _time_learning(trial: Trial, engine: Engine, limits: Limits) -> None:
    workload, vocab_size = trial.workload, limits.config.vocab_size

    async def learn(groups: int, seed: int) -> float:
        """Take a whole update on new episodes, up to the weight sync, and return its time."""
        prompts = random_prompts(workload, vocab_size, seed)[: groups * workload.group_size]
        replies = random_tokens(len(prompts), workload.reply_tokens, vocab_size, seed + 1)
        tokens = ([Token(id, 0.0, 0) for id in reply] for reply in replies)
        examples, started = examples_of([*map(trace_of, prompts, tokens)]), trial.clock()
        await engine.learner.accumulate(examples, policy_gradient_loss)
        await engine.learner.step(AdamStep(1e-5))
        await engine.sampler.update_weights(engine.learner, seed)
        return trial.clock() - started

    with peak_memory(trial.device) as peak:
        # Kernels are compiled for the first length that they meet, and once more for all others.
        warm_up = await learn(1, 10) + await learn(2, 20)
        groups = groups_that_fit(trial, await learn(1, 30))
        rate = groups * workload.group_tokens / await learn(groups, 40)
    limit = limits.learning_tokens_per_second
    trial.report(
        f"learning {rate:,.0f} distinct tokens/s, {rate / limit:.0%} of the limit of {limit:,.0f} "
        f"({groups} of {workload.prompts} groups; warm-up {warm_up:.1f} s)",
        learning_tokens_per_second=rate,
        learning_limit=limit,
        learned_groups=groups,
    )
    trial.report(
        f"  peak memory {peak.gb:.1f} GB, where the weights need {limits.weight_bytes / GB:.1f}",
        learning_peak_gb=peak.gb,
        learning_floor_gb=limits.weight_bytes / GB,
    )
