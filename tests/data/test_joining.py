"""Joining calls into episodes."""

import random
from dataclasses import replace

import pytest

from sapwood.core.episodes import Call
from sapwood.core.messages import ToolCall, assistant_message
from sapwood.data.apis.joining import EpisodeJoiner

SYSTEM = {"role": "system", "content": "Be brief."}


def join_calls(calls):
    joiner, episodes = EpisodeJoiner(), {}
    for each in calls:
        episodes.setdefault(joiner.join(each), []).append(each)
    return [*episodes.values()]


def user(text):
    return {"role": "user", "content": text}


def call(messages, reply="", *tool_calls, reasoning=""):
    return Call(tuple(messages), reply, "stop", 0, 0, reasoning, tool_calls)


def lookup(id, **arguments):
    return ToolCall(id, "lookup", arguments)


def result(id, text="found"):
    return {"role": "tool", "content": text, "tool_call_id": id}


def conversation(rng, name):
    """Calls that only their tool calls' ids tell from those of another conversation."""
    messages, calls = [SYSTEM, user(rng.choice("ab"))], []
    for turn in range(rng.randint(1, 5)):
        id = f"call_{name}_{turn}"
        calls.append(call(messages, "", lookup(id, key=rng.choice("xy"))))
        messages = [*messages, calls[-1].message, result(id)]
    return [*calls, call(messages, "Done.")]


def interleaved(rng, conversations):
    queues = [list(calls) for calls in conversations]
    while queues := [queue for queue in queues if queue]:
        yield rng.choice(queues).pop(0)


@pytest.mark.parametrize("window", [None, 2, 4])
@pytest.mark.parametrize("seed", range(5))
def test_similar_conversations_that_run_at_once_are_told_apart(seed, window):
    rng = random.Random(seed)
    conversations = [conversation(rng, f"{number:08}") for number in range(20)]
    if window:
        conversations = [
            [replace(each, messages=(SYSTEM, *each.messages[1:][-window:])) for each in calls]
            for calls in conversations
        ]
    episodes = join_calls(interleaved(rng, conversations))
    assert sorted(episodes, key=lambda calls: calls[0].tool_calls[0].id) == conversations


def test_identical_conversations_stay_as_many_episodes():
    first = call([user("Hi")], "Hello")
    second = call([*first.messages, first.message, user("Bye")], "Bye")
    assert join_calls(interleaved(random.Random(0), [[first, second]] * 30)) == [[first, second]] * 30


ID = "call_a1b2c3d4e5"
FIRST = call([SYSTEM, user("Go")], "Looking.", lookup(ID, a=1, b=None), reasoning="Hm.")


@pytest.mark.parametrize(
    "history",
    [
        [SYSTEM, user("Go"), assistant_message("Looking.\n", "", (lookup(ID, b=None, a=1),))],
        [SYSTEM, user("Go"), assistant_message("Looking.", "", (lookup("renamed", a=1, b=None),))],
        [{"role": "system", "content": "It is 12:01."}, user("Go"), FIRST.message],
        [user("A summary."), assistant_message("", "", (lookup(ID, a=1.0),))],
        [SYSTEM, user("Go"), assistant_message("Calling tools: lookup(a=1)")],
        [user("Go"), assistant_message("Looking."), assistant_message("", "", FIRST.tool_calls)],
        [*FIRST.messages, FIRST.message, result(ID), assistant_message("", "", (lookup("made up"),))],
    ],
    ids=[
        "serialized again",
        "new ids",
        "new system prompt",
        "summarized",
        "call as text",
        "split",
        "inserted",
    ],
)
def test_a_history_that_the_agent_rewrote_still_joins(history):
    other, second = call([SYSTEM, user("Stop")], "Stopped."), call([*history, result(ID)], "Done.")
    assert join_calls([FIRST, other, second]) == [[FIRST, second], [other]]


def test_a_retried_request_stays_in_its_episode_whichever_reply_is_used():
    asked = [*FIRST.messages, FIRST.message, result(ID)]
    attempts = [call(asked, "One."), call(asked, "Two.")]
    for used in attempts:
        calls = [FIRST, *attempts, call([*asked, used.message, user("Thanks")], "Welcome.")]
        assert join_calls(calls) == [calls]


def test_prompts_with_the_same_examples_are_separate_episodes():
    calls = [call([user("1+1"), assistant_message("2"), user(f"{n}+1")], str(n + 1)) for n in (2, 2, 3, 4)]
    assert join_calls(calls) == [[each] for each in calls]


def test_a_previous_response_id_decides_between_twins_and_a_closed_episode_takes_no_call():
    joiner, first = EpisodeJoiner(), call([user("Hi")], "Hello")
    second = call([*first.messages, first.message, user("Bye")], "Bye")
    older, newer = joiner.join(first, "older"), joiner.join(first, "newer")
    assert joiner.join(second, "next", previous_id="older") == older
    joiner.close(newer)
    assert joiner.join(second) not in (older, newer)
