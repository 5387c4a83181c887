"""Exports are read back by plain transformers and peft, and held against the policy that was trained."""

import asyncio
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from support.conversations import TOOLS
from support.tiny import CHATML, SMOL, sample
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.engine.builder import start_engine
from sapwood.engine.model.files import open_model
from sapwood.gateway.templates.chat_template import RenderOptions
from sapwood.serving.model_source import find_model

PROMPT = [1, 10, 11, 12, 2, 1, 20]


def letters(task, result):
    return sum(map(ord, result)) / 1000


def train(model, out, *, lr=2e-2, **keys):
    settings = {"sampling": {"max_tokens": 6}, "train": {"steps": 2, "tasks_per_step": 1}, "reward": letters}
    settings |= {"algorithm": {"lr": lr, "group_size": 4}, "rollout": {"mode": "inline"}}
    settings |= {"tasks": [{"prompt": "hi"}]}
    return sapwood.train(model=model, out=out, quiet=True, **settings | keys)


def export(*words):
    return CliRunner().invoke(app, ["export", *map(str, words)], catch_exceptions=False)


def gaps(run, *models, role="agent"):
    """How far each model's log-probs, over the whole vocabulary, are from those of the run's sampler."""
    weights, size = find_model(run), models[0].config.vocab_size

    async def sampled():
        engine = await start_engine(weights.manifest, open_model(weights.manifest.model), weights.checkpoint)
        options = {"adapter": engine.adapters[role]} if engine.adapters else {}
        return await sample(engine.sampler, PROMPT, top_logprobs=size, **options)

    tokens = asyncio.run(sampled())
    expected = torch.tensor([[logprob for _, logprob in sorted(token.top)] for token in tokens])
    ids = torch.tensor([[*PROMPT, *(token.id for token in tokens[:-1])]])
    with torch.no_grad():
        found = [model(ids).logits[0, len(PROMPT) - 1 :].log_softmax(-1) for model in models]
    return [(logprobs - expected).abs().max().item() for logprobs in found]


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", pytest.param(SMOL, marks=pytest.mark.outside)])
def test_a_merged_model_and_an_adapter_are_the_trained_policy(name, models, tmp_path):
    model = SMOL if name == SMOL else models(name)
    run = train(model, tmp_path / "run", lr=3e-4 if name == SMOL else 2e-2)
    assert export(run.path, tmp_path / "merged", "--merge").exit_code == 0
    assert export(run.path, tmp_path / "adapter").exit_code == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    *exported, untrained = gaps(run, merged, adapted, base)
    print(
        f"{name}: merged and adapter {exported}, untrained {untrained}"
    )  # the figures in docs/benchmarks.md
    assert max(exported) < 5e-4 and untrained > 0.1
    tied = merged.get_output_embeddings().weight is merged.get_input_embeddings().weight
    assert tied == base.config.tie_word_embeddings
    assert not list(tmp_path.glob("[ma]*/optimizer*"))
    assert len({file.stat().st_mode for file in tmp_path.glob("[ma]*/*")}) == 1


