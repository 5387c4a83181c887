"""Writing the grammar of a whole reply, in llguidance's Lark, from a tool choice and a schema."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.contracts.errors import Refused
from sapwood.contracts.messages import Tool
from sapwood.trace.dialects import Pairs
from sapwood.trace.replies import Stage, parameters_of, takes_text
from sapwood.trace.template import ChatTemplate

# Left free, white space is where a small model gets stuck.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OTHER_PROPERTIES = {"anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}
_LIMITS_ON_TEXT = {"pattern", "format", "minLength", "maxLength"}


@dataclass(frozen=True)
class Demand:
    """What a reply may be."""

    tools: Sequence[Tool] = ()
    """Those that it may call."""
    must_call: bool = False
    many_calls: bool = True
    schema: Mapping[str, Any] | None = None
    """Of its text, if it makes no call."""


def write_grammar(template: ChatTemplate, stage: Stage, demand: Demand) -> str:
    """Raises Refused if llguidance cannot enforce it."""
    grammar = _Writer(template).reply(stage, demand)
    template.matcher(grammar)
    return grammar


class _Writer:
    """Its methods return expressions, and add the rules that those name."""

    def __init__(self, template: ChatTemplate) -> None:
        self._dialect, self._thinking = template.dialect, template.thinking
        self._is_native = bool(template.shape.native)
        self._specials = template.matchers.specials
        self._special = template.matchers.special
        self._rules = [r"GAP: /[ \n]{1,2}/"]

    def reply(self, stage: Stage, demand: Demand) -> str:
        thinking, openers = self._thinking, self._dialect.openers
        frame = (thinking.answer_open, thinking.answer_close) if thinking else ("", "")
        gap, banned = "" if frame[0] else "GAP? ", (*openers, *((thinking.open,) if thinking else ()))
        answers: list[str] = []
        bare: list[str] = []
        if not demand.must_call:
            answers.append(
                self._text(banned) if demand.schema is None else gap + self._json(demand.schema, True)
            )
        if demand.tools:
            is_own_message = bool(frame[0]) and self._is_native
            may_speak = not (demand.must_call or is_own_message or demand.schema is not None)
            lead = self._until(openers[0], banned) if may_speak else gap + self._literal(openers[0])
            (bare if is_own_message else answers).append(f"{lead} {self._calls(demand)}")
        body = _either(
            [*(f"{self._literal(frame[0])} {it} {self._literal(frame[1])}" for it in answers), *bare]
        )
        if thinking and stage != "content":
            thought = self._until(thinking.close)
            body = (
                f"{thought} {body}"
                if stage == "reasoning"
                else f"({gap}{self._literal(thinking.open)} {thought})? {body}"
            )
        return "\n".join([f"start: {body}", *self._rules])

    def _calls(self, demand: Demand) -> str:
        """All that follows the opener."""
        dialect = self._dialect
        (before, after), (open, close) = dialect.frame, dialect.around
        arguments = {tool.name: self._rule(self._arguments(tool)) for tool in demand.tools}

        def one_call(lead: str) -> str:
            ends = self._literal(after)
            return _either(
                [f"{self._literal(lead.replace('NAME', name))} {it} {ends}" for name, it in arguments.items()]
            )

        first = one_call((open + before).removeprefix(dialect.openers[0]))
        more = (
            f"{one_call(dialect.between + before)}*"
            if demand.many_calls and dialect.between is not None
            else ""
        )
        return f"{first} {more} {self._literal(close)} GAP?"

    def _arguments(self, tool: Tool) -> str:
        pairs = self._dialect.pairs
        if not pairs:
            takes_nothing = {"additionalProperties": False} if tool.parameters.get("properties") == {} else {}
            return self._json({**takes_nothing, **tool.parameters, "type": "object"}, tool.strict)
        required = tool.parameters.get("required")
        rules = [
            (self._rule(self._pair(pairs, tool, key, schema)), isinstance(required, list) and key in required)
            for key, schema in parameters_of(tool).items()
        ]
        # Parameters keep their order. There is a way for each that can be the first to be given.
        ways, separator = [], self._literal(pairs.separator)
        for index, (rule, is_required) in enumerate(rules):
            later = [f"({separator} {it}){'' if needed else '?'}" for it, needed in rules[index + 1 :]]
            ways.append(" ".join([rule, *later]))
            if is_required:
                return _either(ways)
        return f"{_either(ways)}?" if ways else '""'

    def _pair(self, pairs: Pairs, tool: Tool, key: str, schema: Mapping[str, Any]) -> str:
        raw = pairs.text_frame if takes_text(schema) else None
        before, after = raw or pairs.frame
        if not raw:
            whole = {
                **schema,
                **{it: tool.parameters[it] for it in ("$defs", "definitions") if it in tool.parameters},
            }
            value = f"{self._json(whole, tool.strict)} {self._literal(after)}"
        elif isinstance(values := schema.get("enum", [schema["const"]] if "const" in schema else None), list):
            value = _either([self._literal(f"{it}{after}") for it in values if isinstance(it, str)])
        elif tool.strict and (limits := sorted(_LIMITS_ON_TEXT & schema.keys())):
            problem = f"{limits[0]} of {tool.name}'s {key} cannot be enforced here. Turn strict off."
            raise Refused(problem, "invalid_json_schema", "tools")
        else:
            value = self._until(after)
        return f"{self._literal(before.replace('KEY', key))} {value}"

    def _json(self, schema: Mapping[str, Any], strict: bool) -> str:
        options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
        narrowed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
        return self._rule(f"%json {json.dumps({**narrowed, 'x-guidance': options})}")

    def _until(self, closer: str, banned: Sequence[str] = ()) -> str:
        """Free text, and then the closer."""
        core = closer.strip()
        special = self._special.search(core)
        if special and special.start() == 0:
            return f"{self._text([*banned, core])} {self._literal(closer.lstrip())}"
        head = core[: special.start()] if special else core
        text = self._text([*banned, core])
        ends = self._rule(f"{text} {json.dumps(head, ensure_ascii=False)}", "[lazy]")
        return f"{ends} {self._literal(closer.lstrip()[len(head) :])}"

    def _text(self, banned: Sequence[str]) -> str:
        name, anything = f"TEXT{len(self._rules)}", "/(?s:.*)/"
        choices = _either([json.dumps(it, ensure_ascii=False) for it in banned])
        self._rules.append(f"{name}: /(?s:.+)/ & ~({anything} {choices} {anything})")
        return f"{name}?"

    def _literal(self, text: str) -> str:
        parts, start = [], 0
        for found in self._special.finditer(text):
            parts += [_quoted(text[start : found.start()]), f"<[{self._specials[found[0]]}]>"]
            start = found.end()
        return " ".join(filter(None, [*parts, _quoted(text[start:])]))

    def _rule(self, expression: str, attribute: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name


def _closed(schema: Any) -> Any:
    """Allows only the properties that are listed, unless it says otherwise: small models invent more."""
    if not isinstance(schema, Mapping) or ("properties" in schema and _OTHER_PROPERTIES & schema.keys()):
        return schema
    closed = dict(schema)
    for key in ("properties", "$defs"):
        if isinstance(schema.get(key), Mapping):
            closed[key] = {name: _closed(it) for name, it in schema[key].items()}
    if isinstance(schema.get("anyOf"), list):
        closed["anyOf"] = list(map(_closed, schema["anyOf"]))
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        listed
        and isinstance(listed, Mapping)
        and isinstance(required, list)
        and {*map(str, required)} <= {*listed}
    ):
        closed.setdefault("additionalProperties", False)
    return closed


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _either(choices: Sequence[str]) -> str:
    return f"({' | '.join(choices)})"
