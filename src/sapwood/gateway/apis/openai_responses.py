"""OpenAI's Responses API: its requests, responses and stream events."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag, field_validator

from sapwood.core.episodes import Call
from sapwood.core.errors import InvalidRequestError
from sapwood.core.request_limits import measure_json
from sapwood.data.apis.content import (
    BoundedList,
    Name,
)
from sapwood.data.apis.openai_responses import ITEM, Item, ItemReference, ReasoningItem, items_to_messages
from sapwood.gateway.apis.handler import ApiHandler, RawRequest, arguments_json, named_sse_event
from sapwood.gateway.apis.openai_types import (
    METADATA_KEYS,
    NO_PENALTIES,
    FunctionDefinition,
    PlainFormat,
    ToolChoiceMode,
    Verbosity,
    error_body,
    logprob_entries,
    verbosity_warnings,
)
from sapwood.gateway.apis.parameters import (
    GenerationRequest,
    Json,
    JsonSchema,
    RequestModel,
    TokenLimit,
    TopLogprobs,
    effort_options,
    tool_choice_kind,
)
from sapwood.gateway.apis.response_store import ResponseStore, StoredResponse
from sapwood.gateway.asgi import MAX_BODY_MEGABYTES
from sapwood.gateway.protocol import (
    ChatRequest,
    StreamDelta,
    StreamEnd,
    StreamEvent,
    StreamStart,
    TokenLogprob,
)

_VALUE_BYTES = 64
_RECORD_BYTES = 2000  # what a stored response takes besides its text
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class _Tool(FunctionDefinition):
    """A tool's definition, or a `tool_choice` that names it."""

    type: Literal["function"]


class _AllowedTools(BaseModel):
    """A `tool_choice` that allows some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: BoundedList[Annotated[_Tool, Discriminator("type")]]


class _SchemaFormat(BaseModel):
    """A text format for structured output."""

    type: Literal["json_schema"]
    json_schema: JsonSchema = Field(alias="schema")

    def to_schema(self) -> Json:
        return self.json_schema


class _TextOptions(RequestModel):
    """The `text` parameter."""

    verbosity: Verbosity | None = None
    format: Annotated[PlainFormat | _SchemaFormat, Discriminator("type")] | None = None


class _ReasoningOptions(RequestModel):
    """The `reasoning` parameter."""

    without_effect = frozenset({"summary", "generate_summary"})  # reasoning comes back whole
    neutral: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: Name | None = None


_ToolChoice = Annotated[
    Annotated[ToolChoiceMode, Tag("mode")]
    | Annotated[_Tool, Tag("function")]
    | Annotated[_AllowedTools, Tag("allowed_tools")],
    Discriminator(tool_choice_kind),
]


class ResponsesRequest(GenerationRequest):
    """The body of `POST /v1/responses`."""

    # max_tool_calls limits only hosted tools.
    without_effect = METADATA_KEYS | {"client_metadata", "storage_routing", "max_tool_calls"}
    neutral: ClassVar = {
        **NO_PENALTIES,
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }

    input: BoundedList[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool | None = None
    tools: BoundedList[Annotated[_Tool, Discriminator("type")]] | None = None
    tool_choice: _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    max_output_tokens: TokenLimit | None = None
    include: BoundedList[str] | None = None
    top_logprobs: TopLogprobs | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, input: Any) -> Any:
        return [{"role": "user", "content": input}] if isinstance(input, str) else input

    def previous(self, store: ResponseStore) -> StoredResponse:
        """Look up `previous_response_id`. Without one, return an empty conversation."""
        if not (id := self.previous_response_id):
            return StoredResponse((), {}, 0)
        if not (stored := store.get(id)):
            message = f"Previous response with id {id!r} not found. Only this key's recent ones are kept."
            raise InvalidRequestError(message, "previous_response_not_found", "previous_response_id")
        return stored

    def to_chat_request(self, role: str, store: ResponseStore) -> ChatRequest:
        """Translate to a `ChatRequest`, taking earlier turns and referenced items from `store`."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = _resolve_items(self.input, store)
        if not (messages := [*system, *self.previous(store).messages, *items_to_messages(items)]):
            raise InvalidRequestError("input: there is nothing to answer.", param="input")
        choice, names = self._tool_choice()
        with_logprobs = "message.output_text.logprobs" in (self.include or ())
        return ChatRequest(
            messages=messages,
            role=role,
            tools=tuple(tool.to_tool() for tool in self.tools or ()),
            tool_choice=choice,
            tool_names=names,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            schema=self.text.format.to_schema() if self.text and self.text.format else None,
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs or (0 if with_logprobs else None),
            **effort_options(self.reasoning.effort if self.reasoning else None),
            **self.sampling_params(),
        )

    def _tool_choice(self) -> tuple[ToolChoiceMode, tuple[str, ...] | None]:
        choice = self.tool_choice
        if isinstance(choice, _Tool):
            return "required", (choice.name,)
        if isinstance(choice, _AllowedTools):
            return choice.mode, tuple(tool.name for tool in choice.tools)
        return choice or "auto", None


