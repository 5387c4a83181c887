"""The loading of a model for inference, from a run, an adapter or a model's name."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from sapwood.config.loading import PROJECT_MANIFEST, RUN_MANIFEST, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.config.model_files import check_local, check_model
from sapwood.core.errors import InputError, Problem
from sapwood.core.importing import import_without_gc
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.settings import ChatSettings
from sapwood.runs.base_model import resolve_base_model
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.checkpoint_selection import Overrides, checkpoint_in_use, open_run, run_for_manifest
from sapwood.runs.checkpoints import MARKER
from sapwood.runs.results import Run, is_run
from sapwood.runs.s3.cache import download_run, is_url

if TYPE_CHECKING:
    from sapwood.engine.builder import Engine

# The keys that still mean something when no episode is rolled out and nothing is trained.
INFERENCE_KEYS = ("model.", "sampler.", "sampling.", "roles.", "rollout.history.")
_NO_CAP = 1 << 30
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model that can be loaded: its settings, and its checkpoint if it has one."""

    manifest: Manifest
    checkpoint: Path | None
    chosen: ChosenCheckpoint | None = None
    """Which of a run's checkpoints these weights are, and why, if they are any run's."""

    def check(self) -> None:
        """Raise InputError unless the weights can be loaded on this machine."""
        if self.manifest.model.base_url:
            raise InputError("this is for evaluation only. Serving takes local weights.", "model.base_url")
        check_model(self.manifest.model, has_checkpoint=bool(self.checkpoint))
        if self.checkpoint:
            check_local(self.checkpoint)

    async def open_chat(self) -> SamplerChat:
        """Load the model, and return a chat session on it."""
        return (await self.open())[1]

    async def open(self) -> tuple["Engine", SamplerChat]:
        """Load the model for inference, and return the engine and a chat session.

        The session records nothing, and takes the manifest's sampling settings as its defaults.
        """
        manifest = self.manifest
        trained_roles = [name for name, role in manifest.roles.items() if role.trains_own_adapter]
        if trained_roles and not _has_learned(self.checkpoint or manifest.model.adapter):
            hint = "Name one with --role, llm.role(NAME) or the URL /roles/NAME/v1."
            log.warning("Only these roles were trained: %s. %s", ", ".join(trained_roles), hint)
        engine, open_chat = await self.load(training=False)
        return engine, open_chat()

    async def load(self, training: bool) -> tuple["Engine", Callable[[], SamplerChat]]:
        """Load the engine, and return it with a factory of sessions. `training` restores optimizers too."""
        import_without_gc("sapwood.engine.builder")
        from sapwood.engine.builder import start_engine
        from sapwood.engine.compute_thread import on_compute_thread
        from sapwood.engine.model.files import open_model

        manifest = self.manifest
        if training and manifest.parallel:
            log.warning("A server learns in one process, so parallel does nothing here.")
        files = await on_compute_thread(open_model, manifest.model)
        engine = await start_engine(
            manifest, files, self.checkpoint, resume=training, training=training, serving=True
        )
        settings = ChatSettings.from_manifest(
            manifest,
            max_turns=None,
            adapters=engine.adapters,
            serving=True,
            top_logprobs=manifest.rl_algorithm.sampler_top_logprobs if training else 0,
        )
        return engine, partial(
            SamplerChat, engine.sampler, files.template, settings, engine.sampler.score_prompt
        )


def find_model(
    source: str | os.PathLike[str], overrides: Overrides = (), *, latest: bool = False
) -> ModelSource:
    """Resolve and check a model for inference, without torch and without a run's code or tasks."""
    known = (*INFERENCE_KEYS, "algorithm.beta.", "train.micro_batch_tokens.")
    check_override_keys(overrides, known, "a model that is only served")
    weights = locate_model(source, overrides, latest=latest)
    if not weights.manifest.algorithm.value_heads and any("algorithm" in override for override in overrides):
        raise InputError("only a run of ilql has value heads to guide its sampling.", "algorithm.beta")
    weights.check()
    return weights


def check_override_keys(overrides: Overrides, known: tuple[str, ...], what: str) -> None:
    """Raise InputError for an override that starts with none of the `known` prefixes."""
    keys = (key for override in overrides for key in _keys(override))
    if unused := [key for key in keys if not f"{key}.".startswith(known)]:
        raise InputError.of(Problem(key, f"this has no effect on {what}.") for key in unused)


def locate_model(
    source: str | os.PathLike[str], overrides: Overrides = (), *, latest: bool = False
) -> ModelSource:
    """Resolve a run, checkpoint, adapter or model name to its settings and checkpoint, without checks."""
    path = download_run(source, skip=["episodes"])
    source = path if is_url(source) else source
    checkpoint = None
    if is_run(path) or (path.name == RUN_MANIFEST and run_for_manifest(path)):
        manifest, checkpoint = open_run(Run(path if path.is_dir() else path.parent), overrides, latest=latest)
    elif (path / MARKER).exists() and is_run(home := path.resolve().parent.parent):
        key = "adapter" if (path / "adapter_config.json").exists() else "name"
        manifest, checkpoint = open_run(Run(home), [{"model": {key: path}}, *overrides])
    else:
        roles = {role.name: {"adapter": "own"} for role in path.glob("roles/*/")}
        sampling = {"max_tokens": _NO_CAP, **_exported_sampling(path)}
        # Nothing is trained, and of the algorithms sft is one that asks for no reward.
        bare = {"algorithm": "sft", "roles": roles, "sampling": sampling, "model": _model(source, path)}
        manifest = resolve_base_model(load_manifest(bare, *overrides))
    return ModelSource(manifest, checkpoint, checkpoint_in_use(manifest, checkpoint, latest=latest))


def _exported_sampling(folder: Path) -> dict[str, Any]:
    """Return the `sampling` of the run that wrote this model or adapter, and nothing for any other."""
    with suppress(OSError, ValueError):
        saved = {**json.loads((folder / "generation_config.json").read_bytes())}
        if saved.get("written_by") == "sapwood":
            return {"temperature": saved.get("temperature", 0), "stop": saved.get("stop_strings", [])}
    return {}


def _has_learned(checkpoint: Path | str | None) -> bool:
    """Tell whether the shared adapter ever took a step, as far as its optimizer's state shows."""
    if not (checkpoint and (file := Path(checkpoint, "optimizer.safetensors")).exists()):
        return True
    with safe_open(file, "numpy") as state:
        return bool(state.keys())


def _model(name: str | os.PathLike[str], path: Path) -> dict[str, Any]:
    if (path / "adapter_config.json").is_file():
        return {"name": path}
    if path.is_file() or ((path / PROJECT_MANIFEST).exists() and not (path / "config.json").exists()):
        raise InputError(f"{path} is neither a run nor a model. Name a folder that `sapwood train` wrote.")
    # The engine freezes and packs a model's weights only under an adapter. An untrained one changes nothing.
    return {"name": name, "lora": {"rank": 1}}


def _keys(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        yield from [f"{key}.{inner}" for inner in value] if isinstance(value, Mapping) else [key]
