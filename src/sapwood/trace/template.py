"""A model's own chat template, with what probing it has shown. Nothing here is written for one model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from sapwood.contracts.errors import Refused
from sapwood.contracts.messages import Message, Tool
from sapwood.trace import probing
from sapwood.trace.dialects import THINKING
from sapwood.trace.matching import Matcher, Matchers
from sapwood.trace.shaping import Schemas
from sapwood.trace.vocabulary import Escaper, Vocabulary, any_of
from sapwood.trace.windows import is_local

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Said = TypeVar("_Said", str, Message)
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_PROBE_TOOL = Tool(**probing.TOOLS[0]["function"])  # type: ignore[arg-type]


@dataclass(frozen=True)
class Setting:
    """All that a template takes besides the messages."""

    tools: tuple[Tool, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Iterable[int] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Raises Refused for a template that cannot be used, or an option that it does not read."""
        sources: Any = tokenizer.chat_template
        self._source: str = "".join(sources.values()) if isinstance(sources, dict) else sources
        self.vocabulary = vocabulary = Vocabulary(tokenizer, self._source)
        self.decode = vocabulary.decode
        self.thinking = thinking = next((it for sign, it in THINKING.items() if sign in self._source), None)
        self._escape = Escaper(vocabulary.controls)
        self._reads = lru_cache(maxsize=64)(self._is_variable)
        self._options = self.options(options or {})
        draw = partial(self._draw, options={})
        self.shape = probing.find_shape(draw)
        self.dialect = self.shape.dialect
        known = [
            *stop_ids,
            tokenizer.eos_token_id,
            *probing.turn_ends(draw, self.shape, thinking, vocabulary),
        ]
        self.stop_ids = frozenset(id for id in known if isinstance(id, int))
        self.stop = any_of(text for text, id in vocabulary.controls.items() if id in self.stop_ids)
        # The developer and the model may write the ordinary tokens that mark reasoning and calls.
        markers = self.dialect.write([{"name": "a", "arguments": {"a": "a"}}])
        markers += thinking.open + thinking.close if thinking else ""
        added = tokenizer.added_tokens_decoder
        self._escape_own = Escaper(
            text for text, id in vocabulary.controls.items() if added[id].special or text not in markers
        )
        self.matchers = Matchers(tokenizer, self.stop_ids)
        self.is_local = cache(self._is_local)

    def matcher(self, grammar: str) -> Matcher:
        return self.matchers.start(grammar)

    def options(self, given: Mapping[str, Any], thinking: bool | None = None) -> dict[str, Any]:
        """Checks variables for the template, and adds its switch for reasoning."""
        for name, value in given.items():
            if not self._reads(name) or not isinstance(value, bool | int | float | str):
                problem = f"The chat template does not read {name!r:.80}, or not as a single value."
                raise Refused(problem, "unsupported_parameter", name[:80])
        switched = {}
        if thinking is not None:
            switched = {name: thinking for name in _THINKING_SWITCHES if self._reads(name)}
            if thinking != bool(self.thinking) and not (self.thinking and switched):
                problem = (
                    "This model does not reason." if thinking else "This model's reasoning has no switch."
                )
                raise Refused(problem, "unsupported_parameter", "thinking")
        return {**switched, **self._escape(dict(given))}

    def escape_reply(self, said: _Said) -> _Said:
        return cast(_Said, self._escape_own(said))

    def render(
        self, messages: Sequence[Message], setting: Setting = Setting(), *, prompt: bool = True
    ) -> str:
        """The conversation as text for the vocabulary to encode, ending where the model's reply begins."""
        escaped = [
            (self._escape if it["role"] in ("user", "tool") else self._escape_own)(it) for it in messages
        ]
        tools = [self._escape(tool_schema(tool)) for tool in setting.tools]
        return self._draw(*self.shape.apply(escaped, tools), prompt, options=setting.options)

    def _draw(
        self, messages: Sequence[Message], tools: Schemas, prompt: bool, options: Mapping[str, Any]
    ) -> str:
        given: Any = {**self._options, **options, "conversation": messages, "tools": tools or None}
        try:
            text = self.vocabulary.tokenizer.apply_chat_template(
                **given, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and fails in any way on what it did not expect
            raise Refused(f"The chat template refuses these messages: {error}", param="messages") from None
        return str(text)

    def _is_variable(self, name: str) -> bool:
        """Whether the template reads it, and the caller is free to set it."""
        taken = inspect.signature(self.vocabulary.tokenizer.apply_chat_template).parameters
        if not name.isidentifier() or name in (*taken, "messages") or name.endswith("_token"):
            return False
        return bool(re.search(rf"\{{[{{%](?:(?![%}}]\}}).)*?(?<![\w.'\"]){name}\b", self._source, re.DOTALL))

    def _is_local(self, with_tools: bool) -> bool:
        return is_local(partial(self.render, setting=Setting((_PROBE_TOOL,) * with_tools)), with_tools)


def tool_schema(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": dict(tool.parameters)}
    return {"type": "function", "function": function}
