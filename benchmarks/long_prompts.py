"""The learner's work, time and peak memory for one group of replies to a long prompt.

The model is a random Llama with a third of SmolLM2-135M's width and four layers, so that two cores can take
it through 20,000 tokens. Each row is a process of its own.
"""

import argparse
import asyncio
import json
import random
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

from measuring import machine, measure

SIZES = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 64}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 1 << 17}


def child(prompt: int, reply: int, group_size: int, budget: int) -> None:
    """Compute one gradient in this process, and print what that took."""
    import psutil

    from sapwood.core.episodes import Trace
    from sapwood.core.learning import Example
    from sapwood.training.algorithms.grpo import GRPO

    tiny = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/tiny.py"))
    tiny["ARCHITECTURES"]["narrow"] = "llama", SIZES
    with tempfile.TemporaryDirectory() as folder:
        model = tiny["save_model"]("narrow", Path(folder))
        engine = tiny["make_engine"](model, micro_batch_tokens=budget, checkpointing=False)
    rng, ids, length = random.Random(0), range(tiny["VOCABULARY"]), prompt + reply
    shared, parents, sampled = (
        rng.choices(ids, k=prompt),
        (*range(-1, length - 1),),
        (*range(prompt, length),),
    )
    sequences = [(*shared, number, *rng.choices(ids, k=reply - 1)) for number in range(group_size)]
    examples = [
        Example(Trace(tokens, parents, sampled, (0.0,) * reply), rng.random()) for tokens in sequences
    ]

    forwards: list[int] = []  # no layer is checkpointed, so these are all the tokens' forward passes
    engine.backbone.decoder.register_forward_hook(lambda _, __, output: forwards.append(output[0].shape[1]))
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    report = asyncio.run(engine.learner.accumulate(examples, GRPO().policy_loss))
    result = {"seconds": time.perf_counter() - started, "computed": report.tokens_computed}
    result["forward"] = sum(forwards)
    result["bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(json.dumps(result))


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[2000, 5000, 20_000])
    parser.add_argument("--reply", type=int, default=256)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--micro-batch-tokens", type=int, default=1024)
    args = parser.parse_args()
    print(f"{machine()}\n\n| Prompt | Distinct tokens | Computed | Forward | Added memory | Time |")
    print("|---|---|---|---|---|---|")
    for prompt in args.prompts:
        found = measure(
            __file__, "child", prompt, args.reply, args.group_size, args.micro_batch_tokens
        ).result
        distinct = prompt + args.group_size * (args.reply - 1)  # nothing is predicted from a last token
        ratios = " | ".join(f"{found[name] / distinct:.2f}x" for name in ("computed", "forward"))
        cost = f"{found['bytes'] / 1e6:.0f} MB | {found['seconds']:.1f} s"
        print(f"| {prompt:,} | {distinct:,} | {ratios} | {cost} |", flush=True)


if __name__ == "__main__":
    child(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["child"] else main()
