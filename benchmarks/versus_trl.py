"""Runs Sapwood and TRL one after the other on the same workloads, and prints a table of their step times."""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from measuring import machine, matmul_rate, measure
from workloads import WORKLOADS

HERE = Path(__file__).parent
CONTENDERS = {
    "TRL": ["trl_steps.py"],
    "Sapwood": ["sapwood_steps.py"],
    "Sapwood, flat groups kept": ["sapwood_steps.py", "--keep-flat-groups"],
}
PATCHED = {"TRL, head patched": ["trl_steps.py", "--patch-head"]}


def half_trained_adapter(folder: Path) -> Path:
    """Trains the calculator agent a step at a time until it is right 30 to 70% of the time."""
    from sapwood.examples.calculator import agent

    project = Path(agent.__file__).parent
    for steps in range(1, 21):
        settings = [f"train.steps={steps}", "algorithm.lr=3e-4", "algorithm.schedule=constant"]
        done = measure("-m", "sapwood", "train", project, *settings, "--out", folder, "--resume", "--json")
        if 0.3 <= done.result["final"]["reward"] <= 0.7:
            return folder / "checkpoints" / f"step-{steps:06d}"
    raise SystemExit("No step left the agent between 30 and 70%. Give one with --adapter.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that is left out")
    parser.add_argument("--adapter", type=Path, help="where `agent` starts; trained on the spot if not given")
    parser.add_argument("--patched", action="store_true", help="also time TRL with its output head patched")
    arguments = parser.parse_args()
    contenders = CONTENDERS | (PATCHED if arguments.patched else {})
    versions = ", ".join(f"{name} {version(name)}" for name in ("sapwood", "trl", "torch", "transformers"))
    print(f"{machine()}; {versions}\n")
    columns = ["Workload", "Trainer", "Seconds a step", "Speed over TRL", "Peak memory", "Reward"]
    columns += ["Tokens sampled", "GFLOP/s before and after"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workload or WORKLOADS:
            options = [name, "--steps", arguments.steps + 1]
            if name == "agent":
                options += ["--adapter", arguments.adapter or half_trained_adapter(Path(scratch))]
            means, rates = {}, [matmul_rate()]
            for trainer, (script, *flags) in contenders.items():
                done = measure(HERE / script, *options, *flags)
                seconds, rewards, tokens = (
                    done.result[key][1:] for key in ("seconds", "rewards", "completion_tokens")
                )
                means[trainer] = fmean(seconds)
                each = ", ".join(f"{value:.1f}" for value in seconds)
                cells = [f"`{name}`", trainer, each, f"{means['TRL'] / means[trainer]:.1f}x"]
                cells += [f"{done.gigabytes:.1f} GB", f"{fmean(rewards):.2f}", f"{fmean(tokens):.0f}"]
                rates.append(matmul_rate())
                cells += [f"{rates[-2]:.0f}, {rates[-1]:.0f}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
