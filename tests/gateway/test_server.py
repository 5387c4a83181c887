"""The real `openai` client against the gateway, over loopback."""

import asyncio
from contextlib import asynccontextmanager

import openai
import pytest
from scripted import TEMPLATE, Echo, serving, until

from sapwood import LLM, RunError
from sapwood.gateway.chat import Chat, ChatSettings


@asynccontextmanager
async def episode(**settings):
    sampler = Echo()
    chat = Chat(sampler, TEMPLATE, ChatSettings(**{"seed": 0, "max_tokens": 20, **settings}))
    async with serving() as gateway:
        with gateway.admit(chat) as key:
            yield LLM(gateway.base_url, key, "tiny").async_openai(), chat, sampler, gateway


def ask(client, text, **options):
    return client.chat.completions.create(
        **{"model": "any", "messages": [{"role": "user", "content": text}], **options}
    )


async def test_a_reply_has_text_usage_and_logprobs():
    async with episode() as (client, _, sampler, gateway):
        assert gateway.base_url.startswith("http://127.0.0.1:")
        reply = await ask(
            client, [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], n=2, logprobs=True
        )
        assert [model.id async for model in client.models.list()] == ["tiny"]
    assert [(it.message.content, it.finish_reason) for it in reply.choices] == [("ab", "stop")] * 2
    assert [(it.token, it.logprob) for it in reply.choices[0].logprobs.content] == [("a", -0.5), ("b", -0.5)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(sampler.requests[0].prompt), 6)
    assert sampler.requests[0].seed != sampler.requests[1].seed


async def test_the_agent_may_lower_the_runs_token_limit_but_not_raise_it():
    async with episode(max_tokens=3, stop=("x",)) as (client, _, sampler, _):
        replies = [await ask(client, "abcdef", max_tokens=limit, stop="y") for limit in (2, 100)]
    assert [(it.choices[0].message.content, it.choices[0].finish_reason) for it in replies] == [
        ("ab", "length"),
        ("abc", "length"),
    ]
    assert sampler.requests[0].stop_strings == ("x", "y")


async def test_the_runs_sampling_settings_win_and_that_is_said_once(caplog):
    async with episode(temperature=0.6) as (client, _, sampler, _):
        for _ in range(2):
            await ask(client, "a", temperature=0, top_p=0.5)
    assert [request.temperature for request in sampler.requests] == [0.6, 0.6]
    assert (caplog.text.count("temperature is overridden"), caplog.text.count("top_p")) == (1, 1)


@pytest.mark.parametrize(
    ("options", "param", "code"),
    [
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role", None),
        ({"messages": []}, "messages", None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content", None),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "messages", "context_length_exceeded"),
        ({"max_tokens": 0}, "max_tokens", None),
        ({"presence_penalty": 1}, "presence_penalty", "unsupported_parameter"),
        ({"stream": True}, "stream", "unsupported_parameter"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_and_the_episode_goes_on(options, param, code):
    async with episode() as (client, chat, _, _):
        with pytest.raises(openai.BadRequestError) as refusal:
            await ask(client, "a", **options)
        await ask(client, "b", presence_penalty=0, user="someone")
    assert (refusal.value.param, refusal.value.code) == (param, code)
    assert [call.reply for call in chat.capture.calls] == ["b"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"\xff", 400),
        (b"[" * 5000, 400),
        (rb'{"messages":[{"role":"user","content":"\ud800"}]}', 400),
        (b" " * (2 << 20), 413),
    ],
    ids=["cut", "binary", "deep", "surrogate", "huge"],
)
async def test_a_malformed_body_gets_the_apis_error(body, status, monkeypatch):
    monkeypatch.setattr("sapwood.gateway.server.MAX_BODY_MEGABYTES", 1)
    async with episode() as (client, _, _, gateway):
        with pytest.raises(openai.APIStatusError) as refusal:
            await client.post("/chat/completions", cast_to=object, content=body)
        gateway.check()
    assert (refusal.value.status_code, refusal.value.type) == (status, "invalid_request_error")


async def test_a_key_opens_only_its_own_episode_and_only_while_it_lasts():
    async with episode() as (client, chat, sampler, gateway):
        other = Chat(sampler, TEMPLATE, ChatSettings(1, 20))
        with gateway.admit(other) as key:
            await asyncio.gather(ask(client, "mine"), ask(client.with_options(api_key=key), "theirs"))
            late = asyncio.create_task(ask(client.with_options(api_key=key), "wait"))
            await until(lambda: sampler.running)
        for call in (late, *(ask(client.with_options(api_key=it), "a") for it in (key, "wrong"))):
            with pytest.raises(openai.AuthenticationError):
                await call
    assert [[call.reply for call in it.capture.calls] for it in (chat, other)] == [["mine"], ["theirs"]]
    assert sampler.running == 0


async def test_a_client_that_hangs_up_cancels_its_call_and_trains_nothing():
    async with episode() as (client, chat, sampler, _):
        call = asyncio.create_task(ask(client, "wait"))
        await until(lambda: sampler.running)
        call.cancel()
        await until(lambda: not sampler.running)
    assert chat.capture.tree.trace().tokens == ()


async def test_parallel_calls_keep_their_own_tokens_and_seeds_in_any_order():
    seeds = []
    for texts in (["slow", "quick"], ["quick", "slow"]):
        async with episode() as (client, chat, sampler, _):
            replies = await asyncio.gather(*(ask(client, text) for text in texts))
        assert [reply.choices[0].message.content for reply in replies] == texts
        assert all(call.reply == call.messages[0]["content"] for call in chat.capture.calls)
        seeds.append({request.prompt: request.seed for request in sampler.requests})
    assert seeds[0] == seeds[1]


async def test_asking_again_samples_anew_until_the_turns_run_out():
    async with episode(max_turns=2) as (client, _, sampler, _):
        await ask(client, "a")
        await ask(client, "a")
        with pytest.raises(openai.BadRequestError, match="max_turns"):
            await ask(client, "a")
    assert len({request.seed for request in sampler.requests}) == 2


async def test_a_samplers_crash_is_the_runs_failure_not_the_agents():
    async with episode() as (client, _, _, gateway):
        with pytest.raises(openai.InternalServerError):
            await ask(client, "break")
        with pytest.raises(RunError, match="out of order"):
            gateway.check()