def test_merging_an_adapter_of_a_tied_head_leaves_the_embeddings_as_they_were(models, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(models("gpt2"))
    assert base.get_output_embeddings().weight is base.get_input_embeddings().weight
    run = train({"name": models("gpt2"), "lora": {"targets": ["lm_head"]}}, tmp_path / "run")
    assert export(run.path, tmp_path / "merged", "--merge").exit_code == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert torch.equal(merged.get_input_embeddings().weight, base.get_input_embeddings().weight)
    exported, untrained = gaps(run, merged, base)
    assert exported < 5e-4 and untrained > 0.01


@pytest.mark.parametrize(("lora", "flags"), [({}, []), ({}, ["--merge"]), (None, [])])
def test_an_export_answers_like_its_run_once_that_is_gone(lora, flags, model, tmp_path):
    (tmp_path / "own.jinja").write_text(template := f"ok{CHATML}")
    run = train({"name": model, "lora": lora, "chat_template": tmp_path / "own.jinja"}, tmp_path / "run")
    (tmp_path / "out").mkdir()
    assert export(run.path, tmp_path / "out", *flags).exit_code == 0
    expected = sapwood.load(run).chat("hi")
    if lora is None:
        assert gaps(run, AutoModelForCausalLM.from_pretrained(tmp_path / "out"))[0] < 5e-4
    shutil.rmtree(run.path)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template.endswith(template)
    assert sapwood.load(tmp_path / "out").chat("hi", max_tokens=6) == expected
    assert expected != sapwood.load(model).chat("hi", max_tokens=6)
    assert not list(tmp_path.glob("out/optimizer*"))


@pytest.fixture
def base_model(model, tmp_path):
    """Its EOS is not the template's end of turn, and it samples in a way that transformers will not save."""
    base = shutil.copytree(model, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>")
    tokenizer.chat_template = "{{ greeting }}" + CHATML
    tokenizer.save_pretrained(base)
    settings = {"eos_token_id": 0, "repetition_penalty": 5.0, "top_p": 0.1, "suppress_tokens": [2]}
    (base / "generation_config.json").write_text(json.dumps(settings))
    return base


@pytest.mark.parametrize(
    "kind",
    [
        "merged",
        *(pytest.param(kind, marks=pytest.mark.outside) for kind in ("adapter", "full", "checkpoint")),
    ],
)
def test_an_export_prompts_samples_and_stops_in_transformers_as_its_run(kind, base_model, tmp_path):
    model = {"name": base_model, "chat_template_kwargs": {"greeting": "ok"}}
    model |= {"lora": {"targets": ["lm_head", "up_proj"]} if kind in ("merged", "adapter") else None}
    rows = [{"prompt": "hi", "completion": "aa"}, {"prompt": "go", "completion": "b?ccc"}]
    settings = {"algorithm": {"name": "sft", "lr": 2e-2}, "train": {"steps": 30, "tasks_per_step": 2}}
    settings |= {"sampling": {"temperature": 0.7, "stop": ["?"]}}
    run = sapwood.train(model=model, tasks=rows, out=tmp_path / "run", quiet=True, **settings)
    folder = run.checkpoint if kind == "checkpoint" else tmp_path / "new/export"
    if kind != "checkpoint":
        assert export(run.path, folder, *(["--merge"] if kind == "merged" else [])).exit_code == 0
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if kind == "adapter":
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        loaded.generation_config = GenerationConfig.from_pretrained(folder)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(folder)

    def generate(text, **options):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True
        )
        ids = torch.tensor([inputs["input_ids"]])
        options |= {"max_new_tokens": 9, "tokenizer": tokenizer, "return_dict_in_generate": True}
        return loaded.generate(ids, **options), ids.shape[1]

    for text, reply in (("hi", "aa<|im_end|>"), ("go", "b?")):
        output, start = generate(text, do_sample=False)
        assert tokenizer.decode(output.sequences[0, start:]) == reply
    output, _ = generate("hi", output_scores=True, output_logits=True)
    torch.testing.assert_close(torch.cat(output.scores), torch.cat(output.logits) / 0.7)
    assert tokenizer.eos_token == "<|im_end|>"

    messages = [{"role": "user", "content": "hi"}]
    trained = open_model(find_model(run.path).manifest.model.model_copy(update={"name": str(base_model)}))
    prompt = trained.template.render(messages, RenderOptions(TOOLS))
    declared = [tool.declared() for tool in TOOLS]
    assert (
        tokenizer.apply_chat_template(messages, declared, tokenize=False, add_generation_prompt=True)
        == prompt
    )
    assert prompt.startswith("ok") and "search" in prompt
    again = find_model(folder).manifest
    reopened = open_model(again.model).template
    assert (again.sampling.temperature, again.sampling.stop) == (0.7, ["?"])
    assert (reopened.capabilities, reopened.stop_ids) == (
        trained.template.capabilities,
        trained.template.stop_ids,
    )
    assert reopened.render(messages, RenderOptions(TOOLS)) == prompt


def test_an_adapter_names_its_base_model_where_that_is_now(model, tmp_path):
    run = train(base := shutil.copytree(model, tmp_path / "base"), tmp_path / "run")
    moved = base.rename(tmp_path / "moved")
    assert export(run.path, tmp_path / "out", f"model.name={moved}").exit_code == 0
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").name_or_path == str(moved)


def test_a_model_in_bfloat16_is_merged_and_saved_in_float32(model, tmp_path):
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "half")
    run = train(tmp_path / "half", tmp_path / "run", lr=1e-5)
    export(run.path, tmp_path / "out", "--merge")
    merged, rounded = (AutoModelForCausalLM.from_pretrained(tmp_path / "out") for _ in range(2))
    exact, lossy = gaps(run, merged, rounded.bfloat16().float())
    assert exact < 5e-5 < lossy / 10


