"""Runs Sapwood, TRL, vLLM and llama.cpp in turn on the same workloads, and prints tables of their steps."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from measuring import Measured, machine, matmul_rate, measure
from workloads import ALL, MODEL, WORKLOADS

HERE = Path(__file__).parent
LAYERS_GFLOP, HEAD_GFLOP = 0.212, 0.057
"""Of one token's products with the frozen weights, forward or backward. LoRA and attention are left out."""
FLAT_KEPT = {"algorithm": {"skip_flat_groups": False}}
LEAN = {"sampler": {"keep_gb": 0}, "train": {"micro_batch_tokens": 256}}


@dataclass(frozen=True)
class Timed:
    workload: str
    trainer: str
    done: Measured
    rate: float
    """The machine's GFLOP/s: the mean of before and after."""

    def mean(self, key: str) -> float:
        """Over all steps but the first."""
        return fmean(row.get(key, 0) for row in self.done.result[1:])


def timed(workload: str, trainer: str, *arguments: object, python: Path | None = None) -> Timed:
    before, done = matmul_rate(), measure(*arguments, python=python)
    return Timed(workload, trainer, done, fmean([before, matmul_rate()]))


def contenders(workload: str, is_patched: bool) -> dict[str, list[str]]:
    found = {"TRL": ["trl_steps.py"], "Sapwood": ["sapwood_steps.py"]}
    if workload == "agent":  # no other has flat groups
        found["Sapwood, flat groups kept"] = ["sapwood_steps.py", "--set", json.dumps(FLAT_KEPT)]
    if workload == "single":
        found["Sapwood, lean"] = ["sapwood_steps.py", "--set", json.dumps(LEAN)]
    if is_patched and workload in WORKLOADS:
        found["TRL, head patched"] = ["trl_steps.py", "--patch-head"]
    return found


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


def sampled_by_vllm(python: Path, steps: int, job: Path) -> Timed:
    single = WORKLOADS["single"]
    prompts, size = [task["prompt"] for task in single.tasks], single.tasks_per_step
    batches = [prompts[step * size : (step + 1) * size] for step in range(steps)]
    shape = {"group_size": single.group_size, "max_tokens": single.max_tokens}
    job.write_text(json.dumps({"model": MODEL, "steps": batches, **shape}))
    return timed("sampling", "vLLM", HERE / "vllm_steps.py", job, python=python)


def sampling_peers(arguments: argparse.Namespace, steps: int, job: Path) -> Iterator[Timed]:
    if arguments.llama_cpp:
        yield timed(
            "sampling", "llama.cpp", HERE / "llama_cpp_steps.py", arguments.llama_cpp, "--steps", steps
        )
    if arguments.vllm:
        yield sampled_by_vllm(arguments.vllm, steps, job)


def line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def show_step(run: Timed, baseline: Timed, key: str = "seconds") -> None:
    each = ", ".join(f"{row[key]:.1f}" for row in run.done.result[1:])
    speed, memory = f"{baseline.mean('seconds') / run.mean(key):.1f}x", f"{run.done.gigabytes:.1f} GB"
    figures = f"{run.mean('reward'):.2f}", f"{run.mean('tokens_sampled'):.0f}", f"{run.rate:.0f}"
    line(f"`{baseline.workload}`", run.trainer, each, speed, memory, *figures)


def show_phases(run: Timed) -> None:
    """Print each phase beside its floor: its distinct tokens' products, at the machine's rate.

    A learner that has the sampler's activations is allowed only the backward half.
    """
    halves = 2 - run.mean("reuses_activations")
    phases = [
        ("sampling", "rollout_seconds", "sampling_tokens", "tokens_sampled", 1),
        ("learning", "learn_seconds", "tokens_computed", "learning_targets", halves),
    ]
    cells, floor = [], 0.0
    for phase, seconds_key, tokens_key, targets_key, count in phases:
        if not (tokens := run.mean(tokens_key)):
            cells += [""] * 4
            continue
        least = count * (LAYERS_GFLOP * tokens + HEAD_GFLOP * run.mean(targets_key)) / run.rate
        seconds = run.mean(seconds_key) or run.mean("seconds")  # SFT only learns
        inside = run.mean(f"{phase}_in_kernels") / seconds
        cells += [f"{tokens:.0f}", f"{seconds:.1f}", f"{least / seconds:.0%}", f"{inside:.0%}"]
        floor += least
    line(f"`{run.workload}`", run.trainer, *cells, f"{floor:.1f}", f"{run.mean('seconds') / floor:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=ALL, action="append")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that is left out")
    parser.add_argument("--adapter", type=Path, help="where `agent` starts; trained on the spot if not given")
    parser.add_argument("--patched", action="store_true", help="also time TRL with its output head patched")
    parser.add_argument("--vllm", type=Path, help="the Python of an environment that has vLLM")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    arguments = parser.parse_args()
    steps, ours = arguments.steps + 1, []
    versions = ", ".join(f"{name} {version(name)}" for name in ("sapwood", "trl", "torch", "transformers"))
    print(f"{machine()}; {versions}")
    heading("Workload", "Trainer", "Seconds a step", "Speed", "Peak memory", "Reward", "Sampled", "GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workload or ALL:
            options, runs = [name, "--steps", steps], {}
            if name == "agent":
                options += ["--adapter", arguments.adapter or half_trained_adapter(Path(scratch, "run"))]
            for trainer, (script, *flags) in contenders(name, arguments.patched).items():
                runs[trainer] = timed(name, trainer, HERE / script, *options, *flags)
                show_step(runs[trainer], runs["TRL"])
                if (name, trainer) == ("single", "Sapwood"):
                    for peer in sampling_peers(arguments, steps, Path(scratch, "job")):
                        show_step(peer, peer)
                        show_step(runs[trainer], peer, "rollout_seconds")
            ours += [run for run in runs.values() if run.trainer.startswith("Sapwood")]
    phase = "Seconds", "Of the rate", "In kernels"
    heading("Workload", "Trainer", "Sampler's tokens", *phase, "Learner's tokens", *phase, "Floor", "Over it")
    for run in ours:
        show_phases(run)


if __name__ == "__main__":
    main()
