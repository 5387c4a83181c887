"""Times whole Sapwood steps on one workload, through worker processes and the HTTP gateway."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from workloads import LEARNING_RATE, MODEL, WORKLOADS, calculator

import sapwood


def manifest(name: str, adapter: Path | None = None) -> dict[str, Any]:
    workload = WORKLOADS[name]
    return {
        "model": {"name": MODEL, "lora": {"rank": 16, "alpha": 32}, "adapter": adapter, "device": "cpu"},
        "algorithm": {"name": "grpo", "lr": LEARNING_RATE, "group_size": workload.group_size},
        "tasks": {"train": workload.tasks},
        "agent": calculator.solve if name == "agent" else None,
        "reward": workload.reward,
        "sampling": {"max_tokens": workload.max_tokens},
        "train": {"tasks_per_step": workload.tasks_per_step},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--keep-flat-groups", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        rows = sapwood.train(
            manifest(arguments.workload, arguments.adapter),
            out=out,
            algorithm={"skip_flat_groups": not arguments.keep_flat_groups},
            train={"steps": arguments.steps},
        ).metrics
    if any("skipped" in row for row in rows[1:]):
        raise SystemExit("A timed step had only flat groups, so its time proves nothing.")
    columns = {"seconds": "seconds", "rewards": "reward", "completion_tokens": "tokens_sampled"}
    print(json.dumps({name: [row[key] for row in rows] for name, key in columns.items()}))


if __name__ == "__main__":
    main()
