"""Supervised conversations as the token tree that the gateway would record, had the model sampled them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from sapwood.core.episodes import Trace
from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import Message, Tool, ToolCall, assistant_message
from sapwood.core.sampling import Token
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions
from sapwood.gateway.templates.incremental import recent_window
from sapwood.gateway.templates.reply_parser import ReplyParser
from sapwood.gateway.token_tree.alignment import SampledReply
from sapwood.gateway.token_tree.prompt_builder import (
    HistoryMode,
    Prompt,
    PromptBuilder,
    PromptSegment,
    context_overflow,
)
from sapwood.gateway.token_tree.tree import TraceRecorder
from sapwood.gateway.vocabulary import ESCAPE_MARK

_USER = {"role": "user", "content": "Go on."}
_REPLACEMENT_CHARACTER = "\ufffd"


class DemonstrationEncoder:
    """A tokenizer of demonstrations. The conversations that are added to it share one token tree."""

    def __init__(
        self,
        template: ChatTemplate,
        context: int,
        history: HistoryMode,
        tools: Sequence[Tool],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._template, self._context = template, context
        self._options = RenderOptions(tuple(tools), options or {})
        self._prompt_builder, self._recorder = PromptBuilder(template, context, history), TraceRecorder()

    def add(
        self,
        history: Sequence[Message],
        completion: Sequence[Message],
        trained: Mapping[int, str] | None = None,
    ) -> set[int]:
        """Add a conversation, and return the nodes of the assistant's turns in `completion`.

        `trained` picks some of those turns by index, each with the start of its content that is only context.
        Raise an error for a turn that the model could not have generated.
        """
        messages, nodes = self._template.load_images([*history, *completion]), set()
        if trained is None:
            trained = {
                index: "" for index, message in enumerate(completion) if message["role"] == "assistant"
            }
        for index, start in trained.items():
            prompt = self._prompt_builder.build_chat(messages[: len(history) + index], self._options)
            message = messages[len(history) + index]
            self._prompt_builder.check_size(
                len(message["content"]) + len(message.get("reasoning_content", ""))
            )
            reply = encode_reply(self._template, prompt, message)
            ids = (*reply.ids, reply_stop_id(self._template, "tool_calls" in reply.message))
            if (size := sum([len(segment.ids) for segment in prompt.segments]) + len(ids)) > self._context:
                raise context_overflow(f"{size} tokens or more", self._context)
            self._prompt_builder.remember(prompt, reply)
            if count := self._count_untrained(reply, start):
                prompt = replace(prompt, segments=(*prompt.segments, PromptSegment(start, ids[:count])))
            nodes |= set(self._recorder.record(prompt, [Token(id, 0.0, 0) for id in ids[count:]]))
        return nodes

    def trace(self) -> Trace:
        """Return the token tree of all the conversations."""
        return self._recorder.trace()

    def _count_untrained(self, reply: SampledReply, start: str) -> int:
        """Count the tokens of a reply that lie wholly within its untrained start."""
        if not start:
            return 0
        template, thinking = self._template, self._template.reasoning_format
        parser = ReplyParser(template, "undecided", ())
        parser.feed(start, is_last=True)
        # The template has its own way to space the markers of reasoning, so only the words are looked for.
        end, closing = 0, thinking.close.strip() if thinking else ""
        if closing and closing in reply.text and (parser.content or closing in start):
            end = reply.text.index(closing) + len(closing)
        if words := (parser.content if end or parser.content else parser.reasoning).lstrip():
            words = words if words in reply.text[end:] else words.rstrip()
            end = max(reply.text.find(words, end), end) + len(words)
        elif start[-1].isspace():
            end = len(reply.text) - len(reply.text[end:].lstrip())

        def decoded(count: int) -> str:
            return template.decode(reply.ids[:count])

        counts = range(1, len(reply.ids) + 1)
        count = bisect_right(
            counts, end, key=lambda count: len(decoded(count).rstrip(_REPLACEMENT_CHARACTER))
        )
        while decoded(count).endswith(_REPLACEMENT_CHARACTER):
            count -= 1
        return count


def encode_reply(template: ChatTemplate, prompt: Prompt, message: Message) -> SampledReply:
    """Encode a reply in the first rendering that the gateway would parse back to this message."""
    options = prompt.options or RenderOptions()
    expected = message
    if "reasoning_content" not in message:  # datasets often keep it in the text, between its markers
        inline = ReplyParser(template, "undecided", ()).feed(message["content"], is_last=True)
        expected = {**message, "content": inline.content, "reasoning_content": inline.reasoning}
    if expected["reasoning_content"].strip() and prompt.parser_state == "content":
        raise InvalidRequestError(
            "A reply has reasoning, but this model's chat template has none, or has it switched off. "
            "Remove the reasoning, or move it into the content."
        )
    # Without calls, text that looks like one is still only the row's text.
    tools = (options.tools or (Tool("any"),)) if "tool_calls" in message else ()
    for text in _renderings(template, options, prompt, expected):
        parser = ReplyParser(template, prompt.parser_state, tools)
        unescaped = text.replace(ESCAPE_MARK, "")
        parser.feed(unescaped, is_last=True)
        calls, _ = parser.parse_tool_calls("")
        parsed = assistant_message(parser.content, parser.reasoning, calls)
        if _essentials(parsed) == _essentials(expected):
            ids = template.vocabulary.encode(text, continues=True)
            return SampledReply(ids, unescaped, parser.call_text, message, has_stop_id=True)
    raise InvalidRequestError(
        f"This model's chat template has no way to write a reply so that it reads back the same: "
        f"{message!r:.200}. Check its calls' names, their number, and their arguments' types."
    )


def _renderings(
    template: ChatTemplate, options: RenderOptions, prompt: Prompt, message: Message
) -> Iterator[str]:
    """Yield a reply's renderings: the template's own if it extends the prompt, then one from parts."""
    thinking = template.reasoning_format
    messages = [*prompt.messages, message]
    if template.renders_incrementally(bool(options.tools)):
        messages = recent_window(messages, len(prompt.messages))
    opening = template.render(messages[:-1], options)
    whole = template.render(messages, options, add_generation_prompt=False)
    if whole.startswith(opening):
        stop = template.stop_pattern.search(whole, len(opening))
        yield whole[len(opening) : stop.start() if stop else None]
    message = template.escape_reply(message)
    text, reasoning = message["content"], message["reasoning_content"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if thinking and (text or not template.capabilities.native_tool_format or not calls):
        text = thinking.answer_open + text + thinking.answer_close
    text = "\n".join(filter(None, [text, template.tool_format.render(calls) if calls else ""]))
    if thinking and (reasoning or prompt.parser_state == "reasoning"):
        opener = thinking.open if prompt.parser_state == "undecided" else ""
        text = f"{opener}{reasoning}{thinking.close}{text}"
    yield text


@lru_cache(maxsize=8)
def reply_stop_id(template: ChatTemplate, with_calls: bool) -> int:
    """Find the token that ends a reply.

    Some templates end tool calls with a token of their own, and some leave the ending to the next message.
    """
    reply, next_message = assistant_message("replyText"), _USER
    if with_calls:
        reply = assistant_message("", "", (ToolCall("callid123", "fetch", {"size": "replyText"}),))
        next_message = {"role": "tool", "content": "Done.", "tool_call_id": "callid123"}
    for messages in ([_USER, reply], [_USER, reply, next_message]):
        ending = template.render(messages, add_generation_prompt=False).partition("replyText")[2]
        if stop := template.stop_pattern.search(ending):
            return template.vocabulary.control_ids[stop[0]]
    if (id := template.vocabulary.tokenizer.eos_token_id) is None:
        raise InvalidRequestError("The model has no token that ends a reply.")
    return int(id)


def _essentials(message: Message) -> tuple[object, ...]:
    """Return what must survive when a message is rendered and parsed again."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"].strip(), message.get("reasoning_content", "").strip(), calls
