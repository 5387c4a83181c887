"""Writing a Modelfile. `template.gotmpl` is its Go template, with slots that Jinja fills in."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from sapwood.config.rollout import SamplingSettings
from sapwood.core.episodes import Call
from sapwood.core.messages import Tool, ToolCall, assistant_message
from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.gateway.templates.ollama.layout import SYSTEM, TOOLS, Layout, read_layout

log = logging.getLogger(__name__)
# Ollama allocates the whole context at the start. Its own default, often 4096, drops older messages.
_MAX_CONTEXT = 32_768
_PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def modelfile(
    weights: str,
    template: ChatTemplate,
    sampling: SamplingSettings,
    context: int,
    calls: Sequence[Call],
    *,
    bos: str,
    lead: str,
    is_gemma4: bool,
) -> str:
    """Return a Modelfile for the GGUF file named `weights`, which prompts, samples and stops as the run did.

    `calls` are some of the run's, and show its tools. Ollama itself adds `bos`, and `lead` begins a prompt.
    """
    prompting = _gemma4_renderer(template) if is_gemma4 else _derived_template(template, calls, bos, lead)
    lines = [f"FROM ./{weights}", *prompting]
    parameters = {
        "temperature": sampling.temperature,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "repeat_penalty": 1,
    }
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    lines.append(f"PARAMETER num_ctx {min(context, _MAX_CONTEXT)}")
    for stop in [*(template.decode([id]) for id in sorted(template.stop_ids)), *sampling.stop]:
        if '"""' in stop or not re.sub(r"[\t\r\n]", "", stop).isprintable():
            log.warning("A Modelfile cannot hold the stop string %r. Send it with each request.", stop)
        else:
            lines.append(f'PARAMETER stop """{stop}"""')
    return "\n".join(lines) + "\n"


def _gemma4_renderer(template: ChatTemplate) -> list[str]:
    """Choose the nearer of Ollama's two renderers, since it takes no template for this architecture."""
    log.warning(
        "Ollama writes Gemma 4's prompts by itself, and turns thinking on unless a request turns it off."
    )
    is_large = template.render([{"role": "user", "content": "Hi"}]).endswith("<channel|>")
    return [f"RENDERER gemma4-{'large' if is_large else 'small'}", "PARSER gemma4"]


def _derived_template(template: ChatTemplate, calls: Sequence[Call], bos: str, lead: str) -> list[str]:
    is_qwen_xml = template.tool_format.name == "Qwen XML"
    layout = read_layout(template, with_tools=is_qwen_xml or not template.tool_format.key_values)
    if not layout.listing:
        log.warning("Ollama cannot write tools as this model's template does, so the Modelfile takes none.")
    if not layout.is_exact:
        log.warning("In a conversation of several turns, Ollama's prompt will differ from the trained one.")
    layout.heads = {start: lead + head.removeprefix(bos) for start, head in layout.heads.items()}
    lines = [f'TEMPLATE """{_go_template(template, layout, calls)}"""']
    if is_qwen_xml and layout.listing:  # a template's own parser reads only JSON
        opens_reasoning = layout.gaps["user>end"].rstrip().endswith("<think>")
        lines.append(f"PARSER {'qwen3.5' if opens_reasoning else 'qwen3-coder'}")
    return lines


def _go_template(template: ChatTemplate, layout: Layout, calls: Sequence[Call]) -> str:
    environment = jinja2.Environment("<%", "%>", "<=", "=>", "<#", "#>", trim_blocks=True)
    environment.filters["go"] = _go_string
    source = Path(__file__).with_name("template.gotmpl").read_text(encoding="utf-8")
    gaps = defaultdict(list)
    for key, text in layout.gaps.items():
        gaps[text].append(key)
    tools = [tool for call in calls for tool in call.tools]
    ranks = _argument_ranks(tools, [tool_call for call in calls for tool_call in call.tool_calls])
    indent = layout.listing and layout.listing.indent
    return environment.from_string(source).render(
        spacings={"spaced": None} | ({"indented": indent} if indent else {}),
        listing=layout.listing,
        styles=layout.styles,
        gaps=gaps,
        heads={start: _head_actions(head, layout) for start, head in layout.heads.items()},
        tools={_as_ollama_reads(tool): _compact(tool.declared()["function"]) for tool in tools},
        ranks=ranks,
        last_rank=len(ranks),
        format=template.tool_format,
        pairs=template.tool_format.key_values,
        literals=_python_literals(template),
        reasoning=template.reasoning_format,
        shows_text_with_calls="assistant>call now" in layout.gaps or not layout.listing,
        shows_reasoning=[now for now in ("", " now") if f"user>reasoning{now}" in layout.gaps],
    )


def _go_string(text: str) -> str:
    """Quote text for Go in ASCII, since a Modelfile drops the characters that do not print."""
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", quoted)


def _head_actions(head: str, layout: Layout) -> str:
    slots = {SYSTEM: f'template "{layout.styles["system"]}" $system', TOOLS: 'template "tools" .Tools'}
    parts = filter(None, re.split(f"({SYSTEM}|{TOOLS})", head))
    return "".join(f"{{{{ {slots.get(part) or _go_string(part)} }}}}" for part in parts)


def _python_literals(template: ChatTemplate) -> dict[str, str]:
    """Return the JSON values that the template writes in Python's way when they are arguments."""
    call = assistant_message("", "", (ToolCall("call00000", "first", {"key": True}),))
    result = {"role": "tool", "content": "Done.", "tool_call_id": "call00000"}
    prompt = template.render([{"role": "user", "content": "Hi"}, call, result])
    return {"true": "True", "false": "False", "null": "None"} if "\nTrue\n" in prompt else {}


def _argument_ranks(tools: Iterable[Tool], calls: Iterable[ToolCall]) -> dict[int, list[str]]:
    """List "tool.argument" by its place in the model's calls, or else in the tool's schema."""
    orders = {tool.name: list(tool.parameters.get("properties") or ()) for tool in tools}
    for call in sorted(calls, key=lambda call: len(call.arguments)):  # the fullest call has the last word
        if known := orders.get(call.name):
            orders[call.name] = [key for key in dict.fromkeys([*call.arguments, *known]) if key in known]
    ranks = defaultdict(list)
    for name, order in orders.items():
        for rank, key in enumerate(order):
            ranks[rank].append(f"{name}.{key}")
    return ranks


def _as_ollama_reads(tool: Tool) -> str:
    """Return the JSON of what is left of a tool in Ollama's structs, which is all that a template sees."""
    schema = tool.parameters
    kept = {key: _as_go_value(schema[key]) for key in ("$defs", "items", "required") if schema.get(key)}
    properties = {name: _property(value) for name, value in sorted((schema.get("properties") or {}).items())}
    parameters = {"type": schema.get("type", ""), **kept, "properties": properties}
    text = _compact({"name": tool.name, "description": tool.description, "parameters": parameters})
    return re.sub("[<>&\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _property(schema: Any) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key in _PROPERTY_KEYS if isinstance(schema, Mapping) else ():
        if key == "properties" and isinstance(schema.get(key), Mapping):
            kept[key] = {name: _property(value) for name, value in schema[key].items()}
        elif key == "anyOf" and schema.get(key):
            kept[key] = list(map(_property, schema[key]))
        elif schema.get(key) or (key == "items" and key in schema):
            kept[key] = _as_go_value(schema[key])
    return kept


def _as_go_value(value: Any) -> Any:
    """Sort keys and drop a whole number's ".0", as a round trip through Go's `any` does."""
    if isinstance(value, Mapping):
        return {key: _as_go_value(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_as_go_value, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