def _resolve_items(items: Iterable[Item], store: ResponseStore) -> Iterator[Item]:
    """Look up each reference. Together they may stand for no more than a request could hold."""
    bytes_left = MAX_BODY_MEGABYTES << 20
    for item in items:
        if (found := _resolve_item(item, store)) is not item:
            size = measure_json(vars(found))
            bytes_left -= size.characters + size.values * _VALUE_BYTES
        if bytes_left < 0:
            limit = f"the limit of {MAX_BODY_MEGABYTES} MB"
            problem = f"The items that input refers to come to more than {limit}."
            raise InvalidRequestError(problem, param="input")
        yield found


def _resolve_item(item: Item, store: ResponseStore) -> Item:
    """Look up a reference, or reasoning that a client has sent back without its text."""
    if isinstance(item, ItemReference) or (isinstance(item, ReasoningItem) and not item.content):
        id = item.id or ""
        # An item's id holds its response's, between the kind and the place.
        stored = store.get("resp_" + id.partition("_")[2].partition("_")[0])
        if stored and id in stored.items:
            return ITEM.validate_python(stored.items[id])
    if isinstance(item, ItemReference):
        message = f"Item with id {item.id!r} not found. Only this key's recent responses are kept."
        raise InvalidRequestError(message, param="input")
    return item


