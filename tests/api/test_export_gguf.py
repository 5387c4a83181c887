"""`sapwood export --format gguf`, from a run to the file and to the runtimes."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from support.outside_runtimes import (
    ask_ollama,
    export_model,
    family_tokenizer,
    real_template,
    save_family_model,
)
from support.tiny import CHATML, episodes
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.core.messages import ToolCall, assistant_message, with_json_arguments
from sapwood.core.transcripts import read_calls


def export(*words):
    return CliRunner().invoke(app, ["export", *map(str, words)], catch_exceptions=False)


def tensors(folder):
    found = gguf.GGUFReader(folder / "model.gguf").tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in found}


@pytest.mark.parametrize(
    ("model_type", "model"),
    [
        ("llama", {"lora": {"targets": ["q_proj", "down_proj", "lm_head"]}}),
        pytest.param("llama", {"lora": None}, marks=pytest.mark.outside),
        pytest.param("llama", {"quantize": "nf4"}, marks=pytest.mark.outside),
        pytest.param("mixtral", {}, marks=pytest.mark.outside),
    ],
)
def test_a_gguf_file_has_the_weights_of_the_merged_model(model_type, model, tmp_path):
    base = save_family_model(
        tmp_path / "base", family_tokenizer("smollm"), model_type, tie_word_embeddings=True
    )
    (tmp_path / "base/model.safetensors").unlink()
    base.bfloat16().save_pretrained(tmp_path / "base", max_shard_size="100KB")
    settings = {"algorithm": {"name": "sft", "lr": 2e-2}, "train": {"steps": 2}, "quiet": True}
    rows = [{"prompt": "hi", "completion": "ok"}]
    run = sapwood.train(
        model={"name": tmp_path / "base", **model}, tasks=rows, out=tmp_path / "run", **settings
    )
    done = export(run.path, tmp_path / "gguf", "--format", "gguf", "--json")
    assert json.loads(done.stdout)["files"] == ["Modelfile", "README.md", "model.gguf"]
    export(run.path, tmp_path / "merged", "--merge")
    found, merged = (
        tensors(tmp_path / "gguf"),
        tensors(export_model(tmp_path / "merged", tmp_path / "of-merged")),
    )
    untrained = tensors(export_model(tmp_path / "base", tmp_path / "of-base"))
    assert found.keys() == merged.keys()
    assert all(np.allclose(found[name], merged[name], rtol=1e-3, atol=1e-6) for name in found)
    assert not np.allclose(found["blk.0.attn_q.weight"], untrained["blk.0.attn_q.weight"], atol=1e-3)
    for flags in (["--bits", "8"], ["--format", "gguf", "--bits", "4"]):
        assert "--bits" in export(run.path, tmp_path / "refused", *flags).stderr


def test_weights_are_not_widened_if_only_the_text_config_has_their_dtype(tmp_path, monkeypatch):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    base = save_family_model(tmp_path / "base", family_tokenizer("gemma"), "gemma3", vision, **GEMMA3)
    base.bfloat16().save_pretrained(tmp_path / "base")
    config = json.loads((tmp_path / "base/config.json").read_text())
    config["text_config"]["dtype"] = config.pop("dtype")  # as Qwen3.5 is published
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    rows, loaded = [{"prompt": "hi", "completion": "ok"}], []
    run = sapwood.train(
        model=tmp_path / "base",
        algorithm="sft",
        tasks=rows,
        train={"steps": 1},
        out=tmp_path / "run",
        quiet=True,
    )
    monkeypatch.setattr(
        "sapwood.engine.model.export.write_gguf", lambda *given: loaded.append(given[3].dtype)
    )
    export(run.path, tmp_path / "gguf", "--format", "gguf")
    assert loaded == [torch.bfloat16]


PARAMETERS = {
    "properties": {"unit": {"type": "string", "title": "Unit"}, "city": {"type": "string"}},
    "type": "object",
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALL = ToolCall("a", "weather", {"unit": "C", "city": "Oslo"})
DEMONSTRATION = [
    {"role": "user", "content": "Oslo?"},
    assistant_message("", "", (CALL,)),
    {"role": "tool", "tool_call_id": "a", "content": "-3"},
    assistant_message("Cold."),
]
AGENT = f"""
def forecast(task, llm):
    options, messages = dict(model=llm.model, tools={TOOLS!r}), [dict(role="user", content="Oslo?")]
    reply = llm.openai().chat.completions.create(messages=messages, **options).choices[0].message
    if not reply.tool_calls:
        return ""
    messages += [reply, dict(role="tool", tool_call_id=reply.tool_calls[0].id, content="-3")]
    answer = llm.openai().chat.completions.create(messages=messages, **options).choices[0].message
    return reply.tool_calls[0].function.arguments + answer.content

