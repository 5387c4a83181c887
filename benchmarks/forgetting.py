"""Calibrates the finding `forgetting`: `python benchmarks/forgetting.py [CASE[:SEED] ...]`.

Each case changes the example `forgetting`. `alpaca` needs ALPACA to name a JSON file in Alpaca's format.
"""

import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import machine

import sapwood
from sapwood.config.loading import apply_overrides
from sapwood.runs.drift import drift_at

EXAMPLES = Path(sapwood.__file__).parent / "examples"
PROJECT = EXAMPLES / "forgetting"
TICKETS = [json.loads(line) for line in (PROJECT / "train.jsonl").read_text().splitlines()]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def brevity(task: dict[str, str], reply: str) -> float:
    """Reward a short reply, as a length penalty does where all else is equal."""
    return max(1 - len(reply) / 60, 0)


def cases(folder: Path) -> dict[str, dict[str, Any]]:
    """Return each case's changes to the manifest."""
    (template := folder / "chatml.jinja").write_text(CHATML)
    alpaca = json.loads(Path(os.environ["ALPACA"]).read_text()) if "ALPACA" in os.environ else []
    short = [row for row in alpaca if not row["input"] and len(row["output"]) < 160]
    apology = "I'm sorry to hear that. Could you tell me more?"
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": apology} for row in TICKETS]
    replay, few_steps = {"drift": {"replay": 4}}, {"steps": 12, "tasks_per_step": 4}
    dpo = {"algorithm": {"name": "dpo", "nll": 1}, "tasks": {"train": pairs}, "train": {"steps": 16}}
    grpo = {"algorithm": {"name": "grpo", "group_size": 4}, "reward": brevity, "train": few_steps}
    grpo |= {"sampling": {"max_tokens": 12}}
    full = {"model": {"lora": None}, "algorithm": {"lr": 1e-4}}
    return {
        "sft": {},
        "sft-replay": replay,
        "sft-long-replay": replay | {"train": {"steps": 48}},
        "sft-light-replay": {"drift": {"replay": 4, "replay_weight": 0.25}},
        "sft-gentle": {"algorithm": {"lr": 1e-4}, "eval": {"every": 4}, "train": {"steps": 12}},
        "full": full,
        "full-replay": full | replay,
        "dpo": dpo,
        "dpo-replay": dpo | replay,
        "grpo": grpo,
        "grpo-kl": apply_overrides(grpo, [{"algorithm": {"kl": 0.1}}]),
        "grpo-replay": grpo | replay,
        "360m": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "eval": {"every": 3}, "train": {"steps": 6}},
        "base": {
            "model": {"name": "HuggingFaceTB/SmolLM2-135M", "chat_template": str(template)},
            "train": few_steps,
        },
        "alpaca": {"tasks": {"train": short}, "train": few_steps},
    }


def right_answers(weights: Any, **changes: Any) -> int:
    """Count the right answers to the example's 24 ordinary questions."""
    questions = {"tasks": {"eval": str(PROJECT / "chat.jsonl")}, "reward": f"{PROJECT}/reward.py:mentions"}
    questions |= {"sampling": {"max_tokens": 24}}
    evaluation = sapwood.evaluate(weights, quiet=True, **apply_overrides(changes, [questions]))
    return round((evaluation.reward or 0) * evaluation.episodes)


if __name__ == "__main__":
    print(f"{machine()}\n\n| Case | Step | Task | KL | Lost | Accused | Chat | Seconds |\n{'|---' * 8}|")
    with tempfile.TemporaryDirectory() as scratch:
        known = cases(Path(scratch))
        for case in sys.argv[1:] or known:
            name, _, seed = case.partition(":")
            every = known[name].get("eval", {}).get("every", 100)
            keep = {"seed": int(seed or 0), "train": {"checkpoint_every": every, "keep_checkpoints": None}}
            tickets = {"tasks": {"eval": str(PROJECT / "eval.jsonl")}}
            settings, started = apply_overrides(known[name], [keep, tickets]), time.perf_counter()
            run = sapwood.train(PROJECT, out=Path(scratch, "run"), overwrite=True, quiet=True, **settings)
            seconds = time.perf_counter() - started
            for row in map(json.loads, (run.path / "evals.jsonl").read_text().splitlines()):
                gc.collect()
                if drift := drift_at(run.path, row["step"]):
                    chat = right_answers(run.path / "checkpoints" / f"step-{drift.step:06d}")
                    verdict = f"{drift.kl:.2f} | {drift.lost} of {drift.answered} | {drift.forgot} | {chat}"
                    print(
                        f"| {case} | {drift.step} | {row['reward']:.2f} | {verdict} | {seconds:.0f} |",
                        flush=True,
                    )
            if name in ("sft", "360m", "base"):
                model = known[name].get("model", "HuggingFaceTB/SmolLM2-135M-Instruct")
                print(f"| {case} | 0 | | | | | {right_answers(PROJECT, model=model)} | |", flush=True)
