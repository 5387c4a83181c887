# ruff: noqa: RUF001 - DeepSeek's control tokens have full-width bars
"""Seeded random conversations through a real chat, and what must hold of them under any template."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise

import jsonschema
import numpy as np
from support.scripted import ScriptedSampler, byte_tokenizer

from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import Tool, ToolCall, assistant_message
from sapwood.gateway.protocol import ChatRequest, complete
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.settings import ChatSettings
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions
from sapwood.gateway.templates.reply_grammar import ReplyConstraints, build_grammar
from sapwood.gateway.templates.reply_parser import ReplyParser, initial_parser_state
from sapwood.gateway.vocabulary import ESCAPE_MARK

SEARCH = {
    "query": {"type": "string", "description": "Words."},
    "limit": {"type": "integer", "description": "At most.", "minimum": 0, "maximum": 99},
    "order": {"type": "string", "description": "How.", "enum": ["new", "old"]},
    "pages": {"type": "array", "description": "Which.", "items": {"type": "integer"}, "maxItems": 2},
}
TOOLS = (
    Tool("search", "Finds pages.", {"type": "object", "properties": SEARCH, "required": ["query"]}),
    Tool("wait", "Does nothing."),
)
_FIND = ToolCall("call12345", "search", {"query": 'naïve "雪", <b>: {{ 1 }} \\', "limit": 3, "pages": [1, 2]})
_WAIT = ToolCall("call67890", "wait", {})
_FOUND, _WAITED = (
    {"role": "tool", "content": f'{{"{call.name}": "a\\b"}}', "tool_call_id": call.id}
    for call in (_FIND, _WAIT)
)
_BRIEF, _ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Find  it.\n"}
CHATS = [
    [_ASK],
    [_BRIEF, _ASK, assistant_message("Done.", "Hm."), _ASK],
    [_BRIEF, _ASK, assistant_message("", "", (_FIND,)), _FOUND],
    [_ASK, assistant_message("So.", "Hm.", (_FIND,)), _FOUND, assistant_message("", "", (_WAIT,)), _WAITED],
    [_ASK, assistant_message("", "", (_FIND,)), _FOUND, assistant_message("Here."), _ASK],
]
"""Prompts of an agent that has `TOOLS`."""
WORDS = ["hi", "ok", "never", "naïve", "雪", "a\n\nb", "42", "x < y", "her"]
_CONTROL = re.compile(
    r"<\|[^\s<>|]+\|?>|<[^\s<>|]+\|>|<｜[^\s<>｜]+｜>|</?s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>")


def template_of(source):
    """With a small tokenizer that has the control tokens which the source writes."""
    controls = [*sorted(set(_CONTROL.findall(source)) - {"<s>", "</s>"}), "<s>", "</s>"]
    ordinary = sorted(set(_ORDINARY.findall(source)))
    return ChatTemplate(byte_tokenizer(source, controls, ordinary, bos_token="<s>"))


def path(trace, node):
    tokens = []
    while node >= 0:
        tokens.append(trace.tokens[node])
        node = trace.parents[node]
    return tuple(reversed(tokens))


class ConversationSimulator:
    """Plays both the agent and the model, and notes each token's context apart from the chat's own record."""

    def __init__(self, template, seed, history="template"):
        self.rng, self.template = random.Random(seed), template
        self.tools = TOOLS if seed % 3 else ()
        self.reasons = seed % 2 == 0
        self.sampler = ScriptedSampler(template=template)
        self.sampler.context = 10**6
        self.chat = SamplerChat(self.sampler, template, ChatSettings(0, 10**4, history=history))
        self.contexts = set()

    def text(self):
        return " ".join(self.rng.choices(WORDS, k=self.rng.randint(1, 4)))

    def opening(self):
        system = [{"role": "system", "content": self.text()}] * self.rng.randint(0, 1)
        return [*system, {"role": "user", "content": self.text()}]

    def news(self, message):
        calls = message.get("tool_calls", ())
        results = [{"role": "tool", "content": self.text(), "tool_call_id": call["id"]} for call in calls]
        speaks = not results or self.rng.random() < 0.2
        return results + [{"role": "user", "content": self.text()}] * speaks

    def render(self, messages, prompt=True):
        """transformers' own whole render, of the messages as they are if the template needs no help."""
        messages, tools = self.template.capabilities.adapt(messages, [tool.declared() for tool in self.tools])
        return self.template.vocabulary.tokenizer.apply_chat_template(
            messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt
        )

    def intend(self, messages):
        rng, calls = self.rng, []
        if self.tools and rng.random() < 0.6:
            for _ in range(1 if self.template.tool_format.separator is None else rng.randint(1, 2)):
                arguments = {
                    "limit": rng.randrange(99),
                    "pages": [1, 2],
                    "query": rng.choice(["7", "a b", "雪"]),
                }
                calls.append(
                    ToolCall(
                        f"id{rng.getrandbits(28):07x}", *rng.choice([("search", arguments), ("wait", {})])
                    )
                )
        state = initial_parser_state(self.template, self.render(messages))
        thinks = state == "reasoning" or (state == "undecided" and self.reasons)
        return assistant_message("" if calls else self.text(), f"Hmm, {self.text()}" * thinks, tuple(calls))

    def spell(self, messages, message):
        """A reply with its stop token, in the template's own spelling wherever the template shows one."""
        template, prompt = self.template, self.render(messages)
        thinking, reasoning = template.reasoning_format, message.get("reasoning_content")
        for after in ([*self.news(message)], []):
            whole = self.render([*messages, message, *after], prompt=bool(after))
            stop = template.stop_pattern.search(whole, len(prompt))
            text = whole[len(prompt) : stop.start() if stop else None]
            # It is not what a model would say if it lacks the reasoning, or runs into another turn.
            is_whole = (
                (reasoning or "") in text and not text.startswith("<|turn>") and "<|start|>user" not in text
            )
            if whole.startswith(prompt) and is_whole:
                return text, stop[0] if stop else "</s>"
        calls = [call["function"] for call in message.get("tool_calls", ())]
        text = template.tool_format.render(calls) if calls else message["content"]
        if thinking and not (calls and template.capabilities.native_tool_format):
            text = thinking.answer_open + text + thinking.answer_close
        if reasoning:
            opening = thinking.open * (initial_parser_state(template, prompt) == "undecided")
            text = f"{opening}{reasoning}{thinking.close}{text}"
        return text, "</s>"

    def oddly_tokenised(self, text):
        cuts = {self.rng.randint(0, len(text)) for _ in range(8)}
        inside = {
            at
            for match in self.template.vocabulary.control_pattern.finditer(text)
            for at in range(match.start() + 1, match.end())
        }
        places = sorted({0, len(text)} | cuts - inside)
        encode = self.template.vocabulary.encode
        return [id for start, end in pairwise(places) for id in encode(text[start:end])]

    async def turn(self, messages, text, stop):
        """The reply as the agent gets it, and the ids of the prompt and the reply."""
        sampled = [*self.oddly_tokenised(text), *self.template.vocabulary.encode(stop)]
        self.sampler.texts = [sampled]
        [call] = await complete(self.chat, ChatRequest(messages, tools=self.tools))
        prompt = self.sampler.requests[-1].prompt
        self.contexts |= {(*prompt, *sampled[: count + 1]) for count in range(len(sampled))}
        return call, prompt, tuple(sampled)

    def check_contexts(self):
        [trace] = self.chat.traces().values()
        paths = {}
        for node in trace.sampled:
            parent = trace.parents[node]
            paths[node] = (*(paths.get(parent) or path(trace, parent)), trace.tokens[node])
        assert set(paths.values()) == self.contexts and len(trace.sampled) == len(self.contexts)
        return trace


