"""Dividing episodes among ranks, and cutting a rank's tree into passes."""

import random

import numpy as np
import pytest
from support.naive import random_examples
from support.trees import group, rewritten_conversation

from sapwood.engine.learner.packing import count_distinct_tokens, divide_among_ranks, split_into_branches
from sapwood.engine.learner.pass_plan import PassPlan


def shares_of(traces, world_size=1):
    episodes = [split_into_branches(trace, number) for number, trace in enumerate(traces)]
    return divide_among_ranks(episodes, world_size)


def plan_of(traces, budget):
    """Return the plan's branches, and each pass with its packed batch."""
    plan = PassPlan(*shares_of(traces), budget)
    return plan.branches, {planned: plan.pack(planned) for planned in plan.passes}


def random_traces(seed, count):
    return [example.trace for number in range(count) for example in random_examples(100 * seed + number)]


@pytest.mark.parametrize("seed", range(30))
def test_passes_fit_the_budget_and_predict_each_sampled_token_once_from_its_own_context(seed):
    traces, budget = random_traces(seed, 3), random.Random(seed).choice([1, 2, 5, 12, 30, 1000])
    _, passes = plan_of(traces, budget)
    contexts, predicted = {}, []
    for planned, packed in passes.items():
        assert 0 < packed.num_tokens <= budget
        inherited = [context for source, rows in packed.inherited for context in contexts[source][rows]]
        contexts[planned] = own = [
            tuple(np.take(packed.tokens, segment.path[: depth + 1]))
            for segment in packed.segments
            for depth in segment.positions
        ]
        for segment in packed.segments:
            whole = tuple(np.take(packed.tokens, segment.path))
            by_slot = [(own + inherited)[slot] for slot in segment.path]
            assert by_slot == [whole[: depth + 1] for depth in range(len(whole))]
        exits = [contexts[source][passes[source].exits[place][0]] for source, place in packed.entry_exits]
        assert exits == [(own + inherited)[slot] for slot in packed.entries]
        indices = [(part.trace_index, index) for part in packed.parts for index in part.sampled_indices]
        predicted += zip(indices, [own[row] for row in packed.logits_indices], packed.targets, strict=True)

    def context_of(trace, node):
        return (*context_of(trace, trace.parents[node]), trace.tokens[node]) if node >= 0 else ()

    assert sorted(predicted) == [
        ((number, index), context_of(trace, trace.parents[node]), trace.tokens[node])
        for number, trace in enumerate(traces)
        for index, node in enumerate(trace.sampled)
    ]


@pytest.mark.parametrize("budget", [1024, 8192])
@pytest.mark.parametrize("prompt", [300, 2000, 4200, 20_000])
@pytest.mark.parametrize("reply", [20, 500, 3000])
def test_groups_compute_little_more_than_their_distinct_tokens(prompt, reply, budget):
    traces = [trace for seed in range(2) for trace in group(prompt, reply, seed=seed)]
    branches, passes = plan_of(traces, budget)
    assert sum(packed.num_tokens for packed in passes.values()) <= 1.1 * count_distinct_tokens(branches)
    assert max(len(packed.tokens) for packed in passes.values()) <= prompt + reply + 2 * budget


def test_a_conversation_whose_history_is_rewritten_computes_each_turn_once():
    traces = [rewritten_conversation(30, 600, 400, seed=seed) for seed in range(4)]
    branches, passes = plan_of(traces, 1024)
    assert sum(packed.num_tokens for packed in passes.values()) <= 1.01 * count_distinct_tokens(branches)


def test_a_short_prompt_is_computed_again_and_a_group_that_fits_is_not_cut():
    _, passes = plan_of(group(20, 200), 1024)
    assert len(passes) == 2 and not any(planned.children for planned in passes)
    _, passes = plan_of([trace for seed in range(3) for trace in group(400, 25, seed=seed)], 1024)
    assert [(len(packed.endings), len(packed.inherited)) for packed in passes.values()] == [(8, 0)] * 3


@pytest.mark.parametrize("seed", range(20))
def test_work_is_divided_by_distinct_tokens_and_none_is_lost(seed):
    traces, world_size = random_traces(seed, 12), 2 + seed % 3
    shares = shares_of(traces, world_size)
    assigned = [number for share in shares for number in {branch.trace_index for branch in share}]
    assert len(shares) == world_size and sorted(assigned) == [*range(len(traces))]
    sizes = [*map(count_distinct_tokens, shares)]
    assert max(sizes) < 1.25 * sum(sizes) / world_size


@pytest.mark.parametrize(
    ("groups", "reply", "expected"), [(1, 100, [8, 0]), (3, 100, [16, 8]), (1, 5000, [4, 4])]
)
def test_a_group_with_a_long_prompt_stays_on_one_rank_unless_splitting_is_quicker(groups, reply, expected):
    traces = [trace for seed in range(groups) for trace in group(20_000, reply, seed=seed)]
    assert [*map(len, shares_of(traces, 2))] == expected
