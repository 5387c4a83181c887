"""Whole runs of every classic algorithm on a GPU, or on the second device."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.numpy import load_file
from support.probes import Forbidden, Helpers, Leavers, Match, Recall, Relay, train_policy
from support.second_device import count_waits

import sapwood
from sapwood.config.classic_algorithms import ClassicAlgorithmSettings

ON_POLICY = {"rollout_steps": 8, "epochs": 1}
OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "updates_per_step": 0.125}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
CONTINUOUS = partial(Match, continuous=True)


class Pictures(Match):
    """The sign is shown as a picture's brightness, beside a number and a choice."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8),
        number=Match.observation_space,
        kind=spaces.Discrete(3),
    )

    def show(self, number):
        return {"image": np.full((36, 36, 3), 100 + 100 * self.sign, np.uint8), "number": number, "kind": 1}

    def reset(self, **options):
        return self.show(super().reset(**options)[0]), {}

    def step(self, action):
        number, *rest = super().step(action)
        return self.show(number), *rest


CASES = {
    "ppo": (ON_POLICY | NORMALIZED, Forbidden, {}),
    "ppo in a box": (ON_POLICY, CONTINUOUS, {}),
    "ppo with memory": (ON_POLICY | {"sequence_length": 4}, Recall, {"network": {"name": "lstm"}}),
    "ppo on pictures": (ON_POLICY, Pictures, {}),
    "ippo": (ON_POLICY, Relay, {}),
    "dqn": (OFF_POLICY | NORMALIZED | {"prioritized": True}, Forbidden, {}),
    "dqn on pictures": (OFF_POLICY, Pictures, {}),
    "rainbow": (OFF_POLICY, Forbidden, {}),
    "ddpg": (OFF_POLICY, CONTINUOUS, {}),
    "td3": (OFF_POLICY, CONTINUOUS, {}),
    "sac": (OFF_POLICY, CONTINUOUS, {}),
    "maddpg": (OFF_POLICY, Helpers, {}),
    "matd3": (OFF_POLICY | {"updates_per_step": 0.25}, partial(Leavers, continuous=True), {}),
    "neural_ucb": ({"updates_per_step": 0.125}, Match, {}),
    "neural_ts": ({"updates_per_step": 0.125}, Match, {}),
    "cql": ({"batch_size": 8}, Match, {}),
    "cql in a box": ({"batch_size": 8}, CONTINUOUS, {}),
    "ppo as a population": (
        ON_POLICY,
        Match,
        {"population": {"size": 3, "generations": 2, "architecture": 1}},
    ),
    "dqn as a population": (
        OFF_POLICY,
        Match,
        {"population": {"size": 3, "generations": 2, "architecture": 1}},
    ),
}


def test_rainbows_atoms_reach_the_device_though_linspace_ignores_the_default(accelerator, monkeypatch):
    monkeypatch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))
    policy = train_policy({"name": "rainbow"}, {"name": Match}, 0, train={"device": accelerator})
    assert not policy.algorithms["agent"].atoms.is_cpu


def test_no_algorithm_is_left_out():
    assert {case.split()[0] for case in CASES} == set(ClassicAlgorithmSettings.registry.classes)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in ("ppo", "dqn") else pytest.mark.outside) for case in CASES],
)
def test_it_trains_resumes_and_then_acts_on_a_cpu(case, accelerator, tmp_path):
    (options, env, settings), name = CASES[case], case.split()[0]
    settings = settings | {"network": {"hidden": [8]} | settings.get("network", {})}
    settings |= {"algorithm": {"name": name, **options}, "env": {"name": env, "count": 2}, "quiet": True}
    settings |= {"eval": {"episodes": 2}, "out": tmp_path / "run"}
    unit, length = "env_steps", 96 if "population" in settings else 48
    if name == "cql":
        unit, length, settings["data"] = "updates", 3, str(tmp_path / "random.hdf5")
        sapwood.evaluate(
            env=env, eval={"episodes": 16, "random_share": 1}, record=settings["data"], quiet=True
        )

    with count_waits() as waits:
        first = sapwood.train(train={"device": accelerator, unit: length}, **settings)
    assert waits or torch.cuda.is_available(), "the run did not use the second device"
    before = load_file(first.checkpoint / "agents.safetensors")
    run = sapwood.train(train={"device": accelerator, unit: 2 * length}, resume=True, **settings)
    after = load_file(run.checkpoint / "agents.safetensors")
    assert all(np.isfinite(array).all() for array in after.values())
    steps = [key for key in after if key.endswith("optimizer.steps")]
    assert steps and all(after[key] > before[key] > 0 for key in steps)
    there, here = (
        sapwood.evaluate(run, env=env, train={"device": device}, quiet=True)
        for device in (accelerator, "cpu")
    )
    assert there.reward == pytest.approx(here.reward, abs=1e-3)
