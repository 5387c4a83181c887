"""Sampler and learner against transformers' own processor and forward pass."""

import asyncio
import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from support.seeing import SMOL_VLM, user
from support.tiny import make_engine, sample, shake, take_gradient

from sapwood.config.model import ModelSettings
from sapwood.core.errors import InputError, InvalidRequestError
from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.core.learning import Example, LossOutput
from sapwood.core.messages import image_urls
from sapwood.data.images.decoding import decode_data_url, open_image
from sapwood.engine.model.files import open_model
from sapwood.gateway.protocol import ChatRequest, complete
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.settings import ChatSettings
from sapwood.gateway.templates.chat_template import RenderOptions
from sapwood.gateway.token_tree.prompt_builder import PromptBuilder


def engine_of(model, **settings):
    engine = make_engine(model, **settings)
    return engine, engine.sampler._backbone.files


def prompt_of(files, messages):
    return PromptBuilder(files.template, files.context, "template").build_chat(messages, RenderOptions())


def their_inputs(files, messages):
    """What transformers' processor and template make of the messages."""
    processor = files.processor._processor
    text = processor.apply_chat_template(
        json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"')),
        add_generation_prompt=True,
    )
    pictures = [open_image(decode_data_url(url)) for url in image_urls(messages)]
    return dict(processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"))


def their_logprobs(reference, inputs, reply):
    inputs, count = dict(inputs), len(reply)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
    for name, value in (("attention_mask", 1), ("mm_token_type_ids", 0)):
        if name in inputs:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, count), value=value)
    logits = reference(**inputs, use_cache=False).logits[0, -count - 1 : -1]
    return logits.log_softmax(-1)[range(count), reply]


