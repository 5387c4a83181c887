"""Reading JSON Schemas as users send them, which may be wrong in any way."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]
TYPES = ("null", "integer", "number", "boolean", "object", "array", "string")
_DEEPEST = 4
_OTHER_PROPERTIES = {"anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


def as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def required_of(schema: Schema) -> set[str]:
    required = schema.get("required")
    return set(map(str, required)) if isinstance(required, list) else set()


def alternatives(value: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """Schemas of one `type` each, which together allow what this does. `root` holds the definitions."""
    schema = as_schema(value)
    section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    choices = schema.get("anyOf") or schema.get("oneOf")
    if section in ("$defs", "definitions") and name in as_schema(root.get(section)):
        choices = [root[section][name]]
    if isinstance(choices, list) and depth < _DEEPEST:
        rest = {key: it for key, it in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
        for choice in choices[:64]:
            yield from alternatives({**rest, **as_schema(choice)}, root, depth + 1)
        return
    declared, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
    for kind in TYPES:
        if declared is None or kind == declared or (isinstance(declared, list) and kind in declared):
            if not isinstance(values, list):
                yield {**schema, "type": kind}
            elif fitting := [it for it in values if _is_of(it, kind)]:
                yield {**schema, "type": kind, "enum": fitting}


def closed(schema: Schema) -> Schema:
    """Allows only the properties that are listed, unless it says otherwise: small models invent more."""
    return schema if '"allOf"' in json.dumps(schema) else as_schema(_closed(schema))


def _closed(schema: Any) -> Any:
    if not isinstance(schema, Mapping) or ("properties" in schema and _OTHER_PROPERTIES & schema.keys()):
        return schema
    narrowed = dict(schema)
    for key in ("properties", "$defs"):
        if as_schema(schema.get(key)):
            narrowed[key] = {name: _closed(it) for name, it in schema[key].items()}
    if isinstance(schema.get("anyOf"), list):
        narrowed["anyOf"] = list(map(_closed, schema["anyOf"]))
    if "items" in schema:
        narrowed["items"] = _closed(schema["items"])
    if (listed := as_schema(schema.get("properties"))) and required_of(schema) <= listed.keys():
        narrowed.setdefault("additionalProperties", False)
    return narrowed


def _is_of(value: Any, kind: str) -> bool:
    kinds = [(type(None),), (int,), (int, float), (bool,), (dict,), (list,), (str,)]
    return type(value) in kinds[TYPES.index(kind)]
