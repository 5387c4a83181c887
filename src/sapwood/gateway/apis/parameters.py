"""Request validation that all APIs share. A parameter is honoured or refused, never silently dropped."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import (
    Message,
)
from sapwood.core.request_limits import JsonBudget, measure_json
from sapwood.data.apis.content import BoundedList, Name
from sapwood.gateway.json_schema import check_schema

Json = dict[str, Any]
MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1000
MAX_VARIABLE_CHARACTERS = 1_000_000
_UNSUPPORTED = "unsupported_parameter"
# Logits that are divided by less overflow, and sampling is all but greedy long before.
_MIN_TEMPERATURE = 1e-5


def _check_schema_limits(schema: Json) -> Json:
    check_schema(schema)
    return schema


def _check_variables_size(variables: Json) -> Json:
    if measure_json(variables).characters > MAX_VARIABLE_CHARACTERS:
        raise ValueError(f"they are longer than the limit of {MAX_VARIABLE_CHARACTERS:,} characters")
    return variables


def _as_stop_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else [] if stop is None else stop


JsonSchema = Annotated[Json, AfterValidator(_check_schema_limits)]
TemplateVariables = Annotated[dict[Name, Any], AfterValidator(_check_variables_size)]
StopStrings = Annotated[
    BoundedList[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(default_factory=list, max_length=MAX_STOPS),
    BeforeValidator(_as_stop_list),
]
TokenLimit = Annotated[int, Field(ge=1)]
ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class RequestModel(BaseModel):
    """A JSON object whose fields are honoured. Any other key is refused, unless it is null or listed here."""

    model_config = ConfigDict(extra="allow", defer_build=True)
    without_effect: ClassVar[frozenset[str]] = frozenset()
    """Keys that label or route a request, and cannot change its reply."""
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Keys that are not honoured, each with the values that ask for nothing and so are accepted."""

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.without_effect and value not in (None, *self.neutral.get(name, ())):
                raise PydanticCustomError(_UNSUPPORTED, "Sapwood does not support it", {"name": name})
        return self

    @classmethod
    def parse(cls, body: bytes | Json) -> Self:
        """Validate a request body, and raise an error that names the first bad parameter."""
        try:
            if not isinstance(body, bytes):
                return cls.model_validate(body)
            budget = JsonBudget()
            budget.spend(body)
            return cls.model_validate_json(body, context=budget)
        except ValidationError as error:
            raise _request_error(error) from None


class GenerationRequest(RequestModel):
    """The parameters that every API's generation request has."""

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    def sampling_params(self) -> Json:
        """Return the sampling parameters as fields of a `ChatRequest`."""
        temperature, top_p, top_k = self.temperature, self.top_p, self.top_k
        if temperature and temperature < _MIN_TEMPERATURE:
            temperature = 0.0
        if top_p == 0:
            top_p, top_k = None, 1
        top_k = None if top_k in (0, -1) else top_k
        return {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": self.seed}


def tool_choice_kind(choice: Any) -> str:
    """Tell apart the forms of a `tool_choice`, which is a string or an object."""
    return str(choice.get("type")) if isinstance(choice, dict) else "mode"


def check_prefill(last: Message) -> None:
    """Raise an error unless the last message can be continued as a prefill."""
    if last["role"] != "assistant" or "tool_calls" in last or "reasoning_content" in last:
        problem = "The last message can be continued only if it is the assistant's, and has nothing but text."
        raise InvalidRequestError(problem, param="messages")


def effort_options(effort: str | None, variables: Json | None = None) -> Json:
    """Return the `ChatRequest` fields for a reasoning effort, which may be "none", and template variables."""
    options = dict(variables or {})
    thinking = False if effort == "none" else None
    if isinstance(options.get("enable_thinking"), bool):
        thinking = options.pop("enable_thinking")
    if effort and effort != "none":
        options["reasoning_effort"] = effort
    return {"thinking": thinking, "template_options": options}


def _request_error(error: ValidationError) -> InvalidRequestError:
    first = error.errors(include_url=False, include_input=False)[0]
    unsupported = first["type"] == _UNSUPPORTED
    path = (*first["loc"], first["ctx"]["name"]) if unsupported else first["loc"]
    param = ".".join(map(str, path))[:200]
    if unsupported:
        return InvalidRequestError(
            f"Sapwood does not support the parameter {param!r} at this value.", _UNSUPPORTED, param
        )
    reason = first["msg"].removeprefix("Value error, ")[:400]
    return InvalidRequestError(f"{param or 'The request'}: {reason}.", param=param or None)
