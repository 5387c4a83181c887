"""Runs the demo for several seeds: `python benchmarks/demo.py [SEED ...]`."""

import sys
import tempfile
from pathlib import Path

from measuring import machine, matmul_rate, measure

from sapwood.examples.calculator import agent

if __name__ == "__main__":
    print(
        f"{machine()}\n\n| Seed | Before | After | Wall time | Peak memory | GFLOP/s after |\n{'|---' * 6}|"
    )
    for seed in sys.argv[1:] or (0, 1, 2):
        with tempfile.TemporaryDirectory() as out:
            project = Path(agent.__file__).parent
            done = measure("-m", "sapwood", "train", project, f"seed={seed}", "--out", out, "--json")
        before, after = (done.result[key]["reward"] for key in ("baseline", "final"))
        cost = f"{done.seconds:.0f} s | {done.gigabytes:.1f} GB | {matmul_rate():.0f}"
        print(f"| {seed} | {before:.1%} | {after:.1%} | {cost} |", flush=True)
