"""Reading what providers send that Sapwood's own server never does. The SDKs' types vouch for the bodies."""

import json

import anthropic.types
import openai.types.responses
import pytest

from sapwood.core.messages import Tool, ToolCall
from sapwood.data.apis.event_streams import EventStream
from sapwood.data.apis.exchanges import read_exchange
from sapwood.data.formats.values import RowFormatError

HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def completion(finish_reason="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return {"id": "chatcmpl-1", "model": "large", "choices": [choice]}


def chunk(finish_reason=None, index=0, **delta):
    return {"id": "chatcmpl-1", "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}


def piece(arguments, name=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def response(id, *output):
    body = {"id": id, "object": "response", "created_at": 0, "model": "large", "status": "completed"}
    body |= {"output": output, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return openai.types.responses.Response.model_validate(body).model_dump()


def said(id, text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": id, "role": "assistant", "status": "completed", "content": content}


def test_parameters_and_unused_hosted_tools_that_the_gateway_refuses_are_ignored():
    tools = [{"type": "web_search"}, {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    request = {"messages": HI, "tools": tools, "frequency_penalty": 1, "provider": {"sort": "price"}}
    exchange = read_exchange(request, completion(content=None, refusal="I cannot."))
    assert (exchange.id, exchange.model, exchange.call.reply) == ("chatcmpl-1", "large", "I cannot.")
    assert exchange.call.tools == (Tool("f", "", SCHEMA),)


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("", "f", index=0, id="x"), piece('{"a"', "g", index=1, id="y"), piece(": 2}", index=1)],
        [piece("{}", "f", index=0, id="x"), piece('{"a": 2}', "g", index=0, id="y")],
        [piece("{}", "f", id="x"), piece('{"a"', "g", id="y"), piece(": 2}", "g", id="y")],
    ],
    ids=["by index", "one index", "no index"],
)
def test_streamed_tool_calls_are_told_apart(pieces):
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}
    events = [{"id": "", "choices": []}, chunk(index=1, content="other"), *pieces, chunk("stop"), usage]
    call = read_exchange({"messages": HI}, events).call
    assert call.tool_calls == (ToolCall("x", "f", {}), ToolCall("y", "g", {"a": 2}))
    assert (call.reply, call.finish_reason, call.prompt_tokens, call.reply_tokens) == ("", "tool_calls", 3, 4)


def test_reasoning_among_the_parts_and_empty_objects_for_null_are_read():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    blanks = {"audio": {"id": "", "expires_at": 0}, "function_call": {"name": "", "arguments": ""}}
    whole = completion(content=[thought, {"type": "text", "text": "4"}], **blanks)
    for answer in (whole, [chunk(content=[thought]), chunk("stop", content="4")]):
        call = read_exchange({"messages": HI}, answer).call
        assert (call.reasoning, call.reply) == ("Hm.", "4")


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_a_stream_may_be_cut_anywhere(size):
    events = [chunk(content="é\u2028"), chunk("stop")]
    lines = [f"data:{json.dumps(event, ensure_ascii=False)}\r\n\r\n: ping\r\n\r\n" for event in events]
    text, stream = "".join(["\ufeff", *lines, "data: [DONE]\n\n"]).encode(), EventStream()
    for start in range(0, len(text), size):
        assert not stream.has_ended
        stream.feed(text[start : start + size])
    assert stream.has_ended
    assert stream.events == events


def test_a_prefill_begins_the_reply_and_cached_tokens_count():
    content = [{"type": "redacted_thinking", "data": "opaque"}, {"type": "text", "text": " is 4."}]
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "output_tokens": 3}
    body = {"id": "msg_1", "type": "message", "role": "assistant", "model": "large", "content": content}
    body = anthropic.types.Message.model_validate({**body, "stop_reason": "max_tokens", "usage": usage})
    request = {"messages": [*HI, {"role": "assistant", "content": "It"}]}
    call = read_exchange(request, body.model_dump()).call
    assert (list(call.messages), call.reply) == (HI, "It is 4.")
    assert (call.finish_reason, call.prompt_tokens) == ("length", 21)


def test_a_request_may_refer_to_an_earlier_response_or_its_items():
    stored, thought = (
        {},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
    )
    first = {"input": "hi", "instructions": "Old."}
    reply = read_exchange(first, response("resp_1", thought, said("msg_1", "Hello")), stored).call.message
    assert reply == {"role": "assistant", "content": "Hello", "reasoning_content": "Hm."}
    references = [{"type": "item_reference", "id": id} for id in ("rs_1", "msg_1")]
    for request in ({"previous_response_id": "resp_1", "input": HI}, {"input": [*HI, *references, *HI]}):
        answer = response("resp_2", said("msg_2", "Again"))
        assert list(read_exchange(request, answer, stored).call.messages) == [*HI, reply, *HI]
        with pytest.raises(RowFormatError, match="not recorded"):
            read_exchange(request, answer)


SEARCH = {
    "type": "web_search_call",
    "id": "ws",
    "status": "completed",
    "action": {"type": "search", "query": "q"},
}
FILE = [{"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]}]
BROKEN_CALL = {"id": "x", "type": "function", "function": {"name": "f", "arguments": '{"a": '}}


@pytest.mark.parametrize(
    ("asked", "answered", "cause"),
    [
        ({"input": "hi"}, response("r", SEARCH, said("m", "Rain.")), "web_search_call"),
        ({"input": "hi", "conversation": "conv_1"}, response("r", said("m", "Hi")), "only the provider"),
        ({"messages": FILE}, completion(content="Hi"), "text, or an image"),
        ({"messages": HI}, completion(tool_calls=[BROKEN_CALL]), "must be a JSON object"),
        ({"messages": HI}, completion("content_filter", content="Wel"), "content_filter"),
        ({"messages": HI}, {"error": {"message": "Bad key sk-123"}}, r"with an error\.$"),
        ({"messages": HI}, [chunk(content="Hi"), {"error": {"message": "Overloaded"}}], "with an error"),
        ({"messages": HI}, [chunk(content="Hi")], "ended before"),
        ({"messages": HI}, [{"choices": [3]}], "not in its API's format"),
        ({"messages": HI}, "data: <html>\n\n", "not a JSON object"),
        ({"messages": []}, completion(content="Hi"), "no messages"),
    ],
)
def test_a_call_that_would_be_kept_wrongly_is_refused_with_its_cause(asked, answered, cause):
    with pytest.raises(RowFormatError, match=cause):
        read_exchange(asked, answered)
