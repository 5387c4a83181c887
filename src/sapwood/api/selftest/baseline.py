"""The same workload in plain transformers with PEFT, at the largest batches that fit."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sapwood.api.selftest.device import peak_memory, release_memory
from sapwood.api.selftest.episodes import advantage_of, random_prompts, random_tokens
from sapwood.api.selftest.plan import LORA, Part
from sapwood.api.selftest.random_model import make_model
from sapwood.api.selftest.reference import reply_logprobs
from sapwood.api.selftest.speed import WARM_UP_TOKENS, groups_that_fit, model_to_time, sampling_seconds
from sapwood.api.selftest.trial import Skipped, Trial
from sapwood.engine.memory import is_out_of_memory

T = TypeVar("T")
# cuDNN's attention makes a plan for each new length, which `generate` would pay for at every token.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def measure_baseline(trial: Trial) -> None:
    """Time `generate` and a hand-written update, and compare them with the engine's figures."""
    if not find_spec("peft"):
        raise Skipped("PEFT is not installed: pip install peft")
    import peft

    config, dtype = model_to_time(trial)
    lora = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear")
    # An adapter in the model's own precision is the faster of PEFT's two ways.
    model = peft.get_peft_model(make_model(config, trial.device, dtype), lora, autocast_adapter_dtype=False)
    requests, size = trial.workload.requests, trial.workload.group_size
    with sdpa_kernel(_ATTENTION):
        _first_that_fits(partial(_time_sampling, trial, model, batch) for batch in _halves(requests))
        plans = [(batch, False) for batch in _halves(size) if batch > 1] + [(n, True) for n in _halves(size)]
        _first_that_fits(partial(_time_learning, trial, model, *plan) for plan in plans)


def _halves(size: int) -> list[int]:
    return [size >> shift for shift in range(size.bit_length())]


def _first_that_fits(attempts: Iterable[Callable[[], None]]) -> None:
    for attempt in attempts:
        try:
            return attempt()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        release_memory()
    raise Skipped("transformers runs out of memory even for one sequence.")


def _time_sampling(trial: Trial, model: Any, batch_size: int) -> None:
    workload = trial.workload
    prompts = random_prompts(workload, model.config.vocab_size, 1)[:batch_size]
    inputs = torch.tensor(prompts, device=trial.device)
    options = {"attention_mask": torch.ones_like(inputs), "do_sample": True, "top_k": 0, "eos_token_id": None}
    generate = partial(model.eval().generate, input_ids=inputs, **options)
    with peak_memory(trial.device) as peak:
        generate(max_new_tokens=WARM_UP_TOKENS)
        started = trial.clock()
        length = generate(max_new_tokens=workload.reply_tokens, max_time=sampling_seconds(trial)).shape[1]
        length -= workload.prompt_tokens
        rate = batch_size * length / (trial.clock() - started)
    method = f"{batch_size} at once, {length} of {workload.reply_tokens} tokens each"
    _report(trial, "sampling", rate, "tokens/s", peak.gb, method)


def _time_learning(trial: Trial, model: Any, batch_size: int, checkpoints: bool) -> None:
    workload, vocab_size = trial.workload, model.config.vocab_size
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(
        [weight for weight in model.train().parameters() if weight.requires_grad], 1e-5
    )
    length = workload.prompt_tokens + workload.reply_tokens
    advantages = torch.tensor([*map(advantage_of, range(batch_size))], device=trial.device)

    def learn(groups: int) -> float:
        tokens = torch.tensor(random_tokens(groups * workload.group_size, length, vocab_size, 0))
        started = trial.clock()
        for batch in tokens.to(trial.device).split(batch_size):
            logits = model(
                input_ids=batch[:, :-1], logits_to_keep=workload.reply_tokens, use_cache=False
            ).logits
            (-advantages[:, None] * reply_logprobs(logits, batch)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return trial.clock() - started

    with peak_memory(trial.device) as peak:
        learn(1)
        groups = groups_that_fit(trial, learn(1))
        rate = groups * workload.group_tokens / learn(groups)
    method = f"{batch_size} at once{', checkpointed' * checkpoints}, {groups} of {workload.prompts} groups"
    _report(trial, "learning", rate, "distinct tokens/s", peak.gb, method)


def _report(trial: Trial, work: str, rate: float, unit: str, peak_gb: float, method: str) -> None:
    figures = {f"{work}_tokens_per_second": rate, f"{work}_peak_gb": peak_gb}
    trial.report(f"{work} {rate:,.0f} {unit}, peak memory {peak_gb:.1f} GB ({method})", **figures)
    own = trial.earlier.get(Part("speed", trial.shape).name, {})
    if figures.keys() <= own.keys():
        speed, memory = (own[key] / value for key, value in figures.items())
        trial.report(f"  Sapwood is {speed:.2f} times as fast, in {memory:.2f} times the memory")
