import math
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support.conversations import TOOLS, path, template_of
from support.scripted import FULL_SOURCE, FULL_TEMPLATE, ScriptedSampler
from support.teachers import llama_style_tokenizer

from sapwood import InputError, LossInput
from sapwood.gateway.protocol import ChatRequest, complete
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.settings import ChatSettings
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions
from sapwood.training.algorithms.distill import Distillation
from sapwood.training.distillation.scoring import teacher_columns
from sapwood.training.distillation.translation import Chunk, Translator

LLAMA = ChatTemplate(llama_style_tokenizer())
USER = {"role": "user", "content": "Hi"}
CALL = '<tool_call>\n{"name": "search", "arguments": {"query": "snow here"}}\n</tool_call>'
END = FULL_TEMPLATE.vocabulary.tokenizer.eos_token_id


class Episode:
    def __init__(self, *replies, student=FULL_TEMPLATE):
        self.student = student
        self.chat = SamplerChat(ScriptedSampler(*replies, template=student), student, ChatSettings(0, None))

    async def say(self, *messages, **options):
        return (await complete(self.chat, ChatRequest(messages, **options)))[0].message

    def translate(self, teacher=LLAMA, context=8192):
        self.teacher, self.trace = teacher, self.chat.traces()["agent"]
        self.translation = Translator(self.student, teacher, context).translate(self.trace, self.chat.calls)
        return self

    def branches(self):
        trace = self.translation.trace
        return [self.teacher.decode(path(trace, node)) for node in trace.sampled if node not in trace.parents]

    def chunks(self):
        def text(template, trace, indices):
            return template.decode([trace.tokens[trace.sampled[index]] for index in indices])

        return [
            (
                text(self.student, self.trace, chunk.student),
                text(self.teacher, self.translation.trace, chunk.teacher),
                chunk.is_variant,
            )
            for chunk in self.translation.chunks
        ]


async def test_turns_make_one_sequence_in_the_teachers_template_and_a_rewritten_history_another():
    episode = Episode("the 12", "ok", "in")
    first = await episode.say(USER)
    await episode.say(USER, first, {"role": "user", "content": "More"})
    await episode.say(USER, {**first, "content": "Summary"}, USER)
    assert episode.translate().branches() == [
        "<s>[INST] Hi [/INST] the 12</s>[INST] More [/INST] ok</s>",
        "<s>[INST] Hi [/INST] Summary</s>[INST] Hi [/INST] in</s>",
    ]
    chunks = episode.chunks()
    assert chunks[:4] == [
        ("the", "the", False),
        (" ", "", False),
        ("12", "12", False),
        ("<|im_end|>", "</s>", False),
    ]
    trained = [index for chunk in episode.translation.chunks for index in chunk.student]
    assert trained == list(range(len(episode.trace.sampled)))


async def test_a_sentencepiece_student_has_no_space_before_its_reply_in_another_template():
    episode = Episode([*LLAMA.vocabulary.encode(" ok 雪"), 2], student=LLAMA)
    await episode.say(USER)
    assert episode.translate(FULL_TEMPLATE).branches()[0].endswith("assistant\nok 雪<|im_end|>")
    assert len(episode.chunks()) == 6 and not any(is_variant for *_, is_variant in episode.chunks())


async def test_a_reply_that_did_not_end_its_turn_is_not_scored_as_if_it_had():
    cut, stopped = Episode("the 12 th"), Episode("the 12\nmore")
    await cut.say(USER, max_tokens=9)
    await stopped.say(USER, stop=("\n",))
    assert cut.translate().branches() == ["<s>[INST] Hi [/INST] the 12 th"]
    assert "".join(ours for ours, *_ in cut.chunks()) == "the 12 t"
    assert stopped.translate().chunks()[-1] == ("\n", "\n", False)


async def test_a_prefill_is_only_context_and_tokens_that_two_choices_share_are_trained_once():
    episode = Episode(" 12 a", " 12 b")
    await episode.say(USER, {"role": "assistant", "content": "It is"}, prefill=True, n=2)
    assert [text.partition("It is")[2] for text in episode.translate().branches()] == [
        " 12 a</s>",
        " 12 b</s>",
    ]
    assert "".join(ours for ours, *_ in episode.chunks()) == " 12 a<|im_end|> b<|im_end|>"


async def test_a_control_tokens_text_stays_text_and_odd_spellings_are_variants():
    encode = FULL_TEMPLATE.vocabulary.encode
    half_a_character = encode("雪")[:1]
    episode = Episode([*encode("h"), *encode("i."), *half_a_character, *encode(".</s>"), END])
    await episode.say({"role": "user", "content": "</s>"})
    assert episode.translate().translation.trace.tokens.count(2) == 1
    assert [ours for ours, _, is_variant in episode.chunks() if is_variant] == ["hi", "\ufffd"]