def test_each_role_exports_its_own_weights(model, tmp_path):
    def agent(task, llm):
        request = {"model": llm.model, "messages": [{"role": "user", "content": task["prompt"]}]}
        replies = [llm.role(role).openai().chat.completions.create(**request) for role in roles]
        return "".join(reply.choices[0].message.content for reply in replies)

    roles = {"solver": {}, "judge": {"adapter": "own"}, "user": {"frozen": True}}
    run = train(model, tmp_path / "run", agent=agent, roles=roles)
    for role in ("solver", "judge"):
        export(run.path, tmp_path / role, "--merge", "--role", role)
    solver, judge = (AutoModelForCausalLM.from_pretrained(tmp_path / role) for role in ("solver", "judge"))
    for role, own, other in (("solver", solver, judge), ("judge", judge, solver)):
        near, far = gaps(run, own, other, role=role)
        assert near < 5e-4 and far > 0.1
    assert sapwood.load(run).chat("hi", role="judge") == sapwood.load(tmp_path / "judge").chat(
        "hi", max_tokens=6
    )
    for flags, message in (([], "--role"), (["--role", "user"], "frozen"), (["--role", "jugde"], '"judge"')):
        failed = export(run.path, tmp_path / "refused", *flags)
        assert failed.exit_code == 2 and message in failed.stderr


def test_any_checkpoint_keeps_its_roles_wherever_it_is(model, tmp_path, capsys, caplog):
    def agent(task, llm):
        request = {"model": llm.model, "messages": [{"role": "user", "content": task["prompt"]}]}
        return llm.role("judge").openai().chat.completions.create(**request).choices[0].message.content

    roles = {"judge": {"adapter": "own"}, "user": {"frozen": True}}
    steps = {"steps": 3, "tasks_per_step": 1, "checkpoint_every": 2}
    run = train(model, tmp_path / "run", agent=agent, roles=roles, train=steps, lr=0.1)
    earlier = run.path / "checkpoints" / "step-000002"
    copy = shutil.copytree(earlier, tmp_path / "best")
    assert export(earlier, tmp_path / "judge", "--role", "judge").exit_code == 0
    replies = [
        sapwood.load(location).chat("hi", role="judge", max_tokens=6)
        for location in (earlier, copy, tmp_path / "judge")
    ]
    assert len(set(replies)) == 1 and replies[0] != sapwood.load(model).chat("hi", max_tokens=6)
    assert "Only these roles were trained: judge" in caplog.text + capsys.readouterr().err
    assert find_model(run, [{"model": {"adapter": copy}}]).checkpoint == copy
    assert find_model(run, [{"model": {"adapter": None}}]).checkpoint is None


@pytest.mark.parametrize("lora", [{}, None])
def test_an_earlier_checkpoint_exports(lora, model, tmp_path):
    steps = {"steps": 2, "tasks_per_step": 1, "checkpoint_every": 1}
    earlier = (
        train({"name": model, "lora": lora}, tmp_path / "run", train=steps).path
        / "checkpoints"
        / "step-000001"
    )
    assert export(earlier, tmp_path / "out").exit_code == 0
    [weights] = (tmp_path / "out").glob("*.safetensors")
    assert weights.read_bytes() == (earlier / weights.name).read_bytes()


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(model, tmp_path, monkeypatch):
    run = train(model, tmp_path / "run")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("keep")
    before = set(tmp_path.rglob("*"))
    for taken in ("mine", "mine/notes", "mine/notes/below", "run"):
        assert export(run.path, tmp_path / taken).exit_code == 2

    def fill_the_disk(source, target):
        Path(target).write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    failed = export(run.path, tmp_path / "new")
    assert failed.exit_code == 1 and "No space" in failed.stderr
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "mine/notes").read_text() == "keep"


def test_a_run_that_was_given_in_python_exports_and_loads(model, tmp_path):
    tasks = [{"prompt": "hi", "not_json": {1}}]
    run = train(model, tmp_path / "run", tasks=tasks, reward=lambda task, result: letters(task, result))
    assert (run.path / "manifest.yaml").read_text().count("given in Python") == 2
    assert export(run.path, tmp_path / "out").exit_code == 0
    assert sapwood.load(run).chat("hi") == sapwood.load(tmp_path / "out").chat("hi", max_tokens=6)
