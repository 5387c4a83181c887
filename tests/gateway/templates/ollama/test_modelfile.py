"""Modelfiles in real Ollama, against the prompts that are trained."""

import json

import pytest
from support.conversations import CHATS, TOOLS
from support.outside_runtimes import (
    ask_ollama,
    export_model,
    family_tokenizer,
    real_template,
    save_family_model,
)

from sapwood.config.model import ModelSettings
from sapwood.config.rollout import SamplingSettings
from sapwood.core.episodes import Call
from sapwood.core.messages import Tool, with_json_arguments
from sapwood.engine.model.files import open_model
from sapwood.gateway.templates.chat_template import RenderOptions

VOCABULARIES = {
    "smollm2": "smollm",
    "llama3_1": "llama3",
    "mistral": "mistral",
    "qwen2_5": "qwen2",
    "qwen3": "qwen2",
    "qwen3_5_think": "qwen3_5",
    "gemma": "gemma",
    "gemma3": "gemma",
}
PLAIN = {
    "city": {"type": "string", "description": 'Say <where> & when, as in "Köln: now".'},
    "days": {"type": "integer"},
}
NEW_TOOL = Tool(
    "weather", "Tells the weather.", {"type": "object", "properties": PLAIN, "required": ["city"]}
)
CHANGED_TOOL = Tool(TOOLS[0].name, TOOLS[0].description, NEW_TOOL.parameters)


def request(model, messages, tools):
    """A chat request as an agent on OpenAI's client sends it, which Ollama renders and does not answer."""
    messages = [
        {**with_json_arguments(each), "reasoning": each.get("reasoning_content", "")} for each in messages
    ]
    body = {"model": model, "messages": messages, "tools": [tool.declared() for tool in tools]}
    return "/v1/chat/completions", {**body, "_debug_render_only": True}


@pytest.mark.outside
def test_ollama_renders_the_trained_prompts_of_each_family(tmp_path, caplog):
    exports, requests, expected = {}, [], []
    for name, vocabulary in VOCABULARIES.items():
        tokenizer = family_tokenizer(vocabulary, real_template(name))
        save_family_model(tmp_path / name, tokenizer)
        template = open_model(ModelSettings(name=str(tmp_path / name))).template
        calls = [
            Call(messages=(), reply="", finish_reason="stop", prompt_tokens=1, reply_tokens=1, tools=TOOLS)
        ]
        exports[name] = export_model(tmp_path / name, tmp_path / f"{name}-export", calls=calls)
        cases = [(messages, tools) for messages in CHATS for tools in ((), TOOLS)]
        for messages, tools in [*cases, (CHATS[0], (NEW_TOOL, CHANGED_TOOL))]:
            requests.append(request(name, messages, tools))
            prompt = template.render(messages, RenderOptions(tools))
            expected.append(prompt.removeprefix(template.decode(template.vocabulary.bos_ids)))
    for answer, prompt in zip(ask_ollama(exports, requests, tmp_path), expected, strict=True):
        assert answer.get("_debug_info", answer) == {"rendered_template": prompt}
    assert "Ollama" not in caplog.text


@pytest.mark.outside
def test_quotes_and_braces_in_a_template_a_tool_or_a_stop_string_stay_text(tmp_path, caplog):
    text = 'Say """\nSYSTEM "" {{ .Prompt }} `a` */}} <% 1 %> \\ \u00a0\u200d\u2028 \x7f"""'
    tool = Tool("quote", text, {"type": "object", "properties": {text: {"type": "string", "enum": [text]}}})
    source = "{{ bos_token or '' }}{% raw %}" + text + "{% endraw %}" + real_template("qwen2_5")
    save_family_model(tmp_path / "model", family_tokenizer("qwen2", source))
    template = open_model(ModelSettings(name=str(tmp_path / "model"))).template
    stops = ['"', '""\nSYSTEM x', " {{ .Prompt }} ", "\r\n\t#", 'end""']
    call = Call(messages=(), reply="", finish_reason="stop", prompt_tokens=1, reply_tokens=1, tools=(tool,))
    sampling = SamplingSettings(stop=[*stops, '"""\nSYSTEM x'])
    export = export_model(tmp_path / "model", tmp_path / "export", calls=[call], sampling=sampling)
    requests = [request("model", CHATS[0], [tool]), ("/api/show", {"model": "model"})]
    rendered, shown = ask_ollama({"model": export}, requests, tmp_path)
    prompt = template.render(CHATS[0], RenderOptions((tool,)))
    assert rendered.get("_debug_info", rendered) == {"rendered_template": prompt} and text in prompt
    found = [json.loads(line[4:]) for line in shown["parameters"].splitlines() if line.startswith("stop")]
    assert found == ["<|im_end|>", *stops] and not shown.get("system")
    assert "cannot hold the stop string" in caplog.text