def gist(message):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"].strip(), message.get("reasoning_content"), calls


async def check_following_the_template(template, seed):
    """Returns whether the conversation was append-only."""
    simulator, is_append_only = ConversationSimulator(template, seed), True
    messages, transcript, before = simulator.opening(), "", ()
    for _ in range(6):
        intended, whole = simulator.intend(messages), simulator.render(messages)
        text, stop = simulator.spell(messages, intended)
        call, prompt, sampled = await simulator.turn(messages, text, stop)
        assert gist(call.message) == gist(intended)
        if whole.startswith(transcript):
            assert prompt[: len(before)] == before
            assert template.decode(prompt) == whole or not is_append_only
        else:
            is_append_only = False
        # A reply may stand with the white space that it was sampled with.
        assert "".join(template.decode(prompt).split()) == "".join(whole.split())
        transcript, before = whole + text, (*prompt, *sampled[:-1])
        messages = [*messages, call.message, *simulator.news(call.message)]
    assert simulator.check_contexts().branches == 1 or not is_append_only
    return is_append_only


async def check_linear_history(template, seed):
    simulator = ConversationSimulator(template, seed, "linear")
    messages, before = simulator.opening(), ()
    for _ in range(6):
        call, prompt, sampled = await simulator.turn(
            messages, *simulator.spell(messages, simulator.intend(messages))
        )
        assert prompt[: len(before)] == before
        added = template.decode(prompt[len(before) :])
        # All that follows the last reply's own text is what a whole render ends with.
        assert messages[-1]["content"].split()[0] in added and simulator.render(messages).endswith(added)
        before = (*prompt, *sampled[:-1])
        echoed = assistant_message(call.reply, call.reasoning * simulator.rng.randint(0, 1), call.tool_calls)
        messages = [*messages, echoed, *simulator.news(echoed)]
    assert simulator.check_contexts().branches == 1


