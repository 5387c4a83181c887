"""Finding the answer in a reply to a general prompt, after any reasoning, and sampling no more than that."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.gateway.templates.tool_parsers import REASONING_FORMATS, ReasoningFormat
from sapwood.runs.drift import has_answer
from sapwood.training.drift.prompts import GeneralPrompt
from sapwood.training.drift.replies import Reply

# An answer is cut at the first length, or goes on towards the second until it has the expected words.
SHORT_ANSWER, LONG_ANSWER = 10, 40
MAX_REASONING = 512
# Not only the template's own, since training may teach a model to reason, in tags of the user's choice.
_FORMATS = (
    *REASONING_FORMATS.values(),
    *(ReasoningFormat(f"<{tag}>", f"</{tag}>") for tag in ("thinking", "reasoning", "thought")),
)
_PROMPT_END_TOKENS = 16


@dataclass(frozen=True)
class AnswerReader:
    """Reads the answers in one model's replies."""

    template: ChatTemplate

    def answer(self, prompt: GeneralPrompt, reply: Reply) -> str | None:
        """Return the beginning of a reply's answer, or None if the reply was cut off while it reasoned."""
        if (start := self._answer_start(reply)) is None:
            return None
        return self.text(reply.tokens[start : start + (LONG_ANSWER if prompt.answers else SHORT_ANSWER)])

    def tokens_wanted(self, prompt: GeneralPrompt, reply: Reply) -> int:
        """Return how many more tokens to sample before a reply is read again."""
        count = len(reply.tokens)
        if (start := self._answer_start(reply)) is None:
            return min(count, MAX_REASONING - count)
        if not prompt.answers:
            return start + SHORT_ANSWER - count
        if has_answer(self.text(reply.tokens[start:]), prompt.answers, ""):
            return 0
        return min(SHORT_ANSWER, start + LONG_ANSWER - count)

    def measured_part(self, reply: Reply) -> Reply:
        """Return what the KL divergence is taken over. Long reasoning would dilute an early collapse."""
        return reply if self._answer_start(reply) == 0 else reply.opening(SHORT_ANSWER)

    def text(self, tokens: Sequence[int]) -> str:
        """Decode tokens, without the markers around an answer."""
        text = self.template.decode([token for token in tokens if token not in self.template.stop_ids])
        thinking = self.template.reasoning_format
        return text.removeprefix(thinking.answer_open) if thinking else text

    def _answer_start(self, reply: Reply) -> int | None:
        """Return the number of tokens that a reply reasons for, or None if it has yet to finish that."""
        decode, tokens = self.template.decode, reply.tokens
        prompt, text = decode(reply.prompt[-_PROMPT_END_TOKENS:]).rstrip(), decode(tokens).lstrip()
        for format in _FORMATS:
            if prompt.endswith(opener := format.open.strip()) or text.startswith(opener):
                close = format.close
                break
        else:
            return 0
        if close in text:
            return bisect_left(range(len(tokens)), True, key=lambda end: close in decode(tokens[:end]))
        return 0 if tokens[-1] in self.template.stop_ids else None  # it answered where it should reason
