"""Finding the way through the schema: which class holds the settings under a key."""

from collections.abc import Mapping
from typing import Any, get_args, get_origin

from sapwood.manifest.algorithms import LANGUAGE, Algorithm
from sapwood.manifest.backends import BACKENDS, Backend
from sapwood.manifest.classic_algorithms import CLASSIC, ClassicAlgorithm
from sapwood.manifest.environments import ENVIRONMENTS, Environment, ToolAgent, is_tool_agent
from sapwood.manifest.families import Family
from sapwood.manifest.rewards import REWARDS, Term
from sapwood.manifest.rollout import Command
from sapwood.manifest.runtimes import RUNTIMES, Runtime
from sapwood.manifest.samplers import SAMPLERS, SamplerChoice
from sapwood.manifest.section import Section

FAMILIES: Mapping[type[Section] | None, Family] = {
    Algorithm: LANGUAGE,
    ClassicAlgorithm: CLASSIC,
    Backend: BACKENDS,
    Runtime: RUNTIMES,
    SamplerChoice: SAMPLERS,
    Term: REWARDS,
    Environment: ENVIRONMENTS,
}
"""By the class that a field is declared with."""


def subsection(section: type[Section] | None, key: object, *, named: bool = False) -> type[Section] | None:
    """The schema of a section's key, if that is a section too, or with `named`, holds sections by name."""
    field = section.model_fields.get(str(key)) if section else None
    if not field or named != (get_origin(field.annotation) is dict):
        return None
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def variants(section: type[Section]) -> list[type[Section]]:
    """The classes that a section may be."""
    if not (family := FAMILIES.get(section)):
        return [Command, ToolAgent] if section is Command else [section]
    return [*family.kinds.values(), *([family.own] if family is ENVIRONMENTS else [])]


def variant_for(section: type[Section] | None, settings: Any) -> type[Section] | None:
    """The one that unchecked settings ask for, if there is one."""
    if family := FAMILIES.get(section):
        return family.kind_of(settings)
    return ToolAgent if section is Command and is_tool_agent(settings) else section
