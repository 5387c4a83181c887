"""Plain functions as tools that a model can call."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from sapwood.contracts.messages import Content, Part, Tool, content_of, image_part
from sapwood.envs.protocol import WrongShape


@dataclass(frozen=True)
class Offered:
    tool: Tool
    bind: Callable[[Mapping[str, Any]], Callable[[], Any]]
    """From a model's arguments to the call. Raises ValueError where they do not fit."""

    def described(self) -> dict[str, Any]:
        """As OpenAI's API takes it."""
        tool = self.tool
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return {"type": "function", "function": function}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def offered(function: Any) -> Offered:
    """Its annotations give the schema, and its docstring the description."""
    if isinstance(function, Offered):
        return function
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", "")
    if not (callable(function) and name.isidentifier()):
        raise WrongShape(f"a tool must be a function with a name, not {function!r:.80}")

    def bound(*arguments: Any, **options: Any) -> Callable[[], Any]:
        return partial(function, *arguments, **options)

    try:
        signature = inspect.signature(function, eval_str=True)
        fixed = getattr(function, "keywords", ())
        own = [it for it in signature.parameters.values() if it.name not in fixed]
        bound.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
        bound.__annotations__ = {it.name: it.annotation for it in own if it.annotation is not it.empty}
        adapter: TypeAdapter[Any] = TypeAdapter(
            cast(Any, bound), config=ConfigDict(coerce_numbers_to_str=True)
        )
        schema = adapter.json_schema(schema_generator=_Untitled)
    except (PydanticUserError, NameError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise WrongShape(f"the tool {name} has a parameter that JSON cannot give: {reason:.200}") from None
    if schema.get("type") != "object":
        raise WrongShape(f"the tool {name} must take all of its parameters by name")
    schema.pop("additionalProperties", None)
    return Offered(Tool(name, inspect.getdoc(named) or "", schema), partial(_validated, adapter))


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """What the built-in agent tells the model of a function, which a demonstration's `tools` must match."""
    return offered(function).described()


def remote(tool: Tool, call: Callable[[str, Mapping[str, Any]], Any]) -> Offered:
    """A server's tool, whose arguments are the server's to check."""
    return Offered(tool, lambda arguments: partial(call, tool.name, arguments))


def as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    return json.dumps(to_jsonable_python(result, fallback=str, bytes_mode="base64"), ensure_ascii=False)


def mcp_content(blocks: Iterable[Mapping[str, Any]]) -> Content:
    """A line for each block. One that is neither text nor an image is only named."""
    pieces: list[str | Part] = []
    for block in blocks:
        if (kind := block.get("type")) == "image":
            pieces += ["\n", image_part(f"data:;base64,{block.get('data')}")]
        else:
            pieces += ["\n", str(block.get("resource", block).get("text", f"({kind})"))]
    return content_of(pieces[1:])


def complaints(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors on one line, for a model to read."""
    return "; ".join(f"{'.'.join(map(str, it.get('loc', ())))}: {it.get('msg')}" for it in errors)


def _validated(adapter: TypeAdapter[Any], arguments: Mapping[str, Any]) -> Any:
    try:
        return adapter.validate_python(dict(arguments))
    except ValidationError as error:
        raise ValueError(complaints(error.errors())) from None
