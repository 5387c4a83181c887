"""The setting `algorithm.teacher`: a model to load, or one behind an endpoint."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sapwood.config.section import Section, Url, VariableName


class TeacherEndpointSettings(Section):
    """Settings of a distillation teacher behind an endpoint that scores text."""

    name: str = Field(min_length=1)
    """The teacher's name at its endpoint."""
    base_url: Url
    """An OpenAI-compatible endpoint whose Completions API supports `echo` with `logprobs`."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the endpoint's key; null sends `OPENAI_API_KEY` to OpenAI alone."""
    tokenizer: str | None = Field(default=None, min_length=1)
    """A Hugging Face name, a folder or a run with the teacher's tokenizer; null is `name`."""
    chat_template: str | None = None
    """A Jinja file to use in place of that tokenizer's chat template."""
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    """Variables for the teacher's chat template, such as `enable_thinking`."""
    concurrency: int = Field(default=16, ge=1, le=1024)
    """The most requests to the endpoint at once."""


def _read_teacher(value: Any) -> Any:
    """Validate anything but a name as an endpoint, so that an error names its key and not a union's arm."""
    return value if isinstance(value, str) and value else TeacherEndpointSettings.model_validate(value)


AnyTeacher = Annotated[str | TeacherEndpointSettings, BeforeValidator(_read_teacher)]
