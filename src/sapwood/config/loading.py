"""Loading a manifest from a file, run folder or dictionary: overrides, absolute paths and validation."""

import os
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from sapwood.config.algorithm_registry import AlgorithmRegistry
from sapwood.config.algorithms import LLMAlgorithm
from sapwood.config.classic import ClassicManifest, is_classic
from sapwood.config.introspection import REGISTRIES, subsection
from sapwood.config.manifest import Manifest
from sapwood.config.migration import RUN_MANIFEST as RUN_MANIFEST
from sapwood.config.migration import migrate_saved_settings
from sapwood.config.model import ModelSettings
from sapwood.config.paths import resolve_paths, set_working_folder
from sapwood.config.section import Section, expand_shorthand
from sapwood.config.stages import (
    TrainingPlan,
    for_each_stage,
    inherited_settings,
    parse_stages,
    stage_number,
    validate_stage,
    with_common_share,
)
from sapwood.config.strict_yaml import parse_yaml
from sapwood.config.tasks import HubDatasetSettings, is_hub_dataset
from sapwood.config.training import TrainSettings
from sapwood.config.validation_errors import explain_all
from sapwood.core.errors import InputError
from sapwood.core.text_files import read_text

ManifestSource = str | os.PathLike[str] | Mapping[str, Any] | None
Layers = list[Mapping[str, Any]]
"""A manifest's settings, followed by the overrides to apply to them in order."""
PROJECT_MANIFEST = "sapwood.yaml"
S = TypeVar("S", bound=Section)


def manifest_file(source: str | os.PathLike[str]) -> Path:
    """Return the manifest file that `source` names: itself, or the one in a project or run folder."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return path
    for name in (PROJECT_MANIFEST, RUN_MANIFEST):
        if (path / name).exists():
            return path / name
    raise InputError(f"{path} holds neither {PROJECT_MANIFEST} nor a run. Name a manifest file.")


def load_manifest(source: ManifestSource, *overrides: Mapping[str, Any]) -> Manifest:
    """Load and validate the manifest of a language-model run. With stages, return the last stage's."""
    return load_plan(source, *overrides).manifests[-1]


def load_plan(source: ManifestSource, *overrides: Mapping[str, Any]) -> TrainingPlan:
    """Load and validate the manifest of a language-model run, with one manifest for each stage.

    In a run's own manifest, the user's algorithm is a stand-in, which `import_algorithm` replaces.
    """
    given = _read(source, overrides)
    if is_classic(given[:1]):
        raise InputError(f"{source} trains no language model. Use `sapwood eval` or sapwood.load on its run.")
    shared, stages = _split_stages(_without_importing(given, source, Manifest))
    if stages:
        return TrainingPlan(with_common_share(for_each_stage(stages, partial(_validate, Manifest))), True)
    return TrainingPlan([_validate(Manifest, shared)], False)


def load_classic(source: ManifestSource, *overrides: Mapping[str, Any]) -> ClassicManifest | None:
    """Load and validate the manifest of a classic RL run, or return None for a language-model run."""
    given = _read(source, overrides)
    return _validate(ClassicManifest, given) if is_classic(given) else None


def load_any(source: ManifestSource, *overrides: Mapping[str, Any]) -> Manifest | ClassicManifest:
    """Load and validate a manifest of either kind, only to read it.

    For a run's own manifest, this imports neither torch nor the user's algorithm.
    """
    if is_classic(given := _read(source, overrides)):
        return _validate(ClassicManifest, _without_importing(given, source, ClassicManifest))
    return load_manifest(source, *overrides)


def import_algorithm(manifest: Manifest) -> Manifest:
    """Return the manifest with the user's algorithm in place of the stand-in that a saved run has for it."""
    if not manifest.algorithm.is_stand_in:
        return manifest
    settings = {"model": manifest.model.name, "reward": "", "algorithm": dict(manifest.algorithm)}
    return manifest.model_copy(update={"algorithm": _validate(Manifest, [settings]).algorithm})


def _without_importing(given: Layers, source: ManifestSource, root: type[Section]) -> Layers:
    """Mark the algorithms in a run's own manifest, so that reading it runs none of its author's code."""
    registry = REGISTRIES[subsection(root, "algorithm")]
    if source is None or isinstance(source, Mapping) or not isinstance(registry, AlgorithmRegistry):
        return given
    file = manifest_file(source)
    if file.name != RUN_MANIFEST or not file.with_name("result.json").is_file():
        return given

    def marked(settings: Any) -> Any:
        if not (isinstance(settings, Mapping) and "algorithm" in settings):
            return settings
        return {**settings, "algorithm": registry.without_importing(settings["algorithm"])}

    saved, *overrides = given
    if isinstance(stages := saved.get("stages"), list):
        saved = {**saved, "stages": [marked(stage) for stage in stages]}
    return [marked(saved), *overrides]


