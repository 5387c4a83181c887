"""The samples were written by real instrumentations: see samples/make_samples.py."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image

from sapwood.core.errors import InputError
from sapwood.core.messages import image_urls
from sapwood.data.formats.rows import parse_demonstration
from sapwood.data.recorded.selection import RowUse
from sapwood.data.tasks import read_tasks

SAMPLES = Path(__file__).with_name("samples")
CAPTURED = sorted(file.name for file in SAMPLES.glob("*.json*") if "hidden" not in file.name)
CALL = {"id": "call_w1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather in Zürich?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "sunny", "tool_call_id": "call_w1"},
    {"role": "assistant", "content": "It is sunny."},
]


def read(source, as_demonstrations=True, min_reward=None, **options):
    source = source if isinstance(source, list) else str(source)
    return read_tasks(source, "tasks.train", use=RowUse(as_demonstrations, min_reward), **options)


def span(id, attributes, parent=None, trace="a", status="UNSET"):
    context = {"trace_id": f"0x{trace}", "span_id": f"0x{id}"}
    return {
        "context": context,
        "parent_id": parent,
        "attributes": attributes,
        "status": {"status_code": status},
    }


def chat(question=None, answer=None):
    def said(role, part):
        part = {"type": "text", "content": part} if isinstance(part, str) else part
        return json.dumps([{"role": role, "parts": [part]}])

    content = {
        "gen_ai.input.messages": said("user", question),
        "gen_ai.output.messages": said("assistant", answer),
    }
    return {"gen_ai.operation.name": "chat", **(content if question else {})}


def replies(tasks):
    return [row["messages"][-1]["content"] for row in tasks]


@pytest.mark.parametrize("name", CAPTURED)
def test_every_instrumentation_gives_the_conversation_that_took_place(name, caplog):
    [conversation] = map(parse_demonstration, read(SAMPLES / name))
    assert conversation.messages == CONVERSATION and [*conversation.trained_turns] == [2, 4]
    if name.startswith(("openai_v2", "strands.")):
        assert "definitions were not logged" in caplog.text
    else:
        [tool] = (each["function"] for each in conversation.tools)
        assert (tool["description"], tool["parameters"]["required"]) == ("Look up.", ["city"])
    [task] = read(SAMPLES / name, as_demonstrations=False)
    assert (task["prompt"], task["answer"]) == ("Weather in Zürich?", "It is sunny.")


def test_events_may_be_in_a_file_of_their_own_or_have_no_spans(tmp_path):
    for name, line in zip("ba", (SAMPLES / "openai_v2-events.jsonl").read_text().splitlines(), strict=True):
        (tmp_path / f"{name}.json").write_text(line)
    assert [row["messages"] for source in (tmp_path, tmp_path / "a.json") for row in read(source)] == [
        CONVERSATION
    ] * 2
    with pytest.raises(InputError, match="export those too"):
        read(tmp_path / "b.json")


@pytest.mark.parametrize("name", ["openai_v2", "openinference", "openllmetry"])
def test_spans_without_content_say_how_to_capture_it(name):
    with pytest.raises(
        InputError, match=r"the 2 model calls .* without their messages.*CAPTURE_MESSAGE_CONTENT"
    ):
        read(SAMPLES / f"{name}-hidden.jsonl", skip_bad_rows=True)


def test_a_span_that_lost_its_first_attributes_to_the_tracers_limit_is_a_bad_row(tmp_path):
    text = (SAMPLES / "openinference.jsonl").read_text()
    (file := tmp_path / "spans.json").write_text(text.replace("llm.input_messages.0.", "dropped."))
    with pytest.raises(
        InputError, match=r"line 1 \(span \w+\): .*COUNT_LIMIT.* holds for line 1 \(span \w+\)"
    ):
        read(file)


def test_a_trace_is_one_episode_and_its_root_may_hold_the_reward():
    rows = [
        span("1", chat("route", "billing"), "0xf"),
        span("2", chat("answer", "no"), "0xf", status="ERROR"),
        span("3", chat("answer", "refunded"), "0xf"),
        span("f", {"app.score": 1, "http.method": "POST"}),
        span("1", chat("route", "sales") | {"app.score": 0}, trace="b"),
    ]
    assert [(task["prompt"], task["answer"]) for task in read(rows, False)] == [
        ("route", "refunded"),
        ("route", "sales"),
    ]
    assert replies(read(rows, min_reward=1, fields={"reward": "app.score"})) == ["billing", "refunded"]


def test_a_call_that_several_layers_traced_is_trained_once():
    outer = span("f", chat("as the framework saw it", "outer"))
    assert replies(read([span("1", chat("q", "inner"), "0xf"), outer])) == ["inner"]
    assert replies(read([span("1", chat(), "0xf"), outer])) == ["outer"]
    tool = span("e", {"gen_ai.operation.name": "execute_tool"}, "0xf")
    assert replies(read([span("1", chat("q", "for a tool"), "0xe"), tool, outer])) == ["for a tool", "outer"]
    with pytest.raises(InputError, match="without their messages"):  # the outer span stands for two steps
        read([span("1", chat(), "0xf"), span("2", chat(), "0xf"), outer])


def test_the_ai_sdks_attributes_give_a_reply_with_its_calls_and_tools():
    attributes = {
        "gen_ai.request.model": "m",
        "ai.prompt.messages": json.dumps([{"role": "user", "content": [{"type": "text", "text": "q"}]}]),
        "ai.prompt.tools": [json.dumps({"type": "function", "name": "f", "inputSchema": {"type": "object"}})],
        "ai.response.toolCalls": json.dumps([{"toolCallId": "1", "toolName": "f", "input": '{"x": 1}'}]),
    }
    [task] = read([span("1", attributes)], False)
    assert task["tool_calls"] == [{"name": "f", "arguments": {"x": 1}}]
    assert task["tools"][0]["function"]["parameters"] == {"type": "object"}


def test_the_ai_sdks_generated_object_is_the_reply():
    attributes = {"gen_ai.request.model": "m", "ai.prompt.messages": json.dumps(CONVERSATION[:2])}
    assert replies(read([span("1", {**attributes, "ai.response.object": '{"a":1}'})])) == ['{"a":1}']


def test_json_that_a_model_wrote_stays_text_and_an_image_is_an_image():
    reply = '[{"text": "Zürich"}]'
    flat = {"gen_ai.prompt.0.content": "q", "gen_ai.completion.0.content": reply}
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "png")
    image = {"type": "blob", "modality": "image", "content": base64.b64encode(file.getvalue()).decode()}
    first, second = read([span("1", flat), span("2", chat(image, "black"))])
    assert first["messages"][-1]["content"] == reply
    assert image_urls(second["messages"])[0].endswith(image["content"])


def test_a_damaged_value_anywhere_in_a_span_is_read_or_named():
    text, named = (SAMPLES / "strands.jsonl").read_text(), 0
    for match in [*re.finditer(r'(?<=":)"[^"\\]*"(?=[,}])', text)][::3]:
        for value in ("[]", '{"a":null}'):
            try:
                read([json.loads(text[: match.start()] + value + text[match.end() :])])
            except InputError:
                named += 1
    assert named
