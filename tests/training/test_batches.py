import pytest
from scripted import END, reply
from tiny import trace_of

from sapwood import RunError
from sapwood.contracts.episodes import Failure, Rollout
from sapwood.manifest.schema import Grpo
from sapwood.rollout.health import Health
from sapwood.training.batches import make_batch
from sapwood.training.evaluation import summarise


def rollout(outcome, tokens=2):
    trace = trace_of([5], reply([6] * (tokens - 1) + [END] if tokens else []))
    if isinstance(outcome, str):
        return Rollout(0, 0, trace, failure=Failure(outcome, "agent", "Oops: it broke", "the traceback"))
    return Rollout(0, 0, trace, reward=outcome)


def test_the_policys_failure_gets_the_groups_lowest_reward_and_others_are_left_out():
    group = [rollout(it) for it in (4.0, 1.0, "policy", "grader", "plumbing")]
    assert make_batch([group], Grpo(), None).advantages == [[2, -1, -1, None, None]]
    batch = make_batch([group], Grpo(), -2.0)
    assert (batch.advantages, [it.weight for it in batch.examples]) == ([[3, 0, -3, None, None]], [1 / 6] * 3)


@pytest.mark.parametrize(
    ("normalize", "weights"), [("tokens", [1 / 20, 1 / 20]), ("episodes", [1 / 4, 1 / 36])]
)
def test_flat_groups_are_skipped_but_stay_in_the_denominator(normalize, weights):
    groups = [[rollout(1.0, 1), rollout(0.0, 9)], [rollout(1.0, 5), rollout(1.0, 5)]]
    skipping, whole = (
        make_batch(groups, Grpo(normalize=normalize, skip_flat_groups=it), None) for it in (True, False)
    )
    assert [example.weight for example in skipping.examples] == weights
    assert (whole.examples[:2], len(whole.examples)) == (skipping.examples, 4)


@pytest.mark.parametrize(
    ("group", "reason"),
    [
        ([rollout(1.0), rollout(1.0)], "every group is flat"),
        ([rollout("policy"), rollout("policy")], "every group is flat"),
        ([rollout("grader"), rollout("grader")], "no scored episode called the model"),
        ([rollout(1.0, 0), rollout(0.0, 0)], "no scored episode called the model"),
    ],
)
def test_a_step_with_nothing_to_learn_says_why(group, reason):
    assert make_batch([group], Grpo(), None).skipped == reason


def test_evaluation_scores_the_policys_failures_and_leaves_out_the_rest():
    groups = [[rollout(it)] for it in (1.0, 1.0, "policy", "grader")]
    summary = summarise(groups, None)
    assert (summary.reward, summary.episodes, summary.failed_episodes) == (pytest.approx(2 / 3), 4, 2)
    assert summarise(groups, -2.0).reward == 0
    assert summarise([[rollout("grader")]], None).reward is None


def test_intervals_are_wilsons_for_pass_or_fail_and_students_otherwise():
    assert summarise([[rollout(0.0)]] * 10, None).interval == pytest.approx((0, 0.2775), abs=1e-4)
    spread = summarise([[rollout(float(value))] for value in range(10)], None)
    assert spread.interval == pytest.approx((2.334, 6.666), abs=0.005)


def test_a_run_stops_only_when_nearly_everything_fails(caplog):
    health = Health(0.95)
    for outcome in [1.0] * 10 + ["policy"] * 90:
        health.observe([rollout(outcome)], "line 3")
    health.check()
    for _ in range(6):
        health.observe([rollout("policy")], "line 3")
    with pytest.raises(RunError, match=r"(?s)96 of the last 100.*agent failed on line 3.*the traceback"):
        health.check()
    assert caplog.text.count("the traceback") == 1


def test_an_agent_that_never_calls_the_model_stops_the_run():
    health = Health(0.95)
    health.observe([rollout(1.0, tokens=0)] * 16, "line 1")
    with pytest.raises(RunError, match="never called the model"):
        health.check()


def test_a_failure_that_ties_with_success_is_noticed():
    group = [rollout(1.0), rollout("policy")]
    assert [make_batch([group], Grpo(), it).spares_failures for it in (None, 0.0)] == [True, False]
