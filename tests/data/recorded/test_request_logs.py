import csv
import json
import random
from pathlib import Path

import pytest

import sapwood
from sapwood.config.loading import load_manifest
from sapwood.core.errors import InputError
from sapwood.data.formats.rows import parse_demonstration, parse_task_request
from sapwood.data.recorded.selection import RowUse
from sapwood.data.tasks import read_tasks
from sapwood.training.inputs import read_inputs

USER = {"role": "user", "content": "a"}
REQUEST = {"model": "m", "messages": [USER]}
CLAUDE = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "text", "text": "b"}],
    "stop_reason": "end_turn",
}
ITEM = {
    "type": "message",
    "id": "msg_1",
    "role": "assistant",
    "content": [{"type": "output_text", "text": "b"}],
}
CHUNKS = [{"choices": [{"delta": {"content": "b"}}]}, {"choices": [{"delta": {}, "finish_reason": "stop"}]}]
BEDROCK = {"schemaType": "ModelInvocationLog"}
LANGFUSE = {"id": "1", "traceId": "t", "type": "GENERATION"}


def answer(text="b", reason="stop"):
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": reason}]}


def read(source, as_demonstrations=True, min_reward=None, **options):
    source = source if isinstance(source, list) else str(source)
    return read_tasks(source, "tasks.train", use=RowUse(as_demonstrations, min_reward), **options)


def write(file, rows):
    file.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return file


def texts(tasks):
    return [[message["content"] for message in row["messages"]] for row in tasks]


LAYOUTS = {
    "plain": {"request": REQUEST, "response": answer()},
    "bodies as text": {"request": {"body": json.dumps(REQUEST)}, "response": {"body": json.dumps(answer())}},
    "no error, as text": {"request": REQUEST, "response": answer(), "error": "None"},
    "anthropic": {"request": REQUEST, "response": CLAUDE},
    "responses": {"request": {"model": "m", "input": "a"}, "response": {"output": [ITEM]}},
    "chunks": {"request": REQUEST, "response": CHUNKS},
    "events": {"request": REQUEST, "response": "".join(f"data: {json.dumps(each)}\n\n" for each in CHUNKS)},
    "helicone": {"request_body": REQUEST, "response_body": answer(), "response_status": 200},
    "merged batch": {
        "custom_id": "1",
        "url": "/v1/chat/completions",
        "body": REQUEST,
        "response": {"body": answer()},
    },
    "bedrock": {**BEDROCK, "input": {"inputBodyJson": REQUEST}, "output": {"outputBodyJson": CLAUDE}},
    "bedrock batch": {"recordId": "1", "modelInput": REQUEST, "modelOutput": CLAUDE},
    "langfuse text": {**LANGFUSE, "input": json.dumps([USER]), "output": "b"},
    "langfuse responses": {**LANGFUSE, "input": "a", "output": ITEM},
    "langfuse trace": {"observations": [{**LANGFUSE, "input": [USER], "output": CLAUDE["content"]}]},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_row(name):
    assert [*read([LAYOUTS[name]])] == [{"messages": [USER, {"role": "assistant", "content": "b"}]}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER], "response": "b"},
        {"instruction": "a", "input": {"messages": [USER]}, "output": "b"},
        {"request": "a", "response": "b"},
        {"custom_id": "1", "question": "a", "result": "b"},
        {"question": "a", "type": "EVENT"},
        {"prompt": "mine", **LAYOUTS["plain"]},
        {"instruction": "Name the object.", "input": "a", "output": '{"object": "cup"}'},
        {"input": "Write a quiz.", "output": {"choices": ["a", "b"]}},
        {"input": {"messages": [USER]}, "output": {"role": "assistant", "content": "b"}},
        {"request": REQUEST, "response": "b"},
        {"body": {"messages": ["Where is my parcel?"]}, "result": "shipping"},
        {"params": {"model": "m", "input": "a"}, "output": [{"type": "number", "id": 1}]},
        {"call_type": "inbound", "messages": [USER], "response": "b"},
        {"type": "TOOL", "trace_id": "t", "label": "slow"},
        {"body": "disk full", "trace_id": "t", "span_id": "s", "label": "page"},
        {"custom_id": "1", "url": "/v1/chat/completions", "body": REQUEST},
    ],
)
def test_a_datasets_own_rows_are_not_taken_for_a_log(row):
    assert [*read([row])] == [row]