async def check_branching(template, seed):
    """Retries, compacted history, cut and garbled replies, and messages that spell control tokens."""
    simulator = ConversationSimulator(template, seed)
    rng, conversations = simulator.rng, [simulator.opening()]
    forged = "".join(rng.sample(sorted(template.vocabulary.control_ids), 2))
    for _ in range(8):
        messages = rng.choice(conversations)
        if rng.random() < 0.2:
            messages = [{"role": "user", "content": f"So far: {messages[-1]['content']}"}]
        text, stop = simulator.spell(messages, simulator.intend(messages))
        if rng.random() < 0.4:
            text, stop = text[: rng.randint(1, len(text))], rng.choice([stop, ""])
        call, prompt, _ = await simulator.turn(messages, text, stop)
        whole = template.render(messages, RenderOptions(simulator.tools))
        assert "".join(template.decode(prompt).split()) == "".join(whole.replace(ESCAPE_MARK, "").split())
        conversations.append([*messages, call.message, *simulator.news(call.message)])
    simulator.check_contexts()
    counts = []
    for content in ("plain", forged):
        _, prompt, _ = await simulator.turn(
            [*messages[:-1], {**messages[-1], "content": content}], "ok", "</s>"
        )
        counts.append(sum(id in template.vocabulary.control_ids.values() for id in prompt))
    assert counts[0] == counts[1]


async def check_grammars(template, seed):
    """The template's own spelling of a reply is one that the grammar allows."""
    simulator = ConversationSimulator(template, seed)
    simulator.tools, messages = TOOLS, simulator.opening()
    state = initial_parser_state(template, simulator.render(messages))
    check_walks(template, state, seed)
    # LFM's templates quote in Python's way, and its grammar in JSON's. Its parser reads both.
    strings = (
        {} if template.tool_format.name == "LFM" else {"query": "a b", "tags": ["c"], "where": {"x": "y"}}
    )
    arguments = {**strings, "exact": True, "limit": 3}
    kinds = {str: "string", list: "array", dict: "object", bool: "boolean", int: "integer"}
    listed = {key: {"type": kinds[type(value)]} for key, value in arguments.items()}
    tool = Tool("search", "Finds pages.", {"type": "object", "properties": listed})
    for constraints in (
        ReplyConstraints([tool], parallel_calls=False),
        ReplyConstraints([replace(tool, strict=True)]),
    ):
        for content, calls in (("hi", ()), ("", (ToolCall("id1234567", "search", arguments),))):
            text, _ = simulator.spell(
                messages, assistant_message(content, "Hmm" * (state != "content"), calls)
            )
            ids = [*template.vocabulary.encode(text), min(template.stop_ids)]
            # One template writes lists and objects in Python's way too, which the parser cannot read.
            assert allows(template, build_grammar(template, state, constraints), ids) or "['c']" in text


def check_walks(template, state, seed):
    """A random walk through a grammar reads back as what was demanded."""
    schema = {"type": "object", "properties": SEARCH, "required": ["order"], "additionalProperties": False}
    for constraints in (
        ReplyConstraints([Tool("search", "", schema, strict=True)], must_call=True),
        ReplyConstraints(schema=schema),
    ):
        parser = ReplyParser(template, state, constraints.tools)
        parser.feed(
            template.decode(walk(template, build_grammar(template, state, constraints), seed)), is_last=True
        )
        calls, _ = parser.parse_tool_calls("")
        assert bool(calls) == constraints.must_call
        for value in [call.arguments for call in calls] or [json.loads(parser.content)]:
            jsonschema.validate(value, schema)


def walk(template, grammar, seed):
    """Random allowed tokens, leaning toward those that close things so that it ends."""
    rng, matcher, size = np.random.default_rng(seed), template.matcher(grammar), template.vocabulary.size
    weights = np.array([40.0 if len(template.decode([id])) > 2 else 1.0 for id in range(size)])
    weights[[id for letter in '"]})' for id in template.vocabulary.encode(letter)]] = 40
    pairs, ids = template.tool_format.key_values, []
    closers = [
        pairs and pairs.text_frame and pairs.text_frame[1],
        template.reasoning_format and template.reasoning_format.close,
    ]
    while len(ids) < 5000:
        allowed = matcher.allowed(size)
        probs = allowed * weights
        id = int(rng.choice(size, p=probs / probs.sum()))
        if id in template.stop_ids:
            return ids
        steps = [id]
        # A closing tag that is plain text would never come up by chance.
        if (closer := closers[rng.integers(2)]) and allowed.sum() > 100 and rng.random() < 0.2:
            closing = template.vocabulary.encode(closer.strip())
            steps = list(closing) if allows(template, grammar, [*ids, *closing]) else steps
        for id in steps:
            matcher.advance(id)
        ids += steps
    raise AssertionError(f"no end to {template.decode(ids)[:500]!r}")


def allows(template, grammar, ids):
    matcher = template.matcher(grammar)
    try:
        for id in ids:
            matcher.advance(id)
    except InvalidRequestError:
        return False
    return True
