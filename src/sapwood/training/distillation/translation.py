"""Rewriting a student's episode in a teacher's chat template and tokens, with the replies aligned."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from sapwood.core.episodes import Call, Trace
from sapwood.core.errors import InputError, InvalidRequestError
from sapwood.core.messages import assistant_message
from sapwood.core.sampling import Token
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions
from sapwood.gateway.token_tree.alignment import SampledReply
from sapwood.gateway.token_tree.demonstrations import encode_reply, reply_stop_id
from sapwood.gateway.token_tree.prompt_builder import Prompt, PromptBuilder, PromptSegment, context_overflow
from sapwood.gateway.token_tree.tree import TraceRecorder
from sapwood.training.distillation.alignment import shared_boundaries, token_bytes_of
from sapwood.training.teacher import TEACHER_KEY

_END_OF_TURN = b"\xff"
"""Stands for either model's way to end its turn. No UTF-8 text has this byte."""
_PROBE_REPLY = "replyText"


@dataclass(frozen=True)
class Chunk:
    """A piece of a reply in both models' tokens, each given by its index in its trace's `sampled`."""

    student: Sequence[int]
    teacher: Sequence[int]
    is_variant: bool = False
    """Whether the student's tokens are only one of several ways to write what the teacher reads."""


@dataclass(frozen=True)
class Translation:
    """An episode as the teacher reads it."""

    trace: Trace
    chunks: Sequence[Chunk]
    problems: Sequence[str] = ()
    """Why any replies are left out."""


class _Writer:
    """One model's way to write a reply: its template, its tokens' bytes, and what it puts around a reply."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self._token_bytes = template, token_bytes_of(template.vocabulary.tokenizer)
        builder = PromptBuilder(template, 1 << 20, "template")
        prompt = builder.build_chat([{"role": "user", "content": "Go on."}], RenderOptions())
        self.parser_state = prompt.parser_state
        probe = encode_reply(template, prompt, assistant_message(_PROBE_REPLY)).text
        self.opening = probe.partition(_PROBE_REPLY)[0]
        """What comes before the text of a reply without reasoning, such as an empty block of it."""
        self.closing = probe.partition(_PROBE_REPLY)[2]
        """What comes between that text and the stop token."""
        self.markers = self.opening.removesuffix(" ")
        """The opening without a last space, which is part of the first word's token."""

    def encode(self, text: str, closing: str = "") -> tuple[int, ...]:
        """Encode a model's text, in which a control token's spelling stays text, and then `closing`."""
        return self.encode_markers(self.template.escape_reply(text) + closing)

    def encode_markers(self, text: str) -> tuple[int, ...]:
        """Encode text that may hold control tokens."""
        return self.template.vocabulary.encode(text, continues=True)

    def pieces(self, ids: Sequence[int], ends_turn: bool) -> list[bytes]:
        """Return the bytes of a reply's tokens. The closing and the stop token are one byte together."""
        pieces = [*map(self._token_bytes, ids)]
        if not ends_turn:
            return pieces
        text = b"".join(pieces[:-1]).removesuffix(self.closing.encode()) + _END_OF_TURN
        return [text[start:end] for start, end in pairwise([0, *accumulate(map(len, pieces))])]