class ResponsesHandler(ApiHandler):
    """The handler of one request to OpenAI's Responses API."""

    streams_logprobs = False

    def __init__(self, raw: RawRequest) -> None:
        self._body = request = ResponsesRequest.parse(raw.body)
        super().__init__(request.to_chat_request(raw.role, raw.store), bool(request.stream), raw.model)
        self.warnings = verbosity_warnings(request.text.verbosity if request.text else None)
        self._store = raw.store
        self._sequence_numbers = itertools.count()
        self._item_types: list[str] = []
        """The kinds of the items that the stream has begun. Only the last can be unfinished."""
        self._reasoning: list[str] = []
        self._logprobs_sent = 0

    def response_body(self, end: StreamEnd) -> Json:
        [call] = end.calls
        truncated = call.finish_reason == "length"
        status = "incomplete" if truncated else "completed"
        output = self._output(call, status)
        if self._body.store is not False:
            messages = self.request.messages[1:] if self._body.instructions else self.request.messages
            conversation = (*messages, call.message)
            size = len(repr((conversation, output))) + _RECORD_BYTES
            items = {item["id"]: item for item in output}
            self._store.put(f"resp_{self.id}", StoredResponse(conversation, items, size))
        usage = {
            "input_tokens": call.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": call.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": call.reasoning_tokens},
            "total_tokens": call.prompt_tokens + call.reply_tokens,
        }
        details = {"reason": "max_output_tokens"} if truncated else None
        return self._response(status) | {"output": output, "usage": usage, "incomplete_details": details}

    def stream_events(self, event: StreamEvent) -> Iterator[str]:
        if isinstance(event, StreamStart):
            yield self._event("created", response=self._response("in_progress"))
            yield self._event("in_progress", response=self._response("in_progress"))
        elif isinstance(event, StreamDelta):
            yield from self._delta_events(event)
        else:
            response = self.response_body(event)
            has_message = any(item["type"] == "message" for item in response["output"])
            for index, item in enumerate(response["output"]):
                if item["type"] == "function_call":
                    yield from self._function_call(index, item)
                elif item["type"] == "message" or not has_message:
                    yield from self._start_item(item["type"])  # a message without text has had no delta
                    yield from self._finish_item(index, item)
            yield self._event(response["status"], response=response)

    def error_event(self, error: InvalidRequestError) -> str:
        fields = error_body(error)["error"]
        code = "invalid_prompt" if error.status < 500 else "server_error"
        # The reference has the fields at the top, and the official clients raise on an `error` object.
        data = {**fields, "type": "error", "error": fields, "sequence_number": next(self._sequence_numbers)}
        failed = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return named_sse_event(data) + self._event("failed", response=failed)

    def _response(self, status: str) -> Json:
        request, choice = self._body, self._body.tool_choice or "auto"
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
            "instructions": request.instructions,
            "previous_response_id": request.previous_response_id,
            "tools": [tool.model_dump(include=set(type(tool).model_fields)) for tool in request.tools or ()],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "parallel_tool_calls": self.request.parallel_tool_calls,
        }

    def _output(self, call: Call, status: str) -> list[Json]:
        items = [self._item(0, "reasoning", "completed", call.reasoning)] if call.reasoning else []
        if call.reply or not call.tool_calls:
            items.append(self._item(len(items), "message", status, call.reply, self.logprobs[0]))
        for tool_call in call.tool_calls:
            head = {"id": f"fc_{self.id}_{len(items)}", "type": "function_call", "status": "completed"}
            fields = {"call_id": tool_call.id, "name": tool_call.name, "arguments": arguments_json(tool_call)}
            items.append({**head, **fields})
        return items

    def _item(
        self, index: int, kind: str, status: str, text: str, tokens: Sequence[TokenLogprob] = ()
    ) -> Json:
        part: Json = {"type": _PART_TYPES[kind], "text": text}
        item = {"id": self._item_id(index, kind), "type": kind, "status": status, "content": [part]}
        if kind == "reasoning":
            return {**item, "summary": []}
        part |= {"annotations": [], "logprobs": logprob_entries(tokens)}
        return {**item, "role": "assistant"}

    def _item_id(self, index: int, kind: str) -> str:
        return f"{'rs' if kind == 'reasoning' else 'msg'}_{self.id}_{index}"

    def _delta_events(self, delta: StreamDelta) -> Iterator[str]:
        if delta.reasoning:
            yield from self._start_item("reasoning")
            self._reasoning.append(delta.reasoning)
            yield self._part_event("reasoning_text.delta", delta=delta.reasoning)
        if delta.content:
            yield from self._start_item("message")
            tokens = self.logprobs[0][self._logprobs_sent :]
            self._logprobs_sent += len(tokens)
            yield self._part_event("output_text.delta", delta=delta.content, logprobs=logprob_entries(tokens))

    def _start_item(self, kind: str) -> Iterator[str]:
        if kind in self._item_types:
            return
        if self._item_types:
            yield from self._finish_item(0, self._item(0, "reasoning", "completed", "".join(self._reasoning)))
        index = len(self._item_types)
        self._item_types.append(kind)
        item = self._item(index, kind, "in_progress", "")
        yield self._event("output_item.added", output_index=index, item={**item, "content": []})
        yield self._part_event("content_part.added", part=item["content"][0])

    def _finish_item(self, index: int, item: Json) -> Iterator[str]:
        [part] = item["content"]
        fields = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield self._part_event(f"{part['type']}.done", **fields)
        yield self._part_event("content_part.done", part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def _function_call(self, index: int, item: Json) -> Iterator[str]:
        added, arguments = {**item, "status": "in_progress", "arguments": ""}, item["arguments"]
        location = {"item_id": item["id"], "output_index": index}
        yield self._event("output_item.added", output_index=index, item=added)
        yield self._event("function_call_arguments.delta", **location, delta=arguments)
        yield self._event("function_call_arguments.done", **location, name=item["name"], arguments=arguments)
        yield self._event("output_item.done", output_index=index, item=item)

    def _part_event(self, kind: str, **fields: object) -> str:
        index = len(self._item_types) - 1
        item_id = self._item_id(index, self._item_types[index])
        return self._event(kind, item_id=item_id, output_index=index, content_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        return named_sse_event(
            {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
        )