def test_fields_that_name_the_conversation_read_the_rows_as_they_are():
    fields = {"prompt": "request.messages", "completion": "response.choices.0.message.content"}
    [row] = read([{**LAYOUTS["plain"], "mine": 1}], fields=fields)
    assert row["mine"] == 1 and [each["content"] for each in parse_demonstration(row).messages] == ["a", "b"]


@pytest.mark.parametrize(
    "fields", [{"prompt": "request.messages.0.content"}, {"question": "request"}, {"customer": "user"}]
)
def test_naming_any_field_of_a_logs_own_gives_its_rows_unjoined(fields, tmp_path):
    later = {"messages": [USER, {"role": "assistant", "content": "b"}, USER]}
    rows = [{"request": request, "response": answer(), "user": 1} for request in (REQUEST, later, REQUEST)]
    for source in (write(tmp_path / "log.jsonl", rows), tmp_path):
        tasks = read(source, False, fields=fields)
        assert [{name: task[name] for name in task if name not in fields} for task in tasks] == rows


def test_an_agent_of_the_users_own_gets_the_rows_fields_too_but_no_key(project):
    headers = {"Authorization": "Bearer sk-0123456789", "x-api-key": "sk-0123456789"}
    row = {**LAYOUTS["plain"], "label": "billing", "headers": headers, "sent": json.dumps(headers)}
    file = str(write(project / "log.jsonl", [row]))
    manifest = load_manifest(project / "sapwood.yaml", {"tasks": {"eval": file}})
    [task] = read_inputs(manifest, "eval").tasks["eval"]
    assert (task["request"], task["label"], task["prompt"], task["answer"]) == (REQUEST, "billing", "a", "b")
    assert "0123456789" not in str(task)


