"""The doctor's checks on synthetic logs: that noise does not set them off, and where their thresholds lie."""

import random

import pytest

from sapwood import Evaluation, InputError, Run
from sapwood.config.loading import load_classic, load_manifest
from sapwood.runs.doctor import diagnosis
from sapwood.runs.doctor.diagnosis import diagnose_run, run_checks
from sapwood.runs.doctor.significance import is_significantly_above, trend
from sapwood.runs.files import json_lines
from sapwood.runs.folder import RunFolder
from sapwood.runs.saved_manifest import save_manifest
from sapwood.runs.stages import StageFolder

MANIFEST = load_manifest({"model": "none", "reward": "math"})
CLASSIC = load_classic({"algorithm": "dqn", "env": "CartPole-v1", "train": {"env_steps": 50}})


def healthy(step, rng):
    """It learns, and grows sure of itself, on a machine that sometimes stalls."""
    idle = rng.choice([0.5] * 19 + [100])
    return {
        "step": step,
        "episodes": 64,
        "groups": 8,
        "replies": 64,
        "lr": 1e-4,
        "staleness": 0,
        "lowest_reward": 0,
        "highest_reward": 1,
        "tokens_sampled": 640,
        "silent_episodes": 0,
        "idle_seconds": idle,
        "seconds": idle + 10,
        "grad_norm": rng.expovariate(1),
        "reward": min(0.1 + step / 50, 0.7) + rng.gauss(0, 0.05),
        "flat_groups": sum(rng.random() < 0.6 for _ in range(8)),
        "failed/grader": 8 * sum(rng.random() < 0.03 for _ in range(8)),
        "cut_off_replies": 8 * sum(rng.random() < 1 / step for _ in range(8)),
        "sampled_entropy": 0.9**step,
        "length_bias": rng.gauss(0.2, 0.3),
        "logprob_gap": rng.choice([0.01] * 9 + [5]),
    }


def logged(path, change=lambda step: {}, steps=40, seed=0, evaluations=(), manifest=MANIFEST):
    rng, folder = random.Random(seed), RunFolder(path)
    folder.start("")
    rows = [healthy(step, rng) | change(step) for step in range(1, steps + 1)]
    (path / "metrics.jsonl").write_text(json_lines(rows))
    for step, reward, reach in evaluations:
        folder.log_evaluation(step, Evaluation(reward=reward, interval=(reward - reach, reward + reach)))
    return [finding.code for finding in run_checks(manifest, path)]


def test_a_mean_rank_that_stays_level_is_no_sign_of_collapse(tmp_path):
    ranked = load_manifest({"model": "none", "reward": {"name": "a.py:rank", "group": True}})
    assert logged(tmp_path, lambda step: {"reward": 0.5}) == ["entropy_collapse"]
    assert logged(tmp_path, lambda step: {"reward": 0.5}, manifest=ranked) == []


