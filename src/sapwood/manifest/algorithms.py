"""The settings of each algorithm. To add one, add its class to `ALGORITHMS`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator

from sapwood.contracts.errors import suggest
from sapwood.manifest.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]
DEFAULT_ALGORITHM = "grpo"


class Algorithm(Section):
    """The optimizer's settings, which every algorithm has."""

    name: str
    """The algorithm."""
    lr: float | None = Field(default=None, ge=0)
    """The peak learning rate; null is 1e-4 for LoRA and 1e-5 for full fine-tuning."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls toward zero after the warm-up."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the learning rate rises to its peak."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(default=0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm; null does not clip."""

    @property
    def needs_reference(self) -> bool:
        """Whether it scores tokens under the weights that training began with."""
        return False

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        reference = handler(core_schema)
        schema, name = handler.resolve_ref_schema(reference), cls.model_fields["name"].default
        for key, field in schema["properties"].items():
            field["description"] = cls.meaning(key)
        if name != DEFAULT_ALGORITHM:
            schema["required"] = sorted({"name", *schema.get("required", ())})
        return reference


class Grpo(Algorithm):
    name: Literal["grpo"] = "grpo"
    group_size: int = Field(default=8, ge=2, le=4096)
    """Episodes played on each task and compared with each other."""
    scale_by_std: bool = False
    """Divide advantages by their group's standard deviation."""
    normalize: Literal["tokens", "episodes"] = "tokens"
    """Give each sampled token of a step the same weight, or each episode."""
    skip_flat_groups: bool = True
    """Do not compute groups whose rewards are all equal: their gradient is zero."""


ALGORITHMS: Mapping[str, type[Algorithm]] = {
    kind.model_fields["name"].default: kind
    for kind in [
        Grpo,
    ]
}


class _Name(Section, extra="ignore"):
    name: str = DEFAULT_ALGORITHM

    @field_validator("name")
    @classmethod
    def _check_known(cls, name: str) -> str:
        if name not in ALGORITHMS:
            raise ValueError(f'there is no algorithm "{name:.60}". {suggest(name, ALGORITHMS)}')
        return name


def kind_of(settings: Any) -> type[Algorithm] | None:
    """The class that unchecked settings ask for, if there is one."""
    name = settings.get("name", DEFAULT_ALGORITHM) if isinstance(settings, Mapping) else settings
    return ALGORITHMS.get(name) if isinstance(name, str) else None


def carried_over(settings: Any, new: type[Algorithm] | None) -> Any:
    """Settings under another name: those that the new one lacks, or gives another default, are dropped."""
    old = kind_of(settings)
    if not (old and new and isinstance(settings, Mapping)):
        return settings
    defaults = {key: field.default for key, field in new.model_fields.items()}
    dropped = {key for key, field in old.model_fields.items() if defaults.get(key, ...) != field.default}
    return {key: value for key, value in settings.items() if key not in dropped}


def _choose(value: Any) -> Algorithm:
    # Not a tagged union, whose tags would show in the paths of errors.
    if isinstance(value, Algorithm):
        return value
    return ALGORITHMS[_Name.model_validate(value).name].model_validate(value)


_IN_A_FILE: Any = Union[Literal[*ALGORITHMS], *ALGORITHMS.values()]
AnyAlgorithm = Annotated[
    SerializeAsAny[Algorithm], BeforeValidator(_choose, json_schema_input_type=_IN_A_FILE)
]
