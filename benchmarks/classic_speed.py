"""Steps a second beside Stable-Baselines3, at equal settings: `python benchmarks/classic_speed.py`.

The two take turns in one process, so that both meet the same changes in the machine's speed. Each is warm:
past its random steps and its first updates.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import stable_baselines3 as sb3
import torch
from measuring import machine
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from sapwood.classic.envs.arena import Copies
from sapwood.classic.play import Play
from sapwood.classic.squad import Squad
from sapwood.manifest.loading import load_classic

Advance = Callable[[int], object]
SAME = {"schedule": "constant", "normalize_observations": False, "normalize_rewards": False}
REPLAY = {"batch_size": 128, "learning_starts": 1000, "buffer_size": 100_000}


@dataclass(frozen=True)
class Workload:
    env: str
    width: int
    steps: int
    """In one turn."""
    ours: dict[str, Any]
    theirs: dict[str, Any]
    copies: int = 1
    members: int = 1


DQN = (
    # Their DQN is neither double nor dueling, and takes one step for a target.
    {"name": "dqn", "double": False, "dueling": False, "n_step": 1, "exploration_share": 0, **REPLAY},
    {"train_freq": 4, "exploration_initial_eps": 0.05, "target_update_interval": 250, **REPLAY},
)
WORKLOADS = {
    "PPO": Workload(
        "CartPole-v1",
        64,
        8192,
        {"name": "ppo", "rollout_steps": 128, "batch_size": 256, "epochs": 4},
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
        copies=8,
    ),
    "DQN": Workload("LunarLander-v3", 128, 1600, *DQN),
    "TD3": Workload(
        "Pendulum-v1",
        64,
        400,
        {"name": "td3", "max_grad_norm": None, **REPLAY},
        {"action_noise": NormalActionNoise([0], [0.1]), **REPLAY},
    ),
    "DQN x 8": Workload("LunarLander-v3", 128, 1600, *DQN, members=8),
}


def ours(work: Workload) -> Advance:
    network = {"hidden": [work.width] * 2, "activation": "tanh" if work.ours["name"] == "ppo" else "relu"}
    manifest = load_classic({"algorithm": SAME | work.ours, "env": work.env, "network": network})
    arena = Copies(manifest.env, work.copies * work.members)
    play = Play(Squad(manifest, arena.teams, [manifest.algorithm] * work.members), arena, seed=0)

    def advance(steps: int) -> None:
        while steps > 0:
            steps -= play.step()

    return advance


def theirs(work: Workload) -> Advance:
    kind, shape = getattr(sb3, work.ours["name"].upper()), {"net_arch": [work.width] * 2}
    env = make_vec_env(work.env, work.copies, seed=0)
    model = kind("MlpPolicy", env, policy_kwargs=shape, device="cpu", seed=0, **work.theirs)
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def rate(advance: Advance, steps: int) -> float:
    started = time.perf_counter()
    advance(steps)
    return steps / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1, help="of Stable-Baselines3")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # as a run does, and here for both
    print(f"{machine()}\n\n| Workload | Stable-Baselines3 | Sapwood | Ratio | Its range |\n{'|---' * 5}|")
    for name in arguments.names:
        work = WORKLOADS[name]
        pair, rates = [(theirs(work), arguments.threads), (ours(work), 1)], ([], [])
        for turn in range(arguments.turns + 1):
            for (advance, threads), own in zip(pair, rates, strict=True):
                torch.set_num_threads(threads)
                own.append(rate(advance, work.steps)) if turn else advance(2048)
        ratios = [new / old for old, new in zip(*rates, strict=True)]
        figures = " | ".join(f"{median(it):,.0f}" for it in rates)
        spread = f"{median(ratios):.1f}x | {min(ratios):.1f} to {max(ratios):.1f}"
        print(f"| {name}, {work.env} | {figures} | {spread} |", flush=True)
