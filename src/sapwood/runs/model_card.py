"""An export's model card. It holds names and numbers only: no path, task, reply or setting of the user's."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from sapwood.config.loading import RUN_MANIFEST, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.config.model import ModelSettings
from sapwood.runs.checkpoint_rule import ChosenCheckpoint, describe_checkpoint
from sapwood.runs.drift import drift_at
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import read_rows
from sapwood.runs.results import EVALS, STAGES, Run, is_run

MODEL_CARD = "README.md"
Library = Literal["peft", "transformers", "gguf"]
log = logging.getLogger(__name__)
_USAGE = {
    "peft": """```python
import peft, transformers

model = peft.AutoPeftModelForCausalLM.from_pretrained("{name}")
model.generation_config = transformers.GenerationConfig.from_pretrained("{name}")
tokenizer = transformers.AutoTokenizer.from_pretrained("{name}")
```""",
    "transformers": """```python
import transformers

model = transformers.AutoModelForCausalLM.from_pretrained("{name}")
tokenizer = transformers.AutoTokenizer.from_pretrained("{name}")
```""",
    "gguf": """Run either of these in the folder that has the files. Both serve an OpenAI-compatible API.

```sh
llama-server --model model.gguf --jinja
ollama create {title} --file Modelfile && ollama run {title}
```""",
}


@dataclass(frozen=True)
class _Stage:
    """A run or one of its stages, up to the step whose weights went on."""

    run: Run
    manifest: Manifest
    step: int

    def evaluation(self, step: int) -> Evaluation | None:
        """Return the held-out result at a step, if it was evaluated."""
        rows = [row for row in read_rows(self.run.path / EVALS) if row["step"] == step]
        return Evaluation.model_validate(rows[-1]) if rows else None


def model_card(
    manifest: Manifest,
    chosen: ChosenCheckpoint | None,
    library: Library,
    repository: str | None = None,
    notes: Sequence[str] = (),
) -> str:
    """Write the card of an export that `library` loads. `notes` are sentences about the export itself."""
    stages = _stages(chosen) if chosen else []
    base = stages[0].manifest.model if stages else manifest.model
    is_on_hub = not Path(base.name).is_absolute()
    licence = _licence(base)
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["sapwood"], **licence}
    fits_base = all(stage.manifest.model.lora for stage in stages)
    if is_on_hub:
        relation = "adapter" if library == "peft" and fits_base else "finetune"
        metadata |= {"base_model": base.name, "base_model_relation": relation}
    if library == "peft" and not fits_base:
        notes = [*notes, "This adapter needs the fully fine-tuned weights of an earlier stage as its base."]
    title = repository.rpartition("/")[2] if repository else "my-model"
    origin = f"`{base.name}`" + (f" at commit `{base.revision}`" if base.revision else "")
    terms = licence.get("license_name") or licence.get("license")
    paragraphs = [
        f"# {title if repository else 'A model trained with Sapwood'}",
        f"This is {origin if is_on_hub else 'a local model'}, fine-tuned with Sapwood. "
        + (f"The base model's licence is `{terms}`." if terms else "The base model's licence was not found."),
        *(_training(stages, chosen) if chosen else []),
        *notes,
        "## How to run it",
        _USAGE[library].format(name=repository or ".", title=title),
        "The chat template is the one that was trained, with tools. Use it as it is.",
    ]
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n" + "\n\n".join(paragraphs) + "\n"


def _stages(chosen: ChosenCheckpoint) -> list[_Stage]:
    own = chosen.run
    is_stage = own.path.parent.name == STAGES and is_run(own.path.parent.parent)
    earlier = Run(own.path.parent.parent).stages[: int(own.path.name)] if is_stage else []
    steps = [*((run, run.result.steps) for run in earlier), (own, chosen.step)]
    return [_Stage(run, load_manifest(run.path / RUN_MANIFEST), step) for run, step in steps]


def _training(stages: Sequence[_Stage], chosen: ChosenCheckpoint) -> list[str]:
    table = ["| Method | Steps | Held out, before | Held out, after |", "|---|---|---|---|"]
    for stage in stages:
        lora = stage.manifest.model.lora
        algorithm = stage.manifest.algorithm.name.rpartition(":")[2]  # a user's own begins with its file
        method = f"{algorithm}, {f'LoRA of rank {lora.rank}' if lora else 'full fine-tuning'}"
        results = (stage.evaluation(step) for step in (0, stage.step))
        cells = [
            method,
            str(stage.step),
            *("<br>".join(each.summaries()) if each else "not evaluated" for each in results),
        ]
        table.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    reason = describe_checkpoint(chosen.path, suggest=False).reason
    paragraphs = ["## Training and results", f"These are the weights of {reason}.", "\n".join(table)]
    if (shared := chosen.run.result.shared_tasks) and shared[0]:
        paragraphs.append("{} of the {} held-out tasks were also trained on.".format(*shared))
    if drift := drift_at(chosen.run.path, chosen.step):
        forgot = " It has lost much of its ordinary chat." if drift.forgot else ""
        paragraphs.append(f"Drift from the starting model on general prompts: {drift.summary()}.{forgot}")
    return paragraphs


def _licence(base: ModelSettings) -> dict[str, Any]:
    """Read the licence's keys from the base model's own card. A link to one of its files is made absolute."""
    from huggingface_hub import hf_hub_download, hf_hub_url, metadata_load

    metadata: dict[str, Any] = {}
    is_local = Path(base.name).is_absolute()
    with suppress(OSError, ValueError, yaml.YAMLError):
        card = (
            Path(base.name, MODEL_CARD)
            if is_local
            else hf_hub_download(base.name, MODEL_CARD, revision=base.revision)
        )
        metadata = metadata_load(card) or {}
    licence = {key: metadata[key] for key in ("license", "license_name", "license_link") if metadata.get(key)}
    if "://" not in str(link := licence.get("license_link", "://")):
        del licence["license_link"]
        licence |= {} if is_local else {"license_link": hf_hub_url(base.name, link, revision=base.revision)}
    if not (licence or is_local):
        log.warning("The licence of %s could not be read. Add it to the export's %s.", base.name, MODEL_CARD)
    return licence
