"""Write this folder's samples: one tool-using conversation with a scripted server, as real tools log it.

Install the tool, and run `python make_samples.py NAME`. NAME is a function below; `NAME-VARIANT` also sets
that variant's environment variables. versions.txt has the versions that wrote the samples.
"""

import json
import os
import sys
import threading
import time
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from opentelemetry import _logs, trace
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

SYSTEM, QUESTION, ANSWER = "Be brief.", "Weather in Zürich?", "It is sunny."
CALL = {
    "id": "call_w1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city":"Zürich"}'},
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Look up.", "parameters": SCHEMA}}
]
CAPTURE, OPT_IN = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "OTEL_SEMCONV_STABILITY_OPT_IN"
VARIANTS = {
    "latest": {OPT_IN: "gen_ai_latest_experimental,gen_ai_tool_definitions", CAPTURE: "span_only"},
    "details": {OPT_IN: "gen_ai_latest_experimental", CAPTURE: "event_only"},
    "events": {CAPTURE: "true"},
    "hidden": {"OPENINFERENCE_HIDE_INPUTS": "true", "TRACELOOP_TRACE_CONTENT": "false"},
}


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_done = request["messages"][-1]["role"] == "tool"
        said = {"content": ANSWER} if is_done else {"content": None, "tool_calls": [{"index": 0, **CALL}]}
        kind, key = (
            ("chat.completion.chunk", "delta") if request.get("stream") else ("chat.completion", "message")
        )
        choice = {"index": 0, key: {"role": "assistant", **said}}
        choice["finish_reason"] = "stop" if is_done else "tool_calls"
        usage = {"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 13}
        body = {
            "id": f"chatcmpl-{is_done:d}",
            "object": kind,
            "created": 1,
            "model": "gpt-4o",
            "usage": usage,
        }
        text = json.dumps({**body, "choices": [choice]})
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if key == "delta" else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {text}\n\ndata: [DONE]\n\n" if key == "delta" else text).encode())


def weather(city: str) -> str:
    """Look up."""
    return "sunny"


def converse(create=None):
    import openai

    create = create or openai.OpenAI().chat.completions.create
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    with trace.get_tracer("app").start_as_current_span("handle request"):
        reply = create(model="gpt-4o", messages=messages, tools=TOOLS).choices[0].message
        result = {"role": "tool", "tool_call_id": CALL["id"], "content": "sunny"}
        create(model="gpt-4o", messages=[*messages, reply.model_dump(exclude_none=True), result], tools=TOOLS)


def strands():
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    model = OpenAIModel(model_id="gpt-4o")
    Agent(model, system_prompt=SYSTEM, tools=[tool(weather)], callback_handler=None)(QUESTION)


def pydantic_ai():
    from pydantic_ai import Agent

    Agent.instrument_all()
    Agent("openai-chat:gpt-4o", instructions=SYSTEM, tools=[weather]).run_sync(QUESTION)


def openai_v2():
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    OpenAIInstrumentor().instrument(skip_dep_check=True)
    converse()


def openllmetry():
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument(skip_dep_check=True)
    converse()


def openinference():
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument(skip_dep_check=True)
    converse()


def langfuse():
    from langfuse import Langfuse
    from langfuse.openai import openai

    keys = {"public_key": "pk", "secret_key": "sk", "base_url": os.environ["OPENAI_BASE_URL"]}
    Langfuse(**keys, span_exporter=InMemorySpanExporter())
    converse(openai.OpenAI().chat.completions.create)


def litellm():
    import litellm

    payloads = []
    litellm.success_callback = [lambda details, *_: payloads.append(details["standard_logging_object"])]
    converse(litellm.completion)
    time.sleep(1)  # callbacks run in a thread
    return [json.dumps({**payload, "model_map_information": None}, default=str) for payload in payloads]


def as_otlp_json(message):
    """OTLP's JSON is protobuf's, except that enums are numbers and ids are hexadecimal."""

    def with_hex_ids(item):
        return {key: b64decode(value).hex() if key.endswith("Id") else value for key, value in item.items()}

    text = json.dumps(MessageToDict(message, use_integers_for_enums=True))
    return json.dumps(json.loads(text, object_hook=with_hex_ids), separators=(",", ":"), ensure_ascii=False)


def main(name, console=""):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    tool, _, variant = name.partition("-")
    os.environ |= {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1", "OPENAI_API_KEY": "none"}
    os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", **VARIANTS.get(variant, {})}
    spans, logs = InMemorySpanExporter(), InMemoryLogRecordExporter()
    trace.set_tracer_provider(tracers := TracerProvider())
    _logs.set_logger_provider(loggers := LoggerProvider())
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    loggers.add_log_record_processor(SimpleLogRecordProcessor(logs))
    lines, records = globals()[tool](), logs.get_finished_logs()
    if console:  # what the console exporters print
        lines = [each.to_json() for each in (*records, *spans.get_finished_spans())]
    elif not lines:
        lines = [as_otlp_json(encode_spans(spans.get_finished_spans()))]
        lines += [as_otlp_json(encode_logs(records))] if records else []
    file = Path(__file__).with_name(f"{name}-console.json" if console else f"{name}.jsonl")
    file.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
