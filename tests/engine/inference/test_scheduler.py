"""The scheduler, on an executor that computes nothing and checks that every token reads what it should."""

import random
from types import SimpleNamespace

import pytest
import torch

from sapwood.core.sampling import SampleRequest
from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.state_cache import INITIAL_STATE
from sapwood.engine.inference.scheduler import TreeScheduler
from sapwood.engine.inference.sequence import RunningSequence
from sapwood.engine.inference.window_slots import WindowSlots
from sapwood.engine.model.backbone import PublishedWeights

WINDOW, GROUPS = 4, 2


class CheckingExecutor:
    """In place of keys and states, it stores the prefix that they would have been computed from."""

    def __init__(self, slots, kind, states=1000, max_sequences=64):
        self.kv_cache, self.max_sequences = KVCache(slots), max_sequences
        self.kv_cache.write("hidden", torch.zeros(1, dtype=torch.long), torch.zeros(1, 1))
        self.windows = WindowSlots(self.kv_cache, GROUPS, WINDOW) if kind == "window" else None
        self.state_cache = SimpleNamespace(capacity=states) if kind == "hybrid" else None
        self.keys, self.states, self.passes = {}, {INITIAL_STATE: 0}, []

    def slots_of(self, cursor, position, in_window):
        slot = int(cursor.slots[position])
        return [slot, *self.windows.by_slot[slot].tolist()] if self.windows and in_window else [slot]

    def execute(self, cursors):
        self.passes.append(sum(cursor.num_new for cursor in cursors))
        for cursor in cursors:
            prefixes = prefixes_of(cursor.sequence)
            for position in range(cursor.depth - cursor.num_new, cursor.depth):
                for group, slot in enumerate(self.slots_of(cursor, position, True)):
                    assert 0 < slot <= self.kv_cache.capacity
                    self.keys[slot] = group, prefixes[position + 1]
        for cursor in cursors:
            prefixes, start = prefixes_of(cursor.sequence), cursor.depth - cursor.num_new
            for position in range(cursor.depth):
                for group, slot in enumerate(self.slots_of(cursor, position, position > start - WINDOW)):
                    assert self.keys[slot] == (group, prefixes[position + 1])
            if self.state_cache:
                assert self.states[cursor.source_state] == prefixes[start]
                others = [other for other in cursors if other is not cursor]
                assert all(
                    cursor.target_state not in (each.source_state, each.target_state) for each in others
                )
                assert 2 <= cursor.target_state < 2 + self.state_cache.capacity
                self.states[cursor.target_state] = prefixes[cursor.depth]


def prefixes_of(sequence):
    """A hash of each prefix of the sequence's tokens, by its length."""
    hashes = [0]
    for token in sequence.tokens:
        hashes.append(hash((hashes[-1], token, 1)))
    return hashes


def make_scheduler(executor, batch_tokens):
    backbone = SimpleNamespace(published={"policy": PublishedWeights(0)}, activation_cache=None, routers=None)
    return TreeScheduler(backbone, executor, batch_tokens)


def sequence_of(prompt, max_tokens):
    return RunningSequence(SampleRequest(tuple(prompt), max_tokens))


def step(scheduler, running, rng):
    """Run a pass, extend the ready sequences, and return those that have ended."""
    for sequence, row, _ in scheduler.step(running).ready:
        assert scheduler.executor.keys[row] == (0, prefixes_of(sequence)[-1])
        sequence.tokens.append(rng.randrange(2))
    ended = [
        each for each in running if len(each.tokens) == len(each.request.prompt) + each.request.max_tokens
    ]
    running[:] = [each for each in running if each not in ended]
    return ended


