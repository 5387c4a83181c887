"""AgileRL on the DQN task of `evolution.py`. It needs an environment of its own:

    python -m venv /tmp/agilerl && /tmp/agilerl/bin/pip install agilerl==2.58.0 peft 'gymnasium[box2d]'
    /tmp/agilerl/bin/python benchmarks/evolution_agilerl.py

It has its README's four members, its own network and mutations, and Sapwood's start, ranges and rate of
updates. It mutates all members after its last comparison, so it is credited with the best of them on the
very episodes that are reported.
"""

import argparse
import time

import gymnasium
import torch
from agilerl import LocalTrainer
from agilerl.arena.models.algorithms.dqn import DQNSpec
from agilerl.arena.models.env import GymEnvSpec
from agilerl.arena.models.hpo import MutationSpec, RLHyperparameter
from agilerl.arena.models.training import TrainingSpec

ENV, SIZE, GENERATIONS = "LunarLander-v3", 4, 10
RANGES = {"lr": RLHyperparameter(min=5e-5, max=1e-2), "tau": RLHyperparameter(min=0.003, max=0.1)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000, help="of all members together")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    each, started = arguments.steps // SIZE, (time.perf_counter(), time.process_time())
    trainer = LocalTrainer(
        algorithm=DQNSpec(lr=1e-5, tau=0.02, batch_size=128, learn_step=4),
        environment=GymEnvSpec(name=ENV, num_envs=4, sync=True),
        training=TrainingSpec(pop_size=SIZE, max_steps=each, evo_steps=each // GENERATIONS),
        mutation=MutationSpec(rl_hp_selection=RANGES, rand_seed=arguments.seed),
        hpo=True,
    )
    members, _ = trainer.train()
    wall, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
    fresh = gymnasium.make_vec(ENV, 100, vectorization_mode="sync")
    best = max(members, key=lambda member: member.test(fresh))
    print(f"Return {best.fitness[-1]:.0f} with lr {best.lr:g}, in {wall:.0f} s and {cpu:.0f} s of CPU.")
