"""Checking the sampler against the learner, and the tree's gradient against the plain one, in half precision.

No fixed tolerance suits every shape and depth. So transformers computes the same episodes twice, in float32
and in half precision, and the difference between the two is what rounding costs. Sapwood may be off by a
small multiple of that. A fault is then planted, to show that this is tight enough to notice one.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sapwood.api.selftest.device import dtype_name, release_memory
from sapwood.api.selftest.episodes import (
    examples_of,
    policy_gradient_loss,
    random_prompts,
    sample_replies,
    trace_of,
)
from sapwood.api.selftest.plan import SHAPES
from sapwood.api.selftest.random_model import (
    count_parameters,
    learner_attention,
    make_config,
    make_model,
    start_random_engine,
)
from sapwood.api.selftest.reference import AdapterWeights, Outputs, gradient_of, plain_outputs
from sapwood.api.selftest.trial import GB, CheckFailed, Skipped, Trial
from sapwood.core.episodes import Trace
from sapwood.core.learning import LossInput, LossOutput
from sapwood.core.sampling import SampleRequest
from sapwood.engine.builder import Engine
from sapwood.engine.memory import available_memory
from sapwood.engine.model.files import half_dtype

# Two computations that round independently differ by the square root of 2 times the error of one. The rest is
# room for chance, as when rounding sends a token to another expert.
TOLERANCE = 3.0
_GROUPS, _GROUP_SIZE, _REPLY_TOKENS = 2, 4, 32
# The reference holds float32 weights, and up to as much again in activations and merged experts.
_BYTES_PER_WEIGHT = 8


@dataclass(frozen=True)
class _EngineResults:
    """What the engine computed, with all that the reference needs to do the same."""

    tokens: Tensor
    """[episodes, prompt and reply tokens]"""
    adapter: AdapterWeights
    sampler_logprobs: Tensor
    learner: Outputs
    faulty: Outputs
    """The learner's outputs when each reply hangs from the wrong prompt."""


def check_agreement(trial: Trial) -> None:
    """Compare the engine with transformers on one shape, and raise unless rounding explains the gap."""
    config, dtype = _config_that_fits(trial), half_dtype(trial.device) or torch.bfloat16
    trial.report(f"{config.num_hidden_layers} layers in {dtype_name(dtype)}", layers=config.num_hidden_layers)
    engine = asyncio.run(_run_engine(trial, config, dtype))
    trial.report(f"the learner uses {learner_attention()}")
    release_memory()
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = make_model(config, trial.device, dtype, **eager)
    rounded = plain_outputs(model, engine.adapter, engine.tokens, _REPLY_TOKENS)
    exact = plain_outputs(model.float(), engine.adapter, engine.tokens, _REPLY_TOKENS)

    logprob_rounding = _rms(rounded.logprobs - exact.logprobs)
    gradient_rounding = _gradient_errors(rounded, exact)

    def worst_gradient(outputs: Outputs) -> tuple[str, float, float]:
        """Return the kind of matrix that is furthest beyond its rounding error, its error, and that one."""
        errors = _gradient_errors(outputs, exact)
        kind = max(errors, key=lambda kind: errors[kind] / gradient_rounding[kind])
        return kind, errors[kind], gradient_rounding[kind]

    kind, gradient_error, kind_rounding = worst_gradient(engine.learner)
    comparisons = {
        "sampler_gap": (
            "log-probs, sampler against learner",
            _rms(engine.sampler_logprobs - engine.learner.logprobs),
            logprob_rounding,
        ),
        "logprob_error": (
            "log-probs, learner against plain float32",
            _rms(engine.learner.logprobs - exact.logprobs),
            logprob_rounding,
        ),
        "gradient_error": (
            f"gradient, tree against plain float32 (worst: {kind})",
            gradient_error,
            kind_rounding,
        ),
    }
    failures = []
    for key, (title, error, rounding) in comparisons.items():
        allowed = TOLERANCE * rounding
        trial.report(
            f"{title}: {error:.2g}, allowed {allowed:.2g}", **{key: error, f"{key}_allowed": allowed}
        )
        if not error <= allowed < math.inf:
            failures.append(title)
    if failures:
        raise CheckFailed(f"Rounding does not explain: {'; '.join(failures)}.")

    _, error, rounding = worst_gradient(engine.faulty)
    margin = (
        min(error / rounding, _rms(engine.faulty.logprobs - exact.logprobs) / logprob_rounding) / TOLERANCE
    )
    trial.report(f"a planted fault is {margin:.1f} times what is allowed", planted_fault_margin=margin)
    if not margin > 1:
        raise CheckFailed("Rounding errors are so large here that a planted fault passes too.")


