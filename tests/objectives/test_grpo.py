import random

import numpy as np
import pytest
import torch

from sapwood.contracts.learning import LossInput
from sapwood.objectives.advantages import group_advantages
from sapwood.objectives.grpo import grpo_loss
from sapwood.objectives.schedules import rate_share


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("off_policy", [False, True])
def test_the_gradient_is_that_of_the_clipped_surrogate_at_the_first_update(off_policy, seed):
    torch.manual_seed(seed)
    logprobs, sampled, advantages = (
        (-3 * torch.rand(20)).requires_grad_(),
        -3 * torch.rand(20),
        torch.randn(20),
    )
    ratio = (logprobs - logprobs.detach()).exp()
    expected = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    if off_policy:
        expected = expected * torch.minimum(logprobs.detach().exp() / sampled.exp(), torch.tensor(2.0))
    found = grpo_loss(LossInput(logprobs, sampled, advantages, torch.zeros(20)), off_policy=off_policy).losses
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses.sum(), logprobs) for losses in (found, expected)))


@pytest.mark.parametrize("seed", range(10))
def test_advantages_are_centred_and_optionally_scaled(seed):
    rng = random.Random(seed)
    rewards = np.array([rng.gauss(3, 2) for _ in range(rng.randint(2, 9))])
    centred = rewards - rewards.mean()
    assert group_advantages(rewards.tolist()) == pytest.approx(centred)
    assert group_advantages(rewards.tolist(), True) == pytest.approx(centred / rewards.std(ddof=1), rel=1e-4)


def test_a_flat_group_has_exactly_no_advantage():
    assert group_advantages([0.1] * 3, True) == [0, 0, 0]


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules_warm_up_and_then_fall(schedule, shares):
    assert [rate_share(schedule, step, 5, 2) for step in range(1, 6)] == pytest.approx(shares)
