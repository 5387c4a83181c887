import json
import math
import random

from sapwood.core.episodes import Call, Constraint, Rollout, Trace
from sapwood.core.messages import Tool, ToolCall
from sapwood.core.transcripts import read_calls
from sapwood.runs.episodes import transcript
from sapwood.runs.files import json_lines


def test_a_transcript_holds_reasoning_tool_calls_and_each_grammar_once():
    tool_call, ask = ToolCall("call_1", "add", {"a": 1, "b": math.inf}), {"role": "user", "content": "hi"}
    first = Call((ask,), "", "tool_calls", 3, 2, "Hmm.", (tool_call,), "solver")
    aside = Call((ask,), "ok", "stop", 3, 1, role="judge")
    second = Call((ask, first.message, ask), "3", "stop", 9, 1, role="solver")
    trace = Trace(constraints=(Constraint("start: /the grammar/", (5,), (1,)),) * 2)
    text = json_lines([transcript(Rollout(0, 0, {"solver": trace, "judge": trace}, (first, aside, second)))])
    row = json.loads(text)
    assert [(call["role"], call["kept"]) for call in row["calls"]] == [
        ("solver", 0),
        ("judge", 0),
        ("solver", 2),
    ]
    assert row["calls"][0]["reasoning"] == "Hmm."
    assert row["calls"][0]["tool_calls"] == [
        {"id": "call_1", "name": "add", "arguments": {"a": 1, "b": "Infinity"}}
    ]
    assert row["trees"]["judge"]["constraints"] == [{"grammar": 0, "tokens": [5], "nodes": [1]}] * 2
    assert text.count("the grammar") == 1


def test_calls_are_read_back_as_they_were_made_and_each_tool_is_stored_once():
    rng, tools = random.Random(0), [Tool(name, f"the tool {name}") for name in "abc"]
    for _ in range(50):
        calls, histories = [], {"solver": [], "judge": []}
        for number in range(rng.randrange(6)):
            role = rng.choice([*histories])
            prompt = (*histories[role][: rng.randrange(8)], {"role": "user", "content": rng.choice("xy")})
            made = (ToolCall(f"call_{number}", "a", {"n": number}),) * rng.randrange(2)
            offered = tuple(rng.sample(tools, rng.randrange(4)))
            calls.append(Call(prompt, "ok", "stop", 3, 1, rng.choice(["", "Hmm."]), made, role, 0, offered))
            histories[role] = [*prompt, calls[-1].message]
        text = json_lines([transcript(Rollout(0, 0, calls=tuple(calls)))])
        assert [*read_calls(json.loads(text))] == calls
        assert text.count("the tool a") == any(tools[0] in call.tools for call in calls)