def _read(source: ManifestSource, overrides: Sequence[Mapping[str, Any]]) -> Layers:
    """Read the manifest and make its paths, and those of the overrides, absolute.

    Paths in a file are relative to that file. All others are relative to the working directory.
    """
    if source is None or isinstance(source, Mapping):
        settings, folder = migrate_saved_settings(source or {}, None), Path.cwd()
    else:
        path = manifest_file(source)
        settings = parse_yaml(read_text(path, max_megabytes=1), str(path))
        if not isinstance(settings, dict):
            found = "is empty" if settings is None else "is not a set of `key: value` lines"
            raise InputError(f"{path} {found}. `sapwood init` writes a manifest to start from.")
        folder = path.absolute().parent
        settings = migrate_saved_settings(settings, Path(os.path.normpath(path.absolute())))
    models = [layer.get("model") for layer in (settings, *overrides)]
    urls = [model["base_url"] for model in models if isinstance(model, Mapping) and "base_url" in model]
    resolve = partial(resolve_paths, is_remote=any(urls[-1:]))
    first = set_working_folder(resolve(settings, folder), folder)
    return [first, *(resolve(override, Path.cwd(), folder) for override in overrides)]


def _split_stages(given: Layers) -> tuple[Layers, list[Layers]]:
    """Split the layers into those outside `stages` and those of each stage.

    An override outside `stages` applies to every stage.
    """
    shared: Layers = []
    stages: list[Layers] = []
    for layer in given:
        outside = {key: value for key, value in layer.items() if key != "stages"}
        for layers in (shared, *stages):
            layers.append(outside)
        if isinstance(stage_settings := layer.get("stages", {}), Mapping):
            for key, change in stage_settings.items():
                stages[stage_number(key, len(stages))].append(validate_stage(change, key))
        else:
            common = apply_overrides(shared[0], shared[1:])
            stages = [
                [_merge(inherited_settings(common, stage), stage, Manifest)]
                for stage in parse_stages(stage_settings)
            ]
    return shared, stages


def _validate(root: type[S], layers: Layers) -> S:
    settings = apply_overrides(layers[0], layers[1:], root)
    try:
        return root.model_validate(set_working_folder(settings, Path.cwd()))
    except ValidationError as error:
        raise InputError.of(explain_all(error, settings, root)) from None


def apply_overrides(
    settings: Mapping[str, Any], overrides: Sequence[Mapping[str, Any]], root: type[Section] = Manifest
) -> dict[str, Any]:
    """Merge each override into the settings, in order."""

    def merge_into(base: Mapping[str, Any]) -> dict[str, Any]:
        """Merge the overrides into `base`."""
        return reduce(lambda merged, override: _merge(merged, override, root), overrides, dict(base))

    if "algorithm" in settings:
        family = REGISTRIES[subsection(root, "algorithm")]
        kind = family.class_for(merge_into(settings)["algorithm"])
        settings = {**settings, "algorithm": family.compatible_settings(settings["algorithm"], kind)}
    return merge_into(settings)


def parse_overrides(assignments: Sequence[str]) -> list[dict[str, Any]]:
    """Parse each `key.path=value` string into a partial manifest."""
    overrides = []
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals or not all(path.split(".")):
            raise InputError(f'"{assignment}" is not an override. Write key.path=value, as in train.steps=5.')
        value = parse_yaml(text, f'the value in "{assignment}"')
        for key in reversed(path.strip().split(".")):
            value = {key: value}
        overrides.append(value)
    return overrides


def _are_same_kind_of_tasks(base: Mapping[str, Any], over: Mapping[str, Any]) -> bool:
    """Tell whether two values of `tasks.eval` are both hub datasets, or both sets by name."""
    return type(base) is type(over) is dict and is_hub_dataset(base) == is_hub_dataset(over)


def _merge(base: Any, over: Any, section: type[Section] | None) -> Any:
    if section and "name" in section.model_fields:
        base, over = expand_shorthand(base), expand_shorthand(over)
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    if section is HubDatasetSettings and not _are_same_kind_of_tasks(base, over):
        return over
    is_renamed = over.get("name", base.get("name")) != base.get("name")
    if is_renamed and section in REGISTRIES and not REGISTRIES[section].shares_settings:
        return over
    if section is ModelSettings and is_renamed:  # a revision belongs to one model
        base = {key: value for key, value in base.items() if key != "revision"}
    if section is LLMAlgorithm and isinstance(over.get("teacher"), Mapping):  # a base_url keeps the name
        base = {**base, "teacher": expand_shorthand(base.get("teacher"))}
    if section is TrainSettings and (over.get("epochs") or "steps" in over):  # each replaces the other
        base = {key: value for key, value in base.items() if key not in ("steps", "epochs")}
    return {**base, **{key: _merge(base.get(key), over[key], subsection(section, key)) for key in over}}
