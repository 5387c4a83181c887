from types import SimpleNamespace

import pytest

from sapwood.config.loading import load_manifest
from sapwood.core.episodes import Call, Rollout, Trace
from sapwood.training.batches import make_batch
from sapwood.training.metrics import StepStats, idle_seconds, step_metrics


def metrics_of(*groups):
    batch = make_batch(groups, load_manifest({"model": "none", "reward": "math"}), lambda role: role)
    return step_metrics(1, batch, StepStats({}, 0, 1, 1), None)


def group(*pairs):
    return [Rollout(0, 0, calls=(Call((), "", "stop", 1, size),), reward=reward) for reward, size in pairs]


def test_length_is_compared_within_groups_that_are_not_flat():
    longer, mixed = group((1, 10), (2, 20), (3, 30)), group((0, 1), (0, 2), (1, 3))
    assert metrics_of(longer, mixed, group((9, 1), (9, 5)))["length_bias"] == pytest.approx((1 + 2 / 3) / 2)
    assert metrics_of(group((1, 9), (2, 1)), group((8, 99), (9, 91)))["length_bias"] == -1


def test_a_policy_that_is_sure_has_an_entropy_of_plain_zero():
    sure = Rollout(0, 0, {"agent": Trace((1, 2), (-1, 0), (1,), (0.0,))}, reward=1)
    assert str(metrics_of([sure])["sampled_entropy"]) == "0.0"


def test_calls_that_overlap_count_once():
    first = Rollout(0, 0, reward=0, seconds=10, generation_intervals=((0, 3), (1, 2), (2, 4)))
    second = Rollout(0, 1, reward=0, seconds=10, generation_intervals=((3, 5), (8, 9)))
    assert metrics_of([first, second])["tool_share"] == pytest.approx(1 - 7 / 20)
    batches = [SimpleNamespace(groups=[[rollout]]) for rollout in (first, second)]
    assert (idle_seconds(batches, 0, 10), idle_seconds(batches, 4, 10)) == (4, 4)