class Translator:
    """Translates episodes for a teacher that has another tokenizer or chat template than the student."""

    def __init__(self, student: ChatTemplate, teacher: ChatTemplate, context: int) -> None:
        """`context` is the most tokens that the teacher reads."""
        self._student, self._teacher, self._context = _Writer(student), _Writer(teacher), context
        if self._student.parser_state == "reasoning" and self._teacher.parser_state == "content":
            raise InputError(
                "the student's chat template makes it reason, and the teacher's has no reasoning. Choose a "
                "teacher that reasons, or turn it off with model.chat_template_kwargs.",
                TEACHER_KEY,
            )

    def translate(self, trace: Trace, calls: Sequence[Call]) -> Translation:
        """Translate one role's token tree. `calls` are all the episode's, as `trace.calls` counts them.

        Each reply follows the messages of its own request, so a rewritten history becomes a branch.
        """
        builder, recorder = PromptBuilder(self._teacher.template, self._context, "template"), TraceRecorder()
        sampled = {node: index for index, node in enumerate(trace.sampled)}
        chunks, problems = [], []
        for number, last_node in sorted(dict(zip(trace.calls, trace.sampled, strict=True)).items()):
            call = calls[number]
            nodes = _path_ending_in(trace, last_node, call.reply_tokens)
            ids = [trace.tokens[node] for node in nodes]
            try:
                prompt, teacher_ids = self._write_turn(builder, call, ids)
            except InvalidRequestError as error:
                problems.append(str(error))
                continue
            teacher_nodes = recorder.record(prompt, [Token(id, 0.0, 0) for id in teacher_ids])
            for chunk in self._align(call, ids, teacher_ids):
                student = [sampled[nodes[position]] for position in chunk.student]
                # Tokens that an earlier call sampled too are trained once, in that call's chunks.
                if trace.calls[student[0]] == number:
                    teacher = [teacher_nodes[position] for position in chunk.teacher]
                    chunks.append(Chunk(student, teacher, chunk.is_variant))
        translated = recorder.trace()
        index_of = {node: index for index, node in enumerate(translated.sampled)}
        chunks = [replace(chunk, teacher=[index_of[node] for node in chunk.teacher]) for chunk in chunks]
        return Translation(translated, chunks, problems)

    def _write_turn(
        self, builder: PromptBuilder, call: Call, ids: Sequence[int]
    ) -> tuple[Prompt, tuple[int, ...]]:
        """Return the teacher's prompt for a call, and the student's reply in the teacher's tokens."""
        if not call.messages:
            raise InputError(
                "the agent used the Completions API, whose prompts cannot be put into another model's chat "
                "template. Send it messages, or choose a teacher with the student's tokenizer.",
                TEACHER_KEY,
            )
        teacher, ends_turn = self._teacher, self._ends_turn(ids)
        prefill = [assistant_message(call.prefill)] if call.prefill else []
        prompt = builder.build_chat([*call.messages, *prefill], RenderOptions(call.tools), bool(prefill))
        reply = self._write_reply(prompt, call, ids)
        stop = (reply_stop_id(teacher.template, bool(reply.call_text)),) if ends_turn else ()
        if (size := len(prompt.ids) + len(reply.ids) + len(stop)) > self._context:
            raise context_overflow(f"{size} tokens", self._context)
        builder.remember(prompt, reply)
        # Where the student had no choice, a teacher that would rather reason is told that reasoning is over.
        is_asked = call.reasoning or prefill or self._declines_to_reason(ids)
        markers = () if is_asked else teacher.encode_markers(teacher.markers)
        if markers and reply.ids[: len(markers)] == markers:
            prompt = replace(prompt, segments=(*prompt.segments, PromptSegment(teacher.markers, markers)))
            return prompt, (*reply.ids[len(markers) :], *stop)
        return prompt, (*reply.ids, *stop)

    def _write_reply(self, prompt: Prompt, call: Call, ids: Sequence[int]) -> SampledReply:
        """Write tool calls and reasoning in the teacher's format, and any other reply letter for letter."""
        teacher, ends_turn = self._teacher, self._ends_turn(ids)
        if (call.tool_calls or call.reasoning) and not call.prefill:
            # What the teacher has no way to write, it reads as text, and so finds unlikely.
            with suppress(InvalidRequestError):
                return replace(encode_reply(teacher.template, prompt, call.message), has_stop_id=ends_turn)
        markers, text = "", self._text(call, ids)
        if not call.prefill:
            markers, text = teacher.markers, teacher.opening.removeprefix(teacher.markers) + text
        closing = teacher.closing if ends_turn else ""
        teacher_ids = (*teacher.encode_markers(markers), *teacher.encode(text, closing))
        message = {**call.message, "content": call.prefill + call.reply}
        return SampledReply(teacher_ids, markers + text + closing, "", message, ends_turn)

    def _align(self, call: Call, ids: Sequence[int], teacher_ids: Sequence[int]) -> Iterator[Chunk]:
        """Yield a reply's chunks, by positions within the reply."""
        student, ends_turn = self._student, self._ends_turn(ids)
        pieces, teacher_pieces = student.pieces(ids, ends_turn), self._teacher.pieces(teacher_ids, ends_turn)
        # A cut inside a token that the student would normally write whole compares unlike events.
        canonical = self._canonical_ids(call, ids)
        canonical_at = dict(shared_boundaries(pieces, student.pieces(canonical, ends_turn)))
        canonical_at |= {0: 0, len(ids): len(canonical)}
        boundaries = [(i, j) for i, j in shared_boundaries(pieces, teacher_pieces) if i in canonical_at]
        if call.finish_reason == "length":  # the limit may have cut a word that the teacher has a token for
            boundaries = boundaries[:-1]
        for (start, teacher_start), (end, teacher_end) in pairwise(boundaries):
            text = b"".join(pieces[start:end])
            teacher_text = b"".join(teacher_pieces[teacher_start:teacher_end])
            is_same = text == teacher_text if start else text.lstrip(b" ") == teacher_text.lstrip(b" ")
            is_canonical = ids[start:end] == canonical[canonical_at[start] : canonical_at[end]]
            yield Chunk(range(start, end), range(teacher_start, teacher_end), not (is_same and is_canonical))

    def _canonical_ids(self, call: Call, ids: Sequence[int]) -> list[int]:
        """Return the tokens that the student's own tokenizer and template would give its reply."""
        student = self._student
        opening = "" if call.prefill or call.reasoning else student.opening
        text = opening + self._text(call, ids)
        if not self._ends_turn(ids):
            return [*student.encode_markers(text)]
        stop = reply_stop_id(student.template, bool(call.tool_calls))
        return [*student.encode_markers(text + student.closing), stop]

    def _text(self, call: Call, ids: Sequence[int]) -> str:
        """Decode a reply, without its stop token and what the student's template puts around it."""
        student, decode = self._student, self._student.template.decode
        body, closing = (ids[:-1], student.closing) if self._ends_turn(ids) else (ids, "")
        if call.prefill:  # SentencePiece drops the space that a text begins with
            before = student.encode("a")
            return decode([*before, *body]).removeprefix(decode(before)).removesuffix(closing)
        return decode(body).removeprefix(student.opening).removesuffix(closing)

    def _declines_to_reason(self, ids: Sequence[int]) -> bool:
        """Tell whether the student could have reasoned, and wrote its template's empty reasoning."""
        student = self._student
        can_reason = student.parser_state != "content" and bool(student.markers)
        return can_reason and student.template.decode(ids).startswith(student.markers)

    def _ends_turn(self, ids: Sequence[int]) -> bool:
        return ids[-1] in self._student.template.stop_ids


def _path_ending_in(trace: Trace, node: int, length: int) -> list[int]:
    nodes = [node]
    while len(nodes) < length:
        nodes.append(trace.parents[nodes[-1]])
    return nodes[::-1]
