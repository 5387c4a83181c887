"""Whole runs that distill a teacher behind `sapwood serve`, or one with another tokenizer."""

import random
from statistics import fmean

import openai
import pytest
import torch
import transformers
from gateway.apis import LEGACY_ROUTE
from support.teachers import echo_response, json_server, llama_style_tokenizer
from support.tinker_server import KEY, tinker_server
from support.tiny import SIZES, episodes

import sapwood
from sapwood.config.loading import load_manifest
from sapwood.training.algorithms.distill import Distillation

USUAL = {"tasks": {"eval": None}, "reward": None, "rollout": {"mode": "inline"}, "quiet": True}


def distill(project, teacher, steps=2, **settings):
    algorithm = {"name": "distill", "teacher": teacher, "group_size": 8}
    return sapwood.train(project, algorithm=algorithm, train={"steps": steps}, **USUAL | settings)


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    """Gives the settings of a teacher that a server has."""
    monkeypatch.setenv("TEACHER", KEY)
    return lambda server, model: {"name": str(model), "base_url": server.base_url, "api_key_env": "TEACHER"}


@pytest.fixture(scope="module")
def counting_teacher(tmp_path_factory):
    """A tiny model with a Llama-style tokenizer, which answers with digits."""
    folder, tokenizer, rng = tmp_path_factory.mktemp("teacher"), llama_style_tokenizer(), random.Random(0)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **SIZES))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    tokenizer.pad_token = "<unk>"
    for _ in range(60):
        texts = [f"<s>[INST] train {rng.randrange(7)} [/INST] {rng.randrange(10**5)}</s>" for _ in range(16)]
        batch = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
        model(**batch, labels=batch.input_ids.where(batch.attention_mask > 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_an_endpoint_gives_a_multi_turn_agent_the_advantages_of_the_same_model_loaded(
    project, models, endpoint, monkeypatch
):
    seen, token_advantages, teacher = [], Distillation.token_advantages, models("qwen3")
    monkeypatch.setattr(
        Distillation, "token_advantages", lambda *given: seen.append(token_advantages(*given)) or seen[-1]
    )
    local = distill(project, str(teacher), 1, out="local")
    loaded = torch.cat(seen)
    seen.clear()
    with tinker_server(teacher, project / "state") as server:
        run = distill(project, endpoint(server, teacher), 1, out="remote")
        assert loaded.std() > 0.3 and len(loaded) > 100
        torch.testing.assert_close(torch.cat(seen), loaded, atol=1e-4, rtol=0)
        assert run.metrics[0]["teacher_kl"] == pytest.approx(local.metrics[0]["teacher_kl"], abs=1e-4)
        resumed = sapwood.train(run.path / "manifest.yaml", train={"steps": 2}, out=run.path, resume=True)
    assert [row["teacher_scored"] for row in resumed.metrics] == [1, 1]
    assert not any(KEY.encode() in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


@pytest.mark.parametrize("is_served", [True, pytest.param(False, marks=pytest.mark.outside)])
def test_a_student_learns_from_a_teacher_with_another_tokenizer(
    is_served, project, counting_teacher, endpoint
):
    with tinker_server(counting_teacher, project / "state") as server:
        teacher = endpoint(server, counting_teacher) if is_served else str(counting_teacher)
        run = distill(project, teacher, 16, agent=None)
    shares = [sum(map(str.isdigit, row["result"] or "")) / 4 for row in episodes(run.path)]
    assert fmean(shares[-32:]) > fmean(shares[:32]) + 0.25
    divergences = [row["teacher_kl"] for row in run.metrics]
    assert fmean(divergences[8:]) < fmean(divergences[:8])


@LEGACY_ROUTE
def test_the_server_scores_text_as_transformers_does(counting_teacher, tmp_path):
    text, tokenizer = "the 雪 12", llama_style_tokenizer()
    ids = torch.tensor(tokenizer.encode(text))
    logits = transformers.AutoModelForCausalLM.from_pretrained(counting_teacher)(ids[None]).logits[0, :-1]
    logprobs = logits.log_softmax(-1)
    with tinker_server(counting_teacher, tmp_path) as server:
        client = openai.OpenAI(base_url=server.base_url, api_key=KEY)
        options = {"model": "any", "echo": True, "logprobs": 2, "temperature": 0}
        scored = client.completions.create(prompt=text, max_tokens=0, **options)
        first, _, _, one_token = client.completions.create(
            prompt=[text, "<s>"], max_tokens=2, n=2, **options
        ).choices
        streamed = client.completions.create(prompt=text, max_tokens=2, stream=True, **options)
        assert "".join(chunk.choices[0].text for chunk in streamed) == first.text
        whole = "[INST] train 1 [/INST] 45678"
        [ended] = client.completions.create(prompt=whole, max_tokens=1, **options).choices
        with pytest.raises(openai.BadRequestError, match="only with echo"):
            client.completions.create(model="any", prompt=text, max_tokens=0)
    [choice], chosen = scored.choices, logprobs.gather(1, ids[1:, None]).flatten().tolist()
    assert (choice.text, scored.usage.prompt_tokens, scored.usage.completion_tokens) == (text, len(ids), 0)
    assert choice.logprobs.token_logprobs == pytest.approx([None, *chosen], abs=1e-4)
    assert choice.logprobs.top_logprobs[0] is None
    assert max(choice.logprobs.top_logprobs[1].values()) == pytest.approx(logprobs[0].max().item(), abs=1e-4)
    assert first.text.startswith(text) and first.logprobs.tokens[: len(ids)] == choice.logprobs.tokens
    assert one_token.text.startswith("<s>") and one_token.logprobs.token_logprobs[0] is None
    # lm-evaluation-harness drops the last log-prob, as that of the one token that was generated.
    assert (ended.finish_reason, ended.text) == ("stop", whole)
    assert len(ended.logprobs.token_logprobs) == len(tokenizer.encode(whole)) + 1


def test_an_override_puts_a_named_teacher_behind_an_endpoint_or_takes_it_from_there():
    local = {"model": "small", "algorithm": {"name": "distill", "teacher": "big"}}
    served = {"algorithm": {"teacher": {"base_url": "http://127.0.0.1:9/v1"}}}
    assert load_manifest(local, served).algorithm.teacher_endpoint.name == "big"
    assert load_manifest(local, served, local).algorithm.teacher_name == "big"


def test_what_cannot_work_is_refused_before_weights_load(project, model, monkeypatch):
    monkeypatch.setattr(
        "sapwood.engine.model.backbone.load_weights", lambda files: pytest.fail("weights were loaded")
    )
    with json_server(lambda body: (400, {"error": {"message": "no echo"}})) as url:
        teacher = {"name": "big", "base_url": url, "tokenizer": str(model)}
        for changes, settings, message in [
            ({}, {}, "algorithm.teacher: the endpoint does not score text.*algorithm=sft"),
            ({}, {"sampling": {"temperature": 0.7}}, "sampling.temperature: .* only at temperature 1"),
            ({}, {"population": {"tune": {"temperature": [0.5, 1]}}}, "population.tune.temperature"),
            ({"api_key_env": "UNSET_KEY"}, {}, r"algorithm.teacher.api_key_env: \$UNSET_KEY is not set"),
            ({"tokenizer": "./absent"}, {}, "algorithm.teacher.tokenizer: cannot load"),
            ({"chat_template": "absent.jinja"}, {}, "algorithm.teacher.chat_template: .* does not exist"),
            ({"tokeniser": "a"}, {}, 'algorithm.teacher.tokeniser: unknown key. Did you mean "tokenizer"'),
        ]:
            with pytest.raises(sapwood.InputError, match=message):
                distill(project, teacher | changes, **settings)
        stages = [{"algorithm": "grpo"}, {"algorithm": {"name": "distill", "teacher": teacher}}]
        with pytest.raises(sapwood.InputError, match="does not score text"):
            sapwood.train(project, stages=stages, rollout={"mode": "inline"}, quiet=True)


async def with_a_schema(task, llm):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [12, 345, 6789]}}}
    messages = [{"role": "user", "content": task["prompt"]}]
    await llm.async_openai().chat.completions.create(model="any", messages=messages, response_format=schema)


@pytest.mark.outside
def test_a_run_under_a_grammar_stops_whole_when_its_teacher_goes_down(project):
    tokenizer, statuses = llama_style_tokenizer(), []
    tokenizer.save_pretrained(project / "tokenizer")

    class GoesDown(sapwood.Callback):
        def on_step(self, *_):
            statuses.append(503)

    def answer(body):
        return (statuses[0], {}) if statuses else echo_response("sglang", tokenizer, body)

    with json_server(answer) as url, pytest.raises(sapwood.RunError, match=r"not available.*Resume it"):
        teacher = {"name": "big", "base_url": url, "tokenizer": "tokenizer"}
        settings = {"rollout": {"mode": "inline", "patience": 0.1}, "sampling": {"max_tokens": 8}}
        distill(project, teacher, agent=with_a_schema, callbacks=[GoesDown()], out="run", **settings)
    run = sapwood.Run(project / "run")
    assert [row["teacher_scored"] for row in run.metrics] == [1] and run.checkpoint.name == "step-000001"