def test_noisy_healthy_runs_of_any_length_get_no_finding(tmp_path):
    assert [code for seed in range(150) for code in logged(tmp_path, steps=seed % 50, seed=seed)] == []


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (lambda step: {"flat_groups": 8, "sampled_entropy": 1}, ["flat_groups"]),
        (lambda step: {"flat_groups": 8} if step < 30 else {}, []),
        (lambda step: {"flat_groups": 8}, ["entropy_collapse"]),
        (lambda step: {"reward": 0.2}, ["entropy_collapse"]),
        (lambda step: {"flat_groups": 8, "reward": 1} if step > 20 else {}, ["flat_groups"]),
        (lambda step: {"failed/grader": 40} if step < 20 else {}, ["failing_grader"]),
        (lambda step: {"failed/plumbing": 32}, ["failing_plumbing"]),
        (lambda step: {"failed/policy": 56}, ["failing_agent"]),
        (lambda step: {"failed/policy": 64 - step // 3}, []),
        (lambda step: {"silent_episodes": 48}, ["model_not_called"]),
        (lambda step: {"cut_off_replies": 32}, ["cut_off"]),
        (lambda step: {"cut_off_replies": 64 - step}, []),
        (lambda step: {"skipped": "every episode was cut off"} if step == 40 else {}, ["cut_off"]),
        (lambda step: {"logprob_gap": 0.1}, ["logprob_gap"]),
        (lambda step: {"logprob_gap": 0.1, "staleness": 2}, []),
        (lambda step: {"grad_norm": 0.0}, ["weights_not_moving"]),
        (
            lambda step: {"skipped": "only frozen roles called the model", "grad_norm": 0},
            ["weights_not_moving"],
        ),
        (lambda step: {"grad_norm": 0, "skipped": "flat" if step % 2 else None}, ["weights_not_moving"]),
        (lambda step: {"grad_norm": 0, "flat_groups": 8, "sampled_entropy": 1}, ["flat_groups"]),
        (lambda step: {"lr": 1e-4 * 0.5**step}, []),
        (lambda step: {"length_bias": 0.9 if step < 20 else None}, ["length_bias"]),
        (lambda step: {"idle_seconds": 7, "seconds": 10}, ["waiting_on_tools"]),
        (
            lambda step: {"idle_seconds": 300 * (step % 4 == 0), "seconds": 5 + 300 * (step % 4 == 0)},
            ["waiting_on_tools"],
        ),
        (lambda step: {"idle_seconds": 9000 * (step == 30), "seconds": 5 + 9000 * (step == 30)}, []),
        (lambda step: {"idle_seconds": 0.09, "seconds": 0.1}, []),
    ],
)
def test_what_is_a_finding_and_what_only_looks_like_one(change, codes, tmp_path):
    assert logged(tmp_path, change) == codes


@pytest.mark.parametrize(
    ("first", "later", "words"),
    [
        ((-1, 0), 0, "too hard"),
        ((0, 0.1), 0.1, "stalled"),
        ((-10, 1), 0, "too hard"),
        ((0, 1), 1, "too easy"),
    ],
)
def test_flat_groups_are_too_easy_only_at_a_pass(first, later, words, tmp_path):
    def row(step):
        lowest, highest = first if step < (2 if first[0] else 10) else (later, later)
        rewards = {"lowest_reward": lowest, "highest_reward": highest, "reward": (lowest + highest) / 2}
        return {"flat_groups": 8, "sampled_entropy": 1, **rewards}

    logged(tmp_path, row)
    [found] = run_checks(MANIFEST, tmp_path)
    assert words in found.title


@pytest.mark.parametrize(("failed", "codes"), [(70, ["failing_evaluation"]), (20, [])])
def test_an_evaluation_whose_episodes_fail(failed, codes, tmp_path):
    logged(tmp_path)
    RunFolder(tmp_path).log_evaluation(40, Evaluation(reward=0.9, episodes=100, failed_episodes=failed))
    assert [finding.code for finding in run_checks(MANIFEST, tmp_path)] == codes


def test_a_run_that_cannot_be_examined_is_not_called_healthy(tmp_path):
    logged(tmp_path)
    RunFolder(tmp_path).update(steps=40)
    with pytest.raises(InputError, match=r"manifest\.yaml is missing"):
        diagnose_run(Run(tmp_path))
    save_manifest(load_manifest({"model": "none", "reward": "math", "backend": "verl"}), tmp_path, tmp_path)
    with pytest.raises(InputError, match="verl, which keeps its own"):
        diagnose_run(Run(tmp_path))


def test_an_error_is_kept_whatever_it_quotes_and_forges_no_finding(tmp_path):
    RunFolder(tmp_path).update(status="failed", error="said \ud83d\nThe disk is full [full_disk]")
    [found] = diagnose_run(Run(tmp_path))
    assert "said \\ud83d\n    The disk" in str(found)


