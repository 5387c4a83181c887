"""Resolving a distillation teacher's name to the settings that load it, and checking an endpoint's."""

from pathlib import Path

from sapwood.config.loading import RUN_MANIFEST, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.config.model import LoraSettings, ModelSettings
from sapwood.config.model_files import check_model
from sapwood.core.api_keys import endpoint_key, url_with_keys
from sapwood.core.errors import InputError
from sapwood.runs.base_model import check_same_base
from sapwood.runs.checkpoint_rule import choose_checkpoint, is_checkpoint
from sapwood.runs.results import is_run

TEACHER_KEY = "algorithm.teacher"
ONLY_TEMPERATURE_ONE = (
    "a teacher behind an endpoint scores only at temperature 1, so the student must sample at 1. "
    "For evaluation, set eval.temperature."
)
# The engine freezes and packs a model's weights only under an adapter. An untrained one changes nothing.
_UNTRAINED_LORA = LoraSettings(rank=1)


def check_teacher_endpoint(manifest: Manifest) -> None:
    """Raise InputError for what cannot work with a teacher behind an endpoint. Nothing is sent to it."""
    if not (endpoint := manifest.algorithm.teacher_endpoint):
        return
    url = url_with_keys(endpoint.base_url, f"{TEACHER_KEY}.base_url")
    endpoint_key(url, endpoint.api_key_env, f"{TEACHER_KEY}.api_key_env")
    if manifest.sampling.temperature != 1:
        raise InputError(ONLY_TEMPERATURE_ONE, "sampling.temperature")
    if manifest.population and manifest.population.tune.get("temperature"):
        raise InputError(ONLY_TEMPERATURE_ONE, "population.tune.temperature")


def find_teacher(name: str, student: ModelSettings, on_tinker: bool = False) -> ModelSettings:
    """Return the teacher's model settings, with the student's device and precision. This loads no torch."""
    try:
        if is_run(name) or is_checkpoint(Path(name)):
            model = _trained_model(Path(name))
        else:
            model = ModelSettings(name=name, lora=_UNTRAINED_LORA, images=student.images)
        check_model(model, has_checkpoint=False, on_tinker=on_tinker)
    except InputError as error:
        raise InputError(error.problems[0].message, TEACHER_KEY) from None
    shared_keys = ("device", "dtype", "quantize", "offload", "checkpointing")
    return model.model_copy(update={key: getattr(student, key) for key in shared_keys})


def _trained_model(folder: Path) -> ModelSettings:
    chosen = choose_checkpoint(folder)
    run, checkpoint = chosen.run, chosen.path
    manifest = load_manifest(run.path / RUN_MANIFEST)
    if any(role.trains_own_adapter for role in manifest.roles.values()):
        fix = "Name what `sapwood export --merge --role` writes for one of them."
        raise InputError(f"the roles of {run.path} have different weights. {fix}")
    if manifest.model.lora:
        check_same_base(run, manifest.model)
        return manifest.model.model_copy(update={"adapter": str(checkpoint), "context": None})
    weights = {"name": str(checkpoint), "lora": _UNTRAINED_LORA}
    return manifest.model.model_copy(update={**weights, "context": None})
