"""`sapwood export`: writing a run's weights to a new folder, atomically, with a model card."""

import asyncio
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from sapwood.api.export_check import ExportCheck, check_export, require_checkable
from sapwood.api.hub import HubRepository
from sapwood.config.backends import TinkerSettings
from sapwood.core.episodes import DEFAULT_ROLE, Call
from sapwood.core.errors import InputError, RunError
from sapwood.core.interrupts import run_to_end, uninterrupted
from sapwood.core.transcripts import read_calls
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.checkpoints import MARKER
from sapwood.runs.episodes import episode_file, stored_steps
from sapwood.runs.files import new_folder_atomically, read_rows, write_atomically
from sapwood.runs.model_card import MODEL_CARD, Library, model_card
from sapwood.runs.results import is_run
from sapwood.serving.model_source import INFERENCE_KEYS, ModelSource, check_override_keys, locate_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """What to export, and in which form."""

    format: Literal["hf", "gguf"] = "hf"
    merge: bool = False
    bits: int | None = None
    role: str | None = None
    latest: bool = False
    check: bool = False
    repository: HubRepository | None = None


@dataclass(frozen=True)
class Export:
    """What an export took, how its check went, and where it was pushed."""

    chosen: ChosenCheckpoint | None
    check: ExportCheck | None
    url: str | None


def export(run: Path, folder: Path, overrides: Overrides, options: ExportOptions) -> Export:
    """Export a run's or a checkpoint's weights as a PEFT adapter, a transformers model or a GGUF file.

    The folder stays if a check or a push fails. An export that fails its check is not pushed.
    """
    folder = folder.expanduser().resolve()  # an agent may change the working folder
    with new_folder_atomically(folder) as draft:
        weights = _find_weights(run, overrides, options)
        calls = _latest_calls(weights.chosen.run.path) if weights.chosen and options.format == "gguf" else []
        if options.repository:
            _guard_push(weights, options, calls, options.repository.is_public)
        run_to_end(_write_weights(weights, draft, options, calls))
        (draft / MODEL_CARD).write_text(card := _card(weights, options), encoding="utf-8")
    check = None
    if options.check:
        from sapwood.engine.model.export import GGUF_FILE

        try:
            check = check_export(weights, folder / GGUF_FILE, overrides)
        except (InputError, RunError) as error:
            raise RunError(f"The export is whole in {folder}, but could not be checked: {error}") from None
        write_atomically(folder / MODEL_CARD, f"{card}\n## Checked in llama.cpp\n\n{check.summary()}\n")
    is_fit = check is None or check.passed
    return Export(
        weights.chosen, check, options.repository.push(folder) if options.repository and is_fit else None
    )


def _find_weights(run: Path, overrides: Overrides, options: ExportOptions) -> ModelSource:
    """Find what to export, and refuse all that can be refused before torch is imported."""
    if not (is_run(run) or (run / MARKER).exists()):
        raise InputError(f"{run} is not a run folder, nor one of a run's checkpoints.")
    if options.format != "gguf" and (options.bits is not None or options.check):
        raise InputError("this goes with --format gguf.", "--check" if options.check else "--bits")
    if options.bits not in (None, 16, 8):
        raise InputError("this is 16 or 8. llama-quantize makes smaller files from 16.", "--bits")
    check_override_keys(overrides, (*INFERENCE_KEYS, "backend."), "an export")
    weights = locate_model(run, [*overrides, {"model": {"device": "cpu"}}], latest=options.latest)
    if not isinstance(weights.manifest.backend, TinkerSettings):
        weights.check()
    if not options.role and any(role.trains_own_adapter for role in weights.manifest.roles.values()):
        known = ", ".join(weights.manifest.roles)
        raise InputError(f"the roles of {run} have different weights. Choose one with --role: {known}.")
    if options.check:
        require_checkable(weights)
    if options.repository:
        options.repository.check()
    return weights


def _library(weights: ModelSource, options: ExportOptions) -> Library:
    if options.format == "gguf":
        return "gguf"
    return "peft" if weights.manifest.model.lora and not options.merge else "transformers"


def _guard_push(weights: ModelSource, options: ExportOptions, calls: Sequence[Call], is_public: bool) -> None:
    """Name what a push would carry that nobody expects in a model, and keep local paths out of public."""
    base = weights.manifest.model.name
    if _library(weights, options) == "peft" and Path(base).is_absolute():
        problem = f"names its base model by the path {base}, and loads only where that exists."
        if is_public:
            raise InputError(f"the adapter {problem} Add --merge to publish a whole model.", "--public")
        log.warning("The adapter that is pushed %s", problem)
    if names := sorted({tool.name for call in calls for tool in call.tools}):
        log.warning(
            "The Modelfile that is pushed can hold the descriptions and schemas of the run's tools: %s.",
            ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else ""),
        )


async def _write_weights(
    weights: ModelSource, folder: Path, options: ExportOptions, calls: Sequence[Call]
) -> None:
    from sapwood.engine.builder import role_weights_path
    from sapwood.engine.model.export import write_export, write_gguf_export

    manifest, model = weights.manifest, weights.manifest.model
    trained = (name for name, role in manifest.roles.items() if not role.frozen)
    role = options.role or next(trained, DEFAULT_ROLE)
    source = role_weights_path(manifest, weights.checkpoint, role)
    if source is None and not model.lora:
        source = Path(model.name)
    if source is None:
        raise InputError(f'"{role}" is frozen or has no adapter: its weights are {model.name}.')
    with tempfile.TemporaryDirectory(dir=folder.parent) as fetched:
        if isinstance(manifest.backend, TinkerSettings):
            from sapwood.backends.tinker.session import download_adapter

            await download_adapter(manifest.backend, source, Path(fetched))
            source = Path(fetched)
        if options.format == "gguf":
            write = partial(
                write_gguf_export, model, source, folder, options.bits or 16, manifest.sampling, calls
            )
        else:
            write = partial(write_export, model, source, folder, options.merge, manifest.sampling)
        await uninterrupted(asyncio.to_thread(write))


def _card(weights: ModelSource, options: ExportOptions) -> str:
    notes = [f"These are the weights of the role `{options.role}`."] if options.role else []
    if options.format == "gguf":
        notes.append(
            f"The file has {'8 bits (Q8_0)' if options.bits == 8 else '16 bits (F16)'} for each weight."
        )
    repository = options.repository.name if options.repository else None
    return model_card(weights.manifest, weights.chosen, _library(weights, options), repository, notes)


def _latest_calls(run: Path) -> list[Call]:
    """Read the model calls of a run's last training episodes and of its last held-out ones."""
    files = [episode_file(run, split, step) for split, step in dict(stored_steps(run)).items()]
    return [call for file in files for row in read_rows(file) if "calls" in row for call in read_calls(row)]
