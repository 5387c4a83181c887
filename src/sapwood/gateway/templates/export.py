"""Exported chat templates, which render on any server the prompts that Sapwood trained on.

An exported template is the model's own behind a preamble: `preamble.jinja`, which does in Jinja what
`TemplateCapabilities.adapt` does, and defaults for the template's variables. Sapwood takes the preamble off
again when it loads one, so that it treats an export exactly as it treated the run.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood.gateway.templates.capabilities import (
    AFTER_RESULT,
    BEFORE_RESULT,
    BEFORE_TOOLS,
    TemplateCapabilities,
)
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions

TemplateSource = str | dict[str, str]
"""A tokenizer's chat template, or several by name."""
_SET_BY_LLAMA_CPP = {"enable_thinking": True, "date_string": "today", "datetime": "today"}
_END = "{#- End of Sapwood's preamble. #}\n"
_PREAMBLE = re.compile(rf"\{{%- set sapwood = ([^\n]*) -%\}}\n.*?{re.escape(_END)}", re.DOTALL)


def with_preamble(
    source: TemplateSource, capabilities: TemplateCapabilities, variables: Mapping[str, Any]
) -> TemplateSource:
    """Return the template to export for a run whose own has these capabilities and variables."""
    if isinstance(source, dict):
        # transformers picks "tool_use" when it is given tools, which it never was if they went in as text.
        used = [name for name in source if name != "tool_use" or capabilities.lists_tools]
        return {name: _preamble(capabilities, variables) + source[name] for name in used}
    return _preamble(capabilities, variables) + source


def for_llama_cpp(template: ChatTemplate, variables: Mapping[str, Any], lead: str = "") -> dict[str, str]:
    """Return a GGUF file's templates by name. `lead` is a text that each prompt has to begin with.

    llama.cpp sets some variables of its own accord. Those that would change the prompt are unset again.
    """
    own: Any = template.vocabulary.tokenizer.chat_template
    exported = with_preamble(own, template.capabilities, variables)
    question = [{"role": "user", "content": "Hi"}]
    unset = [
        f"{{%- set {name} = sapwood_undefined -%}}\n"
        for name, value in _SET_BY_LLAMA_CPP.items()
        if template.render(question, RenderOptions(variables={name: value})) != template.render(question)
    ]
    start = "".join(unset) + (f"{{{{- {json.dumps(lead)} -}}}}\n" if lead else "")
    named = exported if isinstance(exported, dict) else {"default": exported}
    return {name: start + source for name, source in named.items()}


def without_preamble(source: TemplateSource) -> tuple[TemplateSource, dict[str, Any]]:
    """Return the model's own template and its variables. Any other template comes back as it is."""
    if isinstance(source, dict):
        split = {name: _split(text) for name, text in source.items()}
        variables = {key: value for _, defaults in split.values() for key, value in defaults.items()}
        return {name: text for name, (text, _) in split.items()}, variables
    return _split(source)


def _split(source: str) -> tuple[str, dict[str, Any]]:
    if found := _PREAMBLE.match(source):
        return source[found.end() :], json.loads(found[1])["variables"]
    return source, {}


def _preamble(capabilities: TemplateCapabilities, variables: Mapping[str, Any]) -> str:
    has_own_format = capabilities.native_tool_format is not None
    before_arguments, after_arguments = ("", "") if has_own_format else capabilities.tool_format.frame
    settings = {
        **{name: value for name, value in vars(capabilities).items() if isinstance(value, bool)},
        "shows_calls": has_own_format,
        "before_tools": BEFORE_TOOLS,
        "after_tools": capabilities.after_tools,
        "before_arguments": before_arguments,
        "after_arguments": after_arguments,
        "before_result": BEFORE_RESULT,
        "after_result": AFTER_RESULT,
        # llama.cpp tells how a template shows reasoning by whether its source has these names.
        "reasoning_keys": ["reasoning_content", "thinking"] if capabilities.refuses_mixed_reply else [],
        "variables": dict(variables),
    }
    defaults = [
        f'{{%- set {name} = {name} if {name} is defined else sapwood.variables["{name}"] -%}}\n'
        for name in variables
    ]
    # JSON is also a Jinja expression.
    header = f"{{%- set sapwood = {json.dumps(settings, ensure_ascii=False)} -%}}\n"
    body = Path(__file__).with_name("preamble.jinja").read_text(encoding="utf-8")
    return "".join([header, *defaults, body, _END])