SCHEMA = {"type": "object", "properties": {"queue": {"type": "string"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
TEXT_FORMAT = {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize("text", ['{\n  "queue": "é"\n}\n', '```json\n{"queue": "é"}\n```'])
def test_structured_output_is_taught_as_the_grammar_allows_it_and_its_task_keeps_the_schema(text):
    blocks = {"content": [{"type": "text", "text": text}]}
    rows = [
        {"request": {**REQUEST, "response_format": FORMAT}, "response": answer(text)},
        {**REQUEST, "response_format": json.dumps(FORMAT), "response": answer(text)},
        {"request": {**REQUEST, "output_config": {"format": TEXT_FORMAT}}, "response": CLAUDE | blocks},
        {"request": {"input": "a", "text": {"format": TEXT_FORMAT}}, "response": {"output": [ITEM | blocks]}},
        {"request": {**REQUEST, "response_format": FORMAT}, "response": answer("I cannot help with that.")},
    ]
    assert texts(read(rows)) == [["a", '{"queue": "é"}']] * 4
    [task] = read(rows, False)
    assert (parse_task_request(task)["response_format"], task["answer"]) == (FORMAT, '{"queue": "é"}')


def test_structured_output_that_a_tracer_parsed_is_whole():
    parsed = {"text": "Sorry.", "queue": "billing"}
    row = {**LANGFUSE, "input": [USER], "output": {"role": "assistant", "content": parsed}}
    assert texts(read([row])) == [["a", json.dumps(parsed)]]
    with pytest.raises(InputError, match='no "choices"'):
        read([LAYOUTS["plain"], {"request": REQUEST, "response": {"content": "Sorry.", "queue": "billing"}}])


def test_bedrocks_converse_api_keeps_tools_reasoning_and_results():
    use = {"toolUse": {"toolUseId": "t1", "name": "f", "input": {"x": 1}}}
    asked = {"role": "assistant", "content": [{"reasoningContent": {"reasoningText": {"text": "Hmm."}}}, use]}
    result = {
        "role": "user",
        "content": [{"toolResult": {"toolUseId": "t1", "content": [{"json": {"y": 2}}]}}],
    }
    tools = {
        "tools": [
            {"toolSpec": {"name": "f", "inputSchema": {"json": {"type": "object"}}}},
            {"cachePoint": {}},
        ]
    }
    turns = [
        {"role": "user", "content": [{"text": "a"}]},
        asked,
        result,
        {"role": "assistant", "content": [{"text": "b"}]},
    ]
    rows = [
        {
            **BEDROCK,
            "input": {
                "inputBodyJson": {"messages": turns[:end], "system": [{"text": "s"}], "toolConfig": tools}
            },
            "output": {"outputBodyJson": {"output": {"message": turns[end]}, "stopReason": reason}},
        }
        for end, reason in ((1, "tool_use"), (3, "end_turn"))
    ]
    [conversation] = map(parse_demonstration, read(rows))
    assert [message["content"] for message in conversation.messages] == ["s", "a", "", '{"y": 2}', "b"]
    assert conversation.messages[2]["reasoning_content"] == "Hmm." and [*conversation.trained_turns] == [2, 4]
    assert conversation.tools[0]["function"]["parameters"] == {"type": "object"}


def test_a_langfuse_export_in_csv_has_what_its_sdk_sent(tmp_path):
    sample = Path(__file__).with_name("samples") / "langfuse.jsonl"
    with (file := tmp_path / "export.csv").open("w", newline="") as text:
        (writer := csv.writer(text)).writerow(["id", "traceId", "type", "input", "output"])
        for span in json.loads(sample.read_text())["resourceSpans"][0]["scopeSpans"][0]["spans"]:
            values = {
                each["key"].split(".")[-1]: each["value"].get("stringValue") for each in span["attributes"]
            }
            writer.writerow([span["spanId"], "t", "GENERATION", values["input"], values["output"]])
    assert [*read(file)] == [*read(sample)]


def test_a_reply_whose_tool_calls_were_not_logged_is_not_trained_without_them():
    attributes = {"ai.response.finishReason": "tool-calls"}
    row = {**LANGFUSE, "input": [USER], "output": "I will look.", "metadata": {"attributes": attributes}}
    with pytest.raises(InputError, match="ended in tool calls, but they were not logged"):
        read([row])
    attributes["ai.response.toolCalls"] = '[{"toolCallId": "1", "toolName": "f", "input": {"x": 1}}]'
    assert read([row], False)[0]["tool_calls"] == [{"name": "f", "arguments": {"x": 1}}]


def test_a_batchs_two_files_are_joined_by_custom_id(tmp_path):
    asked = [
        {"custom_id": id, "url": "/v1/chat/completions", "body": {"messages": [{**USER, "content": id}]}}
        for id in "xyz"
    ]
    answered = [
        {"custom_id": id, "response": {"status_code": 200, "body": answer(id * 2)}, "error": None}
        for id in "yx"
    ]
    write(tmp_path / "in.jsonl", asked)
    output = write(
        tmp_path / "out.jsonl", [*answered, {"custom_id": "z", "response": None, "error": {"code": "x"}}]
    )
    assert texts(read(tmp_path)) == [["x", "xx"], ["y", "yy"]]
    with pytest.raises(InputError, match="input file and output file in one folder"):
        read(output)
    write(tmp_path / "in2.jsonl", asked[:1])
    with pytest.raises(InputError, match='several requests or responses have its "custom_id"'):
        read(tmp_path)


def test_a_stream_of_another_api_is_a_bad_row_and_not_a_provider_error():
    with pytest.raises(InputError, match="not one of OpenAI's or Anthropic's streams"):
        read([LAYOUTS["plain"], {"request": REQUEST, "response": [{"outputText": "b"}]}])


def test_messages_that_a_logger_cut_short_do_not_pass_for_text():
    cut = json.dumps([USER])[:-3]
    for row in ({"input": cut, "output": "b"}, {"input": "a", "output": cut}):
        with pytest.raises(InputError, match="may have cut them short"):
            read([LANGFUSE | row])
    assert texts(read([{**LANGFUSE, "input": "a", "output": {"error": "none"}}])) == [
        ["a", '{"error": "none"}']
    ]


def test_a_system_prompt_that_was_logged_apart_is_added_once():
    messages = [{"role": "system", "content": "s"}, USER]
    rows = [{**LANGFUSE, "input": {"messages": messages, "system": text}, "output": "b"} for text in "st"]
    assert [texts(read([row])) for row in rows] == [[["s", "a", "b"]], [["s", "t", "a", "b"]]]


def test_an_anthropic_batch_is_joined_too():
    results = {"1": {"type": "succeeded", "message": CLAUDE}, "2": {"type": "expired"}}
    rows = [{"custom_id": id, "result": result} for id, result in results.items()]
    assert texts(read([*rows, *({"custom_id": id, "params": REQUEST} for id in results)])) == [["a", "b"]]


@pytest.mark.parametrize("order", ["oldest first", "newest first", "shuffled", "untimed"])
def test_interleaved_conversations_come_apart_in_any_order(order):
    rng, rows = random.Random(0), []
    expected = [
        [f"{speaker}{chat}.{turn}" for turn in range(1 + chat % 4) for speaker in "qa"] for chat in range(12)
    ]
    for said in expected:
        messages = [
            {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)
        ]
        for end in range(1, len(said), 2):
            time = {} if order == "untimed" else {"timestamp": f"2026-01-01T00:00:0{end // 4}Z"}
            rows.append({"request": {"messages": messages[:end]}, "response": answer(said[end]), **time})
    rng.shuffle(rows)
    if order.endswith("first"):
        rows.sort(key=lambda row: row["timestamp"], reverse=order == "newest first")
    tasks = read(rows)
    assert sorted(texts(tasks)) == sorted(expected) and "weight" not in str([*tasks])


def test_all_broken_rows_are_named_but_errors_and_other_calls_are_not_broken(tmp_path, caplog):
    good = json.dumps(LAYOUTS["plain"])
    fine = [
        {"request": REQUEST, "response": {"error": {"message": "overloaded"}}},
        {"request": REQUEST, "response": "Bad Gateway", "status": 502},
        {"request": REQUEST, "response": CHUNKS[:1]},
        {"request": REQUEST, "response": answer("", "content_filter")},
        {"request": {"model": "e", "input": "a"}, "response": {"object": "list", "data": []}},
    ]
    broken = [
        good[:-9],
        {"request": REQUEST},
        {"request": REQUEST, "response": json.dumps(answer())[:-9]},
        "[]",
    ]
    broken += [
        {"request": {"messages": 7}, "response": answer()},
        {"request": REQUEST, "response": {"choices": []}},
    ]
    file = write(tmp_path / "log.jsonl", [*broken, *fine, good])
    with pytest.raises(InputError) as caught:
        read(file)
    assert [line for line in range(1, 13) if f"line {line}:" in str(caught.value)] == [1, 2, 3, 4, 5, 6]
    with caplog.at_level("INFO"):
        tasks = read(file, skip_bad_rows=True)
    assert (texts(tasks), tasks.skipped) == ([["a", "b"]], 6)
    assert "4 got an error or no whole reply, 1 are not chats" in caplog.text


def test_broken_rows_are_named_in_every_file_and_before_damage_that_ends_the_reading(tmp_path):
    write(tmp_path / "1.jsonl", ['{"request": {"mess'])
    write(tmp_path / "2.jsonl", [{"request": REQUEST}])
    write(tmp_path / "3.jsonl", [LAYOUTS["plain"], {"response": answer()}, "\0" * 9])
    with pytest.raises(InputError) as caught:
        read(tmp_path)
    for place in ("1.jsonl line 1", "2.jsonl line 1", "3.jsonl line 2", "3.jsonl line 3"):
        assert place in str(caught.value)


def test_more_broken_rows_than_an_error_holds_are_all_named_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    file = write(tmp_path / "log.jsonl", [LAYOUTS["plain"], *[{"request": REQUEST}] * 1001])
    with pytest.raises(InputError, match="and 1 more") as caught:
        read(file)
    [listed] = tmp_path.glob("*.txt")
    assert str(listed) in str(caught.value)
    assert listed.read_text().splitlines()[1:] == [f"  {file} line {line}" for line in range(2, 1003)]


def test_a_task_has_the_fields_that_are_asked_for_and_no_keys_or_times():
    first = {
        "request": {**REQUEST, "headers": {"authorization": "secret"}},
        "response": answer(),
        "user": {"id": 1},
    }
    messages = [USER, {"role": "assistant", "content": "b"}, USER]
    second = {"request": {"messages": messages}, "response": answer("c"), "user": {"id": 2}}
    [task] = read([first, second], False, 1.5, fields={"reward": "user.id", "ticket": "prompt"})
    assert (task["ticket"], task["reward"], task["answer"]) == ("a", 2, "c") and "secret" not in str(task)


@pytest.mark.outside
def test_a_model_learns_from_a_log_and_is_scored_against_its_replies(project):
    rows = [{"request": {"messages": [{**USER, "content": text}]}, "response": answer("b")} for text in "acd"]
    file = str(write(project / "log.jsonl", rows))
    run = sapwood.train(
        project,
        algorithm={"name": "sft", "lr": 0.02},
        model={"lora": None},
        tasks={"train": file, "eval": file},
        agent=None,
        reward="exact",
        train={"steps": 15, "tasks_per_step": 3},
        rollout={"mode": "inline"},
        quiet=True,
    )
    assert (run.result.baseline.reward, run.result.final.reward) == (0, 1)
