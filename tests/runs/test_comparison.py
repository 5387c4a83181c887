"""The paired comparison of kept evaluations, and the coverage of its interval."""

import json

import numpy as np
import pytest

from sapwood.core.episodes import Call, Failure, Rollout
from sapwood.core.errors import InputError
from sapwood.runs.comparison import compare_scores, paired_interval
from sapwood.runs.episodes import transcript
from sapwood.runs.evaluations import Evaluation, student_t_interval
from sapwood.runs.kept_evaluations import EvaluationOutput
from sapwood.runs.task_scores import kept_scores

FAILED, LOST = Failure("policy", "agent", "it crashed"), Failure("plumbing", "agent", "it was down")


@pytest.fixture
def keep(tmp_path):
    def keep(name, results, failure_reward=0.0, grader="same"):
        """`results` has a task, and then the reward or failure of each of its episodes."""
        rows = []
        for index, (task, *outcomes) in enumerate(results):
            task = {**task} if isinstance(task, dict) else {"prompt": task}
            eval_set = {"eval_set": task.pop("set")} if "set" in task else {}
            call = Call(({"role": "user", "content": task["prompt"]},), "reply", "stop", 1, 1)
            for sample, outcome in enumerate(outcomes):
                ending = {"failure" if isinstance(outcome, Failure) else "reward": outcome}
                rows.append(transcript(Rollout(index, sample, calls=(call,), task=task, **ending)))
                rows[-1] |= eval_set
        (folder := tmp_path / name).mkdir(exist_ok=True)
        EvaluationOutput(Evaluation(failure_reward=failure_reward), None, name, grader, rows).write(folder)
        return kept_scores(folder, name)

    return keep


def test_tasks_are_paired_by_content_whatever_their_order(keep):
    a = keep(
        "a", [("up", 0, 0), ("down", 1, 1), ({"prompt": "same", "n": 1}, 1, 0), ("half", 0, 0), ("a", 1)]
    )
    b = keep(
        "b", [("b", 0), ("half", 1, 0), ({"n": 1, "prompt": "same"}, 0, 1), ("down", 0, 1), ("up", 1, 1)]
    )
    result = compare_scores(a, b)
    assert (result.a.reward, result.b.reward, result.difference) == (0.375, 0.625, 0.25)
    assert (result.tasks, result.unpaired_tasks, result.verdict) == (4, 2, "inconclusive")
    changes = [(each.label, each.task_index_a, each.task_index, each.a, each.b) for each in result.better]
    assert changes == [("up", 0, 4, 0, 1), ("half", 3, 1, 0, 0.5)]
    assert [each.task for each in result.worse] == [{"prompt": "down"}]
    assert result.notes == ["2 tasks have a score on one side only, and are left out."]


def test_swapping_the_sides_mirrors_the_result(keep):
    passes = {"a": 5, "b": 20}
    a, b = (keep(name, [(str(n), float(n < passes[name])) for n in range(30)]) for name in passes)
    forward, backward = compare_scores(a, b), compare_scores(b, a)
    assert (forward.verdict, backward.verdict) == ("better", "worse")
    assert backward.interval == pytest.approx((-forward.interval[1], -forward.interval[0]))
    assert len(forward.better) == len(backward.worse) == 15


def test_a_failure_costs_both_sides_the_same_and_a_lost_episode_is_left_out(keep):
    a = keep("a", [("x", FAILED), ("y", -3.0), ("z", 1.0), ("w", 1.0)], failure_reward=-3.0)
    b = keep("b", [("x", FAILED), ("y", FAILED), ("z", 1.0, LOST), ("w", LOST)], grader="other")
    result = compare_scores(a, b)
    assert (result.difference, result.tasks, result.unpaired_tasks) == (0, 3, 1)
    assert "2 of B's episodes failed, and each scores -3." in result.notes
    assert "may not be graded alike" in result.notes[0]


def test_copies_of_a_task_count_as_they_do_in_the_evaluation(keep):
    result = compare_scores(
        keep("a", [("x", 0), ("x", 0), ("y", 0)]), keep("b", [("x", 1), ("x", 1), ("y", 0)])
    )
    assert (result.tasks, result.difference) == (3, pytest.approx(2 / 3))
    assert result.notes[0].startswith("1 of the 2 tasks that changed repeat another's text")


def test_equal_models_get_an_interval_that_is_no_point(keep):
    a, b = (keep(name, [(str(n), 1.0) for n in range(20)]) for name in "ab")
    low, high = compare_scores(a, b).interval
    assert -low == high > 0.09