def compare(model, conversations, folder, tolerance, **settings):
    engine, files = engine_of(model, **settings)
    learner, inputs = engine.learner, [their_inputs(files, conversation) for conversation in conversations]
    if model == SMOL_VLM:
        shake(learner.adapter, 0, 0.002)
        asyncio.run(learner.publish(0))
    chats = [SamplerChat(engine.sampler, files.template, ChatSettings(3, 4)) for _ in conversations]

    async def play():
        await asyncio.gather(*map(complete, chats, map(ChatRequest, conversations)))

    asyncio.run(play())
    traces = [chat.traces()["agent"] for chat in chats]
    scored = asyncio.run(learner.score(traces))
    asyncio.run(
        learner.accumulate([Example(trace) for trace in traces], lambda batch: LossOutput(-batch.logprobs))
    )
    asyncio.run(learner.save(folder))
    base = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    reference = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    for trace, own, given in zip(traces, scored, inputs, strict=True):
        ids = [token if token < FIRST_IMAGE_ID else files.config.image_token_id for token in trace.tokens]
        assert ids[: trace.sampled[0]] == given["input_ids"][0].tolist()
        expected = their_logprobs(reference, given, ids[trace.sampled[0] :])
        (-expected.sum()).backward()
        assert trace.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
        assert own == pytest.approx(expected.tolist(), abs=tolerance)
    ours, theirs = (
        take_gradient(named) for named in (learner.parameters.items(), reference.named_parameters())
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    return engine


@pytest.mark.parametrize(
    ("kind", "settings", "is_tree"),
    [
        ("idefics3", {}, True),
        ("qwen2_5_vl", {}, True),
        ("qwen3_vl", {"checkpointing": True}, True),
        ("qwen3_vl", {"micro_batch_tokens": 7}, True),  # passes end inside images
        ("qwen3_vl", {"attention": "plain"}, False),
        ("qwen3_5", {}, True),
        pytest.param("qwen3_5_moe", {}, True, marks=pytest.mark.outside),
    ],
)
def test_log_probs_and_gradients_are_those_of_the_models_own_forward(
    kind, settings, is_tree, seers, tmp_path
):
    reply = {"role": "assistant", "content": "ok"}
    conversations = [
        [user("hi", 0, "a")],
        [user("hi", 1, "a")],
        [user("hi", 0, "b", (2, (56, 140))), reply, user(0, 0)],
    ]
    # So few tokens a pass that passes end inside images.
    engine = compare(seers(kind), conversations, tmp_path, 1e-4, sampler={"batch_tokens": 17}, **settings)
    assert engine.sampler._backbone.uses_tree_attention == is_tree


@pytest.mark.outside
def test_smolvlm_is_its_own_forward(tmp_path):
    conversations = [[user(0, "What is this?")], [user("Compare ", 0, " with ", 1)]]
    compare(SMOL_VLM, conversations, tmp_path, 1e-3, images={"processor": {"do_image_splitting": False}})


def test_the_encoder_runs_once_an_image_and_its_cache_is_bounded(seers):
    engine, files = engine_of(seers("qwen2_5_vl"))
    backbone, runs = engine.sampler._backbone, []
    backbone.model.model.visual.register_forward_hook(lambda *_: runs.append(1))

    def play(seed, text):
        chat = SamplerChat(engine.sampler, files.template, ChatSettings(0, 2))
        asyncio.run(complete(chat, ChatRequest([user(text, seed)], n=2)))
        example = Example(chat.traces()["agent"])
        asyncio.run(engine.learner.accumulate([example], lambda batch: LossOutput(-batch.logprobs)))

    for seed, text in ((0, "a"), (0, "b"), (1, "a"), (0, "c")):
        play(seed, text)
    assert len(runs) == 2
    backbone.vision._cache_bytes_left = 0
    for seed in range(2, 8):
        play(seed, "a")
    assert len(backbone.vision._features) <= 4


def test_a_placeholder_that_is_sampled_or_typed_is_no_image(seers, monkeypatch):
    engine, files = engine_of(seers("qwen3_vl"))
    placeholder, prompt = files.config.image_token_id, prompt_of(files, [user(0, "<|image_pad|>")])
    assert placeholder not in prompt.ids
    chat = SamplerChat(engine.sampler, files.template, ChatSettings(0, 3))
    force = f"start: <[{placeholder}]> <[{placeholder}]> /a/"
    monkeypatch.setattr("sapwood.gateway.sampler_chat.request_grammar", lambda *_: force)
    [call] = asyncio.run(complete(chat, ChatRequest([user(0)])))
    asyncio.run(complete(chat, ChatRequest([user(0), call.message, user(1)])))
    trace = chat.traces()["agent"]
    assert (trace.branches, [trace.tokens[node] for node in trace.sampled].count(placeholder)) == (1, 4)
    [scored] = asyncio.run(engine.learner.score([replace(trace, constraints=())]))
    [first] = asyncio.run(
        sample(engine.sampler, trace.tokens[: trace.sampled[4]], 1, images=trace.images, top_logprobs=300)
    )
    assert dict(first.top)[placeholder] == pytest.approx(scored[4], abs=1e-4)


def test_a_model_that_attends_both_ways_in_an_image_keeps_to_text(seers):
    engine, files = engine_of(seers("gemma3"))
    chat = SamplerChat(engine.sampler, files.template, ChatSettings(0, 2))
    with pytest.raises(InvalidRequestError, match=r"only with text.*both ways"):
        asyncio.run(complete(chat, ChatRequest([user(0)])))
    asyncio.run(complete(chat, ChatRequest([{"role": "user", "content": "hi"}])))
    [scored] = asyncio.run(engine.learner.score([trace := chat.traces()["agent"]]))
    assert scored == pytest.approx(trace.logprobs, abs=1e-4)


def test_a_model_without_its_processors_files_keeps_to_text(seers, tmp_path):
    folder = shutil.copytree(seers("qwen2_5_vl"), tmp_path / "bare")
    (folder / "processor_config.json").unlink()
    engine, files = engine_of(folder)
    assert len(asyncio.run(sample(engine.sampler, [1, 2], 2))) == 2
    with pytest.raises(InvalidRequestError, match=r"image processor of .* cannot be loaded"):
        prompt_of(files, [user(0)])


def test_the_processors_settings_are_checked_applied_and_saved(seers, model, tmp_path):
    def files_of(name, **processor):
        return open_model(ModelSettings(name=str(name), images={"processor": processor}))

    def patches(files):
        return len(prompt_of(files, [user(0)]).images[0].ids)

    whole = files_of(seers("idefics3"), do_image_splitting=False)
    assert (patches(files_of(seers("idefics3"))), patches(whole)) == (20, 4)
    small = files_of(seers("qwen2_5_vl"), size={"shortest_edge": 784, "longest_edge": 1568})
    for files, count in ((whole, 4), (small, 1)):
        files.config.save_pretrained(folder := tmp_path / str(count))
        files.save(folder)
        assert patches(files) == patches(files_of(folder)) == count
    assert "video_processor" in json.loads((folder / "processor_config.json").read_text())
    with pytest.raises(InputError, match='Did you mean "do_image_splitting"'):
        files_of(seers("idefics3"), image_splitting=False)
    with pytest.raises(InputError, match="reads only text"):
        files_of(model, do_image_splitting=False)
