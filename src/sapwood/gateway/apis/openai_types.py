"""The types that OpenAI's three APIs share: errors, models, tools, log-probs and usage."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import Tool
from sapwood.data.apis.content import Name, make_tool
from sapwood.gateway.apis.parameters import Json, JsonSchema, RequestModel
from sapwood.gateway.protocol import TokenLogprob

METADATA_KEYS = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
    }
)
NO_PENALTIES: Mapping[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
}
ToolChoiceMode = Literal["auto", "none", "required"]
Verbosity = Literal["low", "medium", "high"]
ANY_OBJECT = {"type": "object"}
DONE = "data: [DONE]\n\n"
_MIN_LOGPROB = -9999.0  # OpenAI's value for minus infinity, which JSON lacks


class FunctionDefinition(RequestModel):
    """The definition of a function tool."""

    without_effect = frozenset({"output_schema", "cache_control"})
    neutral: ClassVar = {"defer_loading": (False,), "async": (False,), "allowed_callers": (["direct"],)}

    name: Name
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        """Convert to a `Tool`."""
        return make_tool(self.name, self.description, self.parameters, self.strict)


class PlainFormat(BaseModel):
    """A response format that has no schema: free text, or JSON mode."""

    type: Literal["text", "json_object"]

    def to_schema(self) -> Json | None:
        """Return the JSON Schema that the reply must fit, if any."""
        return ANY_OBJECT if self.type == "json_object" else None


class StreamOptions(BaseModel):
    """The `stream_options` parameter."""

    include_usage: bool | None = None


def verbosity_warnings(verbosity: Verbosity | None) -> tuple[str, ...]:
    """Warn that `verbosity` has no effect. It is accepted, because the OpenAI Agents SDK always sends it."""
    warning = "The agent's verbosity is a hint that only OpenAI's models take, and has no effect."
    return () if verbosity in (None, "medium") else (warning,)


def error_body(error: InvalidRequestError) -> Json:
    """Format an error as OpenAI's APIs do."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def model_entry(model: str) -> Json:
    """Describe a model as OpenAI's `GET /v1/models/ID` does."""
    return {"id": model, "object": "model", "created": 0, "owned_by": "sapwood"}


def model_list(model: str) -> Json:
    """List the one model as OpenAI's `GET /v1/models` does."""
    return {"object": "list", "data": [model_entry(model)]}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    """Format the `usage` field of a completion."""
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def token_entry(token: TokenLogprob) -> Json:
    """Format one token with its log-prob."""
    return {
        "token": token.token_bytes.decode(errors="backslashreplace"),
        "logprob": max(token.logprob, _MIN_LOGPROB),
        "bytes": list(token.token_bytes),
    }


def logprob_entries(tokens: Sequence[TokenLogprob]) -> list[Json]:
    """Format tokens with their log-probs and their likeliest alternatives."""
    return [{**token_entry(token), "top_logprobs": list(map(token_entry, token.top))} for token in tokens]