def finish(scheduler, sequences, seed=0):
    rng, running = random.Random(seed), [*sequences]
    for _ in range(1000):
        if not running:
            return
        step(scheduler, running, rng)
    pytest.fail("it does not finish")


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_random_episodes_read_the_right_keys_and_states_and_finish_in_any_memory(kind):
    longest = 40
    for seed in range(60):
        rng = random.Random(seed)
        slots = longest + (GROUPS * WINDOW if kind == "window" else 0) + rng.choice([0, 15, 60, 5000])
        executor = CheckingExecutor(slots, kind, rng.choice([2, 3, 8, 1000]), rng.choice([3, 64]))
        scheduler, running, arrivals = make_scheduler(executor, rng.choice([1, 5, 16, 1000])), [], 14
        history = [[7] * rng.randint(1, 12)]
        for _ in range(3000):
            while arrivals and (not running or rng.random() < 0.3):
                earlier = rng.choice(history)  # a later turn, an edited history, or one more of a group
                prompt = earlier[: rng.choice([99, rng.randint(1, len(earlier))])][:28]
                history.append(prompt := prompt + rng.choices(range(3), k=rng.choice([0, 0, 1, 4])))
                running.append(sequence_of(prompt, rng.randint(1, longest - len(prompt))))
                arrivals -= 1
            if not running:
                break
            history += [each.tokens for each in step(scheduler, running, rng)]
            if running and rng.random() < 0.02:
                running.remove(rng.choice(running))
            if rng.random() < 0.02:
                scheduler._backbone.published["policy"] = PublishedWeights(1)
        assert not running, seed
        scheduler._backbone.published["policy"] = PublishedWeights(2)
        scheduler.step([])
        assert executor.kv_cache.num_free == slots, seed


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_groups_and_later_turns_compute_each_distinct_token_once(kind):
    scheduler, system = make_scheduler(CheckingExecutor(5000, kind), 32), [9] * 50
    first = [sequence_of([*system, *task], 6) for task in ([3, 4, 5], [3, 4, 6, 6], [8]) for _ in range(4)]
    finish(scheduler, first)
    second = [sequence_of([*each.tokens, 5, 5, 5], 4) for each in first]
    finish(scheduler, second)
    distinct = {prefix for each in second for prefix in prefixes_of(each)[1:-1]}
    assert scheduler.tokens_computed == len(distinct)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_short_request_beside_a_groups_long_prefill_gets_a_token_in_every_pass(kind):
    executor, rng = CheckingExecutor(5000, kind), random.Random(0)
    scheduler, running = make_scheduler(executor, 64), [sequence_of([9] * 640, 2) for _ in range(8)]
    step(scheduler, running, rng)
    running.append(short := sequence_of([1, 2, 3, 4], 4))
    assert [step(scheduler, running, rng) for _ in range(4)] == [[], [], [], [short]]
    assert executor.passes[0] == 64 and min(executor.passes) > 32


def test_a_stream_of_short_requests_leaves_a_long_prefill_half_of_each_pass():
    scheduler, rng = make_scheduler(CheckingExecutor(5000, "dense"), 64), random.Random(0)
    running = [long := sequence_of([9] * 320, 1)]
    for _ in range(10):
        running += [sequence_of(rng.choices(range(99), k=20), 1) for _ in range(5)]
        ended = step(scheduler, running, rng)
    assert long in ended


def test_sliding_windows_let_more_sequences_run_than_all_their_keys_would_fit():
    executor = CheckingExecutor(4 * (60 + GROUPS * (WINDOW + 1)), "window")
    scheduler = make_scheduler(executor, 64)
    finish(scheduler, [sequence_of([number], 60) for number in range(4)])
    assert executor.passes == [4] * 60


@pytest.mark.parametrize(("slots", "max_sequences"), [(12, 64), (5000, 2)], ids=["slots", "rows"])
def test_an_older_request_that_was_left_out_of_a_pass_stops_nobody(slots, max_sequences):
    """The sampler leaves requests out while it looks for the adapter that made a pass fail."""
    scheduler = make_scheduler(CheckingExecutor(slots, "dense", max_sequences=max_sequences), 64)
    older, *younger = (sequence_of([number] * 8, 3) for number in range(3, 6))
    step(scheduler, younger, random.Random(0))
    finish(scheduler, [older, *younger])
    assert [len(each.tokens) for each in (older, *younger)] == [11] * 3


def test_a_hybrids_decoding_pass_does_not_read_the_prompts_that_wait_for_memory(monkeypatch):
    scheduler, rng = make_scheduler(CheckingExecutor(5000, "hybrid", states=2), 64), random.Random(0)
    running = [sequence_of([number] * 8, 9) for number in range(3, 9)]
    for _ in range(3):
        step(scheduler, running, rng)
    monkeypatch.delattr("sapwood.engine.inference.state_slots.common_prefix_length")
    step(scheduler, running, rng)
    assert len(running[0].tokens) == 12 and len(running[-1].tokens) == 8