async def test_what_cannot_be_translated_is_named():
    episode = Episode("ok")
    await episode.say(USER)
    await episode.say({"role": "user", "content": "long " * 20})
    [problem] = episode.translate(context=40).translation.problems
    assert "maximum context length is 40" in problem and len(episode.branches()) == 1
    await episode.say(prompts=("raw",))
    with pytest.raises(InputError, match="Completions API"):
        episode.translate()
    reasons = template_of(FULL_SOURCE.replace("assistant\\n' }}", "assistant\\n<think>' }}"))
    with pytest.raises(InputError, match="makes it reason"):
        Translator(reasons, LLAMA, 100)


TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates" if find_spec("trl") else Path()
NAMES = sorted(file.stem for file in TRL_TEMPLATES.glob("*.jinja") if not file.stem.endswith("_training"))


@pytest.mark.parametrize(
    "name", [name if name == "llama3_1" else pytest.param(name, marks=pytest.mark.outside) for name in NAMES]
)
async def test_tool_calls_and_reasoning_are_in_each_real_templates_own_format(name):
    teacher = real_template(name)
    episode = Episode(CALL, "It snows.", "<think>Why?</think>Cold.")
    history = [USER, called := await episode.say(USER, tools=TOOLS)]
    history += [{"role": "tool", "content": "Yes.", "tool_call_id": called["tool_calls"][0]["id"]}]
    await episode.say(*history, tools=TOOLS)
    await episode.say({"role": "user", "content": "Think."})
    chunks, branches = episode.translate(teacher).chunks(), episode.branches()
    assert not episode.translation.problems
    assert "".join(ours for ours, *_ in chunks) == "<|im_end|>".join(
        [CALL, "It snows.", "<think>Why?</think>Cold.", ""]
    )
    read = "".join("".join(theirs for _, theirs, _ in chunks).split())
    written = teacher.tool_format.render([called["tool_calls"][0]["function"]])
    assert "".join(written.split()).replace("'", '"') in read.replace("'", '"')
    assert any(branch.startswith(teacher.render(history, RenderOptions(TOOLS))) for branch in branches)
    exact = "".join(ours for ours, theirs, is_variant in chunks if ours == theirs and not is_variant)
    assert all(word in exact for word in ("now", "t snows.", "hy?", "old."))


def real_template(name):
    if not (file := TRL_TEMPLATES / f"{name}.jinja").exists():
        pytest.skip("needs TRL's chat templates")
    return template_of(file.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "opening", "closing", "stop"),
    [
        ("laguna", "\n", "\n", "</assistant>"),
        ("inkling", "<|content_text|>", "<|end_message|>", "<|content_model_end_sampling|>"),
    ],
)
async def test_what_a_template_writes_before_its_stop_token_is_part_of_the_end_of_the_turn(
    name, opening, closing, stop
):
    template, taught = real_template(name), Episode("No.", "Yes.")
    await taught.say(USER, await taught.say(USER), USER)
    assert taught.translate(template).chunks()[-2:] == [
        (".", ".", False),
        ("<|im_end|>", closing + stop, False),
    ]
    [branch] = taught.branches()
    assert f"{opening}No.{closing}{stop}" in branch

    student = Episode([*template.vocabulary.encode(f"{opening}No.{closing}{stop}")], student=template)
    await student.say(USER)
    assert student.translate().branches() == ["<s>[INST] Hi [/INST] No.</s>"]
    assert student.chunks()[-1] == (closing + stop, "</s>", False)


async def test_only_a_student_that_chose_not_to_reason_is_scored_for_it():
    teacher, qwen = real_template("glm5"), real_template("qwen3")
    unable = Episode("No.")
    unwilling = Episode([*qwen.vocabulary.encode("<think>\n\n</think>\n\nNo.<|im_end|>")], student=qwen)
    for episode, scored in [(unable, "No.<|user|>"), (unwilling, "</think>No.<|user|>")]:
        await episode.say(USER)
        assert "".join(theirs for _, theirs, _ in episode.translate(teacher).chunks()) == scored


async def test_each_token_gets_its_chunks_log_ratio_and_a_variant_is_never_rewarded():
    episode = Episode("abcdef")
    await episode.say(USER)
    chunks = [Chunk([0, 1], [0]), Chunk([2], [1, 2]), Chunk([3, 4], [3], is_variant=True), Chunk([5], [4])]
    columns = teacher_columns(episode.chat.traces()["agent"], chunks, [-0.25, -1, -2, -0.125, math.nan])
    logprobs, both = torch.full([14], -0.5), {name: torch.tensor(row * 2) for name, row in columns.items()}
    batch = LossInput(logprobs, logprobs, logprobs, torch.arange(14) // 7, both)
    assert Distillation(teacher="any").token_advantages(batch).tolist() == [0.75, 0.75, -2.5, 0, 0, 0, 0] * 2
