from functools import partial

import numpy as np
import pytest
import torch
from probes import Chain, Forbidden, Leavers, Match, Relay, choices, inputs, trained

PPO = {"name": "ppo", "rollout_steps": 16, "epochs": 4, "lr": 1e-2, "normalize_rewards": False}
REPLAYED = {"learning_starts": 32, "updates_per_step": 0.25, "batch_size": 32, "lr": 1e-2, "tau": 0.2}
REPLAYED |= {"schedule": "linear"}
DQN, DDPG, TD3 = ({"name": name, **REPLAYED} for name in ("dqn", "ddpg", "td3"))
PLAIN_DQN = DQN | {"double": False, "dueling": False, "n_step": 1}
EVERY = {
    "ppo": (PPO, False),
    "ppo in a box": (PPO, True),
    "dqn": (DQN, False),
    "plain dqn": (PLAIN_DQN, False),
    "prioritized dqn": (DQN | {"prioritized": True}, False),
    "ddpg": (DDPG, True),
    "td3": (TD3, True),
}
every = pytest.mark.parametrize(("algorithm", "continuous"), EVERY.values(), ids=EVERY)


def squad_of(algorithm, kind, members=({},), steps=1000, **options):
    steps *= 3 if algorithm["name"].endswith("ppo") else 1
    return trained(algorithm, {"name": partial(kind, **options), "count": 4}, steps, members)


@torch.no_grad()
def values(agent, *signals):
    """[members, signals]"""
    seen = inputs(agent, *signals)
    if hasattr(agent, "networks"):
        return agent.networks.critic(seen)[..., 0].numpy()
    if hasattr(agent, "critics"):
        return agent.critics(seen, agent.actor(seen).tanh())[:, 0].numpy()
    return agent.values(agent.network, seen).amax(-1).numpy()


def check_matches(agent):
    if agent.team.actions.continuous:
        assert np.ravel(choices(agent, -1, 1)) == pytest.approx([1, 3], abs=0.3)
    else:
        assert choices(agent, -1, 1) == [0, 1]


@every
def test_it_learns_the_action_that_the_observation_asks_for(algorithm, continuous):
    check_matches(squad_of(algorithm, Match, continuous=continuous).agents["agent"])


@every
def test_each_member_discounts_by_its_own_gamma_and_stops_at_termination(algorithm, continuous):
    squad = squad_of(algorithm, Chain, [{"gamma": 0.9}, {"gamma": 0.5}], 600, continuous=continuous)
    assert values(squad.agents["agent"], -1, 1) == pytest.approx(np.array([[0.9, 1], [0.5, 1]]), abs=0.05)


@every
def test_a_time_limit_is_not_the_end_of_the_future(algorithm, continuous):
    squad = squad_of(algorithm | {"gamma": 0.5}, Chain, continuous=continuous, endless=True)
    assert values(squad.agents["agent"], -1, 1)[0] == pytest.approx([1, 2], abs=0.1)


@pytest.mark.parametrize("algorithm", [PPO, DQN, PLAIN_DQN], ids=["ppo", "dqn", "plain dqn"])
def test_an_illegal_action_is_never_played(algorithm):
    assert choices(squad_of(algorithm, Forbidden, steps=400).agents["agent"], -1) == [1]


@pytest.mark.parametrize(
    ("algorithm", "kind", "continuous"),
    [(PPO | {"name": "ippo"}, Leavers, True), (PPO | {"name": "ippo"}, Relay, False), (DQN, Relay, False)],
    ids=["ippo at once", "ippo in turns", "dqn in turns"],
)
def test_each_of_several_agents_learns_from_its_own_reward(algorithm, kind, continuous):
    for agent in squad_of(algorithm, kind, continuous=continuous).agents.values():
        check_matches(agent)


@pytest.mark.parametrize("algorithm", [PPO, DQN, TD3], ids=["ppo", "dqn", "td3"])
def test_a_member_with_no_learning_rate_stays_as_it_was_while_another_learns(algorithm):
    before, after = (
        squad_of(algorithm, Match, [{"lr": 0.0}, {}], steps, continuous=algorithm is TD3).agents["agent"]
        for steps in (0, 100)
    )
    assert torch.equal(before.optimizer.flat[0], after.optimizer.flat[0])
    assert (before.optimizer.flat[1] != after.optimizer.flat[1]).float().mean() > 0.3
