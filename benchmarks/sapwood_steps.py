"""Times whole Sapwood steps on one workload, through worker processes and the HTTP gateway."""

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from workloads import ALL, LEARNING_RATE, MODEL, TEXTS_A_STEP, UNSHARED, WORKLOADS, Task, calculator

import sapwood


async def six_turns(task: Task, llm: sapwood.LLM) -> str:
    client, messages, workload = llm.async_openai(), [*task["prompt"]], WORKLOADS["long"]
    for _ in range(workload.turns):
        response = await client.chat.completions.create(model=llm.model, messages=messages)
        reply = response.choices[0].message.content
        messages += [
            {"role": "assistant", "content": reply},
            {"role": "user", "content": workload.tool(reply)},
        ]
    return reply


def manifest(name: str, adapter: Path | None = None) -> dict[str, Any]:
    model = {"name": MODEL, "lora": {"rank": 16, "alpha": 32}, "adapter": adapter, "device": "cpu"}
    if (workload := WORKLOADS.get(name)) is None:
        algorithm, train = {"name": "sft", "lr": LEARNING_RATE}, {"tasks_per_step": TEXTS_A_STEP}
        return {"model": model, "algorithm": algorithm, "tasks": {"train": UNSHARED}, "train": train}
    return {
        "model": model,
        "algorithm": {"name": "grpo", "lr": LEARNING_RATE, "group_size": workload.group_size},
        "tasks": {"train": workload.tasks},
        "agent": {"agent": calculator.solve, "long": six_turns}.get(name),
        "reward": workload.reward,
        "sampling": {"max_tokens": workload.max_tokens},
        "train": {"tasks_per_step": workload.tasks_per_step},
    }


def count_work() -> list[Counter[str]]:
    """Count, for each step, the tokens of its sampling and of its learning, and their time in kernels."""
    import torch

    from sapwood.engine.attention import blockwise
    from sapwood.engine.cpu import matmul, native
    from sapwood.engine.learner.learner import BuiltinLearner
    from sapwood.engine.learner.optimizer import DistributedAdamW
    from sapwood.engine.model import lora
    from sapwood.engine.model.backbone import Backbone

    steps: list[Counter[str]] = [Counter()]
    hidden, accumulate, step = Backbone.forward_tree, BuiltinLearner.accumulate, DistributedAdamW.step
    linear = matmul.onednn_linear

    def timed(kernel: Callable[..., Any], *arguments: Any) -> Any:
        started, result = time.perf_counter(), kernel(*arguments)
        phase = "sampling" if torch.is_inference_mode_enabled() else "learning"
        steps[-1][f"{phase}_in_kernels"] += time.perf_counter() - started
        return result

    def timed_if_packed(rows: Any, weight: Any, *rest: Any) -> Any:
        """The rest come through `matmul`."""
        return (partial(timed, linear) if weight.is_mkldnn else linear)(rows, weight, *rest)

    def counted_pass(
        backbone: Backbone, tokens: Any, layout: Any, paths: Any, context: Any, *rest: Any
    ) -> Any:
        if torch.is_inference_mode_enabled():
            steps[-1]["sampling_tokens"] += len(tokens)
        elif context.layer_cache:
            steps[-1]["reuses_activations"] = 1
        return hidden(backbone, tokens, layout, paths, context, *rest)

    def counted_examples(learner: BuiltinLearner, examples: Any, *rest: Any, **options: Any) -> Any:
        steps[-1]["learning_targets"] += sum(len(example.trace.sampled) for example in examples)
        return accumulate(learner, examples, *rest, **options)

    def last_of_step(*arguments: Any) -> float:
        steps.append(Counter())
        return step(*arguments)

    Backbone.forward_tree, DistributedAdamW.step = counted_pass, last_of_step
    BuiltinLearner.accumulate = counted_examples
    native.call = partial(timed, native.call)
    # These are the products of a machine without a C compiler.
    matmul.onednn_linear = timed_if_packed
    matmul.matmul = lora.matmul = blockwise.matmul = partial(timed, matmul.matmul)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=ALL)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument(
        "--set", type=json.loads, default={}, help="sections to lay over the manifest, as JSON"
    )
    arguments = parser.parse_args()
    work, settings = count_work(), manifest(arguments.workload, arguments.adapter)
    settings["train"]["steps"] = arguments.steps
    with tempfile.TemporaryDirectory() as out:
        rows = sapwood.train(settings, out=out, **arguments.set).metrics
    if any("skipped" in row for row in rows):
        raise SystemExit("A step had only flat groups, so its time proves nothing.")
    print(json.dumps([row | own for row, own in zip(rows, work, strict=False)]))


if __name__ == "__main__":
    main()