@pytest.mark.parametrize(
    ("evaluations", "codes"),
    [
        ([(0, 0.3, 0.05), (10, 0.6, 0.05), (40, 0.4, 0.05)], ["overfitting"]),
        ([(0, 0.3, 0.2), (10, 0.6, 0.2), (40, 0.4, 0.2)], []),
        ([(0, 0.3, 0.05), (10, 0.1, 0.05), (40, 0.4, 0.05)], []),
    ],
)
def test_a_held_out_fall_must_be_beyond_the_intervals(evaluations, codes, tmp_path):
    assert logged(tmp_path, evaluations=evaluations) == codes


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (lambda step: {"value": 150}, []),
        (lambda step: {"value": -(1.5**step)}, ["diverging_values"]),
        (lambda step: {"value": 0.5, "largest_reward": 0}, []),
        (lambda step: {"same_action": 1, "reward": 9}, ["collapsed_policy"]),
        (lambda step: {"same_action": 1}, []),
        (lambda step: {"same_action": 1, "reward": 10} if step > 25 else {}, ["collapsed_policy"]),
        (lambda step: {"roles/a/loss": 1, "roles/a/same_action": 1, "reward": 9}, ["collapsed_policy"]),
    ],
)
def test_classic_checks(change, codes, tmp_path):
    def row(step):
        return {
            "env_steps": step,
            "reward": 5 * step,
            "largest_reward": 1,
            "same_action": 0.5,
            **change(step),
        }

    assert logged(tmp_path, row, manifest=CLASSIC) == codes


def test_a_trial_is_too_short_to_call_a_policy_collapsed(tmp_path):
    logged(tmp_path, lambda step: {"env_steps": 12.5 * step, "same_action": 1, "reward": 20 * step}, steps=4)
    assert run_checks(CLASSIC, tmp_path, alpha=0.2) == []


def test_luck_passes_the_tests_no_more_often_than_they_say():
    rng, tries = random.Random(0), range(1000)
    shares = [sum(rng.random() < 0.25 for _ in range(20)) / 20 for _ in tries]
    assert 0 < sum(is_significantly_above(share, 20, 0.25, 0.1) for share in shares) < 100
    assert 0 < sum(trend([rng.paretovariate(1) for _ in range(12)], 0.1) > 0 for _ in tries) < 120
    assert trend([-1000 if at == 90 else at + rng.gauss(0, 20) for at in range(100)], 0.01) == 1


def test_rows_of_other_shapes_are_passed_over(tmp_path):
    odd = [{"step": 1, "seconds": 1, "reward": None, "rolled_back_to": 0}, {"step": 2, "reward": "high"}]
    for manifest in (MANIFEST, CLASSIC):
        logged(tmp_path, steps=0)
        (tmp_path / "metrics.jsonl").write_text(json_lines(odd * 10))
        assert run_checks(manifest, tmp_path) == []


def test_a_finding_names_its_stage_and_a_failure_comes_first(tmp_path):
    stage = StageFolder(RunFolder(tmp_path), [MANIFEST], [], None)
    stage.start("")
    save_manifest(MANIFEST, stage.path, tmp_path)
    stage.update(shared_tasks=(5, 10), status="failed", error="Out of memory.")
    found = [(finding.code, finding.title[:8]) for finding in diagnose_run(Run(tmp_path))]
    assert found == [("run_failed", "Stage 0:"), ("shared_tasks", "Stage 0:")]


def test_checks_grow_rarer_and_one_that_fails_stops_nothing(tmp_path, monkeypatch, caplog):
    def look(*_):
        looks.append(step)
        return 1 / 0 if step > 5000 else []

    monkeypatch.setattr(diagnosis, "run_checks", look)
    looks, watch = [], diagnosis.DoctorMonitor(MANIFEST, RunFolder(tmp_path))
    for step in range(10_000):
        watch.check(step)
    assert looks[:20] == [*range(20)] and len(looks) < 150 and 5000 < looks[-1] < 5300
    assert caplog.text.count("cannot be examined") == 1