def _config_that_fits(trial: Trial) -> Any:
    """Return the shape's config, with as many of its layers as the float32 reference has memory for."""
    shape, free = SHAPES[trial.shape], available_memory(trial.device)
    layers = shape.config["num_hidden_layers"]
    while True:
        config = make_config(trial.shape, num_hidden_layers=layers)
        if (needed := _BYTES_PER_WEIGHT * count_parameters(config)) <= free:
            return config
        if layers == shape.min_layers:
            raise Skipped(f"{layers} layers need {needed / GB:.0f} GB, and {free / GB:.0f} GB are free.")
        layers = max(int(layers * free / needed) // shape.min_layers, 1) * shape.min_layers


async def _run_engine(trial: Trial, config: Any, dtype: torch.dtype) -> _EngineResults:
    """Sample two groups whose prompts begin alike, among a whole step's requests, and learn on them."""
    engine, workload = await start_random_engine(trial, config, dtype), trial.workload
    own = random_prompts(replace(workload, prompts=_GROUPS, group_size=_GROUP_SIZE), config.vocab_size, 0)
    common = workload.prompt_tokens // 4
    prompts = [own[0][:common] + prompt[common:] for prompt in own]
    requests = [
        SampleRequest(prompt, _REPLY_TOKENS, seed=n, routing=True) for n, prompt in enumerate(prompts)
    ]
    # The others end one after another, so that the batch passes through every size.
    others = random_prompts(workload, config.vocab_size, 1)[len(prompts) :]
    requests += [
        SampleRequest(prompt, 1 + n % (_REPLY_TOKENS - 8), seed=n) for n, prompt in enumerate(others)
    ]
    replies = (await sample_replies(engine.sampler, requests))[: len(prompts)]
    trial.report(f"the sampler uses {engine.sampler.decode_path}")
    engine.sampler.free_kv_cache()

    traces = [*map(trace_of, prompts, replies)]
    assert engine.learner.adapter
    return _EngineResults(
        tokens=torch.tensor([trace.tokens for trace in traces]),
        adapter={
            name: [x.detach().cpu() for x in pair] for name, pair in engine.learner.adapter.layers.items()
        },
        sampler_logprobs=torch.tensor([trace.logprobs for trace in traces]),
        learner=await _learner_outputs(engine, traces),
        faulty=await _learner_outputs(engine, [*map(trace_of, prompts[::-1], replies)]),
    )


async def _learner_outputs(engine: Engine, traces: Sequence[Trace]) -> Outputs:
    """Return the gradient, and the very log-probs that it was computed from."""
    learner, logprobs = engine.learner, torch.full((len(traces) * _REPLY_TOKENS,), torch.nan)

    def loss(batch: LossInput) -> LossOutput:
        logprobs[batch.columns["place"].long().cpu()] = batch.logprobs.detach().cpu()
        return policy_gradient_loss(batch)

    places = torch.arange(len(logprobs)).view(len(traces), -1).tolist()
    examples = [
        example.with_columns(place=row) for example, row in zip(examples_of(traces), places, strict=True)
    ]
    await learner.accumulate(examples, loss)
    assert learner.adapter
    gradients = {name: [*map(gradient_of, pair)] for name, pair in learner.adapter.layers.items()}
    return Outputs(logprobs.view(len(traces), -1), gradients)


def _rms(differences: Tensor) -> float:
    return float(differences.square().mean().sqrt())


def _gradient_errors(outputs: Outputs, exact: Outputs) -> dict[str, float]:
    """Return the relative error of each kind of matrix, over all layers.

    In the norm of the whole gradient, a fault in a kind whose gradient is small would be lost.
    """
    pairs = defaultdict(list)
    for name, expected in exact.gradients.items():
        for letter, actual, wanted in zip("AB", outputs.gradients[name], expected, strict=True):
            pairs[f"{name.rpartition('.')[2]}.{letter}"].append((actual, wanted))
    errors = {
        kind: _norm(actual - wanted for actual, wanted in both) / _norm(wanted for _, wanted in both)
        for kind, both in pairs.items()
    }
    return {kind: math.inf if math.isnan(error) else error for kind, error in errors.items()}


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in tensors))
