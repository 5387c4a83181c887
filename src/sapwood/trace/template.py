"""A model's chat template and tokenizer, used so that what a message says can never be a control token."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, cast

from jinja2 import TemplateError

from sapwood.contracts.episodes import Message
from sapwood.contracts.errors import Refused

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Put inside a control token's text to say that a message wrote it. No template alters plain letters
# and digits, and no message can guess these.
_MARK = "q" + secrets.token_hex(12)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._controls = {id: token.content for id, token in added.items() if token.special}
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        self._control_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # The members of a group send the same text at the same time.
        self._encode = lru_cache(maxsize=256)(self._encode_marked)
        known = [*stop_ids, tokenizer.eos_token_id, self._end_of_turn()]
        self.stop_ids = frozenset(id for id in known if isinstance(id, int))

    def escape(self, text: str) -> str:
        """A message's text as `render` writes it."""
        return self._control_text.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)

    def render(self, messages: Sequence[Message], *, prompt: bool = True) -> str:
        """The conversation as text for `encode`, ending where the model's reply begins."""
        escaped = [{key: self.escape(value) for key, value in message.items()} for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(escaped, tokenize=False, add_generation_prompt=prompt)
        except TemplateError as error:
            raise Refused(f"The chat template refuses these messages: {error}", param="messages") from None
        return cast(str, text)

    def encode(self, text: str, *, continues: bool = False) -> tuple[int, ...]:
        """Rendered text as ids. `continues` says that it follows other tokens."""
        return self._encode(text, continues)

    def decode(self, ids: Sequence[int]) -> str:
        return cast(str, self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _encode_marked(self, text: str, continues: bool) -> tuple[int, ...]:
        pieces = text.split(_MARK)
        if len(pieces) == 1:
            return self._ids(text, continues)
        # Cut at the template's own control tokens. The stretches between them are ordinary text.
        marks = set(accumulate(map(len, pieces[:-1])))
        text = "".join(pieces)
        ids: list[int] = []
        start = 0
        for found in self._control_text.finditer(text):
            if found.start() + 1 not in marks:
                ids += self._ids(text[start : found.start()], continues or start > 0, spell_out=True)
                ids += self._ids(found[0], continues=False)
                start = found.end()
        return (*ids, *self._ids(text[start:], continues or start > 0, spell_out=True))

    def _ids(self, text: str, continues: bool, spell_out: bool = False) -> tuple[int, ...]:
        def encode(text: str) -> tuple[int, ...]:
            options = {"add_special_tokens": False, "split_special_tokens": spell_out, "verbose": False}
            return tuple(self._tokenizer.encode(text, **options))

        # SentencePiece puts a space before the start of a text, so give it another start and cut that off.
        if continues and (spell_out or not self._control_text.match(text)):
            lead, ids = encode("\x01"), encode("\x01" + text)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return encode(text)

    def _end_of_turn(self) -> int | None:
        """The control token with which the template closes a reply. Not every model lists it as its EOS."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]
        after = self.render(turns, prompt=False).rpartition("Hello there")[2].lstrip()
        return next((id for id in self.encode(after)[:1] if id in self._controls), None)