def test_a_difference_in_pass_rates_is_at_most_1(keep):
    a, b = (keep(str(reward), [(str(n), reward) for n in range(5)]) for reward in (0, 1))
    low, high = compare_scores(a, b).interval
    assert 0 < low < high == 1


def test_the_first_set_that_both_sides_have_is_compared_unless_one_is_named(keep):
    def sets(side, **ranges):
        return keep(side, [({"prompt": str(n), "set": name}, 1) for name in ranges for n in ranges[name]])

    def chosen(*arguments):
        result = compare_scores(*arguments)
        return result.a.eval_set, result.b.eval_set, result.tasks

    a, plain = sets("a", main=range(6), new=range(10, 13)), keep("c", [(str(n), 1) for n in (10, 11)])
    grown, other = sets("b", main=range(1, 9), new=range(10, 13)), sets("d", own=range(4, 10), test=(10, 11))
    assert (chosen(a, grown), chosen(a, grown, "new")) == (("main", "main", 5), ("new", "new", 3))
    assert chosen(a, other) == chosen(a, other, "new") == chosen(a, other, "test") == ("new", "test", 2)
    assert chosen(plain, a) == chosen(plain, a, "new") == (None, "new", 2)
    with pytest.raises(InputError, match=r'a has no held-out set "neww"\. Did you mean "new"'):
        chosen(a, grown, "neww")
    with pytest.raises(InputError, match='c has no held-out set "new"'):
        chosen(plain, plain, "new")


def test_a_label_leaves_out_the_instructions_that_every_task_begins_with(keep):
    tasks = [f"{'Name the queue of this ticket. ' * 9}Ticket: {text}" for text in ("lost card", "low limit")]
    a, b = (keep(str(reward), [(task, reward) for task in tasks]) for reward in (0, 1))
    assert [change.label for change in compare_scores(a, b).better] == ["... lost card", "... low limit"]


def test_a_large_task_is_paired_but_not_kept(keep):
    large = [({"prompt": str(n), "page": "x" * 100_000}, reward) for n, reward in enumerate((0, 1))]
    result = compare_scores(keep("a", large), keep("b", [(task, 1) for task, _ in large]))
    assert [(change.label, change.task) for change in result.better] == [("0", None)]


def test_other_tasks_and_damaged_files_are_refused_by_name(keep, tmp_path):
    with pytest.raises(InputError, match="a and b have scores for 0 of the same tasks"):
        compare_scores(keep("a", [("x", 0), ("y", 0)]), keep("b", [("v", 1), ("w", 1)]))
    with (tmp_path / "a/episodes/eval-000000.jsonl").open("a") as file:
        file.write(json.dumps(["no episode"]) + "\n")
    with pytest.raises(InputError, match=r"eval-000000\.jsonl line 3 is damaged"):
        kept_scores(tmp_path / "a", "a")


def pass_or_fail(rng, shape, better, worse):
    return rng.choice([1.0, -1.0, 0.0], shape, p=[better, worse, 1 - better - worse]), better - worse


def sampled(rng, shape, samples=4, gain=0.1):
    """Each task has a pass rate of its own, and B makes good a share of A's misses."""
    rates = rng.beta(0.5, 0.5, shape)
    a, b = (rng.binomial(samples, rate) / samples for rate in (rates, rates + gain * (1 - rates)))
    return b - a, gain / 2


CASES = {
    "equal": lambda rng, shape: pass_or_fail(rng, shape, 0.15, 0.15),
    "large gain": lambda rng, shape: pass_or_fail(rng, shape, 0.6, 0.05),
    "rare changes": lambda rng, shape: pass_or_fail(rng, shape, 0.04, 0.005),
    "four samples": sampled,
    "normal": lambda rng, shape: (rng.normal(5, 0.1, shape), 5),
    "skewed": lambda rng, shape: (rng.exponential(1, shape), 1),
}


def coverage(case, tasks, interval, trials=1000):
    differences, truth = CASES[case](np.random.default_rng(0), (trials, tasks))
    return np.mean([low <= truth <= high for low, high in map(interval, differences.tolist())])


@pytest.mark.parametrize("tasks", [30, 150])
@pytest.mark.parametrize("case", CASES)
def test_the_interval_covers_the_truth_about_95_times_in_100(case, tasks):
    most = 1.0 if case == "rare changes" else 0.98  # a count that is mostly 0, 1 or 2 allows no exact level
    assert 0.925 <= coverage(case, tasks, lambda differences: paired_interval(differences, 1.0)) <= most


def test_students_interval_alone_would_not_cover_rare_changes():
    assert coverage("rare changes", 30, student_t_interval) < 0.8