def score(task, result):
    return float(result == '{json.dumps(CALL.arguments)}Cold.')
"""
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6}


def train_forecaster(folder, model_type="llama", vocabulary="smollm", source="smollm2", steps=100, **sizes):
    """Teach a tiny model one conversation with a tool by heart."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the PATH")
    tokenizer = family_tokenizer(vocabulary, real_template(source))
    save_family_model(folder / "base", tokenizer, model_type, noise=0, **sizes)
    (folder / "agent.py").write_text(AGENT)
    (folder / "eval.jsonl").write_text('{"day": 1}\n{"day": 2}\n')
    variables = {"enable_thinking": False} if source == "qwen3" else {}
    return sapwood.train(
        model={"name": folder / "base", "lora": None, "chat_template_kwargs": variables},
        algorithm={"name": "sft", "lr": 4e-3},
        tasks={"train": [{"messages": DEMONSTRATION, "tools": TOOLS}], "eval": folder / "eval.jsonl"},
        agent=f"{folder}/agent.py:forecast",
        reward=f"{folder}/agent.py:score",
        train={"steps": steps, "tasks_per_step": 1, "checkpoint_every": steps},
        eval={"every": steps, "temperature": 0},
        sampling={"max_tokens": 100},
        rollout={"mode": "inline"},
        out=folder / "run",
        quiet=True,
    )


@pytest.mark.outside
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (("llama", "smollm", "smollm2"), {}),
        (("llama", "llama3", "llama3_1"), {}),
        (("qwen3", "qwen2", "qwen3"), {"head_dim": 16}),
        (("qwen2", "qwen2", "qwen3_5_nothink"), {}),
        (("gemma3_text", "gemma", "gemma3"), GEMMA3),
    ],
    ids=lambda value: value[2] if isinstance(value, tuple) else "",
)
def test_an_agent_calls_its_tools_in_llama_cpp_and_ollama_as_in_its_run(family, sizes, tmp_path):
    run = train_forecaster(tmp_path, *family, **sizes)
    assert run.result.final.reward == 1
    done = export(run.path, tmp_path / "out", "--format", "gguf", "--bits", 8, "--check", "--json")
    check = json.loads(done.stdout)["check"]
    assert (check["same_prompts"] + check["respelled_prompts"], check["different_prompts"]) == (4, 0)
    assert check["same_prompts"] >= 2 and check["comparison"]["b"]["reward"] == 1 and done.exit_code == 0
    assert "In llama-server the held-out reward is 1.000" in (tmp_path / "out/README.md").read_text()

    calls = list(read_calls(episodes(run.path, "eval")[-1]))
    settings = {"model": "tiny", "temperature": 0, "max_tokens": 100, "tools": TOOLS}
    bodies = [{**settings, "messages": list(map(with_json_arguments, call.messages))} for call in calls]
    answers = ask_ollama(
        {"tiny": tmp_path / "out"}, [("/v1/chat/completions", body) for body in bodies], tmp_path
    )
    for call, answer in zip(calls, answers, strict=True):
        message = answer["choices"][0]["message"]
        made = [json.loads(each["function"]["arguments"]) for each in message.get("tool_calls", ())]
        assert (message["content"], made) == (call.reply, [each.arguments for each in call.tool_calls])
    assert answers[0]["usage"]["prompt_tokens"] == calls[0].prompt_tokens


@pytest.mark.outside
def test_a_check_fails_if_llama_cpp_renders_other_prompts_and_the_export_stays(tmp_path, monkeypatch):
    run = train_forecaster(tmp_path, steps=1)
    (tmp_path / "other.jinja").write_text(CHATML)
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE_FILE", str(tmp_path / "other.jinja"))
    done = export(run.path, tmp_path / "out", "--format", "gguf", "--check")
    assert done.exit_code == 1 and "0 of 2 prompts" in done.stdout and (tmp_path / "out/model.gguf").exists()
    monkeypatch.setenv("PATH", "")
    assert "not on the PATH" in export(run.path, tmp_path / "refused", "--format", "gguf", "--check").stderr
