"""Distills across tokenizers, from a teacher behind `sapwood serve`: `python benchmarks/distillation.py`.

The student is DistilGPT2, which has never seen a conversation. The reward is only measured, never trained on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from measuring import machine

import sapwood

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}Answer: {{ m.content }}{{ eos_token }}"
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
)
WORDS = """
river violin hammer planet lemon bridge doctor tiger camera desert pencil volcano kitchen rabbit engine
forest library mirror pirate rocket spider tunnel wallet whale candle dragon farmer glacier helmet jacket
ladder magnet needle piano robot saddle teacher valley window zebra bottle castle diamond feather garden
harbor kettle lantern monkey museum parrot pillow rainbow sailor temple tomato turtle village wizard banana
blanket cactus compass dolphin guitar hospital lawyer market mountain painter penguin potato school shovel
soldier sofa storm telescope tractor train trumpet wolf bicycle butterfly carpet cloud crown drum factory
flute frog horse judge lake lion map nurse poem prison shark sword tent
"""
NOUNS = WORDS.split()
QUESTIONS = ["What is a {}?", "Define the word {}.", "Describe a {}.", "Tell me about a {}."]


def tasks(nouns: Iterable[str]) -> list[dict[str, Any]]:
    """Ask each question about each noun."""
    system = {"role": "system", "content": "Reply in one short sentence."}
    return [
        {"messages": [system, {"role": "user", "content": question.format(noun)}], "noun": noun}
        for noun in nouns
        for question in QUESTIONS
    ]


def reward(task: dict[str, Any], result: str | None, episode: sapwood.Episode) -> sapwood.Reward:
    """Give 1 to a reply that names the noun and ends by itself."""
    parts = {
        "names": task["noun"] in (result or "").lower(),
        "ends": episode.calls[0].finish_reason == "stop",
    }
    return sapwood.Reward(float(all(parts.values())), {name: float(value) for name, value in parts.items()})


def distill(base_url: str, folder: Path, steps: int, seed: int) -> None:
    """Train the student, and print how it and its teacher do on held-out nouns."""
    (template := folder / "student.jinja").write_text(TEMPLATE)
    shared = {"reward": reward, "sampling": {"max_tokens": 40}, "rollout": {"mode": "inline"}, "quiet": True}
    held_out, started = tasks(NOUNS[::6]), time.perf_counter()
    run = sapwood.train(
        model={"name": STUDENT, "chat_template": str(template)},
        algorithm={"name": "distill", "teacher": {"name": TEACHER, "base_url": base_url}}
        | {"group_size": 1, "lr": 1e-3},
        tasks={"train": tasks(noun for noun in NOUNS if noun not in NOUNS[::6]), "eval": held_out},
        train={"steps": steps, "tasks_per_step": 16},
        seed=seed,
        out=folder / "run",
        **shared,
    )
    print(f"{steps} steps took {time.perf_counter() - started:.0f} s")
    for name, rows in (("first", run.metrics[:5]), ("last", run.metrics[-5:])):
        print(f"teacher_kl in the {name} 5 steps: {fmean(row['teacher_kl'] for row in rows):.2f}")
    teacher = sapwood.evaluate(
        model={"name": TEACHER, "base_url": base_url}, tasks={"eval": held_out}, **shared
    )
    for name, scores in (("Before", run.result.baseline), ("After", run.result.final), ("Teacher", teacher)):
        print(f"{name}: {scores.summary()}; {scores.parts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a folder to keep the run in")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        serve = [sys.executable, "-m", "sapwood", "serve", TEACHER, "--port=0", "--state", scratch, "--json"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
            try:
                base_url = json.loads(server.stdout.readline())["base_url"]
                distill(base_url, arguments.out or Path(scratch), arguments.steps, arguments.seed)
            finally:
                server.terminate()
