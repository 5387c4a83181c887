import math
from contextlib import asynccontextmanager
from functools import partial

import pytest
from support.conversations import path
from support.scripted import FULL_TEMPLATE
from support.teachers import echo_response, json_server, llama_style_tokenizer, made_up_logprob

from sapwood import InputError, Retry
from sapwood.config.teacher import TeacherEndpointSettings
from sapwood.core.openai_clients import async_endpoint_client
from sapwood.core.sampling import Token
from sapwood.gateway.token_tree.tree import ROOT, TokenTree
from sapwood.gateway.vocabulary import ESCAPE_MARK, Vocabulary
from sapwood.training.distillation.endpoint import EndpointScorer

TOKENIZER = llama_style_tokenizer()
VOCABULARY = Vocabulary(TOKENIZER, "")
vllm = partial(echo_response, "vllm", TOKENIZER)


@asynccontextmanager
async def connected(answer, vocabulary=VOCABULARY, patience=0):
    with json_server(answer) as url:
        async with async_endpoint_client(url, None, "", max_retries=0) as client:
            settings = TeacherEndpointSettings(name="big", base_url=url)
            await (scorer := EndpointScorer(client, settings, vocabulary, patience)).connect()
            yield scorer


def trace_of(*replies, prompt="Say:"):
    tree = TokenTree()
    for reply in replies:
        node = tree.extend(ROOT, [1, *VOCABULARY.encode(prompt)])
        for id in VOCABULARY.encode(reply, continues=True):
            node = tree.add_sampled(node, Token(id, 0.0, 0))
    return tree.trace()


def expected(trace):
    return [made_up_logprob(path(trace, node)[:-1], trace.tokens[node]) for node in trace.sampled]


@pytest.mark.parametrize("server", ["vllm", "vllm with ids", "sglang", "fireworks", "together"])
async def test_each_token_gets_its_own_log_prob_after_one_bos(server):
    bodies, traces = [], [trace_of(" the 雪🙂 12</s>", " the end"), trace_of(" the end")]
    async with connected(
        lambda body: bodies.append(body) or echo_response(server, TOKENIZER, body)
    ) as scorer:
        bodies.clear()
        assert await scorer.score(traces) == [*map(expected, traces)]
    assert len(bodies) == 2 and scorer.takes_ids == (server != "together")


async def test_an_endpoint_that_takes_only_text_is_not_trusted_with_what_it_would_tokenize_otherwise():
    async with connected(partial(echo_response, "together", TOKENIZER)) as scorer:
        merged, forged = await scorer.score(
            [trace_of("2 ok", prompt="Say 1"), trace_of(" ok", prompt=f"<{ESCAPE_MARK}/s>")]
        )
    assert [*map(math.isnan, merged)] == [True, False] and math.isnan(*forged)
    assert "control token" in scorer.problems[0]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda body: vllm({**body, "echo": False}), "no log-probs for the prompt.*algorithm=sft"),
        (lambda body: (200, {"choices": [{"text": "a", "logprobs": None}]}), "algorithm=sft"),
        (lambda body: (200, "a page"), "algorithm=sft"),
        (lambda body: (400, {"error": {"message": "no echo"}}), "no echo.*sapwood eval --out"),
        (lambda body: (500, {"error": "no echo"}) if "echo" in body else vllm(body), "algorithm=sft"),
        (lambda body: (404, {}), "ends in /v1"),
        (lambda body: (401, {}), "algorithm.teacher.api_key_env"),
        (partial(echo_response, "vllm", FULL_TEMPLATE.vocabulary.tokenizer), "algorithm.teacher.tokenizer"),
    ],
)
async def test_an_endpoint_that_cannot_teach_is_refused_with_the_way_out(answer, message):
    with pytest.raises(InputError, match=message):
        async with connected(answer):
            pass


async def test_an_outage_is_waited_out_and_a_refused_prompt_is_left_out(caplog):
    statuses, trace = [], trace_of(" ok", " the long one")

    def answer(body):
        if statuses:
            return statuses.pop(), {}
        is_long = isinstance(body["prompt"], list) and body["prompt"][0] == 1 and len(body["prompt"]) > 9
        return (400, {"error": {"message": "too long"}}) if is_long else vllm(body)

    async with connected(answer, patience=60) as scorer:
        statuses += [503, 429, 502, 500]
        [[short, *long]] = await scorer.score([trace])
    assert short == expected(trace)[0] and all(map(math.isnan, long)) and "too long" in scorer.problems[0]
    assert "rollout.patience" in caplog.text and not statuses
    with pytest.raises(Retry, match="not available"):
        async with connected(lambda body: (503, {})):
            pass
