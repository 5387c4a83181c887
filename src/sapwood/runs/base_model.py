"""A run's base model: resolving `model.name` to it, and checking that its weights have not changed.

`model.name` may name an earlier run, a checkpoint or a PEFT adapter. A local base model is recognized by the
checksum of its weights, and one on the Hugging Face Hub by its commit.
"""

import json
import logging
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sapwood.config.loading import RUN_MANIFEST, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.config.model import LoraSettings, ModelSettings
from sapwood.config.model_files import hub_commit
from sapwood.config.paths import resolve_paths
from sapwood.config.rollout import RoleSettings
from sapwood.core.errors import InputError
from sapwood.core.text_files import read_text
from sapwood.runs.checkpoint_rule import choose_checkpoint, is_checkpoint
from sapwood.runs.checkpoints import verify_if_checkpoint
from sapwood.runs.checksums import folder_checksum
from sapwood.runs.results import Run, is_run

# A checkpoint that serves as a base model also holds optimizers, which are no part of the model.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_CONFIG = "adapter_config.json"
_INHERITED_KEYS = {"name", "revision", "lora", "chat_template", "chat_template_kwargs"}
log = logging.getLogger(__name__)


def weights_checksum(name: str) -> str | None:
    """Return the checksum of the weights that transformers would load from a folder, if any."""
    folder = Path(name)
    patterns = (pattern for pattern in _WEIGHTS if folder.is_absolute() and any(folder.glob(pattern)))
    return next((folder_checksum(folder, pattern) for pattern in patterns), None)


def check_same_base(run: Run, model: ModelSettings) -> None:
    """Raise InputError if a model's folder holds other weights than those that the run was trained on."""
    recorded = run.result.base_checksum
    if recorded and weights_checksum(model.name) not in (recorded, None):
        raise InputError(
            f"the weights in {model.name} are not those that {run.path} was trained on. "
            "Restore them, or set model.name to a folder that has them.",
            "model.name",
        )


def with_commit(model: ModelSettings) -> ModelSettings:
    """Return a hub model's settings with the commit that its revision stands for today."""
    if Path(model.name).is_absolute():
        return model
    return model.model_copy(update={"revision": hub_commit(model)})


def resolve_base_model(manifest: Manifest, *, warn: bool = True, latest: bool = False) -> Manifest:
    """Return the manifest with a base model as its `model.name`, and the adapter to start from beside it."""
    requested, folder = manifest.model, Path(manifest.model.name)
    if not requested.base_url:
        verify_if_checkpoint(folder)
    if requested.base_url or not folder.is_absolute() or (folder / "config.json").exists():
        return manifest
    if is_checkpoint(folder) or is_run(folder):
        try:
            chosen = choose_checkpoint(folder, latest=latest)
        except InputError as error:
            raise InputError(error.problems[0].message, "model.name") from None
        run, checkpoint = chosen.run, chosen.path
        earlier = load_manifest(run.path / RUN_MANIFEST)
        saved = earlier.model
        if saved.lora:
            check_same_base(run, saved)
        for name, role in earlier.roles.items():
            if warn and role.adapter == "own" and manifest.roles.get(name, RoleSettings()).adapter != "own":
                message = "What %s taught the role %s is left out: set roles.%s.adapter=own."
                log.warning(message, folder, name, name)
        found = saved.model_dump(include=_INHERITED_KEYS) | model_keys_for_checkpoint(saved, checkpoint)
    elif (folder / _ADAPTER_CONFIG).is_file():
        found = _describe_adapter(folder)
    else:
        return manifest
    if requested.adapter:
        raise InputError(f"model.name already gives the weights to start from, {folder}.", "model.adapter")
    lora = requested.lora
    if found["adapter"]:
        lora = _check_same_lora(requested, LoraSettings.model_validate(found["lora"]), folder)
    given = requested.model_dump(exclude_unset=True, exclude={"name", "adapter"})
    given["revision"] = requested.revision or found["revision"]
    model = ModelSettings.model_validate({**found, **given, "lora": lora})
    return manifest.model_copy(update={"model": model})


def model_keys_for_checkpoint(model: ModelSettings, checkpoint: Path) -> dict[str, str | None]:
    """Return the keys of `model` with which to continue from one of its checkpoints."""
    if model.lora:
        return {"name": model.name, "adapter": str(checkpoint)}
    return {"name": str(checkpoint), "adapter": None, "revision": None}


def _check_same_lora(requested: ModelSettings, found: LoraSettings, folder: Path) -> LoraSettings:
    given = requested.lora.model_dump(exclude_unset=True) if requested.lora else None
    if given is None or any(getattr(found, key) != value for key, value in given.items()):
        raise InputError(
            f"{folder} holds an adapter of rank {found.rank} and alpha {found.alpha:g}, which goes on as it "
            "is. Remove model.lora, or merge the adapter into its model first (`sapwood export --merge`).",
            "model.lora",
        )
    return found


def _describe_adapter(folder: Path) -> dict[str, Any]:
    try:
        saved = json.loads(read_text(folder / _ADAPTER_CONFIG, 1, "model.name"))
        with safe_open(folder / "adapter_model.safetensors", "numpy") as file:
            names = [key.removeprefix("base_model.model.").partition(".lora_")[0] for key in file.keys()]  # noqa: SIM118
        # The file says what was adapted. PEFT's own list may be a pattern, or be narrowed by other keys.
        kinds = sorted({name.rpartition(".")[2] for name in names})
        is_plain = not (saved.get("layers_to_transform") or saved.get("exclude_modules"))
        covers_all_layers = is_plain and set(kinds) <= set(saved["target_modules"])
        targets = kinds if covers_all_layers else sorted({*names})
        lora = LoraSettings(rank=saved["r"], alpha=saved["lora_alpha"], targets=targets)
        named = {"name": saved["base_model_name_or_path"], "revision": saved.get("revision")}
        base = ModelSettings.model_validate(resolve_paths({"model": named}, Path.cwd())["model"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        problem = f"{folder} does not hold a LoRA adapter and name its model ({reason})."
        raise InputError(problem, "model.name") from None
    template = folder / "chat_template.jinja"
    template_path = str(template) if template.is_file() else None
    adapter = {"lora": lora, "adapter": str(folder), "chat_template": template_path}
    return {"name": base.name, "revision": base.revision, **adapter}
