"""Times the sampler on a hybrid with Qwen3.5-0.8B's shapes, and checks it and the learner against PEFT.

The weights are random. The timed requests share no prefix, so only batching can make many faster than one.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import machine

from sapwood.core.learning import Example, LossOutput
from sapwood.core.sampling import SampleRequest, Token

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.tiny import make_engine, make_tokenizer, reference_of, sample, take_gradient, trace_of

QWEN3_5_0_8B = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}


def save_model(folder: Path, layers: int) -> Path:
    """Write the model, in which every fourth layer is attention."""
    kinds = ["full_attention" if index % 4 == 3 else "linear_attention" for index in range(layers)]
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", num_hidden_layers=layers, layer_types=kinds, **QWEN3_5_0_8B
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialized, most heads forget in one token, and hide a wrong state
            parameter.data = torch.linspace(-6, 1, len(parameter))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


async def tokens_per_second(sampler: Any, prompts: list[list[int]], length: int) -> tuple[float, float]:
    """Return the rate of sampled tokens over the whole time, and from when every prefill has ended."""

    async def arrivals(seed: int, prompt: list[int]) -> list[float]:
        return [
            time.perf_counter() async for _ in sampler.stream(SampleRequest((*prompt,), length, seed=seed))
        ]

    started = time.perf_counter()
    replies = await asyncio.gather(*(arrivals(seed, prompt) for seed, prompt in enumerate(prompts)))
    times, prefilled = [moment for reply in replies for moment in reply], max(reply[0] for reply in replies)
    decoded = sum(moment > prefilled for moment in times)
    return len(times) / (max(times) - started), decoded / (max(times) - prefilled)


def policy_gradient_loss(batch: Any) -> LossOutput:
    """Compute REINFORCE's loss."""
    return LossOutput(-batch.advantages * batch.logprobs)


def largest_errors(engine: Any, reference: Any, prompts: list[list[int]]) -> tuple[float, float, float]:
    """Return the sampler's and the learner's largest log-prob error, and the gradient's relative error."""

    async def sample_all() -> list[list[Token]]:
        return await asyncio.gather(*(sample(engine.sampler, p, 16, seed=n) for n, p in enumerate(prompts)))

    replies, examples, expected = asyncio.run(sample_all()), [], []
    for advantage, (prompt, reply) in enumerate(zip(prompts, replies, strict=True), 1):
        ids = torch.tensor([*prompt, *(token.id for token in reply)], device=reference.device)
        logits = reference(ids[None, :-1], logits_to_keep=len(reply)).logits[0]
        logprobs = logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]
        (-advantage * logprobs.sum()).backward()
        expected += logprobs.tolist()
        examples.append(Example(trace_of(prompt, reply), advantage, 1.0))
    scores = asyncio.run(engine.learner.score([example.trace for example in examples], 1.0))
    asyncio.run(engine.learner.accumulate(examples, policy_gradient_loss, 1.0))
    gradient = take_gradient(engine.learner.parameters.items())
    expected_gradient = take_gradient(reference.named_parameters())
    sampled = [token.logprob for reply in replies for token in reply]
    scored = [logprob for row in scores for logprob in row]
    gaps = (torch.tensor([sampled, scored]) - torch.tensor(expected)).abs()
    return *gaps.amax(1).tolist(), float((gradient - expected_gradient).norm() / expected_gradient.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--prompt", type=int, default=16, help="tokens in each prompt")
    parser.add_argument("--reply", type=int, default=48, help="tokens in each reply")
    parser.add_argument("--device", default="cpu")
    options, rng = parser.parse_args(), random.Random(0)

    def prompt(length: int = options.prompt) -> list[int]:
        return rng.choices(range(QWEN3_5_0_8B["vocab_size"]), k=length)

    with tempfile.TemporaryDirectory() as temporary:
        model = save_model(Path(temporary, "model"), options.layers)
        engine = make_engine(model, device=options.device, lora={"rank": 16, "alpha": 16})
        print(f"{options.layers} layers in {engine.backbone.dtype} on {options.device}; {machine()}")

        def measure(count: int, length: int) -> tuple[float, float]:
            return asyncio.run(tokens_per_second(engine.sampler, [prompt() for _ in range(count)], length))

        rates = []
        for count in (1, 32):
            measure(count, 3)  # warms up
            rates.append(measure(count, options.reply))
        print(f"{'Tokens a second':18}{'1 request':>12}{'32 requests':>12}{'Ratio':>8}")
        for label, one, many in zip(("With the prefill", "After the prefill"), *rates, strict=True):
            print(f"{label:18}{one:12.1f}{many:12.1f}{many / one:8.1f}")

        # Two replies to one prompt, a prompt that leaves it halfway, and one that shares nothing.
        shared = prompt(80)
        reference = reference_of(engine, model, Path(temporary, "adapter")).to(options.device)
        errors = largest_errors(engine, reference, [shared, shared, shared[:40] + prompt(2), prompt(5)])
        print("Errors: sampler's log-probs {:.0e}, learner's {:.0e}, gradient {:.0e}".format(*errors))


if __name__ == "__main__":
    main()
